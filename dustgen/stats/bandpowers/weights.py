"""Masks, hits and holes as weights on the grid of some maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.io.masks import DEEPEST_RIPPLE, kept_by, read_mask
from dustgen.maps import Maps
from dustgen.maps.blanks import mask_blanks
from dustgen.maps.hits import mean_on
from dustgen.maps.regrid import same_grid
from dustgen.stats.bandpowers.apodisation import blurred
from dustgen.stats.bandpowers.grids import Grid, measurable, pixel_areas

DEPTH_SMOOTHING = 2.0
"""The σ in pixels over which the variance of the noise is averaged."""
RIM, LOUDEST_RIM = 2.0, 0.3
"""The percentage of the pixels with the least weight that counts as the rim, and the most that
weight × variance may be there, over its mean, under weights that are apodised."""


def weights_on(mask: Any, maps: Maps, given: Maps) -> np.ndarray:
    """The values (y, x) of a mask at the pixels of `maps`, which is `measurable(given)`.

    The mask is a file, `Maps` or an array. One with a place on the sky may have any grid and frame.
    """
    part = read_mask(mask)
    own = part.maps[:]
    own = own if own.original is None else own.original
    if own.sizes[:3] != (1, 1, 1):
        raise DustgenError(f"{part.origin} is {own!r}: give one map, for all bands and fields")
    values = np.nan_to_num(own.data)
    if not values.max() > 0 or values.min() < -DEEPEST_RIPPLE * values.max():
        raise DustgenError(
            f"{part.origin} runs from {values.min():g} to {values.max():g}: give weights that are "
            "0 where the maps are to be left out, and positive elsewhere"
        )
    own = own.replace(data=values, units=(None,))
    first = given if given.original is None else given.original
    if own.wcs is None and first.wcs is not None and own.shape == first.shape:
        own = own.replace(wcs=first.wcs, pixel_size=first.pixel_size)

    kept = kept_by(own, maps, part.origin)
    values = own.data[0, 0, 0]
    if not same_grid(own, maps):
        values = kept if is_binary(values) else np.nan_to_num(mean_on(values, own, maps))
    return np.where(kept, values, 0).astype(float).clip(0)


def is_binary(weights: np.ndarray) -> bool:
    """Whether all the weights that are not 0 are equal."""
    return bool(((weights == 0) | (weights == weights.max())).all())


def with_hits(weights: np.ndarray, depth: np.ndarray, grid: Grid) -> np.ndarray:
    """The weights times the hits in a unit of area, for noise of some relative rms per pixel."""
    return weights * np.nan_to_num(1 / (depth.astype(float) ** 2 * pixel_areas(grid)), posinf=0)


def valid_pixels(splits: Sequence[Maps]) -> np.ndarray:
    """Those of `measurable` maps, (y, x), that are valid in every realisation of every split.

    Zeros that stand for missing data are invalid, in an array as in a file.
    """
    first = measurable(splits[0][0])
    valid = mask_blanks(first).valid if (first.data == 0).any() else first.valid
    for index in range(len(splits[0])):
        for split in splits:
            valid = valid & measurable(split[index]).valid
    return valid


def split_variance(difference: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """A noisy map (y, x) of the relative variance, from two splits' difference (..., y, x)."""
    squares = np.where(kept, difference, 0).astype(float).reshape(-1, *kept.shape) ** 2
    return (squares / squares.mean((1, 2), keepdims=True).clip(1e-300)).mean(0)


def measured_depth(variance: np.ndarray, kept: np.ndarray, grid: Grid) -> np.ndarray:
    """The relative rms (y, x) of the noise, from its `split_variance`."""
    # The variance of a shallow rim is so high that only its logarithm can be smoothed.
    log = np.log(variance.clip(1e-12)) * kept
    cover = blurred(kept.astype(float), grid, DEPTH_SMOOTHING).clip(0.01)
    depth = np.exp((blurred(log, grid, DEPTH_SMOOTHING) / cover).clip(-30, 30) / 2)
    return np.where(kept, depth, np.nan).astype(np.float32)


def has_loud_rim(weights: np.ndarray, variance: np.ndarray) -> bool:
    """Whether the weights fall to 0 no faster than the noise rises, as raw hits do.

    However smooth they are, pure B would then take much of its noise from a few shallow pixels.
    """
    kept = weights > 0
    weights, loudness = weights[kept], weights[kept] * variance[kept]
    rim = weights <= np.percentile(weights, RIM)
    return bool(not kept.all() and loudness[rim].mean() > LOUDEST_RIM * loudness.mean())
