"""Up to which multipole a template is real."""

import math
from dataclasses import dataclass

import numpy as np

from dustgen.maps import Healpix

LEAST_JOIN = 8
FAINTEST_BEAM = 0.5
"""A template is used up to the multipole where its beam has fallen to this."""
STEEPEST, FALL = -3.2, 0.25
"""A spectrum has fallen away if in one octave it drops to the second, times what a power law of the
first slope would keep."""
PLAIN_BEAM, MISFIT = 0.45, 0.3
"""A beam is believed if it leaves under the first share of the power at 2 nside, and explains
ln C_ℓ to within the second."""
SLOPES, USUAL_SLOPE, SURE_JOIN = (-3.5, -2.45), -2.6, 80
"""Before a join under the last, few modes measure a slope, and that of dust counts more.
A shallower spectrum than the limit is that of compact sources."""
BINS_PER_OCTAVE = 4
FWHM = math.sqrt(8 * math.log(2))
"""Of a Gaussian, over its σ."""


@dataclass(frozen=True)
class Resolution:
    """Of one field of a template, or of its Q and U.

    Attributes
    ----------
    join
        Nothing of the template is kept beyond this multipole.
    sigma
        Of the Gaussian beam that is undone, in radians.
    slope
        d ln C_ℓ / d ln ℓ before the join, without the beam.
    reason
        What set the join, in words.
    """

    join: int
    sigma: float
    slope: float
    reason: str


def find_resolution(
    spectrum: np.ndarray, nside: int, beam: float | None, given_lmax: float | None, highest: int
) -> Resolution:
    """From a template's C_ℓ and its stated FWHM in arcmin. The sky ends at ℓ = `highest`."""
    limits = {f"the limit of nside {nside}": 2.0 * nside, "the limit of the new sky": highest}
    sigma = math.radians((beam or 0) / 60) / FWHM
    unbeamed = spectrum / gaussian(np.arange(len(spectrum)), sigma).clip(1e-3) ** 2
    if given_lmax is not None:
        limits["as given"] = given_lmax
    elif beam:
        limits[f"by its beam of {beam:.3g}′"] = _reach(sigma)
    else:
        sigma, end = _falling_away(spectrum, nside)
        unbeamed = spectrum / gaussian(np.arange(len(spectrum)), sigma).clip(1e-3) ** 2
        seen = f"as under a beam of {math.degrees(sigma * FWHM) * 60:.3g}′" if sigma else "there"
        limits[f"since its spectrum falls away {seen}"] = end
    reason = min(limits, key=limits.__getitem__)
    join = max(round(limits[reason]), LEAST_JOIN)

    ell, power = _binned(unbeamed, join / 4, join)
    slope = np.polyfit(np.log(ell), np.log(power), 1, w=ell)[0]
    weight = join**2 / (join**2 + SURE_JOIN**2)
    slope = weight * slope + (1 - weight) * USUAL_SLOPE
    return Resolution(join, sigma, float(np.clip(slope, *SLOPES)), reason)


def gaussian(ell: np.ndarray, sigma: float | np.ndarray) -> np.ndarray:
    """B_ℓ of a beam, whose σ is in radians."""
    return np.exp(-ell * (ell + 1.0) * sigma**2 / 2)


def falling(ell: np.ndarray, start: np.ndarray | float, end: np.ndarray | float) -> np.ndarray:
    """A window that falls smoothly from 1 at one multipole to 0 at another."""
    x = ((ell - start) / (end - start)).clip(0, 1)
    return np.where(x < 1, np.cos(math.pi / 2 * np.sin(math.pi / 2 * x) ** 2), 0)


def pixel_beam(nside: int) -> float:
    """The FWHM in arcmin of the Gaussian that smooths as a mean over a pixel does."""
    return FWHM * Healpix(nside).pixel_size / math.sqrt(12)


def _falling_away(spectrum: np.ndarray, nside: int) -> tuple[float, float]:
    """The σ of the beam that a spectrum shows, or 0, and the multipole where it ends."""
    ell, power = _binned(spectrum, LEAST_JOIN, len(spectrum) - 1)
    if len(ell) < 2 * BINS_PER_OCTAVE:
        return 0.0, math.inf
    level = power / ell**STEEPEST
    has_fallen = level[BINS_PER_OCTAVE:] < FALL * level[:-BINS_PER_OCTAVE]
    # A dip from which the spectrum recovers is chance.
    has_fallen[:-1] &= has_fallen[1:]
    last = BINS_PER_OCTAVE + int(has_fallen.argmax()) if has_fallen.any() else len(ell) - 1

    # ln C_ℓ = a + n ln ℓ − ℓ² σ², over the last three octaves.
    used = slice(max(0, last - 3 * BINS_PER_OCTAVE), last + 1)
    x, y = ell[used], np.log(power[used])
    terms, weights = np.stack([np.ones(len(x)), np.log(x), -(x**2)], 1), x / np.linalg.norm(x)
    best = np.linalg.lstsq(terms * weights[:, None], y * weights)[0]
    sigma, misfit = math.sqrt(max(best[2], 0)), np.linalg.norm((terms @ best - y) * weights)
    is_beam = misfit < MISFIT and best[1] < SLOPES[1] + 1
    if is_beam and math.exp(-((2 * nside * sigma) ** 2)) < PLAIN_BEAM:
        return sigma, _reach(sigma)
    return 0.0, ell[last - 1] if has_fallen.any() else math.inf


def _reach(sigma: float) -> float:
    return math.sqrt(-2 * math.log(FAINTEST_BEAM)) / sigma


def _binned(spectrum: np.ndarray, lowest: float, highest: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean ℓ and C_ℓ in quarters of an octave."""
    count = max(1, round(BINS_PER_OCTAVE * math.log2(highest / lowest)))
    edges = np.unique(np.geomspace(lowest, min(highest + 1, len(spectrum)), count + 1).astype(int))
    power = np.add.reduceat(spectrum[: edges[-1]], edges[:-1]) / np.diff(edges)
    return (edges[:-1] + edges[1:] - 1) / 2, power.clip(1e-30)
