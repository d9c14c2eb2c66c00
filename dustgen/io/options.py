"""Laying the user's options over what the files say."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.io.source import Request, Source, reading
from dustgen.maps import Maps
from dustgen.maps.axes import name_axes
from dustgen.maps.blanks import mask_blanks
from dustgen.maps.core import beam_table, unit_list
from dustgen.maps.units import angle, listed, same_frequencies, split_number, unit_name

_STOKES_WORD = re.compile(r"(?:stokes)?([IQUEB])(?:map|stokes)?", re.IGNORECASE)
_OTHER_WORD = re.compile(r"((?:log(?:10)?)?(?:NH[I2]?|EBV|tau\d*)|log(?:10)?I)(?:map)?", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    """A source, with the options that apply to it; None where there is none."""

    request: Request
    source: Source
    fields: tuple[str, ...] | None = None
    freqs: tuple[float, ...] | None = None
    axes: Any = None
    unit: Any = None
    beam: Any = None
    offset: Any = None
    pixel_size: Any = None

    @property
    def selects_fields(self) -> bool:
        """Whether the option picks among the file's fields, and does not rename them."""
        return bool(self.fields and self.source.fields and set(self.fields) <= set(self.source.fields))

    @property
    def chosen_bands(self) -> list[int] | None:
        """The file's bands that the option picks, unless it gives them other frequencies."""
        own = list(enumerate(self.source.freqs or ()))
        found = [next((i for i, freq in own if same_frequencies([freq], [wanted])), -1) for wanted in self.freqs or ()]
        return found if found and min(found) >= 0 else None

    @property
    def names(self) -> tuple[tuple[str, ...] | None, tuple[float, ...] | None]:
        """The fields and frequencies of the whole array."""
        fields = self.source.fields if self.selects_fields else self.fields or self.source.fields
        return fields, self.source.freqs if self.chosen_bands else self.freqs or self.source.freqs

    @property
    def layout(self) -> tuple[str, ...]:
        """The names of the array's leading axes."""
        fields, freqs = self.names
        stated = self.source.axes if self.axes is None or self.source.stored else self.axes
        return name_axes(self.source.shape, len(fields) if fields else None, len(freqs) if freqs else None, stated)


def share_options(inputs: list[Input], fields: Any, freqs: Any, **values: Any) -> list[Input]:
    """The inputs with options that each hold one value for all, or one per file."""
    for name, value in values.items():
        items = [value] if len(inputs) == 1 or value is None else (unit_list if name == "unit" else listed)(value)
        if len(items) not in (1, len(inputs)):
            raise DustgenError(f"--{name} has {len(items)} values for {len(inputs)} files: give one, or one per file")
        items = [None if isinstance(item, str) and not item.strip() else item for item in items]
        inputs = [replace(one, **{name: items[index % len(items)]}) for index, one in enumerate(inputs)]
    readings, failure = [], None
    for each_fields, each_freqs in product(_splits(fields, len(inputs)), _splits(freqs, len(inputs))):
        trial = [replace(one, fields=a, freqs=b) for one, a, b in zip(inputs, each_fields, each_freqs, strict=True)]
        try:
            for one in trial:
                with reading(one.request):
                    _ = one.layout
            readings.append(trial)
        except DustgenError as error:
            failure = failure or error
    # Files that say what they hold are not renamed, where the options can also be read as agreeing with them.
    agreeing = [trial for trial in readings if all(_agrees(one) for one in trial)] or readings
    distinct = [trial for trial in agreeing if _distinct(trial)] or agreeing[:1]
    if not distinct:
        hint = f"; with {len(inputs)} files, give one value for all or one per file" * (len(inputs) > 1)
        raise DustgenError(f"{failure}{hint}")
    if len(distinct) > 1:
        raise DustgenError(
            "cannot tell whether each file holds the fields of one band or the bands of one field: "
            "say which with --axes field or --axes band"
        )
    return distinct[0] if fields else _named_by_file(distinct[0])


def _splits(values: tuple[Any, ...] | None, files: int) -> list[list[Any]]:
    """The ways to deal a list to the files: one item each, or the whole list to all."""
    each = [[(value,) for value in values]] if values and len(values) == files > 1 else []
    return [*each, [values] * files]


def _agrees(one: Input) -> bool:
    return one.names == (one.source.fields or one.fields, one.source.freqs or one.freqs)


def _distinct(inputs: Sequence[Input]) -> bool:
    """Whether no field is given twice for one band."""
    names = [(one.fields or one.source.fields, one.freqs or one.source.freqs) for one in inputs]
    channels = [pair for fields, freqs in names if fields for pair in product(fields, freqs or [None])]
    return len(set(channels)) == len(channels)


def _named_by_file(inputs: list[Input]) -> list[Input]:
    """Fields for lone unnamed maps from a word of their file's name, as in dust_353_Q.fits or Taurus_logNHmap.fits."""
    words = [None if one.source.fields or "field" in one.layout else _field_word(one.request) for one in inputs]
    capitals = {word.upper() for word in words if word}
    pairs = [pair for pair in ({"Q", "U"}, {"E", "B"}) if pair <= capitals]
    named = []
    for one, word in zip(inputs, words, strict=True):
        if word and len(word) == 1:
            # A lone letter in lower case, or a lone E or B, is too weak a sign.
            word = word.upper() if word in "IQU" or any(word.upper() in pair | {"I"} for pair in pairs) else None
        note = f"{one.request.path.name}: its name says that it is {word}"
        source = replace(one.source, fields=(word,), notes=(*one.source.notes, note)) if word else one.source
        named.append(replace(one, source=source))
    return named


