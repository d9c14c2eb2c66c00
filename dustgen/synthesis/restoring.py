"""A first estimate of the dust under noise, by a filter that adapts to place and direction."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.fft import rfft2

from dustgen.maps.fourier import irfft2, wavenumbers, wavevectors
from dustgen.stats.weighted import octave_window
from dustgen.synthesis.covariance import MatrixFilter, shape_of
from dustgen.synthesis.signal_spectrum import RingSpectra
from dustgen.wph.wavelets import Shape

DIRECTIONS = 6
LADDER = 4.0 ** np.arange(-4, 4)
"""The activities at which the filter is computed. It is interpolated between them."""
SHARPNESS = 0.75
"""The power of the local Wiener gain. With ½ the power that is restored lies as grain all over the
map, and with 1 on its few brightest ridges. Between, log I has the spectrum of simulations."""
BRIGHTNESS = 3.0
"""Local power goes as this power of the intensity (Gautier et al. 1992)."""
MEMORY = 0.8
"""Beyond that, an octave's activity is expected to be this power of the one before."""
TRUST = 2.0
"""The variance of an activity about that expectation, over the variance of one measurement."""
REACH = 1.5
"""Activity is smoothed by a Gaussian whose σ is this many radians of its octave's wavenumber."""
GAUSSIAN_CYCLES = 8
"""Octaves with fewer cycles than about this across the map have an even activity."""


@dataclass(frozen=True, eq=False)
class Shares:
    """In each ring, the combinations of the channels in which signal and noise are uncorrelated.

    Attributes
    ----------
    analysis, synthesis
        (ring, row, column): from channels to combinations of unit power, and back.
    signal
        (ring, combination): the signal's share s of that power.
    """

    spectra: RingSpectra
    analysis: np.ndarray
    synthesis: np.ndarray
    signal: np.ndarray

    @classmethod
    def of(cls, spectra: RingSpectra, signal: np.ndarray, noise: np.ndarray) -> Self:
        """From the spectra (ring, channel, channel) of signal and noise."""
        total = signal + noise
        root = np.linalg.cholesky(total * (1 + 1e-10 * np.eye(total.shape[1])))
        inverse = np.linalg.inv(root)
        shares, axes = np.linalg.eigh(inverse @ signal @ inverse.swapaxes(1, 2))
        return cls(spectra, axes.swapaxes(1, 2) @ inverse, root @ axes, shares.clip(1e-12, 1))

    def matrices(self, gains: np.ndarray) -> np.ndarray:
        """The filter that multiplies each combination by a gain. With s it is Wiener's."""
        return (self.synthesis * gains[:, None]) @ self.analysis

    def colouring(self, amplitudes: np.ndarray) -> MatrixFilter:
        """The filter from white noise to channels whose combinations have these amplitudes."""
        return self.spectra.filter(self.synthesis * amplitudes[:, None])

    def uncertain_power(self) -> np.ndarray:
        """The power (ring, channel) by which the signal differs from a Wiener filter's result."""
        return (self.synthesis**2 * (self.signal * (1 - self.signal))[:, None]).sum(2)

    def expected_power(self, data: np.ndarray) -> np.ndarray:
        """The mean power (ring, channel) of signals that could give the data's spectra."""
        wiener = self.matrices(self.signal)
        return (wiener @ data @ wiener.swapaxes(1, 2)).diagonal(0, 1, 2) + self.uncertain_power()


