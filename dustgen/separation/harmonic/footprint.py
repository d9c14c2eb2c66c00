"""The pixels from which the mixing is learnt, and how much each of them counts."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps import sphere_masks
from dustgen.maps.domain import Domain
from dustgen.maps.domain_fill import fill
from dustgen.maps.flat_smoothing import beam_transfer
from dustgen.maps.geometry import Flat, Sphere
from dustgen.maps.noise import SIGMA_PER_FWHM
from dustgen.separation.channels import Channels
from dustgen.separation.harmonic.shells import Shells

LEAST_SIDE = 16
SHALLOW = 3.0
"""A pixel is shallow if its noise is this many times that of the mean weight."""
REACH = 1.8
"""Smoothing carries 10⁻⁵ of an edge's error this many FWHM inwards. Dust can be that bright."""
LEAST_TRUSTED = 0.3
"""The margin along edges and holes shrinks so that this share of the good pixels is left."""
TAPER, RISE = 1 / 24, 2.5
"""The window's edge is a step under a Gaussian: its σ over the map's side, and its inset in σ."""
TAPER_BEAMS, SHARPEST = 1.5, 1.5
"""That σ is at most so many times the smoothing's, or so many pixels if that is more."""
CLEAN_PER_NSIDE, ALIASED_SHARE = 2.0, 0.01
"""Beyond so many times nside, the polar caps copy a few bright modes into many multipoles. Those
would pass for independent ones, so they count for only this share."""


