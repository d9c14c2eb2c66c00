"""Are whole skies true to their flat model, even, as varied as skies should be, and cheap?

Skies are drawn by `Model.sample(nside=)` and measured with healpy. The example is the MHD map in
`--data`, or else the simulated cloud, and is given the sky's pixel size.
"""

import math
from pathlib import Path

import healpy as hp
import numpy as np
import sphere_classifier
import sphere_cost
import sphere_evenness
import sphere_template
from sphere_skies import (
    band,
    compare_spectra,
    example_of,
    flat_filtered,
    natural_skies,
    sky_filtered,
)
from study import Table, options

import dustgen


def spectra(table, args):
    """Of I, Q and U with no scatter."""
    example = example_of(args, "IQU")
    model = dustgen.Model(example, scatter="none", device=args.device)
    skies = model.sample(1 if args.quick else 4, seed=0, nside=args.nside).data[:, 0, :, 0]
    compare_spectra(table, skies, example)


def scatter(table, args):
    """The scatter between seeds, over that of flat realisations times √(their area / this area).

    The patches are HEALPix's base pixels. A figure is the rms over the two finest octaves.
    """
    model, skies = natural_skies(args)
    flats = model.sample(48, seed=1).data[:, 0, 0]
    octaves = [band(args.nside / 2), band(args.nside)]

    def figures(linear, log):
        power = (log**2).mean(-1)
        return np.log([(linear**2).mean(-1), power, (log**4).mean(-1) / power**2])

    ratios = {"base pixels": [], "the whole sky": []}
    for octave in octaves:
        flat = [flat_filtered(x, octave, args.nside) for x in (flats, np.log(flats))]
        of_flats = figures(*np.reshape(flat, (2, len(flats), -1))).std(1, ddof=1)
        filtered = [[sky_filtered(x, octave) for x in maps] for maps in (skies, np.log(skies))]
        nested = np.array([hp.reorder(maps, r2n=True) for maps in filtered])
        for parts, found in zip((12, 1), ratios.values(), strict=True):
            patches = nested.reshape(2, len(skies), parts, -1)
            of_skies = np.sqrt(figures(*patches).var(1, ddof=1).mean(-1))
            found.append(of_skies / of_flats * math.sqrt(patches.shape[-1] / flats[0].size))

    for parts, (region, found) in zip((12, 1), ratios.items(), strict=True):
        error = math.sqrt(1 / (2 * parts * (len(skies) - 1)) + 1 / (2 * (len(flats) - 1)))
        names = ("bandpowers of I", "bandpowers of log I", "flatness of log I")
        for name, ratio in zip(names, np.sqrt(np.mean(np.square(found), 0)), strict=True):
            table.within(f"scatter of {name} on {region} (± {error:.0%})", ratio, 0.7, 1.4)


ROWS = {
    "spectra": spectra,
    "evenness": sphere_evenness.evenness,
    "classifier": sphere_classifier.classifier,
    "scatter": scatter,
    "template": sphere_template.template,
    "example": sphere_template.whole_sky_example,
    "cost": sphere_cost.pixel_cost,
    "footprint": sphere_cost.footprint_cost,
    "foscat": sphere_cost.foscat,
    "large": sphere_cost.large_skies,
}


def main():
    parser = options(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(ROWS))
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="a folder with mhd/, healpix/ and sky/"
    )
    parser.add_argument("--tools", type=Path, metavar="DIR", help="the folder of judge.py")
    parser.add_argument("--nside", type=int, help="256, or 64 with --quick")
    parser.add_argument(
        "--largest",
        type=int,
        default=2048,
        help="the nside of the row `large`",
    )
    args = parser.parse_args()
    args.nside = args.nside or (64 if args.quick else 256)
    left_out = ("large", "foscat", "example") if args.quick else ("large",)
    with Table() as table:
        for name in args.only or [name for name in ROWS if name not in left_out]:
            ROWS[name](table, args)


if __name__ == "__main__":
    main()
