"""Bounded Gaussian amplitudes, drawn one after another (Geweke, Hajivassiliou and Keane).

Each amplitude comes from its normal distribution given those before it, cut at its bounds. Without
bounds that is an exact draw. With them, Gaussian factors from expectation propagation stand in for
the bounds of the amplitudes still to come. A sampler corrects for the rest, since the density of
the draw is known.
"""

import math

import torch
from torch import Tensor
from torch.special import ndtri

from dustgen.sky import least_squares as lsq

TAIL = 6.0
"""Beyond this many σ a Rayleigh distribution, which cannot underflow, replaces the normal tail."""
SWEEPS = 2
"""Of expectation propagation."""
SOFTENING = 0.3
"""The factors give up this much of their precision, so that the draws' tails are not too light."""


def draw_amplitudes(
    matrix: Tensor, vector: Tensor, lower: Tensor, upper: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """Draw x, (n, ...), from about exp(vector·x − x·matrix·x / 2).

    The last len(lower) amplitudes have bounds. Returns x, and the log of its density.
    """
    size, first = len(vector), len(vector) - len(lower)
    least = lsq.SINGULAR * matrix.diagonal(0, 0, 1).movedim(-1, 0)
    if len(lower):
        matrix = matrix.expand(-1, *vector.shape)
    matrix, vector = matrix.clone(), vector.clone()

    # Gaussian elimination integrates out the amplitudes, from the first to the last.
    for k in range(size - 1):
        if k == first:
            precision, shift = _factors(matrix[k:, k:], vector[k:], lower, upper)
        pivot, right = torch.maximum(matrix[k, k], least[k]), vector[k]
        if k >= first:
            pivot, right = pivot + precision[k - first], right + shift[k - first]
        slopes = matrix[k, k + 1 :] / pivot
        matrix[k + 1 :, k + 1 :].addcmul_(slopes[:, None], matrix[k, k + 1 :], value=-1)
        vector[k + 1 :].addcmul_(slopes, right, value=-1)

    # They are then drawn from the last to the first, each given those already drawn.
    roots = torch.maximum(matrix.diagonal(0, 0, 1).movedim(-1, 0), least).sqrt()
    vector = vector.expand_as(uniforms).contiguous()
    x, log_density = torch.empty_like(uniforms), torch.zeros_like(uniforms[0])
    for k in reversed(range(size)):
        mean = vector[k] / roots[k]
        if k < first:
            # This is Φ⁻¹, by the quicker function. Only a bound would need precise tails.
            z = (2 * uniforms[k] - 1).erfinv_().mul_(math.sqrt(2))
            log_density.addcmul_(z, z, value=-0.5)
        else:
            low = lower[k - first] * roots[k] - mean
            high = upper[k - first] * roots[k] - mean
            z, log_q = truncated_normal(low, high, uniforms[k])
            log_density += log_q
        torch.div(mean + z, roots[k], out=x[k])
        vector[:k].addcmul_(matrix[:k, k], x[k], value=-1)
    return x, log_density + roots.log().sum(0)


def half_log_det(matrix: Tensor) -> Tensor:
    """½ ln det of positive matrices, (n, n, ...)."""
    result = matrix[0, 0].log() / 2
    if len(matrix) == 1:
        return result
    schur = torch.addcmul(matrix[1:, 1:], matrix[1:, :1], matrix[0, 1:] / matrix[0, 0], value=-1)
    return result + half_log_det(schur)


def _factors(matrix: Tensor, vector: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """The precision and shift of factors exp(shift x − precision x² / 2), one for each x.

    Each changes the mean and variance of the Gaussian as the nearer bound of its x does.
    """
    shape = vector.shape
    matrix = matrix.flatten(2).clone()
    lsq.diagonal(matrix).mul_(1 + 1e-10)
    covariance = lsq.invert(matrix)
    mean = (covariance * vector.flatten(1)).sum(1)
    lower, upper = lower.expand(shape).flatten(1), upper.expand(shape).flatten(1)
    precision, shift = torch.zeros_like(mean), torch.zeros_like(mean)
    margin = torch.minimum(mean - lower, upper - mean) * lsq.diagonal(covariance).rsqrt()
    sweeps = SWEEPS if (margin < 3).any() else 0

    for k in list(range(len(vector))) * sweeps:
        # The Gaussian of this x without its own factor.
        variance = covariance[k, k]
        bare_precision = (1 / variance - precision[k]).clamp(min=1e-9 / variance)
        centre = (mean[k] / variance - shift[k]) / bare_precision
        root = bare_precision.sqrt()

        # Its moments once it is cut at the nearer bound, which is `edge` σ beyond its centre.
        inwards = torch.where(lower[k] + upper[k] < 2 * centre, -1.0, 1.0)
        edge = (torch.maximum(lower[k] - centre, centre - upper[k]) * root).clamp(-8, 1e3)
        hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(edge / math.sqrt(2))
        cut_precision = bare_precision / (1 - hazard * (hazard - edge))
        cut_precision = cut_precision.maximum(12 / (upper[k] - lower[k]).square())
        cut_mean = (centre + inwards * hazard / root).clamp(lower[k], upper[k])

        # The factor that gives those moments, and its effect on the other amplitudes.
        precision[k] = cut_precision - bare_precision
        shift[k] = cut_mean * cut_precision - centre * bare_precision
        gain = covariance[k] / variance
        mean.addcmul_(gain, cut_mean - mean[k])
        covariance.addcmul_(gain[:, None], gain * (1 / cut_precision - variance))

    shift = shift - SOFTENING * precision * mean
    precision = precision * (1 - SOFTENING)
    usable = precision.isfinite() & shift.isfinite() & (precision > 0)
    return precision.where(usable, 0.0).view(shape), shift.where(usable, 0.0).view(shape)


def truncated_normal(lower: Tensor, upper: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """A unit normal draw between bounds, from a uniform one; and its log density + ½ ln 2π."""
    # The draw is made in the upper half, where erfc keeps its precision, and reflected if need be.
    sign = torch.where(lower + upper < 0, -1.0, 1.0)
    near = torch.minimum(sign * lower, sign * upper)
    far = torch.maximum(sign * lower, sign * upper)
    beyond = torch.erfc(far / math.sqrt(2)) / 2
    mass = torch.erfc(near / math.sqrt(2)) / 2 - beyond
    z = -ndtri(torch.addcmul(beyond, uniform, mass))
    log_density = -z.square() / 2 - mass.log()
    tail = near > TAIL
    if tail.any():
        near = near[tail]
        share = -torch.expm1((near.square() - far[tail].square()) / 2)
        drop = torch.log1p((uniform[tail] - 1) * share)
        z[tail] = (near.square() - 2 * drop).sqrt()
        log_density[tail] = drop + (z[tail] / share * math.sqrt(2 * math.pi)).log()
    return sign * z, log_density
