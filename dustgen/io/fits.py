"""Reading FITS files: which HDUs hold the maps, and their values."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from dustgen.errors import DustgenError
from dustgen.io.fits_image import open_image
from dustgen.io.fits_layout import count_hdus, opener_of
from dustgen.io.fits_record import image_with_record
from dustgen.io.headers import is_from_herschel, keyword, number
from dustgen.io.names import lone_field, pick_arrays, stokes_name
from dustgen.io.record import decode, with_depth
from dustgen.io.source import Request, Source, completed, joined_fields
from dustgen.maps.units import angle, split_number

_SCIENCE = ("image", "sci", "signal", "flux")
"""The names that observatories give to the HDU of the map itself."""
_INHERITED = ("POLCCONV", "COORDSYS", "ORDERING", "BUNIT", "BMAJ", "FREQ")
"""Keywords for which a note says that an HDU overrules the primary header."""


@contextmanager
def _opened(path: Path, whole_spheres: bool = False) -> Iterator[list[Any]]:
    """The HDUs of a file that is whole, with their values unscaled."""
    count = count_hdus(path, whole_spheres)
    with _unscaled(path) as file:
        yield list(islice(file, count))


def _unscaled(path: Path) -> fits.HDUList:
    return fits.open(path, do_not_scale_image_data=True, uint=False)


def open_fits(request: Request) -> Source:
    """The HDU that is asked for, those named I, Q and U, or the first image or HEALPix table."""
    with _opened(request.path, whole_spheres=request.settings.patch is None) as hdus:
        labels = _labels(hdus)
        if not labels:
            raise DustgenError("there is no image of two or more dimensions and no HEALPix table")
        chosen = _chosen_hdus(hdus, labels, request)
        if not chosen:
            return _open_hdu(hdus, next(iter(labels.values())), request)
        whole_hdu = replace(request, name=None)
        sources = [_open_hdu(hdus, index, whole_hdu) for index in chosen]
        # HAWC+ describes only its I, which is the primary HDU.
        is_stokes = all(stokes_name(hdus[index].name) for index in (0, *chosen))
        if is_stokes and 0 in labels.values() and not sources[0].stored:
            primary = _open_hdu(hdus, 0, whole_hdu)
            sources = [completed(source, primary) for source in sources]
    source = joined_fields(sources, list(chosen.values()))
    is_compressed = opener_of(request.path) is not open
    source = replace(source, seekable=not is_compressed and source.healpix is None)

    others = [label for label, index in labels.items() if index not in chosen]
    if not others or request.name is not None or source.stored:
        return source
    read = ", ".join(label for label, index in labels.items() if index in chosen)
    return source.noted(
        f"HDU {read} is read; pick another ({', '.join(others[:8])}) as {request.path.name}[NAME]"
    )


def _chosen_hdus(
    hdus: list[Any], labels: dict[str, int], request: Request
) -> dict[int, str | None]:
    """The indices of the HDUs to read, each with its field if known.

    The result is empty where it is the columns of the first table that are to be chosen.
    """
    name = request.name
    first = next(iter(labels.values()))
    for label, index in labels.items():
        if name is not None and name.isdigit() and int(name) == index:
            return {index: lone_field(label)}
    if _is_healpix(hdus[first]) and str(name).lower() not in map(str.lower, labels):
        return {}
    if name is None and "DUSTGEN" in hdus[first].header:
        return {first: None}
    picked = pick_arrays(list(labels), request)
    if picked:
        return {labels[label]: field for label, field in picked.items()}
    science = [index for label, index in labels.items() if label.lower() in _SCIENCE]
    return {science[0] if science else first: None}


def fits_extras(path: Path) -> dict[str, np.ndarray | None]:
    """The extras of a file by name: arrays loaded, and None for maps."""
    extras: dict[str, np.ndarray | None] = {}
    with _opened(path) as hdus:
        for hdu in hdus:
            record = decode(hdu.header["DUSTGEN"]) if "DUSTGEN" in hdu.header else {}
            if not record.get("name"):
                continue
            # astropy gives EXTNAME in capitals.
            is_renamed = hdu.name.lower() not in (record["name"].lower(), "")
            name = hdu.name.lower() if is_renamed else record["name"]
            extras[name] = None if "axes" in record else _array(hdu, record)
    return extras


def _array(hdu: Any, record: dict[str, Any]) -> np.ndarray:
    """An extra that is not a map. FITS cannot hold the shape of one number, or of none."""
    values = np.array(() if hdu.data is None else hdu.data, record["dtype"])
    return values.reshape(record["shape"]) if values.size == math.prod(record["shape"]) else values


def _labels(hdus: list[Any]) -> dict[str, int]:
    """The indices of the HDUs that hold maps, by name or else by number."""
    labels: dict[str, int] = {}
    for index, hdu in enumerate(hdus):
        is_flat_map = hdu.is_image and len(hdu.shape) >= 2 and min(hdu.shape) > 0
        if is_flat_map or _is_healpix(hdu):
            has_own_name = hdu.name and hdu.name not in labels
            labels[hdu.name if has_own_name else str(index)] = index
    return labels


def _is_healpix(hdu: Any) -> bool:
    """Whether an HDU is a HEALPix table, or one HEALPix map as an image of one axis."""
    can_hold_a_sphere = len(hdu.shape) == 1 if hdu.is_image else isinstance(hdu, fits.BinTableHDU)
    return can_hold_a_sphere and keyword(hdu.header, "NSIDE", "ORDERING") is not None


def _open_hdu(hdus: list[Any], index: int, request: Request) -> Source:
    """One HDU. It inherits the keywords of a primary header that has no data of its own."""
    header = hdus[index].header.copy()
    primary = hdus[0].header
    record = decode(header["DUSTGEN"]) if "DUSTGEN" in header else None
    notes = []
    if index and not hdus[0].shape:
        header.extend(primary, unique=True)
        notes = [
            f"the primary header's {key} differs from that of HDU {index}, which is the one read"
            for key in _INHERITED
            if keyword(primary, key) not in (None, keyword(header, key))
        ]
    if _is_healpix(hdus[index]):
        from dustgen.io.healpix import open_healpix

        source = open_healpix(header, index, request, record).noted(*notes)
        return _with_depth(source, record, hdus)

    shape = tuple(hdus[index].shape)
    load = partial(_load, request.path, index)
    source = open_image(header, shape, load, request.settings).noted(*notes)
    if record:
        return _with_depth(image_with_record(source, header, shape, load, record), record, hdus)
    if is_from_herschel(primary):
        source = replace(source, from_herschel=True)
    tables = [hdu for hdu in hdus if hdu.name == "BEAMS"]
    return replace(source, beams=_casa_beams(tables[0])) if tables else source


def _with_depth(source: Source, record: dict[str, Any] | None, hdus: list[Any]) -> Source:
    """A source with the depth of its noise, if its record names one."""
    if not record or "depth" not in record:
        return source
    found = [hdu.data for hdu in hdus if hdu.name.lower() == record["depth"]]
    return with_depth(source, np.array(found[0], np.float32) if found else None)


def _casa_beams(table: fits.BinTableHDU) -> np.ndarray:
    """FWHM in arcmin, (band, field), from the table in which CASA lists a beam for each plane."""
    rows = table.data
    beams = np.zeros((rows["CHAN"].max() + 1, rows["POL"].max() + 1))
    beams[rows["CHAN"], rows["POL"]] = np.sqrt(rows["BMAJ"] * rows["BMIN"])
    return beams * angle(f"1{table.columns['BMAJ'].unit or 'arcsec'}")


def _load(path: Path, index: int, shape: tuple[int, ...], part: slice) -> np.ndarray:
    """The scaled values of a slice of the first axis of `shape`, with NaN for blanks."""
    with _unscaled(path) as file:
        hdu = file[index]
        header = hdu.header.copy()
        if hdu.shape == shape and part != slice(None):
            raw = np.array(hdu.section[part])
        else:
            raw = np.array(hdu.data.reshape(shape)[part])

    scale = number(header, "BSCALE") or 1
    zero = number(header, "BZERO") or 0
    values = raw
    if raw.dtype.kind != "f" or (scale, zero) != (1, 0):
        values = raw.astype(float) * scale + zero
    for key in ("BLANK", "BAD_DATA"):
        blank, _ = split_number(keyword(header, key))
        if math.isfinite(blank):
            values[raw == blank] = np.nan
    return values
