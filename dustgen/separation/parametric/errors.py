"""Errors of best fits that allow for the bounds, and for inexact smoothing on the sphere."""

import torch
from torch import Tensor

from dustgen.separation.parametric.placement import Placement
from dustgen.separation.problem import Problem, take
from dustgen.sky import least_squares as lsq
from dustgen.sky.fitting import Fit, fit

BATCH = 2**13
"""The pixels whose derivatives are held at once."""
MOST_UNDERSTATED = 25.0
"""The largest factor by which the residuals may raise the variance of the error of smoothing."""


def bounded_errors(problem: Problem, found: Fit) -> dict[str, Tensor]:
    """The rms distance of the truth from the best fit, where it is known to lie within bounds.

    The curvature alone lets a loose parameter wander far outside its bounds, and so gives the
    amplitudes errors many times their real scatter. Here its bounds act as a Gaussian prior about
    their middle, strong enough to make it as certain as a uniform draw, σ = range / √12. The shift
    that this prior would give a spectral parameter, which often ends on a bound, joins its error.
    """
    names = list(problem.model.free)
    rows = problem.rows(names)
    lower, upper = problem.bounds(rows)[..., None]
    precision = problem.priors(rows)[1, :, None]
    errors = torch.cat([found.errors[name] for name in names], 1).T
    from_bounds = (12 / (upper - lower).square() - errors**-2).clamp(min=0)

    loose = (from_bounds > 0).any(0).nonzero()[:, 0]
    for pixels in loose.split(BATCH) if len(loose) else ():
        values = take(found.values, pixels)
        columns = problem[pixels].columns(values, names)
        fisher, _ = lsq.normal_equations(columns, columns[0])
        lsq.diagonal(fisher).add_(precision + from_bounds[:, pixels])
        covariance = lsq.invert(fisher)

        best = torch.cat([values[name] for name in names], 1).T
        pull = (from_bounds[:, pixels] * ((lower + upper) / 2 - best)).nan_to_num(0, 0, 0)
        shift = (covariance * pull).sum(1).nan_to_num(0, 0, 0)
        shift[: len(problem.rows(problem.linear))] = 0
        shift = (best + shift).clamp(lower, upper) - best
        errors[:, pixels] = (lsq.diagonal(covariance) + shift**2).sqrt()
    sizes = [rows.count(name) for name in names]
    return dict(zip(names, errors.T.split(sizes, 1), strict=True))


def with_smoothing_error(
    errors: dict[str, Tensor],
    problem: Problem,
    found: Fit,
    shared: list[str],
    placement: Placement,
) -> dict[str, Tensor]:
    """The errors, plus what matching the beams on too coarse a sphere adds to them.

    That is the rms change of each pixel's fit when a typical error of smoothing joins its data.
    Where the sky is brighter than usual the true error is larger, as the excess in χ² shows.
    """
    mock = placement.smoothing_error
    if mock is None:
        return errors
    held = problem.unbounded().holding({name: found.values[name] for name in shared})
    start = {name: found.values[name] for name in held.spectral} | held.fixed
    emission = held.data - found.residual
    moved = fit(held.model, emission + mock.values, held.noise, start)

    zone_mean = mock.zone_mean
    count = mock.zones.bincount()[mock.zones]
    freedom = zone_mean(problem.freedom(found, shared))
    two_sigma = 2 * (2 * freedom * placement.grid.noise_area / count).sqrt()
    excess_chi2 = zone_mean(found.chi2) - freedom - two_sigma
    factor = (excess_chi2 / zone_mean(moved.chi2)).nan_to_num(1.0).clamp(1, MOST_UNDERSTATED)

    errors = dict(errors)
    for name in held.model.free:
        # Relative to each pixel's own error, so that loose pixels do not outweigh the rest.
        change = (moved.values[name] - found.values[name]) / errors[name]
        errors[name] = errors[name] * (1 + factor * zone_mean(change.T**2)).T.sqrt()
    return errors
