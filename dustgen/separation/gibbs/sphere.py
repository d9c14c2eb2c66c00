"""The sampler's data on the sphere: bands at one beam, under a window.

HEALPix has no exact transform, and a survey's mask is too large to draw at every sweep. So the
bands are brought to one beam, filled, and multiplied by a smooth window that goes as 1 / depth.
Whatever that does to the sky, it does to every band alike, and so their mixing stays exact. The
likelihood is that of their cross spectra, with the modes that stay independent under the window.
On a whole sky of even depth nothing is approximated.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Generator, Tensor

from dustgen.maps.geometry import Sphere
from dustgen.maps.pixel_window import pixel_window
from dustgen.maps.sphere_masks import nside_of
from dustgen.maps.sphere_sampling import pixel_centres
from dustgen.maps.sphere_smoothing import RESOLVED_PER_NSIDE
from dustgen.separation.channels import Channels
from dustgen.separation.gibbs.bins import ring_edges, ring_profiles
from dustgen.separation.gibbs.completion import Completion
from dustgen.separation.gibbs.noise import FLOOR
from dustgen.separation.gibbs.patch import ObservedPatch
from dustgen.separation.harmonic.footprint import Footprint
from dustgen.separation.harmonic.likelihood import SpectrumBins
from dustgen.separation.metropolis import normal


@dataclass(frozen=True)
class ObservedSphere(ObservedPatch):
    """The `values` are filled, less their `levels`. The `ramps` are the dipoles' x, y and z.

    Attributes
    ----------
    windowed
        The scatter of the whitened maps under the window, times the share of independent modes.
    levels, level_root
        The monopole and dipole that were fitted to each map, (field, template, band); and a root of
        their covariance for white noise of unit variance. Q and U have none.
    depth
        The rms of the noise in each pixel over that under the window.
    shallow, deep
        What the `values` lack of the shallow pixels, which are filled too; and the other good ones.
    noise_colour
        The `colour` of the noise alone, without any error of matching the beams.
    """

    windowed: Tensor
    levels: Tensor
    level_root: Tensor
    depth: Tensor
    shallow: Tensor
    deep: Tensor
    noise_colour: Tensor

    @classmethod
    def under(
        cls,
        footprint: Footprint,
        data: Channels,
        group: list[int],
        ell_edges: ArrayLike | None,
        has_pixel_window: bool,
    ) -> Self:
        """Of a `group` of fields of channels whose beams are matched."""
        shells, domain = footprint.shells, footprint.domain
        sphere, fields = shells.geometry, tuple(data.maps.fields[i] for i in group)
        assert isinstance(sphere, Sphere) and data.maps.healpix and data.maps.pixel_size
        noise = footprint.noise(data)[:, group].square().mean(1).sqrt()
        given = data.values[:, group].transpose(0, 1) / noise[:, None, None]
        values = footprint.filled(given)
        shallow = (given - values).where(domain.valid, 0)
        depth = footprint.relative_noise

        ramps = values.new_tensor(pixel_centres(data.maps.healpix, np.arange(depth.numel())[None]))
        templates = _templates(ramps, fields).flatten(1)
        weighted = templates * footprint.window.square()
        estimator = torch.linalg.pinv(weighted @ templates.T, hermitian=True) @ weighted
        levels = (values[..., 0, :] @ estimator.T).mT
        values = values - (levels.mT @ templates)[..., None, :]
        level_root = torch.linalg.qr((estimator * depth).T, mode="r").R.T

        noise_colour, colour = _colours(footprint, data, group, noise)
        scatter = shells.scatter(footprint.windowed(sphere.to_eb(values, fields, 0)))
        independent = footprint.share * (shells.k * sphere.ell_per_k > 1.5)
        scatter = scatter * independent[:, None, None] / (colour[:, :, None] * colour[:, None, :])

        # The bins are sized by the independent modes, which already allow for the mask.
        counted = replace(shells, modes=shells.modes * independent)
        whole = replace(domain, valid=torch.ones_like(domain.valid))
        edges = ring_edges(counted, whole, ell_edges, sphere.ell_per_k)
        window = pixel_window(sphere.nside, sphere.lmax) if has_pixel_window else 1.0
        # The spectra are flat in ℓ(ℓ + 1) C_ℓ.
        k = shells.k.new_tensor(np.sqrt(sphere.ell * (sphere.ell + 1)) / sphere.ell_per_k)
        fwhm = data.beams().max() / data.maps.pixel_size
        ring = shells.ring_index(edges)
        profile, band_power = ring_profiles(k, ring, fwhm, k.new_tensor(window))
        return cls(
            values=values,
            observed=torch.ones_like(values[..., :1], dtype=torch.bool),
            noise=noise,
            colour=colour,
            excess=torch.zeros_like(values[..., :1]),
            fields=fields,
            domain=domain,
            beams=torch.zeros_like(noise),
            left_out=data.unmatched[group].any(0),
            bins=SpectrumBins(counted, ring, profile[:, None] / colour),
            profile=profile,
            ell_edges=(edges * sphere.ell_per_k).clamp(min=1.5),
            band_power=band_power,
            ramps=ramps,
            windowed=scatter,
            levels=levels,
            level_root=level_root,
            depth=depth,
            shallow=shallow,
            deep=footprint.deep,
            noise_colour=noise_colour,
        )

    @property
    def templates(self) -> Tensor:
        return _templates(self.ramps, self.fields)

    @property
    def reported_bins(self) -> int:
        highest = RESOLVED_PER_NSIDE * nside_of(self.depth.numel())
        return min(super().reported_bins, int((self.ell_edges[1:] <= highest).sum()))

    @property
    def measures_b(self) -> bool:
        return self.domain.whole

    def smoothed(self, maps: Tensor) -> Tensor:
        return maps


def _templates(ramps: Tensor, fields: tuple[str, ...]) -> Tensor:
    """The monopole and the dipoles, (4, 1, pixel). For Q and U, whose axes turn, they are 0."""
    return torch.cat([torch.ones_like(ramps[:1]), ramps]) * (fields == ("I",))


def _colours(
    footprint: Footprint, data: Channels, group: list[int], noise: Tensor
) -> tuple[Tensor, Tensor]:
    """The rms in a mode, (shell, band), of the noise; and with any error of matching the beams."""
    sphere = footprint.shells.geometry
    power = noise.new_tensor(data.noise_power(sphere.ell))[:, group].mean(1)
    power = footprint.tapered(power).T + FLOOR * bool(data.spectrum.smoothing.any())
    if data.smoothing_error is None:
        return power.sqrt(), power.sqrt()
    errors = data.smoothing_error.values[:, group].transpose(0, 1) / noise[:, None, None]
    error_power = torch.stack([footprint.power(error) for error in errors]).mean(0)
    return power.sqrt(), (power + error_power).sqrt()


class WindowedSphere(Completion):
    """A sphere, of which nothing is missing or drawn: the window has taken the place of that."""

    patch: ObservedSphere

    def __init__(self, patch: ObservedSphere, random: Generator) -> None:
        self.patch = patch
        self.random = random
        self.scatter = patch.windowed[None]
        self.geometry = Sphere(
            nside_of(patch.depth.numel()), spin_two=patch.fields == ("Q", "U"), ring_weights=True
        )

    def repeat(self, chains: int) -> None:
        self.scatter = self.scatter.expand(chains, -1, -1, -1, -1)

    def hold_gradients(self, bands: list[int]) -> None:
        """The dipoles of all bands were taken out, and are shared out by `draw_levels`."""

    def draw_gradients(
        self, precision: Tensor, bands: tuple[int, ...], reflection: float = 0.0
    ) -> None:
        """See `hold_gradients`."""

    def draw_levels(self) -> tuple[Tensor, Tensor]:
        patch = self.patch
        levels = patch.levels.expand(len(self.scatter), -1, -1, -1)
        error = patch.noise_colour[1]
        return levels + patch.level_root @ normal(levels, self.random) * error, error

    def offsets(self, left: Tensor) -> tuple[Tensor, Tensor]:
        return left[:, :, 0], left[:, 0, 1:].mT

    def draw_amplitudes(self, to_amplitudes: Tensor, response: Tensor, precision: Tensor) -> Tensor:
        """The Wiener filter plus a fluctuation, whose part from the noise follows the depth.

        With Σ = (RᵀR + 1)⁻¹, the sources have the covariance Σ RᵀR Σ from the noise, and Σ Σ from
        what the filter leaves out of them.
        """
        patch, shells = self.patch, self.patch.shells
        response = response * (patch.colour / patch.noise_colour)[..., None]
        information = response.mT @ response
        identity = torch.eye(response.shape[-1], dtype=response.dtype, device=response.device)
        covariance = to_amplitudes @ torch.linalg.inv(information + identity)
        noise_root = torch.linalg.cholesky(information * (1 + 1e-12 * identity) + 1e-12 * identity)
        wiener = covariance @ response.mT / patch.noise_colour[:, None, :]

        shape = (*response.shape[:2], response.shape[-1], *patch.depth.shape)
        noise = normal(patch.values.new_empty(shape), self.random) * patch.depth * patch.deep
        noise_modes = self._to_modes(noise)
        # Shallow pixels pass the finest shell's weights alone, with all of their noise.
        is_shallow = patch.domain.valid & ~patch.deep
        data = (patch.values + patch.shallow).repeat(len(response), 1, 1, 1, 1)
        data[..., is_shallow] += (
            normal(data[..., is_shallow], self.random) * patch.depth[is_shallow]
        )
        left_out = torch.complex(*normal(torch.stack([noise_modes.real] * 2), self.random))
        terms = (
            (wiener, data, self._data_modes),
            (covariance @ noise_root, noise, noise_modes),
        )
        modes = shells.mixed(covariance, left_out * shells.copies.rsqrt())
        maps = torch.zeros_like(noise)
        for matrices, in_pixels, in_modes in terms:
            # As in `Shells.filtered`, the finest shell's matrix acts on the pixels.
            finest = matrices[:, :, -1:].mean(1, keepdim=True)
            maps += (finest[:, :, 0] @ in_pixels[..., 0, :])[..., None, :]
            modes += shells.mixed(matrices - finest, in_modes)
        return maps + self.geometry.to_pixels(modes.transpose(1, 2)).transpose(1, 2)

    @cached_property
    def _data_modes(self) -> Tensor:
        return self._to_modes(self.patch.values[None])

    def _to_modes(self, maps: Tensor) -> Tensor:
        """Of maps (chain, field, j, 1, pixel), with E and B for Q and U."""
        return self.geometry.to_modes(maps.transpose(1, 2)).transpose(1, 2)