def restored(
    data: Tensor, noises: Tensor, shares: Shares, brightness: Callable[[Tensor], Tensor]
) -> Tensor:
    """Channels (1, channel, y, x) with about the signal's local power, by octave and direction.

    Where the signal has a times its mean power, and the noise n times, Wiener's gain is
    g = a s / (a s + n (1 − s)). The gain here is √s (g/s)^SHARPNESS, which loses no power at a = n.
    The activity a is followed from coarse octaves to fine ones. Once the data no longer show it, it
    keeps to the same lines, and to the `brightness` of the octaves so far.
    """
    spectra, s = shares.spectra, shares.signal
    shape, valid = shape_of(data), spectra.domain.valid
    result = data[..., valid].mean(-1)[..., None, None]
    modes = rfft2(data - result, norm="ortho")
    gains = [np.sqrt(s) * (a / (a * s + 1 - s)) ** SHARPNESS for a in LADDER]
    filtered = torch.cat([spectra.filter(shares.matrices(gain))(modes) for gain in gains])
    # The power of the evidence is a Σs² + n Σs(1 − s).
    evidence = spectra.filter(shares.analysis * np.sqrt(s)[..., None])(modes)[0]
    powers = spectra.on_grid(np.stack([(s * s).sum(1), (s * (1 - s)).sum(1)]))
    depth = _relative_variance(noises, valid)

    k = wavenumbers(shape, half=True, device=data.device).float()
    count = max(2, round(math.log2(min(shape) / GAUSSIAN_CYCLES)))
    centres = [math.pi / 2**octave for octave in reversed(range(count))]
    sectors, quadratures = _sectors(shape, data.device)
    activity, bright = torch.ones(DIRECTIONS, *shape, device=data.device), torch.ones_like(depth)
    for centre in centres:
        windows = sectors * octave_window(k.clamp(centres[0], centres[-1]), centre)
        if centre > centres[0]:
            remembered = (activity / bright) ** MEMORY
            bright = _smoothed(brightness(result) ** BRIGHTNESS, 0.5 / centre).clamp_min(1e-3)
            expected = remembered * bright / (remembered * bright)[:, valid].mean()
            pairs = zip(windows, quadratures, strict=True)
            energy = torch.stack([_energy(evidence * one, turn, shape) for one, turn in pairs])
            signal, noise = (powers[:, None] * windows**2).mean((2, 3), keepdim=True)
            floor = depth * noise / signal
            activity = _updated(expected, _smoothed(energy, REACH / centre) / signal - floor, floor)
        for window, local in zip(windows, activity / depth, strict=True):
            result = result + _blend(irfft2(filtered * window, s=shape, norm="ortho"), local)
    return result


def _energy(modes: Tensor, quadrature: Tensor, shape: Shape) -> Tensor:
    """The local power (y, x) of channels that hold one direction, without its ripples."""
    pair = irfft2(torch.stack([modes, modes * quadrature]), s=shape, norm="ortho")
    return pair.square().mean(0).sum(0)


def _smoothed(maps: Tensor, sigma: float) -> Tensor:
    k = wavenumbers(shape_of(maps), half=True, device=maps.device).float()
    return irfft2(rfft2(maps) * torch.exp(-0.5 * (sigma * k) ** 2), s=shape_of(maps))


def _updated(expected: Tensor, measured: Tensor, floor: Tensor) -> Tensor:
    """The mean of two estimates of an activity, one measured over a floor, by their variances."""
    weight = TRUST * expected**2 / (TRUST * expected**2 + (expected + floor) ** 2)
    return torch.lerp(expected, measured, weight).maximum(expected / 4).clamp_min(1e-4)


def _blend(rungs: Tensor, activity: Tensor) -> Tensor:
    """Maps for each activity of the ladder, (rung, channel, y, x), at that of each pixel."""
    place = ((activity / LADDER[0]).log() / math.log(LADDER[1] / LADDER[0])).clamp(
        0, len(rungs) - 1
    )
    distances = place - torch.arange(len(rungs), device=place.device)[:, None, None]
    return (rungs * (1 - distances.abs()).clamp_min(0)[:, None]).sum(0)


def _sectors(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    """Windows in direction that sum to 1, and for each the factor that turns cosines to sines."""
    angles = torch.atan2(*wavevectors(shape, half=True, device=device)).float()
    offsets = angles - torch.arange(DIRECTIONS, device=device)[:, None, None] * math.pi / DIRECTIONS
    windows = offsets.cos() ** (2 * DIRECTIONS - 2)
    return windows / windows.sum(0), 1j * offsets.cos().sign()


def _relative_variance(noises: Tensor, valid: Tensor) -> Tensor:
    """The local variance (y, x) of realisations of the noise, over its mean."""
    steps = (noises - noises.roll((1, 1), (2, 3))).square().mean(0)
    steps = (steps / steps.mean((1, 2), keepdim=True).clamp_min(1e-30)).mean(0)
    local = _smoothed(steps, 2)
    return (local / local[valid].mean().clamp_min(1e-30)).clamp_min(0.05).where(valid, 1)
