"""I, Q and U at 353 GHz, with the power spectra that the parameters ask for.

With t, e and b the white texture, s its local strengths, L the large scales and c the white ln I:

    ln I = L + s (√A t)
    ξ    = L exp(−a δ ln I) + s (X_E c + √(A_E − X_E²) e) + s (X_B c + √(A_B − X_B²) b)

The brackets are filtered in ℓ, and the last two are pure E and pure B. Q and U are products of
these, so their spectra have no closed form. A few passes measure them in each of two zones, and
put its five functions A, A_E, A_B, X_E and X_B right at some knots in ℓ.
"""

import math

import numpy as np

from dustgen.galaxy.anchor import Anchor, stokes_maps
from dustgen.galaxy.layers import Layers, scalars, spin_two
from dustgen.galaxy.settings import PARAMETERS, GalaxySettings
from dustgen.synthesis.sphere.resolution import falling

PASSES = 5
PIVOTS = (110, 80, 80)
"""The multipoles at which `slope` leaves TT, EE and BB as they are."""
STEEPER = -0.1
"""The slope of TT, less that of EE."""
DEPOLARISATION, SMOOTH = 0.65, (12, 40)
"""a, and the multipoles over which ln I comes to count in δ ln I."""
MOST_CONTRAST = 1.5
"""The texture changes ln I by less than this, or one clump could outshine the rest of a zone."""
LEAST_DRAWN = 0.5
"""A knot is adjusted where the texture has at least this share of the power."""
POWERS, MOST_CORRELATION = (0.02, 4.0), 0.95
"""The limits of A over its first guess, and of X / √A."""
PAIRS = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2))
"""TT, EE, BB, TE and TB."""


def local_sky(layers: Layers, anchor: Anchor, settings: GalaxySettings) -> np.ndarray:
    """The maps of ln I and ξ on the grid, for an `amplitude` of 1."""
    ell, zones = np.arange(layers.harmonics.lmax + 1), range(len(layers.windows))
    wanted = wanted_spectra(ell, anchor, settings)
    knots, weights = _knots(ell, layers.highest, anchor, settings)
    shares = (layers.drawn[[0, 1, 1, 1, 1]] ** 2) @ weights.T
    field = _depolarised(layers)

    # To first order δI = I δ ln I and δP = I δξ, so C_ℓ is ⟨I² s²⟩ A.
    squares = np.exp(2 * layers.large[0]) * layers.strengths**2
    responses = np.array([layers.mean(squares, zone) for zone in zones])
    amplitudes = np.sqrt(wanted / responses[..., None])

    # The zones overlap: (field, zone measured, zone changed).
    parts = [[layers.mean(squares * share, zone) for share in layers.shares] for zone in zones]
    overlaps = np.array(parts) * (amplitudes**2)[None, ..., -1] / wanted[:, None, :, -1]
    unmixing = np.linalg.inv(overlaps.transpose(2, 0, 1))[[0, 1, 2, 1, 2]]

    def sky_at(levels: np.ndarray) -> np.ndarray:
        curves = np.apply_along_axis(lambda row: np.interp(ell, knots, row), -1, levels)
        return _added(layers, field, amplitudes, curves)

    # A and X, (zone, 5, knot), in units of `amplitudes`.
    guess = np.array([0.8, 0.7, 0.7, 0.8 * settings.te, settings.tb])
    levels = np.tile(guess[:, None], (len(zones), 1, len(knots)))
    for _ in range(PASSES):
        stokes = stokes_maps(sky_at(levels))
        found = [
            _relative_spectra(stokes, layers, zone, wanted[zone]) @ weights.T for zone in zones
        ]
        steps = [_step(levels[zone], found[zone], shares, settings) for zone in zones]
        levels = _limited(levels + np.einsum("fab,bfk->afk", unmixing, steps), shares)
    return sky_at(levels)


def wanted_spectra(ell: np.ndarray, anchor: Anchor, settings: GalaxySettings) -> np.ndarray:
    """C_ℓ of TT, EE and BB, (zone, 3, ℓ). They are level on the largest scales."""
    slopes = settings.slope + np.array([[STEEPER], [0], [0]])
    pivots = np.array(PIVOTS)[:, None]
    shapes = 2 * math.pi / (pivots * (pivots + 1)) * (ell.clip(8) / pivots) ** slopes
    spectra = anchor.power[..., None] * shapes
    spectra[:, 2] *= settings.bb_ee / PARAMETERS["bb_ee"].default
    if settings.large_scales == "planck":
        for zone, departures in enumerate(anchor.departures):
            spectra[zone, 1:] *= [np.interp(ell, anchor.bins, row) for row in departures]
    return spectra


def _relative_spectra(
    stokes: np.ndarray, layers: Layers, zone: int, wanted: np.ndarray
) -> np.ndarray:
    """The five spectra in a zone, each over the geometric mean of its two wanted ones."""
    harmonics, window = layers.harmonics, layers.windows[zone]
    weighted = stokes * window
    weighted[0] -= float(harmonics.mean(weighted[0]) / harmonics.mean(window)) * window
    alm = harmonics.filtered(harmonics.from_grid(weighted), wanted**-0.5)
    return np.array([harmonics.spectrum(alm[first], alm[second]) for first, second in PAIRS])


