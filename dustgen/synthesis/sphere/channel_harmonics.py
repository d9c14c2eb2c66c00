"""Spherical harmonics of channels, some of which are the Q and U of a spin-2 field.

Coefficients have axes (channel, ℓm), in healpy's order, with E and B in the places of Q and U.
Whole maps lie on a Gauss-Legendre grid (channel, ring, longitude), whose quadrature is exact.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from scipy.fft import next_fast_len

from dustgen.maps import harmonics

ACCURACY = 1e-4
"""Of the transforms at arbitrary points."""


@dataclass(frozen=True)
class ChannelHarmonics:
    """The transforms of some channels up to one multipole, in single precision.

    Attributes
    ----------
    lmax
        The highest multipole.
    count
        The number of channels.
    pairs
        The channels that are Q and U.
    grid_lmax
        If this is higher, the grid is the finer one that it needs.
    """

    lmax: int
    count: int
    pairs: tuple[tuple[int, int], ...] = ()
    grid_lmax: int = 0

    @property
    def ell(self) -> np.ndarray:
        """The multipole of each coefficient."""
        return _multipoles(self.lmax)

    @property
    def grid(self) -> tuple[int, int]:
        """The numbers of rings, and of pixels in each."""
        lmax = max(self.lmax, self.grid_lmax)
        return lmax + 1, next_fast_len(2 * lmax + 1, real=True)

    @cached_property
    def angles(self) -> tuple[np.ndarray, np.ndarray]:
        """The colatitude (ring, 1) and the longitude (1, pixel) of the grid."""
        import ducc0

        rings, pixels = self.grid
        return ducc0.misc.GL_thetas(rings)[:, None], np.arange(pixels)[None] * 2 * math.pi / pixels

    @cached_property
    def areas(self) -> np.ndarray:
        """The share of the sphere that a pixel of each ring covers, (ring, 1)."""
        import ducc0

        return (ducc0.misc.GL_weights(*self.grid)[:, None] / (4 * math.pi)).astype(np.float32)

    def mean(self, maps: np.ndarray) -> np.ndarray:
        """The mean over the sphere of maps (..., ring, longitude)."""
        return maps.sum(-1, dtype=float) @ self.areas[:, 0]

    def filtered(self, alm: np.ndarray, transfer: np.ndarray) -> np.ndarray:
        """Coefficients times a function of ℓ, (..., ℓ)."""
        return alm * transfer.astype(np.float32).take(self.ell, -1)

    def spectrum(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The cross-spectrum C_ℓ of two rows of coefficients."""
        products = first.real * second.real + first.imag * second.imag
        products[: self.lmax + 1] /= 2
        return 2 * np.bincount(self.ell, products) / (2 * np.arange(self.lmax + 1) + 1)

    def white(self, stream: torch.Generator) -> np.ndarray:
        """Gaussian coefficients with C_ℓ = 1."""
        size = (self.count, len(self.ell))
        alm = torch.randn(size, dtype=torch.complex64, generator=stream).numpy()
        alm[:, : self.lmax + 1] = alm[:, : self.lmax + 1].real * math.sqrt(2)
        return alm

    def resized(self, alm: np.ndarray, source: "ChannelHarmonics") -> np.ndarray:
        """Coefficients of another `lmax`, cut or padded with zeros to this one."""
        common = min(self.lmax, source.lmax)
        result = np.zeros((len(alm), len(self.ell)), np.complex64)
        result[:, self.ell <= common] = alm[:, source.ell <= common]
        return result

    def to_grid(self, alm: np.ndarray) -> np.ndarray:
        """The maps on the grid."""
        from ducc0.sht import synthesis_2d

        rings, pixels = self.grid
        grid = {"ntheta": rings, "nphi": pixels, "geometry": "GL"}
        return self._each(synthesis_2d, "alm", alm, np.float32, self.grid, grid)

    def from_grid(self, maps: np.ndarray) -> np.ndarray:
        """The coefficients of maps on the grid."""
        from ducc0.sht import analysis_2d

        grid = {"geometry": "GL"}
        return self._each(analysis_2d, "map", maps, np.complex64, self.ell.shape, grid)

    def to_healpix(self, alm: np.ndarray, nside: int) -> np.ndarray:
        """The values at the centres of HEALPix's pixels, (channel, pixel), in RING order."""
        from ducc0.sht import synthesis

        return self._each(
            synthesis, "alm", alm, np.float32, (12 * nside**2,), harmonics.rings(nside)
        )

    def from_healpix(self, maps: np.ndarray, iterations: int = 3) -> np.ndarray:
        """The coefficients of maps (channel, pixel) in RING order, for `lmax` under 3 nside."""
        from ducc0.sht import adjoint_synthesis

        nside = math.isqrt(maps.shape[1] // 12)
        rings, area = harmonics.rings(nside), 4 * math.pi / maps.shape[1]

        def quadrature(values: np.ndarray) -> np.ndarray:
            values = (values * area).astype(np.float32)
            return self._each(adjoint_synthesis, "map", values, np.complex64, self.ell.shape, rings)

        alm = quadrature(maps)
        for _ in range(iterations):
            alm += quadrature(maps - self.to_healpix(alm, nside))
        return alm

    def to_points(self, alm: np.ndarray, angles: np.ndarray) -> np.ndarray:
        """The values (channel, ...) at some (θ, φ), which are the last axis of `angles`."""
        from ducc0.sht import synthesis_general

        points = {"loc": angles.reshape(-1, 2), "epsilon": ACCURACY}
        return self._each(synthesis_general, "alm", alm, np.float32, angles.shape[:-1], points)

    def from_points(self, values: np.ndarray, angles: np.ndarray) -> np.ndarray:
        """Σ over points of value × Y*_ℓm, which is the adjoint of `to_points`."""
        from ducc0.sht import adjoint_synthesis_general as adjoint

        points = {"loc": angles.reshape(-1, 2), "epsilon": ACCURACY}
        flat = values.reshape(len(values), -1)
        return self._each(adjoint, "map", flat, np.complex64, self.ell.shape, points)

    def turn(self, values: np.ndarray, phases: np.ndarray) -> None:
        """Multiply each Q + iU among values (channel, ...) by some phases, in place."""
        for q, u in self.pairs:
            turned = (values[q] + 1j * values[u]) * phases
            values[q], values[u] = turned.real, turned.imag

    def _each(
        self,
        transform: Callable[..., np.ndarray],
        keyword: str,
        source: np.ndarray,
        dtype: type,
        shape: tuple[int, ...],
        options: dict[str, Any],
    ) -> np.ndarray:
        """One of ducc0's transforms, of each scalar channel and each pair."""
        result: np.ndarray = np.empty((self.count, *shape), dtype)
        options = options | {"lmax": self.lmax, "nthreads": torch.get_num_threads()}
        for rows in self._fields():
            field = source[rows]
            done = transform(**{keyword: field}, spin=2 * (len(field) - 1), **options)
            result[rows] = done.reshape(len(field), *shape)
        return result

    def _fields(self) -> Iterator[slice | list[int]]:
        """The rows of each, as slices where that saves a copy."""
        polarised = {channel for pair in self.pairs for channel in pair}
        yield from (slice(row, row + 1) for row in range(self.count) if row not in polarised)
        yield from (slice(q, u + 1) if u == q + 1 else [q, u] for q, u in self.pairs)


_multipoles = lru_cache(maxsize=8)(harmonics.multipoles)
