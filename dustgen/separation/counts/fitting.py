"""The maximum-likelihood fit of counts."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from dustgen.errors import DustgenError
from dustgen.runtime import computation
from dustgen.separation.counts import goodness
from dustgen.separation.counts.models import RateModel
from dustgen.separation.counts.posterior import CountPosterior
from dustgen.separation.counts.scoring import Point, maximise
from dustgen.separation.counts.spectrum import Spectrum
from dustgen.sky import least_squares as lsq

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TOLERANCE, ROUGHLY = 1e-6, 1.0
"""The fit ends, and that of the norms alone, when a step would lower −2 ln L by less than this."""


@dataclass(frozen=True)
class CountFit:
    """The best fit. The parameters of a modelled background begin with "background.".

    Parameters
    ----------
    spectrum
        The counts, in the bins in which they were fitted.
    values, errors, covariance
        Of the free parameters, in one order. Errors come from the curvature of ln L, and are
        infinite for what the counts leave undetermined.
    log_likelihood, aic, bic
        ln L at the best fit, without the priors, and its `information_criteria`.
    source, background
        The counts that each is expected to give on the source, (merged bin,).
    modelled
        Whether the background had a model.
    converged
        Whether the optimiser reached a maximum.
    at_bounds
        The parameters that ended on a bound, whose errors mean little.
    chi2, chi2_bins
        Pearson's χ², and the number of bins after merging them until their errors are Gaussian.
    """

    spectrum: Spectrum
    values: dict[str, float]
    errors: dict[str, float]
    covariance: np.ndarray
    log_likelihood: float
    aic: float
    bic: float
    source: np.ndarray
    background: np.ndarray
    modelled: bool
    converged: bool
    at_bounds: tuple[str, ...]
    chi2: float
    chi2_bins: int

    @property
    def describes_data(self) -> bool:
        """Whether the counts could come from the fitted model. If not, its errors mean nothing."""
        return goodness.is_plausible(self.chi2, self.chi2_bins)

    @property
    def correlation(self) -> np.ndarray:
        """The correlation coefficients of the free parameters, in the order of `values`."""
        errors = np.array([*self.errors.values()])
        with np.errstate(invalid="ignore"):
            return self.covariance / errors / errors[:, None]

    def plot(self) -> "Figure":
        """Draw the rates with their 68% intervals, the fit, and its deviance residuals.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from dustgen.separation.counts.figure import plot_fit

        return plot_fit(self.spectrum, self.source, self.background, self.modelled)

    def __str__(self) -> str:
        width = max(map(len, self.values))
        lines = []
        for name, value in self.values.items():
            remark = " (at a bound)" if name in self.at_bounds else ""
            lines.append(f"{name:{width}} {value:11.5g} ± {self.errors[name]:.2g}{remark}")
        lines.append(
            f"−ln L {-self.log_likelihood:.3f}, AIC {self.aic:.3f}, BIC {self.bic:.3f}, "
            f"{len(self.source)} bins"
        )
        if not self.converged:
            lines.append("The fit did not converge: try other starting values.")
        if not self.describes_data:
            lines.append(
                f"The model does not describe the counts (χ² {self.chi2:.4g} for {self.chi2_bins} "
                "bins), so the errors mean nothing. Check its terms and starting values, the "
                "background and the exposures."
            )
        return "\n".join(lines)

    __repr__ = __str__


def information_criteria(log_likelihood: float, parameters: int, bins: int) -> tuple[float, float]:
    """Akaike's information criterion, with the correction for small samples, and the Bayesian.

    Parameters
    ----------
    log_likelihood
        ln L at the best fit.
    parameters, bins
        The number k of free parameters, and the number n of bins.

    Returns
    -------
    aic, bic : float
        −2 ln L + 2k + 2k(k + 1) / (n − k − 1), and −2 ln L + k ln n.
    """
    spare = bins - parameters - 1
    correction = 2 * parameters * (parameters + 1) / spare if spare > 0 else math.inf
    return (
        -2 * log_likelihood + 2 * parameters + correction,
        -2 * log_likelihood + parameters * math.log(bins),
    )


