"""The Fourier modes of weighted flat maps, and how the weights couple them."""

import math

import numpy as np
import scipy.fft
import torch

from dustgen.maps import Flat
from dustgen.maps.fourier import wavevectors

ANGULAR_TERMS: dict[str, dict[int, float]] = {
    "00": {0: 1},
    "02": {2: 1},
    "++": {0: 0.5, 4: 0.5},
    "--": {0: 0.5, 4: -0.5},
}
"""The factor on each cos nΔ, in each kind of coupling."""


class WeightedPlane:
    """Transforms of maps times weights W, up to the last of some `edges` in ℓ.

    Its attributes and methods are those of `WeightedSphere`. No shell lies across an edge.
    """

    def __init__(self, flat: Flat, weights: np.ndarray, edges: np.ndarray) -> None:
        self.flat, self._weights = flat, weights
        ky, kx = np.broadcast_arrays(*(k.numpy() for k in wavevectors(flat.shape, half=True)))
        ell = np.hypot(ky, kx).ravel() * flat.ell_per_k
        bins = np.searchsorted(edges, ell, "right")
        self._shells = np.unique(flat.shell + bins, return_inverse=True)[1]
        self._sizes = np.bincount(self._shells, flat.count)
        self.multipoles = np.bincount(self._shells, flat.count * ell) / self._sizes

        self._kept = np.flatnonzero((ell > 0) & (ell < edges[-1]))
        self.shell, self.count = self._shells[self._kept], flat.count[self._kept]
        self._ky, self._kx = ky.ravel()[self._kept], kx.ravel()[self._kept]
        self._angle = np.arctan2(ky, kx)

        modes = self._to_modes(weights)
        self._correlation = self._to_pixels(np.abs(modes) ** 2) / weights.size
        # ∂W/∂x, ∂W/∂y, ∂²W/∂x² − ∂²W/∂y² and 2 ∂²W/∂x∂y, per pixel.
        factors = 1j * kx, 1j * ky, ky**2 - kx**2, -2 * kx * ky
        self._derivatives = [self._to_pixels(modes * factor) for factor in factors]

    @staticmethod
    def raising(ell: np.ndarray) -> np.ndarray:
        """ℓ², by which two derivatives multiply a mode."""
        return ell**2

    def shares(self) -> np.ndarray:
        """The weight of each shell within a bin. Modes count equally."""
        return self._sizes

    def derivative_squares(self) -> np.ndarray:
        """W², |∇W|² and |ð²W|², (3, pixel), with the derivatives per radian."""
        by_x, by_y, plus, cross = np.square(self._derivatives)
        scale = self.flat.ell_per_k**2
        squares = [self._weights**2, scale * (by_x + by_y), scale**2 * (plus + cross)]
        return np.reshape(squares, (3, -1))

    def scalar(self, values: np.ndarray) -> np.ndarray:
        """The modes of a map (y, x)."""
        return self._kept_modes(values * self._weights)

    def polarised(self, q: np.ndarray, u: np.ndarray, purify: bool) -> np.ndarray:
        """The modes of E and B, (2, mode).

        Pure B is the transform of W ∇²B over −k². Integration by parts moves the derivatives from
        Q and U to W and to the plane wave.
        """
        kx, ky = self._kx, self._ky
        squared = kx**2 + ky**2
        cosine, sine = (kx**2 - ky**2) / squared, 2 * kx * ky / squared
        q_modes, u_modes = self.scalar(q), self.scalar(u)
        e = cosine * q_modes + sine * u_modes
        b = cosine * u_modes - sine * q_modes
        if purify:
            by_x, by_y, plus, cross = self._derivatives
            along_x = self._kept_modes(u * by_x - q * by_y)
            along_y = self._kept_modes(q * by_x + u * by_y)
            curved = self._kept_modes(u * plus - q * cross)
            b += (2j * (kx * along_x - ky * along_y) - curved) / squared
        return np.array([e, self.flat.handedness * b])

    def coupled(self, rows: np.ndarray, kind: str) -> np.ndarray:
        """Σ_ℓ rows_ℓ M_ℓℓ′, (row, ℓ′).

        Modes at an angle Δ couple by |W(k − k′)|² times 1, cos 2Δ, cos² 2Δ or sin² 2Δ.
        """
        terms = ANGULAR_TERMS[kind]
        # cos nΔ = cos nφ cos nφ′ + sin nφ sin nφ′ makes each term a convolution.
        waves = [(share, np.cos(n * self._angle)) for n, share in terms.items()]
        waves += [(share, np.sin(n * self._angle)) for n, share in terms.items() if n]
        result = np.empty(rows.shape)
        for index, row in enumerate(rows):
            plane = (row / self._sizes)[self._shells].reshape(self._angle.shape)
            total = np.zeros_like(plane)
            for share, wave in waves:
                convolved = self._to_modes(self._to_pixels(plane * wave) * self._correlation)
                total += share * wave * convolved.real
            result[index] = np.bincount(self._shells, self.flat.count * total.ravel())
        return result

    def _kept_modes(self, values: np.ndarray) -> np.ndarray:
        """Scaled so that their mean square is a C_ℓ."""
        scale = 1 / (self.flat.ell_per_k * math.sqrt(values.size))
        return scale * self._to_modes(values).ravel()[self._kept]

    def _to_modes(self, values: np.ndarray) -> np.ndarray:
        return scipy.fft.rfft2(values, workers=torch.get_num_threads())

    def _to_pixels(self, modes: np.ndarray) -> np.ndarray:
        return scipy.fft.irfft2(modes, self.flat.shape, workers=torch.get_num_threads())
