"""Envelopes in a model: taken from its examples or from another map, and put on realisations."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.io import read
from dustgen.io.files import parse_path
from dustgen.io.output import PathLike
from dustgen.maps import Maps
from dustgen.maps.blanks import mask_blanks
from dustgen.maps.domain import Domain, is_periodic
from dustgen.maps.intensity import Intensity, find_intensity
from dustgen.maps.units import same_frequencies
from dustgen.synthesis.envelope import Envelope, envelope_and_level, split
from dustgen.synthesis.examples import LEAST_SIDE
from dustgen.synthesis.transform import Transform
from dustgen.wph.wavelets import Shape

SMALLEST_AREA = 24**2
"""Fewer valid pixels than this cannot show an envelope beside a texture."""
SMOOTH = 0.003
"""A map whose fine structure is under this share of its variation is a template without texture."""


def own_envelope(channels: Tensor, domain: Domain, shape: Shape, transform: Transform) -> Envelope:
    """The envelope of an example of some shape, from its channels on the domain's grid."""
    x = _on_own_pixels(channels, domain, shape, transform)
    return envelope_and_level(x, domain.periodic, transform.polarisation.pair)[0]


def own_texture(channels: Tensor, domain: Domain, shape: Shape, transform: Transform) -> Tensor:
    """Likewise the channels of its texture, which lies at the mean level of all the examples."""
    x = _on_own_pixels(channels, domain, shape, transform)
    texture = split(x, domain.periodic, transform.polarisation.pair)[1] + transform.mixing.means
    return transform.mixing.forward(domain.embed(texture[None]))


def are_uneven(envelopes: Sequence[Envelope], domains: Sequence[Domain]) -> bool:
    """Whether the typical example has more of an envelope than chance gives."""
    is_large = min(domain.area for domain in domains) >= SMALLEST_AREA
    return is_large and statistics.median(one.unevenness for one in envelopes) > 1


def standardised(
    transform: Transform, textures: Sequence[Tensor], domains: Sequence[Domain]
) -> tuple[Transform, Tensor]:
    """The transform that gives textures unit variance, and the rms (channel, 1, 1) they had."""
    pixels = [x[0][:, domain.valid] for x, domain in zip(textures, domains, strict=True)]
    rms = torch.cat(pixels, 1).std(1).clamp_min(1e-4)
    mixing = dataclasses.replace(
        transform.mixing,
        matrix=transform.mixing.matrix / rms[:, None],
        inverse_matrix=transform.mixing.inverse_matrix * rms,
    )
    return dataclasses.replace(transform, mixing=mixing), rms[:, None, None]


def enveloped(maps: Tensor, envelopes: Sequence[Envelope], transform: Transform) -> Tensor:
    """Scaled maps of textures, each under its envelope. I stays positive and P/I bounded."""
    textures = transform.unmixed(maps) - transform.mixing.means
    x = torch.stack([one.applied(x) for one, x in zip(envelopes, textures, strict=True)])
    return transform.polarisation.inverse(transform.stretches.inverse(x))


def envelope_maps(source: Maps | PathLike, example: Maps) -> Maps:
    """The one realisation whose envelope is wanted. A file's unnamed maps are as the example's."""
    maps = source if isinstance(source, Maps) else _read(source, example)
    if maps.healpix or len(maps) != 1:
        raise DustgenError(f"the envelope is {maps!r}: expected one realisation of flat maps")
    maps = mask_blanks(maps)
    if min(maps.shape) < LEAST_SIDE or maps.valid.sum() < LEAST_SIDE**2:
        raise DustgenError(f"the envelope, {maps!r}, has too few valid pixels: 8×8 is the least")
    return maps


def envelope_of(maps: Maps, example: Maps, transform: Transform) -> Envelope:
    """The envelope of other maps, in the terms of an example.

    Maps of the example's fields and bands give it all. Others, and a positive map with neither
    name nor unit, give only the shape of their intensity, and leave the mean brightness as it is.
    """
    same_bands = maps.sizes[1] == example.sizes[1] and same_frequencies(maps.freqs, example.freqs)
    is_template = maps.fields == ("X0",) and not maps.units[0] and np.nanmin(maps.data) > 0
    if is_template or maps.fields != example.fields or not same_bands:
        return _shape_of_intensity(maps, example, transform)
    # An envelope is stretched over the realisations as it is stored, whatever its pixels.
    if any(maps.units) and any(example.units) and maps.units != example.units:
        maps = maps.to_unit(str(example.units[-1]))
    domain = Domain.of(maps, transform.device)
    x = _on_own_pixels(transform.channels_on(maps.data, domain), domain, maps.shape, transform)
    _check_positive(maps.data[0, list(transform.bands)][transform.stretches.is_log])
    return _measured(x, domain.periodic, transform.polarisation.pair)


