"""Open edges and masks: where a map is valid, and how much each pixel counts at each scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
import scipy
import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps.core import Maps
from dustgen.maps.domain_fill import fill
from dustgen.maps.grid import bounding_box

SEAM_LIMIT = 2.0
"""Edges join if the step across them is less than this many times the steps just inside."""
MARGIN, TAPER, SHORTEST_TAPER = 0.2, 0.6, 6.0
"""Weights are 0 within MARGIN scales of an edge. They then rise over TAPER scales, or over
SHORTEST_TAPER pixels if that is more."""
SMALL_HOLE = 1 / 8
"""Holes whose radius is under this fraction of the scale are only filled, and grow no margin."""

Kept = TypeVar("Kept")


def is_periodic(maps: Maps) -> bool:
    """Whether opposite edges join: `maps.periodic`, or if None, as the first realisation shows."""
    if maps.periodic is not None:
        return maps.periodic
    channels = maps[0].data.reshape(-1, *maps.shape)
    return min(maps.shape) >= 8 and all(_joins(image) and _joins(image.T) for image in channels)


def _joins(image: np.ndarray) -> bool:
    """Whether the last row runs into the first as smoothly as the rows near them do."""
    seam = 3  # Among the seven steps between the last four rows and the first four.
    steps = np.diff(np.concatenate([image[-4:], image[:4]]).astype(float), axis=0)
    steps = steps[:, np.isfinite(steps).all(0)]
    length = steps.shape[1]
    if length < max(4, image.shape[1] / 4):
        return False
    # Noise can hide a seam from single pixels, but not from sums along it.
    stretches = np.add.reduceat(steps, np.arange(0, length, max(1, length // 16)), axis=1)
    sizes = [np.abs(lines).mean(1) for lines in (steps, stretches)]
    return all(size[seam] <= SEAM_LIMIT * np.delete(size, seam).mean() for size in sizes)


@dataclass(frozen=True, eq=False)
class Domain:
    """The valid pixels of a map on a periodic working grid.

    A periodic map is its own grid. An open one is cropped to the box around its valid pixels and
    padded, so that its edges become one more hole. Make one with `of` or `from_mask`.

    Attributes
    ----------
    valid
        Boolean, on the working grid.
    periodic
        Whether the opposite edges of the map join.
    source, box
        Where the cropped part lies in the map, and on the grid.
    beam
        The narrowest beam's FWHM in pixels, or 0.
    """

    valid: Tensor
    periodic: bool
    source: tuple[slice, slice]
    box: tuple[slice, slice]
    beam: float = 0.0
    _cache: dict[object, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, maps: Maps, device: torch.device | str = "cpu") -> Self:
        """The domain of the pixels that are valid in every one of some maps.

        Parameters
        ----------
        maps
            Flat maps.
        device
            Of the domain's tensors.

        Returns
        -------
        Domain
        """
        beam = 0.0
        if maps.beams is not None and maps.pixel_size:
            beam = float(np.nan_to_num(maps.beams).min()) / maps.pixel_size
        return cls.from_mask(maps.valid, periodic=is_periodic(maps), beam=beam, device=device)

    @classmethod
    def from_mask(
        cls,
        valid: np.ndarray,
        *,
        periodic: bool,
        beam: float = 0.0,
        device: torch.device | str = "cpu",
    ) -> Self:
        """The domain of a mask.

        Parameters
        ----------
        valid
            Boolean, (y, x), and True on the valid pixels.
        periodic, beam
            As the attributes.
        device
            Of the domain's tensors.

        Returns
        -------
        Domain
        """
        if not valid.any():
            raise DustgenError(
                "no pixel is valid in every map: check the mask and the overlap of the inputs"
            )
        if periodic:
            everything = (slice(0, valid.shape[0]), slice(0, valid.shape[1]))
            return cls(torch.tensor(valid, device=device), True, everything, everything, beam)
        source = bounding_box(valid)
        height, width = valid[source].shape
        grid = np.zeros((_padded(height), _padded(width)), bool)
        top, left = (grid.shape[0] - height) // 2, (grid.shape[1] - width) // 2
        box = (slice(top, top + height), slice(left, left + width))
        grid[box] = valid[source]
        return cls(torch.tensor(grid, device=device), False, source, box, beam)

    @property
    def shape(self) -> tuple[int, int]:
        """The size of the working grid."""
        return self.valid.shape[0], self.valid.shape[1]

    @property
    def extent(self) -> tuple[int, int]:
        """The size of the box around the valid pixels."""
        return self.box[0].stop - self.box[0].start, self.box[1].stop - self.box[1].start

    @property
    def area(self) -> int:
        """The number of valid pixels."""
        return int(self.valid.sum())

    @property
    def whole(self) -> bool:
        """Whether the map is periodic and has no holes."""
        return bool(self.valid.all())

    def pixels(self, x: Tensor) -> Tensor:
        """The valid pixels, (..., pixel), of maps on the working grid."""
        return x.flatten(-2) if self.whole else x[..., self.valid]

    def embed(self, x: Tensor) -> Tensor:
        """Put maps on the working grid, with holes and padding filled smoothly.

        Parameters
        ----------
        x
            Maps (..., y, x) of the original size. Their invalid pixels are not read.

        Returns
        -------
        Tensor
            With axes (..., *shape).
        """
        if self.whole:
            return x
        grid = x.new_zeros(*x.shape[:-2], *self.shape)
        grid[(..., *self.box)] = x[(..., *self.source)]
        return fill(grid, self.valid.to(x.device))

    def remembered(self, key: object, compute: Callable[[], Kept]) -> Kept:
        """What `compute` gives, which runs only once for each key on this domain."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def weights(self, scale: float) -> Tensor | None:
        """Pixel weights that keep edges and holes out of a statistic.

        They vanish within a margin of edges and holes, and their square root is smooth. Where the
        field is too narrow or ragged for that, the margin shrinks until at least a quarter of it
        keeps full weight.

        Parameters
        ----------
        scale
            The wavelength of the structure, in pixels. 0 weights all the valid pixels equally.

        Returns
        -------
        Tensor or None
            Of mean 1, on the working grid. None for a whole periodic map.
        """
        if self.whole:
            return None
        if scale not in self._cache:
            weights = self.valid.float() if scale == 0 else self._taper(scale)
            self._cache[scale] = weights / weights.mean()
        return self._cache[scale]

    def _taper(self, scale: float) -> Tensor:
        distance = self._clearance(math.floor(max(SMALL_HOLE * scale, self.beam / 2)))
        margin, taper = MARGIN * scale, max(TAPER * scale, SHORTEST_TAPER)
        room = float(np.quantile(distance[self.valid].cpu().numpy(), 0.75))
        shrink = min(1.0, room / (margin + taper))
        rise = ((distance / shrink - margin) / taper).clamp(0, 1)
        return torch.sin(math.pi / 2 * rise) ** 4

    def _clearance(self, radius: int) -> Tensor:
        """The distance to the nearest edge, or part of a hole that can hold a disc of a radius."""
        if "depth" not in self._cache:
            outside = torch.ones_like(self.valid)
            outside[self.box] = False
            self._cache["depth"] = self._distance(self.valid).masked_fill(outside, math.inf)
        if ("clearance", radius) not in self._cache:
            depth = self._cache["depth"]
            # The centres of such discs lie deeper in a hole than their radius.
            distance = self._distance(depth.isfinite() & (depth > radius)) - radius
            if not self.periodic:
                y, x = (torch.arange(n, device=depth.device) for n in self.shape)
                rows = torch.minimum(y + 1 - self.box[0].start, self.box[0].stop - y)
                columns = torch.minimum(x + 1 - self.box[1].start, self.box[1].stop - x)
                distance = distance.minimum(torch.minimum(rows[:, None], columns))
            self._cache["clearance", radius] = distance.clamp_min(0)
        return self._cache["clearance", radius]

    def _distance(self, targets: Tensor) -> Tensor:
        """The distance from each pixel to the nearest target, also across periodic edges."""
        if not targets.any():
            return torch.full(self.shape, 1e9, device=targets.device)
        pad = min(self.shape) // 4 if self.periodic else 0
        others = np.pad(~targets.cpu().numpy(), pad, mode="wrap")
        distance = scipy.ndimage.distance_transform_edt(others)
        distance = distance[pad : pad + self.shape[0], pad : pad + self.shape[1]]
        return torch.tensor(distance, dtype=torch.float32, device=targets.device)


def _padded(side: int) -> int:
    """A multiple of 16 that transforms quickly, and is longer by 12 pixels and by a sixteenth."""
    return 16 * scipy.fft.next_fast_len(math.ceil((side + max(12, side / 16)) / 16))
