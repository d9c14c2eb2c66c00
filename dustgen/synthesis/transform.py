"""The change of variables between maps and the channels that the descent shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps import Maps
from dustgen.maps.domain import Domain
from dustgen.maps.grid import valid_pixels
from dustgen.maps.intensity import find_intensity
from dustgen.maps.stretch import Stretch, choose_stretch
from dustgen.synthesis.polarisation import EBPolarisation, LocalPolarisation, Polarisation
from dustgen.synthesis.steps import UNSTRETCHED, Mixing, Stretches

CONSTANT = 1e-6
"""A channel that varies by less than this fraction of the maps it is made from is rounding."""
COLLINEAR = 0.9
"""Unnamed maps that follow their predecessor this closely are treated as further bands of it."""
FLOOR = 1e-3
"""Before a logarithm, values are kept above this fraction of the examples' least."""
WIDEST_RANGE = 1e6
"""A logarithm whose values span a larger ratio than this is not that of a column of dust."""
HEADROOM = 1.1
"""The polarisation fraction stays under this many times the examples' highest."""

Kind = Literal["EB", "fractions", "stokes"]


@dataclass(frozen=True, eq=False)
class Transform:
    """From scaled maps (n, band, field, y, x) to standardised channels (n, channel, y, x).

    Scaled maps are of order 1, in float32, with their bands in the order of `bands`. Three steps
    follow: `polarisation`, `stretches` and `mixing`.

    Attributes
    ----------
    bands
        The example's bands, beginning with that from which the others are modelled.
    units, peaks
        (band, field): the rms by which each map is divided, in the example's unit, and the largest
        |value| that is left. B is divided by a negative number where east is to the left, so that
        I, E, B and I, Q, U of one sky have the same channels.
    names, sources
        For each channel: what it is, and the map (band × fields + field) that it stands for. The
        channel is that map, or for a "step" its difference from the band before.
    """

    bands: tuple[int, ...]
    units: np.ndarray
    peaks: np.ndarray
    polarisation: Polarisation
    stretches: Stretches
    mixing: Mixing
    names: tuple[str, ...]
    sources: tuple[int, ...]

    @property
    def device(self) -> torch.device:
        return self.mixing.matrix.device

    def scaled(self, values: np.ndarray | Tensor) -> Tensor:
        """Scaled maps, from values (n, band, field, y, x) in the example's units and order."""
        values = torch.as_tensor(values).to(self.device)[:, list(self.bands)]
        return (values / torch.tensor(self.units[..., None, None], device=self.device)).float()

    def store(self, maps: Tensor, out: np.ndarray) -> None:
        """Write scaled maps into an array, in the example's units and order."""
        result = torch.from_numpy(out)
        values = maps * torch.tensor(self.units[..., None, None]).to(maps.device, result.dtype)
        if not values.isfinite().all():
            raise DustgenError(
                "the descent diverged to infinite values: mask the example's most extreme pixels"
            )
        for row, band in enumerate(self.bands):
            result[:, band] = values[:, row]

    def forward(self, maps: Tensor) -> Tensor:
        """The channels of scaled maps."""
        return self.mixing.forward(self.unmixed(maps))

    def unmixed(self, maps: Tensor) -> Tensor:
        """Scaled maps after the first two steps."""
        return self.stretches.forward(self.polarisation.forward(maps))

    def inverse(self, channels: Tensor) -> Tensor:
        """The scaled maps of channels."""
        return self.polarisation.inverse(self.stretches.inverse(self.mixing.inverse(channels)))

    def channels_on(self, values: np.ndarray, domain: Domain) -> Tensor:
        """The channels of values in the example's units, on the working grid of their domain."""
        return self.forward(_embedded(self.scaled(values), self.stretches, domain))


def fit_transform(
    examples: Sequence[Maps],
    domains: Sequence[Domain],
    bands: Sequence[int] | None = None,
    *,
    linear: bool = False,
    polarisation: Kind = "EB",
) -> Transform:
    """The transform that standardises the pixels of all the examples together.

    With `linear`, nothing is stretched, divided or subtracted, so that noise stays in its channel.
    `polarisation` is held as E and B; as Q/I and U/I where there is an I; or as Q and U.
    """
    return fit_with_maps(examples, domains, bands, linear=linear, polarisation=polarisation)[0]


