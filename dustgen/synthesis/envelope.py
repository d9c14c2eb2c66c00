"""The envelope of an uneven map: x = level + strength × texture, with level and strength smooth.

x is a stack of stretched, local maps (band, field, y, x), such as log I, Q/I and U/I.
`smooth_part`, `overlap` and `local_strength` hold on any geometry. The rest is for flat maps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from dustgen.maps import Flat
from dustgen.maps.flat_smoothing import beam_transfer
from dustgen.maps.fourier import wavevectors
from dustgen.wph.wavelets import Shape

Smoother = Callable[[Tensor, float], Tensor]
"""Smooths maps (..., y, x) by a multiple of the envelope's width. On a `Geometry` it is
`lambda maps, multiple: geometry.smooth(maps, multiple * fwhm)`."""

WIDTH = 1 / 4
"""The FWHM of the envelope's kernel, over the side of a square with the map's valid area."""
CELLS = 64
"""Envelopes are measured and kept on at most about this many cells along that side."""
PASSES = (4, 2, 1, 1, 1)
"""The widths by which the level is approached. The wide ones carry it into holes."""
OVERLAP = 0.55
"""The width of the pass that makes up for the power that is lost at the cut."""
ELONGATIONS, TURNS = (2, 4, 8), (-0.05, 0, 0.05)
"""The kernel may be this many times longer and narrower, at these angles to the level's ridges."""
BROADEST = 1 / 4
"""Smoothing a texture by this share of the width leaves its broadest structure."""
BETTER = 0.7
"""A long kernel must leave under this share of the variance that a round one leaves in that."""
WEAKEST = 0.15
"""The least strength. Flat parts of a map are not magnified further."""
LEVEL_LIMIT, STRENGTH_LIMIT = 2.2, 0.3
"""What chance gives large homogeneous maps, at most: the rms of the level over the typical size of
the texture's broadest structure, and the rms of log strength."""
PERIODIC_SLACK, OPEN_SLACK = 8, 44
"""The limits rise as 1 + slack / side, in pixels. An open map has slopes from beyond its edges."""


@dataclass(frozen=True, eq=False)
class Envelope:
    """A level and a strength on coarse cells, which cover a map of any size.

    Attributes
    ----------
    level
        (band, field, row, column).
    strength
        (field, row, column), about 1. Bands share it, so that their differences keep their meaning,
        and so do Q and U.
    coverage
        (row, column): the share of each cell's pixels that were valid.
    periodic
        Whether its opposite edges join.
    unevenness
        How far it is beyond what homogeneous maps show by chance. They stay under 1.
    """

    level: Tensor
    strength: Tensor
    coverage: Tensor
    periodic: bool
    unevenness: float

    def cover(self, shape: Shape) -> Tensor:
        """1 on the pixels of a map where the envelope was measured, falling to 0 in its holes."""
        relative = self.coverage / self.coverage[self.coverage > 0].median()
        return (2 * _on_pixels(relative, shape, self.periodic) - 0.5).clamp(0, 1)

    def applied(self, texture: Tensor) -> Tensor:
        """The x of a texture that is independent of the envelope."""
        shape = texture.shape[-2], texture.shape[-1]
        return _on_pixels(self.level, shape, self.periodic) + self.strength_on(shape) * texture

    def strength_on(self, shape: Shape) -> Tensor:
        """The strength on the pixels of a map."""
        return _on_pixels(self.strength.log(), shape, self.periodic).exp()


def smooth_part(x: Tensor, weights: Tensor, smooth: Smoother) -> Tensor:
    """The level of maps (..., y, x), whose pixels have `weights` from 0 to 1.

    Each pass adds the local mean of what is left. That follows a gradient up to an edge, and makes
    the cut in scale sharper than a Gaussian's.
    """
    level = _mean(x, weights).expand_as(x)
    for multiple in PASSES:
        level = level + _local_mean(x - level, weights, smooth, multiple)
    return level


def overlap(rest: Tensor, weights: Tensor, smooth: Smoother) -> Tensor:
    """What to add to a level that goes under a new texture, from rest = x − level.

    Near the cut, the level has a share h of each mode and the texture 1 − h. Once they are
    independent their powers add, to only h² + (1 − h)². This raises h to about √(1 − (1 − h)²).
    """
    return _local_mean(rest, weights, smooth, OVERLAP)


def local_strength(power: Tensor, weights: Tensor, smooth: Smoother) -> Tensor:
    """The local rms over the global one, from a power (..., y, x) such as (x − level)²."""
    relative = (power / _mean(power, weights)).nan_to_num(1)
    variance = torch.ones_like(relative)
    for _ in range(2):
        variance = variance * (1 + _local_mean(relative / variance - 1, weights, smooth, 1))
        variance = variance.clamp_min(WEAKEST**2)
    return variance.sqrt()


def split(x: Tensor, periodic: bool, pair: Sequence[int]) -> tuple[Envelope, Tensor]:
    """The envelope and the texture of x, which is NaN in holes. `pair` are its polarised fields."""
    envelope, level = envelope_and_level(x, periodic, pair)
    shape = x.shape[-2], x.shape[-1]
    rest = x - _on_pixels(level.to(x), shape, periodic)
    return envelope, rest / envelope.strength_on(shape)


