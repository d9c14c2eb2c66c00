"""The anchor and one realisation on a common grid, ready to be added."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dustgen.galaxy.anchor import Anchor
from dustgen.galaxy.realisation import Realisation, full_power, harmonics_at, whitened
from dustgen.galaxy.settings import GalaxySettings
from dustgen.runtime import generator
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.field import FieldCoupling
from dustgen.synthesis.sphere.resolution import falling

LEAST_GRID = 192
"""The grid resolves at least this multipole, which the windows need."""
FADE = 0.55
"""The anchor starts to give way to the texture at this share of its join."""
ENVELOPE_JOINS = (12, 8, 12)
"""The joins if the large scales are drawn."""
PLANE = math.radians(12)
"""The latitude within which drawn skies keep the mean profile of the Galactic plane."""
CLOUDS = (16, 128)
"""The multipoles of the clouds on which small scales are stronger."""
EXTRA_ROUGHNESS = 0.2
"""Each unit of `non_gaussianity` beyond 1 adds this to the anchor's `roughness`."""
ALIGNMENT = 0.5
"""α of `FieldCoupling`, by which filaments lie along the magnetic field."""
WINDOW_FLOOR = 0.03
"""This is taken off the band-limited windows, so that they are exactly 0 on the Galactic plane."""
TWIN = 4
"""The random stream of the Gaussian texture."""


@dataclass(frozen=True, eq=False)
class Layers:
    """Maps are (..., ring, longitude) on the grid of `harmonics`.

    Attributes
    ----------
    highest
        The multipole up to which the sky has full power.
    kept, drawn
        The filters (3, ℓ) on the anchor and on the texture, for ln I, ξ and the indices.
    large
        The anchor's maps of ln I and ξ.
    texture
        White coefficients for ln I, E and B.
    column
        White coefficients of the whole of ln I, which are the anchor's on its scales.
    strengths
        The maps by which their small scales are multiplied.
    clumping
        The part of those that is not Gaussian: one map, of rms 1.
    windows, shares
        For the anchor's two zones: weights of rms 1 to measure with, and shares that sum to 1.
    """

    harmonics: ChannelHarmonics
    highest: int
    kept: np.ndarray
    drawn: np.ndarray
    large: np.ndarray
    texture: np.ndarray
    column: np.ndarray
    strengths: np.ndarray
    clumping: np.ndarray
    windows: np.ndarray
    shares: np.ndarray

    def mean(self, maps: np.ndarray, zone: int = 0) -> np.ndarray:
        """The mean of maps under a zone's window."""
        return self.harmonics.mean(maps * self.windows[zone] ** 2)


