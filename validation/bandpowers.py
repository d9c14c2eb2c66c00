"""Bandpowers of skies from healpy, pixell and NumPy, against the truth and against NaMaster."""

import subprocess
import tempfile
import time
from pathlib import Path

import healpy as hp
import numpy as np
from pixell import curvedsky, enmap
from study import Table, options

import dustgen
from dustgen.sky import instrument
from dustgen.sky.hits import nominal_hits

SPECTRA = ("TT", "TE", "TB", "EE", "EB", "BB")
EE_OVER_BB = 300


def coefficients(lmax, rng, ee, bb):
    """T, E and B with flat D_ℓ of 1, `ee` and `bb`, and correlations of 0.6 and 0.3 with T."""
    ell, m = hp.Alm.getlm(lmax)
    real, imaginary = rng.normal(size=(2, 3, len(ell)))
    white = np.where(m > 0, (real + 1j * imaginary) / 2**0.5, real)
    return mixed(white * amplitude(ell), ee, bb)


def amplitude(ell):
    return np.sqrt(2 * np.pi / (ell * (ell + 1)).clip(1)) * (ell >= 2)


def mixed(modes, ee, bb):
    t, e, b = modes
    return np.array([t, ee**0.5 * (0.6 * t + 0.8 * e), bb**0.5 * (0.3 * t + 0.91**0.5 * b)])


def healpix_skies(nside, count, rng, ee, bb):
    skies = [hp.alm2map(coefficients(3 * nside - 1, rng, ee, bb), nside) for _ in range(count)]
    return dustgen.Maps(np.array(skies)[:, None], fields="IQU", healpix=nside)


def car_skies(count, rng, ee, bb):
    shape, wcs = enmap.band_geometry(np.radians([-65, 0]), res=np.radians(0.5))
    empty = enmap.zeros((3, *shape), wcs)
    skies = [curvedsky.alm2map(coefficients(359, rng, ee, bb), empty.copy()) for _ in range(count)]
    return dustgen.Maps(enmap.enmap(np.array(skies)[:, None], wcs), fields="IQU")


def flat_skies(side, arcmin, count, rng, ee, bb):
    """Open patches, each cut from a periodic map of four times its area."""
    pixel = np.radians(arcmin / 60)
    k = 2 * np.pi * np.fft.fftfreq(2 * side, pixel)
    skies = []
    for _ in range(count):
        white = np.fft.fft2(rng.normal(size=(3, 2 * side, 2 * side)))
        t, e, b = mixed(white * amplitude(np.hypot(k, k[:, None])) / pixel, ee, bb)
        p = np.fft.ifft2((e + 1j * b) * np.exp(2j * np.arctan2(k[:, None], k)))
        skies.append(np.array([np.fft.ifft2(t).real, p.real, p.imag])[:, :side, :side])
    return dustgen.Maps(np.array(skies)[:, None], fields="IQU", pixel_size=arcmin, periodic=False)


def namaster(python, maps, powers):
    """Its spectra (realisation, spectrum, bin) under the same weights, and its time for one."""
    skies = maps.data[:, 0, :, 0] if maps.healpix else maps.data[:, 0]
    with tempfile.TemporaryDirectory() as folder:
        given, found = Path(folder, "in.npz"), Path(folder, "out.npz")
        pixel = np.radians(maps.pixel_size / 60)
        np.savez(given, skies=skies, weights=powers.weights, edges=powers.edges, pixel=pixel)
        script = Path(__file__).with_name("bandpowers_namaster.py")
        subprocess.run([python, script, given, found], check=True)
        with np.load(found) as result:
            return result["spectra"], float(result["seconds"])


