"""Whether `constrain` recovers r, for the Simons Observatory and for LiteBIRD.

Every sky has its own CMB and noise, and its own Gaussian foregrounds. The Galaxy is dear, so a few
of its realisations serve in turn. The rows share their skies: maps add, so the parts are observed
once and summed. The Gaussian rows are judged, and those of the Galaxy are shown.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from study import Table, options

import dustgen
from dustgen.stats.bandpowers import Bandpowers

SIGMA = {"so_sat": (0.002, 0.004), "litebird": (0.0, 0.002)}
SPLITS = {"so_sat": 4, "litebird": 2}
RATIOS = (0.0, 0.01)


def spectra(instrument, arguments):
    """The bandpowers of all the skies, by their foregrounds and their r."""
    common = {"nside": arguments.nside, "fields": "QU", "truth": False}
    if instrument == "so_sat" and arguments.hits:
        common |= {"hits": arguments.hits, "hits_frame": "C"}

    def observed(dust, seed, **keywords):
        return dustgen.observe(dust, instrument, seed=seed, **common, **keywords)

    count = arguments.skies
    galaxies = observed(
        None, 1, n=arguments.galaxies, components="synchrotron", noise=0, store=arguments.store
    )
    galaxies = galaxies.data.data
    gaussian = observed("gaussian", 2, n=count, components="synchrotron", noise=0).data
    rest = {"components": "cmb", "parameters": {"dust": 0.0}, "splits": SPLITS[instrument]}

    measured = {}
    for index in range(count):
        skies = {"Gaussian": gaussian[index].data, "Galaxy": galaxies[index % len(galaxies)]}
        for r in RATIOS:
            base = observed("gaussian", 3, start=index, r=r, **rest)
            for name, sky in skies.items():
                sums = tuple(split.replace(data=split.data + sky) for split in base.splits)
                powers = dustgen.bandpowers(replace(base, splits=sums))
                measured.setdefault((name, r), []).append(powers)
    return {key: joined(parts) for key, parts in measured.items()}


def stored_spectra(instrument, arguments):
    """The same, from the store if they are there."""
    if arguments.store is None:
        return spectra(instrument, arguments)
    sizes = (arguments.skies, arguments.galaxies, arguments.nside, bool(arguments.hits))
    name = "-".join(map(str, (instrument, *sizes)))
    keys = [(sky, r) for sky in ("Gaussian", "Galaxy") for r in RATIOS]
    paths = {key: arguments.store / f"{name}-{key[0]}-{key[1]}.h5" for key in keys}
    if not all(path.exists() for path in paths.values()):
        for key, powers in spectra(instrument, arguments).items():
            powers.write(paths[key], overwrite=True)
    return {key: Bandpowers.read(path) for key, path in paths.items()}


def joined(parts):
    signal = np.concatenate([part.signal for part in parts])
    noise = np.concatenate([part.noise_power for part in parts])
    return replace(parts[0], signal=signal, noise_power=noise)


def rows(table, name, result, r, is_judged):
    """The bias and the coverage, and how well the errors describe the skies."""
    low, high = result.interval().T
    sigma, count = result.sigma.mean(), len(result)
    bias, coverage = (result.r.mean() - r) / sigma, 100 * np.mean((low < r) & (r < high))
    if not is_judged:
        table.show(f"{name}: bias / σ, coverage", f"{bias:+.2f} {coverage:.0f}%")
    else:
        # The limits are for 100 skies, and widen as the errors of fewer do.
        slack = max(1, (100 / count) ** 0.5)
        table.within(f"{name}: bias / σ", bias, -0.3 * slack, 0.3 * slack)
        table.within(f"{name}: % in the 68% interval", coverage, 68 - 8 * slack, 68 + 8 * slack)
    fit = f"{result.r.std() / sigma:.2f} {result.chi2.mean() / result.dof:.3f}"
    table.show(f"{name}: scatter / σ, χ² / dof", fit)


def main():
    parser = options(__doc__)
    parser.add_argument("--hits", help="SO's hit map, in place of its nominal survey")
    parser.add_argument("--instruments", nargs="+", default=list(SIGMA), choices=list(SIGMA))
    parser.add_argument("--skies", type=int, help="100, or 20 with --quick")
    parser.add_argument("--galaxies", type=int, help="realisations of the Galaxy: 3, or 1")
    parser.add_argument("--nside", type=int, default=128)
    parser.add_argument("--store", type=Path, help="a folder to keep the Galaxy and spectra in")
    arguments = parser.parse_args()
    arguments.skies = arguments.skies or (20 if arguments.quick else 100)
    arguments.galaxies = arguments.galaxies or (1 if arguments.quick else 3)

    with Table() as table:
        for instrument in arguments.instruments:
            for (sky, r), powers in stored_spectra(instrument, arguments).items():
                for moments in (True, False):
                    result = dustgen.constrain(powers, moments=moments, draws=768, seed=0)
                    name = f"{instrument}, {sky}, r = {r:g}" + ", no moments" * (not moments)
                    rows(table, name, result, r, is_judged=sky == "Gaussian")
                    # The forecasts are of the likelihood without moments.
                    if sky == "Gaussian" and not moments:
                        table.within(f"{name}: σ(r)", result.sigma.mean(), *SIGMA[instrument])
                    else:
                        table.show(f"{name}: σ(r)", result.sigma.mean())


if __name__ == "__main__":
    main()
