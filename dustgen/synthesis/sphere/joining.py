"""How much amplitude a sky lacks just beyond its join, for I, E and B to have no step there."""

import math
from dataclasses import replace

import numpy as np

from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.resolution import FWHM, gaussian

BELOW, ABOVE = (0.5, 0.8), (0.9, 1.35)
"""The multipoles on either side of the join whose power is compared, in units of its own."""
REACH = 4.0
"""Local powers are averaged under a Gaussian whose FWHM is this many wavelengths of the join."""
ZONES = (0.15, 0.5, 0.78, 0.95)
"""The middles of the zones, as quantiles of the brightness."""


class Join:
    """Compares the two sides of the join, in maps (field, ring, longitude) of I, Q and U.

    Both measures give ln(power below / power above) as maps, with E and B in the places of Q and U.

    Parameters
    ----------
    harmonics
        Of the maps.
    joins, slopes
        (field, 1): the multipole, and the slope of the C_ℓ that counts as having no step.
    highest
        The texture fades beyond this multipole. A join near it is judged by what comes before.
    brightness
        A smooth map (ring, longitude) that orders the sky into zones, or None for one zone.
    """

    def __init__(
        self,
        harmonics: ChannelHarmonics,
        joins: np.ndarray,
        slopes: np.ndarray,
        highest: int,
        brightness: np.ndarray | None,
    ) -> None:
        self.harmonics, ell = harmonics, np.arange(harmonics.lmax + 1)
        joins = np.minimum(joins, highest / ABOVE[1])
        self.kernels = gaussian(ell, REACH * 2 * math.pi / FWHM / joins)
        self.zones = _zones(brightness, harmonics)

        # The edge of a zone would scatter the largest scales into both sides.
        self.high_pass = 1 - gaussian(ell, 1.5 / joins)
        expected = (2 * ell + 1) * ell.clip(1) ** slopes * self.high_pass**2
        self.sides = []
        for start, end in (BELOW, ABOVE):
            x = ((ell / joins - start) / (end - start) * 0.7 + 0.15).clip(0, 1)
            window = np.sin(math.pi * x)
            self.sides.append(window / np.sqrt((window**2 * expected).sum(1, keepdims=True)))

    def local_steps(self, maps: np.ndarray, level: np.ndarray) -> np.ndarray:
        """Around each point, where the maps have some level. E and B count together."""
        harmonics, scalars = self.harmonics, replace(self.harmonics, pairs=())
        alm, powers = harmonics.from_grid(self._rough(maps) / level), []
        for window in self.sides:
            power = harmonics.to_grid(harmonics.filtered(alm, window)) ** 2
            for pair in map(list, harmonics.pairs):
                power[pair] = power[pair].sum(0)
            power = scalars.to_grid(scalars.filtered(scalars.from_grid(power), self.kernels))
            powers.append(power.clip(1e-2 * np.median(power, (1, 2), keepdims=True) + 1e-30))
        return np.log(powers[0] / powers[1])

    def zone_steps(self, maps: np.ndarray) -> np.ndarray:
        """In each zone as a whole, as its spectra would show them."""
        harmonics, rough, steps = self.harmonics, self._rough(maps), []
        modes = 2 * np.arange(harmonics.lmax + 1) + 1
        for zone in self.zones:
            alm = harmonics.from_grid(rough * np.sqrt(zone))
            power = np.stack([harmonics.spectrum(row, row) for row in alm]).clip(1e-30) * modes
            below, above = ((power * window**2).sum(1) for window in self.sides)
            steps.append(np.log(below / above))
        return np.tensordot(np.array(steps, np.float32).T, self.zones, 1)

    def _rough(self, maps: np.ndarray) -> np.ndarray:
        harmonics = self.harmonics
        return harmonics.to_grid(harmonics.filtered(harmonics.from_grid(maps), self.high_pass))


def _zones(brightness: np.ndarray | None, harmonics: ChannelHarmonics) -> np.ndarray:
    """Smooth windows (zone, ring, longitude) that sum to 1, from the faintest sky upwards."""
    if brightness is None:
        return np.ones((1, *harmonics.grid), np.float32)
    # Rings are picked at even steps of cos θ, so that each pixel stands for the same area.
    heights = np.cumsum(harmonics.areas) * harmonics.grid[1]
    rings = np.searchsorted(heights, (np.arange(len(heights)) + 0.5) / len(heights))
    knots = np.quantile(brightness[rings, ::4], ZONES)
    place = np.interp(brightness, knots, range(len(ZONES))).astype(np.float32)
    distance = abs(place - np.arange(len(ZONES), dtype=np.float32)[:, None, None]).clip(0, 1)
    return np.cos(math.pi / 2 * np.sin(math.pi / 2 * distance) ** 2) ** 2
