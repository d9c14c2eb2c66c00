"""The user's mask or map of hits, as weights on the grid of some maps."""

from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.io.masks import DEEPEST_RIPPLE, kept_by, read_mask
from dustgen.maps import Flat, Maps, Sphere
from dustgen.maps.coverage import values_under
from dustgen.maps.regrid import same_grid
from dustgen.maps.true_pixels import on_true_pixels
from dustgen.stats.bandpowers.apodisation import blurred

DEPTH_SMOOTHING = 3.0
"""The σ in pixels over which the variance of the noise is averaged."""


def weights_on(mask: Any, maps: Maps, given: Maps) -> np.ndarray:
    """The values (y, x) of a mask at the pixels of `maps`, which are `given` on true pixels.

    The mask is a file, `Maps` or an array. One with a place on the sky may have any grid and frame.
    """
    part = read_mask(mask)
    own = part.maps
    if own.sizes[:3] != (1, 1, 1):
        raise DustgenError(f"{part.origin} is {own!r}: give one map, for all bands and fields")
    values = np.nan_to_num(own.data)
    if not values.max() > 0 or values.min() < -DEEPEST_RIPPLE * values.max():
        raise DustgenError(
            f"{part.origin} runs from {values.min():g} to {values.max():g}: give weights that are "
            "0 where the maps are to be left out, and positive elsewhere"
        )
    own = own.replace(data=values, units=(None,))
    if own.wcs is None and given.wcs is not None and own.shape == given.shape:
        own = own.replace(wcs=given.wcs, pixel_size=given.pixel_size)
    if not same_grid(own, maps):
        own = on_true_pixels(own)

    kept = kept_by(own, maps, part.origin)
    values = own.data[0, 0, 0]
    if not same_grid(own, maps):
        is_binary = np.ptp(values[values > 0]) == 0
        values = kept if is_binary else values_under(values, own, maps)
    return np.where(kept, np.nan_to_num(values), 0).astype(float).clip(0)


def measured_depth(difference: np.ndarray, kept: np.ndarray, geometry: Flat | Sphere) -> np.ndarray:
    """The relative rms (y, x) of the noise, from two splits' difference (band, field, y, x)."""
    squares = np.where(kept, difference, 0).astype(float) ** 2
    typical = squares.mean((-2, -1), keepdims=True).clip(1e-300)
    variance = blurred((squares / typical).mean((0, 1)), geometry, DEPTH_SMOOTHING)
    cover = blurred(kept.astype(float), geometry, DEPTH_SMOOTHING)
    return np.where(kept, np.sqrt(variance.clip(0) / cover.clip(0.01) * kept.mean()), np.nan)
