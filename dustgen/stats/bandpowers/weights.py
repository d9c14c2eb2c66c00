"""The user's mask or map of hits, as weights on the grid of some maps."""

from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.io.masks import DEEPEST_RIPPLE, kept_by, read_mask
from dustgen.maps import Maps
from dustgen.maps.coverage import values_under
from dustgen.maps.regrid import same_grid
from dustgen.maps.true_pixels import on_true_pixels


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
