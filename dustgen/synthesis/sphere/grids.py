"""The pixels on which a sky is laid: HEALPix, or an image in any projection."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.io.files import parse_path
from dustgen.io.masks import kept_by
from dustgen.io.reader import open_input
from dustgen.maps import Healpix, Maps
from dustgen.maps.containers import carried_wcs
from dustgen.maps.frames import frame_of, sky_position, to_pixel_frame, unit_vectors
from dustgen.maps.grid import in_bounds, pixel_lattice
from dustgen.maps.projection import Projection
from dustgen.maps.sphere_sampling import pixel_at, pixel_centres
from dustgen.maps.whole_sky import PIXELS_AT_ONCE
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics

FINEST_REGION = 256
"""The nside at which the region that needs tiles is drawn."""


def grid_of(like: Any) -> Maps:
    """Maps with no realisation on the pixels of some `Maps`, an enmap, or a file's header."""
    shape: tuple[int, ...]
    if isinstance(like, Maps):
        name, healpix, wcs, shape = repr(like), like.healpix, like.wcs, like.shape
    elif carried_wcs(like) is not None:
        name, healpix, wcs, shape = "the array", None, carried_wcs(like), like.shape
    else:
        source = open_input(parse_path(like)).source
        name, healpix, wcs, shape = str(like), source.healpix, source.wcs, source.shape
    if not healpix and Projection.of(wcs, (shape[-2], shape[-1])) is None:
        raise DustgenError(
            f"{name} has no place on the sky: give HEALPix maps, or an image with a celestial WCS"
        )
    return empty_maps(healpix, wcs, shape[-2:])


def empty_maps(healpix: Healpix | None, wcs: Any = None, shape: tuple[int, ...] = ()) -> Maps:
    """Maps with no realisation, which stand for a grid."""
    pixel_size = healpix.pixel_size if healpix else Maps(np.ones((1, 1)), wcs=wcs).pixel_size
    data = np.empty((0, 1, 1, *((1, healpix.pixels) if healpix else shape)), np.float32)
    return Maps(np.ones((1, 1))).replace(data=data, healpix=healpix, wcs=wcs, pixel_size=pixel_size)


def frame_of_grid(maps: Maps) -> str | None:
    """G, C or E, or None where it is not stated."""
    return maps.healpix.frame if maps.healpix else frame_of(maps.wcs)


@dataclass(frozen=True, eq=False)
class Region:
    """A part of the sphere, which is called with unit vectors (..., 3) to say if they lie in it.

    Attributes
    ----------
    sphere, inside
        Its pixels.
    rotation
        The matrix from the frame of the unit vectors to that of the pixels.
    """

    sphere: Healpix
    inside: np.ndarray
    rotation: np.ndarray = field(default_factory=lambda: np.eye(3))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.inside[pixel_at(self.sphere, np.moveaxis(points @ self.rotation.T, -1, 0))]

    def points(self, spacing: float) -> np.ndarray:
        """Unit vectors (point, 3) all over it, which are about so many radians apart."""
        centres = pixel_centres(self.sphere, np.flatnonzero(self.inside))
        cells = Healpix(2 ** max(0, math.ceil(-math.log2(spacing))))
        first_in_cell = np.unique(pixel_at(cells, centres), return_index=True)[1]
        return centres.T[first_in_cell] @ self.rotation


