"""The public functions: labelled statistics of arrays or tensors."""

import math
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dustgen.errors import DustgenError, whole_number
from dustgen.runtime import computation
from dustgen.wph.covariances import SECTORS, Octave, Scattering
from dustgen.wph.fields import Fields
from dustgen.wph.labels import Label, ScatteringLabel, scattering_labels
from dustgen.wph.moments import Moments
from dustgen.wph.operation import uncompiled, under_transform, with_all_derivatives
from dustgen.wph.transforms import half_transform
from dustgen.wph.wavelets import Shape, octave_count

MOST_DIRECTIONS = 64
MOST_SHIFTS = 16
MOST_COVARIANCES = 4_000_000


@dataclass(frozen=True)
class Coefficients:
    """Statistics of maps, each with a label that says what it is.

    Parameters
    ----------
    values
        A tensor (..., coefficient), whose leading axes are the batch axes of the maps.
    labels
        A `Label` or a `ScatteringLabel` for each coefficient.
    """

    values: Tensor
    labels: tuple[Label, ...] | tuple[ScatteringLabel, ...]

    def select(self, **wanted: Any) -> "Coefficients":
        """The coefficients whose labels have some values, as in `select(kind="S11", j1=[0, 1])`.

        Parameters
        ----------
        **wanted
            For any field of the labels, a value, or a list or range of values.

        Returns
        -------
        Coefficients
            Those that meet every condition, in their order. Derivatives pass through.
        """
        labels: Any = self.labels
        places = list(range(len(labels)))
        for name, allowed in wanted.items():
            if name not in labels[0]._fields:
                raise DustgenError(f"labels have no {name!r}: use {', '.join(labels[0]._fields)}")
            if isinstance(allowed, str) or not isinstance(allowed, Container):
                allowed = [allowed]
            present = {getattr(labels[place], name) for place in places}
            places = [place for place in places if getattr(labels[place], name) in allowed]
            if not places:
                raise DustgenError(f"nothing has {wanted}: {name} can be {sorted(present)}")
        return Coefficients(self.values[..., places], tuple(labels[place] for place in places))


@uncompiled
@computation(differentiable=True)
def coefficients(
    x: ArrayLike | Tensor,
    y: ArrayLike | Tensor | None = None,
    J: int | None = None,
    L: int = 4,
    dn: int = 4,
    *,
    weights: ArrayLike | Tensor | None = None,
) -> Coefficients:
    """The wavelet phase harmonic (WPH) and scaling moments of periodic maps.

    A moment is Cov([x ⋆ ψ₁]^p₁(r + τ), [y ⋆ ψ₂]^p₂(r)), where ψ are wavelets, τ is a shift, and
    [z]^p = |z| exp(ip arg z) (Allys et al. 2020; Régaldo-Saint Blancard et al. 2023). Values and
    order are those of PyWPH with `norm=None`.

    Parameters
    ----------
    x
        Real or complex maps (..., y, x). Leading axes are a batch.
    y
        Maps of the same shape, for the cross moments of x with y.
    J
        The number of octaves; by default log2(side) - 1.
    L
        The number of directions in a half turn.
    dn
        Shifts are 2, 4, ..., 2**dn pixels long.
    weights
        Pixel weights (y, x), applied after the wavelet and the harmonic. Only their ratios matter.

    Returns
    -------
    Coefficients
        Complex values (..., coefficient) in the unit of x times that of y, with a `Label` each.
        They have the device and precision of x (double if x is of a size beyond 1e±12), and
        derivatives of any order, in reverse and forward mode and under `torch.func`.
    """
    maps = torch.stack(_checked_pair(x, y), -3)
    *batch, count, height, width = maps.shape
    maps = maps.reshape(-1, count, height, width)
    J = octave_count((height, width), J)
    L = whole_number("L", L, 2, MOST_DIRECTIONS)
    dn = whole_number("dn", dn, 0, MOST_SHIFTS)
    moments = _moments(J, L, dn, y is not None, maps.is_complex())

    def measure(maps: Tensor, weights: Tensor | None = None) -> Tensor:
        fields = Fields(maps, L, None if weights is None else lambda j, grid: weights)
        return moments(fields, last=True)

    maps, units = _in_own_units(maps)
    values = with_all_derivatives(measure, maps, *_checked_weights(weights, maps))
    unit_of_x, unit_of_y = units[:, :1], units[:, -1:]
    values = values[:, 0] * unit_of_x * unit_of_y
    return Coefficients(values.reshape(*batch, -1), tuple(moments.labels))


