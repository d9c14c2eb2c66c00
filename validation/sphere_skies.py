"""The example, the skies and the filters that the rows of sphere.py share."""

import math
from functools import cache

import healpy as hp
import numpy as np
import torch

import dustgen
from dustgen.maps.polarisation import qu_to_eb

SEED = 0
LOWEST = 30


def example_of(args, fields, side=None, nside=None):
    """The flat example, with the pixels of a sky."""
    side = side or (128 if args.quick else 256)
    if args.data:
        x = np.load(args.data / "mhd" / "iqu_512.npy")
        x = x.reshape(3, side, 512 // side, side, -1).mean((2, 4))
    else:
        x = dustgen.simulate(side, seed=0).data[0, 0]
    pixel_size = hp.nside2resol(nside or args.nside, arcmin=True)
    return dustgen.Maps(x[: len(fields)], fields=fields, pixel_size=pixel_size)


def natural_skies(args):
    """The default model of I, and its skies (sky, pixel). They are drawn only once.

    At nside 64 the power at a sky's poles scatters by 11%, so 16 skies could not judge 5%.
    """
    if not hasattr(args, "natural_skies"):
        model = dustgen.Model(example_of(args, "I"), device=args.device)
        skies = model.sample(16 if args.nside > 64 else 48, SEED, nside=args.nside)
        args.natural_skies = model, skies.data[:, 0, 0, 0]
    return args.natural_skies


def band(low):
    """A smooth filter, as a function of ℓ, that passes the octave from `low` to twice that."""
    return lambda ell: np.sin(math.pi * np.log2(np.clip(ell / low, 1, 2)))


@cache
def multipoles(side, nside):
    """ℓ of the modes of `fft2`, for a flat map with the pixels of a sky."""
    k = 2 * math.pi * np.fft.fftfreq(side, hp.nside2resol(nside))
    return np.hypot(k, k[:, None])


def flat_filtered(maps, transfer, nside):
    """Flat maps (..., y, x) under a filter."""
    return np.fft.ifft2(np.fft.fft2(maps) * transfer(multipoles(maps.shape[-1], nside))).real


def filtered_alm(sky, transfer):
    """The coefficients of one sky up to ℓ = 2 nside, under a filter."""
    lmax = 2 * hp.get_nside(sky)
    return hp.almxfl(hp.map2alm(sky.astype(float), lmax), transfer(np.arange(lmax + 1)))


def sky_filtered(sky, transfer, nside=None):
    """One sky under a filter, on its own pixels or on others."""
    return hp.alm2map(filtered_alm(sky, transfer), nside or hp.get_nside(sky))


def compare_spectra(table, skies, example, lowest=LOWEST):
    """Means of ℓ² C_ℓ over the modes of each octave, in skies (sky, 3, pixel) and their example."""
    nside = hp.get_nside(skies[0])
    of_sky = np.mean([hp.anafast(sky.astype(float), lmax=2 * nside, iter=0) for sky in skies], 0)
    ell = np.arange(2 * nside + 1)

    i, q, u = torch.tensor(example.data[0, 0])
    modes = np.fft.fft2([i, *qu_to_eb(q, u)]) * hp.nside2resol(nside) / len(i)
    of_flat = np.array([modes[a] * modes[b].conj() for a, b in [(0, 0), (1, 1), (2, 2), (0, 1)]])
    flat_ell = multipoles(len(i), nside)

    high = 2 * nside
    while (low := high // 2) >= lowest:
        ring = (flat_ell >= low) & (flat_ell < high)
        flat = (of_flat.real * flat_ell**2)[:, ring].mean(1)
        sky = np.average((of_sky * ell**2)[:4, low:high], 1, 2 * ell[low:high] + 1)
        for name, ratio in zip(("TT", "EE", "BB"), sky / flat, strict=False):
            table.within(f"ℓ = {low} to {high}: {name} over the example's", ratio, 0.95, 1.05)
        te = [x[3] / math.sqrt(x[0] * x[1]) for x in (sky, flat)]
        table.within(
            f"ℓ = {low} to {high}: error of the TE correlation", te[0] - te[1], -0.05, 0.05
        )
        high = low
