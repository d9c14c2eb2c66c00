"""The rows of sphere.py on seams, grids and directions, in the finest octave of log I.

Each figure has its jackknife error σ over the skies.
"""

import math

import healpy as hp
import numpy as np
import torch
from scipy.spatial.transform import Rotation
from sphere_skies import SEED, band, filtered_alm, natural_skies

from dustgen.runtime import generator
from dustgen.synthesis.sphere import sweeps
from dustgen.synthesis.sphere.tile_model import HIGHEST
from dustgen.synthesis.sphere.tiling import TileShape, tile_frames

LIMIT = 0.05
POLAR_CAP = math.radians(20)
SEAM = 0.75
"""A pixel is on a seam if no tile has this share of it."""


def sweep_tiles(nside, seed, number):
    """The shape of a sky's tiles, and their frames (sweep, tile, 3, 3), as sweeps.py draws them."""
    pixel = HIGHEST / (2 * nside)
    shape = TileShape(sweeps.tile_side(pixel), pixel)
    stream = generator(seed, number, sweeps.TEXTURE, int(math.pi / pixel), sweeps.TURNS)
    quaternions = torch.randn(sweeps.SWEEPS + 1, 4, generator=stream).double().numpy()
    turns = Rotation.from_quat(quaternions[1:]).as_matrix()
    return shape, tile_frames(shape) @ turns.swapaxes(1, 2)[:, None]


def windows(shape, frames, points):
    """The window of each tile at unit vectors (point, 3), as (tile, point)."""
    return shape.window(torch.tensor(points), torch.tensor(frames)).numpy()


def base_edges(nside):
    """The pixels within two of an edge of HEALPix's twelve base pixels."""
    pixels = np.arange(12 * nside**2)
    around = hp.get_all_neighbours(nside, pixels)
    around = np.where(around < 0, pixels, around)
    base = hp.ring2nest(nside, pixels) // nside**2
    return (base[around] != base).any(0)[around].any(0)


def on_tile_axes(gradient, points, frames):
    """Tangent vectors (point, 3) as x + iy, carried along great circles to their tiles' centres."""
    centres = frames[:, 2]
    lean = (gradient * centres).sum(1) / (1 + (points * centres).sum(1))
    carried = gradient - lean[:, None] * (points + centres)
    return (carried * frames[:, 0]).sum(1) + 1j * (carried * frames[:, 1]).sum(1)


def judged(table, name, expected, figure, by_sky):
    """A row for a figure of the means over skies of some sums (sky, ...)."""
    by_sky = np.array(by_sky)
    others = [figure(np.delete(by_sky, sky, 0).mean(0)) for sky in range(len(by_sky))]
    value, error = figure(by_sky.mean(0)), math.sqrt(len(by_sky) - 1) * np.std(others)
    passed = abs(value - expected) <= LIMIT
    table.check(name, f"{expected} ± {LIMIT}", f"{value:.3f} ± {error:.3f}", passed)


def evenness(table, args):
    nside, skies = args.nside, natural_skies(args)[1]
    theta, phi = hp.pix2ang(nside, np.arange(skies.shape[1]))
    points = hp.ang2vec(theta, phi)
    east = np.stack([-np.sin(phi), np.cos(phi), 0 * phi], -1)
    south = np.cross(east, points)
    regions = {
        "the poles": np.minimum(theta, math.pi - theta) < POLAR_CAP,
        "the edges of base pixels": base_edges(nside),
    }

    moments, harmonics = {}, {}
    for number, sky in enumerate(skies):
        alm = filtered_alm(np.log(sky), band(nside))
        fine, along_theta, along_phi = hp.alm2map_der1(alm, nside)
        shape, frames = sweep_tiles(nside, SEED, number)
        shares = windows(shape, frames[-1], points)
        regions["the last seams"] = shares.max(0) < SEAM * shares.sum(0)
        for name, region in regions.items():
            means = [[np.mean(fine[part] ** n) for n in (2, 4)] for part in (region, ~region)]
            moments.setdefault(name, []).append(means)

        # If the power of the gradient at an angle ψ is ∝ 1 + a cos m(ψ − ψ₀), a = 2 |⟨exp imψ⟩|.
        gradient = along_theta[:, None] * south + along_phi[:, None] * east
        axes = {
            "the meridians": along_theta + 1j * along_phi,
            "the last tiles": on_tile_axes(gradient, points, frames[-1][shares.argmax(0)]),
        }
        for name, g in axes.items():
            for m in (2, 4):
                mean = np.average(np.exp(1j * m * np.angle(g)), weights=abs(g) ** 2)
                harmonics.setdefault((name, m), []).append(mean)

    for name, by_sky in moments.items():
        judged(table, f"power at {name}, over the rest", 1, lambda x: x[0, 0] / x[1, 0], by_sky)
        judged(table, f"flatness at {name}, over the rest", 1, _flatness_ratio, by_sky)
    for (name, m), by_sky in harmonics.items():
        judged(table, f"{m}-fold preference against {name}", 0, lambda x: 2 * abs(x), by_sky)


def _flatness_ratio(moments):
    inside, outside = moments[:, 1] / moments[:, 0] ** 2
    return inside / outside
