"""Shared spectral parameters from the cross spectra of the bands.

In each bin of multipole the bands are divided by their noise, and have the covariance
C = A(θ) S Aᵀ + 1. With the amplitudes' covariance S fitted in every bin, the Gaussian likelihood is

    −2 ln L = Σ_bins n [tr(P Ĉ) + Σ_i g(λ_i)],   g(λ) = λ up to λ₀, and λ₀ (1 + ln(λ / λ₀)) beyond,

where n counts the bin's modes, Ĉ is the measured covariance, P projects out the columns of A, and
the λ_i are the eigenvalues of Ĉ within those columns. Noise alone gives eigenvalues up to
λ₀ = (1 + √(components / n))² (Marchenko & Pastur 1967). Below that the cost does not depend on A,
so modes that hold only noise do not move θ. Without g, the cost is the plain sum of
χ² over the pixels, which is the field's usual one. That is used wherever it is nearly as precise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from dustgen.separation.parametric.region_modes import RegionModes
from dustgen.separation.parametric.region_scales import RegionScales
from dustgen.separation.parametric.shared import (
    SharedFit,
    minimise,
    rise_at_one_sigma,
    widened,
    with_priors,
)
from dustgen.separation.problem import Problem, owner_of
from dustgen.sky import least_squares as lsq

FALSE_ALARM = 1e-3
"""The chance that noise alone makes a region's mean, or one of its bins, seem not to fit."""
NEARLY_AS_PRECISE = 1.25
"""The plain χ² is used in a region if it raises no parameter's variance by more than this."""

Region = RegionModes | RegionScales


def fit_cross_spectra(problem: Problem, regions: Sequence[Region], shared: list[str]) -> SharedFit:
    """The shared parameters of each region.

    The mean of a region is used only if the maps have zero levels, and the model fits it. Bins
    whose residual is beyond their noise are given that much more noise.
    """
    if not problem.zero_levels:
        for region in regions:
            region.subtract_mean()
    cost = _CrossSpectrumCost(problem, regions, shared)
    values, converged = cost.minimise(cost.defaults)
    with_offsets = cost.regions_with_offsets(values)
    if with_offsets:
        for region in with_offsets:
            region.subtract_mean()
        cost = _CrossSpectrumCost(problem, regions, shared)
        values, converged = cost.minimise(cost.defaults)
    for _ in range(3):
        if not cost.widen_noise(values):
            break
        values, converged = cost.minimise(values)
    if cost.prefer_plain_chi2(values):
        values, converged = cost.minimise(values)
    covariance = cost.covariance(values)
    return SharedFit(values, converged, covariance, covariance)


@dataclass(frozen=True)
class _BinTerms:
    """The fit of each bin at some spectral parameters, in units of its noise.

    Attributes
    ----------
    outside, inside
        The two terms of the cost, for one mode.
    pull, curvature
        Minus half the gradient of the cost, and half its expected curvature, for one mode.
    scatter
        The covariance of the pull under independent noise, for one mode.
    filters
        (bin, shared, band, band): the pull is residual · (filter × data).
    """

    outside: Tensor
    inside: Tensor
    pull: Tensor
    curvature: Tensor
    scatter: Tensor
    filters: Tensor


