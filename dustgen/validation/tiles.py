"""Square tiles of one size, cut side by side from whole skies and from flat maps."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from dustgen.errors import DustgenError
from dustgen.maps import Healpix, Maps
from dustgen.maps.domain import Domain
from dustgen.maps.frames import frame_rotation, is_polarised, stokes_indices
from dustgen.maps.geometry import Flat
from dustgen.maps.grid import bounding_box
from dustgen.maps.sphere_sampling import pixel_at, sample_sphere
from dustgen.synthesis.sphere.tiling import TileShape, Tiling, tile_frames
from dustgen.validation.plan import SMALLEST_SIDE

WIDEST = math.radians(54.3)
"""Fourteen such tiles have the area of the sphere."""
LEAST_SHARE = 0.3
"""Of a tile's pixels that must be valid."""
LEAST_COVER = 0.6
"""Tiles shrink until they hold this share of the valid sky."""
MOST_TILES = 64


@dataclass(frozen=True)
class SkyTiles:
    """Stereographic tiles that lie on the valid part of a sphere.

    Attributes
    ----------
    frames
        (tile, 3, 3): the unit vectors along x, along y and to the centre. The fullest comes first.
    side, pixel
        Of each tile, in pixels; and the mean width of a pixel, in radians.
    frame
        The coordinates in which the tiles are placed: "G", "C", "E" or None.
    """

    frames: np.ndarray
    side: int
    pixel: float
    frame: str | None

    @classmethod
    def covering(cls, valid: np.ndarray, sphere: Healpix, pixel: float, longest: float) -> Self:
        """The widest tiles, of at most `longest` pixels, that suit a mask (pixel,)."""
        width, found = min(WIDEST, longest * pixel), None
        while width / pixel >= SMALLEST_SIDE * (1.5 if found else 1):
            # The tiles of synthesis overlap: those half again as wide have the right spacing.
            frames = tile_frames(TileShape(100, 1.5 * width / 100))
            side = min(round(width / pixel), round(math.sqrt(4 * math.pi / len(frames)) / pixel))
            steps = np.linspace(-0.5, 0.5, 12) * side * pixel
            x, y = np.meshgrid(steps, steps)
            points = np.stack([x, y, 1 - (x**2 + y**2) / 4], -1).reshape(-1, 3) @ frames
            shares = valid[pixel_at(sphere, np.moveaxis(points, -1, 0))].mean(1)
            kept = np.flatnonzero(shares >= LEAST_SHARE)
            if len(kept) and side >= SMALLEST_SIDE:
                spread = kept[:: math.ceil(len(kept) / MOST_TILES)]
                fullest_first = spread[np.argsort(-shares[spread].round(1), kind="stable")]
                found = cls(frames[fullest_first], side, pixel, sphere.frame)
                if shares[kept].sum() / len(frames) >= LEAST_COVER * valid.mean():
                    break
            width /= math.sqrt(2)
        if found is None:
            raise DustgenError(
                f"the valid sky has no room for a tile of {SMALLEST_SIDE}² pixels of "
                f"{math.degrees(pixel) * 60:.3g}′: use more sky, or finer pixels"
            )
        return found

    def cut(self, sky: Maps) -> np.ndarray:
        """The tiles (tile, band, field, y, x) of one sky, with Q and U on their own axes."""
        assert sky.healpix
        # A sky with finer pixels than the tiles' is sampled finely and filtered, lest it alias.
        finer = math.ceil(self.pixel / math.radians(sky.healpix.pixel_size / 60) / 1.2)
        side = self.side * finer
        # The mean of D = 1 + (x² + y²)/4, by which the projection magnifies.
        magnification = 1 + (self.side * self.pixel) ** 2 / 24
        shape = TileShape(side, self.pixel / finer * magnification)
        square = (slice(shape.blend // 2, shape.blend // 2 + side),) * 2
        frames = self.frames @ frame_rotation(self.frame, sky.healpix.frame).T
        tiling = Tiling(shape, frames, torch.device("cpu"))

        values = sky.data.reshape(-1, sky.healpix.pixels)
        rows = np.arange(len(values)).reshape(sky.sizes[1:3])
        stokes = rows[:, stokes_indices(sky)].tolist() if is_polarised(sky) else []
        to_iau = np.ones((len(values), 1), values.dtype)
        to_iau[[u for _, u in stokes]] = -1

        tiles = []
        for angles, phases in zip(*tiling.places, strict=True):
            colatitude, longitude = angles[square].reshape(-1, 2).T
            place = (sky.healpix, longitude, math.pi / 2 - colatitude)
            tile = to_iau * sample_sphere(lambda at: to_iau * values[:, at], *place, stokes)[0]
            for q, u in stokes:
                p = (tile[q] + 1j * tile[u]) * phases[square].ravel()
                tile[q], tile[u] = p.real, p.imag
            tiles.append(_thinned(tile.reshape(-1, side, side), finer))
        return np.reshape(tiles, (len(tiles), *rows.shape, self.side, self.side))


def flat_tiles(maps: Maps, side: int) -> np.ndarray:
    """The tiles (tile, band, field, y, x) that fit side by side in one flat realisation."""
    values = maps.data[0][(..., *bounding_box(maps.valid))]
    rows, columns = (range(n % side // 2, n - side + 1, side) for n in values.shape[-2:])
    tiles = np.array([values[..., y : y + side, x : x + side] for y in rows for x in columns])
    shares = np.isfinite(tiles).mean((1, 2, 3, 4))
    fullest_first = np.argsort(-shares, kind="stable")[:MOST_TILES]
    return tiles[fullest_first[shares[fullest_first] >= min(LEAST_SHARE, shares.max())]]


def tile_domain(tile: np.ndarray, beam: float, device: torch.device) -> Domain:
    """The valid pixels of a tile (..., y, x), on a grid that does not depend on its holes."""
    valid = np.isfinite(tile).reshape(-1, *tile.shape[-2:]).all(0)
    if not valid.any():
        raise DustgenError("a sample is blank where the first is valid: give all one footprint")
    full = Domain.from_mask(np.ones_like(valid), periodic=False, device=device)
    on_grid = full.valid.clone()
    on_grid[full.box] = torch.tensor(valid, device=device)
    return Domain(on_grid, False, full.source, full.box, beam)


def _thinned(maps: np.ndarray, step: int) -> np.ndarray:
    """Every `step`-th pixel of maps (n, y, x), without the scales that would alias."""
    if step == 1 or not np.isfinite(maps).all(0).any():
        return maps[:, ::step, ::step]
    domain = tile_domain(maps, 0, torch.device("cpu"))
    geometry = Flat(domain.shape)
    is_kept = geometry.multipoles() / geometry.ell_per_k < math.pi / step
    # A positive map is filtered as a logarithm, and so stays positive.
    x = torch.tensor(maps)
    positive = torch.tensor(np.nanmin(maps, (1, 2), keepdims=True) > 0)
    x = geometry.filter(domain.embed(x.log().where(positive, x)), is_kept)
    x = x.exp().where(positive, x).where(domain.valid, math.nan)
    return x[(..., *domain.box)][:, ::step, ::step].numpy()
