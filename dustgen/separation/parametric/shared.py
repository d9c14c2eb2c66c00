"""Spectral parameters that the pixels of a region share, and the search for their best values."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dustgen.sky import least_squares as lsq

STEPS = 100
LOOSE = 0.01
"""A parameter is loose if its error is over this fraction of its range."""
LEAST_RISE = 0.75 * 9
"""A likelihood has no long tail if χ² has risen by this much at 3 σ."""
NODES = 10
"""The points at which the likelihood of a loose parameter is taken."""


@dataclass(frozen=True)
class Regions:
    """The shared parameters, and the region of each pixel, numbered from 0 without gaps.

    Unless `by_scale`, they are always fitted to the plain sum of χ² over the pixels.
    """

    shared: list[str]
    labels: Tensor
    by_scale: bool = True

    def __getitem__(self, pixels: Tensor) -> "Regions":
        return replace(self, labels=self.labels[pixels].unique(return_inverse=True)[1])

    @property
    def count(self) -> int:
        return int(self.labels.max()) + 1

    def members(self) -> tuple[Tensor, ...]:
        """The rising indices of the pixels of each region."""
        return self.labels.argsort(stable=True).split(self.labels.bincount().tolist())

    def total(self, x: Tensor, axis: int = -1) -> Tensor:
        """Sums over the pixels of each region."""
        x = x.movedim(axis, 0)
        return x.new_zeros(self.count, *x.shape[1:]).index_add_(0, self.labels, x).movedim(0, axis)


@dataclass(frozen=True)
class SharedFit:
    """The best shared parameters, (shared, region), and whether each region converged.

    Attributes
    ----------
    covariance, total_covariance
        (region, shared, shared): from the noise alone, and with any bias.
    """

    values: Tensor
    converged: Tensor
    covariance: Tensor
    total_covariance: Tensor


def with_priors(
    x: Tensor, cost: Tensor, curvature: Tensor, pull: Tensor, priors: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What `lsq.Evaluate` returns, once the Gaussian `priors` count once for each region."""
    mean, precision = priors[..., None]
    cost = cost + (precision * (x - mean) ** 2).sum(0)
    curvature = curvature + torch.diag(precision[:, 0])[..., None]
    return x, cost, curvature, pull + precision * (mean - x)


def minimise(
    cost: lsq.Evaluate, names: list[str], start: Tensor, bounds: Tensor, floor: Tensor
) -> tuple[Tensor, Tensor]:
    """The shared parameters, (shared, region), of least cost, and whether each region converged.

    `bounds` are (2, shared, 1), and `floor` is the gain in cost, for each region, that is not
    worth a step. The search is in −1/T, where the valley of the dust's β and T is straight.
    """
    lower, upper = bounds
    inverted = lower.new_tensor([[name == "dust.temperature"] for name in names]) * lower > 0

    def turned(x: Tensor) -> Tensor:
        """From T to −1/T, and back."""
        return torch.where(inverted, -1 / x, x)

    def evaluate(u: Tensor, context: lsq.Context) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x, value, matrix, vector = cost(turned(u), context)
        slope = torch.where(inverted, x.square(), 1.0)
        return u, value, matrix * slope * slope[:, None], vector * slope

    u, _, _, converged = lsq.levenberg_marquardt(
        _with_bfgs_updates(evaluate),
        turned(start.clamp(lower, upper)),
        {"region": torch.arange(len(floor), device=floor.device)},
        turned(lower),
        turned(upper),
        floor=floor,
        steps=STEPS,
    )
    return turned(u).clamp(lower, upper), converged


