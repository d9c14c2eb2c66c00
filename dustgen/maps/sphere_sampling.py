"""HEALPix maps at any points of the sky, by band-limited interpolation.

The points are split into small tiles. The pixels around each tile are laid on its tangent plane,
where ducc0's non-uniform Fourier transforms stand in for the spherical ones. So the cost is set by
the number of points, whatever the nside.
"""

import math
from collections.abc import Callable, Sequence

import ducc0
import numpy as np
import scipy

from dustgen.maps.frames import iau_rotation, lon_lat, north_and_east, unit_vectors
from dustgen.maps.grid import Healpix
from dustgen.maps.ringing import are_labels, plausible_range

CUTOFF, ROLL_OFF = 2.5, 0.22
"""The filter passes half at ℓ = CUTOFF × nside, and falls as an error function of this width.

It is flat up to 2 nside, and rejects the aliases of those modes, which start at 2.9 nside.
"""
LOCAL_WIDTH = 0.48
"""The σ of a Gaussian mean, times nside: the narrowest that keeps the flux of a single pixel."""
REACH = 20
"""The radius of the filter's kernel, in pixels."""
TILE_PIXELS, TILE_DEGREES = 200, 20
"""The greatest radius of a tile."""


def sample_sphere(
    values_at: Callable[[np.ndarray], np.ndarray],
    sphere: Healpix,
    lon: np.ndarray,
    lat: np.ndarray,
    stokes: Sequence[tuple[int, int]] = (),
) -> np.ndarray:
    """Maps at longitudes and latitudes in radians, in two versions: (2, map, point).

    The first does not ring, at the price of blurring sources that no pixel resolves. The second
    keeps their power, and rings around them. Elsewhere the two are the same.

    `values_at` gives the maps, (map, pixel), at RING indices. `stokes` pairs the indices of Q and
    U, which are in the IAU convention. A point on or beside an invalid pixel is NaN.
    """
    points = unit_vectors(lon, lat)
    tiles = _tiles(points, sphere)
    pixels = np.sort(np.concatenate([disc for _, _, disc in tiles]))
    pixels = pixels[np.diff(pixels, prepend=-1) > 0]  # Far quicker than np.unique.
    values = values_at(pixels)
    result = np.empty((2, len(values), len(lon)), values.dtype)

    polarised = set(np.ravel(stokes))
    labels = [i for i in range(len(values)) if i not in polarised and are_labels(values[i])]
    scalars = [i for i in range(len(values)) if i not in polarised and i not in labels]
    if labels:
        under = np.searchsorted(pixels, pixel_at(sphere, points))
        result[:, labels] = values[labels][:, under]

    for group, centre, disc in tiles if scalars or stokes else ():
        near = values[:, np.searchsorted(pixels, disc)].astype(float)
        plane = _Plane(centre, disc, sphere, lon[group], lat[group])
        for index in scalars:
            result[:, index, group] = plane.scalar(near[index])
        for q, u in stokes:
            p = plane.polarisation(near[q] + 1j * near[u])
            result[:, q, group], result[:, u, group] = p.real, p.imag
    return result


def pixel_at(sphere: Healpix, points: np.ndarray) -> np.ndarray:
    """The RING indices under unit vectors, (3, ...)."""
    return _ring_grid(sphere).vec2pix(np.moveaxis(points, 0, -1))


def pixel_centres(sphere: Healpix, pixels: np.ndarray) -> np.ndarray:
    """The unit vectors, (3, ...), of RING indices."""
    return np.moveaxis(_ring_grid(sphere).pix2vec(pixels), -1, 0)


def neighbourhoods(sphere: Healpix, pixels: np.ndarray) -> np.ndarray:
    """Each RING index and the eight around it, (9, ...). One with seven is listed twice."""
    around = np.moveaxis(_ring_grid(sphere).neighbors(pixels), -1, 0)
    return np.concatenate([pixels[None], np.where(around < 0, pixels, around)])


