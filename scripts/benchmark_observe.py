"""Time one mock sky of the Simons Observatory's small telescopes, beside healpy and PySM.

Each makes I, Q and U of the CMB, and of Gaussian dust and synchrotron, in six bands and two splits.
"""

import argparse
import time
from collections.abc import Callable

import healpy as hp
import numpy as np
import pysm3
import pysm3.units as u

import dustgen
from dustgen import sky

TELESCOPE = sky.instrument("so_sat")
COMPONENTS = ["cmb", "dust", "synchrotron"]


def spectra(nside: int) -> list[list[np.ndarray]]:
    """TT, EE, BB and TE of each component."""
    ell = np.arange(3 * nside)
    cmb = [power.numpy() for power in sky.cmb_spectra(ell).values()]
    foreground = [level * (ell > 1) * ell.clip(1) ** -2.4 for level in (100, 2, 1, 5)]
    return [cmb, foreground, foreground]


def splits(signal: np.ndarray, channel: sky.instruments.Channel, hits: np.ndarray) -> list:
    """Two, with white and 1/f noise."""
    nside = hp.get_nside(hits)
    power = 1 + (np.arange(3 * nside).clip(2) / channel.knee) ** channel.slope
    noise = [hp.synfast([power / 2, power, power, 0 * power], nside, new=True) for _ in range(2)]
    return [np.where(hits > 0, signal + one / np.sqrt(hits.clip(1e-9)), np.nan) for one in noise]


def with_pysm(hits: np.ndarray) -> list:
    """The usual recipe: PySM's bandpass integrals of maps, and healpy's smoothing of each band."""
    nside = hp.get_nside(hits)
    cmb, dust, synchrotron = (hp.synfast(power, nside, new=True) for power in spectra(nside))
    pivots = {"freq_ref_I": 353 * u.GHz, "freq_ref_P": 353 * u.GHz, "nside": nside}
    one = u.dimensionless_unscaled
    parts = [
        pysm3.ModifiedBlackBody(
            dust * u.uK_RJ, map_mbb_index=1.54 * one, map_mbb_temperature=20 * u.K, **pivots
        ),
        pysm3.PowerLaw(synchrotron * u.uK_RJ, map_pl_index=-3.1 * one, **pivots),
    ]
    bands = []
    for channel in TELESCOPE.channels:
        nodes = np.array(channel.band.nodes) * u.GHz
        total = cmb + sum(part.get_emission(nodes).value for part in parts)
        bands.append(splits(hp.smoothing(total, np.radians(channel.beam / 60)), channel, hits))
    return bands


def with_healpy(hits: np.ndarray) -> list:
    """The leanest recipe: the components are mixed as a_ℓm, and each band takes one transform."""
    nside = hp.get_nside(hits)
    alm = np.array([hp.synalm(power, new=True) for power in spectra(nside)])
    mixing = sky.SkyModel(COMPONENTS, TELESCOPE.bands, "uK_CMB").mixing().numpy()
    bands = []
    for channel, laws in zip(TELESCOPE.channels, mixing, strict=True):
        signal = hp.alm2map(np.tensordot(laws, alm, 1), nside, fwhm=np.radians(channel.beam / 60))
        bands.append(splits(signal, channel, hits))
    return bands


def seconds(work: Callable[..., object], *arguments: object, **keywords: object) -> float:
    """Of processor time."""
    start = time.process_time()
    work(*arguments, **keywords)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nside", type=int, nargs="+", default=[128, 256])
    options = {"splits": 2, "truth": False}
    print(f"{'nside':>6} {'dustgen':>8} {'healpy':>8} {'PySM':>8}  seconds")
    # The first, small grid only warms the caches and the compilers.
    for nside in [32, *parser.parse_args().nside]:
        hits = dustgen.observe("gaussian", "so_sat", nside=nside, bands=93, fields="I").hits
        times = [seconds(dustgen.observe, "gaussian", "so_sat", nside=nside, **options)]
        times += [seconds(peer, hits.data.ravel()) for peer in (with_healpy, with_pysm)]
        if nside > 32:
            print(f"{nside:6d}", *(f"{value:8.2f}" for value in times))


if __name__ == "__main__":
    main()
