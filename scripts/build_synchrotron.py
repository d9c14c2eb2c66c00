"""Build the large scales of the Galaxy's synchrotron: python scripts/build_synchrotron.py FOLDER

FOLDER holds check2synch_30p0_64.fits and check2synch_100p0_64.fits from galsci/pysm-data. They are
PySM's model s1 (Thorne et al. 2017): I from the 408 MHz map of Haslam et al. (1982) as reprocessed
by Remazeilles et al. (2015), Q and U from WMAP at 23 GHz (Bennett et al. 2013), and β from
Miville-Deschênes et al. (2008).
"""

import math
import sys
from pathlib import Path

import healpy
import numpy as np

from dustgen.galaxy import Galaxy, anchor
from dustgen.galaxy.layers import resized, scalars
from dustgen.galaxy.realisation import DATA, Realisation, harmonics_at
from dustgen.galaxy.synchrotron import (
    CEILING,
    JOINS,
    SLOPES,
    Synchrotron,
    _measured,
    small_scale_power,
)
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.resolution import falling

LMAX = 128
STRENGTH_LMAX = 16
MEASURED, DRAWN = (16, 36), (60, 110)
"""The multipoles whose EE and BB are continued, and those at which the result is held to them."""
CREDIT = "PySM s1 (Thorne et al. 2017), from Haslam et al. 1982 and WMAP (Bennett et al. 2013)"


def main(folder: Path) -> None:
    low, high = (
        healpy.read_map(folder / f"check2synch_{freq}p0_64.fits", field=(0, 1, 2)).astype(float)
        for freq in (30, 100)
    )
    harmonics, ell = ChannelHarmonics(LMAX, 3, ((1, 2),)), np.arange(LMAX + 1)
    one, two = scalars(harmonics, 1), scalars(harmonics, 2)

    beta = np.log(high[:1] / low[:1]) / math.log(100 / 30)
    beta = one.filtered(one.from_healpix(beta - beta.mean()), falling(ell, JOINS[1], JOINS[0]))
    scaled = np.concatenate([low[:1], low[1:] * anchor.CEILING / CEILING])
    local = harmonics.from_healpix(anchor.local_maps(scaled))

    # The last octave of the measured scales sets the power of the drawn ones, and where it lies.
    joins = np.array(JOINS)[:, None]
    octave = (1 - falling(ell, joins / 3, joins / 2)) * falling(ell, 0.8 * joins, joins)
    weights = (2 * ell + 1) * octave**2
    spectra = np.array([harmonics.spectrum(row, row) for row in local])
    levels = (weights * spectra).sum(1) / (weights * small_scale_power(ell, np.ones(3))).sum(1)

    squares = harmonics.to_grid(harmonics.filtered(local, octave)) ** 2
    squares = np.stack([squares[0], squares[1] + squares[2]])
    smoothing = np.exp(-ell * (ell + 1) * math.radians(7) ** 2 / 2)
    variance = two.to_grid(two.filtered(two.from_grid(squares), smoothing))
    variance /= two.mean(variance).astype(np.float32)[:, None, None]
    strengths = two.from_grid(np.log(variance) / 2)
    strengths = two.filtered(strengths, falling(ell, STRENGTH_LMAX / 2, STRENGTH_LMAX))

    def save() -> None:
        np.savez_compressed(
            DATA / "synchrotron.npz",
            local=resized(local, ChannelHarmonics(JOINS[0], 3)),
            beta=resized(beta, ChannelHarmonics(JOINS[0], 1)),
            strengths=resized(strengths, ChannelHarmonics(STRENGTH_LMAX, 2)),
            levels=levels,
            credit=CREDIT,
        )
        _measured.cache_clear()

    # Q and U are products of those layers, so a few passes put their own EE and BB right.
    wanted, twin = high_latitude_power(low, *MEASURED), Galaxy(non_gaussianity=0, device="cpu")
    blank = np.zeros((3, len(harmonics_at(64).ell)), np.complex64)
    for _ in range(5):
        save()
        skies = [Synchrotron().sky(twin, Realisation(0, i, 64, blank)).stokes for i in range(4)]
        found = np.mean([high_latitude_power(sky, *DRAWN) for sky in skies], 0)
        print(f"D_80 of EE and BB in µK_RJ² at 30 GHz: {found.round(2)}, for {wanted.round(2)}")
        levels[1:] *= wanted / found
    save()


def high_latitude_power(stokes: np.ndarray, low: int, high: int) -> np.ndarray:
    """D_80 of EE and BB away from the plane, from a power law through some multipoles."""
    latitude = healpy.pix2ang(64, np.arange(stokes.shape[1]), lonlat=True)[1]
    window = np.sin(math.pi / 2 * ((abs(latitude) - 15) / 15).clip(0, 1)) ** 2
    ell = np.arange(low, high)
    spectra = healpy.anafast(stokes * window, lmax=LMAX)[1:3, ell] / np.mean(window**2)
    return (spectra / (ell / 80) ** SLOPES[1]).mean(1) * 80 * 81 / (2 * math.pi)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
