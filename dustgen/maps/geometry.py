"""The two geometries that maps lie on, a flat grid and the HEALPix sphere, behind one interface.

Maps have axes (..., y, x), which on the sphere are (..., 1, pixel). Their modes have axes
(..., mode): the half plane of `rfft2` row by row, or the a_ℓm in healpy's order. The transforms
are scaled so that white noise of unit variance has unit power in every mode.

Modes of nearly the same multipole form a shell. The tables that describe a grid's modes and shells
(`count`, `shell`, `share`, `ell`) are NumPy arrays. Everything else is a tensor.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
import scipy
import torch
from torch import Tensor

from dustgen.maps import fourier, harmonics
from dustgen.maps.core import Maps
from dustgen.maps.domain import is_periodic
from dustgen.maps.noise import SIGMA_PER_FWHM
from dustgen.maps.polarisation import eb_to_qu, qu_to_eb
from dustgen.maps.rings import Rings

Array = TypeVar("Array", Tensor, np.ndarray)
Device = torch.device | str

SHELLS_PER_STEP = 4
"""Shells of a flat map are this many times finer than the spacing of its modes."""


class Geometry(ABC):
    """What `Flat` and `Sphere` share.

    Attributes
    ----------
    shape
        The size of one map, (y, x).
    ell_per_k
        The multipole of a wavenumber of one radian per pixel.
    count
        How many real numbers each mode stands for, (mode,): 2 where its conjugate is left out.
    shell
        The shell of each mode, (mode,).
    ell, share
        The multipole of each shell, and its fraction of the variance of white noise, (shell,).
    """

    on_sphere: ClassVar[bool]

    @property
    @abstractmethod
    def ell_per_k(self) -> float: ...

    @cached_property
    @abstractmethod
    def count(self) -> np.ndarray: ...

    @abstractmethod
    def multipoles(self, device: Device = "cpu") -> Tensor:
        """The multipole ℓ of each mode, (mode,), in float64 on a `device`."""

    @abstractmethod
    def to_modes(self, maps: Array) -> Array:
        """The modes (..., mode) of `maps` (..., y, x), which are a tensor or a NumPy array."""

    @abstractmethod
    def to_pixels(self, modes: Array) -> Array:
        """The maps (..., y, x) that have some `modes` (..., mode)."""

    @abstractmethod
    def filter(self, maps: Tensor, transfer: Tensor) -> Tensor:
        """Multiply each mode of some maps by a transfer function.

        Parameters
        ----------
        maps
            With axes (..., y, x), and no invalid pixels.
        transfer
            A real function of `multipoles`, (..., mode). Its leading axes broadcast with theirs.

        Returns
        -------
        Tensor
            The filtered maps, in their own precision.
        """

    @abstractmethod
    def _laplacian(self, device: Device) -> Tensor:
        """The eigenvalue of −∇² for each mode, per steradian."""

    @abstractmethod
    def _swap(self, first: Tensor, second: Tensor, to_stokes: bool) -> tuple[Tensor, Tensor]:
        """E and B from Q and U, or the reverse."""

    def beam(self, fwhm: Any, device: Device = "cpu") -> Tensor:
        """The transfer function of Gaussian beams, b_ℓ = exp(−ℓ(ℓ + 1) σ² / 2).

        A flat grid has ℓ² for ℓ(ℓ + 1), and Q and U on the sphere have ℓ(ℓ + 1) − 4.

        Parameters
        ----------
        fwhm
            σ √(8 ln 2) in arcmin: a number, or an array of any shape (...).
        device
            Of the result.

        Returns
        -------
        Tensor
            With axes (..., mode), in float64.
        """
        fwhm = torch.as_tensor(fwhm, dtype=torch.float64, device=device)
        sigma = torch.deg2rad(fwhm / 60) * SIGMA_PER_FWHM
        return torch.exp(-0.5 * self._laplacian(device) * sigma[..., None] ** 2)

    def smooth(self, maps: Tensor, fwhm: Any) -> Tensor:
        """Smooth maps by Gaussian beams. For maps with holes, use `match_beams`.

        Parameters
        ----------
        maps
            With axes (..., y, x), and no invalid pixels.
        fwhm
            In arcmin: a number, or an array that broadcasts with the leading axes of the maps.

        Returns
        -------
        Tensor
            The smoothed maps.
        """
        return self.filter(maps, self.beam(fwhm, maps.device))

    def rings(self, edges: Any, device: Device = "cpu") -> Rings:
        """Bins of the modes, whose `mean` takes values (..., mode) to (..., ring).

        Parameters
        ----------
        edges
            Rising wavenumbers in radians per pixel, which are ℓ / `ell_per_k`.
        device
            Of the values to be binned.

        Returns
        -------
        Rings
            Ring i holds edges[i − 1] < k ≤ edges[i]. So the first and the last lie outside the
            edges. Its `k` and `modes` are in float64.
        """
        k = self.multipoles(device) / self.ell_per_k
        count = torch.tensor(self.count, device=device)
        return Rings.of_modes(k, count, torch.as_tensor(edges, dtype=torch.float64))

    def to_eb(self, maps: Tensor, fields: Sequence[str] = "QU", axis: int = -3) -> Tensor:
        """Put E and B, with healpy's signs, in the places of Q and U.

        Parameters
        ----------
        maps
            With y and x last, and no invalid pixels. A flat grid is taken as periodic.
        fields
            The names of the maps along `axis`. Without both Q and U, nothing changes.
        axis
            The axis of the fields.

        Returns
        -------
        Tensor
            Of the same shape. `eb_names(fields)` are the names of its fields.
        """
        return self._swap_fields(maps, list(fields), axis, "QU")

    def to_qu(self, maps: Tensor, fields: Sequence[str] = "EB", axis: int = -3) -> Tensor:
        """Put Q and U in the places of E and B. This is the inverse of `to_eb`.

        Parameters
        ----------
        maps
            With y and x last, and no invalid pixels.
        fields
            The names of the maps along `axis`. Without both E and B, nothing changes.
        axis
            The axis of the fields.

        Returns
        -------
        Tensor
            Of the same shape.
        """
        return self._swap_fields(maps, list(fields), axis, "EB")

    def _swap_fields(self, maps: Tensor, fields: list[str], axis: int, pair: str) -> Tensor:
        if not set(pair) <= set(fields):
            return maps
        first, second = fields.index(pair[0]), fields.index(pair[1])
        planes = list(maps.unbind(axis))
        planes[first], planes[second] = self._swap(planes[first], planes[second], pair == "EB")
        return torch.stack(planes, axis)


@dataclass(frozen=True)
class Flat(Geometry):
    """A flat grid of square pixels, and its Fourier modes. Smaller maps are padded with zeros.

    Parameters
    ----------
    shape
        The size of one map, (y, x).
    pixel_size
        In arcmin. If it is None, pixels count as 1′, so that beams are in pixels.
    handedness
        −1 where east is to the left of north, and +1 for the mirror image, as `Maps.handedness`.
    periodic
        Whether opposite edges join. If not, `smooth` does not wrap around them.
    """

    shape: tuple[int, int]
    pixel_size: float | None = None
    handedness: int = 1
    periodic: bool = True
    on_sphere = False

    @property
    def ell_per_k(self) -> float:
        """The multipole of a wavenumber of one radian per pixel."""
        return fourier.multipoles_per_wavenumber(self.pixel_size or 1.0)

    @cached_property
    def sky(self) -> "Flat":
        """A periodic grid that the maps can be cut from. That of an open map overhangs it."""
        if self.periodic:
            return self
        height, width = (16 * math.ceil(1.5 * side / 16) for side in self.shape)
        return replace(self, shape=(height, width), periodic=True)

    @cached_property
    def count(self) -> np.ndarray:
        """How many real numbers each mode stands for: 2 where its conjugate is left out."""
        columns = fourier.multiplicity(self.shape[1], torch.zeros((), dtype=torch.float64))
        return np.tile(columns.numpy(), self.shape[0])

    @cached_property
    def shell(self) -> np.ndarray:
        """The shell of each mode."""
        cycles_per_side = self._cycles_per_pixel() * max(self.shape)
        steps = np.rint(cycles_per_side * SHELLS_PER_STEP).astype(int)
        occupied = np.bincount(steps) > 0
        return (np.cumsum(occupied) - 1)[steps]

    @cached_property
    def share(self) -> np.ndarray:
        """The fraction of the variance of white noise that lies in each shell."""
        return np.bincount(self.shell, self.count) / math.prod(self.shape)

    @cached_property
    def ell(self) -> np.ndarray:
        """The mean multipole of each shell."""
        cycles = np.bincount(self.shell, self._cycles_per_pixel()) / np.bincount(self.shell)
        return 2 * math.pi * cycles * self.ell_per_k

    def multipoles(self, device: Device = "cpu") -> Tensor:
        k = fourier.wavenumbers(self.shape, half=True, device=device)
        return k.flatten() * self.ell_per_k

    def to_modes(self, maps: Array) -> Array:
        if isinstance(maps, Tensor):
            return torch.fft.rfft2(maps, self.shape, norm="ortho").flatten(-2)
        modes = scipy.fft.rfft2(maps, self.shape, norm="ortho", workers=torch.get_num_threads())
        return modes.reshape(*maps.shape[:-2], -1)

    def to_pixels(self, modes: Array) -> Array:
        plane = modes.reshape(*modes.shape[:-1], self.shape[0], -1)
        if isinstance(plane, Tensor):
            return fourier.irfft2(plane, self.shape, norm="ortho")
        return scipy.fft.irfft2(plane, self.shape, norm="ortho", workers=torch.get_num_threads())

    def filter(self, maps: Tensor, transfer: Tensor) -> Tensor:
        plane = transfer.to(maps).unflatten(-1, (self.shape[0], -1))
        return fourier.irfft2(torch.fft.rfft2(maps, self.shape) * plane, self.shape)

    def smooth(self, maps: Tensor, fwhm: Any) -> Tensor:
        if self.periodic:
            return super().smooth(maps, fwhm)
        # Near an open edge, each pixel is the weighted mean of the pixels that exist.
        weight = self.sky.smooth(maps.new_ones(self.shape), fwhm)
        smoothed = self.sky.smooth(maps, fwhm)
        inside = (..., slice(self.shape[0]), slice(self.shape[1]))
        return smoothed[inside] / weight[inside]

    def _laplacian(self, device: Device) -> Tensor:
        return self.multipoles(device) ** 2

    def _swap(self, first: Tensor, second: Tensor, to_stokes: bool) -> tuple[Tensor, Tensor]:
        rotate = eb_to_qu if to_stokes else qu_to_eb
        return rotate(first, second, self.handedness)

    def _cycles_per_pixel(self) -> np.ndarray:
        along_y, along_x = np.fft.fftfreq(self.shape[0]), np.fft.rfftfreq(self.shape[1])
        return np.hypot(along_y[:, None], along_x).ravel()


@dataclass(frozen=True)
class Sphere(Geometry):
    """The HEALPix grid in RING order, and its spherical harmonics.

    The transforms run on the CPU and carry no gradients. Results return to the caller's device.
    HEALPix has no exact quadrature: `to_modes` is the adjoint of `to_pixels` and only nearly its
    inverse, while `filter`, `smooth`, `to_eb` and `to_qu` fit the modes by least squares.

    Parameters
    ----------
    nside
        The resolution. One map has the shape (1, 12 nside²).
    lmax
        The highest multipole, by default 3 nside − 1. Its shell also stands for all finer scales.
    spin_two
        Whether maps are Q and U, (..., 2, 1, pixel), whose modes are E and B, (..., 2, mode).
    ring_weights
        Whether `to_modes` weights the rings so that large scales do not leak from the poles. It is
        then no adjoint, but serves in place of least squares, and is five times quicker. That is
        enough where all bands are treated alike, and so keep their mixing.
    """

    nside: int
    lmax: int = -1
    spin_two: bool = False
    ring_weights: bool = False
    on_sphere = True

    def __post_init__(self) -> None:
        if self.lmax < 0:
            object.__setattr__(self, "lmax", 3 * self.nside - 1)

    @property
    def shape(self) -> tuple[int, int]:
        """The size of one map, (1, pixels)."""
        return 1, 12 * self.nside**2

    @property
    def ell_per_k(self) -> float:
        """The inverse of the side of a pixel in radians."""
        return math.sqrt(self.shape[1] / (4 * math.pi))

    @property
    def sky(self) -> "Sphere":
        """The sphere itself, which has no edges."""
        return self

    @cached_property
    def count(self) -> np.ndarray:
        """How many real numbers each mode stands for: 1 for m = 0, and 2 for the rest."""
        return np.where(np.arange(len(self.shell)) <= self.lmax, 1.0, 2.0)

    @cached_property
    def shell(self) -> np.ndarray:
        """The shell of each mode, which is its ℓ."""
        return harmonics.multipoles(self.lmax)

    @property
    def share(self) -> np.ndarray:
        """The fraction of the variance of white noise that lies in each shell."""
        share = (2 * self.ell + 1) / self.shape[1]
        share[-1] += 1 - share.sum()
        return share

    @property
    def ell(self) -> np.ndarray:
        """The multipole of each shell."""
        return np.arange(self.lmax + 1.0)

    def multipoles(self, device: Device = "cpu") -> Tensor:
        return torch.tensor(self.shell, dtype=torch.float64, device=device)

    def to_modes(self, maps: Array) -> Array:
        if isinstance(maps, Tensor):
            return torch.from_numpy(self.to_modes(maps.numpy(force=True))).to(maps.device)
        if self.ring_weights:
            maps = maps * harmonics.quadrature_weights(self.nside).astype(maps.dtype, copy=False)
        components = maps[..., 0, :] if self.spin_two else maps
        alm = harmonics.adjoint_synthesis(components, self.nside, self.lmax)
        return alm.reshape(*maps.shape[:-2], -1) / self.ell_per_k

    def to_pixels(self, modes: Array) -> Array:
        if isinstance(modes, Tensor):
            return torch.from_numpy(self.to_pixels(modes.numpy(force=True))).to(modes.device)
        components = modes if self.spin_two else modes[..., None, :]
        maps = harmonics.synthesis(components, self.nside, self.lmax)
        return maps.reshape(*modes.shape[:-1], *self.shape) / self.ell_per_k

    def filter(self, maps: Tensor, transfer: Tensor) -> Tensor:
        return self.to_pixels(self._fitted_modes(maps) * transfer.to(maps))

    def coupled(self, spectra: np.ndarray, window: np.ndarray) -> np.ndarray:
        """The pseudo-spectra that maps with some spectra have once a window multiplies them.

        Parameters
        ----------
        spectra
            The power in each mode, (..., shell).
        window
            (1, pixel). Its mean square is divided out.

        Returns
        -------
        ndarray
            (..., shell).
        """
        power = self.count * np.abs(replace(self, spin_two=False).to_modes(window[None])[0]) ** 2
        window_power = np.bincount(self.shell, power) / ((2 * self.ell + 1) * (window**2).sum())
        angles = 2 * len(self.ell)
        overlap = harmonics.correlation_function(4 * np.pi * window_power, angles)
        # The white part keeps its level, also where the window is finer than the harmonics.
        white = spectra[..., -1:]
        correlation = harmonics.correlation_function(spectra - white, angles)
        return white + harmonics.power_spectrum(correlation * overlap, self.lmax)

    def _fitted_modes(self, maps: Tensor) -> Tensor:
        if self.ring_weights:
            return self.to_modes(maps)
        values = maps.numpy(force=True)
        components = values[..., 0, :] if self.spin_two else values
        alm = harmonics.analysis(components, self.nside, self.lmax)
        modes = alm.reshape(*maps.shape[:-2], -1) * self.ell_per_k
        return torch.from_numpy(modes).to(maps.device)

    def _laplacian(self, device: Device) -> Tensor:
        ell = self.multipoles(device)
        spin = 2 if self.spin_two else 0
        return (ell * (ell + 1) - spin**2).clamp(min=0)

    def _swap(self, first: Tensor, second: Tensor, to_stokes: bool) -> tuple[Tensor, Tensor]:
        scalars, stokes = replace(self, spin_two=False), replace(self, spin_two=True)
        source, target = (scalars, stokes) if to_stokes else (stokes, scalars)
        modes = source._fitted_modes(torch.stack([first, second], -3))
        first, second = target.to_pixels(modes).unbind(-3)
        return first, second


def geometry_of(maps: Maps, *, spin_two: bool = False) -> Flat | Sphere:
    """The geometry that some maps lie on.

    Parameters
    ----------
    maps
        Flat or HEALPix maps. If `maps.periodic` is None, it is judged from their edges.
    spin_two
        On the sphere, whether the transforms are to act on Q and U.

    Returns
    -------
    Flat or Sphere
    """
    if maps.healpix:
        return Sphere(maps.healpix.nside, spin_two=spin_two)
    return Flat(maps.shape, maps.pixel_size, maps.handedness, is_periodic(maps))


def eb_names(fields: Sequence[str]) -> tuple[str, ...]:
    """The names of fields after `Geometry.to_eb`."""
    if not {"Q", "U"} <= set(fields):
        return tuple(fields)
    return tuple({"Q": "E", "U": "B"}.get(name, name) for name in fields)
