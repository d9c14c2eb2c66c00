"""The amplitudes of pixels whose region has one mixing matrix A, in closed form.

    a = H⁻¹ AᵀN⁻¹ d,   H = AᵀN⁻¹A,   ∂a/∂θ = −H⁻¹ AᵀN⁻¹ (∂A/∂θ) a.

Every sum over the bands is then a product with a matrix that the whole region shares.
"""

import torch
from torch import Tensor

from dustgen.separation.parametric.errors import BATCH
from dustgen.separation.parametric.shared import Regions
from dustgen.separation.problem import Problem, owner_of
from dustgen.sky import least_squares as lsq
from dustgen.sky.fitting import Fit, fit


def fit_amplitudes(problem: Problem, regions: Regions, shared: Tensor) -> tuple[Fit, Tensor]:
    """The fit of a linear problem at the `shared` parameters, (shared, region).

    Also returns how its amplitudes follow those, (pixel, amplitude and field, shared).
    """
    model, (pixels, fields, _) = problem.model, problem.data.shape
    named = dict(zip(regions.shared, shared, strict=True))
    mixing = model.mixing(named)
    slopes = model.jacobian(named | dict.fromkeys(model.amplitudes, 1.0), regions.shared)
    owners = [model.amplitudes.index(owner_of(name)) for name in regions.shared]
    count = len(model.amplitudes)

    # The pixels are last, as they are in the maps.
    data, noise = problem.data.permute(2, 1, 0), problem.noise.permute(2, 1, 0)
    amplitudes = data.new_empty(count, fields, pixels)
    covariance = data.new_empty(count, count, fields, pixels)
    response = data.new_empty(count, len(owners), fields, pixels)
    residual, chi2 = data.new_empty(data.shape), data.new_empty(pixels)
    for region, members in enumerate(regions.members()):
        both = torch.cat([mixing[region], slopes[region]], 1)
        products = (mixing[region, :, :, None] * both[:, None]).permute(1, 2, 0)
        for batch in members.split(BATCH):
            some = _run_or_indices(batch)
            values = data[..., some]
            weight = noise[..., slice(1) if problem.has_even_noise else some] ** -2
            matrix, cross = torch.tensordot(products, weight, 1).split([count, len(owners)], 1)
            inverse = lsq.invert(matrix.flatten(2)).view(matrix.shape)
            found = (inverse * torch.tensordot(mixing[region].T, values * weight, 1)).sum(1)
            left = values - torch.tensordot(mixing[region], found, 1)
            amplitudes[..., some], covariance[..., some] = found, inverse
            response[..., some] = -(inverse[:, :, None] * cross).sum(1) * found[owners]
            residual[..., some], chi2[some] = left, (left.square() * weight).sum((0, 1))

    sigmas = covariance.diagonal(0, 0, 1).permute(2, 1, 0).sqrt()
    in_pixels = {name: x[regions.labels, None] for name, x in named.items()}
    result = Fit(
        values=dict(zip(model.amplitudes, amplitudes.mT, strict=True)) | in_pixels,
        errors=dict(zip(model.amplitudes, sigmas, strict=True)),
        covariance=_by_field(covariance),
        residual=residual.permute(2, 1, 0),
        chi2=chi2,
        converged=torch.ones_like(chi2, dtype=torch.bool),
    )
    lower, upper = problem.bounds(list(model.amplitudes))[..., None, None]
    is_plain = ((amplitudes >= lower) & (amplitudes <= upper)).all(0).all(0) & chi2.isfinite()
    if not is_plain.all():
        _refit(result, problem.holding(in_pixels), (~is_plain).nonzero()[:, 0])
        # A pixel that lacks a band has only now got its amplitudes, and follows as is usual.
        response = response.where(response.isfinite(), response.nanmedian(-1, True).values)
    return result, response.permute(3, 0, 2, 1).flatten(1, 2)


def _run_or_indices(pixels: Tensor) -> slice | Tensor:
    """Rising indices as a slice if they have no gaps, since that needs no copy."""
    first, last = int(pixels[0]), int(pixels[-1])
    return slice(first, last + 1) if last - first + 1 == len(pixels) else pixels


def _by_field(covariance: Tensor) -> Tensor:
    """Matrices (amplitude, amplitude, field, pixel) as the `covariance` of a `Fit`."""
    count, _, fields, pixels = covariance.shape
    blocks = covariance.new_zeros(count, fields, count, fields, pixels)
    for field in range(fields):
        blocks[:, field, :, field] = covariance[:, :, field]
    return blocks.view(count * fields, count * fields, pixels).movedim(-1, 0)


def _refit(result: Fit, held: Problem, pixels: Tensor) -> None:
    """Put in the general fit of some pixels: those that lack a band or are beyond a bound."""
    some = held[pixels]
    found = fit(some.model, some.data, some.noise, some.fixed)
    for name in result.errors:
        result.values[name][pixels] = found.values[name]
        result.errors[name][pixels] = found.errors[name]
    for name in ("covariance", "residual", "chi2", "converged"):
        getattr(result, name)[pixels] = getattr(found, name)