def _knots(
    ell: np.ndarray, highest: int, anchor: Anchor, settings: GalaxySettings
) -> tuple[np.ndarray, np.ndarray]:
    """Planck's bins and then half octaves, and the weights (knot, ℓ) of the mean about each."""
    knots = anchor.bins if settings.large_scales == "planck" else anchor.bins[:1]
    count = math.ceil(2 * math.log2(highest / knots[-1]))
    knots = np.append(knots, knots[-1] * math.sqrt(2) ** np.arange(1, count + 1))
    # Each knot's weight falls to 0 at its neighbours.
    places = np.concatenate([[2 * knots[0] - knots[1]], knots, [2 * knots[-1]]])
    weights = np.array([np.interp(ell, places, row) for row in np.eye(len(places))[1:-1]])
    weights *= ell <= highest
    is_used = knots <= 1.1 * highest
    knots, weights = knots[is_used], weights[is_used]
    return knots, weights / weights.sum(1, keepdims=True)


def _depolarised(layers: Layers) -> np.ndarray:
    """The large scales of ξ, made weaker on the anchor's own clouds."""
    scalar, ell = scalars(layers.harmonics, 1), np.arange(layers.harmonics.lmax + 1)
    if not layers.kept[0, SMOOTH[0]]:
        return layers.large[1:]
    small = scalar.filtered(scalar.from_grid(layers.large[:1]), 1 - falling(ell, *SMOOTH))
    # Where the anchor's ξ is known, it holds this effect already.
    small = scalar.filtered(small, layers.drawn[1] ** 2)
    return layers.large[1:] * np.exp(-DEPOLARISATION * scalar.to_grid(small))


def _added(
    layers: Layers, field: np.ndarray, amplitudes: np.ndarray, curves: np.ndarray
) -> np.ndarray:
    """The two formulae of this module, with the small scales of the zones blended."""
    harmonics, texture = layers.harmonics, layers.texture
    scalar, ell = scalars(harmonics, 1), np.arange(harmonics.lmax + 1)
    small, xi = np.zeros_like(field[0]), np.zeros_like(field)
    rms = np.zeros_like(small)
    for zone, share in enumerate(layers.shares):
        strengths = share * layers.strengths
        transfers = layers.drawn[[0, 1, 1]] * amplitudes[zone]
        transfer = transfers[0] * np.sqrt(curves[zone, 0])
        small += strengths[0] * scalar.to_grid(scalar.filtered(texture[:1], transfer))[0]
        rms += strengths[0] * math.sqrt((2 * ell + 1) @ transfer**2 / (4 * math.pi))
        for row in (1, 2):
            power, cross = curves[zone, row], curves[zone, row + 2]
            own = np.sqrt((power - cross**2).clip(0))
            alm = np.zeros_like(texture[1:])
            alm[row - 1] = harmonics.filtered(layers.column, transfers[row] * cross)
            alm[row - 1] += harmonics.filtered(texture[row], transfers[row] * own)
            xi += strengths[row] * spin_two(harmonics).to_grid(alm)

    small = MOST_CONTRAST * np.tanh(small / MOST_CONTRAST)
    # ⟨exp(x)⟩ = exp(σ² / 2), which would brighten the large scales.
    log_intensity = layers.large[0] + small - np.minimum(rms, MOST_CONTRAST / 2) ** 2 / 2
    return np.concatenate([log_intensity[None], xi + field * np.exp(-DEPOLARISATION * small)])


def _step(
    levels: np.ndarray, found: np.ndarray, shares: np.ndarray, settings: GalaxySettings
) -> np.ndarray:
    """Newton's step on a zone's levels (5, knot), from its spectra over the wanted ones."""
    # The response is 1 to first order. Where it proves larger, the step is nearly a plain ratio.
    responses = np.maximum(shares[:3].clip(LEAST_DRAWN), 0.7 * found[:3] / levels[:3].clip(0.7))
    crosses = np.array([[settings.te], [settings.tb]]) - found[3:] / np.sqrt(found[0] * found[1:3])
    steps = np.concatenate([(1 - found[:3]) / responses, crosses])
    return steps * (shares >= LEAST_DRAWN)


def _limited(levels: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Levels (zone, 5, knot) that make a positive covariance, in place."""
    # Knots that the anchor holds take the level of the first one that it does not.
    for row, first in enumerate((shares >= LEAST_DRAWN).argmax(1)):
        levels[:, row, :first] = levels[:, row, first, None]
    levels[:, :3] = levels[:, :3].clip(*POWERS)
    most = MOST_CORRELATION * np.sqrt(levels[:, 1:3])
    levels[:, 3:] = levels[:, 3:].clip(-most, most)
    return levels
