"""The spectrum of the dust under noise, continued smoothly to the scales that the noise swamps."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.fft import rfft2

from dustgen.maps import Maps
from dustgen.maps.domain import Domain
from dustgen.maps.noise import SIGMA_PER_FWHM
from dustgen.maps.rings import Rings
from dustgen.stats.weighted import weighted_field
from dustgen.synthesis.covariance import MatrixFilter, octave_edges

RINGS_PER_OCTAVE = 12
SLOPE, LAST_SLOPE = (-2.5, 1.0), (-4.8, 1.0)
"""The centres and widths of priors on d ln S / d ln k: before damping, and in the finest octave."""
BENDING = 0.25
"""The slope wanders by this much over a factor of e in k."""
DAMPING = (0.8, 0.8)
"""The prior of c, in pixels, in a factor exp(−c k). Pixels, beams and dissipation all damp."""
EXACT, UNSURE = 1e-4, 0.1
"""Widths of the prior of ln of the noise's power."""
DOUBT, LEVEL_WIDTH = 4.0, 0.6
"""A stated level gives way if A times it lowers χ² by DOUBT + (ln A / LEVEL_WIDTH)²."""
FADED_ERROR = 0.02
"""The tail of a smoothing is ill known: noise that has faded f times is unsure by this × √f."""
CORRELATION_WIDTH, CORRELATION_REACH = 0.5, 0.3
"""The prior of a correlation coefficient, and the range of ln k over which one is averaged."""


