"""The row of sphere.py in which a network tries to tell skies from flat realisations.

Both are log I, end at ℓ = 2 nside, and are cut into tiles at random places and angles.
"""

import math

import healpy as hp
import numpy as np
from scipy.ndimage import map_coordinates
from scipy.signal import resample
from scipy.spatial.transform import Rotation
from sphere_skies import example_of, flat_filtered, sky_filtered
from study import tool

import dustgen
from dustgen import stats

TILE = 32
"""The side of the tiles, in pixels. Wider ones would be distorted."""
FINER = 8
"""Tiles are interpolated from maps with so many times finer pixels."""
X, Y = np.indices((TILE, TILE)) - (TILE - 1) / 2


def classifier(table, args):
    """The model is that of the example in its eight orientations."""
    example = example_of(args, "I")
    image = example.data[0, 0, 0]
    copies = [np.rot90(x, turns) for x in (image, image.T) for turns in range(4)]
    examples = example.replace(data=np.array(copies)[:, None, None])
    model = dustgen.Model(examples, scatter="none", device=args.device)
    skies = model.sample(6 if args.quick else 2, seed=0, nside=args.nside).data[:, 0, 0, 0]
    flats = model.sample(2 * math.ceil(skies.size / image.size / 2), seed=1).data[:, 0, 0]

    def limit(ell):
        return np.sin(math.pi / 2 * np.clip((2 - ell / args.nside) / 0.4, 0, 1)) ** 2

    rng = np.random.default_rng(0)
    of_skies = np.concatenate([sky_tiles(np.log(x), limit, rng) for x in skies])
    filtered = flat_filtered(np.log(flats), limit, args.nside)
    of_flats = np.concatenate([flat_tiles(x, rng) for x in filtered])
    auc, error = stats.classifier_test(of_flats[:, None], of_skies[:, None])
    table.within(f"AUC of tiles against flat realisations (± {error:.2f})", auc, high=0.6)
    if args.tools:
        aucs = judged(tool(args.tools / "judge.py"), of_flats, of_skies, 1 if args.quick else 3)
        table.within("the same by judge.py", np.mean(aucs), high=0.6)


def sky_tiles(sky, limit, rng):
    """Stereographic tiles whose pixels are, on average, as wide as the sky's."""
    nside = hp.get_nside(sky)
    pixel = hp.nside2resol(nside) * (1 + (TILE * hp.nside2resol(nside)) ** 2 / 24)
    x, y = pixel * X.ravel(), pixel * Y.ravel()
    points = np.stack([x, y, 1 - (x**2 + y**2) / 4], -1)
    fine = sky_filtered(sky, limit, nside=FINER * nside)
    turns = Rotation.random(4 * (sky.size // TILE**2), rng)
    tiles = [hp.get_interp_val(fine, *hp.vec2ang(turn.apply(points))) for turn in turns]
    return np.reshape(tiles, (-1, TILE, TILE))


def flat_tiles(flat, rng):
    side, count = len(flat), 4 * (flat.size // TILE**2)
    fine = resample(resample(flat, FINER * side, axis=0), FINER * side, axis=1)
    x, y, turn = rng.random((3, count, 1, 1))
    places = FINER * (side * (x + 1j * y) + (X + 1j * Y) * np.exp(2j * math.pi * turn))
    return map_coordinates(fine, [places.imag, places.real], order=1, mode="grid-wrap")


def judged(judge, of_flats, of_skies, networks):
    """The judge cuts its patches from the quarters of periodic maps, so each tile becomes one."""
    high_pass, inner = judge.high_pass, TILE - 4

    def quarters(tiles):
        filtered = high_pass(tiles.reshape(-1, 1, TILE, TILE))[..., 2:-2, 2:-2]
        return filtered.reshape(-1, 1, 4 * inner, inner)

    judge.high_pass = quarters
    # It trains on the even quarters of its example, and tests on the odd ones.
    example = of_flats.reshape(2, -1, TILE, TILE).swapaxes(0, 1).reshape(1, -1, TILE)
    return [judge.auc(example, of_skies[:, None], seed) for seed in range(networks)]
