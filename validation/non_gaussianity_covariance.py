"""The covariance of BB bandpowers, and what it does to σ(r) and to the goodness of fit.

Twins with each sky's own Fourier amplitudes would have its bandpowers, so these are drawn from the
clouds' mean spectra. The dust has one emission law everywhere, and there is no synchrotron, so the
likelihood's model is right on average and only its covariance is on trial.
"""

import dataclasses
import math

import numpy as np
import study
from non_gaussianity_skies import CLOUDS, MODEL, TWINS, Measured, on_the_sky, polarisation, twins

import dustgen
from dustgen.sky import instrument
from dustgen.stats.bandpowers import Bandpowers

PIXEL = 20.0
BATCH = 128
"""The skies whose maps are in memory at once."""
BANDS = (93, 145, 225, 280)
EDGES = np.arange(30, 301, 30)
LIKELIHOOD = {"moments": False, "fixed": {"synchrotron": 0, "dust.temperature": 20}, "draws": 1024}
FITS = ((TWINS, TWINS), (CLOUDS, TWINS), (CLOUDS, CLOUDS), (CLOUDS, MODEL))
"""The dust of the skies that are fitted, and that of the simulations which give the covariance."""


def observed(dust: dustgen.Maps, seed: int) -> Bandpowers:
    """The spectra that the Simons Observatory's small telescopes see, with r = 0."""
    telescope = instrument("so_sat").select(BANDS)
    options = {"components": ["cmb"], "splits": 2, "seed": seed, "device": "cpu"}
    parts = []
    for start in range(0, len(dust), BATCH):
        sky = dustgen.observe(dust[start : start + BATCH], telescope, start=start, **options)
        parts.append(dustgen.bandpowers(sky, edges=EDGES, apodise=0))
    return dataclasses.replace(
        parts[0],
        signal=np.concatenate([part.signal for part in parts]),
        noise_power=np.concatenate([part.noise_power for part in parts]),
    )


def variance(samples: np.ndarray) -> Measured:
    """Along the first axis, with an error that allows for heavy tails."""
    return Measured.mean((samples - samples.mean(0)) ** 2)


def mean_correlation(powers: np.ndarray) -> Measured:
    """Between different bins of bandpowers (sky, bin). The error is from 16 groups of skies."""
    others = np.triu_indices(powers.shape[1], 1)
    groups = [np.corrcoef(group.T)[others].mean() for group in np.array_split(powers, 16)]
    return Measured(np.corrcoef(powers.T)[others].mean(), Measured.mean(np.array(groups)).error)


def dust_rows(table: study.Table, dust: dict[str, dustgen.Maps]) -> dict[str, Measured]:
    """Print the scatter of the dust's own BB, and return its variance over the twins', (bin,)."""
    powers = {
        name: dustgen.bandpowers(maps, edges=EDGES, apodise=0)["BB"][:, 0, 0]
        for name, maps in dust.items()
    }
    excess = {
        name: variance(powers[name]).over(variance(powers[TWINS])) for name in (CLOUDS, MODEL)
    }
    for name, ratio in excess.items():
        for index in (0, len(EDGES) - 2):
            text = f"variance at ℓ = {EDGES[index]} to {EDGES[index + 1]}, {name} over twins"
            table.show(text, f"{Measured(ratio.value[index], ratio.error[index]):.1f}")
    for name, values in powers.items():
        table.show(f"correlation between bins, {name}", f"{mean_correlation(values):.2f}")
    return excess


def run(table: study.Table, skies: dict[str, dustgen.Maps], fitted: int) -> dict[str, Measured]:
    """Print the rows, for which `fitted` skies are fitted, and return those of `dust_rows`."""
    dust = {name: polarisation(maps) for name, maps in on_the_sky(skies, PIXEL).items()}
    dust[TWINS] = twins(dust[CLOUDS], seed=3, spectra="mean")
    excess = dust_rows(table, dust)

    # Every kind of dust gets the same CMB and noise. The fitted skies are in no covariance.
    simulations = {name: observed(maps[: len(dust[MODEL])], seed=0) for name, maps in dust.items()}
    data = {name: observed(dust[name][-fitted:], seed=1) for name in (TWINS, CLOUDS)}
    fits = {}
    for sky, covariance in FITS:
        found = dustgen.constrain(data[sky], simulations[covariance], seed=0, **LIKELIHOOD)
        fits[sky, covariance] = found
        r = 1000 * found.best["r"]
        rejected = Measured.mean(100.0 * (found.pte < 0.05))
        print(f"Fits to {sky}, with the covariance of {covariance}")
        table.show("  1000 σ(r)", f"{Measured.mean(1000 * found.sigma):.2f}")
        scatter = Measured(r.std(ddof=1), r.std(ddof=1) / math.sqrt(2 * (fitted - 1)))
        table.show("  scatter of 1000 r", f"{scatter:.2f}")
        table.show("  mean of 1000 r", f"{Measured.mean(r):.2f}")
        table.show(f"  χ², for {found.dof} degrees of freedom", f"{Measured.mean(found.chi2):.1f}")
        text = "  fits rejected at the 5% level, %"
        if sky == covariance:
            table.check(text, "≤ 12", f"{rejected:.1f}", rejected.value <= 12)
        else:
            table.show(text, f"{rejected:.1f}")

    # The same skies under two covariances tell their difference far better than their means do.
    gaussian, true = fits[CLOUDS, TWINS], fits[CLOUDS, CLOUDS]
    print(f"Fits to {CLOUDS}: the change from the twins' covariance to their own")
    table.show("  σ(r), %", f"{Measured.mean(100 * (true.sigma / gaussian.sigma - 1)):.2f}")
    table.show("  χ²", f"{Measured.mean(true.chi2 - gaussian.chi2):.2f}")
    return excess
