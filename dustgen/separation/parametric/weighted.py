"""Draws with importance weights: their moments, how well they know them, and plain draws."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Generator, Tensor

from dustgen.separation.diagnostics import ranked
from dustgen.separation.metropolis import uniform
from dustgen.separation.parametric.mixture import effective_number


@dataclass(frozen=True)
class WeightedDraws:
    """Draws of some pixels' posteriors.

    Attributes
    ----------
    x, parameters
        The coordinates that were drawn, and all that they stand for: (pixel, row, draw).
    log_weights
        ln(posterior / proposal), but for a constant in each pixel: (pixel, draw).
    """

    x: Tensor
    parameters: Tensor
    log_weights: Tensor

    def __getitem__(self, pixels: Tensor) -> "WeightedDraws":
        return WeightedDraws(self.x[pixels], self.parameters[pixels], self.log_weights[pixels])

    @property
    def count(self) -> int:
        return self.log_weights.shape[-1]

    def first(self, count: int) -> "WeightedDraws":
        """The first draws of each pixel."""
        fields = (self.x, self.parameters, self.log_weights)
        return WeightedDraws(*(values[..., :count] for values in fields))

    def joined(self, other: "WeightedDraws") -> "WeightedDraws":
        """Both sets of draws, each weighing as much as the independent draws that it is worth."""
        weights = [
            part.weights * effective_number(part.log_weights)[:, None] for part in (self, other)
        ]
        return WeightedDraws(
            torch.cat([self.x, other.x], -1),
            torch.cat([self.parameters, other.parameters], -1),
            torch.cat(weights, -1).log(),
        )

    @cached_property
    def weights(self) -> Tensor:
        """(pixel, draw), summing to 1; or 0 in a pixel none of whose draws is possible."""
        return self.log_weights.softmax(-1).nan_to_num(0)

    @cached_property
    def mean(self) -> Tensor:
        """(pixel, row)."""
        return self._average(self.parameters)

    @cached_property
    def sigma(self) -> Tensor:
        """(pixel, row)."""
        return self._average(self._squares).sqrt()

    @cached_property
    def remoteness(self) -> Tensor:
        """The largest z² of each draw's parameters, where z = (θ − mean) / σ: (pixel, draw)."""
        return self._z_squared.amax(1).nan_to_num(0, 0)

    def width_error(self) -> Tensor:
        """The fractional Monte Carlo error of each pixel's worst σ: ½ √Σ w² (z² − 1)²."""
        excess = self._z_squared - 1
        return excess.mul_(self.weights[:, None].float()).norm(dim=-1).amax(1) / 2

    def resample(self, count: int, generator: Generator) -> Tensor:
        """Draws of equal weight, (pixel, row, draw).

        They are picked at even steps of weight from the centre outwards, so that the tails get
        their due to within one draw. They come back in their first order, with the copies of a draw
        side by side as in a Metropolis chain, so that R-hat and the effective size allow for them.
        """
        outwards = ranked(self.remoteness)[1]
        cumulative = self.weights.gather(-1, outwards).cumsum(-1)
        steps = torch.arange(count, device=cumulative.device)
        levels = (steps + uniform(cumulative[:, :1], generator)) / count * cumulative[:, -1:]
        picks = torch.searchsorted(cumulative, levels).clamp(max=cumulative.shape[1] - 1)
        chosen = ranked(outwards.gather(-1, picks))[0]
        return self.parameters.gather(-1, chosen[:, None].expand(-1, self.parameters.shape[1], -1))

    @cached_property
    def _squares(self) -> Tensor:
        return (self.parameters - self.mean[..., None]).square_()

    @cached_property
    def _z_squared(self) -> Tensor:
        return (self._squares * self.sigma[..., None] ** -2).float()

    def _average(self, values: Tensor) -> Tensor:
        return (values @ self.weights[..., None])[..., 0]
