"""The corrections to Gaussian errors that some simulations call for.

A hundred simulations cannot fill a matrix of thousands of rows. They can give smooth factors on
the variances, the correlation of neighbouring bins, and the few strong modes of the foregrounds.
"""

import math

import numpy as np

from dustgen.errors import DustgenError
from dustgen.inference.likelihood.covariance import Corrections, Covariance, matrix_power
from dustgen.inference.likelihood.data import pairs
from dustgen.inference.likelihood.mode_counts import smoothed
from dustgen.stats.bandpowers import Bandpowers

FEWEST = 20
BRIGHT = 3
"""The brightest combinations of the bands each have their own factors. The rest share them."""


def check_simulations(simulations: Bandpowers, powers: Bandpowers) -> None:
    """Refuse simulations that are too few, or that were not measured as the data were."""
    if len(simulations) < FEWEST:
        raise DustgenError(
            f"there are {len(simulations)} simulations: give {FEWEST} or more, or none"
        )
    same = {
        "bins": np.array_equal(simulations.edges, powers.edges),
        "bands": simulations.freqs == powers.freqs,
        "unit": "B" in simulations.names and simulations.units[-1] == powers.units[-1],
        "number of splits": simulations.splits == powers.splits,
        "mask": math.isclose(simulations.sky_fraction, powers.sky_fraction, rel_tol=0.05),
    }
    for name in (name for name, agrees in same.items() if not agrees):
        raise DustgenError(
            f"the simulations and the data differ in their {name}: measure both in the same way"
        )


def variance_factors(residuals: np.ndarray, gaussian: Covariance, ell: np.ndarray) -> np.ndarray:
    """The variance of residuals (simulation, bin, pair) over the `gaussian` one, (bin, pair).

    The spectra of the two brightest combinations, which are foregrounds, are left to `excess`.
    """
    relative = np.einsum("bpq,sbq->sbp", gaussian.to_combinations, residuals, optimize=True)
    variances = (relative**2).sum(0) / (len(residuals) - 1)
    first, second = np.minimum(pairs(len(gaussian.total[0])), BRIGHT)
    factors = np.ones(variances.shape)
    for kind in {(a, b) for a, b in zip(first, second, strict=True) if b > 1}:
        chosen = (first == kind[0]) & (second == kind[1])
        factors[:, chosen] = smoothed(variances[:, chosen].mean(1), ell, 2)[:, None]
    return factors


def orthonormal(changes: np.ndarray) -> np.ndarray:
    """The orthonormal rows that are nearest to some rows."""
    unit = changes / np.linalg.norm(changes, axis=1, keepdims=True).clip(1e-150)
    return matrix_power(unit @ unit.T, -0.5) @ unit


def corrections(
    residuals: np.ndarray,
    scaled: Covariance,
    factors: np.ndarray,
    foregrounds: list[np.ndarray],
    ell: np.ndarray,
) -> Corrections:
    """The `factors`, with what the covariance that has them still lacks along the foregrounds."""
    white = scaled.whiten(residuals)
    amplitudes = [white @ orthonormal(scaled.along(part)).T for part in foregrounds]
    return Corrections(factors, np.array([_excess(one, ell) for one in amplitudes]))


def _excess(amplitudes: np.ndarray, ell: np.ndarray) -> np.ndarray:
    """A root of the part beyond 1 of the covariance of amplitudes (simulation, bin).

    Eigenvalues of their correlation that chance could give (under the edge of Marchenko and
    Pastur's law) are replaced by their mean. A covariance under 1 is not believed, since it comes
    from simulations that all share their foregrounds.
    """
    count, bins = amplitudes.shape
    if not amplitudes.any():  # The foreground is held at 0.
        return np.zeros((bins, bins))
    rms = np.sqrt(smoothed((amplitudes**2).sum(0) / (count - 1), ell, 3))
    values, vectors = np.linalg.eigh((amplitudes / rms).T @ (amplitudes / rms) / (count - 1))
    chance = np.ones(bins, bool)
    for _ in range(3):
        chance = values <= 1.1 * values[chance].mean() * (1 + math.sqrt(bins / count)) ** 2
    values[chance] = values[chance].mean()
    covariance = (vectors * values @ vectors.T) * np.outer(rms, rms)
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt((values - 1).clip(0)) @ vectors.T
