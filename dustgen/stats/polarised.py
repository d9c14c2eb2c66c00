"""Maps derived from Q and U."""

import math

import torch
from torch import Tensor


def polarisation_fraction(i: Tensor, q: Tensor, u: Tensor) -> Tensor:
    """P / I, with no correction for noise."""
    return torch.hypot(q, u) / i


def polarisation_angle(q: Tensor, u: Tensor) -> Tensor:
    """Degrees from x to y, between -90 and 90."""
    return torch.atan2(u, q) * (90 / math.pi)


def angle_between(first: Tensor, second: Tensor) -> Tensor:
    """The smallest turn, in degrees, from one polarisation angle to another."""
    turn = second - first
    return turn - 180 * (turn / 180).round()


def angle_dispersion(q: Tensor, u: Tensor, lag: int, *, weights: Tensor | None = None) -> Tensor:
    """The map of S: the rms turn, in degrees, to eight pixels a lag away. Unrelated angles give 52°.

    Pairs wrap around the edges, unless an end has no weight. S is 0 at a pixel that is left with no pair.
    """
    angle = polarisation_angle(q, u)
    total, count = torch.zeros_like(angle), angle.new_zeros(angle.shape[-2:])
    weights = torch.ones_like(count) if weights is None else weights
    slant = round(lag / math.sqrt(2))
    for shift in ((0, lag), (lag, 0), (slant, slant), (slant, -slant)):
        pairs = weights.minimum(weights.roll(shift, (0, 1)))
        square = angle_between(angle, angle.roll(shift, (-2, -1))).square_() * pairs
        back = (-shift[0], -shift[1])
        total += square + square.roll(back, (-2, -1))
        count += pairs + pairs.roll(back, (0, 1))
    return (total / count.clamp_min(torch.finfo(count.dtype).tiny)).sqrt_()
