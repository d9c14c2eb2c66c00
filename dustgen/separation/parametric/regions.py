"""Best fits in which the pixels of a region share some spectral parameters."""

from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from dustgen.separation.parametric.errors import bounded_errors
from dustgen.separation.parametric.harmonic_fit import fit_cross_spectra
from dustgen.separation.parametric.linear import fit_amplitudes
from dustgen.separation.parametric.pixel_fit import ProfileLikelihood, fit_pixel_sums
from dustgen.separation.parametric.placement import Placement
from dustgen.separation.parametric.shared import Regions, SharedFit
from dustgen.separation.problem import Problem, owner_of
from dustgen.sky.fitting import Fit, fit

MOST_REGIONS, LEAST_PIXELS = 256, 100
"""The harmonic fit takes up to this many regions, which typically have at least so many pixels."""


@dataclass(frozen=True)
class RegionalFit(Fit):
    """Best fits whose errors include those of the shared parameters.

    `covariance` is that of the other parameters, given the shared ones.

    Attributes
    ----------
    shared_covariance
        (region, shared, shared).
    response
        How the other parameters follow the shared ones, (pixel, parameter, shared).
    """

    shared_covariance: Tensor
    response: Tensor


def fit_regions(
    problem: Problem, regions: Regions, placement: Placement, start: dict[str, Tensor]
) -> RegionalFit:
    """Maximise the likelihood times the Gaussian priors, of which a shared parameter's counts once.

    Outliers are left out of the fit of the shared parameters. So are pixels whose beams could not
    be matched, unless their region has no others.
    """
    has_others = regions.total((~placement.unmatched).double()) > 0
    left_out = placement.unmatched & has_others[regions.labels]
    found = _fit(problem, regions, placement, left_out, start)
    outliers = problem.outliers(found.chi2) & ~left_out
    outliers &= (regions.total((~outliers & ~left_out).double()) > 0)[regions.labels]
    if outliers.any():
        return _fit(problem, regions, placement, left_out | outliers, start)
    return found


def _fit(
    problem: Problem,
    regions: Regions,
    placement: Placement,
    left_out: Tensor,
    start: dict[str, Tensor],
) -> RegionalFit:
    if _suits_harmonic_fit(problem, regions, placement, left_out):
        modes = placement.region_modes(problem, regions.labels, problem.complete & ~left_out)
        shared = fit_cross_spectra(problem, modes, regions.shared)
        found, response = fit_amplitudes(problem, regions, shared.values)
    else:
        shared, found, response = _fit_pixels(problem, regions, placement, left_out, start)
    if not problem.zero_levels:
        # The mean of each amplitude is chosen, and does not follow the shared parameters.
        response = response - response[~left_out].mean(0)
    held = problem.holding({name: found.values[name] for name in regions.shared})
    errors = _errors(held, regions, found, response, shared.total_covariance)
    converged = found.converged & shared.converged[regions.labels]
    found = replace(found, errors=errors, converged=converged)
    return RegionalFit(**vars(found), shared_covariance=shared.covariance, response=response)


def _fit_pixels(
    problem: Problem,
    regions: Regions,
    placement: Placement,
    left_out: Tensor,
    start: dict[str, Tensor],
) -> tuple[SharedFit, Fit, Tensor]:
    """The shared parameters of least χ², the fit of every pixel at those, and its response."""
    # The amplitudes are unbounded here, since clipped noise would bias the shared parameters.
    trusted = problem.data.masked_fill(left_out[:, None, None], torch.nan)
    profile = ProfileLikelihood(replace(problem.unbounded(), data=trusted), regions, start)
    shared = fit_pixel_sums(profile, placement)
    found = profile.fit_pixels(shared.values)
    response = profile.terms(profile.problem, found).response.movedim(-1, 0)
    if left_out.any() or profile.problem.model.parameters != problem.model.parameters:
        held = problem.holding({name: found.values[name] for name in regions.shared})
        found = fit(held.model, held.data, held.noise, profile.latest | held.fixed)
    return shared, found, response


def _suits_harmonic_fit(
    problem: Problem, regions: Regions, placement: Placement, left_out: Tensor
) -> bool:
    """Whether each region is a map of its own with one mixing matrix, and has most of its bands."""
    if not (regions.by_scale and placement.grid.is_image) or regions.count > MOST_REGIONS:
        return False
    complete = regions.total((problem.complete & ~left_out).double())
    partial = regions.total(((problem.data_count > 0) & ~left_out).double())
    # Offsets are measured on the complete pixels, so the others would add little.
    least = partial / 2 if problem.zero_levels else 0
    is_large = complete.median() >= LEAST_PIXELS and (complete > least).all()
    return bool(is_large) and problem.is_linear_given(regions.shared)


def _errors(
    held: Problem, regions: Regions, found: Fit, response: Tensor, covariance: Tensor
) -> dict[str, Tensor]:
    """The errors of all parameters, from the covariance C of the shared ones."""
    # No shared parameter is less certain than 2 / √12 of its range: C becomes (C⁻¹ + extra)⁻¹.
    widest = held.bounds(regions.shared).diff(dim=0) / 3**0.5
    variance = covariance.diagonal(0, 1, 2)
    extra_precision = (widest**-2 - 1 / variance).clamp(min=0)
    identity = torch.diag_embed(torch.ones_like(variance))
    bounded = torch.linalg.solve_ex(identity + covariance * extra_precision[:, None], covariance)

    errors = bounded_errors(held, found)
    slopes = response.permute(2, 1, 0)
    in_pixels = bounded.result.permute(1, 2, 0)[..., regions.labels]
    from_shared = torch.zeros_like(slopes[0])
    for first, second in product(range(len(slopes)), repeat=2):
        from_shared.addcmul_(slopes[first] * in_pixels[first, second], slopes[second])
    sizes = [error.shape[1] for error in errors.values()]
    for name, more in zip(list(errors), from_shared.T.split(sizes, 1), strict=True):
        errors[name] = (errors[name].square() + more).sqrt()

    # Where most pixels leave a spectral parameter as loose as a uniform draw, a shared parameter
    # of the same component is known no better than that either.
    parameters = held.model.parameters
    uniform = {name: (p.upper - p.lower) / 12**0.5 for name, p in parameters.items()}
    for name, error in zip(regions.shared, variance.sqrt().minimum(widest).T, strict=True):
        for other in held.spectral:
            if owner_of(other) == owner_of(name) and not parameters[name].prior:
                is_loose = (found.errors[other][:, 0] > uniform[other]).double()
                mostly_loose = regions.total(is_loose - 0.5) > 0
                error = torch.where(mostly_loose, error.clamp(min=uniform[name]), error)
        errors[name] = error[regions.labels, None]
    return errors
