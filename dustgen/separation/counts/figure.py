"""The picture of a fit to counts."""

import numpy as np
from matplotlib.figure import Figure
from scipy.special import gammaincinv, ndtr, xlogy

from dustgen.maps.style import BLACK, BLUE, GREY, ORANGE, panels
from dustgen.separation.counts.spectrum import Spectrum


def plot_fit(
    spectrum: Spectrum, source: np.ndarray, background: np.ndarray, modelled: bool
) -> Figure:
    """The rates, the fitted counts of source and background as rates, and the residuals."""
    edges = spectrum.edges[np.flatnonzero(np.diff(spectrum.groups, prepend=-1, append=-1))]
    logarithmic = edges[0] > 0 and edges[-1] > 10 * edges[0]
    centres = np.sqrt(edges[1:] * edges[:-1]) if logarithmic else (edges[1:] + edges[:-1]) / 2
    # Counts over these are rates for a unit of energy.
    on = spectrum.grouped(spectrum.exposure * np.diff(spectrum.edges)).numpy()
    off = spectrum.grouped(spectrum.background_exposure * np.diff(spectrum.edges)).numpy()

    counts = spectrum.grouped(spectrum.counts).numpy()
    expected = source + background
    seen = counts > 0
    # The central 68% Poisson interval (Garwood). An empty bin shows only its upper limit.
    low = np.nan_to_num(gammaincinv(counts, ndtr(-1)))
    high = gammaincinv(counts + 1, ndtr(1))
    bars = np.array([counts - low, high - counts]) / on
    deviance = 2 * (xlogy(counts, counts) - xlogy(counts, expected) - counts + expected)
    residuals = np.sign(counts - expected) * np.sqrt(deviance.clip(0))

    with panels(2, 1, size=(5.5, 2.2), sharex=True, height_ratios=[3, 1]) as (figure, axes):
        top, bottom = axes[:, 0]
        dots = {"fmt": ".", "ms": 3, "lw": 0.5, "color": BLACK}
        top.errorbar(centres[seen], (counts / on)[seen], bars[:, seen], label="on source", **dots)
        top.plot(centres[~seen], (high / on)[~seen], "v", ms=2, color=BLACK)
        if spectrum.background is not None:
            rates = spectrum.grouped(spectrum.background).numpy() / off
            crosses = {"ms": 3, "mew": 0.6, "color": GREY}
            top.plot(centres[rates > 0], rates[rates > 0], "x", label="off source", **crosses)
        top.plot(centres, expected / on, color=BLUE, lw=1, zorder=3, label="fit")
        if background.any():
            top.plot(centres, source / on, "--", color=BLUE, zorder=3, label="source")
        if modelled:
            top.plot(centres, background / on, color=ORANGE, zorder=3, label="background")
        top.set(xscale="log" if logarithmic else "linear", yscale="log")
        top.set_ylabel("counts / exposure / width")
        top.set_ylim(bottom=(high / on).min() / 30)
        top.legend()

        bottom.axhline(0, color=GREY, lw=0.6)
        bottom.plot(centres, residuals, ".", ms=3, color=BLACK)
        bottom.set(xlabel="energy" if spectrum.edges[0] else "bin", ylabel="residual (σ)")
    return figure