class _CrossSpectrumCost:
    """−2 ln L of each region. The bins of all regions and fields are held in one list."""

    def __init__(self, problem: Problem, regions: Sequence[Region], shared: list[str]) -> None:
        self.model, self.regions, self.shared = problem.model, regions, shared
        self.bounds = problem.bounds(shared)[..., None]
        self.priors = problem.priors(shared)
        self.tensor = problem.data.new_tensor
        defaults = [[self.model.parameters[name].value] * len(regions) for name in shared]
        self.defaults = self.tensor(defaults)

        bands, fields = problem.data.shape[2], problem.data.shape[1]
        self.fields = fields
        spectra = [region.cross_spectra().reshape(-1, bands, bands) for region in regions]
        power = [region.noise_power.reshape(bands, -1).T for region in regions]
        self.sizes = [len(part) for part in spectra]
        self.region = self.tensor(np.repeat(range(len(regions)), self.sizes)).long()
        self.count = self.tensor(np.concatenate([np.tile(r.modes_in_bin, fields) for r in regions]))
        self.noise = self.tensor(np.sqrt(np.concatenate(power)))
        self.extra_noise = torch.ones_like(self.count)
        self.is_plain = torch.zeros_like(self.count, dtype=torch.bool)
        # A square root of Ĉ stands in for the modes, and keeps the precision of faint residuals.
        whitened = self.tensor(np.concatenate(spectra)) / self.noise[:, None]
        whitened /= self.noise[..., None]
        variances, axes = torch.linalg.eigh(whitened)
        self.data = axes * variances.clamp(min=0).sqrt()[:, None]

    def minimise(self, start: Tensor) -> tuple[Tensor, Tensor]:
        floor = torch.full_like(start[0], 1e-4)
        return minimise(self, self.shared, start, self.bounds, floor)

    def __call__(self, x: Tensor, context: lsq.Context) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The cost of some regions with its curvature and pull, as `lsq.Evaluate` asks."""
        active = context["region"]
        bins = self._fit(self.defaults.index_copy(1, active, x))
        cost = self._total(bins.outside + bins.inside)[..., active]
        curvature = self._total(bins.curvature)[..., active]
        return with_priors(x, cost, curvature, self._total(bins.pull)[..., active], self.priors)

    def regions_with_offsets(self, values: Tensor) -> list[Region]:
        """The regions whose mean is further from the model than its noise explains."""
        mixing = self._mixing(values)[0].cpu().numpy()
        misfits = []
        for region, columns in zip(self.regions, mixing, strict=True):
            freedom = (columns.shape[0] - columns.shape[1]) * self.fields
            if region.mean_subtracted or not region.has_mean or freedom < 1:
                continue
            chi2 = 0.0
            for mean, variance in zip(region.mean.T, region.mean_variance.T, strict=True):
                basis = np.linalg.qr(columns / np.sqrt(variance)[:, None]).Q
                whitened = mean / np.sqrt(variance)
                chi2 += ((whitened - basis @ (basis.T @ whitened)) ** 2).sum()
            if chi2 > chdtri(freedom, FALSE_ALARM):
                misfits.append(region)
        return misfits

    def widen_noise(self, values: Tensor) -> bool:
        """Give the bins that do not fit as much noise as their residual. Returns if it changed."""
        spare_bands = len(self.model.bands) - len(self.model.components)
        if spare_bands < 1:
            return False
        excess = self._fit(values).outside * self.extra_noise**2 / spare_bands
        freedom = (self.count * spare_bands).clamp(min=1).cpu().numpy()
        # The modes of a bin have unequal noise, and so fewer degrees of freedom than their number.
        limit = self.tensor(chdtri(freedom / 2, FALSE_ALARM) / (freedom / 2))
        former = self.extra_noise
        self.extra_noise = excess.where(excess > limit, 1.0).sqrt()
        return not torch.allclose(former, self.extra_noise, rtol=0.1)

    def prefer_plain_chi2(self, values: Tensor) -> bool:
        """Take the plain χ² in the regions that lose little by it. Returns whether any does."""
        if not self.regions[0].has_independent_modes:
            return False
        variances = []
        for is_plain in (False, True):
            self.is_plain.fill_(is_plain)
            bins = self._fit(values)
            inverse = lsq.invert(self._total(bins.curvature) + self._prior[..., None]).movedim(
                -1, 0
            )
            scatter = self._total(bins.scatter).movedim(-1, 0) + self._prior
            variances.append((inverse @ scatter @ inverse).diagonal(0, 1, 2))
        chosen = ((variances[1] / variances[0]).log().abs() < math.log(NEARLY_AS_PRECISE)).all(1)
        self.is_plain = chosen[self.region]
        return bool(chosen.any())

    @property
    def _prior(self) -> Tensor:
        """The precision of the Gaussian priors, and of a uniform draw between the bounds."""
        lower, upper = self.bounds[..., 0]
        return torch.diag(self.priors[1] + 12 / (upper - lower).square().clamp(max=1e12))

    def covariance(self, values: Tensor) -> Tensor:
        """H⁻¹ V H⁻¹, (region, shared, shared), with H the curvature and V the variance of the pull.

        No parameter is less certain than a uniform draw between its bounds.
        """
        bins = self._fit(values)
        prior = self._prior
        # In the maps' own unit. The data hold the extra noise, but the regions' model does not.
        scale = self.noise[:, None, :, None] * self.noise[:, None, None, :]
        filters = bins.filters / (scale * self.extra_noise[:, None, None, None])
        scatter = []
        for region, part in zip(self.regions, filters.split(self.sizes), strict=True):
            by_field = part.unflatten(0, (self.fields, -1)).movedim(2, 0)
            scatter.append(region.score_covariance(by_field.cpu().numpy()))
        curvature = self._total(bins.curvature) + prior[..., None]
        inverse = lsq.invert(curvature).movedim(-1, 0)
        covariance = inverse @ (self.tensor(np.stack(scatter)) + prior) @ inverse
        rise = rise_at_one_sigma(covariance, curvature)
        return widened(self, values, covariance, rise, self.bounds)

    def _total(self, term: Tensor) -> Tensor:
        """A term (bin, ...) of one mode, summed over the modes of each region: (..., region)."""
        weighted = term * self.count.view(-1, *[1] * (term.ndim - 1))
        sums = term.new_zeros(len(self.regions), *term.shape[1:])
        return sums.index_add_(0, self.region, weighted).movedim(0, -1)

    def _mixing(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """A, (region, band, component), and the derivative by each shared parameter of the column
        that it changes, (region, band, shared)."""
        named = dict(zip(self.shared, values, strict=True))
        unit_amplitudes = dict.fromkeys(self.model.amplitudes, 1.0)
        return self.model.mixing(named), self.model.jacobian(named | unit_amplitudes, self.shared)

    def _fit(self, values: Tensor) -> _BinTerms:
        noise = (self.noise * self.extra_noise[:, None])[..., None]
        mixing, slopes = (x[self.region] / noise for x in self._mixing(values))
        data = self.data / self.extra_noise[:, None, None]
        # The data and the derivatives are split into their parts within the columns of A, and out.
        basis, triangle = torch.linalg.qr(mixing)
        within = basis.mT @ data
        residual = data - basis @ within
        slopes = slopes - basis @ (basis.mT @ slopes)

        # The eigenvalues λ, the edge λ₀, and the weight 1 − λ₀ / λ of each principal axis.
        axes, singular, _ = torch.linalg.svd(within, full_matrices=False)
        power = singular.square()
        edge = (1 + (mixing.shape[-1] / self.count[:, None]).sqrt()).square()
        is_signal = power > edge
        inside = torch.where(is_signal, edge * (1 + (power / edge).log()), power).sum(1)
        weight = torch.where(is_signal, 1 - edge / power, 0.0)
        inside, weight = (
            inside.where(~self.is_plain, 0.0),
            weight.where(~self.is_plain[:, None], 1.0),
        )

        # Rows of the amplitudes that the shared parameters belong to, for each principal axis.
        owners = [self.model.amplitudes.index(owner_of(name)) for name in self.shared]
        amplitudes = torch.linalg.solve_triangular(triangle, axes, upper=True)[:, owners]
        estimator = (amplitudes * weight[:, None]) @ (basis @ axes).mT
        pull = ((slopes.mT @ residual) * (estimator @ data)).sum(-1)
        signal = (amplitudes * (weight * (power - 1).clamp(min=0))[:, None]) @ amplitudes.mT
        power_of_amplitudes = (amplitudes * (weight**2 * power)[:, None]) @ amplitudes.mT
        return _BinTerms(
            outside=residual.square().sum((1, 2)),
            inside=inside,
            pull=pull,
            curvature=slopes.mT @ slopes * signal,
            scatter=slopes.mT @ slopes * power_of_amplitudes,
            filters=slopes.mT[..., None] * estimator[:, :, None],
        )