def envelope_and_level(x: Tensor, periodic: bool, pair: Sequence[int]) -> tuple[Envelope, Tensor]:
    """That envelope, and its level on the cells before the `overlap` is added."""
    valid = x.isfinite().all(0).all(0)
    shape, side = (valid.shape[0], valid.shape[1]), math.sqrt(valid.sum())
    cell = max(2, side / CELLS, max(shape) / (3 * CELLS))
    cells = max(2, round(shape[0] / cell)), max(2, round(shape[1] / cell))
    weights = _on_cells(valid.double(), cells)

    def cell_means(maps: Tensor) -> Tensor:
        return _on_cells(maps.where(valid, 0).double(), cells) / weights.clamp_min(1e-12)

    # The first band's unpolarised fields, if it has any, decide the kernel and the unevenness.
    coarse = cell_means(x)
    leading = [field for field in range(x.shape[1]) if field not in pair] or list(pair)
    grid, fwhm = Flat(cells, periodic=periodic), WIDTH * side / cell
    smooth = _best_smoother(coarse[0, leading[0]], weights, grid, fwhm)
    level = smooth_part(coarse, weights, smooth)

    # Broad and fine structure count alike towards the strength.
    strength = torch.ones_like(level[0])
    for baseline in (level[0], coarse[0].where(weights > 0, level[0])):
        power = cell_means((x[0] - _on_pixels(baseline, shape, periodic)).square())
        power[list(pair)] = power[list(pair)].sum(0)
        strength = strength * local_strength(power, weights, smooth).sqrt()

    round_kernel = partial(_smoothed, grid, (fwhm, fwhm), 0.0)
    broadest = _local_mean((coarse - level)[0, leading], weights, round_kernel, BROADEST)
    # For Gaussian values, 1.48 × the median of |x| is the rms. It ignores a bright core.
    typical = 1.48 * broadest[:, weights > 0].abs().median(1).values
    of_level = _rms(level[0, leading], weights) / typical.clamp_min(1e-6) / LEVEL_LIMIT
    of_strength = (_rms(strength.log(), weights) / STRENGTH_LIMIT).sqrt()
    slack = 1 + (PERIODIC_SLACK if periodic else OPEN_SLACK) / side
    unevenness = float(max(of_level.max(), of_strength.max())) / slack

    raised = level + overlap(coarse - level, weights, smooth)
    return Envelope(raised.float(), strength.float(), weights.float(), periodic, unevenness), level


def _best_smoother(guide: Tensor, weights: Tensor, grid: Flat, fwhm: float) -> Smoother:
    """A round kernel, or a long one of the same area if that fits far better, as along a plane."""

    round_one = partial(_smoothed, grid, (fwhm, fwhm), 0.0)

    def misfit(smooth: Smoother) -> float:
        left = guide - smooth_part(guide, weights, smooth)
        return float(_rms(_local_mean(left, weights, round_one, BROADEST), weights) ** 2)

    # Ridges run across the slopes, whose mean direction is half the argument of Σ (∂x + i ∂y)².
    slope_y, slope_x = torch.gradient(smooth_part(guide, weights, round_one))
    ridges = float(_mean(torch.complex(slope_x, slope_y) ** 2, weights).angle()) / 2 + math.pi / 2
    long_ones = [
        partial(_smoothed, grid, (fwhm * ratio, fwhm / ratio), ridges + turn)
        for ratio in ELONGATIONS
        for turn in TURNS
    ]
    best = min(long_ones, key=misfit)
    return best if misfit(best) < BETTER * misfit(round_one) else round_one


def _smoothed(
    grid: Flat, widths: tuple[float, float], angle: float, maps: Tensor, multiple: float
) -> Tensor:
    """Maps under an elliptical Gaussian, whose FWHM along and across an angle are in pixels."""
    height, width = grid.shape
    sky = grid if grid.periodic else Flat((2 * height, 2 * width))
    ky, kx = wavevectors(sky.shape, half=True, device=maps.device)
    along = kx * math.cos(angle) + ky * math.sin(angle)
    across = ky * math.cos(angle) - kx * math.sin(angle)
    transfer = beam_transfer(torch.hypot(along * widths[0], across * widths[1]), multiple)
    return sky.filter(maps, transfer.flatten())[..., :height, :width]


def _mean(x: Tensor, weights: Tensor) -> Tensor:
    return (x * weights).sum((-2, -1), keepdim=True) / weights.sum()


def _rms(x: Tensor, weights: Tensor) -> Tensor:
    """About the mean, for each of some maps (..., y, x)."""
    return _mean((x - _mean(x, weights)).square(), weights).sqrt()[..., 0, 0]


def _local_mean(x: Tensor, weights: Tensor, smooth: Smoother, multiple: float) -> Tensor:
    """Σ w x / Σ w under the kernel, which falls to 0 far from any weight."""
    return smooth(x * weights, multiple) / smooth(weights, multiple).clamp_min(0.01)


def _on_cells(maps: Tensor, cells: Shape) -> Tensor:
    pooled = adaptive_avg_pool2d(maps.reshape(-1, *maps.shape[-2:]), cells)
    return pooled.view(*maps.shape[:-2], *cells)


def _on_pixels(coarse: Tensor, shape: Shape, periodic: bool) -> Tensor:
    """Cells (..., row, column) spread over a map, by cubic interpolation."""
    along_y, along_x = map(partial(_cubic, periodic=periodic), shape, coarse.shape[-2:])
    return along_y.to(coarse) @ coarse @ along_x.to(coarse).T


def _cubic(pixels: int, cells: int, periodic: bool) -> Tensor:
    """The weights (pixel, cell) of a Catmull-Rom spline. Torch's bicubic ripples on a slope."""
    position = (torch.arange(pixels, dtype=torch.float64) + 0.5) * cells / pixels - 0.5
    nearest = position.floor().long()[:, None] + torch.arange(-1, 3)
    d = (position[:, None] - nearest).abs()
    weights = torch.where(d < 1, 1 + d**2 * (1.5 * d - 2.5), -0.5 * (d - 1) * (d - 2) ** 2)
    nearest = nearest % cells if periodic else nearest.clamp(0, cells - 1)
    return weights.new_zeros(pixels, cells).scatter_add(1, nearest, weights)
