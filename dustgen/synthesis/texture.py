"""The texture of the examples, with which white noise is made intermittent and grainy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.fft import rfft2

from dustgen.maps.domain import Domain
from dustgen.maps.fourier import irfft2, wavenumbers, wavevectors
from dustgen.runtime import white_noise
from dustgen.stats.scales import Scales
from dustgen.stats.weighted import weighted_field
from dustgen.synthesis.covariance import (
    MatrixFilter,
    SpectralCovariance,
    fit_covariance,
    matrix_power,
    shape_of,
)
from dustgen.synthesis.setup import ChannelMaps
from dustgen.wph.transforms import resize
from dustgen.wph.wavelets import Shape

WIDTH = 1.5
"""Local power is averaged under a Gaussian of this many resolution elements."""
FLOOR = 1e-4
"""Local power is taken to be at least this share of its mean."""
LOWEST = 0.35
"""Wavenumbers under this, in units of the Gaussian's inverse width, are not modulated."""
CONTRAST, GRAIN = 0.8, 3.0
"""Factors on the log amplitudes and the orientations. The descent adds contrast of its own."""


@dataclass(frozen=True, eq=False)
class Texture:
    """How strong the small scales of each channel are from place to place, and where they point.

    The texture fields are the logarithm of each channel's local rms, and the local cos 2φ and
    sin 2φ of all their power. They and the channels are taken to be jointly Gaussian, so that the
    texture follows the large scales. They are smooth, and live on a grid of half the resolution.

    Attributes
    ----------
    rms, lowest, highest
        Of each field about its mean, (field, 1, 1).
    covariance
        Of the channels, followed by the fields.
    """

    rms: Tensor
    lowest: Tensor
    highest: Tensor
    covariance: SpectralCovariance


def fit_texture(examples: Sequence[ChannelMaps], domains: Sequence[Domain]) -> Texture:
    """The texture of some examples."""
    setup = examples[0].setup
    width, trusted, joint = _width(setup.scales), [], []
    for example, domain in zip(examples, domains, strict=True):
        fields = _texture_fields(example.values[0], setup.covariance, width)
        weights = domain.weights(5 * width)
        inside = fields.flatten(1) if weights is None else fields[:, weights >= 0.5]
        mean = inside.mean(1, keepdim=True)
        trusted.append(inside - mean)
        if weights is not None:
            fields = (fields - mean[..., None]) * weights.sqrt()
        joint.append(_coarsened(torch.cat([weighted_field(example.values[0], domain), fields])))
    values = torch.cat(trusted, 1)[..., None]
    rms = values.std(1, keepdim=True)
    return Texture(rms, *values.aminmax(dim=1, keepdim=True), fit_covariance(joint, math.inf))


class Modulator:
    """Gives white noise of one shape a texture that is drawn anew."""

    def __init__(self, texture: Texture, scales: Scales, shape: Shape) -> None:
        self.texture, self.shape, self.coarse = texture, shape, _halved(shape)
        device = texture.rms.device
        self.regression = _regression(texture, self.coarse)
        k = wavenumbers(shape, half=True, device=device).float()
        self.high_pass = 1 - torch.exp(-(k / max(LOWEST / _width(scales), 2 * scales.low)).square())
        self.quadrupoles = _quadrupoles(shape, device)

    def __call__(self, white: Tensor, streams: Sequence[Generator]) -> Tensor:
        """The `rfft2` (n, channel, y, x) of unit white noise, with its small scales modulated."""
        log_amplitudes, orientation = self._draw(white, streams).split([white.shape[1], 2], 1)
        small_scales = white * self.high_pass
        plain = irfft2(small_scales, s=self.shape)
        # exp(CONTRAST × log amplitude) × (1 + GRAIN × orientation · quadrupole) × noise
        textured = plain
        for quadrupole, share in zip(self.quadrupoles, orientation.split(1, 1), strict=True):
            oriented = irfft2(small_scales * quadrupole, s=self.shape)
            textured = textured.addcmul(oriented, share, value=GRAIN)
        textured *= (CONTRAST * log_amplitudes).exp_()
        textured *= _rms(plain) / _rms(textured)
        return white - small_scales + rfft2(textured) * self.high_pass

    def _draw(self, white: Tensor, streams: Sequence[Generator]) -> Tensor:
        """Texture fields that go with the channels which this noise will make."""
        texture = self.texture
        fresh = white_noise(streams, len(texture.rms), self.coarse, white.device)
        sources = [resize(white, self.coarse, half=True), rfft2(fresh, norm="ortho")]
        modes = self.regression(torch.cat(sources, 1))
        fields = irfft2(resize(modes, self.shape, half=True), s=self.shape)
        return fields.mul_(texture.rms / _rms(fields)).clamp_(texture.lowest, texture.highest)


def _width(scales: Scales) -> float:
    return WIDTH * max(1, math.pi / scales.high)


def _texture_fields(maps: Tensor, covariance: SpectralCovariance, width: float) -> Tensor:
    shape = shape_of(maps)
    k = wavenumbers(shape, half=True, device=maps.device).float()
    modes = rfft2(maps) * (covariance.whitening(shape, len(maps)) * (k > 0))
    white = irfft2(modes, s=shape)
    products = [white.square()]
    for quadrupole in _quadrupoles(shape, maps.device):
        products.append((white * irfft2(modes * quadrupole, s=shape)).mean(0, keepdim=True))
    local = irfft2(rfft2(torch.cat(products)) * torch.exp(-0.5 * (k * width).square()), s=shape)
    power, oriented = local.split([len(maps), 2])
    power = power.clamp_min(FLOOR * power.mean((-2, -1), keepdim=True) + 1e-30)
    return torch.cat([0.5 * power.log(), (oriented / power.mean(0)).clamp(-1, 1)])


def _quadrupoles(shape: Shape, device: torch.device) -> Tensor:
    """cos 2φ and sin 2φ over the half plane."""
    angle = 2 * torch.atan2(*wavevectors(shape, half=True, device=device))
    return torch.stack([angle.cos(), angle.sin()]).float()


def _rms(maps: Tensor) -> Tensor:
    return maps.square().mean((-2, -1), keepdim=True).sqrt().clamp_min(1e-30)


def _regression(texture: Texture, shape: Shape) -> MatrixFilter:
    """What draws the fields from the channels' white noise, followed by fresh noise for each.

    With c the channels and t the fields, t = C_tc C_cc^(−½) w + (C_tt − C_tc C_cc⁻¹ C_ct)^½ w′.
    """
    covariance, matrices = texture.covariance, texture.covariance.matrices
    channels, fields = slice(-len(texture.rms)), slice(-len(texture.rms), None)
    tied = matrices[:, fields, channels] @ matrix_power(matrices[:, channels, channels], -0.5)
    free = matrix_power(matrices[:, fields, fields] - tied @ tied.mT, 0.5)
    regression = covariance.on_grid(torch.cat([tied, free], 2), shape)
    regression *= covariance.amplitude(shape)[fields, None]
    regression[..., 0, 0] = 0
    return MatrixFilter(regression)


def _coarsened(maps: Tensor) -> Tensor:
    shape = _halved(shape_of(maps))
    return irfft2(resize(rfft2(maps, norm="forward"), shape, half=True), s=shape, norm="forward")


def _halved(shape: Shape) -> Shape:
    return shape[0] // 2, shape[1] // 2
