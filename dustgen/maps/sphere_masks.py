"""Holes in HEALPix maps: how far each pixel is from one, and a smooth way to fill them."""

from functools import lru_cache

import ducc0
import numpy as np
import scipy

from dustgen.maps.grid import Healpix
from dustgen.maps.sphere_sampling import neighbourhoods, pixel_centres

SWEEPS = 4
"""How often each pixel of a hole is replaced by the mean of its neighbours, on each grid."""
DISTANCE_ERROR = 0.05
"""Distances may be too long by this fraction, which makes the long ones far quicker to find."""


def nside_of(pixels: int) -> int:
    """The nside of a map of so many pixels."""
    return round((pixels / 12) ** 0.5)


@lru_cache(maxsize=12)
def nested_order(nside: int) -> np.ndarray:
    """The RING index of each NESTED pixel. Each run of 4ⁿ of them makes one wider pixel."""
    return ducc0.healpix.Healpix_Base(nside, "NEST").nest2ring(np.arange(12 * nside**2))


def clearance(
    valid: np.ndarray, longest: float = np.inf, error: float = DISTANCE_ERROR
) -> np.ndarray:
    """How many pixels each one is from the nearest that is not `valid`, up to the `longest`.

    A distance may be too long by the fraction `error`.
    """
    sphere = Healpix(nside_of(valid.size))
    known = valid.ravel()
    distance = np.where(known, longest, 0.0)
    if known.any() and not known.all():
        inside, holes = np.flatnonzero(known), np.flatnonzero(~known)
        rim = holes[known[neighbourhoods(sphere, holes)].any(0)]
        side = np.radians(sphere.pixel_size / 60)
        points, shore = (pixel_centres(sphere, pixels).T for pixels in (inside, rim))
        angles = nearest_angles(points, shore, longest * side, error)
        distance[inside] = (angles / side).clip(max=longest)
    return distance.reshape(valid.shape)


def nearest_angles(
    points: np.ndarray, shore: np.ndarray, longest: float, error: float = 0.0
) -> np.ndarray:
    """The radians from unit vectors (point, 3) to the nearest of others; π beyond the `longest`."""
    tree = scipy.spatial.KDTree(shore, compact_nodes=False)
    chords, _ = tree.query(points, eps=error, distance_upper_bound=longest)
    return 2 * np.arcsin(chords.clip(max=2) / 2)


class HoleFiller:
    """Carries maps on into their holes, as a membrane that is held at the rims.

    The membrane is found on ever finer grids. It is linear in the maps, so bands that are filled
    alike keep their mixing of the components.
    """

    def __init__(self, valid: np.ndarray) -> None:
        valid = valid.ravel()
        nside = nside_of(len(valid))
        self.holes = np.flatnonzero(~valid)
        self.coarser = None
        if not len(self.holes):
            return
        around = neighbourhoods(Healpix(nside), self.holes).T
        self.relax = _means(around, np.ones(around.shape), len(valid))
        if nside == 1:
            self.guess = _means(np.flatnonzero(valid)[None], np.ones((1, valid.sum())), 12)
            return
        children = np.empty((len(valid) // 4, 4), int)
        children[nested_order(nside // 2)] = nested_order(nside).reshape(-1, 4)
        parents = np.empty(len(valid), int)
        parents[children] = np.arange(len(children))[:, None]
        self.parents = parents[self.holes]
        self.guess = _means(children, valid[children], len(valid))
        self.coarser = HoleFiller(valid[children].sum(1) > 0)

    def __call__(self, maps: np.ndarray) -> np.ndarray:
        """Filled maps (..., pixel). Their invalid pixels are not read."""
        if not len(self.holes):
            return maps
        columns = maps.reshape(-1, maps.shape[-1]).T.copy()
        self._fill(columns)
        return np.ascontiguousarray(columns.T).reshape(maps.shape)

    def _fill(self, columns: np.ndarray) -> None:
        """Fill maps (pixel, map) in place."""
        if not len(self.holes):
            return
        columns[self.holes] = 0
        guess = self.guess @ columns
        if self.coarser:
            self.coarser._fill(guess)
            guess = guess[self.parents]
        columns[self.holes] = guess
        for _ in range(SWEEPS):
            columns[self.holes] = self.relax @ columns


def _means(pixels: np.ndarray, weights: np.ndarray, count: int) -> "scipy.sparse.csr_array":
    """The matrix that takes a map of `count` pixels to the weighted mean of each row of them."""
    weights = weights / weights.sum(1, keepdims=True).clip(min=1)
    starts = np.arange(0, pixels.size + 1, pixels.shape[1])
    return scipy.sparse.csr_array((weights.ravel(), pixels.ravel(), starts), (len(pixels), count))
