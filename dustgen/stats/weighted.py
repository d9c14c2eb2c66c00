"""A field whose plain periodogram is free of the edges and holes of an open or masked map."""

import math

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from dustgen.maps.domain import Domain
from dustgen.maps.fourier import wavenumbers

WHITENING = 1.5
"""Modes are multiplied by k to this power while tapered, which flattens the spectrum of dust."""


def octave_window(k: Tensor, centre: float) -> Tensor:
    """cos²(π/2 log₂ k/centre), out to an octave on each side. Windows an octave apart sum to 1."""
    return torch.cos(math.pi / 2 * torch.log2(k / centre).clamp(-1, 1)) ** 2


def weighted_field(x: Tensor, domain: Domain) -> Tensor:
    """Maps with each octave tapered at edges and holes, over a distance that suits its scale.

    The periodogram |fft2|² / pixels of the result estimates the spectrum of the valid pixels, and
    products of two channels estimate cross spectra. The response to a k⁻³ spectrum is divided out
    exactly. No power travels more than two octaves, so steep spectra are safe.

    Parameters
    ----------
    x
        Maps (..., y, x), from `domain.embed`.
    domain
        Their valid pixels. Whole periodic maps are returned as they are.

    Returns
    -------
    Tensor
        Of the same shape and unit, with the mean of the valid pixels.
    """
    if domain.whole:
        return x
    k = wavenumbers(domain.shape, half=True, device=x.device).to(x.dtype)
    octaves = max(3, math.ceil(math.log2(max(domain.extent))))
    wavelengths = [2.0**octave for octave in range(1, octaves)]
    # The first and last windows also take every mode beyond them.
    clamped_k = k.clamp(2 * math.pi / wavelengths[-1], 2 * math.pi / wavelengths[0])
    windows = [octave_window(clamped_k, 2 * math.pi / wavelength) for wavelength in wavelengths]
    pixel_weights = map(domain.weights, wavelengths)
    tapers = [weights.to(x).sqrt() for weights in pixel_weights if weights is not None]

    mean = x[..., domain.valid].mean(-1)[..., None, None]
    whitening = k.clamp_min(k[0, 1] / 2) ** WHITENING
    white = rfft2(x - mean) * whitening
    modes = torch.zeros_like(white)
    for window, taper in zip(windows, tapers, strict=True):
        octave_map = irfft2(window * white, s=domain.shape)
        modes += window * rfft2(taper * octave_map)
    key = "response", x.dtype, x.device
    response = domain.remembered(key, lambda: _response(windows, tapers))
    modes /= whitening * response.sqrt()
    modes[..., 0, 0] = 0
    return irfft2(modes, s=domain.shape) + mean


def _response(windows: list[Tensor], tapers: list[Tensor]) -> Tensor:
    """The mean periodogram of white noise that is split into octaves, tapered and summed.

    With windows W and the cross spectrum T of two tapers, it is Σᵢⱼ WᵢWⱼ (Tᵢⱼ ∗ WᵢWⱼ), where ∗ is
    convolution. Only neighbouring octaves overlap, and the pair (i, i + 1) counts twice.
    """
    shape = tapers[0].shape
    taper_modes = [rfft2(taper) for taper in tapers]
    response = torch.zeros_like(windows[0])
    for i in range(len(windows)):
        for j in range(i, min(i + 2, len(windows))):
            correlation = irfft2(taper_modes[i] * taper_modes[j].conj(), s=shape) / shape.numel()
            overlap = windows[i] * windows[j]
            convolved = rfft2(correlation * irfft2(overlap, s=shape)).real
            response += (1 + j - i) * overlap * convolved
    return response
