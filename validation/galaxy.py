"""The Galaxy against Planck's bandpowers and E(B−V), and each parameter against its maps.

Spectra are measured with healpy. --data holds sky/galactic_masks_64.npz and
sky/planck_ebv_nside256_ring.fits.gz, and --tools the independent scorer score_sky.py.
"""

import time
from pathlib import Path

import healpy as hp
import numpy as np
from galaxy_shapes import NSIDE, latitudes, shapes, small_scales, smoothed
from study import Table, options, tool

from dustgen.galaxy import PARAMETERS, Galaxy, Realisation
from dustgen.maps.units import conversion

EDGES = np.array([80, 110, 150, 210, 290, 400])


def main():
    parser = options(__doc__)
    parser.add_argument("--data", type=Path, help="the folder of Planck's data")
    parser.add_argument("--tools", type=Path, help="the folder of score_sky.py")
    parser.add_argument("--seeds", type=int, help="8 by default, and 1 with --quick")
    parser.add_argument("--store", type=Path, help="a folder that keeps realisations between runs")
    parser.add_argument("--only", choices=["planck", "shapes", "parameters"])
    args = parser.parse_args()
    galaxy = Galaxy(device=args.device)
    with Table() as table:
        count = args.seeds or (1 if args.quick else 8)
        table.show("seeds at nside 256", str(count))
        realisations = [stored(galaxy, seed, args.store, table) for seed in range(count)]
        window = high_latitudes(args.data)
        skies = [galaxy.dust(x) for x in realisations[: 1 if args.only == "parameters" else None]]
        if args.only in (None, "planck"):
            against_planck(table, skies, args.tools)
            correlations = [1 - decorrelation(sky, window) for sky in skies]
            passed = min(correlations) > 0.991
            table.check("BB correlation, 217 × 353", "> 0.991", f"{min(correlations):.4f}", passed)
        if args.only in (None, "shapes"):
            twin = galaxy.replace(non_gaussianity=0)
            shapes(table, skies, [twin.dust(x) for x in realisations], args.data)
        if args.only in (None, "parameters"):
            names = ["slope", "decorrelation", "non_gaussianity"] if args.quick else PARAMETERS
            parameters(table, galaxy, realisations[0], window, names)


def stored(galaxy, seed, folder, table):
    path = folder and folder / f"{NSIDE}-{seed}.h5"
    if path and path.exists():
        return Realisation.load(path)
    start = time.process_time()
    realisation = galaxy.realisation(seed, nside=NSIDE)
    middle = time.process_time()
    galaxy.dust(realisation)
    ratio = (middle - start) / (time.process_time() - middle)
    table.within(f"seed {seed}: time to draw / time to change parameters", ratio, 20)
    if path:
        realisation.save(path)
    return realisation


def high_latitudes(data):
    """Planck's GAL060, or a cut in latitude, with a taper of its own."""
    mask = latitudes() > 25
    if data:
        mask = hp.ud_grade(np.load(data / "sky/galactic_masks_64.npz")["GAL060"] * 1.0, NSIDE)
    return ((smoothed(mask, 6) - 0.6) / 0.4).clip(0, 1) ** 2


def against_planck(table, skies, tools):
    if not tools:
        table.show("Planck's bandpowers", "needs --tools")
        return
    scorer = tool(tools / "score_sky.py")
    # What the scorer compares is kept, so that the parts left out of the calibration show apart.
    compared, log_error = [], scorer.log_error
    scorer.log_error = lambda *pair: compared.append(np.array(pair)) or log_error(*pair)
    disc_powers = np.mean(scorer.TABLE["discs"]["planck"]["BB"], 1)

    rows = []
    for sky in skies:
        compared.clear()
        scores = scorer.score(sky.stokes.astype(float) * conversion("uK_RJ", "uK_CMB", 353.0))
        masks, discs = compared[0], compared[2 * (1 + len(scorer.PEERS))]
        is_odd = abs(disc_powers[:, None] - discs[1]).argmin(0) % 2 == 1
        apart = masks[:, 2:4], discs[:, ~is_odd], discs[:, is_odd]
        rows.append([x[0] for x in scores.values()] + [log_error(*pair) for pair in apart])
    masks, tt, discs, bicep, te, tb, unphysical, fraction, gal040, even, odd = np.transpose(rows)
    d10 = scores["BB error in discs"][1 + scorer.PEERS.index("d9")]

    def row(name, values, *limits):
        name = f"{name} ({values.min():.3g} to {values.max():.3g})"
        table.within(name, values.mean(), *limits) if limits else table.show(name, values.mean())

    row("EE, BB error on masks", masks, 0, 0.105)
    row("  on GAL040, which is left out", gal040)
    row("TT error on GAL060", tt, 0, 0.15)
    row("BB error in discs", discs, 0, d10)
    row("  in the even discs, which are calibrated", even)
    row("  in the odd discs, which are left out", odd)
    row("BB over BICEP/Keck's", bicep, 0.7, 1.4)
    row("TE correlation", te, 0.3, 0.42)
    row("TB / TE", tb, 0, 1)
    row("share of unphysical pixels", unphysical, 0, 0)
    row("P/I, 99.9th percentile", fraction)


