"""Gaussian beams, and bringing maps to one resolution."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.fft import next_fast_len
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps.core import Maps, beam_table
from dustgen.maps.fourier import wavenumbers

SIGMA_PER_FWHM = 1 / math.sqrt(8 * math.log(2))


def beam_transfer(k: Tensor, fwhm: Any) -> Tensor:
    """exp(−k²σ²/2). `k` is in radians per unit of `fwhm`: per pixel for pixels, or ℓ for radians."""
    return torch.exp(-0.5 * (k * fwhm * SIGMA_PER_FWHM) ** 2)


def extra_width(beams: ArrayLike, target: ArrayLike) -> np.ndarray:
    """The FWHM of the Gaussian that widens `beams` to `target`, all in arcmin. A narrower target is refused."""
    beams, target = np.broadcast_arrays(np.asarray(beams, float), np.asarray(target, float))
    if (finer := target < beams * (1 - 1e-6)).any():
        raise DustgenError(
            f"a beam of {target[finer][0]:.4g}′ is finer than the maps' own {beams[finer][0]:.4g}′: "
            "maps can be smoothed but not sharpened, so ask for a wider one"
        )
    return np.sqrt(np.where(target > beams * (1 + 1e-6), target**2 - beams**2, 0))


def smooth(values: Tensor, fwhm: float, *, periodic: bool = False) -> Tensor:
    """Maps (..., y, x) smoothed by a Gaussian whose FWHM is in pixels.

    Each pixel becomes a weighted mean of the valid pixels around it, so edges and holes bias nothing. NaN stays NaN.
    """
    return _weighted_mean(values, None, fwhm, periodic)[0]


def match_beams(maps: Maps, beam: Any = None, *, noise: ArrayLike | None = None) -> tuple[Maps, np.ndarray | None]:
    """Smooth every channel to `beam` (by default the widest), and carry the noise along.

    `noise` is the rms of white noise per pixel, broadcastable to (band, field, y, x). What comes back is the rms per
    pixel after smoothing, of that full shape; it is then correlated between neighbours. Edges are open unless
    `maps.periodic`.
    """
    if maps.beams is None:
        raise DustgenError("bringing maps to one resolution needs their beams: give --beam")
    target = np.full_like(maps.beams, maps.beams.max()) if beam is None else beam_table(beam, *maps.beams.shape)
    widths = extra_width(maps.beams, target)
    rms = None if noise is None else np.broadcast_to(np.asarray(noise, float), maps.sizes[1:]).copy()
    if not widths.any():
        return maps, rms
    if maps.pixel_size is None:
        raise DustgenError("bringing maps to one resolution needs the size of a pixel: give --pixel-size")
    if maps.healpix:
        raise DustgenError("whole HEALPix maps with different beams cannot be matched: cut a patch with --patch")
    data = maps.data.copy()
    for band, field in np.argwhere(widths):
        values = torch.from_numpy(data[:, band, field])
        variance = None if rms is None else torch.from_numpy(rms[band, field] ** 2)
        values, variance = _weighted_mean(values, variance, widths[band, field] / maps.pixel_size, bool(maps.periodic))
        # A flux per beam grows with the beam's area.
        per_beam = (maps.units[field] or "").endswith("Jy/beam") and maps.beams[band, field] > 0
        gain = (target[band, field] / maps.beams[band, field]) ** 2 if per_beam else 1.0
        data[:, band, field] = values.numpy() * gain
        if rms is not None and variance is not None:
            rms[band, field] = variance[0].sqrt().numpy() * gain
    return maps.replace(data=data, beams=target), rms


def _weighted_mean(
    values: Tensor, variance: Tensor | None, fwhm: float, periodic: bool
) -> tuple[Tensor, Tensor | None]:
    """The smoothed maps, and their variance if that of the independent pixels is given."""
    if fwhm == 0:
        return values, variance
    ny, nx = values.shape[-2:]
    reach = math.ceil(3 * fwhm) + 8
    size = (ny, nx) if periodic else tuple(next_fast_len(n + min(reach, 3 * n), real=True) for n in (ny, nx))
    transfer = beam_transfer(wavenumbers((size[0], size[1]), half=True, device=values.device), fwhm)
    valid = values.isfinite()

    def convolve(x: Tensor, by: Tensor) -> Tensor:
        return torch.fft.irfft2(torch.fft.rfft2(torch.where(valid, x, 0).double(), size) * by, size)[..., :ny, :nx]

    weight = torch.where(valid, convolve(valid.double(), transfer), torch.nan)
    mean = (convolve(values, transfer) / weight).to(values.dtype)
    if variance is None:
        return mean, None
    squared = torch.fft.rfft2(torch.fft.irfft2(transfer, size) ** 2)
    return mean, convolve(variance.nan_to_num(0, 0, 0), squared).clamp(min=0) / weight**2