def summary(envelopes: Sequence[Envelope], example: Maps, transform: Transform) -> str:
    """How much the first field's level and strength vary under some envelopes, in words."""
    field = _intensity(example).field
    spans = [float(one.level[0, field].max() - one.level[0, field].min()) for one in envelopes]
    factors = [float(one.strength[field].max() / one.strength[field].min()) for one in envelopes]
    span, stretch = statistics.median(spans), transform.stretches.table[0][field]
    if stretch.kind == "log":
        change = f"a factor of {math.exp(span):.1f}"
    else:
        unit = stretch.width * abs(transform.units[0, field]) if stretch.kind == "linear" else 1
        change = f"{span * unit:.2g}"
    name = example.fields[field] if stretch.kind == "log" else stretch.label(example.fields[field])
    return (
        f"the level of {name} varies by {change}, and the strength of its texture by a factor of "
        f"{statistics.median(factors):.1f}"
    )


def _read(path: PathLike, example: Maps) -> Maps:
    if not parse_path(str(path)).path.exists():
        raise DustgenError(f"envelope is {str(path)!r}: expected example, none, or a file of maps")
    options: dict[str, Any] = {}
    maps = read(path, need_convention=False)
    if maps.fields[0] == "X0" and math.prod(maps.sizes[:3]) == math.prod(example.sizes[1:3]) > 1:
        axes = [axis for axis in example.layout if axis != "realisation"]
        options = {"fields": example.fields, "freqs": example.freqs, "axes": ",".join(axes) or None}
        maps = read(path, **options, need_convention=False)
    if maps.convention == "unstated":
        maps = read(path, **options, convention=example.convention or "pixel")
    return maps


def _intensity(maps: Maps) -> Intensity:
    return find_intensity(maps) or Intensity(0, None)


def _shape_of_intensity(maps: Maps, example: Maps, transform: Transform) -> Envelope:
    """An envelope that multiplies the example's brightness by the level of another intensity."""
    if maps.sizes[2] > 1 and not find_intensity(maps):
        raise DustgenError(
            f"the envelope, {maps!r}, has neither the example's fields nor an I: give one map, or "
            "name its fields"
        )
    own = _intensity(maps)
    image = maps.data[0, 0, own.field].astype(float)
    if not own.base:
        _check_positive(image)
    logarithm = (
        image * math.log(own.base) if own.base else np.log(np.where(image > 0, image, np.nan))
    )
    logarithm = torch.tensor(logarithm - np.nanmean(logarithm), device=transform.device)
    found, _ = envelope_and_level(logarithm[None, None], is_periodic(maps), ())
    log_gain = found.level[0, 0]

    # A logarithm is raised by log gain, and P/I stays. Other maps are multiplied by the gain.
    means, polarisation = transform.mixing.means, transform.polarisation
    level = means.repeat(1, 1, *log_gain.shape)
    strength = torch.ones_like(level[0])
    lead = _intensity(example)
    for (band, field), unit in np.ndenumerate(transform.units):
        stretch = transform.stretches.table[band][field]
        if field == lead.field and lead.base:
            level[band, field] += log_gain / float(math.log(lead.base) * unit * stretch.width)
        elif field == lead.field or (field in polarisation.pair and not polarisation.has_fractions):
            scaled = stretch.inverse(means[band, field]) * log_gain.exp()
            level[band, field] = stretch.forward(scaled)
            if stretch.kind == "linear":
                strength[field] = log_gain.exp()
    return dataclasses.replace(found, level=level, strength=strength)


def _measured(x: Tensor, periodic: bool, pair: Sequence[int]) -> Envelope:
    """The envelope of another map. A smooth template has no texture to take a strength from."""
    envelope, _ = envelope_and_level(x, periodic, pair)
    image = x[0, 0]
    roughness = image.diff(n=4, dim=0)[:, 2:-2].abs().minimum(image.diff(n=4, dim=1)[2:-2].abs())
    if roughness.nanmedian() > SMOOTH * (image - image.nanmean()).abs().nanmean():
        return envelope
    return dataclasses.replace(envelope, strength=torch.ones_like(envelope.strength))


def _check_positive(values: np.ndarray) -> None:
    if (values <= 0).sum() > np.isfinite(values).sum() / 4:
        raise DustgenError(
            "the envelope is zero or negative in over a quarter of its pixels: give a positive "
            "map, or add its zero level"
        )


def _on_own_pixels(channels: Tensor, domain: Domain, shape: Shape, transform: Transform) -> Tensor:
    """The stretched maps (band, field, y, x) of channels on a working grid, with NaN in holes."""
    on_grid = transform.mixing.inverse(channels)[0].where(domain.valid, torch.nan)
    x = on_grid.new_full((*on_grid.shape[:2], *shape), torch.nan)
    x[(..., *domain.source)] = on_grid[(..., *domain.box)]
    return x
