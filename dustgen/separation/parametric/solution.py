"""The steps that solve one problem: zero levels, the best fit, and then errors or a posterior."""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from dustgen.errors import DustgenError
from dustgen.runtime import Progress, generator
from dustgen.separation.parametric.errors import bounded_errors, with_smoothing_error
from dustgen.separation.parametric.estimates import Estimates, posterior_batches, summarise
from dustgen.separation.parametric.mode_weights import weight_by_mode
from dustgen.separation.parametric.placement import Placement
from dustgen.separation.parametric.regions import fit_regions
from dustgen.separation.parametric.settings import ParametricSettings
from dustgen.separation.parametric.shared import Regions
from dustgen.separation.parametric.zero_levels import find_zero_levels
from dustgen.separation.problem import CURVATURE, INDEX, Problem
from dustgen.separation.result import GOOD, MISFIT, NOT_CONVERGED
from dustgen.sky.fitting import Fit, fit

TRIAL_PIXELS = 512
"""Where no parameter is shared, the zero levels of a large map are tested on this many pixels."""


def solve(
    problem: Problem,
    regions: Regions | None,
    placement: Placement,
    first: Fit | None,
    settings: ParametricSettings,
    random: Generator,
    progress: Progress | None,
) -> Estimates:
    """Fit every pixel that has enough data. `first` is their best fit, if that has been made."""
    _check_any(problem)
    shared = regions.shared if regions else []
    tested = torch.arange(len(problem), device=problem.data.device)
    if regions is None and first is None and len(problem) > 8 * TRIAL_PIXELS:
        tested = tested[torch.randperm(len(problem), generator=generator(0))[:TRIAL_PIXELS]]

    def fit_tested(task: Problem) -> Fit:
        if len(tested) < len(task):
            return best_fit(task[tested], regions, placement[tested])
        return best_fit(task, regions, placement)

    found = first or fit_tested(problem)
    levels = find_zero_levels(problem, placement, shared, tested, found, fit_tested)
    if levels:
        problem = levels.subtracted(problem)
    if levels or len(tested) < len(problem):
        found = best_fit(problem, regions, placement, None if settings.posterior else progress)

    # The sampler takes only pixels that have a fit, and that cannot spoil a region's.
    fitted = found.chi2.isfinite()
    if settings.posterior and regions:
        fitted &= ~problem.outliers(found.chi2, factor=100)
    if not fitted.all():
        problem, placement = problem[fitted], placement[fitted]
        _check_any(problem)
        regions = regions and regions[fitted]
        found = best_fit(problem, regions, placement)

    estimates = Estimates(
        pixels=placement.pixels,
        best=found.values,
        freedom=problem.freedom(found, shared),
        offsets=levels.offsets if levels else None,
    )
    if settings.posterior:
        rows, batches = posterior_batches(
            problem, regions, placement, found, settings, random, progress
        )
        converged = summarise(batches, rows, settings, estimates)
    else:
        weighted = weight_by_mode(problem, found, shared, placement) if settings.by_scale else found
        estimates.values = {name: weighted.values[name] for name in problem.model.free}
        estimates.errors = weighted.errors
        converged = found.converged

    estimates.errors = with_smoothing_error(estimates.errors, problem, found, shared, placement)
    if levels:
        estimates.errors = levels.errors(found.values, estimates.errors)
    flag = torch.where(converged, GOOD, NOT_CONVERGED)
    flag[problem.outliers(found.chi2) & ~placement.unmatched] = MISFIT
    estimates.quality["flag"] = flag[:, None]
    return estimates


def best_fit(
    problem: Problem,
    regions: Regions | None,
    placement: Placement | None,
    progress: Progress | None = None,
) -> Fit:
    """The maximum of the likelihood times the Gaussian priors, within all the limits.

    Only regions need the `placement`.
    """

    def maximise(task: Problem, start: dict[str, Tensor]) -> Fit:
        if regions and placement:
            return fit_regions(task, regions, placement, start)
        return fit(task.model, task.data, task.noise, task.fixed | start, progress=progress)

    found = maximise(problem, {})
    if regions is None:
        found = replace(found, errors=bounded_errors(problem, found))
    limit = problem.limit
    if limit is None or not limit.broken(found.values).any():
        return found

    # The limit on the synchrotron spectrum moves the fit, and leaves its errors alone.
    start = {}
    for name in problem.spectral:
        start[name] = found.values[name].nan_to_num(problem.model.parameters[name].value)
    held = maximise(replace(problem, model=limit.imposed(problem.model)), start)
    values = held.values | {INDEX: limit.nearest(held.values[INDEX], held.values[CURVATURE])}
    return replace(
        found, values=values, residual=held.residual, chi2=held.chi2, converged=held.converged
    )


def _check_any(problem: Problem) -> None:
    if not len(problem):
        raise DustgenError(
            f"no pixel has enough good bands to fit {', '.join(problem.model.free)}: "
            "fix some of them"
        )
