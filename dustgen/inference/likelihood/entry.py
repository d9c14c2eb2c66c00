"""`constrain`: from bandpowers to a posterior on r."""

from typing import Any

import numpy as np
import torch

from dustgen.errors import DustgenError
from dustgen.inference.likelihood.fitter import Fitter
from dustgen.inference.likelihood.result import Constraint
from dustgen.inference.likelihood.sampler import sample
from dustgen.inference.likelihood.settings import LikelihoodSettings
from dustgen.io.output import PathLike
from dustgen.runtime import Progress, computation, pick_seed
from dustgen.separation.diagnostics import convergence
from dustgen.stats.bandpowers import Bandpowers
from dustgen.version import __version__


@computation()
def constrain(
    powers: Bandpowers | PathLike,
    simulations: Bandpowers | PathLike | None = None,
    *,
    seed: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Constraint:
    """Fit r, lensing, dust and synchrotron to the BB spectra between bands.

    Parameters
    ----------
    powers
        From `bandpowers`, or their file. Each realisation is fitted on its own.
    simulations
        The bandpowers of 20 or more simulations, measured in the same way, for the covariance.
        Without them it comes from Gaussian fields under the survey's weights and depth.
    seed
        Of the Markov chains. By default one is drawn.
    progress
        Called with the number of realisations that are done, and the total.
    **options
        Any of the keywords below.
    lmin, lmax
        The bins between these are fitted. By default that is up to 300, and from 30 unless the
        survey has over 30% of the sky.
    moments
        Whether β of the dust and of the synchrotron may vary over the sky (True).
    free, fixed, priors
        Names of `PARAMETERS` to fit besides the usual ones; values to hold, by name; and normal
        priors by name, each (mean, width), or "flat".
    scatter
        The fraction by which each bandpower of a foreground may depart from its power law: 0.2, or
        0 if `simulations` are given.
    draws
        How many points to keep, in all the chains (8000).

    Returns
    -------
    Constraint
        Its `r`, `sigma`, `interval()`, `chi2` and `pte` have one entry for each realisation.
    """
    settings, seed = LikelihoodSettings.of(options), pick_seed(seed)
    powers = _bandpowers(powers)
    simulations = None if simulations is None else _bandpowers(simulations)
    fitter = Fitter(powers, simulations, settings)

    rows = []
    for index in range(len(powers)):
        posterior = fitter.posterior(powers[index])
        rng = np.random.default_rng([seed, index])
        points = sample(
            posterior.log_density, posterior.best, posterior.spread, settings.draws, rng
        )
        rhat, effective = convergence(torch.tensor(points[..., 0]))
        rows.append((points, posterior.best, posterior.chi2, float(rhat), float(effective)))
        if progress:
            progress(index + 1, len(powers))
    points, best, chi2, rhat_, effective_ = map(np.array, zip(*rows, strict=True))

    names = fitter.priors.names
    return Constraint(
        samples=dict(zip(names, np.moveaxis(points, -1, 0), strict=True)),
        best=dict(zip(names, best.T, strict=True)),
        chi2=chi2,
        dof=posterior.data.size - len(names),
        rhat=rhat_,
        effective_draws=effective_,
        fitter=fitter,
        provenance={
            "version": __version__,
            "seed": seed,
            "settings": settings.to_record(),
            "simulations": 0 if simulations is None else len(simulations),
        },
    )


def _bandpowers(source: Any) -> Bandpowers:
    if isinstance(source, str) or hasattr(source, "__fspath__"):
        source = Bandpowers.read(source)
    if not isinstance(source, Bandpowers) or not len(source):
        raise DustgenError(
            f"{source!r:.60} holds no bandpowers: give what dustgen.bandpowers returns, or its file"
        )
    return source
