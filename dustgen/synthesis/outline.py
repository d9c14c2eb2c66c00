"""The first and quick part of a fit: what is to be modelled, before any statistic is measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dustgen.maps import Maps
from dustgen.maps.domain import Domain
from dustgen.stats.scales import Scales, resolved_scales
from dustgen.synthesis.envelope import Envelope
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.setup import Binning
from dustgen.synthesis.transform import Kind, Transform, fit_with_maps
from dustgen.synthesis.uneven import are_uneven, own_envelope
from dustgen.wph.wavelets import Shape, octave_count


@dataclass(frozen=True, eq=False)
class Outline:
    """What some examples show at first sight.

    Attributes
    ----------
    channels
        Those of each example, (1, channel, y, x), on the grid of its domain.
    envelopes
        One for each example if they are uneven, and otherwise none.
    """

    scales: Scales
    binning: Binning
    transform: Transform
    channels: list[Tensor]
    envelopes: tuple[Envelope, ...]


@torch.no_grad()
def outline_of(
    examples: Sequence[Maps],
    domains: Sequence[Domain],
    settings: ModelSettings,
    shapes: Sequence[Shape | None] = (),
    bands: Sequence[int] | None = None,
) -> Outline:
    """The scales must also fit in some `shapes`. `bands` is the order of modelling the bands."""
    pairs = list(zip(examples, domains, strict=True))
    each_scales = [resolved_scales(one, settings.lmin, settings.lmax, domain=d) for one, d in pairs]
    scales = min(each_scales, key=lambda one: one.high)
    binning = _binning([*filter(None, shapes), *(one.extent for one in domains)], settings)

    kind: Kind = "fractions" if settings.model == "default" else "EB"
    transform, scaled = fit_with_maps(examples, domains, bands, polarisation=kind)
    channels = [transform.forward(maps) for maps in scaled]

    envelopes: tuple[Envelope, ...] = ()
    if settings.model == "default":
        each = zip(channels, pairs, strict=True)
        envelopes = tuple(own_envelope(x, d, one.shape, transform) for x, (one, d) in each)
        envelopes = envelopes if are_uneven(envelopes, domains) else ()
    return Outline(scales, binning, transform, channels, envelopes)


def _binning(shapes: Sequence[Shape], settings: ModelSettings) -> Binning:
    """The octaves that fit in all of some shapes."""
    heights, widths = zip(*shapes, strict=True)
    smallest = min(heights), min(widths)
    J = octave_count(smallest, settings.J)
    if settings.model == "default" and settings.J is None:
        # The coarsest octave has too few modes to measure its moduli.
        J = max(1, J - 1)
    return Binning(min(smallest), J, settings.L)
