"""Moving flat maps from one grid to another."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dustgen.maps.base import AnyMaps, Gridded, check_memory
from dustgen.maps.frames import is_polarised, over_grid, slopes, spin_rotation, turned
from dustgen.maps.grid import (
    bounding_box,
    in_bounds,
    pixel_lattice,
    wcs_pixel_size,
    within,
    without_sip,
)
from dustgen.maps.noise import SIGMA_PER_FWHM, Noise
from dustgen.maps.projection import Projection, is_plane, pixel_steps
from dustgen.maps.ringing import are_labels


def same_grid(first: Gridded, second: Gridded) -> bool:
    """Whether the pixels coincide, to a hundredth of one. Without a WCS only shapes can tell."""
    if first.shape != second.shape or bool(first.healpix) != bool(second.healpix):
        return False
    if first.healpix and second.healpix:
        return len({first.healpix.frame, second.healpix.frame} - {None}) < 2
    if first.wcs is None or second.wcs is None:
        return True
    if first.wcs.sip is second.wcs.sip and first.wcs.wcs.compare(second.wcs.wcs):
        return True
    height, width = first.shape
    x, y = np.meshgrid(np.linspace(0, width - 1, 5), np.linspace(0, height - 1, 5))
    shifts = np.abs(corresponding_pixels(first, second, x, y) - (x, y))
    return bool(np.isfinite(shifts).any() and np.nanmax(shifts) < 0.01)


def empty_grid(wcs: Any, shape: tuple[int, int]) -> Gridded:
    """Maps with no realisation, which stand for a grid."""
    grid = Gridded()
    grid.data = np.empty((0, 1, 1, *shape))
    grid.wcs, grid.pixel_size, grid.healpix = wcs, wcs_pixel_size(wcs), None
    return grid


def square_grid(maps: Gridded) -> Gridded:
    """A grid over the same sky whose pixels are truly square: the maps themselves, if theirs are.

    Where the WCS only states oblong pixels, it is stretched. Else the projection is changed.
    """
    if maps.wcs is None:
        return maps
    sides = np.linalg.norm(maps.wcs.pixel_scale_matrix, axis=0)
    grid = maps if sides.max() < 1.01 * sides.min() else _stretched(maps, sides.max() / sides)
    projection = Projection.of(grid.wcs, grid.shape)
    if projection is None or projection.is_flat:
        return grid
    own = Projection.of(maps.wcs, maps.shape)
    assert own is not None
    return maps if own.is_flat else empty_grid(*own.conformal_grid())


def _stretched(maps: Gridded, stretch: np.ndarray) -> Gridded:
    """The grid whose pixels are wider by some factors along x and y."""
    wcs = without_sip(maps.wcs).deepcopy()
    wcs.wcs.crpix = (wcs.wcs.crpix - 0.5) / stretch + 0.5
    if wcs.wcs.has_cd() and not wcs.wcs.has_pc():
        wcs.wcs.cd = wcs.wcs.cd * stretch
    else:
        wcs.wcs.pc = wcs.wcs.get_pc() * stretch
    wcs.wcs.set()
    height, width = np.maximum(np.array(maps.shape) / stretch[::-1] + 1e-6, 1).astype(int)
    return empty_grid(wcs, (int(height), int(width)))


def regrid(maps: AnyMaps, grid: Gridded, *, average: bool = True) -> AnyMaps:
    """Maps of surface brightness on the pixels of `grid`, with Q and U turned to its axes.

    With `average`, values are first averaged over the wider pixel, as if it had observed them.
    Else they keep their power at every scale that it resolves. A pixel is valid if most of it was.
    """
    from dustgen.maps.image_sampling import sample_image

    # The coordinates take 250 bytes a pixel, however many maps share them.
    check_memory((*maps.sizes[:3], *grid.shape), 250 / math.prod(maps.sizes[:3]) + 16, "crop them")
    assert maps.pixel_size and grid.pixel_size
    x, y = corresponding_pixels(grid, maps, *pixel_lattice(grid.shape))
    ratios = None if average else spacing_ratios(maps.wcs, maps.shape, grid.pixel_size)
    data = np.empty((*maps.sizes[:3], *grid.shape), maps.data.dtype)
    for index in np.ndindex(maps.sizes[:3]):
        image = maps.data[index]
        if average:
            image = _pixel_average(image, grid.pixel_size / maps.pixel_size)
        data[index] = sample_image(image, y, x, ratios, signed=maps.fields[index[2]] in ("Q", "U"))
    moved = maps.replace(
        data=data,
        wcs=grid.wcs,
        pixel_size=grid.pixel_size,
        periodic=False,
        noise=regridded_noise(maps, grid),
    )
    if not is_polarised(maps) or maps.convention == "unstated":
        return moved

    def rotation(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        along_x, along_y = slopes(partial(corresponding_pixels, grid, maps), x, y)
        return spin_rotation(*(along_x + 1j * along_y))

    return turned(moved, *over_grid(rotation, grid.shape))


def regridded_noise(maps: Gridded, grid: Gridded) -> Noise | None:
    """The noise of some maps once they are on another grid. It keeps its power, rms² × area."""
    assert grid.pixel_size
    if maps.noise is None or maps.noise.depth is None:
        return maps.noise and maps.noise.scaled(true_pixel_size(maps) / grid.pixel_size)
    from dustgen.maps.hits import noise_on

    return noise_on(maps.noise, maps, grid)


def true_pixel_size(maps: Gridded) -> float:
    """The square root of the mean area that a pixel has on the sky, in arcmin."""
    projection = Projection.of(maps.wcs, maps.shape)
    if projection is None or projection.is_flat:
        assert maps.pixel_size
        return maps.pixel_size
    return 60 * math.degrees(math.sqrt(np.abs(np.linalg.det(projection.steps)).mean()))


def spacing_ratios(wcs: Any, shape: tuple[int, int], spacing: float) -> np.ndarray:
    """How many pixels along y and along x span some arcmin, (axis, y, x), to the nearest few."""
    if is_plane(wcs):
        sides = 60 * np.linalg.norm(wcs.pixel_scale_matrix, axis=0)[::-1]
        return np.broadcast_to(spacing / sides[:, None, None], (2, *shape))
    stride = max(1, min(shape) // 128)
    y, x = np.mgrid[: shape[0] : stride, : shape[1] : stride]
    sides = np.linalg.norm(pixel_steps(in_bounds(wcs, shape), x, y), axis=-2)[..., ::-1]
    ratios = np.nan_to_num(math.radians(spacing / 60) / sides.clip(min=1e-30), nan=1)
    rows, columns = (np.arange(side) // stride for side in shape)
    return np.moveaxis(ratios.astype(np.float32), -1, 0)[:, rows[:, None], columns]


def corresponding_pixels(
    source: Gridded, target: Gridded, x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    """The pixel coordinates in `target` of pixels of `source`."""
    from astropy.wcs.utils import pixel_to_pixel

    old, new = (in_bounds(maps.wcs, maps.shape) for maps in (source, target))
    return np.array(pixel_to_pixel(old, new, x, y))


def covered(maps: Gridded, grid: Gridded) -> np.ndarray:
    """The pixels of `grid` that lie within the edges of some maps."""
    x, y = corresponding_pixels(grid, maps, *pixel_lattice(grid.shape))
    return within(maps.shape, y, x)


def trimmed(maps: AnyMaps, wanted: np.ndarray) -> AnyMaps:
    """The smallest rectangle that holds every wanted pixel."""
    window = bounding_box(wanted)
    data, noise = np.ascontiguousarray(maps.data[..., *window]), maps.noise
    if noise and noise.depth is not None:
        noise = replace(noise, depth=noise.depth[window])
    return maps.replace(data=data, wcs=maps.wcs[window], noise=noise)


def _pixel_average(image: np.ndarray, ratio: float) -> np.ndarray:
    """An image smoothed by the Gaussian with the extra variance of a pixel `ratio` times as wide.

    A pixel is valid if most of that Gaussian was.
    """
    if ratio < 1.01 or are_labels(image):
        return image
    import torch

    from dustgen.maps.flat_smoothing import smooth
    from dustgen.maps.image_sampling import filled

    # A square pixel of side w has the variance w² / 12 along each axis.
    fwhm = math.sqrt((ratio**2 - 1) / 12) / SIGMA_PER_FWHM
    mean = smooth(torch.from_numpy(image), fwhm).numpy()
    invalid = np.isnan(image)
    if not invalid.any():
        return mean
    missing = smooth(torch.from_numpy(invalid.astype(np.float32)), fwhm).numpy()
    return np.where(missing > 0.49, np.nan, filled(mean))
