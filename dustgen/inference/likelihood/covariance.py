"""The covariance of all the spectra, as the operation that makes their errors independent.

In each bin, some combinations of the bands have unit noise and uncorrelated signals λ. The
spectrum of two of them, from n splits, is independent of every other, with the variance

    λ_a λ_b / ν_ss + (λ_a + λ_b) / ν_sn + n / (n − 1) / ν_nn,   doubled if a = b.

So a few smooth functions of ℓ describe thousands of bandpowers. Foregrounds that are not Gaussian
add variance along their own spectra alone.
"""

from dataclasses import dataclass

import numpy as np

from dustgen.inference.likelihood.data import as_matrices, pairs
from dustgen.inference.likelihood.mode_counts import ModeCounts


@dataclass(frozen=True)
class Corrections:
    """What the user's simulations add to Gaussian errors.

    Attributes
    ----------
    factors
        On the variance of each pair of combinations, (bin, pair), brightest first.
    excess
        For dust, synchrotron and their cross spectrum: a root of the covariance between bins that
        is beyond the Gaussian one, in units of that, (3, bin, bin).
    """

    factors: np.ndarray | float = 1.0
    excess: np.ndarray | None = None


class Covariance:
    """That of bandpowers whose mean is `signal`, under `noise`, both (bin, pair).

    Attributes
    ----------
    to_combinations
        From the spectra of the bands to those of the combinations over their errors, (bin, pair,
        pair).
    total
        Signal plus noise, made positive definite, (bin, band, band).
    """

    def __init__(
        self,
        signal: np.ndarray,
        noise: np.ndarray,
        splits: int,
        counts: ModeCounts,
        factors: np.ndarray | float = 1.0,
    ) -> None:
        noise = as_matrices(noise)
        rms = np.sqrt(noise.diagonal(0, 1, 2))[..., None]
        to_white = matrix_power(noise / rms / rms.swapaxes(1, 2), -0.5) / rms
        brightness, rotation = np.linalg.eigh(_transformed(as_matrices(signal), to_white))
        brightness, rotation = brightness[:, ::-1].clip(-0.5), rotation[..., ::-1]
        combinations = to_white @ rotation
        self.total = _transformed(
            (1 + brightness)[..., None] * np.eye(len(rms[0])), np.linalg.inv(combinations)
        )

        first, second = pairs(len(rms[0]))
        a, b = brightness[:, first], brightness[:, second]
        sky, mixed, own = 1 / counts.modes[..., None]
        variance = a * b * sky + (a + b) * mixed + own * splits / max(splits - 1, 1)
        variance = np.maximum(variance, own / 4) * factors
        autos = np.sqrt(1.0 + (first == second))
        relative = _congruence(combinations) / np.sqrt(variance)[..., None]
        self.to_combinations = relative / autos[:, None]

        # Back among the bands, whose axes hardly turn from bin to bin, the bins are decorrelated.
        within = _congruence(rotation.swapaxes(1, 2)) @ relative / autos[:, None]
        self._within = np.ascontiguousarray(within.swapaxes(1, 2))
        self._between = matrix_power(counts.correlation, -0.5)
        self._directions = self._shrunk = np.zeros((signal.size, 0))

    def whiten(self, residuals: np.ndarray) -> np.ndarray:
        """Independent unit errors (sample, bin × pair), from residuals (sample, bin, pair)."""
        within = residuals.swapaxes(0, 1) @ self._within
        white = np.tensordot(self._between, within, 1).swapaxes(0, 1).reshape(len(residuals), -1)
        white -= white @ self._directions @ self._shrunk.T
        return white

    def weighted(self, white: np.ndarray) -> np.ndarray:
        """The inverse covariance times some residuals, (bin, pair), from their whitened form."""
        white = white - white @ self._shrunk @ self._directions.T
        between = self._between @ white.reshape(len(self._between), -1)
        return (self._within @ between[..., None])[..., 0]

    def along(self, spectrum: np.ndarray) -> np.ndarray:
        """The whitened change, (bin, bin × pair), if one bin gains a `spectrum` (bin, pair)."""
        return self.whiten(np.eye(len(spectrum))[..., None] * spectrum)

    def widen(self, changes: np.ndarray) -> None:
        """Add the variance of some whitened `changes`, each with an amplitude of unit variance."""
        squares, vectors = np.linalg.eigh(changes @ changes.T)
        roots = np.sqrt(1 + squares.clip(0))
        # (1 + UUᵀ)^−½ = 1 − U Uᵀ / (root (1 + root)), for orthogonal columns of U.
        self._directions = changes.T @ vectors
        self._shrunk = self._directions / (roots * (1 + roots))

    def matrix(self) -> np.ndarray:
        """The covariance itself, (bin × pair, bin × pair)."""
        bins, size = self._within.shape[:2]
        root = np.linalg.inv(self.whiten(np.eye(bins * size).reshape(-1, bins, size)))
        return root.T @ root

    def variances(self) -> np.ndarray:
        """The diagonal of `matrix`, (bin, pair)."""
        bins, size = self._within.shape[:2]
        inverse = np.linalg.inv(self._within)
        changes = np.tensordot(
            np.linalg.inv(self._between), self._directions.reshape(bins, size, -1), 1
        )
        return (inverse**2).sum(1) + ((inverse.swapaxes(1, 2) @ changes) ** 2).sum(-1)


def matrix_power(matrices: np.ndarray, power: float) -> np.ndarray:
    """A power of symmetric matrices. Eigenvalues count as at least 10⁻¹² of the largest."""
    values, vectors = np.linalg.eigh(matrices)
    values = np.maximum(values, 1e-12 * values[..., -1:] + 1e-300)
    return vectors * values[..., None, :] ** power @ vectors.swapaxes(-1, -2)


def _transformed(matrices: np.ndarray, by: np.ndarray) -> np.ndarray:
    return by.swapaxes(-1, -2) @ matrices @ by


def _congruence(by: np.ndarray) -> np.ndarray:
    """The matrices (bin, pair, pair) that do `_transformed` to vectors over pairs."""
    first, second = pairs(by.shape[-1])
    left, right = by.swapaxes(1, 2)[:, first], by.swapaxes(1, 2)[:, second]
    both = left[..., first] * right[..., second] + left[..., second] * right[..., first]
    return both / (1 + (first == second))
