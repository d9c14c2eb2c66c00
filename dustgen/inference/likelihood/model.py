"""The BB spectra of the CMB, dust and synchrotron between bands, as BICEP/Keck and SO model them.

Between bands i and j, a foreground with the amplitude A and the spectrum S(ν) has

    D_ℓ = A (ℓ/80)^α [R_ij S_i S_j + σ² (S_i S″_j + S″_i S_j) / 2 + σ² (ℓ/80)^γ S′_i S′_j].

Primes are derivatives by β, whose variance over the sky is the "moment" σ² (Azzoni et al. 2021),
and R_ij is the correlation that is left by any decorrelation.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.polynomial import chebyshev

from dustgen.inference.likelihood.data import Selection, pairs
from dustgen.maps.units import rj_per_cmb
from dustgen.sky import laws
from dustgen.sky.bands import quadrature
from dustgen.sky.cmb import cmb_terms

Values = Mapping[str, np.ndarray]
"""Each parameter by name, (sample,)."""

PIVOT_ELL = 80.0
PIVOTS = {"dust": 353.0, "synchrotron": 23.0}
"""The frequencies in GHz at which the amplitudes are D_80 in µK_CMB²."""
DECORRELATION_RATIOS = {"dust": 353 / 217, "synchrotron": 33 / 23}
"""The decorrelation is 1 − R between two frequencies of this ratio."""
SLOPES, DEGREE = (-4.0, 2.0), 11
"""Power laws go through the windows as Chebyshev series in their slope, over this range."""


class SpectrumModel:
    """Bandpowers (sample, bin, pair) in µK_CMB², for many samples of the parameters at once."""

    def __init__(self, selection: Selection) -> None:
        windows, ell = selection.windows, selection.powers.multipoles
        self.first, self.second = pairs(len(selection.bands))
        self.nu, weights = quadrature(selection.bands, "uK_CMB")
        self.weights = weights.numpy()
        freqs = np.array([band.freq for band in selection.bands])
        self.log_ratios = np.log(freqs[self.first] / freqs[self.second])

        _, lensed, tensors = cmb_terms(torch.tensor(ell))[:, 2].numpy() * ell * (ell + 1)
        self.lensing, self.tensors = (windows @ x / (2 * math.pi) for x in (lensed, tensors))

        # Relative to its value at the middle of a bin, a power law hardly depends on its slope.
        self.log_ell = np.log(selection.ell / PIVOT_ELL)
        nodes = chebyshev.chebpts1(DEGREE + 1)
        relative = ell.clip(2)[:, None] / selection.ell[:, None, None]
        at_nodes = windows @ relative ** np.interp(nodes, (-1, 1), SLOPES)
        series = np.linalg.solve(
            chebyshev.chebvander(nodes, DEGREE), at_nodes.reshape(-1, len(nodes)).T
        )
        self.series = series

    def __call__(self, values: Values) -> np.ndarray:
        total = np.multiply.outer(values["r"], self.tensors)
        total += np.multiply.outer(values["lensing"], self.lensing)
        for part in self.foregrounds(values, values["correlation"]):
            total += part
        return total

    def foregrounds(self, values: Values, correlation: np.ndarray) -> list[np.ndarray]:
        """The bandpowers of the dust, of the synchrotron, and between them under a correlation."""
        parts, spectra = [], []
        for name in PIVOTS:
            spectrum, slope, curvature = self._spectrum(name, values)
            alpha, moment = values[f"{name}.alpha"], values[f"{name}.moment"][:, None]
            steps = (self.log_ratios / math.log(DECORRELATION_RATIOS[name])) ** 2
            kept = np.power.outer(1 - values[f"{name}.decorrelation"], steps)
            mean = kept * self._crossed(spectrum, spectrum)
            mean += moment * self._crossed(spectrum, curvature)
            varying = moment * self._crossed(slope, slope)
            tilt = values[f"{name}.moment_slope"]
            if tilt.any():
                parts.append(self._power_law(alpha, mean) + self._power_law(alpha + tilt, varying))
            else:
                parts.append(self._power_law(alpha, mean + varying))
            spectra.append(spectrum)
        between = 2 * correlation[:, None] * self._crossed(*spectra)
        alpha = (values["dust.alpha"] + values["synchrotron.alpha"]) / 2
        return [*parts, self._power_law(alpha, between)]

    def _spectrum(self, name: str, values: Values) -> np.ndarray:
        """√A times S, S′ and S″ over the bandpasses, (3, sample, band)."""
        other = "dust.temperature" if name == "dust" else "synchrotron.curvature"
        law = laws.modified_blackbody if name == "dust" else laws.synchrotron
        beta, second = (torch.tensor(values[key])[:, None, None] for key in (f"{name}.beta", other))
        pivot = PIVOTS[name]
        brightness = law(self.nu, beta, second, nu0=pivot)[0].numpy() * rj_per_cmb(pivot)
        log = np.log(self.nu.numpy() / pivot)
        weights = np.array([self.weights, self.weights * log, self.weights * log**2])
        return np.einsum("sbn,kbn->ksb", brightness, weights) * np.sqrt(values[name])[:, None]

    def _crossed(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """(one_i other_j + one_j other_i) / 2, (sample, pair)."""
        i, j = self.first, self.second
        return (one[:, i] * other[:, j] + one[:, j] * other[:, i]) / 2

    def _power_law(self, alpha: np.ndarray, amplitudes: np.ndarray) -> np.ndarray:
        """The bandpowers of amplitudes (sample, pair) times (ℓ/80)^α."""
        angles = np.arccos(np.interp(alpha, SLOPES, (-1, 1)))
        polynomials = np.cos(np.outer(angles, np.arange(DEGREE + 1)))
        powers = (polynomials @ self.series).reshape(len(alpha), *self.tensors.shape)
        powers *= np.exp(np.outer(alpha, self.log_ell))[..., None]
        powers *= amplitudes[:, None]
        return powers
