"""Fitting a model: from examples to plain data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fft import rfft2

from dustgen.errors import DustgenError
from dustgen.maps import Healpix, Maps
from dustgen.maps.domain import Domain
from dustgen.runtime import Progress
from dustgen.stats.weighted import weighted_field
from dustgen.synthesis.envelope import Envelope
from dustgen.synthesis.outline import outline_of
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.setup import ChannelMaps, Setup, fit_setup
from dustgen.synthesis.statistics import MODELS, Named, Statistic, is_measured
from dustgen.synthesis.target import Target, fit_target, measure, resample, stacked
from dustgen.synthesis.texture import Texture, fit_texture
from dustgen.synthesis.uneven import own_texture, standardised
from dustgen.wph.wavelets import Shape

if TYPE_CHECKING:
    from dustgen.synthesis.intake import Intake

MOST_POOLED, MOST_POOLED_VALUES = 16, 2**24
"""The first examples, up to this many and this size, set the transform and the start. The target
is measured on all of them, one at a time."""


@dataclass(frozen=True, eq=False)
class FittedModel:
    """All that a model knows of its examples. It holds none of their pixels.

    Attributes
    ----------
    settings
        The record of its `ModelSettings`.
    template
        `Maps` with no realisations, which describe the first example.
    parameters
        Those of each statistic that was fitted, by its name.
    texture
        For the start of the default model.
    periodogram
        The Fourier amplitudes of a single example, for the start of the published models.
    noise
        What was taken for noise and left out, in words, or "".
    envelopes, beneath
        If the examples are uneven: the envelopes of the first few, and the model of the texture
        beneath them. The rest describes the examples as they are, which given maps are held to.
    other_envelope
        That of the map which the settings name, if they name one.
    sphere, large_scales
        If the examples are tiles of a whole sky: its grid, and a coarse map of it.
    """

    settings: dict[str, Any]
    template: Maps
    example_hash: str
    is_periodic: bool
    setup: Setup
    parameters: dict[str, Named]
    target: Target
    texture: Texture | None
    periodogram: Tensor | None
    noise: str = ""
    envelopes: tuple[Envelope, ...] = ()
    beneath: "FittedModel | None" = None
    other_envelope: Envelope | None = None
    sphere: Healpix | None = None
    large_scales: Maps | None = None

    def statistics(self) -> list[Statistic]:
        """The model's statistics, ready to measure."""
        kinds = [kind for kind in MODELS[self.settings["model"]] if kind.name in self.parameters]
        return [kind(self.setup, self.parameters[kind.name]) for kind in kinds]


class Bootstrap:
    """Resamples of the examples, each taken when it is first needed.

    A few realisations so cost a few resamples. The results do not depend on when they are taken.
    """

    def __init__(
        self,
        statistics: Sequence[Statistic],
        examples: Sequence[tuple[ChannelMaps, Domain, Named]],
    ) -> None:
        self._statistics, self._examples = statistics, examples
        self._taken: dict[int, Named] = {}

    def __call__(self, number: int) -> Named:
        if number not in self._taken:
            example = self._examples[number % len(self._examples)]
            with torch.no_grad():
                self._taken[number] = resample(self._statistics, *example, number)
        return self._taken[number]


class Fit:
    """A fitted model that is ready for use. Without a `bootstrap`, it has its saved resamples."""

    def __init__(self, fitted: FittedModel, bootstrap: Bootstrap | None) -> None:
        self.fitted, self.statistics, self._bootstrap = fitted, fitted.statistics(), bootstrap

    def resample(self, number: int) -> Named:
        """One bootstrap resample's deviation from the mean: measured now, or as it was saved."""
        if self._bootstrap:
            return self._bootstrap(number)
        if not self.fitted.target.within:
            raise DustgenError(
                "this model was saved without natural scatter: fit it again with --scatter natural"
            )
        return {name: rows[number : number + 1] for name, rows in self.fitted.target.within.items()}

    def with_resamples(self) -> FittedModel:
        """The fitted model, with all the resamples that can be had."""
        if not self._bootstrap:
            return self.fitted
        target = self.fitted.target
        resamples = [self._bootstrap(number) for number in range(target.resamples)]
        return replace(self.fitted, target=replace(target, within=stacked(resamples)))


