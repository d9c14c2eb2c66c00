"""The rows of galaxy.py that compare the shapes of log I with those of Planck's E(B−V).

That map holds more than dust, and was sampled without smoothing. So every map loses its point
sources and the Magellanic Clouds, and the skies gain its aliasing and its noise.
"""

import healpy as hp
import numpy as np
import torch
from astropy.io import fits

from dustgen.stats.minkowski import minkowski_functionals

NSIDE = 256
RJ_PER_MAGNITUDE = 595
"""µK_RJ at 353 GHz for an E(B−V) of 1."""
THRESHOLDS = np.linspace(-3, 3, 25)
MAGELLANIC_CLOUDS = ((280.5, -32.9, 6), (302.8, -44.3, 3))
"""l, b and a radius, in degrees."""
FINEST = slice(300, 451)
"""The multipoles whose local power the aliased ones follow."""


def galactic_vectors(frame):
    return np.array(hp.Rotator(coord=[frame, "G"])(hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2))))


def latitudes(frame="G"):
    """|b| in degrees of the pixels of a map in some frame."""
    return np.degrees(np.arcsin(abs(galactic_vectors(frame)[2]).clip(0, 1)))


def compared_sky(frame):
    mask, vectors = latitudes(frame) > 30, galactic_vectors(frame)
    for lon, lat, radius in MAGELLANIC_CLOUDS:
        mask &= hp.ang2vec(lon, lat, lonlat=True) @ vectors < np.cos(np.radians(radius))
    return mask


def smoothed(values, degrees):
    return hp.smoothing(values.astype(float), fwhm=np.radians(degrees), lmax=200, iter=0)


def logarithm(intensity):
    return np.log(intensity.astype(float).clip(1))


def filtered(values, corners):
    """A map through a smooth band, which starts, is full, and ends at four multipoles."""
    band = np.sin(np.pi / 2 * np.interp(np.arange(corners[-1] + 1), corners, [0, 1, 1, 0])) ** 2
    return hp.alm2map(hp.almxfl(hp.map2alm(values, lmax=corners[-1], iter=0), band), NSIDE)


def small_scales(intensity, mask):
    """log I over ℓ = 100 to 400, with an rms of 1 in the mask."""
    values = filtered(logarithm(intensity), [80, 120, 350, 450])
    return values / values[mask].std()


def without_sources(intensity, mask):
    """A source is one pixel that outshines all its neighbours by 3 times the usual roughness."""
    values, pixels = logarithm(intensity), np.arange(len(intensity))
    neighbours = hp.get_all_neighbours(NSIDE, pixels)
    around = np.sort(values[np.where(neighbours < 0, neighbours[0], neighbours)], 0)
    median = around[3:5].mean(0)
    roughness = 1.48 * np.median(abs(values - median)[mask])
    return np.where(values - around[-1] > 3 * roughness, np.exp(median), intensity)


def log_spectrum(intensity, mask):
    """C_ℓ of log I in the mask, up to ℓ = 700."""
    window = smoothed(mask, 5).clip(0, 1) ** 4
    rough = hp.smoothing(logarithm(intensity), beam_window=np.clip(np.arange(701) / 40 - 1, 0, 1),
                         lmax=700, iter=0)  # fmt: skip
    return hp.anafast(rough * window, lmax=700, iter=0) / np.mean(window**2)


def aliased_share(spectrum):
    """The white part of a C_ℓ = A ℓⁿ + N, over its power law at the `FINEST` multipoles."""
    ell = np.arange(100, 701)

    def fitted(slope):
        terms = np.stack([ell**slope, np.ones(len(ell))], 1) / spectrum[ell, None]
        (level, white), misfit = np.linalg.lstsq(terms, np.ones(len(ell)), rcond=None)[:2]
        return misfit[0], white / (level * np.mean(np.arange(701.0)[FINEST] ** slope))

    return min(map(fitted, np.arange(-3.2, -2.2, 0.02)))[1]


def aliased(intensity, mask, share, rng):
    """Scales finer than a pixel come back as white noise, which is strong where they are."""
    power = log_spectrum(intensity, mask)[FINEST].mean() * share
    local = smoothed(filtered(logarithm(intensity), [250, 300, 450, 500]) ** 2, 2).clip(0)
    variance = power / hp.nside2pixarea(NSIDE) * local / local[mask].mean()
    return intensity * np.exp(np.sqrt(variance) * rng.standard_normal(len(intensity)))


def faintest(intensity):
    """The mean and the spectrum of the faintest 5% of a sky."""
    level = smoothed(logarithm(intensity), 6)
    window = smoothed(level < np.quantile(level, 0.05), 3).clip(0, 1) ** 2
    mean = np.average(intensity, weights=window)
    spectrum = hp.anafast((intensity - mean) * window, lmax=450, iter=0) / np.mean(window**2)
    return mean, np.convolve(spectrum, np.ones(21) / 21, "same")


def shape_of(intensity, mask):
    """The flatness of `small_scales`, and their Minkowski functionals on HEALPix's 12 faces."""
    values = small_scales(intensity, mask)
    face, y, x = np.indices((12, NSIDE, NSIDE))
    pixels = hp.xyf2pix(NSIDE, x, y, face).reshape(-1, NSIDE)
    weights = mask[pixels] * 1.0
    weights[::NSIDE] = 0
    functionals = minkowski_functionals(
        torch.tensor(values[pixels]), THRESHOLDS.tolist(), weights=torch.tensor(weights)
    )
    return np.mean(values[mask] ** 4), functionals.numpy()


def shapes(table, skies, twins, data):
    if not data:
        table.show("the shapes of Planck's E(B−V)", "needs --data")
        return
    real = RJ_PER_MAGNITUDE * fits.getdata(data / "sky/planck_ebv_nside256_ring.fits.gz").ravel()
    real_mask, mask = compared_sky("C"), compared_sky("G")
    real = without_sources(real, real_mask)
    real_flatness, real_functionals = shape_of(real, real_mask)
    real_level, real_faint = faintest(real)
    real_spectrum = log_spectrum(real, real_mask)
    share = aliased_share(real_spectrum)
    table.show("E(B−V): white power over that of dust, at ℓ = 300 to 450", share)
    ratio = log_spectrum(skies[0].stokes[0], mask)[100:400] / real_spectrum[100:400]
    table.show("power of log I in the first sky, over E(B−V)'s", ratio.mean())

    def as_observed(sky, seed):
        # What E(B−V) has on the faintest sky beyond dust is noise and the infrared background.
        intensity = aliased(sky.stokes[0], mask, share, np.random.default_rng(seed))
        level, faint = faintest(intensity)
        np.random.seed(seed)
        noise = hp.synfast((real_faint - faint).clip(0) * (np.arange(451) > 60), NSIDE)
        return without_sources(intensity - level + real_level + noise, mask)

    distances, flatnesses = [], []
    for group in (skies, twins):
        measured = [shape_of(as_observed(sky, seed), mask) for seed, sky in enumerate(group)]
        flatness, functionals = (np.mean(x, 0) for x in zip(*measured, strict=True))
        differences = np.linalg.norm(functionals - real_functionals, axis=1)
        distances.append([abs(flatness - real_flatness), *differences])
        flatnesses.append(flatness)
    text = "{:.1f}, {:.1f}, {:.1f}".format(real_flatness, *flatnesses)
    table.show("flatness of log I: E(B−V), the Galaxy, its twin", text)
    names = ["flatness", "area", "perimeter", "Euler characteristic"]
    for name, ours, twin in zip(names, *distances, strict=True):
        table.within(f"{name}: distance from E(B−V) over the twin's", ours / twin, high=0.5)
