"""A sky in two layers: x = large scales + strength × texture.

x are the local maps (field, ring, longitude) of one band on the grid of some `ChannelHarmonics`,
such as log I, Q/I and U/I. Everything here takes plain arrays, and needs no descent.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from dustgen.maps.stretch import Stretch
from dustgen.synthesis.polarisation import LocalPolarisation
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.field import FieldCoupling
from dustgen.synthesis.sphere.resolution import FWHM, gaussian

PASSES, BLUR = 10, 3.5
"""Of `restored`, and the σ of its beam times the join. That beam has all but ended at the join."""
MOST_CHANGE = 2.0
"""One pass at most halves or doubles I."""
RINGS_AT_ONCE = 128


def textured(
    large: np.ndarray,
    strength: np.ndarray,
    texture: np.ndarray,
    coupling: FieldCoupling,
    harmonics: ChannelHarmonics,
) -> np.ndarray:
    """The local maps of a sky.

    Parameters
    ----------
    large
        Its large scales, (field, ring, longitude). Their Q/I and U/I give the magnetic field.
    strength
        Factors for the texture, of that shape. Those of Q and U are for the E and B parts.
    texture
        The coefficients (field, ℓm) of an isotropic texture, without its large scales.
    coupling, harmonics
        How it follows the field, and the transforms of these fields.
    """
    q, u = coupling.pairs[0] if coupling.pairs else (0, 0)
    return large + coupling.applied(texture, large[q] + 1j * large[u], harmonics, strength)


@dataclass(frozen=True, eq=False)
class LocalMaps:
    """How the local maps of one band, (field, ring, longitude), give its scaled I, Q and U."""

    stretches: tuple[Stretch, ...]
    polarisation: LocalPolarisation

    def physical(self, local: np.ndarray) -> np.ndarray:
        maps = np.empty_like(local)
        for start in range(0, local.shape[1], RINGS_AT_ONCE):
            part = np.s_[:, start : start + RINGS_AT_ONCE]
            rows = zip(self.stretches, torch.from_numpy(local[part]), strict=True)
            values = torch.stack([stretch.inverse(row) for stretch, row in rows])
            maps[part] = self.polarisation.inverse(values[None, None])[0, 0].numpy()
        return maps

    def slopes(self, local: np.ndarray) -> np.ndarray:
        """d physical / d local of each field, where the polarisation is far under its ceiling."""
        slopes = np.empty_like(local)
        for row, stretch in enumerate(self.stretches):
            slopes[row] = stretch.width
            if stretch.kind != "linear":
                slopes[row] *= np.exp(local[row]) if stretch.kind == "log" else np.cosh(local[row])
        if self.polarisation.has_fractions:
            maps = torch.from_numpy(self.physical(local))[None, None]
            slopes[list(self.polarisation.pair)] = self.polarisation.intensity_of(maps)[
                0, 0
            ].numpy()
        return slopes


def restored(
    sky: np.ndarray,
    wanted: np.ndarray,
    joins: np.ndarray,
    is_kept: np.ndarray,
    local: LocalMaps,
    harmonics: ChannelHarmonics,
) -> np.ndarray:
    """Local maps whose I, Q and U have some large scales. Texture in log I raises the mean of I.

    Each pass multiplies I by what is wanted over what there is, both under a Gaussian beam. Any
    sharper window would spread rings around a bright source.

    Parameters
    ----------
    sky
        The result of `textured`.
    wanted
        The coefficients (field, ℓm) of scaled I, Q and U.
    joins, is_kept
        For each field: the multipole where they end, and whether they are to be imposed.
    local, harmonics
        The meaning of the maps, and transforms between these coefficients and the sky's grid.
    """
    sky, scalars = sky.copy(), replace(harmonics, pairs=())
    logarithms = [row for row, stretch in enumerate(local.stretches) if stretch.kind == "log"]
    beams = gaussian(np.arange(harmonics.lmax + 1), BLUR / joins[:, None])
    for _ in range(PASSES):
        slopes = local.slopes(sky)
        around = scalars.to_grid(scalars.filtered(scalars.from_grid(slopes), beams))
        lack = wanted - harmonics.from_grid(local.physical(sky))
        change = harmonics.to_grid(harmonics.filtered(lack, beams * is_kept[:, None]))
        change /= np.maximum(around, slopes / 30)
        change[logarithms] = np.log((1 + change[logarithms]).clip(1 / MOST_CHANGE, MOST_CHANGE))
        sky += change
    return sky


def inpainted(
    maps: np.ndarray, known: np.ndarray, pairs: tuple[tuple[int, int], ...]
) -> np.ndarray:
    """HEALPix maps (field, pixel), continued smoothly from their `known` pixels into the rest.

    Each pass adds the local mean of what is left, under a kernel half as wide as the last.
    """
    if known.all():
        return maps
    nside, level = math.isqrt(len(known) // 12), np.zeros_like(maps)
    for row in set(range(len(maps))).difference(*pairs):
        level[row] = maps[row, known].mean()
    sigma, finest = 1.0, math.radians(58.6 / nside) * 1.5 / FWHM
    while sigma > finest / 2:
        sigma = max(sigma, finest)
        harmonics = ChannelHarmonics(min(math.ceil(4 / sigma), 3 * nside - 1), len(maps), pairs)
        harmonics = replace(harmonics, count=len(maps) + 1)
        rows = np.concatenate([np.where(known, maps - level, 0), known[None]])
        beam = gaussian(np.arange(harmonics.lmax + 1), sigma)
        sums = harmonics.to_healpix(
            harmonics.filtered(harmonics.from_healpix(rows, 0), beam), nside
        )
        level += sums[:-1] / np.hypot(sums[-1], 0.1)
        sigma /= 2
    return np.where(known, maps, level)
