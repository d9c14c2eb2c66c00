"""Reading HEALPix tables, whole or as a flat patch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy_healpix import HEALPix

from dustgen.errors import DustgenError
from dustgen.io import headers
from dustgen.io.headers import keyword, number
from dustgen.io.record import stored_source
from dustgen.io.source import Request, Source, pick_arrays, stokes_name
from dustgen.maps import Healpix
from dustgen.maps.core import real_values, wcs_pixel_size
from dustgen.maps.patch import cut_patch, patch_grid
from dustgen.maps.units import split_number

_FRAMES = {"G": "G", "GALACTIC": "G", "E": "E", "ECLIPTIC": "E"}
_FRAMES |= dict.fromkeys(("C", "Q", "CELESTIAL", "EQUATORIAL", "ICRS"), "C")


@dataclass(frozen=True)
class Table:
    """Some columns of a HEALPix table, which stay on disk."""

    path: Path
    hdu: int
    columns: Sequence[int]
    sphere: Healpix
    nested: bool
    explicit: bool
    """Whether the first column lists the pixels that are present."""
    blank: float

    def at(self, pixels: np.ndarray | None = None) -> np.ndarray:
        """The values, (column, ...), at RING indices, or at all of them."""
        if pixels is None and (self.nested or self.explicit):
            pixels = np.arange(self.sphere.pixels)
        if self.nested:
            pixels = HEALPix(self.sphere.nside).ring_to_nested(pixels)
        with fits.open(self.path) as file:
            table, absent = file[self.hdu].data, False
            if self.explicit:
                listed = table.field(0).ravel()
                order = np.argsort(listed)
                rows = order[np.searchsorted(listed, pixels, sorter=order).clip(max=len(order) - 1)]
                pixels, absent = rows, listed[rows] != pixels
            values = np.stack([real_values(self._pick(table.field(column), pixels)) for column in self.columns])
        values[(values == self.blank) | absent] = np.nan
        return values

    def _pick(self, column: np.ndarray, pixels: np.ndarray | None) -> np.ndarray:
        if not self.explicit and column.size != self.sphere.pixels:
            raise DustgenError(
                f"a column has {column.size} values, but nside {self.sphere.nside} has {self.sphere.pixels}"
            )
        return column.ravel() if pixels is None else column[np.unravel_index(pixels, column.shape)]


def open_healpix(header: fits.Header, index: int, request: Request, record: dict[str, Any] | None) -> Source:
    """The I, Q and U of a table, the column asked for, or else its first."""
    ordering = str(keyword(header, "ORDERING")).upper()
    if ordering not in ("RING", "NESTED", "NEST"):
        raise DustgenError(f"the HEALPix ORDERING is {keyword(header, 'ORDERING')}: expected RING or NESTED")
    nside = number(header, "NSIDE") or 0
    if not 1 <= nside <= 2**16 or nside % 1 or math.log2(nside) % 1:
        raise DustgenError(f"the HEALPix NSIDE is {keyword(header, 'NSIDE')}: expected a power of two up to 65536")
    sphere = Healpix(int(nside), _FRAMES.get(str(keyword(header, "COORDSYS", "SKYCOORD")).upper()))
    names = [str(keyword(header, f"TTYPE{n + 1}") or n + 1) for n in range(int(number(header, "TFIELDS") or 0))]
    explicit = str(keyword(header, "INDXSCHM")).upper() == "EXPLICIT" or names[0].upper() == "PIXEL"
    chosen = dict.fromkeys(names) if record else _columns(names[explicit:], request)
    columns = [names.index(name) for name in chosen]
    blank = split_number(keyword(header, "BAD_DATA"))[0]
    table = Table(request.path, index, columns, sphere, ordering != "RING", explicit, blank)
    if record:
        shape = tuple(record["shape"])
        source = stored_source(record, shape, partial(_load_sphere, table, shape), None, in_pixel_frame=False)
    else:
        source = _described(header, table, list(chosen.values()), request)
    return source if request.patch is None else _as_patch(source, table, request)


def _columns(names: list[str], request: Request) -> dict[str, str | None]:
    if chosen := pick_arrays(names, request):
        return chosen
    if request.fields and 1 < len(request.fields) <= len(names) and not any(map(stokes_name, names)):
        return dict.fromkeys(names[: len(request.fields)])
    return pick_arrays(names[:1], Request(request.path))


def _described(header: fits.Header, table: Table, fields: list[str | None], request: Request) -> Source:
    convention, notes = headers.header_convention(header), []
    if convention is None and request.convention is None and len(fields) > 1:
        notes.append("HEALPix maps without POLCCONV are in the COSMO convention")
    if None in fields:
        labels = ", ".join(str(keyword(header, f"TTYPE{column + 1}")) for column in table.columns)
        notes.append(f"column {labels} is read")
    shape = (*[len(fields)] * (len(fields) > 1), 1, table.sphere.pixels)
    return Source(
        shape,
        partial(_load_sphere, table, shape),
        axes=("field",) * (len(fields) > 1),
        fields=None if None in fields else tuple(map(str, fields)),
        freqs=headers.header_frequency(header, bare_unit="GHz"),
        units=tuple(keyword(header, f"TUNIT{column + 1}", "BUNIT") for column in table.columns),
        beams=headers.header_beam(header),
        healpix=table.sphere,
        convention=convention or "cosmo",
        notes=tuple(notes),
    )


def _as_patch(source: Source, table: Table, request: Request) -> Source:
    wcs, grid = patch_grid(request.patch, table.sphere)
    convention = (None if source.stored else request.convention) or source.convention or "cosmo"
    fields = source.fields or request.fields or ()
    stokes = []
    if {"Q", "U"} <= set(fields) and source.axes and "field" in source.axes:
        planes = np.moveaxis(np.arange(len(table.columns)).reshape(source.shape[:-2]), source.axes.index("field"), 0)
        stokes = list(zip(planes[fields.index("Q")].ravel(), planes[fields.index("U")].ravel(), strict=True))
    shape = (*source.shape[:-2], *grid)
    return replace(
        source,
        shape=shape,
        load=partial(_load_patch, table, wcs, shape, stokes, convention),
        pixel_size=wcs_pixel_size(wcs),
        periodic=False,
        wcs=wcs,
        healpix=None,
        convention=convention,
        in_pixel_frame=bool(stokes),
        is_patch=True,
        notes=(*source.notes, f"a gnomonic patch is cut from nside {table.sphere.nside}"),
    )


def _load_sphere(table: Table, shape: tuple[int, ...], part: slice) -> np.ndarray:
    return table.at().reshape(shape)[part]


def _load_patch(
    table: Table, wcs: Any, shape: tuple[int, ...], stokes: list[tuple[int, int]], convention: str, part: slice
) -> np.ndarray:
    values = cut_patch(table.at, table.sphere, wcs, (shape[-2], shape[-1]), stokes, convention)
    return values.astype(table.at(np.zeros(1, int)).dtype).reshape(shape)[part]
