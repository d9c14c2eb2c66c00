"""The last step of a whole sky, which gives I, E and B of its first band the model's spectra.

Tiles match the spectra of local channels without their large scales. Those of P = I × p depend on
both, and so come out some percent off.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Generator

from dustgen.synthesis.covariance import SECTORS, isotropic, octave_edges
from dustgen.synthesis.fitting import Fit
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.continued import ContinuedSpectra
from dustgen.synthesis.target import draw_targets

LOWEST = 15
"""Multipoles under this keep the power that they were drawn with."""
BINS_PER_OCTAVE, PASSES = 3, 4
MOST_GAIN = 3.0
MOST_BRIGHTENING = 1.25
"""A sky's mean is within this factor of the example's."""
SLACK, DEVIATIONS = 0.03, 1.5
"""With natural scatter, a bandpower of I is left as it is within this share of its target, added in
quadrature to so many standard deviations of a Gaussian sky's."""


class Wanted(NamedTuple):
    """The spectra of one sky.

    Attributes
    ----------
    power, correlations
        C_ℓ, and the correlation with the first field, both (field, ℓ).
    scatter
        Factors on that C_ℓ, or None if there is no natural scatter.
    """

    power: np.ndarray
    correlations: np.ndarray
    scatter: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Bandpowers:
    """The spectra that a flat model gives its first band, in the example's units.

    Attributes
    ----------
    fields
        The fields that have one. Those of Q and U stand for E and B.
    spectra, correlations
        Their amplitudes, and their correlations (field, knot) with the first of them.
    """

    flat: Fit
    fields: list[int]
    spectra: ContinuedSpectra
    correlations: np.ndarray

    @classmethod
    def of(cls, flat: Fit) -> "Bandpowers":
        setup = flat.fitted.setup
        transform, covariance, places = setup.transform, setup.covariance, setup.physical_places
        units = []
        for field, place in places.items():
            if place >= setup.count:
                rms = setup.derived.varying[place - setup.count][2]
            else:
                width = transform.stretches.table[0][field].width
                rms = float(transform.mixing.inverse_matrix[field, place]) * width
            units.append(rms * abs(transform.units[0, field]))

        # M at the knots of the amplitudes, between the maps that count.
        rows = list(places.values())
        rings = np.searchsorted(
            covariance.edges.cpu().numpy(), covariance.log_k.exp().cpu().numpy()
        )
        matrices = (
            isotropic(covariance.matrices)[::SECTORS].cpu().numpy()[rings][:, rows][..., rows]
        )
        variances = matrices.diagonal(0, 1, 2).T.clip(1e-12)
        log_amplitudes = covariance.log_amplitudes.cpu().numpy()[rows] + np.log(variances) / 2
        spectra = ContinuedSpectra.of(covariance, log_amplitudes + np.log(units)[:, None])

        correlations = matrices[:, 0].T / np.sqrt(variances * variances[0])
        if len(transform.polarisation.pair) == 2:
            # The channels hold the B of the pixel frame.
            is_b = np.equal(list(places), transform.polarisation.pair[1])
            correlations[is_b != is_b[0]] *= flat.fitted.template.handedness
        return cls(flat, list(places), spectra, correlations[:, : len(spectra.log_k)])

    def drawn(self, ell: np.ndarray, pixel: float, stream: Generator | None, area: float) -> Wanted:
        """Those of one sky. A stream gives the scatter of some steradians."""
        log_k = np.log(np.maximum(ell, 0.5) * pixel)
        correlations = np.stack(
            [np.interp(log_k, self.spectra.log_k, x) for x in self.correlations]
        )
        fitted = self.flat.fitted
        power = self.spectra.at(ell, pixel) ** 2
        if stream is None or "spectrum.rings" not in fitted.target.mean:
            return Wanted(power, correlations)
        setup, binning = fitted.setup, fitted.setup.binning
        amplitude = min(1.0, math.sqrt(setup.area * pixel**2 / area))
        statistics = [one for one in self.flat.statistics if one.name == "spectrum"]
        target = draw_targets(statistics, fitted.target, [stream], amplitude, self.flat.resample)
        ratios = (target["spectrum.rings"] / fitted.target.mean["spectrum.rings"]).nan_to_num(1)
        edges = octave_edges(binning.side, binning.rings_per_octave).numpy()
        rings = np.searchsorted(
            edges, np.exp(log_k).clip(edges[1], math.exp(self.spectra.log_k[-1]))
        )
        return Wanted(power, correlations, ratios[0, setup.physical].cpu().numpy()[:, rings])


