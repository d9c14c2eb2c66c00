"""Maps that were raised from a coarser grid, and so hold no sky at their own pixel scale."""

import math
from itertools import chain, product

import ducc0
import numpy as np
import scipy
from numpy.typing import ArrayLike

from dustgen.maps.core import Maps
from dustgen.maps.frames import frame_of, frame_rotation, sky_vectors
from dustgen.maps.grid import Healpix
from dustgen.maps.projection import is_plane

WINDOW = 256
"""The side of the part of a map that is examined."""
FEWEST_CELLS = 8
"""Coarse pixels along a side, below which no grid is told from chance."""
RANK_GAP = 30
"""The ratio of successive singular values that marks the rank of an image."""
LEAST_IMPRINT = 0.06
"""The least correlation of the roughness of a map with a HEALPix lattice that counts."""
LEAST_SIGNIFICANCE = 3.5
"""The least ratio of that correlation to those with rotated lattices, which are chance."""
_FINEST_NSIDE = 2**20

Limit = tuple[float, str]
"""The highest wavenumber that holds sky, in radians per pixel, and the reason in words."""


def coarser_grids(maps: Maps) -> list[Limit]:
    """The Nyquist wavenumber of each coarser grid that a channel was raised from, and a reason."""
    channels = maps[0].data.reshape(-1, *maps.shape)
    window = _fullest_window(np.isfinite(channels).all(0))
    images = channels[(slice(None), *window)].astype(float)
    limits = []
    for image in images:
        ratio = _zoom(image)
        if ratio:
            reason = f"the map was raised from pixels {ratio:.2g} times as wide"
            limits.append((math.pi / ratio, reason))
    if limits or not maps.pixel_size:
        return limits

    nside = _healpix_imprint(maps, window, images)
    if nside is None:
        return []
    ratio = Healpix(nside).pixel_size / maps.pixel_size
    return [(math.pi / ratio, f"the map was raised from nside {nside}")]