@computation()
def fit(
    spectrum: Spectrum,
    source: RateModel,
    background: RateModel | None = None,
    *,
    merge: bool = True,
) -> CountFit:
    """Fit a source's model to counts, by maximum likelihood.

    Parameters
    ----------
    spectrum
        The counts, and any measurement of the background.
    source
        The model, whose values are where the fit starts.
    background
        A model that is fitted with the source. Without one, a measured background is profiled in
        each bin.
    merge
        Whether bins without background counts first join their neighbours. A profile takes such a
        bin to have next to no background, which biases the source.

    Returns
    -------
    CountFit
        As in 3ML, its information criteria count the bins before any merging, and no profiled
        backgrounds.
    """
    if not isinstance(spectrum, Spectrum):
        raise DustgenError(f"spectrum is a {type(spectrum).__name__}: give Spectrum(counts, edges)")
    models = {"": source.in_unit(spectrum.energy_unit)}
    if background is not None:
        models["background."] = background.in_unit(spectrum.energy_unit)
    for model in models.values():
        spectrum = spectrum.without(*model.masks)
    if merge and background is None and spectrum.lacks_background:
        spectrum = spectrum.merged(1)

    posterior = CountPosterior(spectrum, models)
    with np.errstate(all="ignore"):
        best, converged = _maximise(posterior)
        covariance = _covariance(posterior.curvature(best), best.fisher)
        # A parameter is on a bound if it lies within a thousandth of its error of one.
        margin = 1e-3 * np.nan_to_num(best.fisher.diagonal() ** -0.5, posinf=0)
    on_bound = np.minimum(best.x - posterior.lower, posterior.upper - best.x) <= margin

    names = posterior.names
    expected = posterior.expected(best.x)
    deviance, background_counts, _ = posterior.likelihood(expected)
    log_likelihood = posterior.saturated - deviance / 2
    aic, bic = information_criteria(float(log_likelihood), len(names), int(spectrum.used.sum()))
    chi2, chi2_bins = posterior.pearson(expected)
    return CountFit(
        spectrum=spectrum,
        values=dict(zip(names, best.x.tolist(), strict=True)),
        errors=dict(zip(names, np.sqrt(covariance.diagonal()).tolist(), strict=True)),
        covariance=covariance,
        log_likelihood=float(log_likelihood),
        aic=aic,
        bic=bic,
        source=expected[0][0],
        background=background_counts,
        modelled=background is not None,
        converged=converged,
        at_bounds=tuple(name for name, held in zip(names, on_bound, strict=True) if held),
        chi2=chi2,
        chi2_bins=chi2_bins,
    )


def _maximise(posterior: CountPosterior) -> tuple[Point, bool]:
    """The best parameters, and whether they converged."""
    start = posterior(posterior.start)
    if not math.isfinite(start.cost):
        raise DustgenError(
            "at its starting values the model is not positive where there are counts: change them"
        )
    # The norms come first, so that a start of the wrong size does not throw the shapes far off.
    is_norm = [name.endswith(".norm") for name in posterior.names]
    shapes_held = np.where(is_norm, [posterior.lower, posterior.upper], start.x)
    scaled, _ = maximise(posterior, start, shapes_held[0], shapes_held[1], ROUGHLY)
    return maximise(posterior, scaled, posterior.lower, posterior.upper, TOLERANCE)


def _covariance(curvature: np.ndarray, fisher: np.ndarray) -> np.ndarray:
    """On a bound the curvature need not be that of a minimum, and its expectation stands in."""
    matrix = torch.from_numpy(curvature)
    if not np.isfinite(curvature).all() or torch.linalg.cholesky_ex(matrix).info:
        matrix = torch.from_numpy(fisher)
    return lsq.invert(matrix[..., None])[..., 0].numpy()
