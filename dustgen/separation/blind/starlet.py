"""The starlet transform: on a periodic grid (Starck, Fadili & Murtagh 2007), or on the sphere.

On the sphere its filters depend on ℓ alone and each ends at a highest ℓ, so they are needlets.
"""

import math

import torch
from torch import Tensor

from dustgen.maps.fourier import wavevectors
from dustgen.maps.geometry import Flat, Sphere
from dustgen.separation.harmonic.shells import Shells


def starlet_filters(geometry: Flat | Sphere, scales: int, device: torch.device) -> Tensor:
    """The filters, (scales + 1, mode), of the details from fine to coarse and of the smooth rest.

    Smoothing j is by [1, 4, 6, 4, 1] / 16 along both axes, with taps 2^j apart, which multiplies a
    mode by cos⁴(2^j k / 2). Each detail is what one smoothing removes, so the filters sum to 1.
    """

    def smoothing(step: int) -> Tensor:
        if geometry.on_sphere:
            k = geometry.multipoles(device) / geometry.ell_per_k
            return ((k * step).clamp(max=math.pi) / 2).cos() ** 4
        ky, kx = wavevectors(geometry.shape, half=True, device=device)
        return ((ky * step / 2).cos() ** 4 * (kx * step / 2).cos() ** 4).flatten()

    smoothings = torch.stack([smoothing(2**j) for j in range(scales)])
    smooth = torch.cat([torch.ones_like(smoothings[:1]), smoothings]).cumprod(0)
    return torch.cat([smooth[:-1] - smooth[1:], smooth[-1:]])


def starlet_in_shells(weights: Tensor, shells: Shells) -> Tensor:
    """Weights for each scale, (scale, i, j), as their mean in each shell, (shell, i, j)."""
    filters = starlet_filters(shells.geometry, len(weights) - 1, weights.device)
    return torch.tensordot(shells.average(filters).T, weights, 1)


def starlet(maps: Tensor, scales: int, geometry: Flat | Sphere | None = None) -> Tensor:
    """The details and the smooth rest, (scales + 1, ..., y, x). By default the maps are flat."""
    geometry = geometry or Flat((maps.shape[-2], maps.shape[-1]))
    modes = geometry.to_modes(maps)
    parts = maps.new_empty(scales + 1, *maps.shape)
    for j, transfer in enumerate(starlet_filters(geometry, scales, maps.device)[1:], 1):
        parts[j] = geometry.to_pixels(modes * transfer)
    # The finest detail is all that the others leave, so the parts sum to the maps on a sphere too.
    parts[0] = maps - parts[1:].sum(0)
    return parts
