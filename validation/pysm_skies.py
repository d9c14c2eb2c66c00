"""Whole skies for the studies of separation, made with healpy from PySM's maps, in µK_CMB."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import healpy
import numpy as np

FREQS = np.array([40, 50, 60, 68, 78, 89, 100, 119, 140, 166, 195, 235, 280, 337, 402.0])
BEAMS = np.array([705, 585, 511, 471, 438, 415, 378, 336, 308, 289, 280, 247, 225, 209, 179]) / 10
DEPTHS = np.array([374, 335, 213, 169, 121, 113, 66, 46, 48, 56, 59, 108, 138, 220, 475]) / 10
"""Like LiteBIRD's: GHz, arcmin, and µK arcmin in polarisation."""
TRUTH = {"dust.beta": 1.54, "dust.temperature": 20.0, "synchrotron.beta": -3.0}
H_OVER_K = 0.04799243


class Sky(NamedTuple):
    """Maps (band, field, pixel) of I, Q, U; their rms, (band, field); and the CMB's a_ℓm."""

    maps: np.ndarray
    rms: np.ndarray
    beams: np.ndarray
    cmb: np.ndarray


def rj_per_cmb(freq):
    x = H_OVER_K * freq / 2.7255
    return x**2 * np.exp(x) / np.expm1(x) ** 2


def blackbody(freq):
    """At the dust's temperature, in Rayleigh-Jeans units, and 1 at 353 GHz."""
    gamma = H_OVER_K / TRUTH["dust.temperature"]
    return freq / 353 * np.expm1(353 * gamma) / np.expm1(freq * gamma)


def read(folder, name, freq):
    return healpy.read_map(Path(folder) / f"check{name}_{freq}p0_64.fits", (0, 1, 2), dtype=float)


def seen(alm, nside, beam):
    """I, Q and U through a beam in arcmin."""
    return healpy.alm2map(alm.copy(), nside, fwhm=np.radians(beam / 60))


@cache
def foregrounds(folder, lmax, varying):
    """The a_ℓm of each band. If `varying`, the indices are PySM's and free-free is added."""
    dust, radio = read(folder, "1therm", 353), read(folder, "2synch", 30)
    beta_dust, beta_radio, free_free = TRUTH["dust.beta"], TRUTH["synchrotron.beta"], 0
    if varying:
        ratio = read(folder, "1therm", 100)[0] / dust[0] / blackbody(100)
        beta_dust = np.log(ratio) / np.log(100 / 353)
        beta_radio = np.log(read(folder, "2synch", 100)[0] / radio[0]) / np.log(100 / 30)
        free_free = read(folder, "4freef", 30)
    bands = []
    for freq in FREQS:
        sky = dust * (freq / 353) ** beta_dust * blackbody(freq) + radio * (freq / 30) ** beta_radio
        sky = (sky + free_free * (freq / 30) ** -2.14) / rj_per_cmb(freq)
        # Cut sharply at lmax, the Galactic plane would ring and make the intensity negative.
        bands.append(healpy.smoothalm(healpy.map2alm(sky, lmax, iter=0), sigma=2 / lmax))
    return bands


@cache
def cmb_spectra(folder, lmax):
    """TT and EE of PySM's CMB, and the white BB of lensing, 5 µK arcmin."""
    tt, ee, *_ = healpy.anafast(read(folder, "5cmb", 100) / rj_per_cmb(100), lmax=lmax)
    is_seen = np.arange(lmax + 1) > 1
    return [tt * is_seen, ee * is_seen, np.radians(5 / 60) ** 2 * is_seen, 0 * tt]


def sky(folder, nside, seed, *, varying=True, beams=BEAMS, depth=1.0):
    """One sky. Its beams span as many pixels, and its pixels are as noisy, as at nside 64."""
    np.random.seed(seed)
    lmax, beams = 3 * nside - 1, beams * 64 / nside
    cmb = healpy.synalm(cmb_spectra(folder, lmax), new=True)
    bands = zip(foregrounds(folder, lmax, varying), beams, strict=True)
    clean = np.array([seen(cmb + alm, nside, beam) for alm, beam in bands])
    rms = np.outer(DEPTHS, [0.5**0.5, 1, 1]) / healpy.nside2resol(64, arcmin=True)
    return Sky(np.random.normal(clean, rms[..., None] * depth), rms, beams, cmb)


def galactic_mask(folder, nside, kept=0.7):
    """The part of the sky where the dust, smoothed by 5°, is faintest."""
    dust = healpy.smoothing(np.log(read(folder, "1therm", 353)[0]), np.radians(5))
    dust = healpy.ud_grade(dust, nside)
    return dust < np.quantile(dust, kept)
