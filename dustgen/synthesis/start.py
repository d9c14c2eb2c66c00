"""Where a descent starts: noise that already has the example's covariance, intermittency and histograms."""

import math
from collections.abc import Sequence

import torch
from torch import Generator, Tensor
from torch.fft import irfft2, rfft2

from dustgen.maps.domain import Domain
from dustgen.maps.fourier import wavenumbers
from dustgen.stats.scales import Scales
from dustgen.stats.weighted import weighted_field
from dustgen.synthesis.spectrum import Colour, Filter, matrix_power
from dustgen.wph.transforms import resize
from dustgen.wph.wavelets import Shape

WIDTH = 1.5
"""Local power is averaged under a Gaussian of this many resolution elements."""
FLOOR = 1e-4
"""Local power is taken to be at least this share of its mean."""
LOWEST = 0.35
"""Wavenumbers under this, in units of the Gaussian's inverse width, are not modulated."""


def white_noise(streams: Sequence[Generator], count: int, shape: Shape, device: torch.device) -> Tensor:
    """Unit noise (stream, count, y, x), which is the same on every device."""
    return torch.stack([torch.randn(count, *shape, generator=stream).to(device) for stream in streams])


class Envelope:
    """The local amplitude of each channel's small scales, as a lognormal field that follows the large scales.

    Its logarithm and the channels are taken to be jointly Gaussian. It is smooth, so it lives on a grid of half the
    resolution.
    """

    def __init__(self, example: Tensor, colour: Colour, domain: Domain, scales: Scales, shape: Shape) -> None:
        width, count = WIDTH * max(1, math.pi / scales.high), len(example)
        self.shape, self.coarse = shape, _halved(shape)
        logs, weights = _log_amplitude(example, colour, width), domain.weights(5 * width)
        trusted = logs.flatten(1) if weights is None else logs[:, weights >= 0.5]
        self.spread, mean = torch.std_mean(trusted[..., None], 1, keepdim=True)
        self.highest = trusted[..., None].amax(1, keepdim=True) - mean
        logs = logs if weights is None else (logs - mean) * weights.sqrt()
        self.filter = _regression(_coarsened(torch.cat([weighted_field(example, domain), logs])), count, self.coarse)
        k = wavenumbers(shape, half=True, device=example.device).float()
        self.kept = torch.exp(-(k / max(LOWEST / width, 2 * scales.low)).square())

    def modulate(self, white: Tensor, streams: Sequence[Generator]) -> Tensor:
        """The half spectra (n, channel, y, x) of unit white noise, made intermittent."""
        noise = rfft2(white_noise(streams, white.shape[1], self.coarse, white.device), norm="ortho")
        modes = self.filter(torch.cat([resize(white, self.coarse, half=True), noise], 1))
        logs = irfft2(resize(modes, self.shape, half=True), s=self.shape)
        logs = logs * (self.spread / logs.std((-2, -1), keepdim=True).clamp_min(1e-30))
        gain = logs.minimum(self.highest).exp_()
        gain /= gain.square().mean((-2, -1), keepdim=True).sqrt()
        large = white * self.kept
        return large + rfft2(irfft2(white - large, s=self.shape) * gain) * (1 - self.kept)


def _log_amplitude(maps: Tensor, colour: Colour, width: float) -> Tensor:
    """The logarithm of the local rms of whitened maps (channel, y, x)."""
    shape = (maps.shape[-2], maps.shape[-1])
    k = wavenumbers(shape, half=True, device=maps.device).float()
    white = irfft2(rfft2(maps) * (colour.window(shape) * (k > 0) / colour.amplitude(shape)[: len(maps)]), s=shape)
    power = irfft2(rfft2(white.square()) * torch.exp(-0.5 * (k * width).square()), s=shape)
    return 0.5 * (power / power.mean((-2, -1), keepdim=True).clamp_min(1e-30)).clamp_min(FLOOR).log()


def _regression(maps: Tensor, count: int, shape: Shape) -> Filter:
    """What draws the later maps, from the white noise that made the first `count` and as much fresh noise."""
    colour = Colour(maps, math.inf)
    first, later = slice(count), slice(count, None)
    tied = colour.covariance[:, later, first] @ matrix_power(colour.covariance[:, first, first], -0.5)
    free = matrix_power(colour.covariance[:, later, later] - tied @ tied.mT, 0.5)
    matrices = colour.lay_out(torch.cat([tied, free], 2), shape).mul_(colour.amplitude(shape)[later, None])
    matrices[..., 0, 0] = 0
    return Filter(matrices)


def _coarsened(maps: Tensor) -> Tensor:
    shape = _halved((maps.shape[-2], maps.shape[-1]))
    return irfft2(resize(rfft2(maps, norm="forward"), shape, half=True), s=shape, norm="forward")


def _halved(shape: Shape) -> Shape:
    return shape[0] // 2, shape[1] // 2
