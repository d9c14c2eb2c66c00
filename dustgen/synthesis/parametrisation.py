"""From the variables of a descent to channels and maps, and the descent over them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from dustgen.maps import Flat
from dustgen.maps.fourier import irfft2, wavenumbers
from dustgen.synthesis.covariance import MatrixFilter, shape_of
from dustgen.synthesis.descent import descend
from dustgen.synthesis.setup import ChannelMaps
from dustgen.synthesis.statistics import Named, Statistic
from dustgen.synthesis.statistics.base import Loss, LossWeights
from dustgen.synthesis.target import measure
from dustgen.synthesis.transform import Transform
from dustgen.wph.wavelets import Shape

TILT = 0.8
"""Steps grow as this power of k, because fine octaves share their statistics among more modes."""
GAIN_FWHM = 2.4
"""Of the smoothing in `gain_of_steps`, in pixels."""


class Preconditioner:
    """The step, or change of the channels, for variables u: C(k)^½ k^TILT u. `root` is C(k)^½.

    That evens out the curvature of the loss. With no root, the variables are the pixels.
    """

    def __init__(self, root: MatrixFilter | None, count: int, shape: Shape) -> None:
        self.root, self.count, self.shape = root, count, shape
        self.size = count * math.prod(shape)
        if root is not None:
            k = wavenumbers(shape, half=True, device=root.matrices.device).float()
            tilt = k.clamp_min(2 * math.pi / max(shape)) ** TILT
            self.tilt = tilt[..., None].expand(-1, -1, 2).contiguous()
            self.size = count * self.tilt.numel()

    def __call__(self, u: Tensor) -> Tensor:
        if self.root is None:
            return u.view(len(u), self.count, *self.shape)
        modes = torch.view_as_complex(u.view(len(u), self.count, *self.tilt.shape) * self.tilt)
        return irfft2(self.root(modes), s=self.shape, norm="ortho")


class Parametrisation(Protocol):
    """Realisations as functions of variables (n, step.size), which start at zero."""

    @property
    def step(self) -> Preconditioner: ...

    def channels(self, u: Tensor) -> Tensor:
        """What the statistics measure."""

    def maps(self, u: Tensor) -> Tensor:
        """The scaled maps that are the result."""


@dataclass(frozen=True)
class Free:
    """Channels of which nothing is held: a start, plus a step times a `gain` for each pixel."""

    transform: Transform
    start: Tensor
    step: Preconditioner
    gain: Tensor | float = 1.0

    def channels(self, u: Tensor) -> Tensor:
        return self.start + self.gain * self.step(u)

    def maps(self, u: Tensor) -> Tensor:
        return self.transform.inverse(self.channels(u))


class Change(Free):
    """The same, with the change of the channels as its result."""

    def maps(self, u: Tensor) -> Tensor:
        return self.gain * self.step(u)


def gain_of_steps(transform: Transform, start: Tensor) -> Tensor | float:
    """Shorter steps where some channels are bright: (1 + I² / ⟨I²⟩)^(−½), with I smoothed a little.

    A step in log I changes I, E and B in proportion to I. Their statistics would otherwise be so
    sensitive to the few brightest pixels that all steps would have to be short.
    """
    if transform.polarisation.intensity is None:
        return 1.0
    values = transform.stretches.inverse(transform.mixing.inverse(start))
    intensity = transform.polarisation.intensity_of(values)[:, 0]
    power = Flat(shape_of(start)).smooth(intensity, GAIN_FWHM).square()
    return (1 + power / power.mean((-2, -1), keepdim=True)).rsqrt()


def total_loss(
    statistics: Sequence[Statistic], mean: Named, shape: Shape, weights: LossWeights
) -> Loss:
    """The sum of the losses of some statistics, on maps of a shape."""
    losses = [statistic.loss(mean, shape, weights) for statistic in statistics]
    return lambda measured, target: torch.stack([loss(measured, target) for loss in losses]).sum(0)


def solve(
    parametrisation: Parametrisation,
    statistics: Sequence[Statistic],
    loss: Loss,
    target: Named,
    forward_map: Callable[[Tensor], Tensor] | None = None,
    **descent: Any,
) -> tuple[Tensor, Tensor]:
    """The maps whose statistics come nearest the target, and their losses (n, before or after).

    A `forward_map` takes the channels of one realisation to several copies as they would be
    observed, whose statistics are averaged. `descent` holds the options of `descend`.
    """
    setup, any_target = statistics[0].setup, next(iter(target.values()))

    def mismatch(u: Tensor) -> Tensor:
        channels = parametrisation.channels(u)
        if forward_map is None:
            return loss(measure(statistics, ChannelMaps(channels, setup)), target)
        copies = measure(statistics, ChannelMaps(forward_map(channels), setup))
        return loss({name: x.mean(0, keepdim=True) for name, x in copies.items()}, target)

    zeros = any_target.new_zeros(len(any_target), parametrisation.step.size)
    outcome = descend(mismatch, zeros, **descent)
    return parametrisation.maps(outcome.point), torch.stack([outcome.initial, outcome.final], 1)
