"""The best fit to one sky's bandpowers, and the posterior around it.

On the whole sky, bandpowers Ĉ of ν modes have Wishart's likelihood. Where the best fit is the unit
matrix, and for a model C,

    −2 ln L = ν [tr(Ĉ C⁻¹) + ln det C] = (ν / 2) tr[h² − 2 (Ĉ − 1) η] + constant,

with η = 1 − C⁻¹, and h the transform of Hamimeche & Lewis (2008) of C⁻¹. As they do, we put the
inverse of the real covariance in place of ν / 2. But here only the model is transformed, so the
data need not be positive definite, and the peak is unbiased whatever the covariance.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from scipy.optimize import least_squares

from dustgen.inference.likelihood.covariance import Covariance
from dustgen.inference.likelihood.data import as_matrices, as_vectors
from dustgen.inference.likelihood.model import SpectrumModel, Values
from dustgen.sky.components import Parameter

MANY_MODES = 300
"""A bin with more modes than this is taken as Gaussian, with h = η = C − 1."""
ROUNDS = 3
STEP = 1e-6


class Priors:
    """The parameters that are fitted, as points (sample, free parameter), and their priors."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self.parameters = parameters
        self.names = [name for name, one in parameters.items() if one.free]
        free = [parameters[name] for name in self.names]
        self.start, self.lower, self.upper = np.transpose(
            [(x.value, x.lower, x.upper) for x in free]
        )
        self.mean, self.width = np.transpose([x.prior or (0, np.inf) for x in free])

    def values(self, points: np.ndarray) -> Values:
        """Every parameter by name."""
        held = {name: np.full(len(points), one.value) for name, one in self.parameters.items()}
        return held | dict(zip(self.names, points.T, strict=True))

    def residuals(self, points: np.ndarray) -> np.ndarray:
        """The distances from the means of the normal priors, over their widths."""
        return (points - self.mean) / self.width


class Posterior:
    """That of some `data` (bin, pair).

    `covariance_at(signal, values)` gives the covariance about a model. It is found again at each
    best fit, until the two agree. `modes` is the number of modes in each bin.

    Attributes
    ----------
    best, fitted, covariance
        The peak, its bandpowers, and the covariance about them.
    chi2
        Of the data about the best fit.
    spread
        The covariance of the parameters, from the curvature at the peak.
    """

    def __init__(
        self,
        data: np.ndarray,
        model: SpectrumModel,
        priors: Priors,
        covariance_at: Callable[[np.ndarray, Values | None], Covariance],
        modes: np.ndarray,
    ) -> None:
        self.data, self.model, self.priors = data, model, priors
        self.best, self.covariance = priors.start, covariance_at(data, None)
        for round_ in range(ROUNDS):
            self.best = self._least_squares(1e-2 if round_ < ROUNDS - 1 else 1e-3)
            values = priors.values(self.best[None])
            self.fitted = model(values)[0]
            if round_ < ROUNDS - 1:
                self.covariance = covariance_at(self.fitted, values)

        self._residuals = self.covariance.whiten((data - self.fitted)[None])[0]
        self.chi2 = float(self._residuals @ self._residuals)
        slopes = self._jacobian(self.best)
        # The bounds limit any parameter that the data say nothing about.
        bounded = np.diag(12 / (priors.upper - priors.lower) ** 2)
        self.spread = np.linalg.inv(slopes.T @ slopes + bounded)

        self._few = np.flatnonzero(modes < MANY_MODES)
        self._root = np.linalg.cholesky(self.covariance.total[self._few])
        self._inverse_root = np.linalg.inv(self._root)
        # The term that is linear in the data needs only a product with these weights.
        self._weights = self.covariance.weighted(self._residuals)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """ln posterior, up to a constant. It is −∞ beyond the bounds, and for negative power."""
        inside = points.clip(self.priors.lower, self.priors.upper)
        change = self.model(self.priors.values(inside)) - self.fitted
        linear = change.copy()
        linear[:, self._few], change[:, self._few], is_positive = self._skewed(change[:, self._few])
        white = self.covariance.whiten(change)
        chi2 = np.einsum("si,si->s", white, white) - 2 * np.tensordot(linear, self._weights)
        chi2 += (self.priors.residuals(points) ** 2).sum(1)
        return np.where(is_positive & (inside == points).all(1), -chi2 / 2, -np.inf)

    def _skewed(self, change: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """η and h in the units of the data, and whether each model is positive definite.

        With C⁻¹ = TᵀT for a triangular T, h has −T_ij off its diagonal, and on it −g(T_ii²), where
        g(x) = sign(x − 1) √(2 (x − ln x − 1)).
        """
        unit = np.eye(self._root.shape[-1])
        relative = unit + self._inverse_root @ as_matrices(change) @ self._inverse_root.swapaxes(
            -1, -2
        )
        root, failed = torch.linalg.cholesky_ex(torch.from_numpy(relative))
        root[failed > 0] = torch.from_numpy(unit)
        t = torch.linalg.solve_triangular(root, torch.from_numpy(unit), upper=False).numpy()
        x = t.diagonal(0, -2, -1) ** 2
        h = -(t + t.swapaxes(-1, -2))
        h[..., *np.diag_indices(len(unit))] = np.sign(1 - x) * np.sqrt(
            2 * (x - np.log(x) - 1).clip(0)
        )
        eta, h = (
            as_vectors(self._root @ one @ self._root.swapaxes(-1, -2))
            for one in (unit - t.swapaxes(-1, -2) @ t, h)
        )
        return eta, h, ~failed.numpy().any(1)

    def _errors(self, points: np.ndarray) -> np.ndarray:
        white = self.covariance.whiten(self.model(self.priors.values(points)) - self.data)
        return np.hstack([white, self.priors.residuals(points)])

    def _jacobian(self, point: np.ndarray) -> np.ndarray:
        steps = STEP * (1 + np.abs(point)) * np.where(self.priors.upper - point < 0.01, -1, 1)
        errors = self._errors(np.vstack([point, point + np.diag(steps)]))
        return ((errors[1:] - errors[0]) / steps[:, None]).T

    def _least_squares(self, gain: float) -> np.ndarray:
        """The point of least χ² under the present covariance, to about this `gain` in χ²."""
        return least_squares(
            lambda point: self._errors(point[None])[0],
            self.best,
            self._jacobian,
            (self.priors.lower, self.priors.upper),
            x_scale="jac",
            ftol=gain / self.data.size,
            max_nfev=100,
        ).x