def widened(
    cost: lsq.Evaluate, values: Tensor, covariance: Tensor, cost_per_chi2: Tensor, bounds: Tensor
) -> Tensor:
    """The covariance, (region, shared, shared), widened where the likelihood has long tails.

    For a loose parameter, the likelihood is followed out to both bounds along the line on which
    the others follow it. Its rms about the best fit is then the least error. `cost_per_chi2`,
    (shared, region), is the rise of the cost at one σ, which is not 1 if the noise is correlated.
    """
    lower, upper = bounds
    factors = torch.ones_like(values)

    def costs_along(index: int, regions: Tensor, offsets: Tensor) -> Tensor:
        """The cost in units of χ², (offset, region), with one parameter moved by so many σ."""
        one_sigma = covariance[regions, index].T / covariance[regions, index, index].sqrt()
        costs = []
        for offset in offsets:
            point = (values[:, regions] + offset * one_sigma).clamp(lower, upper)
            costs.append(cost(point, {"region": regions})[1])
        return torch.stack(costs) / cost_per_chi2[index, regions]

    for index, span in enumerate((upper - lower)[:, 0]):
        sigma = covariance[:, index, index].sqrt()
        loose = (sigma > LOOSE * span).nonzero()[:, 0]
        if len(loose):
            at_best, below, above = costs_along(index, loose, values.new_tensor([0, -3, 3]))
            is_gaussian = torch.minimum(below, above) - at_best > LEAST_RISE
            loose = loose[~is_gaussian]
        if not len(loose):
            continue
        # The nodes are a fraction of σ apart at the best fit, and far apart in the tails.
        ends = ((bounds[:, index] - values[index, loose]) / sigma[loose]).asinh()
        middles = (torch.arange(NODES).to(ends)[:, None] + 0.5) / NODES
        nodes = torch.lerp(ends[0], ends[1], middles)
        offsets = nodes.sinh()
        weights = (nodes.cosh().log() - costs_along(index, loose, offsets) / 2).softmax(0)
        rms = (weights * offsets**2).sum(0).sqrt()
        factors[index, loose] = rms.nan_to_num(1.0, 1.0).clamp(min=1)
    return covariance * factors.T[:, None] * factors.T[..., None]


def rise_at_one_sigma(covariance: Tensor, curvature: Tensor) -> Tensor:
    """`cost_per_chi2` for `widened`, from half the cost's curvature, (shared, shared, region)."""
    rises = covariance @ curvature.movedim(-1, 0) @ covariance
    return (rises.diagonal(0, 1, 2) / covariance.diagonal(0, 1, 2)).T


def _with_bfgs_updates(evaluate: lsq.Evaluate) -> lsq.Evaluate:
    """A cost whose Fisher matrix gives way to BFGS updates once it falls slowly.

    This is the hybrid of Fletcher & Xu (1987). With the Fisher matrix alone, steps over faint
    pixels are far too short.
    """
    best_so_far: list[Tensor] = []

    def hybrid(x: Tensor, context: lsq.Context) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x, cost, matrix, pull = evaluate(x, context)
        if not best_so_far:
            best_so_far.extend(term.clone() for term in (x, cost, matrix, pull))
            return x, cost, matrix, pull
        regions = context["region"]
        old_x, old_cost, old_matrix, old_pull = (term[..., regions] for term in best_so_far)
        updated = _bfgs(old_matrix, x - old_x, old_pull - pull)
        is_slow = (cost > 0.8 * old_cost) & (cost < 1.25 * old_cost)
        matrix = updated.where(is_slow & updated.isfinite().all((0, 1)), matrix)
        for best, now in zip(best_so_far, (x, cost, matrix, pull), strict=True):
            best[..., regions] = now.where(cost < old_cost, best[..., regions])
        return x, cost, matrix, pull

    return hybrid


def _bfgs(matrix: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """B − B s sᵀB / sᵀBs + y yᵀ / yᵀs, for a step s that changed the gradient by y."""
    expected = (matrix * step).sum(1)
    stiffness = (expected * step).sum(0)
    # Powell's damping keeps the matrix positive.
    ratio = (change * step).sum(0) / stiffness
    change = torch.lerp(expected, change, torch.where(ratio < 0.2, 0.8 / (1 - ratio), 1.0))
    removed = expected * expected[:, None] / stiffness.where(stiffness > 0, torch.nan)
    return matrix - removed + change * change[:, None] / (change * step).sum(0)
