"""Best fits in which the pixels of a region share some spectral parameters.

An outer least-squares fit moves the shared parameters, and at each trial every pixel fits the rest.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dustgen.separation.parametric.problem import Problem, take
from dustgen.sky import least_squares as lsq
from dustgen.sky.fitting import Fit, fit

STEPS = 100
BATCH = 2**14
"""The pixels whose derivatives are held at once."""


@dataclass(frozen=True)
class Regions:
    """The shared parameters, and the region of each pixel, numbered from 0 without gaps.

    `area`, (field, band), is the number of pixels over which the noise is correlated.
    """

    shared: list[str]
    labels: Tensor
    area: Tensor

    @property
    def count(self) -> int:
        return int(self.labels.max()) + 1

    def total(self, x: Tensor, axis: int = -1) -> Tensor:
        """Sums over the pixels of each region."""
        x = x.movedim(axis, 0)
        return x.new_zeros(self.count, *x.shape[1:]).index_add_(0, self.labels, x).movedim(0, axis)


@dataclass(frozen=True)
class RegionalFit(Fit):
    """Best fits whose errors include those of the shared parameters, while `covariance` is that of the rest given them.

    Attributes
    ----------
    shared_covariance
        (region, shared, shared).
    response
        How the other parameters follow the shared ones, (pixel, parameter, shared).
    """

    shared_covariance: Tensor
    response: Tensor


def fit_regions(problem: Problem, regions: Regions, start: dict[str, Tensor] | None = None) -> RegionalFit:
    """Maximise the likelihood times the Gaussian priors; that of a shared parameter counts once for each region."""
    profile = _Profile(problem, regions, start or {})
    lower, upper = profile.table[:2]
    every = {"region": torch.arange(regions.count, device=lower.device)}
    x, _, fisher, converged = lsq.levenberg_marquardt(
        profile,
        profile.start.clamp(lower, upper),
        every,
        lower,
        upper,
        floor=lower.new_full((regions.count,), 1e-6),
        steps=STEPS,
    )
    # The bounds keep the variance of a parameter that the data say nothing about finite.
    bounds = torch.diag(1 / (upper - lower)[:, 0].square().clamp(max=1e12))[..., None]
    inner = profile.inner(x, torch.arange(len(problem), device=x.device))
    _, _, scatter, response = profile.linearise(problem, inner, regions.area)
    curvature = _curvature(profile, x, fisher + bounds, every)
    scatter = regions.total(scatter) + torch.diag(profile.table[3, :, 0])[..., None] + bounds
    inverse = lsq.invert(curvature).movedim(-1, 0)
    covariance, response = inverse @ scatter.movedim(-1, 0) @ inverse, response.movedim(-1, 0)
    extra = (
        (response @ covariance[regions.labels] * response).sum(-1).split([e.shape[1] for e in inner.errors.values()], 1)
    )
    errors = {name: (own.square() + more).sqrt() for (name, own), more in zip(inner.errors.items(), extra, strict=True)}
    errors |= dict(zip(regions.shared, covariance.diagonal(0, 1, 2).sqrt()[regions.labels].split(1, 1), strict=True))
    found = replace(inner, errors=errors, converged=inner.converged & converged[regions.labels])
    return RegionalFit(**vars(found), shared_covariance=covariance, response=response)


def _curvature(profile: "_Profile", x: Tensor, fisher: Tensor, every: lsq.Context) -> Tensor:
    """The curvature of the cost, (shared, shared, region), from its gradient a short step along each principal axis.

    The Fisher matrix takes the noise in the fitted amplitudes for signal, so over many faint pixels it promises far
    too much. It is used only where the measured curvature is not positive.
    """
    lower, upper = profile.table[:2]
    axes = 0.1 * torch.linalg.cholesky_ex(lsq.invert(fisher).movedim(-1, 0)).L.permute(2, 1, 0)
    axes = torch.where(((x + axes < lower) | (x + axes > upper)).any(1, keepdim=True), -axes, axes)
    _, _, own, gradient = profile(x, every)
    change = torch.stack([gradient - profile(x + axis, every)[3] for axis in axes])
    measured = torch.linalg.solve_ex(axes.movedim(-1, 0), change.movedim(-1, 0)).result
    measured = (measured + measured.mT) / 2 + (fisher - own).movedim(-1, 0)
    return torch.where(torch.linalg.cholesky_ex(measured).info == 0, measured.movedim(0, -1), fisher)


class _Profile:
    """The cost of each region as a function of its shared parameters, (shared, region), with the rest refitted."""

    def __init__(self, problem: Problem, regions: Regions, start: dict[str, Tensor]) -> None:
        self.problem, self.regions, self.table = problem, regions, problem.table(regions.shared)[..., None]
        ones = torch.ones_like(problem.data[:, :1, 0])
        begin = {name: start.get(name, problem.model.parameters[name].value * ones) for name in problem.spectral}
        self.start = regions.total(torch.cat([begin[name] for name in regions.shared], 1).T) / regions.total(ones.T)
        self.latest = {name: x.clone() for name, x in begin.items() if name not in regions.shared}

    def inner(self, x: Tensor, pixels: Tensor) -> Fit:
        """The fits of some pixels, begun where their last ones ended."""
        shared = dict(zip(self.regions.shared, x.T[self.regions.labels[pixels]].split(1, 1), strict=True))
        held = self.problem[pixels].holding(shared)
        found = fit(held.model, held.data, held.noise, take(self.latest, pixels) | held.fixed)
        for name, values in self.latest.items():
            values[pixels] = found.values[name].where(found.values[name].isfinite(), values[pixels])
        return found

    def __call__(self, x: Tensor, context: lsq.Context) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        active, labels, (mean, precision) = context["region"], self.regions.labels, self.table[2:]
        pixels = torch.isin(labels, active).nonzero()[:, 0]
        problem = self.problem[pixels]
        inner = self.inner(self.start.index_copy(1, active, x), pixels)
        cost, vector, matrix = (
            t.new_zeros(*t.shape[:-1], self.regions.count).index_add_(-1, labels[pixels], t)[..., active]
            for t in self.linearise(problem, inner, torch.ones_like(self.regions.area))[:3]
        )
        cost = cost + (precision * (x - mean) ** 2).sum(0)
        return x, cost, matrix + torch.diag(precision[:, 0])[..., None], vector + precision * (mean - x)

    def linearise(self, problem: Problem, inner: Fit, area: Tensor) -> list[Tensor]:
        """Each pixel's cost, its pull on the shared parameters, the variance of that pull, and its response to them."""
        batches = torch.arange(len(problem), device=area.device).split(BATCH)
        parts = [self._linearise(problem[b], take(inner.values, b), inner.residual[b], area) for b in batches]
        return [torch.cat(part, -1).where(inner.chi2.isfinite(), 0.0) for part in zip(*parts, strict=True)]

    def _linearise(self, problem: Problem, values: dict[str, Tensor], residual: Tensor, area: Tensor) -> list[Tensor]:
        model, weight, shared = problem.model, problem.weight, self.regions.shared
        local = [name for name in model.free if name not in shared]
        slopes = model.jacobian(values, local + shared).permute(3, 1, 2, 0) * weight.movedim(0, -1)
        own = torch.eye(weight.shape[1], device=weight.device)[..., None, None]
        named = list(zip(local + shared, slopes, strict=True))
        columns = torch.cat([slope * own if name in model.amplitudes else slope[None] for name, slope in named])
        columns, residual = columns.flatten(1, 2), (residual.nan_to_num() * weight).flatten(1).T
        matrix, vector = lsq.normal_equations(columns, residual)
        x = torch.cat([values[name] for name in local], 1).T
        lower, upper, mean, precision = problem.table([name for name in local for _ in values[name].T])[..., None]
        size, inside = len(x), (x > lower) & (x < upper)
        lsq.diagonal(matrix)[:size].add_(precision)
        response = torch.stack([-lsq.solve(matrix[:size, :size], row[:size], inside) for row in matrix[size:]], 1)
        projected = columns[size:] + torch.einsum("lsp,ldp->sdp", response, columns[:size])
        scatter = torch.einsum("sdp,tdp->stp", projected * area.view(-1, 1), projected)
        scatter += torch.einsum("lsp,ltp->stp", response * precision[..., None], response)
        cost = residual.square().sum(0) + (precision * (x - mean) ** 2).sum(0)
        # An inner fit stops just short of its minimum; the second term makes up for that.
        pull = vector[size:] + (response * (vector[:size] + precision * (mean - x))[:, None]).sum(0)
        return [cost, pull, scatter, response]