@uncompiled
@computation(differentiable=True)
def scattering(
    x: ArrayLike | Tensor,
    y: ArrayLike | Tensor | None = None,
    J: int | None = None,
    L: int = 4,
    *,
    weights: ArrayLike | Tensor | None = None,
    channels: bool = False,
) -> Coefficients:
    """The scattering covariances of periodic maps.

    With ψ a wavelet and φ a band-pass at a coarser octave, these are the norms of |x ⋆ ψ| and the
    covariances among the fields x ⋆ φ and |x ⋆ ψ| ⋆ φ, after Cheng et al. (2024), "Scattering
    spectra models for physics". `ScatteringLabel` has the formula of each kind.

    The band-passes are real, in place of that paper's second wavelet, so every value is real. None
    is normalised, and none changes when a map is shifted or a constant is added. For a Gaussian
    field, from octave 1 on, "mean"² / "power" is π/4, ("fourth" / "power")² is 2 and "skew" is 0.

    Parameters
    ----------
    x
        Maps (..., y, x). Leading axes are a batch. A complex map counts as two channels, its real
        and its imaginary part.
    y
        Maps of the same shape, for only the cross statistics of x with y. Their channels are
        numbered after those of x.
    J
        The number of octaves; by default log2(side) - 1.
    L
        The number of directions in a half turn.
    weights
        Pixel weights (y, x), applied after the wavelet and the modulus. Only their ratios matter.
        Fill holes first, and give the edges of an open map a weight of 0.
    channels
        Whether the maps are (..., channel, y, x). The result then has the statistics of each
        channel and the cross statistics of each pair.

    Returns
    -------
    Coefficients
        Real values (..., coefficient) with a `ScatteringLabel` each. They are in the product of the
        units of their two channels, but for the kind "mean", which is in its channel's unit. They
        have the device and precision of x (double if x is of a size beyond 1e±12), and
        derivatives of any order, in reverse and forward mode and under `torch.func`.
    """
    parts = [_real_channels(maps, channels) for maps in _checked_pair(x, y)]
    maps = torch.cat(parts, -3)
    *batch, count, height, width = maps.shape
    maps = maps.reshape(-1, count, height, width)
    J = octave_count((height, width), J)
    L = whole_number("L", L, 2, MOST_DIRECTIONS)
    first_of_y = None if y is None else parts[0].shape[-3]
    labels, places, first, second, power = _layout(J, L, count, first_of_y, maps.device)
    transform = _scattering((height, width), J, L, count, maps.dtype, maps.device)

    def measure(maps: Tensor, weights: Tensor | None = None) -> Tensor:
        half = half_transform(maps)
        octaves = transform(half, None if weights is None else lambda j, grid: weights)
        return torch.cat([_flattened(octave) for octave in octaves], 1)[:, places]

    # No statistic depends on the mean, and a large one would cost precision.
    maps, units = _in_own_units(maps - maps.detach().mean((-2, -1), keepdim=True))
    values = with_all_derivatives(measure, maps, *_checked_weights(weights, maps))
    values = values * units[:, first] * units[:, second] ** (power - 1)
    return Coefficients(values.reshape(*batch, -1), labels)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _moments(J: int, L: int, dn: int, cross: bool, is_complex: bool) -> Moments:
    if cross:
        return Moments(J, L, dn, channels=2, pairs=((0, 1),), is_complex=is_complex)
    return Moments(J, L, dn, channels=1, is_complex=is_complex)


@lru_cache(maxsize=2)
@torch.inference_mode(False)
def _scattering(
    shape: Shape, J: int, L: int, channels: int, dtype: torch.dtype, device: torch.device
) -> Scattering:
    return Scattering(shape, range(J), L, [channels], device, dtype=dtype, exact=True)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _layout(
    J: int, L: int, channels: int, first_of_y: int | None, device: torch.device
) -> tuple[tuple[ScatteringLabel, ...], Tensor, Tensor, Tensor, Tensor]:
    """The labels, and for each its place among `_flattened` octaves, channels and power of x."""
    count = sum((channels * L * (j + 1)) ** 2 for j in range(J)) // 2
    if count > MOST_COVARIANCES:
        raise DustgenError(
            f"{channels} channels with J = {J} and L = {L} have {count:,} covariances, and "
            f"{MOST_COVARIANCES:,} is the most: use fewer channels, octaves or directions"
        )
    labels = []
    table = []
    for place, label in enumerate(scattering_labels(J, L, channels, SECTORS)):
        if label is None:
            continue
        if first_of_y is None or (label.c1 < first_of_y) != (label.c2 < first_of_y):
            labels.append(label)
            table.append((place, label.c1, label.c2, 1 if label.kind == "mean" else 2))
    places, first, second, power = torch.tensor(table, device=device).T
    return tuple(labels), places, first, second, power