def _ring_grid(sphere: Healpix) -> ducc0.healpix.Healpix_Base:
    return ducc0.healpix.Healpix_Base(sphere.nside, "RING")


def _tiles(points: np.ndarray, sphere: Healpix) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The points, halved until each group is small enough to be flat.

    Each tile is the indices of its points, the unit vector of its centre, and the sorted RING
    indices of a disc that reaches past the points.
    """
    step = math.radians(sphere.pixel_size / 60)
    widest = min(TILE_PIXELS * step, math.radians(TILE_DEGREES))
    tiles, groups = [], [np.arange(points.shape[1])]
    while groups:
        group = groups.pop()
        own = points[:, group]
        low, high = own.min(1), own.max(1)
        centre = (low + high) / max(np.linalg.norm(low + high), 1e-30)
        radius = math.acos(min((centre @ own).min(), 1))
        if radius > widest:
            axis = np.argmax(high - low)
            below = own[axis] < (low[axis] + high[axis]) / 2
            groups += [group[below], group[~below]]
            continue
        lon, lat = lon_lat(centre)
        reach = min(radius + REACH * step, math.radians(89))
        runs = _ring_grid(sphere).query_disc(np.array([np.pi / 2 - lat, lon]), reach)
        tiles.append((group, centre, np.concatenate([np.arange(*run) for run in runs])))
    return tiles


class _Plane:
    """Interpolation from the disc of pixels around a tile's centre to its points."""

    def __init__(
        self,
        centre: np.ndarray,
        disc: np.ndarray,
        sphere: Healpix,
        lon: np.ndarray,
        lat: np.ndarray,
    ) -> None:
        sources, points = pixel_centres(sphere, disc), unit_vectors(lon, lat)
        north, east = north_and_east(*lon_lat(centre))

        def on_plane(vectors: np.ndarray) -> np.ndarray:
            """Azimuthal equidistant coordinates, (point, 2), in units of 1 / nside."""
            distance = np.arccos(np.minimum(centre @ vectors, 1))
            offsets = np.stack([east @ vectors, north @ vectors], -1)
            return offsets * (sphere.nside / np.sinc(distance / np.pi))[:, None]

        def local(pixels: np.ndarray) -> np.ndarray:
            return np.searchsorted(disc, pixels).clip(max=len(disc) - 1)

        self.places = on_plane(sources)
        targets = on_plane(points)

        # Each pixel and those around it. It stands in for any that the tile lacks.
        itself, around = np.arange(len(disc)), neighbourhoods(sphere, disc)
        found = local(around)
        self.block = np.where(disc[found] == around, found, itself)

        # The nine pixels around each point, and their weights in its local mean.
        self.near = self.block[:, local(pixel_at(sphere, points))]
        squares = ((self.places[self.near] - targets) ** 2).sum(-1)
        self.weights = np.exp(-0.5 * squares / LOCAL_WIDTH**2)
        self.weights /= self.weights.sum(0)

        self._axes = (north[:, None], east[:, None])
        self._angles = (lon_lat(sources), (lon, lat))

        # A periodic box around the tile, with Fourier modes up to where the filter vanishes.
        period = 2 * np.abs(self.places).max() + 4
        modes = scipy.fft.next_fast_len(math.ceil(period * (CUTOFF + 5 * ROLL_OFF) / np.pi))
        k = 2 * np.pi * np.fft.fftfreq(modes, period / modes)
        beyond = (np.hypot(k, k[:, None]) - CUTOFF) / (ROLL_OFF * math.sqrt(2))
        self.filter = scipy.special.erfc(beyond) / 2
        settings = {"grid_shape": (modes, modes), "periodicity": period, "fft_order": True}
        self.at_pixels, self.at_points = (
            ducc0.nufft.plan(nu2u=True, coord=places, epsilon=1e-7, **settings)
            for places in (self.places, targets)
        )
        self.density_at_pixels, self.density_at_points = self._convolved(np.ones(len(itself)))

    def scalar(self, values: np.ndarray) -> np.ndarray:
        """One map at the points."""
        return self._interpolated(values, signed=False)

    def polarisation(self, p: np.ndarray) -> np.ndarray:
        """Q + iU at the points. They are interpolated along the tile's axes, which do not swing
        about near a pole as north does.
        """
        inward, outward = (iau_rotation(*self._axes, *angles)[0] for angles in self._angles)
        return self._interpolated(p * inward, signed=True) / outward

    def _interpolated(self, values: np.ndarray, signed: bool) -> np.ndarray:
        """The local mean, plus what such a mean loses of the band-limited part of the map."""
        invalid = ~np.isfinite(values)
        values = self._filled(values, ~invalid)
        level = values.mean()
        at_pixels, at_points = self._convolved(values - level)
        at_pixels = level + at_pixels / self.density_at_pixels
        at_points = level + at_points / self.density_at_points
        lost = at_points - self._local_mean(at_pixels)
        convexity = values[self.block[1:]].mean(0) - values
        trust = self._local_mean(self._trust(values, convexity, values - at_pixels))
        result = self._local_mean(values) + trust * lost

        for part in (np.real, np.imag) if np.iscomplexobj(values) else (np.real,):
            limits = plausible_range(
                part(values)[self.near], part(convexity)[self.near], signed=signed
            )
            np.clip(part(result), *limits, out=part(result))
        both = np.stack([result, self._local_mean(values) + lost])
        both[:, self._local_mean(invalid) > 0.1] *= np.nan
        return both

    def _trust(self, values: np.ndarray, convexity: np.ndarray, removed: np.ndarray) -> np.ndarray:
        """1 at most pixels, and near 0 where the filter rings, around what no pixel resolves.

        What the filter takes from a map is no more than the map's own roughness there, unless it
        comes from something far brighter nearby.
        """
        slopes = values[self.block[[1, 3]]] - values[self.block[[5, 7]]]
        # On an even slope the local mean errs too, by a few percent of a step.
        roughness = np.abs(convexity) ** 2 + (np.abs(0.02 * slopes) ** 2).sum(0)
        allowed = 3 * roughness[self.block].sum(0)
        found = (np.abs(removed) ** 2)[self.block].sum(0)
        trust = np.divide(allowed, found, out=np.ones_like(found), where=found > allowed)
        # The source itself is rough, so distrust has to spread inwards from the rings around it.
        for _ in range(3 if trust.min() < 1 else 0):
            trust = trust[self.block].min(0)
        return trust

    def _filled(self, values: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The map with each hole filled from the nearest known pixels, so that it has no step."""
        if known.all() or not known.any():
            return np.where(known, values, 0)
        rim = known & ~known[self.block].all(0)
        tree = scipy.spatial.KDTree(self.places[rim])
        distance, nearest = tree.query(self.places[~known], [1, 2, 3, 4])
        weights = distance**-4.0
        filled = values.copy()
        sources = values[rim][nearest.clip(max=rim.sum() - 1)]
        filled[~known] = (weights * sources).sum(1) / weights.sum(1)
        return filled

    def _convolved(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Σ over pixels of value × kernel, at the pixels and at the points."""
        modes = self.filter * self.at_pixels.nu2u(points=values.astype(complex), forward=True)
        at_pixels = self.at_pixels.u2nu(grid=modes, forward=False)
        at_points = self.at_points.u2nu(grid=modes, forward=False)
        if np.iscomplexobj(values):
            return at_pixels, at_points
        return at_pixels.real, at_points.real

    def _local_mean(self, values: np.ndarray) -> np.ndarray:
        """The Gaussian mean of the nine pixels around each point."""
        return (values[self.near] * self.weights).sum(0)
