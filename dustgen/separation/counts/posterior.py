"""The likelihood and priors of a whole spectrum, as a function of its free parameters."""

import math

import numpy as np
from scipy.special import gammaln, kl_div, xlogy

from dustgen.errors import DustgenError
from dustgen.maps.base import check_memory
from dustgen.separation.counts import goodness, likelihood
from dustgen.separation.counts.models import BYTES_PER_BIN, RateModel
from dustgen.separation.counts.scoring import Point
from dustgen.separation.counts.spectrum import Spectrum
from dustgen.sky.components import Parameter

DIFFERENCE = 1e-5
"""The step of the differences that give the curvature, in each parameter's conditional error."""


class CountPosterior:
    """−2 ln (likelihood × priors) of the free parameters x, above that of a perfect fit.

    Parameters
    ----------
    spectrum
        The counts.
    models
        The source's, and then any background's, under the prefixes of their parameters' names.
    """

    def __init__(self, spectrum: Spectrum, models: dict[str, RateModel]) -> None:
        self.spectrum = spectrum
        self.modelled = len(models) > 1

        # What was measured, in the merged bins. α is the exposure on the source over that off it.
        self.on = spectrum.summed(spectrum.counts)
        self.off = None if spectrum.background is None else spectrum.summed(spectrum.background)
        error = spectrum.background_error
        self.sigma = None if error is None else np.sqrt(spectrum.summed(error**2))
        self.alpha = spectrum.summed(spectrum.exposure) / spectrum.summed(
            spectrum.background_exposure
        )
        if self.modelled and self.sigma is not None and not self.sigma.all():
            raise DustgenError(
                "a background with an error of 0 cannot be modelled: fit the source alone"
            )
        # ln L of a model that predicts every count exactly.
        self.saturated = _saturated(self.on)
        if self.sigma is not None:
            self.saturated -= np.log(math.sqrt(2 * math.pi) * self.sigma[self.sigma > 0]).sum()
        elif self.off is not None:
            self.saturated += _saturated(self.off)

        free: dict[str, Parameter] = {}
        self._terms = []
        for index, (prefix, model) in enumerate(models.items()):
            for term, arguments in model.arguments().items():
                rows = {}
                for key in arguments:
                    parameter = model.parameters.get(f"{term}.{key}")
                    if parameter and parameter.free:
                        rows[key] = 1 + len(free)
                        free[f"{prefix}{term}.{key}"] = parameter
                self._terms.append((index, model.terms[term], arguments, rows))
        if not 0 < len(free) <= len(self.on) * len(models):
            raise DustgenError(
                f"{len(self.on)} bins cannot fit {len(free)} free parameters: fix or free some"
            )
        check_memory((len(free), len(spectrum.counts)), BYTES_PER_BIN, "fit fewer bins")
        self.names = list(free)
        table = [[p.value, p.lower, p.upper, *(p.prior or (0, math.inf))] for p in free.values()]
        start, self.lower, self.upper, self.prior_mean, prior_width = np.array(table, float).T
        self.prior_precision = prior_width**-2
        self._prior_fisher = np.diag(self.prior_precision)
        self.start = start.clip(self.lower, self.upper)

    def expected(self, x: np.ndarray) -> list[np.ndarray]:
        """Counts in the merged bins: the source's, then a modelled background's on and off it.

        Each has the counts as its first row, and their derivative by each parameter after that.
        """
        spectrum = self.spectrum
        rates = np.zeros((1 + self.modelled, 1 + len(x), len(spectrum.counts)))
        for model, integral, arguments, rows in self._terms:
            values = arguments | {key: x[row - 1] for key, row in rows.items()}
            rate, slopes = integral(spectrum.edges, **values)
            rates[model, 0] += rate
            for key, row in rows.items():
                rates[model, row] = slopes[key]
        counts = list(spectrum.summed(rates * spectrum.exposure))
        if self.modelled:
            counts.append(spectrum.summed(rates[1] * spectrum.background_exposure))
        return counts

    def likelihood(self, expected: list[np.ndarray]) -> tuple[float, np.ndarray, np.ndarray]:
        """The deviance, the background's counts on the source, and the variance of its measurement.

        That variance is in counts off the source for a modelled background, and in counts on the
        source for a profiled one.
        """
        source = expected[0][0]
        if self.modelled:
            background, off = expected[1][0], expected[2][0]
            deviance = _deviance(self.on, source + background)
            if self.off is None:
                return deviance, background, np.full_like(source, math.inf)
            if self.sigma is None:
                return deviance + _deviance(self.off, off), background, off
            return (
                deviance + (((self.off - off) / self.sigma) ** 2).sum(),
                background,
                self.sigma**2,
            )

        if self.off is None:
            return _deviance(self.on, source), 0 * source, 0 * source
        if self.sigma is None:
            terms, best = likelihood.profile_poisson(self.on, self.off, self.alpha, source)
            background = self.alpha * best.numpy()
            return 2 * (self.saturated - float(terms.sum())), background, self.alpha * background
        sigma = self.alpha * self.sigma
        terms, best = likelihood.profile_gaussian(self.on, self.alpha * self.off, sigma, source)
        # The density is that of the estimate as it was given, not as scaled by α.
        log_likelihood = float(terms.sum()) + np.log(self.alpha[self.sigma > 0]).sum()
        return 2 * (self.saturated - log_likelihood), best.numpy(), sigma**2

    def pearson(self, expected: list[np.ndarray]) -> tuple[float, int]:
        """χ² of everything that was measured, and its number of bins."""
        _, background, variance = self.likelihood(expected)
        total = expected[0][0] + background
        if self.off is not None and not self.modelled:
            # A profiled background has bent towards the counts, so take the measured one.
            residual = self.on - expected[0][0] - self.alpha * self.off
            return goodness.pearson(residual, total + variance)
        chi2, bins = goodness.pearson(self.on - total, total)
        if self.off is None:
            return chi2, bins
        off_chi2, off_bins = goodness.pearson(self.off - expected[2][0], variance)
        return chi2 + off_chi2, bins + off_bins

    def __call__(self, x: np.ndarray) -> Point:
        """The cost, the Fisher matrix, and the gradient of ln (likelihood × priors)."""
        expected = self.expected(x)
        deviance, background, variance = self.likelihood(expected)
        total = expected[0][0] + background
        # A profiled background is at its best, so its change adds nothing to the gradient.
        slopes = expected[0][1:] + expected[1][1:] if self.modelled else expected[0][1:]
        gradient = slopes @ (self.on * _inverse(total) - 1)
        fisher = slopes * _inverse(total if self.modelled else total + variance) @ slopes.T
        if self.modelled and self.off is not None:
            off, slopes, weight = expected[2][0], expected[2][1:], _inverse(variance)
            score = self.off * weight - 1 if self.sigma is None else (self.off - off) * weight
            gradient += slopes @ score
            fisher += slopes * weight @ slopes.T

        pull = self.prior_precision * (self.prior_mean - x)
        cost = deviance + pull @ (self.prior_mean - x)
        is_possible = min(counts[0].min() for counts in expected) >= 0 and not math.isnan(cost)
        return Point(
            x, cost if is_possible else math.inf, fisher + self._prior_fisher, gradient + pull
        )

    def curvature(self, best: Point) -> np.ndarray:
        """−∂² ln (likelihood × priors), from differences of its gradient within the bounds."""
        information = best.fisher.diagonal()
        steps = DIFFERENCE / np.sqrt(np.where(information > 0, information, 1))
        steps = np.where(best.x + steps > self.upper, -steps, steps)
        moved = np.array([self(best.x + step).gradient for step in np.diag(steps)])
        curvature = (best.gradient - moved) / steps[:, None]
        return (curvature + curvature.T) / 2


def _saturated(counts: np.ndarray) -> float:
    """The Poisson ln L of counts that are as expected."""
    return float((xlogy(counts, counts) - counts - gammaln(counts + 1)).sum())


def _deviance(counts: np.ndarray, expected: np.ndarray) -> float:
    """2 Σ [n ln(n / μ) − n + μ]."""
    return 2 * float(kl_div(counts, expected).sum())


def _inverse(variance: np.ndarray) -> np.ndarray:
    """1 / variance, and 0 in the bins where no counts are expected."""
    return 1 / np.where(variance > 0, variance, math.inf)