def corrections(
    alm: np.ndarray,
    harmonics: ChannelHarmonics,
    wanted: Wanted,
    highest: int,
    weights: np.ndarray | None,
    brightened: list[int],
) -> tuple[np.ndarray, np.ndarray]:
    """Factors for the rows, and what to add after them, for their spectra to be those wanted.

    Each row becomes gain × (row − its regression on the first) + the regression that is wanted. The
    spectra are measured up to `highest`, under any `weights` on the grid.

    If the first row is an exponential, a filter would hand the scatter of its spectrum on to its
    logarithm. So a factor gives it its level, and the filter mends only what chance cannot explain.
    The `brightened` rows are then the first, and those that scale with it.
    """
    ell, correlations = np.arange(harmonics.lmax + 1), wanted.correlations
    modes = (2 * ell + 1) * (ell >= LOWEST) * (ell <= highest)
    has_slack = bool(brightened) and wanted.scatter is not None
    scatter = np.ones_like(wanted.power) if wanted.scatter is None else wanted.scatter.copy()
    if has_slack:
        scatter[0] = np.average(scatter[0], weights=modes)
    power = wanted.power * scatter

    # Once they are white, a mask mixes no power between multipoles.
    white = harmonics.filtered(alm, (ell >= LOWEST / 2) / np.sqrt(power))
    seen, share = white, 1.0
    if weights is not None:
        share = float(harmonics.mean(weights**2))
        seen = harmonics.from_grid(harmonics.to_grid(white) * weights) / math.sqrt(share)

    factors = np.ones((len(alm), 1), np.float32)
    if brightened:
        level = np.average(harmonics.spectrum(seen[0], seen[0]), weights=modes)
        factors[brightened] = np.clip(level**-0.5, 1 / MOST_BRIGHTENING, MOST_BRIGHTENING)
        white, seen = factors * white, factors * seen

    bins = _Bins(ell, highest)
    first = harmonics.spectrum(seen[0], seen[0])
    chance = np.sqrt(2 / (share * np.diff(bins.edges**2)))
    slack = has_slack * np.hypot(SLACK, DEVIATIONS * chance)
    first_gain = bins.gain(first, bins.means(first).clip(np.exp(-slack), np.exp(slack)))
    result = np.empty_like(white)
    result[0] = harmonics.filtered(white[0], first_gain)
    for row in range(1, len(alm)):
        cross, own = (harmonics.spectrum(seen[other], seen[row]) for other in (0, row))
        slope = bins.smooth(bins.means(cross) / bins.means(first))
        residual = own - 2 * slope * cross + slope**2 * first
        gain = bins.gain(residual, bins.means(1 - correlations[row] ** 2))
        of_first = correlations[row] * first_gain - gain * slope
        result[row] = harmonics.filtered(white[row], gain) + harmonics.filtered(white[0], of_first)
    fading = np.log2(np.maximum(ell, 1) * 2 / LOWEST).clip(0, 1)
    return factors[:, 0], harmonics.filtered(result - white, fading * np.sqrt(power))


class _Bins:
    """Thirds of an octave in ℓ, between which corrections are smooth."""

    def __init__(self, ell: np.ndarray, highest: int) -> None:
        count = max(1, round(BINS_PER_OCTAVE * math.log2(highest / LOWEST)))
        self.ell, self.edges = ell, np.geomspace(LOWEST, highest + 1, count + 1).astype(int)

    def means(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[: self.edges[-1]], self.edges[:-1]) / np.diff(self.edges)

    def smooth(self, means: np.ndarray) -> np.ndarray:
        return np.interp(self.ell, self.means(self.ell), means)

    def gain(self, power: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """A smooth filter after which a spectrum has the wanted means in the bins."""
        gain = np.ones(len(self.ell))
        for _ in range(PASSES):
            ratios = wanted.clip(0) / self.means(gain**2 * power).clip(1e-30)
            gain = (gain * self.smooth(np.sqrt(ratios))).clip(max=MOST_GAIN)
        return gain
