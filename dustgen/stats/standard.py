"""An example's maps as its first checks take them: for noise, resolved scales and evenness."""

import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dustgen.maps.core import Maps
from dustgen.maps.domain import Domain
from dustgen.maps.grid import valid_pixels
from dustgen.stats.weighted import weighted_field


@dataclass(frozen=True, eq=False)
class StandardMaps:
    """Maps with zero mean and unit variance on the grid of a domain, with their holes filled.

    Attributes
    ----------
    values
        (map, y, x), in float32. A constant map is 0.
    tapered
        Their `weighted_field`, whose periodogram is free of edges and holes.
    sizes
        The rms that each had, (map,).
    """

    values: Tensor
    tapered: Tensor
    sizes: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, domain: Domain) -> Self:
        """From values (..., y, x)."""
        values = values.reshape(-1, *values.shape[-2:]).astype(float)
        valid = domain.valid[domain.box].cpu().numpy()
        # Dividing by the peak first keeps the squares of very large values finite.
        pixels = valid_pixels(values[(..., *domain.source)], valid)
        peaks = np.maximum(pixels.max(1), -pixels.min(1)).clip(1e-300)
        pixels = pixels / peaks[:, None]
        means = pixels.mean(1)
        pixels -= means[:, None]
        sizes = peaks * np.sqrt(np.einsum("mp,mp->m", pixels, pixels) / pixels.shape[1])
        values -= (peaks * means)[:, None, None]
        values /= np.where(sizes > 0, sizes, 1)[:, None, None]
        scaled = torch.from_numpy(values).to(domain.valid.device, torch.float32)
        embedded = domain.embed(scaled)
        return cls(embedded, weighted_field(embedded, domain), sizes)


def standard_maps(maps: Maps, domain: Domain) -> StandardMaps:
    """Those of the first realisation. They are dear, so the domain keeps them."""
    first = maps[0].data
    key = "standard", first.dtype, zlib.crc32(np.ascontiguousarray(first).data)
    return domain.remembered(key, lambda: StandardMaps.of(first, domain))