def _field_word(request: Request) -> str | None:
    words = re.split(r"[\W_]+", request.path.name.partition(".")[0] if request.name is None else request.name)
    found = [match[1] for word in words if (match := _STOKES_WORD.fullmatch(word) or _OTHER_WORD.fullmatch(word))]
    return found[0] if len(found) == 1 else None


def load_input(one: Input, index: slice = slice(None), *, plain: bool = False) -> list[Maps]:
    """The maps of an input, with Q and U as the source gives them: one Maps, or one per band where units differ.

    Unless `plain`, sentinels and borders of zeros are masked.
    """
    source, (fields, freqs) = one.source, one.names
    maps = Maps(
        source.load(index),
        fields=fields,
        freqs=freqs,
        unit=source.units,
        beam=source.beams,
        pixel_size=source.pixel_size,
        periodic=source.periodic,
        axes=one.layout or None,
        wcs=source.wcs,
        healpix=source.healpix,
        provenance=source.provenance,
    )
    if not (source.stored or plain):
        blanked = mask_blanks(maps)
        maps = blanked.replace(notes=tuple(f"{one.request.path.name}: {note}" for note in blanked.notes))
    maps = _selected(maps.replace(notes=(*source.notes, *maps.notes)), one)
    bands, count = maps.sizes[1:3]
    if one.beam is not None:
        maps = maps.replace(beams=beam_table(one.beam, bands, count))
    if one.pixel_size is not None:
        maps = maps.replace(pixel_size=_pixel_size(one.pixel_size, maps))
    if one.offset is not None:
        maps = _with_offset(maps, one.offset)
    return [maps] if one.unit is None else _with_units(maps, one.unit)


def _selected(maps: Maps, one: Input) -> Maps:
    if one.fields and one.selects_fields:
        maps = channels(maps, list(range(maps.sizes[1])), [maps.fields.index(name) for name in one.fields])
    return channels(maps, bands, list(range(maps.sizes[2]))) if (bands := one.chosen_bands) else maps


def channels(maps: Maps, bands: list[int], fields: list[int]) -> Maps:
    """Some of the bands and fields."""
    if len(set(bands)) < len(bands) or len(set(fields)) < len(fields):
        raise DustgenError("--fields or --freqs asks for the same map twice: name each once")
    return maps.replace(
        data=np.ascontiguousarray(maps.data[:, np.array(bands)[:, None], fields]),
        fields=tuple(maps.fields[index] for index in fields),
        units=tuple(maps.units[index] for index in fields),
        freqs=maps.freqs and tuple(maps.freqs[index] for index in bands),
        beams=None if maps.beams is None else maps.beams[np.ix_(bands, fields)],
    )


def _pixel_size(given: Any, maps: Maps) -> float:
    size = angle(given, "pixel size")
    if size < 1e-9 or maps.healpix:
        raise DustgenError(f"the pixel size is {given}: expected a positive angle, and none for HEALPix maps")
    return size


def _per_channel(items: list[Any], maps: Maps, option: str) -> np.ndarray:
    """An option's values with axes (band, field), from one value, or one per band or field."""
    bands, count = maps.sizes[1:3]
    if len(items) == bands == count > 1 and len(set(items)) > 1:
        raise DustgenError(f"--{option} may mean one value per band or per field: give each band in a file of its own")
    if len(items) not in (1, bands, count):
        raise DustgenError(
            f"--{option} has {len(items)} values for {bands} bands of {count} fields: give one, or one each"
        )
    values = np.array(items, object)
    return np.broadcast_to(values if len(items) == count else values[:, None], (bands, count))


def _with_offset(maps: Maps, offset: Any) -> Maps:
    """The maps plus an offset. A zero level belongs to intensity, so beside it Q, U, E and B get one only by field."""
    parsed = [split_number(item) for item in listed(offset)]
    if not parsed or any(rest or not math.isfinite(value) for value, rest in parsed):
        raise DustgenError(f"the offset is {offset!r}: give numbers, in the unit of the maps")
    table = _per_channel([value for value, _ in parsed], maps, "offset").astype(float)
    polarised = np.isin(maps.fields, list("QUEB"))
    if len(parsed) != len(maps.fields) and not polarised.all():
        table[:, polarised] = 0
    note = (
        f"{', '.join(f'{value:g}' for value, _ in parsed)} is added to {', '.join(np.array(maps.fields)[table.any(0)])}"
    )
    data = (maps.data + table[..., None, None]).astype(maps.data.dtype)
    if np.isinf(data).any():
        raise DustgenError(f"the offset is {offset!r}, which overflows the maps' type")
    return maps.replace(data=data, notes=(*maps.notes, note) if table.any() else maps.notes)


def _with_units(maps: Maps, unit: Any) -> list[Maps]:
    table = _per_channel([unit_name(name) for name in unit_list(unit)], maps, "unit")
    rows = [tuple(new or old for new, old in zip(row, maps.units, strict=True)) for row in table]
    if changed := {old for row in rows for old, new in zip(maps.units, row, strict=True) if old and old != new}:
        maps = maps.replace(notes=(*maps.notes, f"--unit replaces the file's {', '.join(changed)} without converting"))
    if len(set(rows)) == 1:
        return [maps.replace(units=rows[0])]
    return [channels(maps, [band], list(range(len(row)))).replace(units=row) for band, row in enumerate(rows)]
