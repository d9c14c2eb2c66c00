"""Random maps of the components other than dust, at the frequencies of their amplitudes.

The CMB follows its spectra, and synchrotron shares a part of the dust's structure. The other
foregrounds are simple stand-ins of about the right power, not models of any field.
"""

import math
import zlib
from collections.abc import Callable, Mapping
from functools import cached_property, partial

import torch
from torch import Tensor

from dustgen.maps.geometry import Flat
from dustgen.sky.cmb import cmb_terms
from dustgen.sky.draws import Random, white_noise
from dustgen.sky.dust_texture import whitened_dust
from dustgen.sky.model import SkyModel
from dustgen.sky.parameters import Parameters

TRACERS = ("ame", "co")
"""The components that follow the dust. The others are random."""
FOREGROUND_SLOPE = -0.6
"""D_ℓ of synchrotron and free-free emission falls as this power of ℓ."""
SYNCHROTRON_CONTRAST = 0.3
"""The standard deviation of the logarithm of its intensity."""
SYNCHROTRON_INTENSITY = 45
"""Its mean intensity, over the root of D_80 of BB."""
FREE_FREE_CONTRAST = 0.8


class RandomSky:
    """Draws the random components of maps on a `grid`, in some `fields`, under a `beam` in arcmin.

    They are drawn on a periodic sky that overhangs an open map, so that its edges do not join.
    """

    def __init__(
        self, grid: Flat, fields: tuple[str, ...], beam: float, device: torch.device
    ) -> None:
        self._grid = grid
        self._sky = grid.sky
        self._fields = set(fields)
        self._ell = self._sky.multipoles(device)
        self._beam = self._sky.beam(beam, device).float()
        self._pixel_area = grid.ell_per_k**-2  # In steradians.

    def draw(
        self, name: str, parameters: Parameters, random: Random, dust: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The maps of one component by field, each (realisation, y, x), given those of the dust.

        It may lack some fields.
        """
        makers: dict[str, tuple[Callable[..., dict[str, Tensor]], int]] = {
            "cmb": (self._cmb, 3),
            "synchrotron": (partial(self._synchrotron, dust=dust), 4),
            "freefree": (self._free_free, 1),
            "sz": (self._clusters, 1),
        }
        make, map_count = makers[name]
        shape = (len(parameters["dust"]), map_count, *self._sky.shape)
        purpose = zlib.crc32(f"observe {name}".encode())
        maps = make(white_noise(random, purpose, shape, self._ell.device), parameters)
        height, width = self._grid.shape
        return {field: values[:, :height, :width] for field, values in maps.items()}

    def cmb_power(self, parameters: Parameters) -> Tensor:
        """C_ℓ of TT, EE, BB and TE over the area of a pixel, (spectrum, realisation, mode)."""
        unlensed, lensed, tensor = self._cmb_terms
        lensing, r = parameters["lensing"][:, None], parameters["r"][:, None]
        return unlensed + lensing * (lensed - unlensed) + r * tensor

    def _cmb(self, white: Tensor, parameters: Parameters) -> dict[str, Tensor]:
        """In µK_CMB. Power below zero is clipped, and so is a correlation of T and E beyond ±1."""
        power = self.cmb_power(parameters)
        tt, ee, bb = power[:3].clamp(min=0)
        te = power[3]
        for_e, for_b, for_t = self._sky.to_modes(white).unbind(1)
        maps = self._polarisation(for_e * ee.sqrt(), for_b * bb.sqrt())
        if "I" in self._fields:
            # T is (TE / EE) E, and an independent part that brings its power up to TT.
            shared = torch.where(ee > 0, te * ee.rsqrt(), 0.0).clamp(-tt.sqrt(), tt.sqrt())
            own = (tt - shared**2).clamp(min=0).sqrt()
            maps["I"] = self._under_beam(for_e * shared + for_t * own)
        return maps

    def _synchrotron(
        self, white: Tensor, parameters: Parameters, dust: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """In µK_RJ at 30 GHz, from D_80 of BB at 23 GHz in µK_CMB². EE is twice BB.

        Each of E, B and log I is ρ × the whitened dust's + √(1 − ρ²) × noise of its own, coloured
        to the spectrum. The noise of E and B is stronger where I is bright, and still white. I has
        a mean of 25 µK_RJ at the usual amplitude. The key "beta" holds a map of variance 1.
        """
        law = {name: parameters[name] for name in ("synchrotron.beta", "synchrotron.curvature")}
        at_23_ghz = SkyModel(["synchrotron"], [23.0], "uK_CMB").mixing(law)[:, 0, 0]
        amplitude = parameters["synchrotron"].sqrt() / at_23_ghz

        rho = parameters["synchrotron.correlation"][:, None, None, None]
        shared = torch.zeros_like(white[:, :3])
        if rho.any():
            shared, known = whitened_dust(dust, self._grid)
            rho = rho * known
        shared, own = rho * shared, (1 - rho**2).sqrt() * white[:, :3]

        for_i = self._sky.to_modes(shared[:, 2] + own[:, 2])
        brightness = self._log_normal(for_i, sigma=SYNCHROTRON_CONTRAST)
        envelope = brightness / brightness.square().mean((1, 2), keepdim=True).sqrt()
        for_e, for_b = self._sky.to_modes(shared[:, :2] + envelope[:, None] * own[:, :2]).unbind(1)
        gain = amplitude[:, None] * (self._foreground_power / self._pixel_area).sqrt()
        maps = self._polarisation(for_e * gain * math.sqrt(2), for_b * gain)
        if "I" in self._fields:
            maps["I"] = SYNCHROTRON_INTENSITY * amplitude[:, None, None] * brightness
        if parameters["synchrotron.scatter"].any():
            maps["beta"] = self._gaussian(self._sky.to_modes(white[:, 3]))
        return maps

    def _free_free(self, white: Tensor, parameters: Parameters) -> dict[str, Tensor]:
        """A log-normal emission measure, from its mean in pc cm⁻⁶."""
        pattern = self._log_normal(self._sky.to_modes(white[:, 0]), sigma=FREE_FREE_CONTRAST)
        return {"I": parameters["freefree"][:, None, None] * pattern}

    def _clusters(self, white: Tensor, parameters: Parameters) -> dict[str, Tensor]:
        """Compton y."""
        flux = cluster_fluxes(white[:, 0], self._pixel_area)
        y = parameters["sz"][:, None, None] * flux / self._pixel_area
        profile = cluster_profile(self._ell).float()
        return {"I": self._under_beam(self._sky.to_modes(y) * profile)}

    @cached_property
    def _cmb_terms(self) -> Tensor:
        return cmb_terms(self._ell).float()[:, :, None] / self._pixel_area

    @cached_property
    def _foreground_power(self) -> Tensor:
        """C_ℓ of each mode, for a D_ℓ that is 1 at ℓ = 80, and no mean."""
        ell = self._ell.clamp(min=2)
        d_ell = (ell / 80) ** FOREGROUND_SLOPE * (self._ell > 0)
        return (2 * math.pi / (ell * (ell + 1)) * d_ell).float()

    def _under_beam(self, modes: Tensor) -> Tensor:
        return self._sky.to_pixels(modes * self._beam)

    def _gaussian(self, white_modes: Tensor) -> Tensor:
        """Maps with the foregrounds' spectrum, and a variance of 1 before the beam."""
        power = self._foreground_power
        variance = (power * power.new_tensor(self._sky.count)).sum() / math.prod(self._sky.shape)
        return self._under_beam(white_modes * (power / variance).sqrt())

    def _log_normal(self, white_modes: Tensor, sigma: float) -> Tensor:
        """Positive maps of mean 1, whose logarithm has a standard deviation of `sigma`."""
        return torch.exp(sigma * self._gaussian(white_modes) - sigma**2 / 2)

    def _polarisation(self, e_modes: Tensor, b_modes: Tensor) -> dict[str, Tensor]:
        """The polarised fields that are wanted."""
        if self._fields == {"I"}:
            return {}
        e_and_b = self._under_beam(torch.stack([e_modes, b_modes]))
        maps = dict(zip("EB", e_and_b, strict=True))
        if self._fields & {"Q", "U"}:
            maps["Q"], maps["U"] = self._sky.to_qu(e_and_b, axis=0)
        return maps


def cluster_fluxes(white: Tensor, pixel_area: float) -> Tensor:
    """Y in steradians of 100 clusters per square degree, from unit noise in pixels of some area.

    They have N(> Y) ∝ Y^−1.5 over three decades from 5 × 10⁻¹³ sr.
    """
    per_pixel = 100 * pixel_area / math.radians(1) ** 2
    # A pixel keeps its brightest cluster, whose N(> Y) has an exponential distribution.
    exponential = -torch.special.log_ndtr(white)
    brightest = (per_pixel / exponential) ** (2 / 3)
    return 5e-13 * brightest.clamp(max=1e3) * (brightest >= 1)


def cluster_profile(ell: Tensor) -> Tensor:
    """The transform of a cluster with a core of 1.5 arcmin."""
    return torch.exp(-ell * math.radians(1.5 / 60))


def tracer(name: str, dust: Tensor, parameters: Parameters) -> Tensor:
    """A component that follows the dust's intensity at 353 GHz, (realisation, y, x) in µK_RJ.

    Spinning dust, in µK_RJ at 22.8 GHz, is proportional to it. CO, in K km/s, is where it exceeds
    its mean.
    """
    amplitude = parameters[name][:, None, None]
    if name == "ame":
        return amplitude * dust.clamp(min=0)
    mean = dust.abs().nanmean((1, 2), keepdim=True).clamp(min=torch.finfo(dust.dtype).tiny)
    return amplitude * (dust / mean - 1).clamp(min=0) ** 2