def fit_with_maps(
    examples: Sequence[Maps],
    domains: Sequence[Domain],
    bands: Sequence[int] | None = None,
    *,
    linear: bool = False,
    polarisation: Kind = "EB",
) -> tuple[Transform, list[Tensor]]:
    """That transform, and the scaled maps of each example on the grid of its domain."""
    first, device = examples[0], domains[0].valid.device
    bands = list(bands or range(first.sizes[1]))
    is_stokes = {"Q", "U"} <= set(first.fields)
    polarised = "QU" if is_stokes else "EB"
    pair = tuple(map(first.fields.index, polarised)) if set(polarised) <= set(first.fields) else ()

    pixels = np.concatenate([valid_pixels(one.data[0], one.valid)[bands] for one in examples], -1)
    units = _typical_sizes(pixels, list(pair))
    if pair and not is_stokes:
        # The channels hold the B of the pixel frame, from which the true Q and U follow.
        units[:, first.fields.index("B")] *= first.handedness
    pixels = pixels / units[..., None]

    stretches = _fit_stretches(pixels, first, linear)
    maps = []
    for example, domain in zip(examples, domains, strict=True):
        scaled = example.data[:, bands] / units[..., None, None]
        on_device = torch.tensor(scaled, dtype=torch.float32, device=device)
        maps.append(_embedded(on_device, stretches, domain))

    intensity = (
        (None, 0.0, None)
        if linear or polarisation == "stokes"
        else _intensity(first, stretches, pixels, units, device)
    )
    step: Polarisation = EBPolarisation(pair, is_stokes, *intensity)
    if polarisation == "stokes" or (polarisation == "fractions" and not _is_pure(step, maps[0])):
        step = LocalPolarisation(pair, is_stokes, *intensity, ceiling=None)
    if isinstance(step, LocalPolarisation) and step.has_fractions:
        ceiling = _ceiling(step, maps, domains, units, has_i="I" in first.fields)
        step = replace(step, ceiling=ceiling)

    unmixed = [
        domain.pixels(stretches.forward(step.forward(x))[0])
        for x, domain in zip(maps, domains, strict=True)
    ]
    values = torch.cat(unmixed, -1).double()
    previous = {} if linear else _predecessors(values, first.fields, step)
    mixing, sources = _fit_mixing(values, previous)

    freqs = first.freqs and [first.freqs[band] for band in bands]
    names = [
        _channel_name(index, index in previous, first.fields, freqs, step, stretches)
        for index in sources
    ]
    peaks = np.maximum(np.abs(pixels).max(-1), 1)
    steps = (step, stretches, mixing)
    return Transform(tuple(bands), units, peaks, *steps, tuple(names), sources), maps


def _is_pure(polarisation: Polarisation, maps: Tensor) -> bool:
    """Whether maps have only E or only B, which local channels could not keep so."""
    if not polarisation.pair:
        return False
    spreads = polarisation.forward(maps)[0, 0, list(polarisation.pair)].std((1, 2))
    return bool(spreads.min() < 10 * CONSTANT * spreads.max())


def _intensity(
    example: Maps, stretches: Stretches, pixels: np.ndarray, units: np.ndarray, device: torch.device
) -> tuple[int | None, float, Tensor | None]:
    """The `intensity`, `least_intensity` and `logarithm` of a `Polarisation`."""
    found = find_intensity(example)
    if found and found.base:
        # I = base^(unit × x), divided by its median.
        slopes = units[:, found.field] * math.log(found.base)
        if (slopes * np.ptp(pixels[:, found.field], axis=-1)).max() > math.log(WIDEST_RANGE):
            return None, 0.0, None
        offsets = -slopes * np.median(pixels[:, found.field], -1)
        line = torch.tensor(np.stack([slopes, offsets]), dtype=torch.float32, device=device)
        return found.field, 0.0, line[..., None, None, None]
    if found and stretches.is_log[:, found.field].all():
        return found.field, float(stretches.floors[:, found.field].min()), None
    return None, 0.0, None


def _ceiling(
    polarisation: Polarisation,
    maps: Sequence[Tensor],
    domains: Sequence[Domain],
    units: np.ndarray,
    *,
    has_i: bool,
) -> Tensor:
    """The highest P/I of each band that realisations may have, in terms of scaled maps."""
    fractions = [
        domain.pixels(polarisation.fractions_of_maps(x)[0])
        for x, domain in zip(maps, domains, strict=True)
    ]
    highest = torch.cat(fractions, -1).norm(dim=1).amax(1)
    ceiling = HEADROOM * highest.clamp_min(1e-6)
    if has_i and polarisation.logarithm is None:
        # Examples that have P < I give realisations that do.
        ratio = units[:, polarisation.intensity] / abs(units[:, polarisation.pair[0]])
        full = highest.new_tensor(ratio)
        ceiling = torch.where(highest < full, ceiling.minimum(full), ceiling)
    return ceiling[:, None, None, None]


