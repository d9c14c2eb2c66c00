"""The window function of HEALPix pixels."""

from functools import lru_cache

import numpy as np

FINEST = 32
"""The pixels of a higher nside have the shapes of those of this one, on a smaller scale."""
NODES = 6
"""Of the Gauss-Legendre rule along each side of a pixel."""
BINS = 256


def pixel_window(nside: int, lmax: int) -> np.ndarray:
    """The factor w_ℓ by which averaging over HEALPix pixels multiplies the a_ℓm of a sky.

    w_ℓ² is the mean of P_ℓ(cos θ) over all pairs of points that share a pixel. It serves for
    polarisation too.

    Parameters
    ----------
    nside, lmax
        The resolution of the grid, and the highest multipole.

    Returns
    -------
    ndarray
        For ℓ = 0 to `lmax`.
    """
    from scipy.special import eval_legendre, j0

    ell = np.arange(lmax + 1)[:, None]
    angles, shares = _separations(min(nside, FINEST))
    if nside <= FINEST:
        legendre = eval_legendre(ell, np.cos(angles))
    else:
        legendre = j0(np.sqrt(ell * (ell + 1.0)) * angles * FINEST / nside)
    return np.sqrt((legendre @ shares).clip(0))


@lru_cache
def _separations(nside: int) -> tuple[np.ndarray, np.ndarray]:
    """The angles in radians between two points of one pixel, in bins, and the share of each."""
    from astropy_healpix import healpix_to_xyz
    from ducc0.healpix import Healpix_Base

    nodes, weights = np.polynomial.legendre.leggauss(NODES)
    dx, dy = np.reshape(np.meshgrid((nodes + 1) / 2, (nodes + 1) / 2), (2, -1))
    weights = np.outer(weights, weights).ravel()

    # Every pixel is a copy of one between longitudes 0° and 90°.
    longitudes = Healpix_Base(nside, "RING").pix2ang(np.arange(12 * nside**2))[:, 1]
    pixels = np.flatnonzero(longitudes < np.pi / 2 - 1e-9)
    points = np.stack(healpix_to_xyz(pixels[:, None], nside, dx, dy, order="ring"), -1)
    squares = np.arccos((points @ points.swapaxes(1, 2)).clip(-1, 1)) ** 2
    pairs = np.broadcast_to(np.outer(weights, weights), squares.shape).ravel()

    bins = (squares.ravel() * (BINS / squares.max())).astype(int)
    shares, moments = np.bincount(bins, pairs), np.bincount(bins, pairs * squares.ravel())
    filled = shares > 0
    return np.sqrt(moments[filled] / shares[filled]), shares[filled] / shares.sum()
