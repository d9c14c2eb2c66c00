"""Can realisations be told from their example? They have default settings and `--scatter none`.

MAPS is a folder with the MHD maps, and `--observed` one with Planck's polar map and Taurus. The
simulated cloud needs neither. `--only` takes names of sets and of rows, in any mixture.
"""

import sys
from pathlib import Path

import fidelity_rows as rows
import numpy as np
from fidelity_rows import Case
from study import Table, options

import dustgen

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from reference import describe  # noqa: E402

ROWS = {
    "auc": rows.classifier,
    "four-point": rows.four_point,
    "filaments": rows.filaments,
    "patches": rows.patches,
    "spectra": rows.spectra,
    "errors": rows.errors,
    "shapes": rows.hessian_shapes,
    "paper": rows.published_loss,
    "fraction": rows.fraction,
    "verdict": rows.verdict,
    "physical": rows.physical,
}
POLARISED = ("auc", "four-point", "filaments", "patches", "spectra", "errors", "verdict")
SCORED = ("errors", "shapes", "paper")
SETS = {
    "mhd_256": POLARISED,
    "mhd_512": (*POLARISED, "physical"),
    "i_5band_256": ("auc", *SCORED),
    "iqu_5band_256": ("auc", "spectra", "errors"),
    "ieb_512": SCORED,
    "ieb_256": SCORED,
    "ieb_128": SCORED,
    "cloud": (*POLARISED, "shapes", "physical"),
    "16_clouds": ("auc",),
    "polar": ("auc", "verdict"),
    "taurus": ("auc", "fraction", "verdict"),
}
"""The rows of each."""
QUICK = ("cloud", "ieb_128")
TAURUS = ("Taurusfwhm5_logNHmap.fits", "Taurusfwhm10_Qmap.fits", "Taurusfwhm10_Umap.fits")


def load(name, args):
    """The case of that name, or None if its folder is not given."""
    if "cloud" in name:
        size, count = 128 if args.quick else 256, 16 if name == "16_clouds" else 1
        draws = dustgen.simulate(size, seed=0, n=count + max(count, 4), device=args.device)
        return Case(name, draws[:count], args, fresh=draws[count:])
    if name in ("polar", "taurus"):
        if args.observed is None:
            return None
        if name == "polar":
            example = dustgen.read(args.observed / "Planck_dust_4096_ngp_center.npy", fields="I")
        else:
            paths = [args.observed / file for file in TAURUS]
            example = dustgen.read(paths, fields="logNH,Q,U", beam=(5, 10, 10), convention="cosmo")
        return Case(name, example, args, observed=True)
    if args.maps is None:
        return None
    if name.startswith("mhd"):
        side = int(name[4:])
        x = np.load(args.maps / "iqu_512.npy").reshape(3, side, -1, side, 512 // side).mean((2, 4))
        return Case(name, dustgen.Maps(x, fields="IQU"), args)
    layout = {"fields": "IQU", "axes": "field,band"} if name.startswith("iqu") else {}
    return Case(name, dustgen.read(args.maps / f"{name}.npy", **describe(name) | layout), args)


def main():
    parser = options(__doc__)
    parser.add_argument("maps", nargs="?", type=Path, metavar="MAPS")
    parser.add_argument("--observed", type=Path, metavar="DIR")
    parser.add_argument("--only", nargs="+", default=[], choices=[*SETS, *ROWS])
    parser.add_argument("-n", type=int, help="realisations of each set: 8, or 2 with --quick")
    args = parser.parse_args()
    args.n = args.n or (2 if args.quick else 8)
    args.device = dustgen.runtime.pick_device(args.device).type
    sets = [name for name in args.only if name in SETS] or (QUICK if args.quick else SETS)
    wanted = [name for name in args.only if name in ROWS] or ROWS
    with Table() as table:
        for name in sets:
            chosen = [ROWS[row] for row in SETS[name] if row in wanted]
            if chosen and (case := load(name, args)):
                for row in chosen:
                    row(table, case)
            elif chosen:
                table.show(f"{name}: left out, since its folder is not given", "")


if __name__ == "__main__":
    main()
