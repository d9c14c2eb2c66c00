"""Coordinates in which spectral parameters are easy to sample: x runs from −1 to 1 between bounds.

x is linear in each parameter, except that for a temperature it is linear in 1 / T. The slope of a
modified blackbody is about β − hν / 2kT, so the valley in which β trades against T is then straight
and its long hot end is short.
"""

import torch
from torch import Tensor


class BoxCoordinates:
    """The map between x and some named parameters, each with axes (..., parameter, draw)."""

    def __init__(self, names: list[str], lower: Tensor, upper: Tensor) -> None:
        thermal = [name.endswith(".temperature") for name in names]
        self.lower, self.upper = lower[:, None], upper[:, None]
        self.inverted = lower.new_tensor(thermal).bool()[:, None] & (self.lower > 0)
        self._inverted_rows = self.inverted[:, 0].nonzero()[:, 0].tolist()
        start, end = self._straighten(self.lower), self._straighten(self.upper)
        self.centre, self.half_range = (start + end) / 2, (end - start) / 2

    def of(self, theta: Tensor) -> Tensor:
        """The x of parameters."""
        return (self._straighten(theta) - self.centre) / self.half_range

    def parameters(self, x: Tensor) -> Tensor:
        """The parameters at x."""
        return self._straighten(self.centre + self.half_range * x).clamp(self.lower, self.upper)

    def slope(self, theta: Tensor) -> Tensor:
        """dθ / dx."""
        return torch.where(self.inverted, -theta.square(), 1.0) * self.half_range

    def flat_prior(self, uniforms: Tensor) -> Tensor:
        """The x of parameters that are uniform between their bounds."""
        return self.of(self.lower + (self.upper - self.lower) * uniforms)

    def log_flat_prior(self, x: Tensor) -> Tensor:
        """The log density of such x, (..., draw)."""
        log_density = (self.half_range / (self.upper - self.lower)).abs().log().sum() + 0 * x.sum(
            -2
        )
        for row in self._inverted_rows:
            log_density -= 2 * (self.centre[row] + self.half_range[row] * x[..., row, :]).log()
        return log_density

    def _straighten(self, theta: Tensor) -> Tensor:
        """This is its own inverse."""
        straight = theta.clone()
        for row in self._inverted_rows:
            straight[..., row, :].reciprocal_()
        return straight
