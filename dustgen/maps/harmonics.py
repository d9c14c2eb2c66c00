"""Spherical harmonic transforms of HEALPix maps, by ducc0, in healpy's conventions.

A scalar map has one component and spin 0. Q and U (COSMO) have two and spin 2, and their
coefficients are those of E and B. Coefficients are in healpy's order, with m up to `lmax`.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from dustgen.maps.frames import frame_rotation


@lru_cache(maxsize=4)
def rings(nside: int) -> dict[str, Any]:
    """The rings of a HEALPix grid, as the keywords of ducc0's transforms."""
    import ducc0

    return dict(ducc0.healpix.Healpix_Base(nside, "RING").sht_info())


@lru_cache(maxsize=2)
def quadrature_weights(nside: int) -> np.ndarray:
    """The weights of the pixels, nearest to 1, that integrate each P_ℓ up to ℓ = 3.4 nside."""
    grid = rings(nside)
    counts = grid["nphi"].astype(int)
    roots = np.sqrt(counts)
    even = np.polynomial.legendre.legvander(np.cos(grid["theta"]), int(3.4 * nside))[:, ::2]
    design = even.T * roots
    errors = design @ roots
    errors[0] = 0
    return np.repeat(1 - design.T @ np.linalg.solve(design @ design.T, errors) / roots, counts)


def multipoles(lmax: int) -> np.ndarray:
    """The ℓ of each coefficient."""
    return np.concatenate([np.arange(m, lmax + 1) for m in range(lmax + 1)])


def synthesis(alm: np.ndarray, nside: int, lmax: int) -> np.ndarray:
    """Maps (..., component, pixel) from their coefficients (..., component, ℓm)."""
    import ducc0

    stack = np.ascontiguousarray(alm).reshape(-1, *alm.shape[-2:])
    values = ducc0.sht.synthesis(alm=stack, **_settings(stack, nside, lmax))
    return values.reshape(*alm.shape[:-1], -1)


def adjoint_synthesis(values: np.ndarray, nside: int, lmax: int) -> np.ndarray:
    """Σ over pixels of map × Y*_ℓm. Times a pixel's solid angle, it is the plain quadrature."""
    import ducc0

    stack = np.ascontiguousarray(values).reshape(-1, *values.shape[-2:])
    alm = ducc0.sht.adjoint_synthesis(map=stack, **_settings(stack, nside, lmax))
    return alm.reshape(*values.shape[:-1], -1)


def analysis(values: np.ndarray, nside: int, lmax: int) -> np.ndarray:
    """The coefficients (..., component, ℓm) that fit maps (..., component, pixel) best.

    They are found by four iterations of least squares. Up to ℓ = 2 nside each gains a
    factor of ten or more; beyond that the grid hardly tells some harmonics apart.
    """
    import ducc0

    stack = np.ascontiguousarray(values).reshape(-1, *values.shape[-2:])
    settings = _settings(stack, nside, lmax)
    alm = ducc0.sht.pseudo_analysis(map=stack, maxiter=4, epsilon=1e-10, **settings)[0]
    return alm.reshape(*values.shape[:-1], -1)


def rotated(alm: np.ndarray, lmax: int, source: str | None, target: str | None) -> np.ndarray:
    """Coefficients (row, ℓm) turned between frames, G, C or E. An unknown one is the other."""
    from ducc0.sht import rotate_alm
    from scipy.spatial.transform import Rotation

    if source is None or target in (source, None):
        return alm
    angles = Rotation.from_matrix(frame_rotation(source, target)).as_euler("zyz")
    return np.stack([rotate_alm(row, lmax, *angles, torch.get_num_threads()) for row in alm])


def _settings(stack: np.ndarray, nside: int, lmax: int) -> dict[str, Any]:
    spin = 2 if stack.shape[1] == 2 else 0
    return {"lmax": lmax, "spin": spin, "nthreads": torch.get_num_threads(), **rings(nside)}


def correlation_function(spectra: np.ndarray, angles: int) -> np.ndarray:
    """ξ(θ) = Σ (2ℓ + 1) C_ℓ P_ℓ(cos θ) / 4π at Gauss-Legendre angles, from spectra (..., ℓ)."""
    import ducc0

    lmax = spectra.shape[-1] - 1
    zonal = (spectra * _zonal_norm(lmax)).astype(complex).reshape(-1, 1, lmax + 1)
    grid = {"ntheta": angles, "nphi": 1, "geometry": "GL", "spin": 0, "lmax": lmax, "mmax": 0}
    values = [ducc0.sht.synthesis_2d(alm=alm, **grid) for alm in zonal]
    return np.reshape(values, (*spectra.shape[:-1], angles))


def power_spectrum(correlation: np.ndarray, lmax: int) -> np.ndarray:
    """The inverse of `correlation_function`, up to `lmax`."""
    import ducc0

    rows = correlation.reshape(-1, 1, correlation.shape[-1], 1)
    zonal = [ducc0.sht.analysis_2d(map=x, geometry="GL", spin=0, lmax=lmax, mmax=0) for x in rows]
    return np.reshape(zonal, (*correlation.shape[:-1], lmax + 1)).real / _zonal_norm(lmax)


def _zonal_norm(lmax: int) -> np.ndarray:
    """Y_ℓ0 / P_ℓ."""
    return np.sqrt((2 * np.arange(lmax + 1) + 1) / (4 * np.pi))
