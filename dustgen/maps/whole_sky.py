"""Whole skies: images brought onto HEALPix or cut into patches, and one HEALPix grid to another."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ducc0
import numpy as np
from scipy import ndimage

from dustgen.maps.base import AnyMaps, Gridded, check_memory
from dustgen.maps.frames import (
    frame_of,
    frame_rotation,
    iau_rotation,
    is_polarised,
    lon_lat,
    north_and_east,
    pixel_position,
    sky_position,
    sky_vectors,
    stokes_indices,
    to_pixel_frame,
    to_sky_frame,
    unit_vectors,
)
from dustgen.maps.grid import Healpix, in_bounds, pixel_lattice, wcs_pixel_size
from dustgen.maps.image_sampling import sample_image
from dustgen.maps.patch import patch_grid
from dustgen.maps.projection import Projection
from dustgen.maps.regrid import regridded_noise, spacing_ratios
from dustgen.maps.ringing import are_labels
from dustgen.maps.sphere_sampling import pixel_centres, sample_sphere

SEAM = 12
"""How many pixels of the sky beyond an image's seams are copied in, for the interpolation."""
PIXELS_AT_ONCE = 4**10


def sphere_for(projection: Projection) -> Healpix:
    """The coarsest HEALPix grid whose pixels are, to a tenth, no wider than an image's."""
    order = math.ceil(math.log2(Healpix(1).pixel_size / (1.1 * projection.pixel_size)))
    return Healpix(2 ** max(order, 0), frame_of(projection.wcs))


def image_to_sphere(maps: AnyMaps, projection: Projection) -> AnyMaps:
    """An image of much of the sky as HEALPix maps, which are invalid beyond its edges."""
    sphere = sphere_for(projection)
    remedy = "cut a --patch LON,LAT,SIZE of this whole-sky image, or crop it"
    check_memory((sphere.pixels,), 250 + 24 * math.prod(maps.sizes[:3]), remedy)
    points = pixel_centres(sphere, np.arange(sphere.pixels)[None])
    data = _image_at(maps, projection, *lon_lat(points), sphere.frame)
    return _placed(maps, data, sphere.pixel_size, wcs=None, healpix=sphere, periodic=None)


def image_to_patch(maps: AnyMaps, projection: Projection, patch: Any) -> AnyMaps:
    """The patch of an image that would be cut from its `sphere_for`, interpolated only once."""
    wcs, shape = patch_grid(patch, sphere_for(projection))
    lon, lat = sky_position(wcs, *pixel_lattice(shape))
    data = _image_at(maps, projection, lon, lat, wcs)
    return _placed(maps, data, wcs_pixel_size(wcs), wcs=wcs, periodic=False)


def to_frame(maps: AnyMaps, frame: str) -> AnyMaps:
    """HEALPix maps in another frame, G, C or E."""
    assert maps.healpix
    sphere = maps.healpix
    rotation = frame_rotation(frame, sphere.frame)
    values = _in_iau(maps)
    rows = np.arange(math.prod(maps.sizes[:3])).reshape(-1, len(maps.fields))
    stokes = rows[:, stokes_indices(maps)].tolist() if is_polarised(maps) else []
    flat = values.reshape(-1, sphere.pixels)
    data = np.empty_like(values)
    for pixels in _nested_blocks(sphere):
        lon, lat = lon_lat(pixel_centres(sphere, pixels))
        old = lon_lat(rotation @ unit_vectors(lon, lat))
        block = sample_sphere(lambda wanted: flat[:, wanted], sphere, *old, stokes)[0]
        block = block.reshape(*maps.sizes[:3], 1, -1)
        _turn(maps, block, old, (lon, lat), rotation)
        data[..., pixels] = block
    return _placed(maps, data, sphere.pixel_size, healpix=replace(sphere, frame=frame))


