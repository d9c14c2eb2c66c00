"""The pixels of a survey, and the way to them from harmonic coefficients."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from dustgen.errors import DustgenError
from dustgen.galaxy.galaxy import sky_grid
from dustgen.maps import Healpix, Maps
from dustgen.maps.hits import relative_areas
from dustgen.maps.noise import gaussian_beam
from dustgen.maps.true_pixels import is_wide
from dustgen.sky.hits import hits_on, nominal_hits, read_hits, survey_of
from dustgen.sky.instruments import Instrument
from dustgen.sky.settings import ObservationSettings
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.grids import SkyGrid, empty_maps, frame_of_grid, grid_of

ROWS = {"I": 0, "Q": 1, "U": 2, "E": 1, "B": 2}
"""The coefficients of a sky have three rows, T, E and B. This is where each field lies."""
FAINTEST_BEAM = 1e-8
"""Below this, a beam leaves nothing that single precision could hold."""


@dataclass(frozen=True, eq=False)
class SurveyPixels:
    """A grid on the sphere, and how long each pixel is observed.

    Attributes
    ----------
    grid
        Its `kept` pixels are those that are observed.
    hits
        Per unit area, (y, x), which are 1 at the instrument's stated depth; or None if even.
    """

    grid: SkyGrid
    hits: np.ndarray | None = None

    @classmethod
    def of(cls, instrument: Instrument, settings: ObservationSettings, dust: Any) -> Self:
        """The pixels that some settings ask for. By default they are those of `Maps` of dust."""
        given = read_hits(settings.hits, settings.hits_frame)
        nside, like = settings.nside, settings.like
        if isinstance(dust, Maps) and nside is None and like is None:
            pixels = grid_of(dust)
        else:
            pixels = sky_grid(nside, like, None, None).pixels
        is_nominal = settings.hits is None and is_wide(pixels) and bool(survey_of(instrument))
        frame: str | None = "C" if is_nominal else None
        if given is not None:
            frame = _frame_of_hits(given, dust)
        if isinstance(dust, Maps):
            # Dust that states no frame is Galactic, wherever that matters.
            frame = frame_of_grid(dust) or (frame and "G")
        elif given is None:
            frame = frame or "G"
        if pixels.healpix and (like is None or frame_of_grid(grid_of(like)) is None):
            pixels = empty_maps(Healpix(pixels.healpix.nside, frame))

        if is_nominal:
            hits = nominal_hits(instrument, pixels)
        elif given is not None:
            hits = hits_on(given, instrument, pixels)
        else:
            return cls(SkyGrid(pixels))
        footprint = pixels.replace(data=hits[None, None, None])
        return cls(SkyGrid(pixels, footprint), hits)

    @property
    def frame(self) -> str | None:
        """G, C or E, or None where it is not stated."""
        return frame_of_grid(self.grid.pixels)

    @cached_property
    def harmonics(self) -> ChannelHarmonics:
        """The transforms of T, E and B, up to the band limit of 3 nside − 1."""
        return stokes_harmonics(3 * self.grid.nside - 1)

    @cached_property
    def areas(self) -> np.ndarray:
        """Of the pixels, (y, x), over the square of the grid's `pixel_size`."""
        areas = relative_areas(self.grid.pixels)
        # A row on a pole has no area, and is given the noise of the next.
        return np.nan_to_num(areas, nan=np.nanmin(areas))

    @cached_property
    def depth(self) -> np.ndarray | None:
        """The `Noise.depth` of the survey."""
        if self.hits is None and np.ptp(self.areas) == 0:
            return None
        counts = self.areas * (1.0 if self.hits is None else self.hits)
        return (np.where(self.grid.kept, counts, np.nan) ** -0.5).astype(np.float32)

    def beam(self, fwhm: float) -> np.ndarray:
        """The b_ℓ of T, E and B, (3, ℓ), for a FWHM in arcmin."""
        ell, spin = np.arange(self.harmonics.lmax + 1), np.array([[0], [2], [2]])
        beam = gaussian_beam(fwhm, ell, spin)
        return beam * (beam > FAINTEST_BEAM)

    def values(self, alm: np.ndarray, transfer: np.ndarray, fields: tuple[str, ...]) -> np.ndarray:
        """Fields at the observed pixels, (field, pixel), with Q and U in COSMO.

        The coefficients are multiplied by a `transfer`, (..., ℓ). Where it ends in zeros, they cost
        nothing.
        """
        alm = self.harmonics.filtered(alm, transfer)
        lmax = int(np.nonzero(transfer)[-1].max(initial=2))
        if lmax < self.harmonics.lmax:
            alm = alm[:, self.harmonics.ell <= lmax]
        by_field = {}
        if {"Q", "U"} & set(fields):
            pair = self.grid.channels(ChannelHarmonics(lmax, 2, ((0, 1),)), alm[1:])
            by_field = dict(zip("QU", pair, strict=True))
        for field in set(fields) - {"Q", "U"}:
            by_field[field] = self.grid.channels(ChannelHarmonics(lmax, 1), alm[[ROWS[field]]])[0]
        return np.stack([by_field[field] for field in fields])

    def placed(self, values: np.ndarray, fields: tuple[str, ...]) -> np.ndarray:
        """Values (band, field, pixel) as the maps (band, field, y, x) that `Maps` hold."""
        maps = np.full((*values.shape[:2], self.grid.kept.size), np.nan, np.float32)
        maps[..., self._observed] = values
        maps = maps.reshape(1, *values.shape[:2], *self.grid.pixels.shape)
        return self.grid.placed(maps, self.grid.pixels.replace(fields=fields)).data[0]

    @cached_property
    def _observed(self) -> np.ndarray | slice:
        return slice(None) if self.grid.kept.all() else np.flatnonzero(self.grid.kept)


def stokes_harmonics(lmax: int, grid_lmax: int = 0) -> ChannelHarmonics:
    """The transforms between I, Q and U and the coefficients of T, E and B."""
    return ChannelHarmonics(lmax, 3, ((1, 2),), grid_lmax)


def _frame_of_hits(hits: Maps, dust: Any) -> str | None:
    """That which a hit map states. The Galaxy cannot be laid under one that states none."""
    frame = frame_of_grid(hits) if hits.healpix or hits.wcs is not None else None
    if frame is None and hits.healpix and not isinstance(dust, Maps | str):
        raise DustgenError(
            "the hit map states no frame, so its place in the Galaxy is unknown: give --hits-frame "
            "C, G or E"
        )
    return frame
