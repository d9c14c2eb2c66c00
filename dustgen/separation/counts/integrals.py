"""The rates of the built-in spectra in bins between some `edges`, with their derivatives.

Each function returns the rates, (bin,), and their derivative by each parameter. A spectrum has few
bins, so NumPy is many times quicker here than torch.
"""

import math

import numpy as np
from scipy.special import exprel, ndtr

from dustgen.errors import DustgenError

Rates = tuple[np.ndarray, dict[str, np.ndarray]]


def power_law(edges: np.ndarray, norm: float, index: float, pivot: float) -> Rates:
    """dN/dE = norm × (E / pivot)^index."""
    integral, by_index = _power_integral(_log_edges(edges, pivot), index)
    unit = pivot * integral
    return norm * unit, {"norm": unit, "index": norm * pivot * by_index}


def broken_power_law(
    edges: np.ndarray, norm: float, energy: float, alpha: float, beta: float, pivot: float
) -> Rates:
    """dN/dE = norm × (E / pivot)^alpha up to `energy`, and ∝ E^beta from there."""
    logs = _log_edges(edges, energy)
    below, by_alpha = _power_integral(np.minimum(logs, 0), alpha)
    above, by_beta = _power_integral(np.maximum(logs, 0), beta)
    log_break = np.log(energy / pivot)
    height = energy * np.exp(alpha * log_break)
    unit = height * (below + above)
    rates = norm * unit
    return rates, {
        "norm": unit,
        "energy": norm * height * (alpha - beta) / energy * above,
        "alpha": norm * height * by_alpha + log_break * rates,
        "beta": norm * height * by_beta,
    }


def gaussian_line(edges: np.ndarray, norm: float, energy: float, width: float) -> Rates:
    """dN/dE = norm × exp(−z² / 2) / (√(2π) width), with z = (E − energy) / width."""
    z = (edges - energy) / width
    # Above the line the upper tail is taken, where the differences keep their precision.
    tail = np.copysign(ndtr(-np.abs(z)), -z)
    is_above = ~np.signbit(z)
    unit = (tail[1:] - tail[:-1]) + (is_above[1:] != is_above[:-1])
    density = np.exp(-0.5 * z * z) * (norm / (math.sqrt(2 * math.pi) * width))
    moment = z * density
    by_energy, by_width = density[:-1] - density[1:], moment[:-1] - moment[1:]
    return norm * unit, {"norm": unit, "energy": by_energy, "width": by_width}


def _log_edges(edges: np.ndarray, pivot: float) -> np.ndarray:
    if not edges[0] > 0:
        raise DustgenError("a power law needs positive energies: give the spectrum its edges")
    return np.log(edges / pivot)


def _power_integral(logs: np.ndarray, index: float) -> tuple[np.ndarray, np.ndarray]:
    """∫ x^index dx between the edges ln x, and its derivative; smoothly through an index of −1."""
    # With z = (index + 1) × span, the integral is low^(index + 1) × span × (e^z − 1) / z.
    low, span = logs[:-1], logs[1:] - logs[:-1]
    z = (index + 1) * span
    growth = exprel(z)
    integral = np.exp((index + 1) * low) * span * growth
    if abs(index + 1) < 1e-5:
        return integral, integral * (low + span * (0.5 + z / 12))
    return integral, integral * (logs[1:] + (1 / growth - 1) / (index + 1))
