"""Gaussian smoothing of flat maps that may have holes and open edges."""

import math
from typing import Any

import scipy
import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from dustgen.maps.fourier import wavenumbers
from dustgen.maps.noise import SIGMA_PER_FWHM


def beam_transfer(k: Tensor, fwhm: Any) -> Tensor:
    """exp(−k²σ²/2), with `k` in radians per pixel and `fwhm` in pixels, or in ℓ and radians."""
    return torch.exp(-0.5 * (k * fwhm * SIGMA_PER_FWHM) ** 2)


def smooth(values: Tensor, fwhm: float, *, periodic: bool = False) -> Tensor:
    """Maps (..., y, x) smoothed by a Gaussian whose FWHM is in pixels.

    Each pixel becomes a weighted mean of the valid pixels around it, so edges and holes bias
    nothing. NaN stays NaN.
    """
    return smooth_with_variance(values, None, fwhm, periodic)[0]


def smooth_with_variance(
    values: Tensor, variance: Tensor | None, fwhm: float, periodic: bool
) -> tuple[Tensor, Tensor | None]:
    """`smooth`, and the variance of its result if that of the independent pixels is given."""
    if fwhm == 0:
        return values, variance
    height, width = values.shape[-2:]
    size = (height, width)
    if not periodic:
        size = (_padded(height, fwhm), _padded(width, fwhm))
    transfer = beam_transfer(wavenumbers(size, half=True, device=values.device), fwhm)
    valid = values.isfinite()

    def convolve(maps: Tensor, kernel_modes: Tensor) -> Tensor:
        modes = rfft2(torch.where(valid, maps, 0).double(), size)
        return irfft2(modes * kernel_modes, size)[..., :height, :width]

    # The mean Σ w x / Σ w has the variance Σ w² σ² / (Σ w)².
    weight = torch.where(valid, convolve(valid.double(), transfer), torch.nan)
    mean = (convolve(values, transfer) / weight).to(values.dtype)
    if variance is None:
        return mean, None
    squared_kernel = rfft2(irfft2(transfer, size) ** 2)
    summed = convolve(variance.nan_to_num(0, 0, 0), squared_kernel).clamp(min=0)
    return mean, summed / weight**2


def _padded(side: int, fwhm: float) -> int:
    """A side that is long enough for the kernel not to wrap around."""
    reach = math.ceil(3 * fwhm) + 8
    return scipy.fft.next_fast_len(side + min(reach, 3 * side), real=True)
