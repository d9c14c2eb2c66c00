"""What bandpowers need to know of the three kinds of grid."""

import math

import numpy as np

from dustgen.maps import Flat, Maps, Sphere, geometry_of
from dustgen.maps.cylinder import Cylinder
from dustgen.maps.domain import SEAM_LIMIT
from dustgen.maps.pixel_window import pixel_window as healpix_window
from dustgen.maps.projection import Projection
from dustgen.maps.true_pixels import on_true_pixels

Grid = Flat | Sphere | Cylinder

FINEST_RINGS = 2.0
"""In arcmin. A CAR field with finer pixels is laid on a plane, unless it is too wide for one."""
SEAM_CONTRAST = 1.5 * SEAM_LIMIT
"""A seam shows if pixels half a map apart differ by this many times as much as neighbours do."""


def measurable(maps: Maps) -> Maps:
    """The maps on pixels that have a transform: those of CAR as they came, or else true ones.

    Resampling would damp the finer scales, and turn a little E into B.
    """
    original = maps.original
    if original is not None and original.sizes[:3] == maps.sizes[:3]:
        grid = ("data", "wcs", "healpix", "pixel_size", "periodic", "noise")
        restored = maps.replace(**{name: getattr(original, name) for name in grid})
        if _rings_of(restored):
            return restored
    return maps if _rings_of(maps) else on_true_pixels(maps)


def grid_of(maps: Maps) -> Grid:
    """That of `measurable` maps."""
    if rings := _rings_of(maps):
        return rings
    if maps.periodic is None and not maps.healpix and not _would_show_a_seam(maps):
        maps = maps.replace(periodic=False)
    return geometry_of(maps)


def _would_show_a_seam(maps: Maps) -> bool:
    """Whether some map is so smooth that it shows whether its edges join.

    Noise or a white spectrum hides a seam, which would still turn E into B.
    """

    def is_smooth(image: np.ndarray) -> bool:
        near, far = (np.abs(image[lag:] - image[:-lag]) for lag in (1, len(image) // 2))
        near, far = near[np.isfinite(near)], far[np.isfinite(far)]
        return bool(near.size and far.size and far.mean() > SEAM_CONTRAST * near.mean())

    images = maps[0].data.reshape(-1, *maps.shape)
    return min(maps.shape) > 1 and any(is_smooth(x) and is_smooth(x.T) for x in images)


def _rings_of(maps: Maps) -> Cylinder | None:
    cylinder = Cylinder.of(maps)
    projection = cylinder and Projection.of(maps.wcs, maps.shape)
    if not projection or projection.is_flat or any("/pixel" in str(unit) for unit in maps.units):
        return None
    return cylinder if projection.is_sphere or projection.pixel_size >= FINEST_RINGS else None


def pixel_areas(grid: Grid) -> np.ndarray:
    """In steradians, (y, 1)."""
    if isinstance(grid, Cylinder):
        return grid.areas
    return np.full((grid.shape[0], 1), grid.ell_per_k**-2)


def effective_area(grid: Grid, weights: np.ndarray) -> float:
    """The steradians of even weight that give the same variance, (∫W²)² / ∫W⁴."""
    squares, areas = weights**2, pixel_areas(grid)
    return float((squares * areas).sum() ** 2 / (squares**2 * areas).sum())


def is_open(grid: Grid) -> bool:
    """Whether the sky goes on beyond the edges of the grid."""
    if isinstance(grid, Cylinder):
        return not grid.is_whole
    return isinstance(grid, Flat) and not grid.periodic


def pixel_window(grid: Grid, weights: np.ndarray, ell: np.ndarray) -> np.ndarray:
    """The rms factor on modes of some multipoles, from averaging over a pixel.

    A rectangle has sinc(kx / 2) sinc(ky / 2). Those of CAR narrow towards the poles.
    """
    if isinstance(grid, Sphere):
        return healpix_window(grid.nside, grid.lmax)
    height = width = 1 / grid.ell_per_k
    if isinstance(grid, Cylinder):
        share = (weights**2 * grid.areas).sum(1)
        narrowing = math.sqrt(np.average(np.sin(grid.theta) ** 2, weights=share))
        height, width = grid.step, 2 * math.pi / grid.ring * narrowing
    angles = (np.arange(16)[:, None] + 0.5) * math.pi / 32
    cycles = ell / (2 * math.pi)
    window = np.sinc(cycles * width * np.cos(angles)) * np.sinc(cycles * height * np.sin(angles))
    return np.sqrt((window**2).mean(0))
