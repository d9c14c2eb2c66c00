"""Writing maps."""

import math
import re
import shutil
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from dustgen.errors import DustgenError
from dustgen.io.arrays import write_npy
from dustgen.io.output import (
    HDF5_SUFFIXES,
    MAP_SUFFIXES,
    RICH_SUFFIXES,
    PathLike,
    atomic_output,
    check_output,
)
from dustgen.io.record import depth_extra
from dustgen.maps import Maps
from dustgen.maps.containers import check_dtype

BLOCK_VALUES = 2**24
"""Realisations are written in blocks of about this many values."""


def write(
    maps: Maps,
    path: PathLike,
    overwrite: bool = False,
    *,
    extras: Mapping[str, Maps | ArrayLike] | None = None,
) -> None:
    """Write maps to a file, whole or not at all.

    Parameters
    ----------
    maps
        They are stored as an array of shape (realisation, *input shape). Q and U go to FITS in the
        convention that they were read in, or else in COSMO, and to HDF5 in the pixel frame.
    path
        Its extension picks the format: FITS, HDF5 or .npy. The first two also keep the units,
        beams, noise, grid and provenance.
    overwrite
        Whether an existing file may be replaced.
    extras
        Further maps or arrays by name, for FITS or HDF5. `read("FILE[name]")` and `read_extras`
        give them back.
    """
    if not isinstance(maps, Maps):
        advice = "wrap arrays in dustgen.Maps"
        if hasattr(maps, "write"):
            advice = "call its own .write(path)"
        raise DustgenError(f"write takes Maps and then a path, not {type(maps).__name__}: {advice}")
    if not len(maps):
        raise DustgenError(f"{path}: there are no realisations to write")
    path = check_output(path, overwrite, RICH_SUFFIXES if extras else MAP_SUFFIXES)
    checked = _checked_extras(extras or {})
    for item in (maps, *checked.values()):
        if isinstance(item, Maps) and path.suffix.lower() != ".npy":
            _check_consistent(item)
            checked |= depth_extra(item)
    block = max(1, BLOCK_VALUES // math.prod(maps.sizes[1:]))
    with atomic_output(path, overwrite) as temporary:
        every = [item for item in (maps, *checked.values()) if isinstance(item, Maps)]
        needed = sum(math.prod(item.sizes) * item[:0].data.itemsize for item in every)
        free = shutil.disk_usage(temporary.parent).free
        if needed > free:
            raise DustgenError(
                f"{path} needs {needed / 1e9:.3g} GB, and its disk has {free / 1e9:.3g} GB free"
            )
        if path.suffix.lower() == ".npy":
            write_npy(temporary, maps, block)
        elif path.suffix.lower() in HDF5_SUFFIXES:
            from dustgen.io.hdf5 import write_hdf5

            write_hdf5(temporary, maps, checked, block)
        else:
            from dustgen.io.fits_writer import write_fits

            write_fits(temporary, maps, checked, block)


def _check_consistent(maps: Maps) -> None:
    """Refuse maps that could not be read back, as after a `replace` of only some attributes."""
    bands, count = maps.sizes[1:3]
    fields_match = len(maps.fields) == len(maps.units) == count
    bands_match = not maps.freqs or len(maps.freqs) == bands
    beams_match = maps.beams is None or np.shape(maps.beams) == (bands, count)
    if not (fields_match and bands_match and beams_match):
        raise DustgenError(
            f"{maps} hold {bands} bands of {count} fields: give fields, units, freqs and beams "
            "to match"
        )


def _checked_extras(extras: Mapping[str, Maps | ArrayLike]) -> dict[str, Maps | np.ndarray]:
    checked: dict[str, Maps | np.ndarray] = {}
    for name, item in extras.items():
        taken = ("maps", "primary", *map(str.lower, checked))
        if not re.fullmatch(r"[A-Za-z_][\w.+:-]{0,63}", name, re.ASCII) or name.lower() in taken:
            raise DustgenError(
                f"an extra is named {name!r}: use a new name of letters, digits and _.+:- "
                "that starts with a letter"
            )
        if not isinstance(item, Maps):
            item = np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)
            check_dtype(item.dtype)
        checked[name] = item
    return checked