def _embedded(maps: Tensor, stretches: Stretches, domain: Domain) -> Tensor:
    """Maps on a domain's grid, with holes and padding filled smoothly under the stretch."""
    return maps if domain.whole else stretches.inverse(domain.embed(stretches.forward(maps)))


def _typical_sizes(pixels: np.ndarray, pair: list[int]) -> np.ndarray:
    """The rms of each map, (band, field), which is the same for the two polarised fields."""
    # Dividing by the peak first keeps the squares of values such as 1e22 finite.
    peaks = np.abs(pixels).max(-1).astype(float)
    divisors = np.where(peaks > 0, peaks, 1)[..., None]
    sizes = peaks * np.sqrt(np.mean((pixels / divisors) ** 2, -1))
    if pair:
        sizes[:, pair] = sizes[:, pair].max(1, keepdims=True)
    return np.where(sizes > 0, sizes, 1)


def _fit_stretches(pixels: np.ndarray, example: Maps, linear: bool) -> Stretches:
    found = find_intensity(example)
    stand_in = example.fields[found.field] if found and not found.base else None

    def choose(values: np.ndarray, field: str, unit: str | None) -> Stretch:
        is_signed = field in tuple("QUEB")
        if linear or is_signed:
            return UNSTRETCHED
        return choose_stretch(values, "I" if field == stand_in else field, unit)

    table = [tuple(map(choose, band, example.fields, example.units)) for band in pixels]
    return Stretches(tuple(table), FLOOR * pixels.min(-1))


def _predecessors(
    values: Tensor, fields: Sequence[str], polarisation: Polarisation
) -> dict[int, int]:
    """For each map that is modelled as a difference, the index of the map that is subtracted."""
    bands, count = values.shape[:2]
    previous = {index: index - count for index in range(count, bands * count)}
    if isinstance(polarisation, EBPolarisation) and polarisation.uses_fractions(bands):
        # The second band's polarisation is a difference already.
        for field in polarisation.pair:
            del previous[count + field]
    if bands == 1 and count > 1:
        likeness = torch.corrcoef(values[0]).diagonal(1)
        for index in range(1, count):
            is_unnamed = tuple(fields[index - 1 : index + 1]) == (f"X{index - 1}", f"X{index}")
            if is_unnamed and likeness[index - 1] > COLLINEAR:
                previous[index] = index - 1
    return previous


def _fit_mixing(values: Tensor, previous: dict[int, int]) -> tuple[Mixing, tuple[int, ...]]:
    """The mixing for values (band, field, pixel), and the map that each channel stands for."""
    bands, count = values.shape[:2]
    maps = values.flatten(0, 1)
    differences = torch.eye(len(maps), dtype=maps.dtype, device=maps.device)
    for index, before in previous.items():
        differences[index, before] = -1
    # The first band comes first, and then all the steps of each field in turn.
    steps = [band * count + field for field in range(count) for band in range(1, bands)]
    order = [*range(count), *steps]
    differences = differences[order]

    spread = (differences @ maps).std(1)
    varies = spread > CONSTANT * (differences.abs() @ maps.abs().amax(1).clamp_min(1))
    if not varies.any():
        raise DustgenError("the example is constant in every channel: there is nothing to model")
    matrix = (differences / spread[:, None])[varies]
    inverse_matrix = (torch.linalg.inv(differences) * spread)[:, varies]
    means = values.mean(-1)[..., None, None]
    mixing = Mixing(*(x.float().contiguous() for x in (matrix, inverse_matrix, means)))
    return mixing, tuple(index for index, kept in zip(order, varies.tolist(), strict=True) if kept)


def _channel_name(
    index: int,
    is_difference: bool,
    fields: Sequence[str],
    freqs: Sequence[float] | None,
    polarisation: Polarisation,
    stretches: Stretches,
) -> str:
    band, field = divmod(index, len(fields))
    name = stretches.table[band][field].label(fields[field])
    if field in polarisation.pair:
        name = polarisation.label(polarisation.pair.index(field), band)
    if band > 0:
        return f"step in {name} to " + (f"{freqs[band]:.5g} GHz" if freqs else f"band {band}")
    return f"step to {name}" if is_difference else name
