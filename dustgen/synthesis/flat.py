"""The flat realisations of a model, drawn batch by batch and put together as `Maps`."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import cycle, groupby

import numpy as np
import torch
from torch import Tensor

from dustgen.errors import DustgenError, gpu_is_full
from dustgen.lanes import in_lanes
from dustgen.maps import Maps
from dustgen.maps.base import check_memory
from dustgen.runtime import Progress, part_of
from dustgen.synthesis import cost
from dustgen.synthesis.envelope import Envelope
from dustgen.synthesis.finishing import FinishingSampler
from dustgen.synthesis.fitting import Fit
from dustgen.synthesis.given import Given, lay_out
from dustgen.synthesis.sampler import Sampler
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.statistics import Named
from dustgen.synthesis.target import sliced
from dustgen.synthesis.uneven import enveloped
from dustgen.version import __version__
from dustgen.wph.wavelets import Shape


class FlatMaps:
    """Draws flat realisations.

    Parameters
    ----------
    template
        `Maps` with no realisations, which describe the example.
    whole, beneath
        The model of the examples as they are, and that of the texture beneath any envelope.
    device
        Where to compute.
    """

    def __init__(
        self, template: Maps, whole: Fit, beneath: Fit | None, device: torch.device
    ) -> None:
        self.template, self.fitted, self.device = template, whole.fitted, device
        self._whole, self._beneath = whole, beneath
        self._last_sampler: tuple[object, Sampler | FinishingSampler] | None = None

    def draw(
        self,
        settings: ModelSettings,
        seed: int,
        numbers: range,
        given: Maps | None,
        envelopes: Sequence[Envelope],
        batch: int | None,
        progress: Progress | None,
    ) -> Maps:
        """Some realisations in the example's bands. They get the envelopes in turn."""
        n = len(numbers)
        held = first_given(given, self.template, settings)
        shape = held.shape if held else shape_of(self.template, settings)
        sampler = self._sampler(settings, held.grid if held else shape, held)
        batch = cost.checked_batch(sampler.cost, batch, n)
        bands, fields = self.template.sizes[1:3]
        dtype, out_bands = self.template.data.dtype, len(settings.out_freqs or ())
        remedy = "write them to a folder, or draw them in parts with start="
        check_memory((n, bands + out_bands, fields, *shape), dtype.itemsize, remedy)

        data, losses = np.empty((n, bands, fields, *shape), dtype), np.empty((n, 2))
        transform, done = self.fitted.setup.transform, 0
        while done < n:
            part, holds = self._next_batch(given, settings, range(done, min(done + batch, n)))
            try:
                own_numbers = numbers[part.start : part.stop]
                report = part_of(progress, done, n, len(part))
                # Outside the lanes: the resamples behind the targets are kept, so they must not
                # get the rounding of a lane's fewer threads.
                targets = sampler.targets(seed, own_numbers)
                work = partial(_drawn, sampler, seed, own_numbers, targets, holds)
                maps, loss = in_lanes(work, len(part), self.device, report)
            except RuntimeError as error:
                if batch == 1 or not gpu_is_full(error):
                    raise
                batch = len(part) // 2 or 1
                continue
            if envelopes and not isinstance(sampler, FinishingSampler):
                own = [envelopes[number % len(envelopes)] for number in own_numbers]
                maps = enveloped(maps, own, transform)
            realisations = data[part.start : part.stop]
            transform.store(maps, realisations)
            for realisation, one in zip(realisations, cycle(holds)):
                one.restore(realisation)
            losses[part.start : part.stop] = loss.cpu().numpy()
            done = part.stop

        provenance = {
            "version": __version__,
            "seed": seed,
            "start": numbers.start,
            "settings": settings.to_record(),
            "example_hash": self.fitted.example_hash,
            "loss": losses.mean(0).tolist(),
        }
        if given is not None:
            provenance["given_hash"] = given.digest()
        periodic = all(one.periodic for one in envelopes)
        samples = self.template.replace(
            data=data, periodic=periodic, provenance=provenance, notes=()
        )
        return held.placed(samples) if held else samples

    def _next_batch(
        self, given: Maps | None, settings: ModelSettings, wanted: range
    ) -> tuple[range, list[Given]]:
        """The first of some realisations that can be drawn together, and what they hold.

        They can if the same fields and bands are given for each, and all or none have holes.
        """
        if given is None:
            return wanted, []
        indices = wanted if len(given) > 1 else [0]
        each = (
            lay_out(given[i], self.template, settings.size, settings.given_lmax) for i in indices
        )
        _, alike = next(groupby(each, lambda one: (one.holes, one.present.tobytes())))
        held = list(alike)
        return (wanted[: len(held)] if len(given) > 1 else wanted), held

    def _sampler(
        self, settings: ModelSettings, grid: Shape, held: Given | None
    ) -> Sampler | FinishingSampler:
        """The sampler for a call. The last one is kept, since calls mostly repeat."""
        key = (settings, grid, held is None, bool(held and held.large_scales))
        # It is read once, since a call in another thread may replace it.
        last = self._last_sampler
        if last is None or last[0] != key:
            cost.check_room(cost_on(grid, self.template, settings, self.device))
            last = self._last_sampler = key, self._new_sampler(settings, grid, held)
        return last[1]

    def _new_sampler(
        self, settings: ModelSettings, grid: Shape, held: Given | None
    ) -> Sampler | FinishingSampler:
        # Given maps bring their own large scales, so they are held to the examples as they are.
        beneath = None if held else self._beneath
        is_like_example = settings.envelope == "example" and grid == self.template.shape
        if beneath and is_like_example and self.fitted.target.examples == 1:
            return FinishingSampler(self._whole, beneath, settings)
        used, holds_large_scales = beneath or self._whole, bool(held and held.large_scales)
        return Sampler(
            used.fitted, used.statistics, used.resample, settings, grid, holds_large_scales
        )


def _drawn(
    sampler: Sampler | FinishingSampler,
    seed: int,
    numbers: range,
    targets: Sequence[Named],
    holds: Sequence[Given],
    part: slice,
    progress: Progress | None,
) -> tuple[Tensor, Tensor]:
    """A part of a batch. One `Given` serves all its realisations, or each has its own."""
    own_targets = [sliced(target, part) for target in targets]
    own_holds = holds[part] if len(holds) > 1 else holds
    return sampler.draw(seed, numbers[part], own_targets, own_holds, progress)


def shape_of(template: Maps, settings: ModelSettings) -> Shape:
    """Of realisations that hold no given maps."""
    height, width = settings.size or template.shape
    return height, width


def cost_on(
    shape: Shape, template: Maps, settings: ModelSettings, device: torch.device
) -> cost.Cost:
    """Of one realisation on a grid of some shape."""
    channels = math.prod(template.sizes[1:3])
    return cost.estimate(settings.model, channels, shape, settings.iterations or 0, device)


def first_given(given: Maps | None, template: Maps, settings: ModelSettings) -> Given | None:
    """What the first realisation holds, if anything."""
    if given is None:
        return None
    return lay_out(given[0], template, settings.size, settings.given_lmax)


def check_something_is_drawn(given: Maps, template: Maps, settings: ModelSettings) -> None:
    """Some given realisations may be complete, and come back as they are, but not all."""
    each = (first_given(given[index], template, settings) for index in range(len(given)))
    if all(one and one.is_complete for one in each):
        raise DustgenError(
            "the given maps leave nothing to draw: leave out a field, a band or some pixels"
        )
