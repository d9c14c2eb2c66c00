"""The last steps of a descent, which a realisation takes under its example's envelope.

A texture knows nothing of the envelope, but real structure does: cores lie in the bright cloud, and
P/I falls there. So the whole realisation is brought to the statistics of the whole example.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dustgen.maps.domain import Domain
from dustgen.runtime import Progress, part_of
from dustgen.synthesis.descent import descend
from dustgen.synthesis.fitting import Fit
from dustgen.synthesis.given import Given
from dustgen.synthesis.sampler import DESCENT, Sampler
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.setup import ChannelMaps
from dustgen.synthesis.statistics import Named
from dustgen.synthesis.target import measure
from dustgen.synthesis.uneven import enveloped
from dustgen.synthesis.weights import PixelWeights
from dustgen.wph.wavelets import Shape

SHARE = 0.4
"""Of the iterations."""


class FinishingSampler:
    """Draws a texture, puts the one example's envelope on it, and finishes the two together."""

    def __init__(self, whole: Fit, beneath: Fit, settings: ModelSettings) -> None:
        self.whole, (self.envelope,) = whole, whole.fitted.envelopes
        self.setup, shape = whole.fitted.setup, whole.fitted.template.shape
        self.total = settings.iterations or 0
        self.iterations = int(SHARE * self.total)
        at_first = dataclasses.replace(settings, iterations=self.total - self.iterations)
        self.texture = _sampler(beneath, at_first, shape)
        self.cost = self.texture.cost

        # The realisation is measured as the example was: away from edges, and where it had data.
        transform = self.setup.transform
        cover = self.envelope.cover(shape)
        valid, periodic = (cover > 0).cpu().numpy(), self.envelope.periodic
        self.domain = Domain.from_mask(valid, periodic=periodic, device=transform.device)
        self.weights = None if self.domain.whole else PixelWeights(self.domain)
        self.of_whole = _sampler(whole, settings, self.domain.shape)

        # Steps have the texture's spectrum, which leaves the envelope as it is.
        self.step = _sampler(beneath, settings, self.domain.shape).step
        own_mixing = beneath.fitted.setup.transform.mixing
        rms = transform.mixing.matrix.norm(dim=1) / own_mixing.matrix.norm(dim=1)
        self.size = rms[:, None, None] * self.domain.embed(cover).clamp(0, 1)

    def targets(self, seed: int, numbers: range) -> list[Named]:
        """As `Sampler.targets`: those of the texture, then those of the whole."""
        return self.texture.targets(seed, numbers) + self.of_whole.targets(seed, numbers)

    def draw(
        self,
        seed: int,
        numbers: range,
        targets: Sequence[Named],
        given: Sequence[Given],
        progress: Progress | None,
    ) -> tuple[Tensor, Tensor]:
        """As `Sampler.draw`. Nothing is `given`. The losses are those of the texture."""
        transform, at_first = self.setup.transform, self.total - self.iterations
        report = part_of(progress, 0, self.total or 1, at_first or 1)
        of_texture, target = targets
        maps, losses = self.texture.draw(seed, numbers, [of_texture], (), report)
        maps = enveloped(maps, [self.envelope] * len(maps), transform)
        if not self.iterations:
            return maps, losses
        channels = transform.forward(maps)
        start = self.domain.embed(channels)

        def mismatch(u: Tensor) -> Tensor:
            moved = ChannelMaps(start + self.size * self.step(u), self.setup, self.weights)
            return self.of_whole.loss(measure(self.whole.statistics, moved), target)

        report = part_of(progress, at_first, self.total, self.iterations)
        zeros = start.new_zeros(len(start), self.step.size)
        options: dict[str, Any] = {**DESCENT, "progress": report}
        u = descend(mismatch, zeros, self.iterations, **options).point
        change = self.size * self.step(u) * self.domain.valid
        channels[(..., *self.domain.source)] += change[(..., *self.domain.box)]
        return transform.inverse(channels), losses


def _sampler(fit: Fit, settings: ModelSettings, grid: Shape) -> Sampler:
    return Sampler(fit.fitted, fit.statistics, fit.resample, settings, grid, False)