def layers_of(anchor: Anchor, realisation: Realisation, settings: GalaxySettings) -> Layers:
    """The layers of one sky. They depend on `large_scales` and `non_gaussianity` alone."""
    harmonics = replace(harmonics_at(realisation.nside), grid_lmax=LEAST_GRID)
    scalar, highest = scalars(harmonics, 1), full_power(realisation.nside)
    ell = np.arange(harmonics.lmax + 1)
    end = falling(ell, highest, harmonics.lmax)

    local = resized(anchor.local, harmonics)
    joins = anchor.joins[:, None]
    kept = falling(ell, FADE * joins, joins)
    large = harmonics.to_grid(harmonics.filtered(local, (kept * end)[[0, 1, 1]]))
    if settings.large_scales == "drawn":
        joins = np.array(ENVELOPE_JOINS)[:, None]
        kept = falling(ell, FADE * joins, joins)
        envelope = harmonics.to_grid(harmonics.filtered(local, kept[[0, 1, 1]]))
        near_plane = np.exp(-(((harmonics.angles[0] - math.pi / 2) / PLANE) ** 2))
        envelope[0] += (large[0] - envelope[0]).mean(1, keepdims=True) * near_plane
        large = envelope
    drawn = np.sqrt(1 - kept**2)

    strengths = np.exp(on_grid(anchor.strengths, harmonics))
    texture = _texture(realisation, settings.non_gaussianity, large, harmonics)
    column = texture[:1]
    if settings.large_scales == "planck":
        # E and T follow the real clouds as they follow the drawn ones.
        real = scalar.to_grid(scalar.filtered(local[:1], 1 - falling(ell, 4, CLOUDS[0])))
        real /= strengths[:1]
        # The ridge of the Galactic plane is no cloud.
        real = whitened(scalar.from_grid(real - real.mean(2, keepdims=True)), scalar)
        column = scalar.filtered(real, kept[0]) + scalar.filtered(column, drawn[0])

    growth = settings.non_gaussianity * float(anchor.roughness)
    growth += EXTRA_ROUGHNESS * max(settings.non_gaussianity - 1, 0)
    clumping = np.exp(growth * clouds(column, scalar, *CLOUDS))
    clumping /= math.sqrt(harmonics.mean(clumping**2))
    *windows, cleanest = (on_grid(anchor.windows, harmonics) - WINDOW_FLOOR).clip(0)
    weights = np.stack([x / math.sqrt(harmonics.mean(x**2)) for x in windows])
    strengths *= clumping
    maps = (
        large,
        texture,
        column[0],
        strengths,
        clumping,
        weights,
        np.stack([1 - cleanest, cleanest]),
    )
    return Layers(harmonics, highest, kept * end, drawn * end, *maps)


def clouds(white: np.ndarray, scalar: ChannelHarmonics, low: float, high: float) -> np.ndarray:
    """The map of one white row between two multipoles, in units of its rms and within ±3."""
    ell = np.arange(scalar.lmax + 1)
    band = (1 - falling(ell, low / 2, low)) * falling(ell, high / 2, high) / ell.clip(1)
    values = scalar.to_grid(scalar.filtered(white, band))[0]
    return 3 * np.tanh(values / (3 * math.sqrt(scalar.mean(values**2))))


def scalars(harmonics: ChannelHarmonics, count: int) -> ChannelHarmonics:
    """The transforms of some scalar maps on the same grid."""
    return replace(harmonics, count=count, pairs=())


def spin_two(harmonics: ChannelHarmonics) -> ChannelHarmonics:
    """The transforms of Q and U on the same grid."""
    return replace(harmonics, count=2, pairs=((0, 1),))


def resized(alm: np.ndarray, harmonics: ChannelHarmonics) -> np.ndarray:
    """Coefficients of any lmax, cut or padded to that of `harmonics`."""
    return harmonics.resized(alm, ChannelHarmonics(_lmax(alm), len(alm)))


def on_grid(alm: np.ndarray, harmonics: ChannelHarmonics) -> np.ndarray:
    """The maps of scalar coefficients whose lmax the grid resolves."""
    return ChannelHarmonics(_lmax(alm), len(alm), (), harmonics.grid[0] - 1).to_grid(alm)


def _lmax(alm: np.ndarray) -> int:
    return math.isqrt(2 * alm.shape[1]) - 1


def _texture(
    realisation: Realisation, non_gaussianity: float, large: np.ndarray, harmonics: ChannelHarmonics
) -> np.ndarray:
    """A mixture of the texture and its Gaussian twin, whose filaments follow the field."""
    share = min(non_gaussianity, 1)
    twin = harmonics.white(generator(realisation.seed, realisation.number, TWIN))
    texture = math.sqrt(share) * realisation.texture + math.sqrt(1 - share) * twin
    if share:
        coupling = FieldCoupling(0, ((1, 2),), share * ALIGNMENT, (0,))
        plain = replace(harmonics, grid_lmax=0)
        q, u = spin_two(plain).to_grid(spin_two(harmonics).from_grid(large[1:]))
        texture[:1] = scalars(plain, 1).from_grid(coupling.applied(texture, q + 1j * u, plain)[:1])
    return texture