def _flattened(octave: Octave) -> Tensor:
    """The statistics of an octave as (batch, place), in the order of `scattering_labels`."""
    mean, power, fourth = octave.norms.unbind(-1)
    # The root has the unit of the covariances. The floor keeps its gradient finite on a blank map.
    root = fourth.clamp_min(torch.finfo(fourth.dtype).tiny).sqrt()
    parts = [mean, power, root, octave.grams[0], octave.sectors]
    return torch.cat([part.flatten(1) for part in parts if part is not None], 1)


def _real_channels(maps: Tensor, has_channels: bool) -> Tensor:
    """Real maps (..., channel, y, x)."""
    if not has_channels:
        maps = maps[..., None, :, :]
    if maps.ndim < 3:
        raise DustgenError(
            f"x has shape {tuple(maps.shape)}: with channels=True, expected (..., channel, y, x)"
        )
    if maps.is_complex():
        return torch.stack([maps.real, maps.imag], -3).flatten(-4, -3)
    return maps


def _in_own_units(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Maps divided by their largest absolute values, and those, with axes (batch, channel)."""
    units = maps.detach().abs().amax((-2, -1))
    units = torch.where(units > 0, units, 1)
    maps = maps / units[..., None, None]
    # Squares of column densities in cm⁻², or of intensities in SI units, do not fit a float32.
    if not under_transform() and units.log().abs().max() > math.log(1e12):
        units = units.double()
    return maps, units


def _checked_pair(x: ArrayLike | Tensor, y: ArrayLike | Tensor | None) -> list[Tensor]:
    """x, and y if there is one, as tensors on the device of x."""
    x = _checked_maps(x, "x")
    if y is None:
        return [x]
    y = _checked_maps(y, "y")
    if x.shape != y.shape:
        raise DustgenError(
            f"x has shape {tuple(x.shape)} and y {tuple(y.shape)}: they must be equal"
        )
    return [x, y.to(x.device)]


def _checked_maps(values: ArrayLike | Tensor, name: str) -> Tensor:
    if isinstance(values, list | tuple) and {type(item) for item in values} == {Tensor}:
        values = torch.stack(values)
    if not isinstance(values, Tensor):
        array: np.ndarray = np.ma.asarray(values)
        if np.ma.is_masked(array):
            raise DustgenError(f"{name} has masked pixels: fill them, and give them a weight of 0")
        if array.dtype.kind not in "biufc":
            raise DustgenError(f"{name} holds values of type {array.dtype}: expected numbers")
        # FITS files are big-endian, which torch does not take.
        values = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    if values.ndim < 2 or values.numel() == 0:
        raise DustgenError(
            f"{name} has shape {tuple(values.shape)}: expected maps with axes (..., y, x)"
        )
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    # Under vmap no branch may depend on the values. A NaN then shows in the result.
    if not under_transform() and not values.isfinite().all():
        raise DustgenError(
            f"{name} has NaN or infinite pixels: fill them, and give them a weight of 0"
        )
    return values


def _checked_weights(weights: ArrayLike | Tensor | None, maps: Tensor) -> list[Tensor]:
    """Weights of mean 1 with axes (1, 1, 1, y, x), in a list that is empty if there are none."""
    if weights is None:
        return []
    if isinstance(weights, np.ma.MaskedArray):
        weights = weights.filled(0)
    weights = _checked_maps(weights, "weights").to(maps.device)
    shape = tuple(maps.shape[-2:])
    if weights.shape != shape or weights.is_complex() or weights.min() < 0 or weights.max() == 0:
        raise DustgenError(
            f"weights must be one real {shape} map, never negative and somewhere positive"
        )
    # Cast last: the inverse variances of maps in SI units do not fit a float32.
    weights = (weights / weights.mean()).to(maps.real.dtype)
    return [weights[None, None, None]]
