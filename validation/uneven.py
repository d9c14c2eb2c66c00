"""Are envelopes found where there is one, and only there, and are realisations like the example?

MHD is the file iqu_512.npy, and `--observed` a folder with Planck's maps of the Rosette nebula.
The simulated cloud needs neither.
"""

from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, label
from study import Table, options

import dustgen
from dustgen.maps.domain import Domain
from dustgen.runtime import pick_device
from dustgen.stats.spectra import power_spectra
from dustgen.synthesis.envelope import split
from dustgen.synthesis.transform import fit_transform
from dustgen.synthesis.uneven import are_uneven, own_envelope

SIDE = 128
Y, X = (np.mgrid[:SIDE, :SIDE] + 0.5) / SIDE - 0.5
GAINS = {
    "gradient of 10": 10**X,
    "plane of 10": 1 + 9 * np.exp(-0.5 * (Y / 0.08) ** 2),
    "oblique plane of 10": 1 + 9 * np.exp(-0.5 * ((Y - 0.6 * X) / 0.08) ** 2),
    "cloud of 10": 1 + 9 * np.exp(-0.5 * (X**2 + Y**2) / 0.1**2),
}


def has_envelope(example, device):
    """What a fit would decide, without the rest of its work."""
    domain = Domain.of(example, device)
    transform = fit_transform([example], [domain], polarisation="fractions")
    channels = transform.channels_on(example.data, domain)
    return are_uneven([own_envelope(channels, domain, example.shape, transform)], [domain])


def crops(values, side, count):
    shifts = np.random.default_rng(side).integers(values.shape[-1], size=(count, 2))
    parts = (np.roll(values, shift, (-2, -1))[..., :side, :side] for shift in shifts)
    return [dustgen.Maps(part, fields="IQU", periodic=False) for part in parts]


def compare(table, name, example, device):
    """The rows on realisations, which are returned."""
    model = dustgen.Model(example, scatter="none", device=device)
    table.check(f"{name}: envelope", "found", "", bool(model.fitted.envelopes))
    samples = model.sample(4, seed=0)
    domain, edges = Domain.of(example), np.pi / 2.0 ** np.arange(6, 0, -1)

    def power(maps):
        log_i = domain.embed(torch.tensor(np.log(maps.data[:, 0, 0])))
        return power_spectra(log_i, edges, domain=domain).power.mean(0)

    ratios = power(samples) / power(example)
    table.show(f"{name}: power of log I by octave", f"{ratios.min():.2f} to {ratios.max():.2f}")
    verdict = dustgen.validate(example, samples, device=device).verdict
    table.check(f"{name}: verdict", "not fail", verdict, verdict != "fail")
    return samples


def known_envelopes(table, sky, device):
    log_i = np.log(sky[0])
    fine = log_i - gaussian_filter(log_i, SIDE / 16, mode="wrap")
    for name, gain in GAINS.items():
        example = dustgen.Maps(sky * gain, fields="IQU")
        x = torch.tensor(log_i + np.log(gain))[None, None]
        _, texture = split(x, Domain.of(example).periodic, ())
        likeness = np.corrcoef(texture.ravel(), fine.ravel())[0, 1]
        table.within(f"{name}: correlation of the texture with the true one", likeness, 0.85)
        compare(table, name, example, device)


def rosette(table, folder, device):
    paths = [folder / f"rosette_planck_353GHz_{field}.fits" for field in "IQU"]
    example = dustgen.read(paths, fields="IQU", convention="cosmo")
    limit, holes = np.quantile(example.data[0, 0, 0], 0.05), 0
    for image in compare(table, "Rosette", example, device).data[:, 0, 0]:
        # A hole is a faint region of 20 pixels or more that touches no edge.
        regions, count = label(image < limit)
        at_edges = np.r_[regions[0], regions[-1], regions[:, 0], regions[:, -1]]
        holes += sum((regions == i).sum() >= 20 for i in range(1, count + 1) if i not in at_edges)
    table.within("Rosette: holes in 4 realisations", holes, high=0)


def main():
    parser = options(__doc__)
    parser.add_argument("mhd", nargs="?", type=Path, metavar="MHD")
    parser.add_argument("--observed", type=Path, metavar="DIR")
    args = parser.parse_args()
    count, device = 40 if args.quick else 160, pick_device(args.device)
    clouds = dustgen.simulate(SIDE, seed=0, n=count, device=device)
    homogeneous = {
        "clouds": [clouds[index] for index in range(count)],
        "open crops of a cloud, 64²": crops(clouds.data[0, 0], 64, count),
    }
    sky = clouds.data[0, 0]
    if args.mhd:
        mhd = np.load(args.mhd)
        sky = mhd.reshape(3, SIDE, 4, SIDE, 4).mean((2, 4))
        homogeneous |= {f"open MHD crops, {side}²": crops(mhd, side, count) for side in (64, 128)}
    with Table() as table:
        for name, examples in homogeneous.items():
            share = np.mean([has_envelope(example, device) for example in examples])
            table.within(f"{name}: share that get an envelope", share, high=0.2 * ("crop" in name))
        known_envelopes(table, sky, device)
        if args.observed:
            rosette(table, args.observed, device)


if __name__ == "__main__":
    main()
