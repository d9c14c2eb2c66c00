"""What a model matches and how, in words: of a fitted model, or in advance from an example."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch

from dustgen.maps import Healpix, Maps
from dustgen.maps.domain import Domain
from dustgen.runtime import computation, pick_device
from dustgen.stats.cautions import Caution, cautions
from dustgen.stats.scales import Scales
from dustgen.synthesis import cost
from dustgen.synthesis.envelope import Envelope
from dustgen.synthesis.examples import example_sets
from dustgen.synthesis.fitting import FittedModel
from dustgen.synthesis.intake import Intake
from dustgen.synthesis.outline import outline_of
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.steps import UNSTRETCHED
from dustgen.synthesis.transform import Transform
from dustgen.synthesis.uneven import summary
from dustgen.wph.wavelets import Shape

Rows = list[tuple[str, str]]
"""Pairs of a heading and a line."""


@dataclass(frozen=True, eq=False)
class Description:
    """The parts of a `FittedModel` that are shown. None of them needs its statistics."""

    template: Maps
    is_periodic: bool
    noise: str
    scales: Scales
    transform: Transform
    envelopes: tuple[Envelope, ...]
    other_envelope: Envelope | None = None
    examples: int = 1
    sphere: Healpix | None = None

    @classmethod
    def of(cls, fitted: FittedModel) -> Self:
        return cls(
            template=fitted.template,
            is_periodic=fitted.is_periodic,
            noise=fitted.noise,
            scales=fitted.setup.scales,
            transform=fitted.setup.transform,
            envelopes=fitted.envelopes,
            other_envelope=fitted.other_envelope,
            examples=fitted.target.examples,
            sphere=fitted.sphere,
        )

    def rows(self, settings: ModelSettings, shape: Shape, *, holds_maps: bool = False) -> Rows:
        """For realisations of some shape, under settings whose defaults are filled in."""
        first_band = zip(self.template.fields, self.transform.stretches.table[0], strict=True)
        stretches = [f"{name}: {stretch}" for name, stretch in first_band if stretch != UNSTRETCHED]
        tiles = f" tiles of a sky at nside {self.sphere.nside}" if self.sphere else ""
        descent = f"scatter {settings.scatter}, {settings.iterations} iterations"
        out_freqs = ", ".join(f"{freq:g}" for freq in settings.out_freqs or ())
        rows = [
            ("examples", f"{self.examples}{tiles}" if self.examples > 1 or tiles else ""),
            ("edges", "periodic" if self.is_periodic else "open"),
            ("noise", self.noise),
            ("envelope", self._about_envelope(settings, holds_maps)),
            ("scales", str(self.scales)),
            ("transform", "; ".join(stretches)),
            ("channels", ", ".join(self.transform.names)),
            ("model", f"{settings.model}, {descent}"),
            ("size", "realisations of {}×{} pixels".format(*shape) if settings.size else ""),
            ("out freqs", f"{out_freqs} GHz" if out_freqs else ""),
        ]
        return [(heading, line) for heading, line in rows if line]

    def cautions(self, example: Maps, domain: Domain) -> list[Caution]:
        """What makes a flat example unfit, but for the unevenness that an envelope describes."""
        found = cautions(example, domain, self.scales)
        return [one for one in found if one.kind != "inhomogeneous" or not self.envelopes]

    def _about_envelope(self, settings: ModelSettings, holds_maps: bool) -> str:
        own, other = self.envelopes, self.other_envelope
        about = partial(summary, example=self.template, transform=self.transform)
        if other:
            return f"that of another map{', not of the example' * bool(own)}: {about([other])}"
        if not own:
            return ""
        fate = (
            "realisations get it back" if len(own) == 1 else f"realisations get {len(own)} in turn"
        )
        if holds_maps:
            fate = "the given maps take its place"
        elif settings.envelope == "none":
            fate = "realisations lack it"
        return f"the example is uneven: {about(own)}; {fate}"


@computation()
def preview(
    example: Maps,
    lmin: float | None = None,
    lmax: float | None = None,
    device: str | torch.device = "auto",
) -> Rows:
    """The rows of the default model of one flat example, and its cautions, without fitting it."""
    settings = ModelSettings(lmin=lmin, lmax=lmax).resolved(example.sizes[1], conditional=False)
    sets = example_sets(example)
    cost.check_room(cost.estimate_cost(example, device))
    intake = Intake(sets, None, settings, pick_device(device))
    dust, domain = next(iter(intake))
    outline = outline_of([dust], [domain], settings)
    description = Description(
        dust, domain.periodic, intake.noise, outline.scales, outline.transform, outline.envelopes
    )
    found = description.cautions(example, domain)
    return [*description.rows(settings, example.shape), *(("caution", str(one)) for one in found)]
