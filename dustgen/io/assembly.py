"""Maps from several files brought to one set, on one grid, in one unit and at one resolution."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.io.parts import Part
from dustgen.io.stacking import in_one_unit, stacked
from dustgen.maps import Healpix, Maps
from dustgen.maps.frames import frame_of
from dustgen.maps.grid import without_sip
from dustgen.maps.regrid import covered, regrid, same_grid, trimmed
from dustgen.maps.true_pixels import is_car, on_true_pixels, with_original

_U_AS_SCALAR = "level of U"
"""Q is turned only beside a field that is named U."""


def assemble(parts: list[Part], *, keep_beams: bool, patch: Any, plain: bool = False) -> Maps:
    """The parts as one set, on the grid with the widest pixels.

    Unless `keep_beams`, they are smoothed to the widest beam. `patch` is cut from images of the
    whole sky; HEALPix tables come already cut. If `plain`, Q and U are moved as scalars, as their
    noise levels must be.
    """
    if plain:
        scalars = [part.changed(partial(_renamed, old="U", new=_U_AS_SCALAR)) for part in parts]
        maps = assemble(scalars, keep_beams=keep_beams, patch=patch)
        return _renamed(maps, old=_U_AS_SCALAR, new="U")

    given, parts = parts, [part.changed(partial(on_true_pixels, patch=patch)) for part in parts]
    coarsest = max(parts, key=_precedence)
    grid = coarsest.maps
    moving = [part for part in parts if not same_grid(part.maps, grid)]
    for part in moving:
        _check_movable(part, coarsest)

    known_beams = [part.maps.beams for part in parts if part.maps.beams is not None]
    narrowest = min((beams.min() for beams in known_beams), default=0)
    widest = max((beams.max() for beams in known_beams), default=0)
    beams_differ = len(known_beams) == len(parts) and widest - narrowest > 1e-6 * widest
    parts = in_one_unit(parts, resampled=bool(moving or beams_differ))
    notes = []
    if beams_differ and not keep_beams and grid.pixel_size:
        parts = [part.changed(partial(_smoothed, beam=widest, grid=grid)) for part in parts]
        notes.append(f"beams from {narrowest:.4g}′ are smoothed to the widest, {widest:.4g}′")
    elif 0 < len(known_beams) < len(parts):
        notes.append("only some beams are known, so none is matched: give --beam, one per file")

    if grid.healpix:
        maps, changes = _on_one_sphere(parts, grid.healpix)
        notes += changes
    elif moving:
        maps = _on_one_plane(parts, grid)
        name = Path(coarsest.origin).name
        notes.append(
            f"the maps are regridded to the square pixels of {name}, and cut to their overlap"
        )
    else:
        maps = stacked(parts).replace(wcs=grid.wcs, pixel_size=grid.pixel_size)
    if moving and not known_beams:
        notes.append("the beams are unknown, so the resolutions may differ: give --beam")
    maps = maps.replace(wcs=without_sip(maps.wcs), notes=(*maps.notes, *notes))
    is_smoothed, first = beams_differ and not keep_beams, given[0].maps
    if patch is not None or is_smoothed or not is_car(first) or same_grid(maps, first):
        return maps
    if not all(is_car(part.maps) and same_grid(part.maps, first) for part in given):
        return maps
    return with_original(maps, stacked(in_one_unit(given, resampled=beams_differ)))


def _renamed(maps: Maps, old: str, new: str) -> Maps:
    return maps.replace(fields=tuple(new if name == old else name for name in maps.fields))


def _precedence(part: Part) -> tuple[bool, float]:
    """A grid that is on the sky comes first, and then the one with the widest pixels."""
    return part.maps.wcs is not None, round(part.maps.pixel_size or 0, 9)


def _check_movable(part: Part, target: Part) -> None:
    maps, grid = part.maps, target.maps
    on_sky = (maps.healpix and grid.healpix) or (maps.wcs is not None and grid.wcs is not None)
    if on_sky and maps.convention != "unstated":
        return
    if on_sky:
        remedy = "regridding Q and U needs their --convention"
    elif maps.healpix or grid.healpix:
        remedy = "a whole sphere does not join a flat map, so cut it with --patch beforehand"
    else:
        remedy = "regridding needs a WCS in each file"
    raise DustgenError(
        f"{part.origin} ({_size(maps)}) and {target.origin} ({_size(grid)}) "
        f"are on different grids: {remedy}"
    )


def _size(maps: Maps) -> str:
    if maps.healpix:
        return f"nside {maps.healpix.nside}, frame {maps.healpix.frame}"
    return "{}×{}".format(*maps.shape)


def _smoothed(maps: Maps, beam: float, grid: Maps) -> Maps:
    from dustgen.maps.beams import match_beams
    from dustgen.maps.domain import is_periodic

    maps = maps.replace(pixel_size=maps.pixel_size or grid.pixel_size)
    smoothed, _ = match_beams(maps.replace(periodic=is_periodic(maps)), beam)
    return smoothed.replace(periodic=maps.periodic)


def _on_one_plane(parts: list[Part], grid: Maps) -> Maps:
    """Flat parts on a grid, cut to where their edges overlap, whichever pixels are valid."""
    moved = []
    overlap = np.ones(grid.shape, bool)
    for part in parts:
        if same_grid(part.maps, grid):
            moved.append(part)
        else:
            moved.append(part.changed(partial(regrid, grid=grid)))
            overlap &= covered(part.maps, grid)
    maps = stacked(moved).replace(wcs=grid.wcs, pixel_size=grid.pixel_size, periodic=False)
    if not maps.valid.any():
        origins = ", ".join(part.origin for part in parts)
        frames = {frame_of(part.maps.wcs) for part in parts}
        hint = "; their frames differ, so end any --patch with G, C or E" if len(frames) > 1 else ""
        raise DustgenError(f"{origins}: the grids do not overlap in any valid pixel{hint}")
    return trimmed(maps, overlap)


def _on_one_sphere(parts: list[Part], grid: Healpix) -> tuple[Maps, list[str]]:
    """HEALPix parts at the nside of `grid` and in the first frame that is stated, and notes."""
    from dustgen.maps.whole_sky import to_frame, to_nside

    spheres = [part.maps.healpix for part in parts if part.maps.healpix]
    nside = grid.nside
    frame = next((sphere.frame for sphere in spheres if sphere.frame), None)
    moved, notes = [], []
    for part, sphere in zip(parts, spheres, strict=True):
        if sphere.nside != nside:
            part = part.changed(partial(to_nside, nside=nside))
            notes.append(f"maps of nside {sphere.nside} are averaged to nside {nside}")
        if frame and sphere.frame not in (None, frame):
            part = part.changed(partial(to_frame, frame=frame))
            notes.append(f"maps in frame {sphere.frame} are turned to frame {frame}")
        moved.append(part)
    return stacked(moved).replace(healpix=Healpix(nside, frame)), notes