def to_nside(maps: AnyMaps, nside: int) -> AnyMaps:
    """HEALPix maps averaged over the pixels of a lower nside, where most of a pixel is valid."""
    assert maps.healpix
    fine, coarse = maps.healpix, replace(maps.healpix, nside=nside)
    count = fine.pixels // coarse.pixels
    values = _in_iau(maps)
    labels = [index for index in np.ndindex(maps.sizes[:3]) if are_labels(values[index])]
    data = np.empty((*maps.sizes[:3], 1, coarse.pixels), values.dtype)
    for parents in _nested_blocks(coarse, max(1, PIXELS_AT_ONCE // count)):
        nested = ducc0.healpix.Healpix_Base(nside, "NEST").ring2nest(parents)
        children = count * nested[:, None] + np.arange(count)
        children = ducc0.healpix.Healpix_Base(fine.nside, "NEST").nest2ring(children)
        block = values[..., 0, children]
        if is_polarised(maps):
            # North differs between the children of a pixel, most of all near a pole.
            old = lon_lat(pixel_centres(fine, children))
            new = lon_lat(pixel_centres(coarse, parents[:, None]))
            _turn(maps, block, old, new, np.eye(3))
        valid = np.isfinite(block).sum(-1)
        mean = np.nansum(block, -1) / np.where(2 * valid > count, valid, np.nan)
        for index in labels:
            mean[index] = block[index][:, count // 2]
        data[..., 0, parents] = mean
    return _placed(maps, data, coarse.pixel_size, healpix=coarse)


def _nested_blocks(sphere: Healpix, size: int = PIXELS_AT_ONCE) -> Iterator[np.ndarray]:
    """Every RING index, in groups that are compact on the sky."""
    nested = ducc0.healpix.Healpix_Base(sphere.nside, "NEST")
    for start in range(0, sphere.pixels, size):
        yield nested.nest2ring(np.arange(start, min(start + size, sphere.pixels)))


def _in_iau(maps: Gridded) -> np.ndarray:
    """The values with Q and U in the IAU convention. Those of no stated one stay as they are."""
    if maps.convention == "unstated":
        return maps.data
    return to_sky_frame(maps.replace(convention="iau")).data


def _placed(maps: AnyMaps, data: np.ndarray, pixel_size: float, **grid: Any) -> AnyMaps:
    """The maps with other values on another grid, from Q and U as `_in_iau` gives them."""
    moved = maps.replace(data=data, pixel_size=pixel_size, **grid)
    moved = moved.replace(noise=regridded_noise(maps, moved))
    if maps.convention == "unstated":
        return moved
    return to_pixel_frame(moved.replace(convention="iau")).replace(convention=maps.convention)


def _turn(maps: Gridded, data: np.ndarray, old: Any, new: Any, rotation: np.ndarray) -> None:
    """Turn IAU Q and U, in place, from the north at angles `old` to that at angles `new`.

    `rotation` takes vectors from the frame of the new angles to that of the old.
    """
    if not is_polarised(maps):
        return
    north, east = (np.tensordot(rotation, axis, 1) for axis in north_and_east(*new))
    phase, _ = iau_rotation(north, east, *old)
    q, u = stokes_indices(maps)
    p = phase * (data[:, :, q] + 1j * data[:, :, u])
    data[:, :, q], data[:, :, u] = p.real, p.imag


def _image_at(
    maps: Gridded, projection: Projection, lon: np.ndarray, lat: np.ndarray, frame: Any
) -> np.ndarray:
    """An image's values, as `_in_iau` gives them, at angles (y, x) of some frame."""
    rotation = frame_rotation(frame, maps.wcs)
    own = lon_lat(np.tensordot(rotation, unit_vectors(lon, lat), 1))
    wcs = in_bounds(maps.wcs, maps.shape)
    x, y = pixel_position(wcs, *own) + SEAM
    margin, sources = _seams(wcs, maps.shape)
    ratios = spacing_ratios(wcs, maps.shape, projection.pixel_size)
    ratios = np.pad(ratios, [(0, 0), (SEAM, SEAM), (SEAM, SEAM)], "edge")

    # Only the rows around the samples are needed, which for a patch are few.
    seen = np.nan_to_num(y).clip(0, len(margin) - 1)
    rows = slice(max(int(seen.min()) - 4 * SEAM, 0), int(seen.max()) + 4 * SEAM)
    values = _in_iau(maps)
    data = np.empty((*maps.sizes[:3], *lon.shape), values.dtype)
    for index in np.ndindex(maps.sizes[:3]):
        image = np.pad(values[index], SEAM, constant_values=np.nan)
        image[margin] = _copied(values[index], sources)
        signed = maps.fields[index[2]] in ("Q", "U")
        data[index] = sample_image(image[rows], y - rows.start, x, ratios[:, rows], signed=signed)
    if maps.convention != "unstated":
        _turn(maps, data, own, (lon, lat), rotation)
    return data


def _seams(wcs: Any, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The pixels around the sky of a padded image, and the (y, x) in the image that each shows.

    A projection that is continued past its rim, or past a pole, shows the sky on the other side.
    Where it shows none, the nearest pixel on the sky stands in. NaN is for sky that is not imaged.
    """
    y, x = np.indices(shape)
    on_sky = np.pad(np.isfinite(sky_position(wcs, x, y)[0]), SEAM)
    margin = ndimage.maximum_filter(on_sky, 2 * SEAM + 1) & ~on_sky
    nearest = ndimage.distance_transform_edt(~on_sky, return_distances=False, return_indices=True)

    continued = wcs.deepcopy()
    continued.wcs.bounds_check(False, False)
    rows, columns = np.array(np.nonzero(margin)) - SEAM
    points = sky_vectors(continued, columns, rows)
    sources = pixel_position(wcs, *lon_lat(points))[::-1]
    sources = np.where(np.isnan(sources), nearest[:, margin] - SEAM, sources)

    # A source within a pixel of the rim is on the sky, though the pixel under it may not be.
    sides = np.array(shape)[:, None]
    imaged = (np.abs(sources - (sides - 1) / 2) < sides / 2 + 0.01).all(0)
    sources = sources.clip(0, sides - 1)
    under = np.round(sources).astype(int) + SEAM
    sources = np.where(on_sky[*under], sources, nearest[:, *under] - SEAM)
    return margin, np.where(imaged, sources, np.nan)


def _copied(image: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """An image at positions (y, x), bilinearly where the four pixels around one are valid."""
    at = np.nan_to_num(sources)
    nearest = image[*np.round(at).astype(int)]
    between = nearest if are_labels(image) else ndimage.map_coordinates(image, at, order=1)
    return np.where(np.isnan(sources[0]), np.nan, np.where(np.isnan(between), nearest, between))
