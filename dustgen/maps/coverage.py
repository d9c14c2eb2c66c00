"""Which pixels of one grid lie in a region that is drawn on another."""

import math
from collections.abc import Iterator
from itertools import product

import ducc0
import numpy as np

from dustgen.maps.core import Maps
from dustgen.maps.frames import (
    frame_rotation,
    lon_lat,
    pixel_position,
    sky_vectors,
)
from dustgen.maps.grid import Healpix, in_bounds, within
from dustgen.maps.patch import sphere_of_patch
from dustgen.maps.sphere_sampling import neighbourhoods, pixel_at

MOST_SAMPLES = 8
"""Along each side of a pixel."""


def kept_pixels(kept: np.ndarray, mask: Maps, maps: Maps) -> np.ndarray:
    """The pixels of `maps`, (y, x), of which more than half is `kept` on the grid of `mask`.

    Nothing beyond the mask's edges is kept. Of a patch, a HEALPix mask keeps the pixels that owe
    nothing to a masked pixel of the sphere.
    """
    if maps.healpix:
        return _on_sphere(kept, mask, maps.healpix, np.arange(maps.healpix.pixels))[None]
    y, x = np.indices(maps.shape)
    wcs = in_bounds(maps.wcs, maps.shape)
    cut_from = sphere_of_patch(maps)
    if mask.healpix and cut_from:
        sphere = Healpix(cut_from.nside, mask.healpix.frame)
        points = sky_vectors(wcs, x, y)
        points = np.tensordot(frame_rotation(wcs, sphere.frame), points, 1)
        near = neighbourhoods(sphere, pixel_at(sphere, points))
        pixels, places = np.unique(near, return_inverse=True)
        near_kept = _on_sphere(kept, mask, sphere, pixels)[places].reshape(near.shape)
        return np.logical_and.reduce(near_kept)
    count = _samples(mask, maps.pixel_size)
    offsets = (np.arange(count) + 0.5) / count - 0.5
    samples = (sky_vectors(wcs, x + dx, y + dy) for dx, dy in product(offsets, offsets))
    return _mostly(kept, mask, samples, wcs)


def _samples(mask: Maps, pixel_size: float | None) -> int:
    """How many samples along the side of a pixel resolve a mask: a power of two."""
    assert mask.pixel_size and pixel_size
    doublings = math.ceil(math.log2(pixel_size / mask.pixel_size) - 0.1)
    return min(2 ** max(doublings, 0), MOST_SAMPLES)


def _on_sphere(kept: np.ndarray, mask: Maps, sphere: Healpix, pixels: np.ndarray) -> np.ndarray:
    """Whether each of some RING indices is mostly kept."""
    count = _samples(mask, sphere.pixel_size)
    first = count**2 * ducc0.healpix.Healpix_Base(sphere.nside, "NEST").ring2nest(pixels)
    finer = ducc0.healpix.Healpix_Base(count * sphere.nside, "NEST")
    samples = (finer.pix2vec(first + child).T for child in range(count**2))
    return _mostly(kept, mask, samples, sphere.frame)


def _mostly(
    kept: np.ndarray, mask: Maps, samples: Iterator[np.ndarray], frame: object
) -> np.ndarray:
    """Where more than half of some sets of unit vectors, (3, ...) in a frame, are kept."""
    rotation = frame_rotation(frame, mask.healpix.frame if mask.healpix else mask.wcs)
    verdicts = (_at(kept, mask, np.tensordot(rotation, points, 1)) for points in samples)
    return np.asarray(sum(np.where(is_kept, 1, -1) for is_kept in verdicts)) > 0


def _at(kept: np.ndarray, mask: Maps, points: np.ndarray) -> np.ndarray:
    """Whether the pixel of the mask under each unit vector is kept."""
    if mask.healpix:
        return kept[0, pixel_at(mask.healpix, np.nan_to_num(points, nan=1))]
    x, y = pixel_position(in_bounds(mask.wcs, mask.shape), *lon_lat(points))
    height, width = mask.shape
    inside = within(mask.shape, y, x)
    columns, rows = np.round(np.nan_to_num([x, y])).astype(int)
    return inside & kept[rows.clip(0, height - 1), columns.clip(0, width - 1)]
