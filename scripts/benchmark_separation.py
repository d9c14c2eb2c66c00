"""Time `separate` and the fits of counts beside their peers, in processor time on one thread.

Each row gives the quality of what was timed. A row whose peer is not installed is skipped.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import dustgen
from dustgen import sky

INDICES = {"dust.beta": 1.58, "dust.temperature": 19.0, "synchrotron.beta": -3.05}
COMPONENTS = ["cmb", "dust", "synchrotron"]
LITEBIRD = sky.instrument("litebird")
FREQS = np.array(LITEBIRD.freqs)


def timed(work, repeats=3):
    """The least processor time of some runs, and what the last returned."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        seconds.append(time.process_time() - start)
    return min(seconds), result


def row(name, ours, theirs, peer, target, quality):
    ratio = ours / theirs
    verdict = "met" if ratio <= target else "MISSED"
    print(f"{name}: {ours:.3g} s, {peer} {theirs:.3g} s; ratio {ratio:.2f} for {target}, {verdict}")
    print(f"    {quality}", flush=True)


def polarised_sphere(nside):
    """Q and U of a sky with a Galactic plane, (band, field, pixel) in µK_CMB; and their rms."""
    import healpy

    np.random.seed(0)
    ell, pixels = np.arange(3 * nside), np.arange(12 * nside**2)
    plane = 0.3 + 3 * np.exp(-5 * np.abs(healpy.pix2vec(nside, pixels)[2]))
    fields = np.array([healpy.synfast((ell + 3.0) ** -2.5, nside) for _ in range(6)])
    parts = fields.reshape(3, 2, -1) / fields.std() * [[0.4 + 0 * plane], [8 * plane], [15 * plane]]
    mixing = sky.SkyModel(COMPONENTS, FREQS, "uK_CMB").mixing(INDICES).numpy()
    rms = LITEBIRD.noise("Q", healpy.nside2resol(nside, arcmin=True))[:, 0]
    rms = rms * sky.bands.conversion(LITEBIRD.bands, "uK_RJ", "uK_CMB")
    return np.random.normal(np.tensordot(mixing, parts, 1), rms[:, None, None]), rms


