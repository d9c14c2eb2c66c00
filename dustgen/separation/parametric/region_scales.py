"""The cross spectra of a region whose noise is white, from Haar wavelets.

Pixels are summed four at a time into ever wider cells. With the weights w = 1 / rms², let

    S_j = Σ over the cells of level j of (Σ w d)(Σ w d)ᵀ / Σ w.

Then S_j − S_(j+1) is the scatter of the detail between two levels, in as many modes as there are
cells lost. Those modes are orthonormal for any outline and any depth, so their noise is
independent, and no transform of the whole map is needed. Arrays are NumPy's.
"""

import numpy as np
from scipy.sparse import csr_array

from dustgen.maps import Maps
from dustgen.maps.sphere_masks import nested_order
from dustgen.separation.parametric.region_modes import LEAST_MODES


def cell_keys(maps: Maps) -> np.ndarray:
    """A number for each flattened pixel. Those of a cell of level j differ in the last 2j bits."""
    if maps.healpix:
        keys = np.empty(maps.healpix.pixels, int)
        keys[nested_order(maps.healpix.nside)] = np.arange(len(keys))
        return keys
    bits = np.arange(max(maps.shape).bit_length())
    y, x = ((np.arange(side)[:, None] >> bits & 1) @ 4**bits for side in maps.shape)
    return (2 * y[:, None] + x).ravel()


class RegionScales:
    """What `RegionModes` gives the fit, with levels of detail for bins of multipole.

    Parameters
    ----------
    values, rms
        The data and their noise, (pixel, field, band). Even noise has one pixel.
    keys
        The rising `cell_keys` of the pixels.
    """

    has_mean = True
    has_independent_modes = True

    def __init__(self, values: np.ndarray, rms: np.ndarray, keys: np.ndarray) -> None:
        # Each pixel is weighted by the inverse of its variance, averaged over the bands.
        weight = np.exp(-2 * np.log(rms).mean((1, 2)))
        self._variance = (rms**2 * weight[:, None, None]).mean(0)
        weight = np.broadcast_to(weight, keys.shape)
        sums = values * weight[:, None, None]

        scatters, cells = [], []
        while True:
            scaled = (sums / np.sqrt(weight)[:, None, None]).transpose(1, 0, 2)
            scatters.append(scaled.mT @ scaled)
            cells.append(len(keys))
            if len(keys) == 1:
                break
            keys = keys >> 2
            ends = np.flatnonzero(np.diff(keys, prepend=-1, append=-1))
            merge = csr_array((np.ones(len(keys)), np.arange(len(keys)), ends))
            sums = (merge @ sums.reshape(len(keys), -1)).reshape(-1, *values.shape[1:])
            weight, keys = merge @ weight, keys[ends[:-1]]

        self.mean = (sums[0] / weight).T
        self.mean_variance = (self._variance / weight).T
        self.mean_subtracted = False
        # A bin ends at a level if it has enough modes, and leaves enough for the next.
        levels = [0]
        for level, count in enumerate(cells):
            if min(cells[levels[-1]] - count, count) >= LEAST_MODES:
                levels.append(level)
        self._scatters = np.stack([scatters[j] for j in levels] + [0 * scatters[-1]], 1)
        self._cells = np.array([cells[j] for j in levels] + [0.0])
        self._of_mean = scatters[-1]

    @property
    def modes_in_bin(self) -> np.ndarray:
        return -np.diff(self._cells)

    @property
    def noise_power(self) -> np.ndarray:
        """(band, field, bin)."""
        return np.repeat(self._variance.T[..., None], len(self.modes_in_bin), -1)

    def subtract_mean(self) -> None:
        """Leave out the mean of each map, as its zero level is unknown."""
        self._scatters[:, -1] = self._of_mean
        self._cells[-1] = min(1, self._cells[-2] / 2)
        self.mean_subtracted = True

    def cross_spectra(self) -> np.ndarray:
        """The mean product of each pair of bands, (field, bin, band, band)."""
        return -np.diff(self._scatters, axis=1) / self.modes_in_bin[:, None, None]

    def score_covariance(self, filters: np.ndarray) -> np.ndarray:
        """As `RegionModes.score_covariance`: Σ modes × tr(N F Ĉ Fᵀ), for each pair of filters F."""
        weighted = filters @ self.cross_spectra() * self.modes_in_bin[:, None, None]
        weighted = weighted * self._variance[:, None, :, None]
        return weighted.reshape(len(filters), -1) @ filters.reshape(len(filters), -1).T