def _fullest_window(valid: np.ndarray) -> tuple[slice, slice]:
    """The window with the most valid pixels, and of those the nearest to the centre."""
    choices = []
    for side in valid.shape:
        spare = max(side - WINDOW, 0)
        # Nine places, in order of their distance from the centre.
        starts = dict.fromkeys(spare * eighths // 8 for eighths in (4, 3, 5, 2, 6, 1, 7, 0, 8))
        choices.append([slice(start, min(start + WINDOW, side)) for start in starts])
    rows, columns = choices
    return max(product(rows, columns), key=lambda window: np.count_nonzero(valid[window]))


def _zoom(image: np.ndarray) -> float | None:
    """The factor by which an image was enlarged along its axes, if it was.

    Repeating pixels and every usual interpolation make each row a blend of fewer coarse rows, and
    each column likewise. So the rank of the image is the side of the coarse one, whatever smoothing
    came after. A sky that is merely smooth has singular values that fall with no gap.
    """
    image = _complete_part(image)
    side = min(image.shape)
    if side < 2 * FEWEST_CELLS:
        return None
    ranks = [rank for rank in _ranks(image[:side, :side]) if FEWEST_CELLS <= rank < 0.8 * side]
    if not ranks:
        return None
    # A map that is tiled, mirrored or partly blank has a low rank too, but not in every part.
    third = side // 3
    for part in (image[:third, :third], image[-third:, -third:]):
        if not (np.abs(_ranks(part) - ranks[0] / 3) <= 4).any():
            return None
    return side / int(ranks[0])


def _ranks(square: np.ndarray) -> np.ndarray:
    """The numbers of singular values after which they drop abruptly."""
    singular = np.linalg.svd(square, compute_uv=False)
    # Rounding to single precision puts a floor under them.
    singular = singular.clip(min=max(1e-9 * singular[0], 1e-300))
    return 1 + np.flatnonzero(singular[:-1] > RANK_GAP * singular[1:])


def _complete_part(image: np.ndarray) -> np.ndarray:
    """The widest square of an image that has no invalid pixel."""
    valid = np.isfinite(image)
    if valid.all():
        return image
    clearance = scipy.ndimage.distance_transform_cdt(np.pad(valid, 1))[1:-1, 1:-1]
    y, x = np.unravel_index(clearance.argmax(), image.shape)
    reach = clearance[y, x] - 1
    return image[y - reach : y + reach + 1, x - reach : x + reach + 1]


def _healpix_imprint(maps: Maps, window: tuple[slice, slice], images: np.ndarray) -> int | None:
    """The lowest nside whose pixels show in some images, which are a window of the maps.

    Blocks have steps at their edges, and interpolation has kinks at their centres. Either way the
    roughness of the image depends on the place within a HEALPix pixel, as that of no sky does.
    """
    if maps.wcs is None or is_plane(maps.wcs) or min(images.shape[1:]) < 2 * FEWEST_CELLS:
        return None
    assert maps.pixel_size
    # A HEALPix pixel must be clearly wider than the map's, and fit four times into the window.
    narrowest, widest = 1.4, min(images.shape[1:]) / 4
    ratios = {2**order: Healpix(2**order).pixel_size / maps.pixel_size for order in range(2, 14)}
    nsides = [nside for nside, ratio in ratios.items() if narrowest < ratio < widest]
    if not nsides:
        return None
    derivatives = chain.from_iterable(map(_derivatives, images))
    roughness = np.array([_standardised(size) for size in derivatives], np.float32)

    y, x = np.mgrid[window][:, 1:-2, 1:-2].reshape(2, -1)
    points = np.nan_to_num(sky_vectors(maps.wcs, x, y), nan=1)
    finest = ducc0.healpix.Healpix_Base(_FINEST_NSIDE, "NEST")
    found = []
    # The coarse map may have been Galactic, equatorial or ecliptic.
    frames = "GCE" if frame_of(maps.wcs) else [None]
    for frame in frames:
        pixels = finest.vec2pix((frame_rotation(maps.wcs, frame) @ points).T)
        # Where each pixel lies within its face of the HEALPix grid, from 0 to 1 along each side.
        places = finest.pix2xyf(pixels)[:, :2] / _FINEST_NSIDE
        found += [nside for nside in nsides if _follows_lattice(roughness, places * nside)]
    return min(found, default=None)


def _follows_lattice(roughness: np.ndarray, places: np.ndarray) -> bool:
    """Whether any roughness, (map, pixel), has a period of 1 in lattice coordinates, (pixel, 2)."""

    def correlations(directions: ArrayLike) -> np.ndarray:
        phases = (2 * np.pi * (places @ directions % 1)).astype(np.float32)
        return np.hypot(roughness @ np.cos(phases), roughness @ np.sin(phases)) / len(places)

    # Blocks show along both sides of a pixel, and healpy's interpolation across the rings.
    along_x, along_y, across_rings = correlations([[1, 0, 1], [0, 1, 1]]).T
    imprint = np.maximum(np.minimum(along_x, along_y), across_rings / 1.5)
    if imprint.max() < LEAST_IMPRINT:
        return False
    angles = np.radians([20, 30, 40, 50, 60, 70, 110, 120, 130, 140, 150, 160])
    chance = np.sqrt(np.mean(correlations([np.cos(angles), np.sin(angles)]) ** 2, axis=1))
    return bool((imprint > np.maximum(LEAST_IMPRINT, LEAST_SIGNIFICANCE * chance)).any())


def _derivatives(image: np.ndarray) -> list[np.ndarray]:
    """The sizes of the first three derivatives, without the edges."""

    def gradient(values: np.ndarray) -> np.ndarray:
        return np.hypot(values[1:, 1:] - values[:-1, :-1], values[1:, :-1] - values[:-1, 1:])

    laplacian = scipy.ndimage.laplace(image)[1:-1, 1:-1]
    return [gradient(image[1:-1, 1:-1]), np.abs(laplacian[:-1, :-1]), gradient(laplacian)]


def _standardised(size: np.ndarray) -> np.ndarray:
    """A derivative's size over its local mean, flattened, with mean 0 and variance 1."""
    valid = np.isfinite(size)
    size = np.where(valid, size, 0)
    total, count = scipy.ndimage.uniform_filter([size, valid.astype(float)], (0, 33, 33))
    # The ratio is capped, so that bright sources count for no more than the sky around them.
    ratio = np.divide(size * count, total, out=np.zeros_like(size), where=total > 0).clip(0, 3)
    ratio = np.where(valid, ratio - ratio.sum() / max(valid.sum(), 1), 0).ravel()
    return ratio / max(ratio.std(), 1e-3)
