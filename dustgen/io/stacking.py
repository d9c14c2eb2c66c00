"""Maps on one grid brought to one unit, and stacked into bands and fields."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.io.loading import channels
from dustgen.io.parts import Part, distinct_frequencies
from dustgen.maps import Maps, Noise
from dustgen.maps.units import is_intensity, same_frequencies

STOKES = tuple("IQUEBV")


def in_one_unit(parts: list[Part], *, resampled: bool) -> list[Part]:
    """Each field in one unit in all bands, and the Stokes fields in the same one.

    That is the first file's unit. It is MJy/sr where the units are of different kinds, or where
    they are per pixel or per beam and the maps will be `resampled` (regridded or smoothed).
    """
    if len(parts) == 1 and not resampled and len(set(parts[0].maps.units)) == 1:
        return parts
    # For each group of fields, the units that they come in, each with the first file to use it.
    groups: dict[str, dict[str | None, str]] = {}
    for part in parts:
        for field, unit in zip(part.maps.fields, part.maps.units, strict=True):
            origins = groups.setdefault(_unit_group(field, unit), {})
            origins.setdefault(unit, part.origin)
    targets = {group: _common_unit(origins, resampled) for group, origins in groups.items()}
    return [part.changed(partial(_converted, targets=targets)) for part in parts]


def stacked(parts: Sequence[Part]) -> Maps:
    """Parts on one grid as one set, in which every band has every field exactly once."""
    first = parts[0].maps
    if len(parts) == 1:
        return first
    every = [part.maps for part in parts]
    origins = ", ".join(part.origin for part in parts)
    units: dict[str, str | None] = {}
    for maps in every:
        units.update(zip(maps.fields, maps.units, strict=True))
    fields = list(units)
    freqs = distinct_frequencies([freq for maps in every for freq in maps.freqs or ()])
    table_shape = (len(freqs) or first.sizes[1], len(fields))
    for maps in every:
        if len(maps) != len(first) or (not maps.freqs and maps.sizes[1] != table_shape[0]):
            raise DustgenError(
                f"{origins}: expected as many realisations in each file, "
                "and all or none with a frequency (--freqs)"
            )

    dtype = np.result_type(*(maps.data for maps in every))
    data = np.empty((len(first), *table_shape, *first.shape), dtype)
    beams = np.zeros(table_shape)
    noise = {name: np.zeros(table_shape) for name in Noise(1).to_record()}
    times_given = np.zeros(table_shape, int)
    for maps in every:
        place = _place(maps, freqs, fields)
        data[:, *place] = maps.data
        beams[place] = np.nan if maps.beams is None else maps.beams
        if maps.noise:
            for name, values in maps.noise.to_record().items():
                noise[name][place] = values
        np.add.at(times_given, place, 1)
    _check_each_once(times_given, freqs, fields, origins)

    conventions = [maps.convention for maps in every if maps.convention]
    return first.replace(
        data=data,
        fields=tuple(fields),
        freqs=tuple(freqs) or None,
        units=tuple(units.values()),
        beams=None if np.isnan(beams).any() else beams,
        noise=_shared_depth(Noise(**noise), every),
        layout=(),
        convention=conventions[0] if conventions else None,
        calibrations=tuple(entry for maps in every for entry in maps.calibrations),
        provenance={},
        notes=tuple(note for maps in every for note in maps.notes),
    )


def _shared_depth(spectrum: Noise, every: Sequence[Maps]) -> Noise | None:
    """A spectrum with the `depth` of all the maps. If they have no one depth, it is unknown."""
    depths = [maps.noise.depth for maps in every if maps.noise]
    tables = [np.ones(()) if depth is None else depth for depth in depths]
    if len(depths) < len(every) or not all(np.array_equal(x, tables[0], True) for x in tables):
        return None
    return replace(spectrum, depth=depths[0])


def _unit_group(field: str, unit: str | None) -> str:
    """A key that is the same for fields that must share a unit."""
    if field in STOKES:
        return "Stokes"
    if is_intensity(unit) and "Jy" in str(unit):
        return "flux"
    return f"field {field}"


def _common_unit(origins: dict[str | None, str], resampled: bool) -> str | None:
    if len(origins) > 1 and not all(map(is_intensity, origins)):
        stated = [f"{file} is in {unit or 'no stated unit'}" for unit, file in origins.items()]
        raise DustgenError(
            f"{'; '.join(stated)}: these cannot be brought to one unit, so give --unit, one or one "
            "per file"
        )
    first = next(iter(origins))
    without_prefixes = {str(unit).lstrip("GMkmun") for unit in origins}
    is_flux = is_intensity(first) and str(first).endswith(("/pixel", "/beam"))
    if len(without_prefixes) > 1 or (is_flux and resampled):
        return "MJy/sr"
    return first


def _converted(maps: Maps, targets: dict[str, str | None]) -> Maps:
    """The maps with each field in the unit of its group."""
    for index, (field, unit) in enumerate(zip(maps.fields, maps.units, strict=True)):
        target = targets[_unit_group(field, unit)]
        if target is None or target == unit:
            continue
        converted = channels(maps, fields=[index]).to_unit(target)
        data = maps.data.copy()
        data[:, :, [index]] = converted.data
        noise = maps.noise
        if noise and converted.noise:
            noise = replace(noise, rms=noise.rms.copy())
            noise.rms[:, [index]] = converted.noise.rms
        maps = maps.replace(
            data=data,
            units=(*maps.units[:index], target, *maps.units[index + 1 :]),
            noise=noise,
            calibrations=converted.calibrations,
            notes=(*maps.notes, f"{unit} is converted to {target}"),
        )
    return maps


def _place(maps: Maps, freqs: list[float], fields: list[str]) -> Any:
    """The index of some maps in a table (band, field). Without frequencies they fill every band."""
    rows = list(range(maps.sizes[1]))
    for band, own in enumerate(maps.freqs or ()):
        rows[band] = [same_frequencies([own], [freq]) for freq in freqs].index(True)
    return np.ix_(rows, [fields.index(name) for name in maps.fields])


def _check_each_once(
    times_given: np.ndarray, freqs: list[float], fields: list[str], origins: str
) -> None:
    for (band, field), count in np.ndenumerate(times_given):
        if count != 1:
            where = f" at {freqs[band]:.5g} GHz" if freqs else ""
            fault = "given twice" if count else "missing"
            raise DustgenError(
                f"{origins}: {fields[field]}{where} is {fault}, and every band needs every field "
                "once: say what each file is with --fields and --freqs"
            )