@dataclass(frozen=True, eq=False)
class SkyGrid:
    """The pixels of a sky, and which of them are wanted.

    Attributes
    ----------
    pixels
        `Maps` with no realisation.
    footprint
        `Maps` on any grid, which are positive where the sky is wanted.
    """

    pixels: Maps
    footprint: Maps | None = None

    @cached_property
    def nside(self) -> int:
        """That of the grid, or that whose pixels are as wide as an image's: any number."""
        if self.pixels.healpix:
            return self.pixels.healpix.nside
        projection = Projection.of(self.pixels.wcs, self.pixels.shape)
        assert projection
        return math.ceil(Healpix(1).pixel_size / projection.pixel_size)

    @cached_property
    def kept(self) -> np.ndarray:
        """The pixels, (y, x), that are on the sky and in the footprint."""
        kept = np.ones(self.pixels.shape, bool)
        if not self.pixels.healpix:
            kept = np.isfinite(self._angles).all(-1)
        if self.footprint is not None:
            kept &= kept_by(self.footprint, self.pixels, "the footprint")
        if not kept.any():
            raise DustgenError(
                "the footprint holds no pixel of the grid: give a map that is positive where the "
                "sky is wanted"
            )
        return kept

    @cached_property
    def region(self) -> Region | None:
        """Where the kept pixels lie, or None if that is everywhere."""
        healpix = self.pixels.healpix
        if healpix and self.footprint is None:
            return None
        # Each pixel of a sphere that is twice as coarse holds the centres of several.
        sphere = Healpix(min(max(self.nside // 2, 1), FINEST_REGION))
        inside, kept = np.zeros(sphere.pixels, bool), self.kept.ravel()
        for start in range(0, kept.size, PIXELS_AT_ONCE):
            pixels = start + np.flatnonzero(kept[start : start + PIXELS_AT_ONCE])
            if healpix:
                points = pixel_centres(healpix, pixels)
            else:
                colatitude, longitude = self._angles.reshape(-1, 2)[pixels].T
                points = unit_vectors(longitude, math.pi / 2 - colatitude)
            inside[pixel_at(sphere, points)] = True
        return None if inside.all() else Region(sphere, inside)

    def channels(self, harmonics: ChannelHarmonics, alm: np.ndarray) -> np.ndarray:
        """The values (channel, pixel) of some coefficients at the centres of the kept pixels."""
        if not self.pixels.healpix:
            return harmonics.to_points(alm, self._angles[self.kept])
        values = harmonics.to_healpix(alm, self.nside)
        return values if self.footprint is None else values[:, self.kept[0]]

    def summed(self, harmonics: ChannelHarmonics, values: np.ndarray) -> np.ndarray:
        """Σ value × Y*_ℓm over the kept pixels of an image, which is the adjoint of `channels`."""
        return harmonics.from_points(values, self._angles[self.kept])

    def placed(self, data: np.ndarray, description: Maps) -> Maps:
        """Maps on this grid, from an array whose Q and U are in the COSMO convention."""
        fields, pixels = description.fields, self.pixels
        maps = description.replace(
            data=data,
            healpix=pixels.healpix,
            wcs=pixels.wcs,
            pixel_size=pixels.pixel_size,
            periodic=None if pixels.healpix else False,
            convention="cosmo" if {"Q", "U"} & set(fields) else None,
            # Other programs expect I, Q and U next to one another.
            layout=("field",) * (len(fields) > 1),
            noise=None,
            notes=(),
        )
        # On HEALPix, COSMO is the pixel frame.
        return maps if pixels.healpix else to_pixel_frame(maps)

    def __str__(self) -> str:
        pixels, frame = self.pixels, frame_of_grid(self.pixels) or "unknown"
        if pixels.healpix:
            return f"HEALPix, nside {self.nside}, frame {frame}"
        height, width = pixels.shape
        projection = pixels.wcs.wcs.ctype[0][5:8]
        return f"{projection}, {height}×{width} pixels, frame {frame}, drawn at nside {self.nside}"

    @cached_property
    def _angles(self) -> np.ndarray:
        """(θ, φ) of an image's pixels, (y, x, 2). They are NaN off the sky."""
        wcs = in_bounds(self.pixels.wcs, self.pixels.shape).deepcopy()
        if wcs.wcs.ctype[0][5:8] == "CAR":
            # Rounding in a header can put a row just beyond a pole, or a column beyond 180°.
            wcs.wcs.bounds_check(False, False)
        longitude, latitude = sky_position(wcs, *pixel_lattice(self.pixels.shape))
        colatitude = math.pi / 2 - latitude
        colatitude[abs(latitude) > math.pi / 2 + 1e-6] = np.nan
        angles = np.stack([colatitude.clip(0, math.pi), longitude % (2 * math.pi)], -1)
        # ducc0 0.42 can give wrong values at angles that lie exactly on a line of its own grid.
        return angles * (1 - 1e-10) + 1e-10
