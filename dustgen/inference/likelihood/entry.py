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

    Between bands i and j, a foreground with the emission law S, over the bandpasses, has

        D_ℓ = A (ℓ/80)^α [R_ij S_i S_j + σ² (S_i S″_j + S″_i S_j) / 2 + σ² (ℓ/80)^γ S′_i S′_j],

    where primes are derivatives by β (Azzoni et al. 2021). The likelihood is Wishart's where modes
    are few, and its covariance follows the best fit and the measured noise. Gains, bandpasses and
    polarisation angles are taken as known. Where two values follow, the first is that of "dust"
    and the second that of "synchrotron", as in "dust.beta":

    - `r`, `lensing`: the CMB, under flat priors from −1 to 1 and from 0 to 5.
    - `dust`, `synchrotron`: A, which is D_80 in µK_CMB² at 353 and 23 GHz. Flat, and positive.
    - `.alpha`: α, with the priors −0.4 ± 0.5 and −0.8 ± 0.5.
    - `.beta`: β, with the priors 1.54 ± 0.11 and −3.1 ± 0.3.
    - `.moment`: σ², the variance of β over the sky, with the priors 0 ± 0.05 and 0 ± 0.1.
    - `correlation`: of dust and synchrotron. Flat, from −1 to 1.
    - `.moment_slope`: γ, held at 0.
    - `.decorrelation`: 1 − R between 217 and 353 GHz, and between 23 and 33 GHz, held at 0.
    - `dust.temperature`, `synchrotron.curvature`: held at 19.6 K and 0.

    Parameters
    ----------
    powers
        From `bandpowers`, or their file. They must be of splits, or of maps that state their noise,
        with frequencies, a unit and beams. Each realisation is fitted on its own.
    simulations
        The bandpowers of 20 or more simulations, measured in the same way, or their file. They give
        smooth factors on the variances, and the extra covariance between bins that foregrounds
        have. Without them the errors are those of Gaussian fields under the survey's weights and
        depth.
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
        Whether β of the dust and of the synchrotron may vary over the sky (True). If not, both
        moments are held at 0.
    free, fixed, priors
        Parameters to fit besides the usual ones, as ["dust.decorrelation"]; values to hold, as
        {"lensing": 1}; and priors, as {"dust.beta": (1.6, 0.05)} or {"dust.beta": "flat"}. A
        foreground that is held at 0 is left out.
    scatter
        The fraction by which each bandpower of a foreground may depart from its power law: 0.2, or
        0 if `simulations` are given.
    draws
        How many points to keep, in all the chains (8000).

    Returns
    -------
    Constraint
        Its `r`, `sigma`, `interval()`, `chi2` and `pte` have one entry for each realisation. r may
        be negative, which keeps it unbiased, and `upper_limit()` is that under r ≥ 0. Do not trust
        an r for which `describes_data` is false; the command then exits with 1. `write` stores the
        chains in HDF5, and `write_sacc` the spectra for other likelihoods.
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
