"""Writing FITS, a block of realisations at a time."""

import gzip
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import IO, Any

import numpy as np
from astropy.io.fits import Header

from dustgen.errors import DustgenError
from dustgen.io.conventions import PLAIN, is_on_sky, to_file_frame, written_convention
from dustgen.io.fits_layout import BLOCK, MAX_COUNT
from dustgen.io.record import FORMAT_VERSION, array_shape, encode
from dustgen.maps import Maps
from dustgen.maps.containers import UNSEEN
from dustgen.maps.grid import SKY_CONVENTIONS
from dustgen.version import __version__

_STOKES_AXES = ("I", "Q,U", "I,Q,U", "I,Q,U,V")
"""The sets of fields that are written along a STOKES axis."""


def write_fits(path: Path, maps: Maps, extras: Mapping[str, Maps | np.ndarray], block: int) -> None:
    """Write flat maps as the primary image, or HEALPix maps as a table; then the extras.

    Q and U go back to the convention that they were read in, or else to COSMO.
    """
    is_compressed = path.suffix.lower() == ".gz"
    opener: Any = partial(gzip.open, compresslevel=1) if is_compressed else open
    with opener(path, "wb") as file:
        if maps.healpix:
            # A table cannot be the primary HDU.
            _write_hdu(file, _image_header((), np.dtype("u1"), primary=True), [])
        items: dict[str | None, Maps | np.ndarray] = {None: maps}
        items.update(extras.items())
        for name, item in items.items():
            if not isinstance(item, Maps):
                header, blocks = _array(item)
            elif item.healpix:
                header, blocks = _table(item)
            else:
                header, blocks = _image(item, _east(item, maps), block, primary=name is None)
            if name is not None:
                header["EXTNAME"] = name
            # In JSON these escapes mean the same, and they escape FITS's quotes and continuation.
            header["DUSTGEN"] = encode(item, name).replace("'", r"\u0027").replace("&", r"\u0026")
            _write_hdu(file, header, blocks)


def _write_hdu(file: IO[bytes], header: Header, blocks: Iterable[np.ndarray]) -> None:
    file.write(header.tostring().encode("ascii"))
    size = 0
    for values in blocks:
        big_endian = values.astype(values.dtype.newbyteorder(">"))
        size += file.write(big_endian.tobytes())
    file.write(bytes(-size % BLOCK))


def _array(array: np.ndarray) -> tuple[Header, Any]:
    """An extra that is not a map, as an image of a type that FITS has."""
    dtype: type = np.int64
    if array.dtype.kind == "f":
        dtype = np.float32 if array.itemsize <= 4 else np.float64
    values: np.ndarray = np.atleast_1d(array).astype(dtype)
    return _image_header(values.shape, values.dtype, primary=False), [values]


def _image_header(shape: tuple[int, ...], dtype: np.dtype, *, primary: bool) -> Header:
    cards: dict[str, Any] = {"SIMPLE": True} if primary else {"XTENSION": "IMAGE"}
    cards |= {"BITPIX": dtype.itemsize * (-8 if dtype.kind == "f" else 8), "NAXIS": len(shape)}
    cards |= {f"NAXIS{axis}": int(length) for axis, length in enumerate(reversed(shape), 1)}
    cards |= {"EXTEND": True} if primary else {"PCOUNT": 0, "GCOUNT": 1}
    return Header(cards)


def _east(maps: Maps, main: Maps) -> int:
    """The sign of CDELT1 without a WCS. Maps that no mirror changes lie as the main ones do."""
    is_signed = bool({"Q", "U", "B"} & set(maps.fields)) and maps.convention != PLAIN
    deciding = maps if is_signed or maps.convention in SKY_CONVENTIONS else main
    return -1 if deciding.convention == "unstated" else deciding.handedness


def _image(maps: Maps, east: int, block: int, *, primary: bool) -> tuple[Header, Any]:
    """The header of flat maps, and their values in blocks of realisations."""
    dtype = maps[:0].data.dtype
    # One sky is (field, y, x), as pixell and other programs expect it.
    first = int("sky" in maps.provenance and len(maps) == 1)
    header = _image_header(array_shape(maps)[first:], dtype, primary=primary)
    if maps.wcs is not None:
        header.update(maps.wcs.to_header())
        header["WCSAXES"] = header["NAXIS"]
    elif maps.pixel_size:
        step = maps.pixel_size / 60
        header.update(CDELT1=east * step, CUNIT1="deg", CDELT2=step, CUNIT2="deg")
    else:
        header.update(CDELT1=float(east), CDELT2=1.0)
    for axis, kind in enumerate(reversed(maps.array_axes[first:]), 3):
        ctype, start, step = _linear_axis(maps, kind)
        header[f"CTYPE{axis}"] = ctype
        header[f"CRPIX{axis}"] = 1.0
        header[f"CRVAL{axis}"] = start
        header[f"CDELT{axis}"] = step
        if ctype == "FREQ":
            header[f"CUNIT{axis}"] = "Hz"
    if len(set(maps.units)) == 1 and _fits_in_a_card(maps.units[0]):
        header["BUNIT"] = maps.units[0]
    _describe(header, maps)
    turned = map(to_file_frame, maps.blocks(block))
    return header, (part.to_array().astype(dtype, copy=False) for part in turned)


