"""Are the parametric posterior's widths right? Each pixel is sampled many times and put on a grid.

A run is right if the standard deviation of every amplitude and spectral parameter is within 10% of
the grid's. The pixels run from undetected to very bright, and each has its own spectra and noise.
"""

import numpy as np
import posterior_grid as grid
import study

import dustgen
from dustgen.sky.instruments import Channel, Instrument, instrument

CASES = {
    "LiteBIRD, Q and U": ("litebird", "QU", {}),
    "LiteBIRD, Q and U, flat prior": ("litebird", "QU", {"prior": "flat"}),
    "LiteBIRD, I": ("litebird", "I", {}),
    "Planck, Q and U": ("planck", "QU", {}),
    "Planck, I": ("planck", "I", {}),
    "Planck, I, flat prior": ("planck", "I", {"prior": "flat"}),
    "SO, Q and U": ("so_sat", "QU", {}),
    "SO, Q and U, a prior on β_d": ("so_sat", "QU", {"priors": {"dust.beta": (1.55, 0.1)}}),
}
PIXEL = 60
"""The side of a pixel in arcmin, which sets the noise."""
TOLERANCE = 0.1


def survey_of(name: str, fields: str) -> tuple[Instrument, grid.Survey]:
    """An instrument's bandpasses and white noise, without beams: for dustgen and for the grid."""
    channels = [c for c in instrument(name).channels if c.depth(fields[0])]
    nu = np.concatenate([c.band.nodes for c in channels])
    response, start = np.zeros((len(nu), len(channels))), 0
    for column, channel in enumerate(channels):
        power = 2 if channel.band.response == "intensity" else 0
        weights = np.array(channel.band.weights) * np.array(channel.band.nodes) ** power
        response[start : start + len(weights), column] = weights / weights.sum()
        start += len(weights)
    noise = np.array([c.depth(fields[0]) for c in channels]) / PIXEL
    return Instrument(name, tuple(Channel(c.band) for c in channels)), grid.Survey(
        nu, response, noise
    )


def observed(
    survey: grid.Survey, fields: str, brightness: float, random: np.random.Generator
) -> np.ndarray:
    """Data (field, band) of a pixel whose dust has a signal-to-noise ratio of `brightness`."""
    beta_s, beta_d, temperature = random.normal([-3.1, 1.55, 20], [0.2, 0.15, 3])
    dust = survey.dust(np.array(beta_d), np.array(temperature))
    dust *= brightness / np.linalg.norm(dust / survey.noise)
    synchrotron = survey.synchrotron(np.array(beta_s))
    synchrotron *= brightness * 10 ** random.uniform(-2, 0.3)
    synchrotron /= np.linalg.norm(survey.synchrotron(np.array(beta_s)) / survey.noise)
    if fields == "I":
        sky = (random.normal(0, 70) * survey.cmb() + synchrotron + dust)[None]
    else:
        angles = random.uniform(0, 2 * np.pi, 3)
        spectra = np.array([0.5 * survey.cmb(), synchrotron, dust])
        sky = np.array([np.cos(angles), np.sin(angles)]) @ spectra
    return random.normal(sky, survey.noise)


def sampled(
    bands: Instrument, noise: np.ndarray, fields: str, data: np.ndarray, runs: int, **options
) -> dustgen.separation.Separation:
    """The posteriors of `runs` copies of a pixel."""
    copies = np.repeat(data.T[:, :, None, None], runs, -1)
    maps = dustgen.Maps(copies, fields=fields, freqs=bands.freqs, unit="uK_RJ", axes="band,field")
    return dustgen.separate(
        maps, instrument=bands, noise=noise, components=grid.AMPLITUDES, posterior=True, **options
    )


def width_errors(result: dustgen.separation.Separation, exact: dict) -> np.ndarray:
    """Each run's largest fractional error in a width."""
    ratios = [
        result.errors[name].data[0, 0, :, 0] / sigma[:, None] for name, (_, sigma) in exact.items()
    ]
    return abs(np.concatenate(ratios) - 1).max(0)


def main() -> None:
    arguments = study.options(__doc__).parse_args()
    pixels, runs = (8, 12) if arguments.quick else (24, 100)
    print(f"{pixels} pixels a case, with dust at 1 to 30,000 σ, and {runs} runs of each.")
    with study.Table() as table:
        for seed, (case, (name, fields, options)) in enumerate(CASES.items()):
            bands, survey = survey_of(name, fields)
            random, errors, flagged = np.random.default_rng(seed), [], []
            for brightness in np.geomspace(1, 3e4, pixels):
                data = observed(survey, fields, brightness, random)
                exact = grid.moments(survey, data, positive=fields == "I", **options)
                run = options | {"seed": int(random.integers(2**31)), "device": arguments.device}
                result = sampled(bands, survey.noise, fields, data, runs, **run)
                errors.append(width_errors(result, exact))
                # Copies of one draw of the noise can pass for a map that misfits. It is no excuse.
                flagged.append(result["flag"].data[0, 0, 0, 0] == 2)
            right, flags = np.array(errors) <= TOLERANCE, np.array(flagged)
            table.within(f"{case}: right, in the worst pixel", right.mean(1).min(), low=0.95)
            table.within("  runs that are wrong and not flagged", (~right & ~flags).sum(), high=0)
            table.within("  share of runs flagged as not converged", flags.mean(), high=0.02)
            table.show("  largest error in a width", f"{np.max(errors):.1%}")


if __name__ == "__main__":
    main()