def judge(table, name, draw, mask, edges, arguments):
    """`draw(count, ee, bb)` gives skies."""
    maps = draw(arguments.skies, EE_OVER_BB, 1)
    dustgen.bandpowers(maps[0], mask, edges)
    start = time.process_time()
    powers = dustgen.bandpowers(maps, mask, edges)
    seconds = (time.process_time() - start) / len(maps)
    ours = np.stack([powers[spectrum][:, 0, 0] for spectrum in SPECTRA], 1)
    mean, errors = ours.mean(0), ours.std(0, ddof=1)

    table.within(f"{name}: BB over the truth, mean of bins", mean[-1].mean(), 0.97, 1.03)
    worst = np.abs(mean[-1] - 1) / errors[-1] * len(maps) ** 0.5
    table.within(f"{name}: its worst bin, in errors of the mean", worst.max(), high=4)
    leak = dustgen.bandpowers(draw(3, EE_OVER_BB, 0), mask, edges)["BB"].mean(0)
    table.within(
        f"{name}: BB from E alone, worst bin, over the truth", np.abs(leak).max(), high=0.03
    )
    if not arguments.namaster or maps.original is not None:
        return
    theirs, their_seconds = namaster(arguments.namaster, maps[:4], powers)
    differences = (ours[:4] - theirs) / errors
    table.within(
        f"{name}: from NaMaster, rms, in errors", np.sqrt(np.mean(differences**2)), high=0.1
    )
    _, spectrum, bin_ = np.unravel_index(np.abs(differences).argmax(), differences.shape)
    place = f"{SPECTRA[spectrum]} at ℓ = {powers.ell[bin_]:.0f}"
    table.show(f"{name}: from NaMaster, worst, in {place}", np.abs(differences).max())
    table.within(f"{name}: time over NaMaster's", seconds / their_seconds, high=0.5)
    table.show(f"{name}: ms for I, Q and U", f"{1e3 * seconds:.1f} {1e3 * their_seconds:.1f}")


def store_values(python, path, rng):
    """Two small skies with NaMaster's spectra, for the tests."""
    cut = np.abs(hp.pix2vec(32, np.arange(12 * 32**2))[0] - 0.4) < 0.5
    cases = {
        "sphere": (healpix_skies(32, 1, rng, 10, 1), cut, [10, 20, 30, 40, 50]),
        "flat": (flat_skies(64, 5, 1, rng, 10, 1), None, np.arange(700, 1300, 100)),
    }
    arrays = {}
    for name, (maps, mask, edges) in cases.items():
        maps = maps.replace(data=maps.data.astype("f2").astype(float))
        weights = dustgen.bandpowers(maps, mask, edges).weights.astype("f4")
        powers = dustgen.bandpowers(maps, weights, edges)
        arrays |= {f"{name}_maps": maps.data[0, 0].astype("f2"), f"{name}_weights": weights}
        arrays |= {f"{name}_edges": edges, f"{name}_spectra": namaster(python, maps, powers)[0][0]}
    np.savez_compressed(path, **arrays)


def main():
    parser = options(__doc__)
    parser.add_argument("--hits", help="SO's hit map, in place of its nominal survey")
    parser.add_argument("--namaster", metavar="PYTHON", help="a Python that has pymaster")
    parser.add_argument("--store-values", metavar="FILE", help="write the tests' values, and stop")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    if arguments.store_values:
        return store_values(arguments.namaster, arguments.store_values, rng)
    arguments.skies = 20 if arguments.quick else 50

    if arguments.hits:
        hits = hp.ud_grade(hp.read_map(arguments.hits), 128)
    else:
        grid = dustgen.Maps(np.ones(12 * 128**2), healpix=dustgen.maps.Healpix(128, "C"))
        hits = nominal_hits(instrument("so_sat"), grid)[0]
    edges = np.arange(30, 251, 20)
    cases = {
        "SO": (lambda n, *x: healpix_skies(128, n, rng, *x), hits, edges),
        "CAR": (lambda n, *x: car_skies(min(n, 20), rng, *x), None, edges),
        "flat": (lambda n, *x: flat_skies(128, 5, 4 * n, rng, *x), None, np.arange(300, 1401, 50)),
    }
    with Table() as table:
        for name, case in cases.items():
            judge(table, name, *case, arguments)
    return None


if __name__ == "__main__":
    main()