def shared_indices(nside, regions=0):
    """Against fgbuster's `basic_comp_sep`, with its defaults or, if that is quicker, the
    tolerance that its manual advises. `regions` is an nside.
    """
    import fgbuster
    import healpy

    values, rms = polarised_sphere(nside)
    maps = dustgen.Maps(values[:, :, None], fields="QU", freqs=FREQS, unit="uK_CMB", healpix=nside)
    options = {"shared": list(INDICES), "regions": nside // regions if regions else None}
    ours, found = timed(lambda: dustgen.separate(maps, noise=rms, device="cpu", **options))

    laws = [fgbuster.CMB(), fgbuster.Dust(353.0), fgbuster.Synchrotron(30.0)]
    bands = {"frequency": FREQS, "depth_p": rms * healpy.nside2resol(nside, arcmin=True)}
    repeats = 3 if nside <= 64 else 1
    work = partial(fgbuster.basic_comp_sep, laws, bands, values, regions)
    default, peer = timed(work, repeats)
    advised, _ = timed(partial(work, tol=1), repeats)
    theirs = min(default, advised)

    centres = (
        healpy.vec2pix(nside, *healpy.pix2vec(regions, range(12 * regions**2))) if regions else 0
    )
    indices = np.array([found[name].data[0, 0, 0, 0, centres] for name in INDICES])
    errors = np.array([found.errors[name].data[0, 0, 0, 0, centres] for name in INDICES])
    cmb = (found["cmb"].data[0, 0, :, 0] - peer.s[0]) / found.errors["cmb"].data[0, 0, :, 0]
    apart = np.abs((indices - peer.x) / errors).max()
    quality = f"the indices differ by at most {apart:.3f} σ, the CMB by {cmb.std():.3f} σ rms"
    quality += f"; fgbuster takes {default:.3g} s by default and {advised:.3g} s with tol=1"
    name = f"shared indices, nside {nside}" + (f", {12 * regions**2} regions" if regions else "")
    row(name, ours, theirs, "fgbuster", 0.5, quality)


def against_fgbuster():
    if not find_spec("fgbuster"):
        print("shared indices: skipped without fgbuster")
        return
    shared_indices(64)
    shared_indices(64, regions=2)
    shared_indices(256)


def count_rates(edges, norm, energy, alpha, beta, level, index, line, width):
    """The source's and the background's counts in the tutorial of 3ML, in NumPy for iminuit."""
    from scipy.special import ndtr

    x = edges / energy
    below = np.minimum(x, 1) ** (alpha + 1) / (alpha + 1)
    above = np.maximum(x, 1) ** (beta + 1) / (beta + 1)
    source = norm * energy * (energy / 300) ** alpha * np.diff(below + above)
    continuum = level * 100 * (edges / 100) ** (index + 1) / (index + 1)
    return source, np.diff(continuum + line * ndtr((edges - 511) / width))


def against_iminuit(spectra=20):
    """Joint fits of 8 parameters, from the same start and with the same bounds, with errors."""
    if not find_spec("iminuit"):
        print("joint fits of counts: skipped without iminuit")
        return
    from iminuit import Minuit
    from scipy.special import gammaln, xlogy

    from dustgen.separation import counts

    edges = np.logspace(1, 4, 151)
    truth = count_rates(edges, 2, 300, 0, -3, 0.5, -1.5, 50, 20)
    draws = np.random.default_rng(0).poisson([sum(truth), truth[1]], (spectra, 2, 150))
    source = counts.broken_power_law(1, 500, -1.5, -2.5, pivot=300)
    source = source.with_parameter("broken.energy", lower=10, upper=1e4)
    background = counts.power_law(1, -2, pivot=100) + counts.gaussian_line(50, 511, 10)
    background = background.with_parameter("line.energy", free=False)
    background = background.with_parameter("line.width", lower=2, upper=30)
    free = [p for model in (source, background) for p in model.parameters.values() if p.free]

    def by_dustgen(on, off):
        return counts.fit(counts.Spectrum(on, edges, background=off), source, background)

    def by_iminuit(on, off):
        def cost(x):
            signal, rest = count_rates(edges, *x)
            return (signal + 2 * rest - xlogy(on, signal + rest) - xlogy(off, rest)).sum()

        minuit = Minuit(cost, [p.value for p in free])
        minuit.errordef, minuit.limits = Minuit.LIKELIHOOD, [(p.lower, p.upper) for p in free]
        minuit.migrad().hesse()
        return -minuit.fval - gammaln(on + 1).sum() - gammaln(off + 1).sum()

    ours, fits = timed(lambda: [by_dustgen(*pair) for pair in draws])
    with np.errstate(all="ignore"):
        theirs, peaks = timed(lambda: [by_iminuit(*pair) for pair in draws])
    gains = np.array([fit.log_likelihood for fit in fits]) - peaks
    quality = f"ln L exceeds iminuit's by {np.nanmin(gains):.2g} to {np.nanmax(gains):.2g}"
    row("a joint fit of counts", ours / spectra, theirs / spectra, "iminuit", 0.5, quality)


def flat_skies(count, side, instrument, fields):
    """Periodic skies of 10′ pixels with one beam, in µK_RJ; their rms; and their CMB."""
    random = np.random.default_rng(0)
    k = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    white = random.normal(size=(count, 3, len(fields), side, side))
    parts = np.fft.irfft2(np.fft.rfft2(white) * (k + 1 / 32) ** -1.3)
    parts /= parts.std()
    if fields == "I":
        parts[:, 1:] = np.exp(0.5 * parts[:, 1:])
    parts *= np.reshape([70, 100, 50] if fields == "I" else [1, 30, 30], (3, 1, 1, 1))
    mixing = sky.SkyModel(COMPONENTS, instrument.bands).mixing(INDICES).numpy()
    rms = instrument.noise(fields, 10.0)
    values = random.normal(np.einsum("bc,ncfyx->nbfyx", mixing, parts), rms[..., None, None])
    about = {"freqs": instrument.freqs, "unit": "uK_RJ", "beam": 0, "pixel_size": 10}
    maps = dustgen.Maps(
        values, axes="realisation,band,field", fields=fields, periodic=True, **about
    )
    return maps, rms, parts[:, 0]


def many_small_skies(count=1000, side=32, large_side=512):
    """The cost of a pixel in many small skies, over that in one large sky."""
    planck = sky.instrument("planck")
    for method in ("parametric", "ilc", "smica"):
        options = {"components": "cmb"} if method == "ilc" else {"components": COMPONENTS}
        costs, pulls = [], []
        for skies, width in ((2, side), (count, side), (1, large_side)):
            maps, rms, cmb = flat_skies(skies, width, planck, "I")
            start = time.process_time()
            found = dustgen.separate(
                maps, method, instrument=planck, noise=rms, device="cpu", **options
            )
            costs.append((time.process_time() - start) / cmb.size * 1e6)
            pulls.append(((found["cmb"].data[:, 0] - cmb) / found.errors["cmb"].data[:, 0]).std())
        quality = f"the CMB's errors are {pulls[1]:.2f} and {pulls[2]:.2f} times those quoted"
        name = f"{method}, 10⁶ pixels in {count} skies of {side}²"
        row(name, costs[1], costs[2], f"in one of {large_side}²", 1.3, quality)


def posterior_run(side=16):
    """Seconds for each pixel, and the quality, of posteriors of Q and U in LiteBIRD's bands."""
    maps, rms, cmb = flat_skies(1, side, LITEBIRD, "QU")
    options = {"instrument": LITEBIRD, "noise": rms, "posterior": True, "seed": 0, "device": "cpu"}
    seconds, found = timed(lambda: dustgen.separate(maps, **options), 1)
    errors = {name: maps.data[0, 0].ravel().tolist() for name, maps in found.errors.items()}
    return {
        "seconds": seconds / side**2,
        "errors": errors,
        "flagged": float((found["flag"].data > 0).mean()),
        "ess": float(np.median(found["ess"].data)),
        "pull": float(((found["cmb"].data[:, 0] - cmb) / found.errors["cmb"].data[:, 0]).std()),
    }


def posteriors(earlier):
    if not earlier:
        print("posteriors: skipped without --earlier")
        return
    environment = os.environ | {"PYTHONPATH": str(earlier)}
    command = [sys.executable, str(Path(__file__).resolve()), "posterior-run"]
    old = json.loads(subprocess.check_output(command, env=environment))
    new = posterior_run()
    ratios = np.concatenate([np.divide(new["errors"][x], old["errors"][x]) for x in new["errors"]])
    quality = f"widths differ by {math.sqrt(np.mean((ratios - 1) ** 2)):.1%} rms; " + ", ".join(
        f"{key} {new[key]:.3g} against {old[key]:.3g}" for key in ("flagged", "ess", "pull")
    )
    row("a pixel's posterior", new["seconds"], old["seconds"], "earlier code", 0.25, quality)


def growth(nsides):
    """Each method's time and memory for Q and U in five bands, with a mask and unequal beams."""
    import healpy

    bands = [0, 4, 7, 11, 14]
    short_chains = {"chains": 1, "draws": 20, "thin": 1, "gains": [], "shifts": [], "varying": []}
    options = {"parametric": {"shared": list(INDICES)}, "gibbs": short_chains}
    for nside in nsides:
        values, rms = polarised_sphere(nside)
        values, rms, beams = values[bands], rms[bands], LITEBIRD.beams[bands] * 128 / nside
        # The noise that is smoothed with the sky is small beside that which is added.
        for band, beam in zip(values, beams, strict=True):
            band[:] = healpy.smoothing([0 * band[0], *band], math.radians(beam / 60), iter=0)[1:]
        values = np.random.normal(values, 2 * rms[:, None, None])
        values[..., np.abs(healpy.pix2vec(nside, np.arange(12 * nside**2))[2]) < 0.2] = np.nan
        about = {"freqs": FREQS[bands], "unit": "uK_CMB", "beam": beams, "healpix": nside}
        maps = dustgen.Maps(values[:, :, None], fields="QU", noise=2 * rms, **about)
        cells = []
        for method in dustgen.separation.METHODS:
            work = partial(dustgen.separate, maps, method, device="cpu", **options.get(method, {}))
            # Linux then counts the peak of the memory afresh.
            Path("/proc/self/clear_refs").write_text("5")
            before = peak_megabytes()
            seconds = timed(work, 2 if nside == nsides[0] else 1)[0]
            cells.append(f"{method} {seconds:.2g} s {peak_megabytes() - before:.0f} MB")
        print(f"nside {nside}: " + ", ".join(cells), flush=True)


def peak_megabytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    rows = ["shared", "counts", "small", "posterior", "growth"]
    parser.add_argument("rows", nargs="*", default=rows, help=f"any of {', '.join(rows)}")
    parser.add_argument("--earlier", type=Path, help="a folder with the code of commit 36c910b")
    parser.add_argument(
        "--nsides", type=int, nargs="+", default=[32, 64, 128, 256], help="for growth"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    work = {
        "shared": against_fgbuster,
        "counts": against_iminuit,
        "small": many_small_skies,
        "posterior": lambda: posteriors(arguments.earlier),
        "growth": lambda: growth(arguments.nsides),
        "posterior-run": lambda: print(json.dumps(posterior_run())),
    }
    for name in arguments.rows:
        work[name]()


if __name__ == "__main__":
    main()
