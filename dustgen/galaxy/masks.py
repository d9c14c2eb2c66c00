"""Galactic cuts like Planck's, from the packaged map of its dust."""

import re
from functools import cache

import numpy as np

from dustgen.errors import DustgenError
from dustgen.galaxy.anchor import planck
from dustgen.maps import Healpix, Maps, Sphere, harmonics

NSIDE, LMAX = 128, 160
SMOOTHING = 600.0
"""The FWHM in arcmin of the smoothing before the cut."""


def is_mask_name(text: object) -> bool:
    """Whether some text names a Galactic cut, as "gal060" does."""
    return isinstance(text, str) and bool(re.fullmatch(r"gal\d{2,3}", text.lower()))


def galactic_mask(name: str) -> Maps:
    """1 on the part of the sky that has the least dust, and 0 elsewhere.

    Parameters
    ----------
    name
        "gal" and the percentage that is kept, as in "gal060".

    Returns
    -------
    Maps
        In HEALPix and the Galactic frame.
    """
    if not is_mask_name(name) or not 5 <= int(name[3:]) <= 99:
        raise DustgenError(f"there is no Galactic cut {name!r}: give one from gal005 to gal099")
    dust = _smooth_dust()
    kept = dust <= np.percentile(dust, int(name[3:]))
    return Maps(kept.astype(np.float32), healpix=Healpix(NSIDE, "G"))


@cache
def _smooth_dust() -> np.ndarray:
    """ln I at 353 GHz."""
    alm = planck().local[:1] * Sphere(NSIDE, LMAX).beam(SMOOTHING).numpy()
    return harmonics.synthesis(alm, NSIDE, LMAX)[0]