@dataclass(frozen=True)
class Footprint:
    """Where the channels are good, on a periodic working grid or on the sphere.

    Attributes
    ----------
    domain
        The pixels that are good in every channel. A sphere counts as one periodic row.
    matched
        Those of them where the bands have one beam, to within their noise. Nearer to an edge or a
        hole they differ by a share of the brightest emission, which no mixing matrix describes.
    smoothing
        The FWHM in pixels of the widest Gaussian by which a band was smoothed to match the others.
    depth
        The rms of the noise in each pixel over the typical, (y, x), averaged over the channels.
    """

    domain: Domain
    matched: Tensor
    smoothing: float
    shells: Shells
    depth: Tensor

    @classmethod
    def of(cls, data: Channels) -> Self:
        """The footprint of channels whose beams have been matched."""
        domain = _domain(data)
        matched = domain.valid.clone()
        matched[domain.box] &= ~data.unmatched.any(0)[domain.source]
        if matched.sum() < max(LEAST_TRUSTED * domain.area, LEAST_SIDE**2):
            matched = domain.valid
        healpix = data.maps.healpix
        geometry = Sphere(healpix.nside, ring_weights=True) if healpix else Flat(domain.shape)
        smoothing = float(data.smoothing.max()) / (data.maps.pixel_size or 1)
        shells = Shells.of(geometry, data.values.device)
        return cls(domain, matched, smoothing, shells, _depth(data, domain))

    @property
    def side(self) -> float:
        """The shorter side of the field in pixels. On the sphere it is that of an equal square."""
        domain = self.domain
        return math.sqrt(domain.area) if self.shells.geometry.on_sphere else min(domain.extent)

    @cached_property
    def is_plain(self) -> bool:
        """Whether every pixel of the grid counts alike."""
        return self.domain.whole and bool((self.depth == 1).all())

    @cached_property
    def deep(self) -> Tensor:
        """The good pixels but for the shallow ones, whose noise a filter would spread to others.

        A sphere's filters reach further, and would spread the error of unmatched beams too.
        """
        valid = self.matched if self.shells.geometry.on_sphere else self.domain.valid
        return valid & (self.depth < SHALLOW * (self.depth[valid] ** -2).mean().rsqrt())

    def placed(self, maps: Tensor) -> Tensor:
        """Maps (..., y, x) on the working grid, with 0 in the bad pixels and the padding."""
        grid = maps.new_zeros(*maps.shape[:-2], *self.domain.shape)
        grid[(..., *self.domain.box)] = maps[(..., *self.domain.source)]
        return grid.masked_fill_(~self.domain.valid, 0)

    def filled(self, maps: Tensor) -> Tensor:
        """Maps (..., y, x) on the working grid, carried on smoothly beyond the `deep` pixels."""
        if self.deep.all():
            return maps
        if self.shells.geometry.on_sphere:
            return torch.from_numpy(self._filler(maps.numpy(force=True))).to(maps.device)
        return fill(self.placed(maps), self.deep)

    @cached_property
    def _filler(self) -> sphere_masks.HoleFiller:
        return sphere_masks.HoleFiller(self.deep.cpu().numpy())

    @cached_property
    def trusted(self) -> Tensor:
        """The deep pixels where the bands have one beam even in their faintest modes."""
        valid = self.domain.valid
        if self.domain.whole or not self.smoothing:
            return self.deep
        margin = REACH * self.smoothing
        distance = self._clearance(valid, margin)
        margin = min(margin, np.quantile(distance[self.deep.cpu().numpy()], 1 - LEAST_TRUSTED))
        return self.deep & torch.tensor(distance >= margin, device=valid.device)

    @cached_property
    def window(self) -> Tensor:
        """A factor on the maps, of rms 1, that goes as 1 / depth and fades out before the
        trusted pixels end.

        It is as smooth as a beam. Any kink would carry the few brightest modes into all the shells
        that the beams have emptied, where they would pass for many independent ones.
        """
        window = self.trusted.double()
        if self.is_plain:
            return window
        sigma = TAPER * self.side
        if self.smoothing:
            sigma = min(sigma, max(SHARPEST, TAPER_BEAMS * SIGMA_PER_FWHM * self.smoothing))
        if not self.trusted.all():
            distance = self._clearance(self.trusted, 2 * RISE * sigma)
            # Among many holes the edge is steeper, so that about half of the pixels count.
            sigma = min(sigma, np.median(distance[distance > 0]) / RISE)
            window = window.new_tensor(distance >= RISE * sigma * (1 - 1e-9))
        geometry = self.shells.geometry
        k = geometry.multipoles(window.device) / geometry.ell_per_k
        window = geometry.filter(window / self.depth, beam_transfer(k, sigma / SIGMA_PER_FWHM))
        return window / window.square().mean().sqrt()

    @cached_property
    def share(self) -> float:
        """The share of the grid's modes that stay independent under the window, 1 / ⟨w⁴⟩."""
        return 1 / float((self.window**4).mean())

    @cached_property
    def shares(self) -> Tensor:
        """That share for each shell. A sphere's finest hardly count."""
        geometry, k = self.shells.geometry, self.shells.k
        shares = torch.full_like(k, self.share)
        if isinstance(geometry, Sphere):
            shares[int(CLEAN_PER_NSIDE * geometry.nside) + 1 :] *= ALIASED_SHARE
        return shares

    def mean(self, maps: Tensor) -> Tensor:
        """The mean of maps (..., y, x) under the window."""
        return (maps * self.window.square()).mean((-2, -1))

    def noise(self, data: Channels) -> Tensor:
        """The rms of the noise under the window, (band, field)."""
        if data.noise.shape[-2:] == (1, 1):
            return data.noise[..., 0, 0]
        variance = self.placed(data.noise.square())
        return (self.mean(variance * self.deep) / self.mean(self.deep)).sqrt()

    @cached_property
    def relative_noise(self) -> Tensor:
        """The rms of the noise in each pixel over that under the window."""
        return self.depth / (self.mean(self.depth**2 * self.deep) / self.mean(self.deep)).sqrt()

    def windowed(self, maps: Tensor) -> Tensor:
        """Maps (..., y, x) less their means, times the window."""
        return (maps - self.mean(maps)[..., None, None]) * self.window

    def power(self, maps: Tensor) -> Tensor:
        """The spectra, (shell, band), of maps (band, y, x) under the window."""
        modes = self.shells.geometry.to_modes(self.windowed(maps.nan_to_num()))
        return self.shells.average(modes.abs().square()).T

    def tapered(self, power: Tensor) -> Tensor:
        """What spectra (..., shell) become under the window."""
        return power if self.is_plain else self.shells.tapered(power, self.window)

    def inside(self, scale: int) -> Tensor:
        """The pixels at which a starlet scale does not feel the edges or holes."""
        if self.domain.whole:
            return self.trusted
        if self.shells.geometry.on_sphere:
            distance = self._distances
            return self.trusted & (
                distance >= distance[self.trusted].median().clamp(max=2 * 2**scale)
            )
        weights = self.domain.weights(3 * 2**scale)
        assert weights is not None
        return self.trusted & (weights > weights.max() / 2)

    @cached_property
    def _distances(self) -> Tensor:
        return self.depth.new_tensor(self._clearance(self.deep, self.side / 2))

    def _clearance(self, valid: Tensor, longest: float) -> np.ndarray:
        """The distance in pixels to the nearest bad one. It is right up to `longest`."""
        if self.shells.geometry.on_sphere:
            return sphere_masks.clearance(valid.cpu().numpy(), longest)
        pad = min(math.ceil(longest), *valid.shape)
        wrapped = np.pad(valid.cpu().numpy(), pad, mode="wrap")
        return distance_transform_edt(wrapped)[pad:-pad, pad:-pad]


def _depth(data: Channels, domain: Domain) -> Tensor:
    """The `depth` on the working grid. It is 1 in bad pixels, and where the noise is even."""
    depth = torch.ones_like(domain.valid, dtype=torch.float64)
    if data.is_even:
        return depth
    logarithm = data.noise.log().mean((0, 1))
    relative = (logarithm - logarithm[data.valid].median()).exp().where(data.valid, 1)
    depth[domain.box] = relative[domain.source]
    return depth


def _domain(data: Channels) -> Domain:
    valid = data.valid
    area = int(valid.sum())
    if area < LEAST_SIDE**2:
        raise DustgenError(
            f"{area} pixels are good in every channel: this method needs {LEAST_SIDE**2}"
        )
    if data.maps.healpix:
        return Domain.from_mask(valid.cpu().numpy(), periodic=True, device=valid.device)
    domain = Domain.of(data.maps, valid.device)
    if min(domain.extent) < LEAST_SIDE:
        raise DustgenError(
            f"the maps are {domain.extent} pixels: blind methods need {LEAST_SIDE} a side"
        )
    return domain