@dataclass(frozen=True, eq=False)
class RingSpectra:
    """Measures maps on the grid of a domain in narrow rings, and filters them ring by ring.

    Attributes
    ----------
    used
        The rings that hold modes other than k = 0. Arrays have only these.
    k, modes
        Their mean wavenumbers, and how many independent values each holds.
    """

    domain: Domain
    rings: Rings
    used: Tensor
    k: np.ndarray
    modes: np.ndarray

    @classmethod
    def of(cls, domain: Domain) -> Self:
        edges = octave_edges(min(domain.extent), RINGS_PER_OCTAVE)
        rings = Rings(domain.shape, edges, domain.valid.device)
        used = (rings.modes > 0) & (rings.k > 0)
        k, modes = (x[used].double().cpu().numpy() for x in (rings.k, rings.modes))
        return cls(domain, rings, used, k, modes * domain.area / math.prod(domain.shape))

    def powers(self, maps: Tensor) -> np.ndarray:
        """The mean spectra (map, ring) of the valid pixels of maps (n, map, y, x)."""
        return self.powers_of_tapered(weighted_field(maps, self.domain))

    def powers_of_tapered(self, tapered: Tensor) -> np.ndarray:
        """The same, from their `weighted_field`."""
        modes = self._modes(tapered)
        return self._mean((modes.real.square() + modes.imag.square()).mean(0))

    def matrices(self, maps: Tensor) -> np.ndarray:
        """Their auto and cross spectra, (ring, map, map)."""
        modes = self._modes(weighted_field(maps, self.domain))
        rows = [(row[:, None] * modes.conj()).real.mean(0) for row in modes.unbind(1)]
        return np.stack([self._mean(row) for row in rows]).transpose(2, 0, 1)

    def logarithm(self, power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An unbiased ln of a measured spectrum, and its error.

        ln of the mean of n squared Gaussians has the bias ψ(n/2) − ln(n/2), and variance ψ′(n/2).
        """
        half = np.maximum(self.modes, 1) / 2
        unbiased = np.log(power.clip(1e-30) * half) - scipy.special.digamma(half)
        return unbiased, np.sqrt(scipy.special.polygamma(1, half))

    def fading(self, noise: np.ndarray) -> np.ndarray:
        """How far smoothing has brought k² N(k), (..., ring), below its peak at a larger scale."""
        variance = noise * self.k**2 + 1e-300
        return np.where(self.modes > 100, np.maximum.accumulate(variance, -1) / variance, 1)

    def noise_ratio(self, total: np.ndarray, noise: np.ndarray) -> float:
        """One map's power over its noise's, in the finest half octave that the noise fills."""
        finest = np.flatnonzero(self.fading(noise) < 10)[-RINGS_PER_OCTAVE // 2 :]
        of_total, of_noise = (self.modes[finest] @ x[finest] for x in (total, noise))
        return float(of_total / max(of_noise, 1e-30))

    def on_grid(self, values: np.ndarray, mean: float = 0.0) -> Tensor:
        """Values (..., ring) for each mode of `rfft2`, with `mean` at k = 0."""
        table = torch.full((*values.shape[:-1], len(self.used)), mean, device=self.used.device)
        table[..., self.used] = torch.tensor(values).to(table)
        return self.rings.spread(table)

    def filter(self, matrices: np.ndarray) -> MatrixFilter:
        """The filter with a matrix (ring, row, column) for each ring. It removes the mean."""
        return MatrixFilter(self.on_grid(matrices.transpose(1, 2, 0)))

    def _modes(self, tapered: Tensor) -> Tensor:
        # Nearly equal bands need double precision for their differences.
        return rfft2(tapered, norm="ortho").to(torch.complex128)

    def _mean(self, values: Tensor) -> np.ndarray:
        return self.rings.mean(values)[..., self.used].cpu().numpy()


def beam_variance(maps: Maps) -> float:
    """σ² of the narrowest beam that the maps record, in pixels², so that power has exp(−σ²k²)."""
    if not maps.pixel_size:
        return 0.0
    widths = [0.0 if maps.beams is None else np.nan_to_num(maps.beams).min()]
    widths.append(maps.noise.smoothing.min() if maps.noise else 0.0)
    return float(max(widths) * SIGMA_PER_FWHM / maps.pixel_size) ** 2


class SmoothSpectrum(NamedTuple):
    """The signal's power in each ring, the factor of the noise's power, and the fit's χ²."""

    signal: np.ndarray
    level: float
    misfit: float


def fit_spectrum(
    spectra: RingSpectra, total: np.ndarray, noise: np.ndarray, beam: float, freedom: float = EXACT
) -> SmoothSpectrum:
    """The most probable S and A in total = S + A × noise, with a prior of width `freedom` on ln A.

        ln S = f(ln k) − c k − σ²k²

    The slope of f is a random walk. So S follows the data while they tell it, and then keeps the
    slope that it last had.
    """
    k, log_k, count = spectra.k, np.log(spectra.k), len(spectra.k)
    measured, errors = spectra.logarithm(total)
    errors = np.hypot(errors, FADED_ERROR * (np.sqrt(spectra.fading(noise)) - 1))
    log_noise = np.log(noise.clip(1e-300))
    # The beam is no guide below the level of rounding errors.
    log_beam = -np.minimum(beam * k**2, 16)

    # The parameters are f in each ring, c and ln A. Their priors are linear: rows @ x ≈ centres.
    unit = np.eye(count + 2)
    slopes = np.diff(unit[:count], axis=0) / np.diff(log_k)[:, None]
    bends = np.diff(slopes, axis=0) / np.sqrt((log_k[2:] - log_k[:-2]) / 2)[:, None] / BENDING
    to_signal = unit[:count] - k[:, None] * unit[-2]
    middle = min(int(np.searchsorted(k, math.pi / 2)), count - 2)
    priors = [
        ((unit[count - 1] - unit[0]) / (log_k[-1] - log_k[0]), *SLOPE),
        ((to_signal[-1] - to_signal[middle]) / (log_k[-1] - log_k[middle]), *LAST_SLOPE),
        (unit[-2], *DAMPING),
        (unit[-1], 0, freedom),
    ]
    rows = np.vstack([bends, *(row / width for row, _, width in priors)])
    centres = np.r_[np.zeros(len(bends)), [centre / width for _, centre, width in priors]]

    def residuals(x: np.ndarray) -> np.ndarray:
        model = np.logaddexp(to_signal @ x + log_beam, log_noise + x[-1])
        return np.r_[(model - measured) / errors, rows @ x - centres]

    def jacobian(x: np.ndarray) -> np.ndarray:
        log_signal = to_signal @ x + log_beam
        share = np.exp(log_signal - np.logaddexp(log_signal, log_noise + x[-1]))[:, None]
        return np.vstack([(share * to_signal + (1 - share) * unit[-1]) / errors[:, None], rows])

    # The guess follows the data while they are clear of the noise, and then falls steeply.
    last = np.flatnonzero(np.r_[True, measured[1:] > log_noise[1:] + 1])[-1]
    guess = np.where(k > k[last], measured[last] - 3 * (log_k - log_k[last]), measured)
    guess += np.minimum(k, k[last]) * DAMPING[0] - np.maximum(log_beam, log_beam[last])
    fit = scipy.optimize.least_squares(
        residuals, np.r_[guess, DAMPING[0], 0], jacobian, method="lm", max_nfev=200
    )
    return SmoothSpectrum(np.exp(to_signal @ fit.x + log_beam), math.exp(fit.x[-1]), 2 * fit.cost)


def noise_factors(
    spectra: RingSpectra, total: np.ndarray, noise: np.ndarray, beam: float
) -> np.ndarray:
    """For each map, 1, or the factor of the noise's rms that the data plainly ask for.

    An error of a hundredth in the noise can outweigh the signal at the finest scales.
    """
    factors = []
    for power, stated in zip(total.diagonal(0, 1, 2).T, noise.diagonal(0, 1, 2).T, strict=True):
        ratio = max(spectra.noise_ratio(power, stated), 1e-30)
        free = fit_spectrum(spectra, power, ratio * stated, beam, UNSURE)
        level = ratio * free.level
        gain = fit_spectrum(spectra, power, stated, beam).misfit - free.misfit
        is_plain = gain > DOUBT + (math.log(level) / LEVEL_WIDTH) ** 2
        factors.append(math.sqrt(level) if is_plain else 1.0)
    return np.array(factors)


def signal_covariance(
    spectra: RingSpectra, total: np.ndarray, noise: np.ndarray, fields: np.ndarray, beam: float
) -> np.ndarray:
    """The signal's smooth auto and cross spectra, from those of data and noise, (ring, map, map).

    The bands of each of the `fields` are first combined into uncorrelated components, so that what
    they have in common is measured from all of them, and their small differences stay small.
    """
    same_field = fields[:, None] == fields
    of_data, of_noise = (np.tensordot(spectra.modes, x, 1) * same_field for x in (total, noise))
    unmixing = np.zeros_like(of_data)
    for field in np.unique(fields):
        block = np.ix_(fields == field, fields == field)
        ridge = 1e-10 * np.diag(of_data[block].diagonal())
        unmixing[block] = scipy.linalg.eigh(of_noise[block], of_data[block] + ridge)[1].T
    total, noise = (unmixing @ x @ unmixing.T for x in (total, noise))

    pairs = zip(total.diagonal(0, 1, 2).T, noise.diagonal(0, 1, 2).T, strict=True)
    powers = np.stack([fit_spectrum(spectra, *pair, beam).signal for pair in pairs], 1).clip(1e-40)
    scale = _outer(np.sqrt(powers))
    variances = _outer(1 + noise.diagonal(0, 1, 2) / powers) / spectra.modes[:, None, None]
    correlations = _smooth_correlations(spectra.k, (total - noise) / scale, variances)
    mixing = np.linalg.inv(unmixing)
    return mixing @ (scale * correlations) @ mixing.T


def _smooth_correlations(k: np.ndarray, measured: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Correlation matrices that are weighted means over the rings, most of all the near ones."""
    nearness = 1 / (1 + (np.log(k[:, None] / k) / CORRELATION_REACH) ** 2)
    sums, weights = (np.tensordot(nearness, x / variances, 1) for x in (measured, 1))
    identity = np.eye(measured.shape[1])
    means = np.where(identity, 1, sums / (weights + CORRELATION_WIDTH**-2))
    values, axes = np.linalg.eigh(means)
    positive = (axes * values.clip(0.01)[:, None]) @ axes.swapaxes(1, 2)
    return positive / _outer(np.sqrt(positive.diagonal(0, 1, 2)))


def _outer(rows: np.ndarray) -> np.ndarray:
    return rows[:, :, None] * rows[:, None]