@torch.no_grad()
def fit(
    intake: "Intake",
    settings: ModelSettings,
    grid: Shape | None,
    bands: Sequence[int] | None,
    progress: Progress | None = None,
) -> tuple[FittedModel, Bootstrap, Bootstrap | None]:
    """A model whose targets still lack their resamples, and the sources of those.

    The second source is for the model `beneath` an envelope. No scale is measured that is larger
    than `grid`, the size of the realisations. `bands` is the order in which the bands are modelled,
    each from the one before.
    """
    sets, examples = intake.sets, iter(intake)
    count = sum(map(len, sets))
    pooled_count = MOST_POOLED_VALUES // math.prod(sets[0].sizes[1:])
    pairs = list(islice(examples, max(1, min(pooled_count, MOST_POOLED))))
    pooled, domains = [example for example, _ in pairs], [domain for _, domain in pairs]
    outline = outline_of(pooled, domains, settings, [*(maps.shape for maps in sets), grid], bands)
    transform, raw = outline.transform, outline.channels
    scales, binning = outline.scales, outline.binning
    whole = Fitting(settings, fit_setup(transform, raw, domains, scales, binning), raw, domains)

    first = list(zip(raw, domains, [example.shape for example in pooled], strict=True))
    beneath = None
    if outline.envelopes:
        textures = [own_texture(*one, transform) for one in first]
        of_texture, rms = standardised(transform, textures, domains)
        textures = [x / rms for x in textures]
        setup = fit_setup(of_texture, textures, domains, scales, binning)
        beneath = Fitting(settings, setup, textures, domains)

    def the_rest() -> Iterator[tuple[Tensor, Domain, Shape]]:
        for example, domain in examples:
            yield transform.channels_on(example.data, domain), domain, example.shape

    for index, (channels, domain, shape) in enumerate(chain(first, the_rest())):
        whole.add(channels, domain)
        if beneath and index < len(first):
            beneath.add(textures[index], domain)
        elif beneath:
            beneath.add(own_texture(channels, domain, shape, transform) / rms, domain)
        if progress:
            progress(index + 1, count)

    template = pooled[0][:0].replace(data=pooled[0].data[:0].copy(), provenance={})
    if intake.noise:
        template = template.replace(noise=None)
    fitted, bootstrap = whole.result(template, intake.example_hash)
    fitted = replace(fitted, noise=intake.noise)
    if beneath is None:
        return fitted, bootstrap, None
    texture, its_bootstrap = beneath.result(template, intake.example_hash)
    return replace(fitted, envelopes=outline.envelopes, beneath=texture), bootstrap, its_bootstrap


class Fitting:
    """One model in the making, from the channels of the first examples. All are then added."""

    def __init__(
        self, settings: ModelSettings, setup: Setup, raw: list[Tensor], domains: list[Domain]
    ) -> None:
        self.settings, self.setup, self.raw, self.domains = settings, setup, raw, domains
        self.channels = [setup.example(x, domain) for x, domain in zip(raw, domains, strict=True)]
        emphasis = settings.emphasis
        kinds = [kind for kind in MODELS[settings.model] if is_measured(kind.name, emphasis)]
        self.parameters = {kind.name: kind.fit(self.channels) for kind in kinds}
        self.statistics = [kind(setup, self.parameters[kind.name]) for kind in kinds]
        self.values: list[Named] = []

    def add(self, channels: Tensor, domain: Domain) -> None:
        self.values.append(measure(self.statistics, self.setup.example(channels, domain)))

    def result(self, template: Maps, example_hash: str) -> tuple[FittedModel, Bootstrap]:
        texture = periodogram = None
        if self.settings.model == "default":
            texture = fit_texture(self.channels, self.domains)
        elif len(self.values) == 1 and not self.setup.scales.cut:
            periodogram = rfft2(weighted_field(self.raw[0][0], self.domains[0]), norm="ortho").abs()
            periodogram[:, 0, 0] = 0
        fitted = FittedModel(
            settings=self.settings.to_record(),
            template=template,
            example_hash=example_hash,
            is_periodic=all(domain.periodic for domain in self.domains),
            setup=self.setup,
            parameters=self.parameters,
            target=fit_target(self.statistics, self.values),
            texture=texture,
            periodogram=periodogram,
        )
        examples = list(zip(self.channels, self.domains, self.values, strict=False))
        return fitted, Bootstrap(self.statistics, examples)
