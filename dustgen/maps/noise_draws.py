"""Realisations of the noise that flat maps say they hold."""

import numpy as np
import torch

from dustgen.errors import DustgenError
from dustgen.maps.core import Maps
from dustgen.maps.fourier import multipoles_per_wavenumber, wavenumbers


def draw_noise(
    maps: Maps, count: int, stream: torch.Generator, shape: tuple[int, int] | None = None
) -> np.ndarray:
    """Periodic Gaussian maps (count, band, field, y, x) with the spectrum of `maps.noise`.

    They have the maps' own shape, or another.
    """
    noise = maps.noise
    shape = shape or maps.shape
    assert noise is not None
    size = (count, *maps.sizes[1:3], *shape)
    draws = torch.randn(size, generator=stream, dtype=torch.float32).numpy()
    if not noise.is_white:
        if maps.pixel_size is None:
            raise DustgenError(
                "noise that is smoothed or has a knee needs the size of a pixel: give --pixel-size"
            )
        ell = wavenumbers(shape, half=True).numpy() * multipoles_per_wavenumber(maps.pixel_size)
        draws = np.fft.irfft2(np.fft.rfft2(draws) * np.sqrt(noise.relative_power(ell)), shape)
    if noise.depth is not None:
        # Beyond the maps, and in their holes, the noise has its typical level.
        typical = np.nanmedian(noise.depth)
        depth, common = np.full(shape, typical), tuple(map(slice, np.minimum(shape, maps.shape)))
        depth[common] = np.nan_to_num(noise.depth[common], nan=typical)
        draws = draws * depth
    return draws * noise.rms[..., None, None]
