"""The Galaxy's synchrotron: measured large scales, and small ones of the dust's texture.

With t the white texture of a sky and t′ that texture turned to another part of the sphere:

    ln I, ξ = L + s √C_ℓ (ρ t + √(1 − ρ²) t′)

L is from Haslam's map and WMAP, and s continues their local strength. So synchrotron has filaments
as the dust does, shares a part of them with it, and needs no descent of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from dustgen.galaxy import anchor
from dustgen.galaxy.dust_sky import PIXELS_AT_ONCE
from dustgen.galaxy.galaxy import Galaxy
from dustgen.galaxy.layers import ENVELOPE_JOINS, FADE, layers_of, on_grid, resized, scalars
from dustgen.galaxy.realisation import DATA, Realisation
from dustgen.galaxy.settings import Parameter
from dustgen.runtime import computation, generator
from dustgen.settings import Settings
from dustgen.sky import laws
from dustgen.sky.bands import Band, as_bands, quadrature
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.resolution import falling

PARAMETERS = {
    "amplitude": Parameter(1.0, (0.7, 1.3), (1e-3, 1e3), "factor on I, Q and U"),
    "beta": Parameter(-3.1, (-3.3, -2.9), (-4.5, -1.5), "mean spectral index"),
    "correlation": Parameter(0.2, (0.0, 0.4), (-1.0, 1.0), "of its texture with the dust's"),
}
PIVOT = 30.0
"""GHz."""
CEILING = 0.75
"""P/I stays under that of electrons in a uniform field."""
JOINS = (64, 40, 40)
"""The multipoles at which the measured ln I, E and B end."""
SLOPES = (-3.0, -2.6, -2.6)
"""Of the C_ℓ of their small scales."""
TURN = 5
"""The random stream of the rotation."""


@dataclass(frozen=True, eq=False)
class SynchrotronSky:
    """The synchrotron of one sky: RING, Galactic, COSMO, and NaN outside any footprint.

    Attributes
    ----------
    stokes
        I, Q and U, (3, pixel), in µK_RJ at 30 GHz.
    beta
        The spectral index, (pixel,).
    """

    stokes: np.ndarray
    beta: np.ndarray

    def emission(self, bands: Sequence[Band | float], unit: str = "uK_RJ") -> np.ndarray:
        """I, Q and U, (band, 3, pixel), as `DustSky.emission` gives them."""
        nodes, weights = quadrature(as_bands(bands), unit)
        result = np.empty((len(nodes), *self.stokes.shape), self.stokes.dtype)
        for start in range(0, len(self.beta), PIXELS_AT_ONCE):
            part = slice(start, start + PIXELS_AT_ONCE)
            beta = torch.tensor(self.beta[part]).double()
            for band, (nu, weight) in enumerate(zip(nodes, weights, strict=True)):
                spectrum = laws.synchrotron(nu[:, None], beta, beta.new_zeros(()), nu0=PIVOT)[0]
                result[band, :, part] = self.stokes[:, part] * (weight @ spectrum).numpy()
        return result


@dataclass(frozen=True)
class Synchrotron(Settings):
    """The synchrotron that goes with a Galaxy's dust.

    Parameters
    ----------
    amplitude
        A factor on I, Q and U.
    beta
        The mean spectral index in K_RJ. It varies over the sky with an rms of 0.06.
    correlation
        ρ, between its small-scale texture and the dust's.
    """

    task = "synchrotron"

    amplitude: float = PARAMETERS["amplitude"].default
    beta: float = PARAMETERS["beta"].default
    correlation: float = PARAMETERS["correlation"].default

    def __post_init__(self) -> None:
        for name, parameter in PARAMETERS.items():
            self._keep(name, parameter.checked(f"the {name} of synchrotron", getattr(self, name)))

    @computation()
    def sky(self, galaxy: Galaxy, realisation: Realisation) -> SynchrotronSky:
        """The synchrotron that goes with `galaxy.dust(realisation)`. It takes no descent.

        Parameters
        ----------
        galaxy
            Its `non_gaussianity` and `large_scales` apply.
        realisation
            From any Galaxy.

        Returns
        -------
        SynchrotronSky
        """
        harmonics, alm = self.coefficients(galaxy, realisation)
        values = harmonics.to_healpix(alm, realisation.nside)
        if realisation.kept is not None:
            values[:, ~realisation.kept] = np.nan
        return self.sky_of(values)

    def coefficients(
        self, galaxy: Galaxy, realisation: Realisation
    ) -> tuple[ChannelHarmonics, np.ndarray]:
        """Of ln I, ξ and the departure of β from its mean."""
        layers, measured = layers_of(anchor.planck(), realisation, galaxy.settings), _measured()
        harmonics, rho = layers.harmonics, self.correlation
        own = _turned(layers.texture, harmonics.lmax, realisation)
        texture = rho * layers.texture + math.sqrt(1 - rho**2) * own

        ell = np.arange(harmonics.lmax + 1)
        is_drawn = galaxy.settings.large_scales == "drawn"
        joins = np.array(ENVELOPE_JOINS)[[0, 1, 1]] if is_drawn else np.array(JOINS)
        kept = falling(ell, FADE * joins[:, None], joins[:, None])
        end = falling(ell, layers.highest, harmonics.lmax)
        transfer = np.sqrt((1 - kept**2) * small_scale_power(ell, measured["levels"])) * end

        strengths = np.exp(on_grid(measured["strengths"], harmonics))[[0, 1, 1]]
        small = strengths * harmonics.to_grid(harmonics.filtered(texture, transfer))
        # ⟨exp(x)⟩ = exp(σ² / 2), which would brighten the large scales.
        variance = float((2 * ell + 1) @ transfer[0] ** 2) / (4 * math.pi)
        small[0] -= variance / 2 * strengths[0] ** 2
        local = harmonics.filtered(resized(measured["local"], harmonics), kept * end)
        beta = resized(measured["beta"], scalars(harmonics, 1))
        alm = np.concatenate([local + harmonics.from_grid(small), beta])
        return replace(harmonics, count=4), alm

    def sky_of(self, values: np.ndarray) -> SynchrotronSky:
        """From the values (4, pixel) of those coefficients."""
        stokes = self.amplitude * anchor.stokes_maps(values[:3])
        stokes[1:] *= CEILING / anchor.CEILING
        return SynchrotronSky(stokes, self.beta + values[3])


def small_scale_power(ell: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """C_ℓ of ln I, E and B, (3, ℓ), from their `levels` at the joins."""
    return levels[:, None] * (ell.clip(8) / np.array(JOINS)[:, None]) ** np.array(SLOPES)[:, None]


def _turned(alm: np.ndarray, lmax: int, realisation: Realisation) -> np.ndarray:
    """Coefficients under a random rotation that tilts the poles by 60° to 120°."""
    from ducc0.sht import rotate_alm

    stream = generator(realisation.seed, realisation.number, TURN)
    first, tilt, last = torch.rand(3, generator=stream).tolist()
    angles = 2 * math.pi * first, math.pi * (1 + tilt) / 3, 2 * math.pi * last
    return np.stack([rotate_alm(row, lmax, *angles, torch.get_num_threads()) for row in alm])


@cache
def _measured() -> dict[str, np.ndarray]:
    """What scripts/build_synchrotron.py takes from the measured sky."""
    with np.load(DATA / "synchrotron.npz") as stored:
        return dict(stored)
