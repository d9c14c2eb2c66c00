"""Drawing a batch of realisations on one grid."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from dustgen.lanes import in_lanes
from dustgen.runtime import Progress, generator
from dustgen.stats.level_sets import bin_values
from dustgen.synthesis import cost
from dustgen.synthesis.fitting import FittedModel
from dustgen.synthesis.given import Given
from dustgen.synthesis.held_pixels import HeldPixels
from dustgen.synthesis.held_scales import HeldScales
from dustgen.synthesis.parametrisation import (
    Change,
    Free,
    Preconditioner,
    gain_of_steps,
    solve,
    total_loss,
)
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.start import ColouredStart, published_start
from dustgen.synthesis.statistics import Named, Statistic, is_measured
from dustgen.synthesis.statistics.base import LossWeights
from dustgen.synthesis.statistics.histogram import COUNTS
from dustgen.synthesis.target import draw_targets, sliced
from dustgen.wph.wavelets import Shape

LARGE_SCALES_HELD = {"histogram": 0.3, "perimeter": 0.0, "euler": 0.0}
"""The loss weights where large scales are held. Those decide most of a histogram and of the level
sets, and the small scales must not be distorted to make up for them."""
MAPS_HELD = {"correlations": 5.0}
"""The loss weights where some maps are held and others drawn, whose correlation is the point."""
DESCENT = {"history": 10, "tolerance": 1e-3}
PUBLISHED_DESCENT = {"history": 20, "tolerance": 1e-7}
"""The steps that L-BFGS remembers, and the fall of the loss at which it stops."""
POLISHED = ("spectrum", "histogram")
"""Cheap statistics that then get a few steps of their own."""
START, SCATTER = 0, 1
"""The random streams of a realisation."""


class Sampler:
    """What the realisations of one model on one grid have in common.

    `resample_of` gives the model's bootstrap resamples by number.
    """

    def __init__(
        self,
        fitted: FittedModel,
        statistics: Sequence[Statistic],
        resample_of: Callable[[int], Named],
        settings: ModelSettings,
        grid: Shape,
        holds_large_scales: bool,
    ) -> None:
        self.fitted, self.resample_of = fitted, resample_of
        self.settings, self.grid, self.setup = settings, grid, fitted.setup
        weights = (LARGE_SCALES_HELD if holds_large_scales else {}) | dict(settings.emphasis or {})
        self.statistics = [one for one in statistics if is_measured(one.name, weights)]
        self.weights = LossWeights(**weights)
        self.loss = total_loss(self.statistics, fitted.target.mean, grid, self.weights)
        # The published models have no texture, start from `published_start`, and step in pixels.
        self.start = ColouredStart(self.setup, fitted.texture, grid) if fitted.texture else None
        self.step = Preconditioner(self.start.root if self.start else None, self.setup.count, grid)
        self.descent = DESCENT if self.start else PUBLISHED_DESCENT
        self.cost = cost.estimate(
            settings.model,
            math.prod(fitted.template.sizes[1:3]),
            grid,
            settings.iterations or 0,
            self.setup.transform.device,
        )

    def draw(
        self,
        seed: int,
        numbers: range,
        targets: Sequence[Named],
        given: Sequence[Given],
        progress: Progress | None,
    ) -> tuple[Tensor, Tensor]:
        """The scaled maps of some realisations, and their losses before and after the descent."""
        (target,) = targets
        streams = [generator(seed, number, START) for number in numbers]
        start = self.start_of(streams, target, textured=not given)
        options: dict[str, Any] = {
            **self.descent,
            "iterations": self.settings.iterations,
            "progress": progress,
        }
        if given:
            kind = HeldScales if given[0].large_scales else HeldPixels
            if kind is HeldPixels and given[0].present.all():
                # In a hole the large scales are drawn too, so a texture can follow them.
                start = self.start_of(streams, target)
            held = kind(given, self.setup, start, self.step)
            if held.is_fixed:
                options["iterations"] = 0
            target = held.target(self.statistics, target)
            loss = self.loss
            if kind is HeldPixels and not given[0].present.all():
                emphasis = LossWeights(**MAPS_HELD | dict(self.settings.emphasis or {}))
                loss = total_loss(self.statistics, self.fitted.target.mean, self.grid, emphasis)
            return solve(held, self.statistics, loss, target, **options)
        free = Free(self.setup.transform, start, self.step, self._gain(start))
        replay = cost.worth_replaying(self.cost, len(numbers))
        maps, losses = solve(free, self.statistics, self.loss, target, replay=replay, **options)
        return self._polished(maps, target), losses

    def change(
        self, start: Tensor, target: Named, iterations: int, progress: Progress | None
    ) -> tuple[Tensor, Tensor]:
        """What some steps add to channels, and their losses before and after."""

        def work(part: slice, report: Progress | None) -> tuple[Tensor, Tensor]:
            change = Change(self.setup.transform, start[part], self.step, self._gain(start[part]))
            own_target = sliced(target, part)
            options: dict[str, Any] = {**self.descent, "iterations": iterations, "progress": report}
            return solve(change, self.statistics, self.loss, own_target, **options)

        changes, losses = in_lanes(work, len(start), start.device, progress)
        return changes, losses

    def targets(self, seed: int, numbers: range) -> list[Named]:
        """The statistics that some realisations are to have, for each stage: here there is one."""
        target = self.fitted.target
        streams = [generator(seed, number, SCATTER) for number in numbers]
        if self.settings.scatter == "none":
            return [{name: x.expand(len(streams), *x.shape[1:]) for name, x in target.mean.items()}]
        # Maps larger than the examples scatter less.
        amplitude = min(1.0, math.sqrt(self.setup.area / math.prod(self.grid)))
        return [draw_targets(self.statistics, target, streams, amplitude, self.resample_of)]

    def _gain(self, start: Tensor) -> Tensor | float:
        return gain_of_steps(self.setup.transform, start) if self.start else 1.0

    def _polished(self, maps: Tensor, target: Named) -> Tensor:
        """Maps with the last few percent of their spectra and histograms made up."""
        statistics = [one for one in self.statistics if one.name in POLISHED]
        taken = self.settings.iterations or 0
        iterations = min(3 + taken // 5, taken - 1)
        if not statistics or iterations < 1:
            return maps
        start = self.setup.transform.forward(maps)
        free = Free(self.setup.transform, start, self.step, self._gain(start))
        loss = total_loss(statistics, self.fitted.target.mean, self.grid, self.weights)
        options: dict[str, Any] = {**DESCENT, "iterations": iterations}
        return solve(free, statistics, loss, target, **options)[0]

    def start_of(
        self, streams: Sequence[Generator], target: Named, *, textured: bool = True
    ) -> Tensor:
        """The channels from which some descents start."""
        if self.start is None:
            return published_start(self.setup, self.fitted.periodogram, self.grid, streams)
        histograms = target[COUNTS][:, : self.setup.count]
        # Where something is held, a texture would follow the drawn large scales and not those.
        start = (self.start.textured if textured else self.start.gaussian)(streams, histograms)
        if self.fitted.target.examples == 1:
            return start
        # Examples can differ in strength by far more than a descent should have to make up,
        # so each channel starts with the rms of its own target histogram.
        values = bin_values(start.device)
        mean = histograms @ values
        rms = (histograms @ values.square() - mean.square()).clamp_min(0).sqrt()
        own_rms, own_mean = torch.std_mean(start, (2, 3), keepdim=True)
        return own_mean + (start - own_mean) * rms[..., None, None] / own_rms.clamp_min(1e-12)
