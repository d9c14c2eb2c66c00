"""Weights that are smooth enough for pure B modes, which need W = ∇W = 0 at every edge."""

import math
from dataclasses import replace

import numpy as np
from scipy.ndimage import binary_dilation, distance_transform_edt

from dustgen.errors import DustgenError
from dustgen.maps import Flat, Sphere
from dustgen.maps.cylinder import Cylinder
from dustgen.maps.sphere_masks import clearance, nearest_angles
from dustgen.stats.bandpowers.grids import Grid, is_open

WIDEST, WAVELENGTHS, NARROWEST = 10.0, 0.85, 8.0
"""A taper spans this many wavelengths of the lowest multipole, but at most `WIDEST` degrees and at
least `NARROWEST` pixels."""
SMOOTHING, LEAST_SMOOTHING, MARGIN = 1 / 16, 0.8, 2.5
"""The σ of the last smoothing over the taper's width; its least value in pixels; and how many σ
from an edge the taper starts."""
ROUGHEST = 0.5
"""Weights count as apodised if ∫(∇²W)² / ∫(∇W)² is less than this, in pixels."""


def is_apodised(weights: np.ndarray, geometry: Grid) -> bool:
    """Whether weights (y, x) are smooth from pixel to pixel, across the edges of a map too."""
    is_uniform = np.ptp(weights) == 0 and not is_open(geometry)
    return is_uniform or roughness(weights, geometry) < ROUGHEST


def roughness(weights: np.ndarray, geometry: Grid) -> float:
    """∫(∇²W)² / ∫(∇W)², which is (π / n)² for a cosine over n pixels, and about 3 for a step."""
    if isinstance(geometry, Flat) and not geometry.periodic:
        weights = np.pad(weights, 8)
        geometry = replace(geometry, shape=weights.shape)
    power = (
        geometry.count
        * np.abs(geometry.to_modes(weights - (not is_open(geometry)) * weights.mean())) ** 2
    )
    k = geometry.multipoles().numpy() / geometry.ell_per_k
    return float(power @ k**4 / (power @ k**2))


def apodised(
    weights: np.ndarray, geometry: Grid, lowest: float, degrees: float | None = None
) -> tuple[np.ndarray, float]:
    """Weights that are tapered towards every pixel that has none, and the taper's width in degrees.

    Unless that is given, it suits multipoles from `lowest`, and narrows where holes or edges would
    leave under a quarter of the field with its full weight.
    """
    kept = weights > 0
    if isinstance(geometry, Sphere):
        # The few pixels of the rings at HEALPix's poles alias E into B, so they count as holes.
        kept[0, :4] = kept[0, -4:] = False
    pixel = math.degrees(1 / geometry.ell_per_k)
    widest = degrees or min(WIDEST, WAVELENGTHS * 360 / max(lowest, 1))
    # HEALPix's sums are less exact than those of a square grid, and need smoother weights.
    is_doubled = isinstance(geometry, Sphere) and degrees is None
    width = max(widest / pixel, NARROWEST * (1 + is_doubled))
    distance = _distance(kept, geometry, width)
    if degrees is None:
        width = max(min(width, float(np.quantile(distance[kept], 0.75))), NARROWEST)

    sigma = max(SMOOTHING * width, LEAST_SMOOTHING)
    rise = ((distance - MARGIN * sigma) / (width - MARGIN * sigma)).clip(0, 1)
    if rise.max() < 0.5:
        raise DustgenError(
            f"no pixel is {width / 2:.0f} pixels from a hole or an edge, which leaves no room to "
            "apodise: give a larger field, fill the smallest holes, or set apodise to 0"
        )
    tapered = weights * (rise - np.sin(2 * math.pi * rise) / (2 * math.pi))

    # This evens out the steps of a map of hits, and the creases of the distance.
    return np.where(kept, blurred(tapered, geometry, sigma).clip(0), 0), width * pixel


def blurred(values: np.ndarray, geometry: Grid, sigma: float) -> np.ndarray:
    """A map (y, x), smoothed by a Gaussian whose σ is in pixels."""
    k = geometry.multipoles().numpy() / geometry.ell_per_k
    level = (not is_open(geometry)) * values.min()
    modes = geometry.to_modes(values - level) * np.exp(-((k * sigma) ** 2) / 2)
    return level + geometry.to_pixels(modes)


def _distance(kept: np.ndarray, geometry: Grid, reach: float) -> np.ndarray:
    """How many pixels each pixel is from the nearest that is not kept, up to `reach`."""
    if kept.all() and not is_open(geometry):
        return np.full(kept.shape, reach)
    if isinstance(geometry, Flat):
        pad = math.ceil(reach) if geometry.periodic else 1
        padded = np.pad(kept, pad, "wrap") if geometry.periodic else np.pad(kept, pad)
        return distance_transform_edt(padded)[pad:-pad, pad:-pad].clip(max=reach)
    if isinstance(geometry, Sphere):
        return clearance(kept, reach, error=0)

    angles = nearest_angles(*_points_of_rings(kept, geometry), reach / geometry.ell_per_k)
    distance = np.zeros(kept.shape)
    distance[kept] = angles * geometry.ell_per_k
    return distance.clip(max=reach)


def _points_of_rings(kept: np.ndarray, grid: Cylinder) -> tuple[np.ndarray, np.ndarray]:
    """The unit vectors of the kept pixels, and of the others beside them, also off the image."""
    rows, columns = np.nonzero(kept)
    rings = grid.on_rings(kept).reshape(-1, grid.ring)
    near = binary_dilation(rings) | np.roll(rings, 1, 1) | np.roll(rings, -1, 1)
    shore_rows, shore_columns = np.nonzero(near & ~rings)
    beyond = np.meshgrid(grid.beside_rows(), np.arange(grid.shape[1]))
    shore = [
        grid.points(grid.theta[shore_rows], shore_columns),
        grid.points(*beyond).reshape(-1, 3),
    ]
    return grid.points(grid.theta[rows], columns), np.concatenate(shore)
