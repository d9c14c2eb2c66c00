"""The error of matching beams on a sphere whose pixels are too coarse for them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dustgen.maps.sphere_masks import clearance

LATITUDES, RIM_LATITUDES = 32, 3
"""The zones of latitude, of equal area: far from any hole, and near one."""
RIM_DISTANCES = (1.2, 1.7, 2.4, 3.3, 4.5, 6.0, 8.0)
"""The edges, in pixels from the nearest hole, of the zones beside it."""
CAP = 0.6
"""Beyond this sine of the latitude, the error of the polar caps is the larger."""


@dataclass(frozen=True)
class SmoothingError:
    """A mock of the error, and the zones over which its square is averaged.

    The error is large in the polar caps and beside holes, and is alike within a zone.

    Attributes
    ----------
    values
        In µK_RJ, with the axes of the data that it goes with.
    zones
        The zone of each pixel, flattened.
    """

    values: Tensor
    zones: Tensor

    @classmethod
    def of(cls, values: Tensor, valid: Tensor) -> Self:
        """From mock maps (band, field, 1, pixel), and the pixels that have every band."""
        # RING order runs from pole to pole, and the two hemispheres are alike.
        height = np.abs(np.linspace(-1, 1, valid.numel()))
        latitude = (height * LATITUDES).astype(int).clip(max=LATITUDES - 1)
        distance = clearance(valid.cpu().numpy(), 2 * RIM_DISTANCES[-1]).ravel()
        rim = np.digitize(distance, RIM_DISTANCES)
        is_near = rim < np.where(height < CAP, len(RIM_DISTANCES), 3)
        near = LATITUDES + rim * RIM_LATITUDES + latitude * RIM_LATITUDES // LATITUDES
        zones = np.where(distance > 0, np.where(is_near, near, latitude) + 1, 0)
        return cls(values, torch.tensor(zones, device=values.device))

    def __getitem__(self, pixels: Tensor) -> Self:
        """Of some pixels, if the values have those along their first axis."""
        return replace(self, values=self.values[pixels], zones=self.zones[pixels])

    def zone_mean(self, values: Tensor) -> Tensor:
        """For values (..., pixel), the mean of the finite ones in each pixel's zone."""
        finite = values.isfinite()
        sums = values.new_zeros(2, *values.shape[:-1], int(self.zones.max()) + 1)
        total, count = sums.index_add_(
            -1, self.zones, torch.stack([values.where(finite, 0), finite])
        )
        return (total / count.clamp(min=1))[..., self.zones]