def binned(spectra):
    """D_ℓ in the bins of EDGES."""
    ell = np.arange(EDGES[-1])
    powers = np.asarray(spectra)[..., : EDGES[-1]] * ell * (ell + 1) / (2 * np.pi)
    return np.add.reduceat(powers, EDGES[:-1], -1) / np.diff(EDGES)


def coefficients(stokes, window):
    stokes = stokes.astype(float)
    stokes[0] -= np.average(stokes[0], weights=window)
    return hp.map2alm(stokes * window, lmax=EDGES[-1], iter=0)


def decorrelation(sky, window):
    first, second = (coefficients(x, window)[2] for x in sky.emission([217, 353]))
    spectra = hp.alm2cl(first, second), hp.alm2cl(first), hp.alm2cl(second)
    cross, *autos = binned(spectra) @ np.diff(EDGES)
    return 1 - cross / np.sqrt(np.prod(autos))


def measured_parameters(sky, window):
    """Each parameter as the maps have it, with `amplitude` in µK and the flatness for the last."""
    tt, ee, bb, te, _, tb = binned(hp.alm2cl(coefficients(sky.stokes, window)))
    centres = np.sqrt(EDGES[1:] * EDGES[:-1])
    slope, level = np.polyfit(np.log(centres / 80), np.log(ee), 1)
    values = {
        "amplitude": np.exp(level / 2),
        "slope": slope - 2,
        "bb_ee": np.mean(bb / ee),
        "te": np.mean(te / np.sqrt(tt * ee)),
        "tb": np.mean(tb / np.sqrt(tt * bb)),
        "decorrelation": decorrelation(sky, window),
    }
    for name in ("beta", "temperature"):
        values[name] = np.average(getattr(sky, name), weights=window**2)
        deviations = getattr(sky, name) - values[name]
        values[f"{name}_variation"] = np.sqrt(np.average(deviations**2, weights=window**2))
    mask = window > 0.5
    values["non_gaussianity"] = np.mean(small_scales(sky.stokes[0], mask)[mask] ** 4)
    return values


def parameters(table, galaxy, realisation, window, names):
    """Errors and side effects, in units of each parameter's plausible range."""
    default = measured_parameters(galaxy.dust(realisation), window)
    ends = {
        name: [
            measured_parameters(galaxy.replace(**{name: value}).dust(realisation), window)
            for value in PARAMETERS[name].plausible
        ]
        for name in names
    }
    low, high = (end["non_gaussianity"] for end in ends["non_gaussianity"])
    widths = {name: np.ptp(parameter.plausible) for name, parameter in PARAMETERS.items()}
    widths["amplitude"] *= default["amplitude"]
    widths["non_gaussianity"] = high - low
    for name, pair in ends.items():
        if name == "non_gaussianity":
            text = f"{low:.1f}, {default[name]:.1f}, {high:.1f}"
            table.check(f"{name} 0, 1, 2: flatness", "rises", text, low < default[name] < high)
        else:
            unit = default[name] if name == "amplitude" else 1
            errors = [end[name] for end in pair] - unit * np.array(PARAMETERS[name].plausible)
            table.within(f"{name}: error at its ends", max(abs(errors)) / widths[name], high=0.1)
        moves = {
            other: max(abs(end[other] - default[other]) for end in pair) / widths[other]
            for other in PARAMETERS.keys() - {name}
        }
        worst = max(moves, key=moves.get)
        table.within(f"  its largest effect on another, {worst}", moves[worst], high=0.1)


if __name__ == "__main__":
    main()
