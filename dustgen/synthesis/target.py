"""The statistics that realisations are to have: their mean, and their scatter in a compact form.

Scatter is kept as a fixed number of deviations from the mean (see `Statistic.deviation`). Some are
bootstrap resamples within an example. With several examples, the others are their differences.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from dustgen.maps.domain import Domain
from dustgen.runtime import generator
from dustgen.stats.bootstrap import bootstrap_weights
from dustgen.synthesis.setup import ChannelMaps
from dustgen.synthesis.statistics import Named, Statistic
from dustgen.synthesis.weights import PixelWeights

DEVIATIONS, MOST_BETWEEN = 48, 36
"""The deviations that a model keeps, and how many of them may be between examples."""
MIXED = 3
"""Each realisation adds this many resamples, with random signs."""
GAIN = 1.1
"""Resamples are multiplied by this, since a descent does not meet its target in full. Without it,
realisations of the simulated cloud scatter 0.9 times as much as its own draws do."""
LARGEST_DEVIATION = 1.2
"""A resample that misses a map's one bright cloud has deviations beyond this, which are clipped:
with the other sign they would ask for a cloud far brighter."""
BOOTSTRAP, MIXTURES = 1, 2
"""The keys of the random streams of the resamples, and of the mixtures of many examples."""


@dataclass(frozen=True, eq=False)
class Target:
    """The mean of some examples' statistics, and deviations from it in float16.

    Attributes
    ----------
    between
        Rows whose sum with unit Gaussian weights has the covariance of the examples.
    within
        Bootstrap resamples. Empty if they have not been taken.
    examples
        How many there were.
    """

    mean: Named
    between: Named
    within: Named
    examples: int

    @property
    def resamples(self) -> int:
        """How many resamples a complete target has."""
        return DEVIATIONS - _rows(self.between)


def measure(statistics: Sequence[Statistic], channels: ChannelMaps) -> Named:
    """The values of all the statistics."""
    return _merged([statistic.measure(channels) for statistic in statistics])


def fit_target(statistics: Sequence[Statistic], values: Sequence[Named]) -> Target:
    """The target, without its resamples, from the statistics of each example."""
    if len(values) == 1:
        return Target(values[0], {}, {}, 1)
    each = stacked(values)
    arithmetic_mean = {name: x.mean(0, keepdim=True) for name, x in each.items()}
    deviations = _deviation(statistics, each, arithmetic_mean)
    # The mean is taken where the scatter is Gaussian: powers have their geometric mean.
    centre = {name: x.mean(0, keepdim=True) for name, x in deviations.items()}
    mean = displaced(statistics, arithmetic_mean, centre)

    rows = {name: (x - centre[name]) / math.sqrt(len(values) - 1) for name, x in deviations.items()}
    if len(values) > MOST_BETWEEN:
        rows = _fewer_rows(rows, MOST_BETWEEN)
    return Target(mean, {name: x.half() for name, x in rows.items()}, {}, len(values))


def resample(
    statistics: Sequence[Statistic], example: ChannelMaps, domain: Domain, own: Named, number: int
) -> Named:
    """The deviation of one bootstrap resample of an example from its `own` values."""
    stream, device = generator(BOOTSTRAP, number), domain.valid.device
    weights = PixelWeights(domain, bootstrap_weights(domain.shape, stream, device=device))
    values = measure(statistics, replace(example, weights=weights))
    limits = (-LARGEST_DEVIATION, LARGEST_DEVIATION)
    return {
        name: x.clamp(*limits).half() for name, x in _deviation(statistics, values, own).items()
    }


def draw_targets(
    statistics: Sequence[Statistic],
    target: Target,
    streams: Sequence[Generator],
    amplitude: float,
    resample_of: Callable[[int], Named],
) -> Named:
    """The statistics of a realisation for each random stream, with `amplitude` × the scatter.

    The covariance is C_between + C_within / N for N examples. The second term is all that one
    example can tell, and allows for the error of the mean of a few.
    """
    weight = GAIN * amplitude / math.sqrt(MIXED * target.examples)
    deviations = []
    for stream in streams:
        picks = torch.randperm(target.resamples, generator=stream)[:MIXED].tolist()
        signs = torch.randint(2, (MIXED,), generator=stream) * 2 - 1
        rows = stacked([resample_of(number) for number in picks])
        deviation = _weighted_sum(rows, signs * weight)
        if target.between:
            gaussian = torch.randn(_rows(target.between), generator=stream)
            between = _weighted_sum(target.between, gaussian * amplitude)
            deviation = {name: x + between[name] for name, x in deviation.items()}
        deviations.append(deviation)
    return displaced(statistics, target.mean, stacked(deviations))


def stacked(values: Sequence[Named]) -> Named:
    """Named tensors joined along their first axis."""
    return {name: torch.cat([one[name] for one in values]) for name in values[0]}


def sliced(values: Named, part: slice) -> Named:
    """A part of named tensors along their first axis."""
    return {name: x[part] for name, x in values.items()}


def _fewer_rows(rows: Named, count: int) -> Named:
    """Rows with nearly the same covariance, and exactly the same variances.

    The first half are the leading principal components of the standardised columns. The others
    are random mixtures of all the remaining components, which hold most of the sample variance of
    narrow bins. Scaling up the leading ones instead would make those bins move together.
    """
    matrix = torch.cat([x.flatten(1) for x in rows.values()], 1).double()
    standardised = matrix / matrix.norm(dim=0).clamp_min(1e-12)
    axes = torch.linalg.eigh(standardised @ standardised.T).eigenvectors
    remaining, leading = (axes.T @ matrix).tensor_split([len(matrix) - count // 2])

    shape = (len(remaining), count - len(leading))
    weights = torch.randn(shape, generator=generator(MIXTURES), dtype=torch.float64)
    mixtures = torch.linalg.qr(weights).Q.T.to(matrix.device) @ remaining
    mixtures *= remaining.norm(dim=0) / mixtures.norm(dim=0).clamp_min(1e-12)
    kept = torch.cat([leading, mixtures]).float()
    parts = kept.split([x[0].numel() for x in rows.values()], 1)
    return {
        name: part.reshape(count, *x.shape[1:])
        for (name, x), part in zip(rows.items(), parts, strict=True)
    }


def _weighted_sum(rows: Named, weights: Tensor) -> Named:
    weights = weights.to(next(iter(rows.values())).device)
    return {name: torch.tensordot(weights, x.float(), 1)[None] for name, x in rows.items()}


def _rows(values: Named) -> int:
    return len(next(iter(values.values()))) if values else 0


def _deviation(statistics: Sequence[Statistic], values: Named, mean: Named) -> Named:
    return _merged([statistic.deviation(values, mean) for statistic in statistics])


def displaced(statistics: Sequence[Statistic], mean: Named, deviation: Named) -> Named:
    """The values of all the statistics that have some deviations from their mean."""
    return _merged([statistic.displaced(mean, deviation) for statistic in statistics])


def _merged(parts: Sequence[Named]) -> Named:
    return {name: x for part in parts for name, x in part.items()}
