"""Maps on pixels that the methods can use: equal squares, or the HEALPix sphere."""

import math
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps.base import AnyMaps, Gridded
from dustgen.maps.grid import wcs_pixel_size
from dustgen.maps.patch import sphere_of_patch
from dustgen.maps.projection import Projection, pixel_areas
from dustgen.maps.regrid import empty_grid, regrid, square_grid, true_pixel_size
from dustgen.maps.units import conversion, is_intensity

AREA_TOLERANCE = 0.005
"""How far a pixel's area may be from the nominal one before a flux per pixel is converted."""


def on_true_pixels(maps: AnyMaps, patch: Any = None) -> AnyMaps:
    """The maps themselves if their pixels are nearly equal squares, and else on a grid of such.

    Parameters
    ----------
    maps
        Any maps. Without a WCS they are returned as they are.
    patch
        LON,LAT,SIZE[,FRAME] in degrees, to cut a gnomonic patch from the image.

    Returns
    -------
    Maps
        On their own grid or a stereographic one; or on HEALPix, if they hold more sky than a plane
        can. Their `notes` say what was done.
    """
    if maps.wcs is None:
        return maps
    projection = Projection.of(maps.wcs, maps.shape)
    if projection is not None and sphere_of_patch(maps):
        return maps
    if projection is not None and (projection.is_sphere or patch is not None):
        return _from_whole_sky(_per_steradian(maps, projection, always=True), projection, patch)

    grid = square_grid(maps)
    if grid is maps:
        return _per_steradian(maps, projection, always=False)
    moved = regrid(_per_steradian(maps, projection, always=True), grid, average=False)
    new_name = grid.wcs.wcs.ctype[0][5:8]
    if projection is None or (new_name == projection.name and new_name != "STG"):
        note = f"oblong pixels are resampled to squares of {grid.pixel_size:.4g}′"
    else:
        note = (
            f"the {projection.name} pixels are not equal squares on the sky, so the maps are "
            f"resampled to a stereographic grid of {grid.pixel_size:.4g}′"
        )
    return moved.replace(notes=(*moved.notes, note))


def is_wide(maps: Gridded) -> bool:
    """Whether maps are on HEALPix, or on an image of more sky than a plane can hold."""
    projection = Projection.of(maps.wcs, maps.shape)
    return bool(maps.healpix or (projection and projection.is_sphere))


def is_car(maps: Gridded) -> bool:
    """Whether maps are an image in the plate carrée projection."""
    return maps.wcs is not None and maps.wcs.wcs.ctype[0][5:8] == "CAR"


def with_original(moved: AnyMaps, given: AnyMaps) -> AnyMaps:
    """Resampled maps, with the `given` ones as their `original` if those are on CAR pixels."""
    if not is_car(given) or moved.data is given.data or moved.units != given.units:
        return moved
    return moved.replace(original=given)


def noise_gain(wcs: Any, shape: tuple[int, int]) -> float:
    """The factor by which `on_true_pixels` changes the rms per pixel of an image's white noise.

    The noise keeps its power, rms² × area.
    """
    image, projection = empty_grid(wcs, shape), Projection.of(wcs, shape)
    if projection is not None and projection.is_sphere:
        from dustgen.maps.whole_sky import sphere_for

        return true_pixel_size(image) / sphere_for(projection).pixel_size
    return true_pixel_size(image) / wcs_pixel_size(square_grid(image).wcs)


def _from_whole_sky(maps: AnyMaps, projection: Projection, patch: Any) -> AnyMaps:
    from dustgen.maps.whole_sky import image_to_patch, image_to_sphere

    image = f"{projection.name} image of {min(projection.sky_fraction, 1):.0%} of the sphere"
    if patch is not None:
        if maps.convention == "unstated":
            raise DustgenError("a patch of Q and U needs their --convention, cosmo or iau")
        moved = image_to_patch(maps, projection, patch)
        return moved.replace(notes=(*moved.notes, f"a gnomonic patch is cut from a {image}"))
    moved = image_to_sphere(maps, projection)
    note = f"a {image} is too wide for a flat map, and is read as a whole sky in HEALPix"
    return moved.replace(notes=(*moved.notes, note))


def _per_steradian(maps: AnyMaps, projection: Projection | None, *, always: bool) -> AnyMaps:
    """The maps with any flux per pixel in MJy/sr, by the true area of each pixel.

    Unless `always`, they are left as they are where the nominal area holds for every pixel.
    """
    fluxes = [is_intensity(unit) and str(unit).endswith("/pixel") for unit in maps.units]
    if not any(fluxes):
        return maps
    assert maps.pixel_size
    nominal = math.radians(maps.pixel_size / 60) ** 2
    areas = np.ones(()) if projection is None else pixel_areas(maps.wcs, maps.shape) / nominal
    if not always and np.nanmax(np.abs(areas - 1)) < AREA_TOLERANCE:
        return maps

    # Rows on a pole have no area, and so no brightness.
    areas = np.where(areas > 1e-6, areas, np.nan)
    data, factors = maps.data.copy(), np.ones(len(fluxes))
    units, notes = list(maps.units), list(maps.notes)
    for index in np.flatnonzero(fluxes):
        factor = conversion(units[index], "MJy/sr", pixel_size=maps.pixel_size)
        data[:, :, index] *= factor / areas
        factors[index] = factor / np.nanmean(areas)
        notes.append(f"{units[index]} is converted to MJy/sr, by the area of each pixel")
        units[index] = "MJy/sr"
    noise = maps.noise and maps.noise.scaled(factors)
    return maps.replace(data=data, units=tuple(units), noise=noise, notes=tuple(notes))
