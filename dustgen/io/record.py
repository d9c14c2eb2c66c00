"""The JSON record that describes each array in a FITS or HDF5 file of dustgen's own."""

import json
import zlib
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.io.conventions import PLAIN, has_q_or_u
from dustgen.io.source import Source
from dustgen.maps import Healpix, Maps, Noise
from dustgen.maps.axes import AXES
from dustgen.maps.grid import SKY_CONVENTIONS
from dustgen.version import __version__

FORMAT_VERSION = 2
"""Version 1 has no noise, and writes bare Q and U to FITS in the pixel frame."""
_RECORDED = (
    *("fields", "freqs", "units", "beams", "pixel_size", "periodic"),
    *("convention", "calibrations", "provenance"),
)
"""The attributes of `Maps` that a record holds as they are."""
DEPTH = "noise_depth_"
"""The `depth` of some noise is stored as an extra array, whose name is this and its checksum."""


def depth_extra(item: Maps | np.ndarray) -> dict[str, np.ndarray]:
    """The extra, by its name, that holds the depth of the noise in some maps, if they have one."""
    if not isinstance(item, Maps) or item.noise is None or item.noise.depth is None:
        return {}
    depth = np.ascontiguousarray(item.noise.depth)
    return {f"{DEPTH}{zlib.crc32(depth.data):08x}": depth}


def with_depth(source: Source, depth: np.ndarray | None) -> Source:
    """A source whose record names a depth, given that array or None if the file has lost it."""
    if source.noise is None:
        return source
    if depth is None or (depth.shape != source.shape[-2:] and not source.patch):
        note = "the file was edited after dustgen wrote it, so its noise is unknown"
        return replace(source, noise=None).noted(note)
    noise = replace(source.noise, depth=depth)
    if source.patch:
        from dustgen.maps.hits import noise_on
        from dustgen.maps.regrid import empty_grid

        sphere = Maps(depth, healpix=source.patch.tables[0].sphere)
        noise = noise_on(
            noise, sphere, empty_grid(source.wcs, (source.shape[-2], source.shape[-1]))
        )
    return replace(source, noise=noise)


def array_shape(maps: Maps) -> tuple[int, ...]:
    """The shape of `maps.to_array()`."""
    lengths = [maps.sizes[AXES.index(axis)] for axis in maps.array_axes]
    return (*lengths, *maps.shape)


def encode(item: Maps | np.ndarray, name: str | None) -> str:
    """The record, in ASCII, of the main maps or of the extra of that name."""
    record: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "dustgen_version": __version__,
        "name": name,
    }
    if isinstance(item, Maps):
        record |= {"shape": array_shape(item), "axes": item.array_axes}
        record |= {key: getattr(item, key) for key in _RECORDED}
        record["healpix"] = item.healpix and asdict(item.healpix)
        record["noise"] = item.noise and item.noise.to_record()
        for extra in depth_extra(item):
            record["depth"] = extra
    else:
        record |= {"shape": item.shape, "dtype": item.dtype.name}
    return json.dumps(record, separators=(",", ":"), default=_as_json)


def decode(text: str) -> dict[str, Any]:
    """A record, unless it is of a later format."""
    record = json.loads(text)
    if record["format_version"] > FORMAT_VERSION:
        raise DustgenError(
            f"the file has format version {record['format_version']}, and dustgen {__version__} "
            f"reads up to version {FORMAT_VERSION}: upgrade dustgen"
        )
    return record


def stored_source(
    record: dict[str, Any],
    shape: tuple[int, ...],
    load: Callable[[slice], np.ndarray],
    *,
    in_pixel_frame: bool,
) -> Source:
    """The source that a record describes. `in_pixel_frame` is how its format holds Q and U."""
    if "axes" not in record:
        raise DustgenError(
            "this extra is an array and not a map: get it from dustgen.io.read_extras"
        )
    provenance = dict(record["provenance"])
    # Format 1 holds the history of the units in the provenance.
    calibrations = record.get("calibrations") or provenance.pop("converted_from", ())
    source = Source(
        shape,
        load,
        axes=tuple(record["axes"]),
        fields=tuple(record["fields"]),
        freqs=record["freqs"] and tuple(record["freqs"]),
        units=tuple(record["units"]),
        beams=record["beams"],
        noise=Noise(**record["noise"]) if record.get("noise") else None,
        pixel_size=record["pixel_size"],
        periodic=record["periodic"],
        healpix=record["healpix"] and Healpix(**record["healpix"]),
        calibrations=tuple(map(tuple, calibrations)),
        provenance=provenance,
        stored=True,
    )

    convention = record["convention"]
    if has_q_or_u(source.fields):
        # A lone Q or U cannot have been turned.
        has_both = {"Q", "U"} <= set(record["fields"])
        is_turned = in_pixel_frame and has_both and convention != PLAIN
        return replace(source, convention=convention, in_pixel_frame=is_turned)
    # Without Q and U, a convention tells only that east is on the left. In format 1 it does not:
    # there B is that of a bare array, whatever the convention.
    if convention in SKY_CONVENTIONS and record["format_version"] > 1:
        return replace(source, handedness=-1)
    return source


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
