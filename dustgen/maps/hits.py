"""Smooth positive maps, such as the hits of a survey and the depth of its noise, on other grids."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import ducc0
import numpy as np
from scipy import ndimage

from dustgen.maps.base import Gridded
from dustgen.maps.frames import frame_rotation, lon_lat, pixel_position, sky_vectors
from dustgen.maps.grid import Healpix, in_bounds, pixel_lattice, within
from dustgen.maps.noise import Noise
from dustgen.maps.projection import Projection, is_plane, pixel_areas
from dustgen.maps.regrid import corresponding_pixels

MOST_SAMPLES = 4
"""Along each side of a pixel."""
POINTS_AT_ONCE = 2**20


def relative_areas(grid: Gridded) -> np.ndarray:
    """The true area of each pixel over `pixel_size`², (y, x). It is NaN where there is none."""
    projection = Projection.of(grid.wcs, grid.shape)
    if projection is None or projection.is_flat:
        return np.ones(grid.shape)
    assert grid.pixel_size
    areas = pixel_areas(grid.wcs, grid.shape) / math.radians(grid.pixel_size / 60) ** 2
    return np.where(areas > 1e-6, areas, np.nan)


def noise_on(noise: Noise, source: Gridded, target: Gridded) -> Noise:
    """Noise that has a `depth`, on another grid. It keeps its power, variance × area."""
    assert noise.depth is not None and source.pixel_size and target.pixel_size
    weights = mean_on(1 / (noise.depth**2 * relative_areas(source)), source, target)
    depth = (weights * relative_areas(target)) ** -0.5
    moved = noise.scaled(source.pixel_size / target.pixel_size)
    return replace(moved, depth=depth.astype(np.float32))


def mean_on(values: np.ndarray, source: Gridded, target: Gridded) -> np.ndarray:
    """The mean in each pixel of a grid of some values, (y, x), which lie on another.

    They are interpolated linearly, between those that are finite. Where none is near, it is NaN.
    """
    known = np.isfinite(values)
    planes = np.stack([np.where(known, values, 0), known]).astype(float)
    if source.wcs is not None and is_plane(source.wcs):
        x, y = corresponding_pixels(target, source, *pixel_lattice(target.shape))
        total = _in_image(planes, x, y)
    else:
        total = np.zeros((2, math.prod(target.shape)))
        for points in _samples(source, target):
            total += _at(planes, source, points)
    return (total[0] / np.where(total[1] > 0, total[1], np.nan)).reshape(target.shape)


def _samples(source: Gridded, target: Gridded) -> Iterator[np.ndarray]:
    """Sets of unit vectors in the source's frame, (3, pixel), that fill the target's pixels."""
    assert source.pixel_size and target.pixel_size
    doublings = math.ceil(math.log2(target.pixel_size / source.pixel_size) - 0.1)
    count = min(2 ** max(doublings, 0), MOST_SAMPLES)
    frames = (grid.healpix.frame if grid.healpix else grid.wcs for grid in (target, source))
    rotation = frame_rotation(*frames)
    if target.healpix:
        nested = ducc0.healpix.Healpix_Base(target.healpix.nside, "NEST")
        first = count**2 * nested.ring2nest(np.arange(target.healpix.pixels))
        finer = ducc0.healpix.Healpix_Base(count * target.healpix.nside, "NEST")
        yield from (rotation @ finer.pix2vec(first + child).T for child in range(count**2))
        return
    wcs, (x, y) = in_bounds(target.wcs, target.shape), pixel_lattice(target.shape).reshape(2, -1)
    offsets = (np.arange(count) + 0.5) / count - 0.5
    yield from (rotation @ sky_vectors(wcs, x + dx, y + dy) for dx, dy in product(offsets, offsets))


def _at(planes: np.ndarray, source: Gridded, points: np.ndarray) -> np.ndarray:
    """Maps (map, y, x) at unit vectors (3, point). They are 0 off the sky and beyond an image."""
    lon, lat = lon_lat(np.nan_to_num(points, nan=1))
    if source.healpix:
        values = _on_sphere(planes[:, 0], source.healpix, lon, lat)
    else:
        values = _in_image(planes, *pixel_position(in_bounds(source.wcs, source.shape), lon, lat))
    return values * np.isfinite(points[0])


def _in_image(planes: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    at = np.nan_to_num([y, x])
    values = [ndimage.map_coordinates(plane, at, order=1, mode="nearest") for plane in planes]
    return np.array(values) * within(planes.shape[1:], y, x)


def _on_sphere(maps: np.ndarray, sphere: Healpix, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    from astropy.units import rad
    from astropy_healpix import bilinear_interpolation_weights

    values = np.empty((len(maps), len(lon)))
    for start in range(0, len(lon), POINTS_AT_ONCE):
        part = slice(start, start + POINTS_AT_ONCE)
        angles = lon[part] % (2 * math.pi) * rad, lat[part] * rad
        pixels, weights = bilinear_interpolation_weights(*angles, sphere.nside, order="ring")
        values[:, part] = (maps[:, pixels] * weights).sum(1)
    return values
