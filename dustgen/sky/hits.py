"""How long a survey observes each pixel: from a hit map, or from an instrument's nominal fields.

Hits here are per unit area, and are 1 where the noise has the instrument's stated depth.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.io.conventions import is_on_sky
from dustgen.io.masks import kept_by, read_mask
from dustgen.maps import Maps
from dustgen.maps.frames import frame_rotation, lon_lat, sky_vectors
from dustgen.maps.grid import in_bounds, pixel_lattice
from dustgen.maps.regrid import same_grid
from dustgen.sky.instruments import Instrument
from dustgen.sky.survey_fields import SurveyField

UNIFORM = "none"
FEWEST_HITS = 1e-4
"""A nominal survey ends where its hits fall below this."""


def read_hits(given: Any, frame: str | None = None) -> Maps | None:
    """A hit map from a file, `Maps` or an array; or None for None and "none"."""
    if given is None or (isinstance(given, str) and given.lower() == UNIFORM):
        return None
    hits = read_mask(given).maps[:]
    if hits.sizes[:3] != (1, 1, 1):
        raise DustgenError(f"the hits are {hits}: give one map, which serves every band")
    if not (hits.data > 0).any():
        raise DustgenError("the hit map is nowhere positive: give one that is where it is observed")
    if frame is None:
        return hits
    if not hits.healpix:
        raise DustgenError("only a HEALPix hit map takes a frame: leave out --hits-frame")
    return hits.replace(healpix=replace(hits.healpix, frame=frame))


def hits_on(hits: Maps, instrument: Instrument, grid: Maps) -> np.ndarray:
    """A hit map on another grid, (y, x). It is 0 where nothing is observed.

    An instrument's depths are those of the deepest pixel, as in the forecasts of the Simons
    Observatory, unless it says that they are the mean over the sky that it sees.
    """
    from dustgen.maps.hits import mean_on, relative_areas

    kept = kept_by(hits, grid, "the hit map")
    counts = np.where(kept_by(hits, hits, "the hit map"), hits.data[0, 0, 0], np.nan).astype(float)
    areas = relative_areas(hits)
    is_mask = np.nanmin(counts) == np.nanmax(counts)
    density = counts if is_mask else counts / areas
    if all(channel.depth_at == "mean" for channel in instrument.channels):
        known = np.isfinite(density * areas)
        density = density / np.average(density[known], weights=areas[known])
    else:
        density = density / np.nanmax(density)
    if is_on_sky(hits) and is_on_sky(grid) and not same_grid(hits, grid):
        density = mean_on(density, hits, grid)
    return _observed(np.where(kept, np.nan_to_num(density), 0))


def survey_of(instrument: Instrument) -> tuple[SurveyField, ...]:
    """The fields of an instrument's nominal survey. It has none if it sees the whole sky evenly."""
    surveys = {channel.survey for channel in instrument.channels}
    if len(surveys) > 1:
        raise DustgenError(
            f"the bands of {instrument.name} survey different skies: give one hit map for all "
            "with --hits FILE, or --hits none for even coverage"
        )
    return surveys.pop()


def nominal_hits(instrument: Instrument, grid: Maps) -> np.ndarray:
    """The hits of an instrument's nominal survey on a grid, (y, x)."""
    from dustgen.maps.sphere_sampling import pixel_centres

    if grid.healpix:
        points = pixel_centres(grid.healpix, np.arange(grid.healpix.pixels)[None])
    else:
        points = sky_vectors(in_bounds(grid.wcs, grid.shape), *pixel_lattice(grid.shape))
    rotation = frame_rotation(grid.healpix.frame if grid.healpix else grid.wcs, "C")
    ra, dec = np.degrees(lon_lat(np.tensordot(rotation, points, 1)))

    hits = np.sum([field.hits_at(ra, dec) for field in survey_of(instrument)], axis=0)
    return _observed(np.where(hits > FEWEST_HITS, hits, 0))


def _observed(hits: np.ndarray) -> np.ndarray:
    if not hits.any():
        raise DustgenError(
            "the survey observes no pixel of the grid: check their frames, or give --hits none"
        )
    return hits.astype(np.float32)
