"""Small patterns that are learnt from the examples, and how they occur together."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from dustgen.maps.fourier import irfft2, wavevectors
from dustgen.runtime import generator
from dustgen.synthesis.covariance import shape_of
from dustgen.synthesis.setup import ChannelMaps, Setup
from dustgen.synthesis.statistics.base import LossWeights, Named, Statistic, Term
from dustgen.synthesis.statistics.scattering import GROUP
from dustgen.wph.responses import QUIET, response_moments
from dustgen.wph.transforms import resize
from dustgen.wph.wavelets import Shape

SIDE, LEVELS = 5, 2
"""The side of a filter in pixels, and the number of levels of the pyramid."""
FILTERS_PER_CHANNEL, MOST_FILTERS = 14, 40
LEAST_SIDE = 32
"""A level that is narrower than this has too few patches to measure."""
MOST_PATCHES, PASSES = 2**16, 10
"""The patches from which the filters of a level are learnt, and the passes over them."""
FLOOR = 0.03
"""In whitening, this share of the median variance is added to that of each direction."""
LEARNING = 2
"""The key of the random stream that picks the patches."""


class Patterns(Statistic):
    """Covariances of the responses of learnt filters, at each level of a pyramid.

    The filters span all channels. They are the centres that spherical k-means finds among whitened
    patches (Coates & Ng 2012): edges, ridges and their ends. With b the normalised responses of
    `wph.responses`, each tensor is (n, filter, 2 × filter): the covariances of |b| with |b| and
    with b. It is "patterns.j.c", for filters that span c channels: beyond five channels, a second
    set spans the first three alone.
    """

    name = "patterns"

    @classmethod
    def fit(cls, examples: Sequence[ChannelMaps]) -> Named:
        setup, filters = examples[0].setup, {}
        for j in _levels(setup, (setup.binning.side, setup.binning.side)):
            each = [_patches(one, j, MOST_PATCHES // len(examples)) for one in examples]
            for count in _spans(setup):
                filters[f"patterns.{j}.{count}"] = _learn(torch.cat(each)[:, :count])
        return filters

    def measure(self, channels: ChannelMaps) -> Named:
        values = {}
        for j, names in self._names(channels.shape).items():
            maps = _level(channels, j)
            weights = _weights(channels, j, shape_of(maps))
            for name in names:
                filters = self.parameters[name]
                means, products = response_moments(maps[:, : filters.shape[1]], filters, weights)
                centres = means[:, :, None] * means[:, None]
                values[name] = products - pad(centres, (0, len(filters)))
        return values

    def terms(self, mean: Named, shape: Shape, weights: LossWeights) -> dict[str, Term]:
        terms = {}
        for index, names in enumerate(self._names(shape).values()):
            for name in names:
                share = weights.patterns * weights.decay**-index / mean[name].numel()
                terms[name] = Term(mean[name].new_ones(()), share, is_power=False)
        return terms

    def deviation(self, values: Named, mean: Named) -> Named:
        """None is kept: patterns are blind to strength, and would fill most of a model's file."""
        return {}

    def displaced(self, mean: Named, deviation: Named) -> Named:
        n = len(next(iter(deviation.values()))) if deviation else 1
        return {name: mean[name].expand(n, -1, -1) for name in self.parameters}

    def _names(self, shape: Shape) -> dict[int, list[str]]:
        """For each level that both the examples and maps of a shape have, its sets of filters."""
        side = min(*shape, self.setup.binning.side)
        spans = _spans(self.setup)
        levels = _levels(self.setup, (side, side))
        return {j: [f"patterns.{j}.{count}" for count in spans] for j in levels}


def _spans(setup: Setup) -> list[int]:
    """How many of the channels each set of filters spans: the first three, and all of them."""
    return [setup.count] if setup.count <= GROUP else [3, setup.count]


def _levels(setup: Setup, shape: Shape) -> Iterator[int]:
    """From the first level whose pixels are not far finer than the resolved scales."""
    first = setup.scales.first_level
    for j in range(first, first + LEVELS):
        if j == first or min(shape) >> j >= LEAST_SIDE:
            yield j


def _level(channels: ChannelMaps, j: int) -> Tensor:
    """The channels on 2^j times fewer pixels a side, smoothed as by a binomial pyramid."""
    if j == 0:
        return channels.values
    height, width = channels.shape
    grid = (max(SIDE, height >> j), max(SIDE, width >> j))
    ky, kx = wavevectors(grid, half=True, device=channels.values.device)
    smoothing = torch.exp(-(ky**2 + kx**2) * (1 - 4.0**-j) / 8) / (height * width)
    modes = resize(channels.modes[:, : channels.setup.count], grid, half=True)
    return irfft2(modes * smoothing.float(), s=grid, norm="forward")


def _weights(channels: ChannelMaps, j: int, grid: Shape) -> Tensor | None:
    """(n, 1, pixel) for the patches of a level, or None."""
    return channels.weights(j + 1, grid).flatten(1)[:, None] if channels.weights else None


def _patches(example: ChannelMaps, j: int, count: int) -> Tensor:
    """Random patches (patch, channel, y, x) of a level, away from edges and holes."""
    maps = _level(example, j)[0]
    height, width = shape_of(maps)
    weights = _weights(example, j, (height, width))
    places = torch.arange(height * width, device=maps.device)
    if weights is not None:
        places = places[weights.flatten() >= 0.5 * weights.max()]
    order = torch.randperm(len(places), generator=generator(LEARNING, j))
    places = places[order[:count].to(maps.device), None, None]
    offsets = torch.arange(SIDE, device=maps.device) - SIDE // 2
    rows, columns = (places // width + offsets[:, None]) % height, (places + offsets) % width
    return maps[:, rows, columns].transpose(0, 1)


def _learn(patches: Tensor) -> Tensor:
    """Filters (filter, channel, y, x), whose responses to the patches have unit variance."""
    count = min(MOST_FILTERS, FILTERS_PER_CHANNEL * patches.shape[1])
    rows = (patches - patches.mean((2, 3), keepdim=True)).flatten(1)
    variances, axes = torch.linalg.eigh((rows.T @ rows).double().cpu() / len(rows))
    varies = variances > 1e-6 * variances.max()
    variances = variances[varies] + FLOOR * variances[varies].median()
    whitening = (axes[:, varies] * variances.rsqrt()).to(rows)

    # Faint patches count nearly as much as bright ones.
    white = rows @ whitening
    white /= (white.square().mean(1, keepdim=True) + 3 * QUIET).sqrt()
    centres = white[torch.arange(count, device=white.device) * len(white) // count]
    for _ in range(PASSES):
        # Each patch pulls on the centre that is most like it, or most like its negative.
        centres = normalize(centres)
        likeness = white @ centres.T
        nearest = likeness.abs().argmax(1, keepdim=True)
        pulls = torch.zeros_like(likeness).scatter_(1, nearest, likeness.gather(1, nearest))
        centres = centres + pulls.T @ white

    filters = normalize(centres) @ whitening.T
    filters /= (rows @ filters.T).std(0)[:, None].clamp_min(1e-12)
    return filters.view(count, *patches.shape[1:])