def _linear_axis(maps: Maps, kind: str) -> tuple[str, float, float]:
    """CTYPE, CRVAL and CDELT: STOKES or FREQ where the values are evenly spaced, else a count."""
    # Other programs take a STOKES axis to be in a convention.
    has_convention = maps.convention not in ("unstated", PLAIN)
    if kind == "field" and has_convention and ",".join(maps.fields) in _STOKES_AXES:
        return "STOKES", "IQ".index(maps.fields[0]) + 1.0, 1.0
    if kind == "band" and maps.freqs and len(maps.freqs) > 1:
        gaps = np.diff(maps.freqs)
        if gaps[0] and np.allclose(gaps, gaps[0], rtol=1e-9, atol=0):
            return "FREQ", maps.freqs[0] * 1e9, float(gaps[0]) * 1e9
    return kind.upper(), 0.0, 1.0


def table_columns(
    fields: Sequence[str], axes: Sequence[str], lengths: Sequence[int]
) -> list[tuple[str, tuple[int, int]]]:
    """The name, band and field of each column of a HEALPix table with these leading axes."""
    columns = []
    for number, place in enumerate(product(*map(range, lengths)), 1):
        index = dict(zip(axes, place, strict=True))
        band = index.get("band", 0)
        field = index.get("field", 0)
        name = fields[field] if fields[field].isascii() else f"X{field}"
        if name in ("I", "Q", "U"):
            name += "_STOKES"
        if math.prod(lengths) > len(fields):
            name += f"_{number}"
        columns.append((name, (band, field)))
    return columns


def check_columns(count: int) -> None:
    """Refuse more HEALPix maps than one table holds."""
    if count > MAX_COUNT:
        raise DustgenError(
            f"a FITS table holds {MAX_COUNT} HEALPix maps, and these are {count}: "
            "write HDF5 instead"
        )


def _table(maps: Maps) -> tuple[Header, Any]:
    """A HEALPix table with one column for each map."""
    assert maps.healpix
    leading = array_shape(maps)[:-2]
    count = math.prod(leading)
    check_columns(count)
    values = to_file_frame(maps).to_array().reshape(count, -1).T
    values = np.nan_to_num(values, nan=UNSEEN, posinf=UNSEEN, neginf=UNSEEN)
    header = Header({"XTENSION": "BINTABLE", "BITPIX": 8, "NAXIS": 2})
    header.update(NAXIS1=count * values.itemsize, NAXIS2=len(values))
    header.update(PCOUNT=0, GCOUNT=1, TFIELDS=count)
    columns = table_columns(maps.fields, maps.array_axes, leading)
    for column, (name, (_, field)) in enumerate(columns, 1):
        unit = maps.units[field]
        header[f"TTYPE{column}"] = name
        header[f"TFORM{column}"] = "E" if values.itemsize == 4 else "D"
        if _fits_in_a_card(unit):
            header[f"TUNIT{column}"] = unit
    header.update(
        PIXTYPE="HEALPIX",
        ORDERING="RING",
        NSIDE=maps.healpix.nside,
        INDXSCHM="IMPLICIT",
        OBJECT="FULLSKY",
    )
    header.update(FIRSTPIX=0, LASTPIX=len(values) - 1, BAD_DATA=UNSEEN)
    if maps.healpix.frame:
        header["COORDSYS"] = maps.healpix.frame
    _describe(header, maps)
    return header, [values]


def _describe(header: Header, maps: Maps) -> None:
    """The standard keywords that images and tables share."""
    convention = written_convention(maps.fields, maps.convention, is_on_sky(maps))
    if convention:
        header["POLCCONV"] = (convention.upper(), "Convention of Q and U")
    if maps.freqs and len(maps.freqs) == 1:
        header["FREQ"] = (maps.freqs[0] * 1e9, "[Hz]")
    if maps.beams is not None and np.ptp(maps.beams) == 0 and np.any(maps.beams):
        width = float(np.max(maps.beams)) / 60
        header.update(BMAJ=(width, "[deg] FWHM"), BMIN=(width, "[deg] FWHM"), BPA=0.0)
    header.update(
        CREATOR=f"dustgen {__version__}",
        DGFORMAT=(FORMAT_VERSION, "Version of dustgen's file format"),
    )
    seed = maps.provenance.get("seed")
    if isinstance(seed, int) and abs(seed) < 2**63:
        header["SEED"] = seed
    header["LONGSTRN"] = "OGIP 1.0"


def _fits_in_a_card(text: str | None) -> bool:
    """Whether there is text, and it needs no escapes and no second card."""
    if not text or len(text) > 60:
        return False
    return text.isascii() and text.isprintable() and not set(text) & set("'&")
