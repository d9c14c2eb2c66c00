"""Square cells of a map, each with a matrix of its own: tiles, or the pixels of a lower nside.

Local matrices have axes (row, column, i, j). On the sphere there is one row, in NESTED order. The
side of a cell is a power of 2, in pixels.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, interpolate, pad

from dustgen.maps.geometry import Geometry
from dustgen.maps.sphere_masks import nested_order, nside_of


class Cells(ABC):
    """How the maps of one kind of geometry are cut into cells."""

    @abstractmethod
    def counts(self, shape: Sequence[int], side: int) -> tuple[int, int]:
        """The rows and columns of cells in a map of some shape."""

    @abstractmethod
    def thinned(self, maps: Tensor, step: int) -> Tensor:
        """Smaller maps (..., y, x), of every so many pixels along each side."""

    @abstractmethod
    def patches(self, maps: Tensor, side: int) -> Tensor:
        """Maps (band, y, x) cut into cells, (row, column, band, pixel). Zeros complete the last."""

    @abstractmethod
    def parents(self, local: Tensor, rows: int, columns: int) -> Tensor:
        """For each of `rows` × `columns` cells, the matrix of the cell twice as wide around it."""

    @abstractmethod
    def at_pixels(self, local: Tensor, side: int, shape: Sequence[int]) -> Tensor:
        """Maps (i, y, x) of vectors (row, column, i), interpolated so that no seams show."""

    def times(self, local: Tensor, side: int, maps: Tensor) -> Tensor:
        """Maps (i, y, x): each pixel of maps (j, y, x) times the local matrix there."""
        total = maps.new_zeros(local.shape[2], *maps.shape[1:])
        for column, one in zip(local.unbind(3), maps, strict=True):
            total.addcmul_(self.at_pixels(column, side, one.shape), one)
        return total


class Tiles(Cells):
    """The cells of a flat map."""

    def counts(self, shape: Sequence[int], side: int) -> tuple[int, int]:
        return math.ceil(shape[0] / side), math.ceil(shape[1] / side)

    def thinned(self, maps: Tensor, step: int) -> Tensor:
        return maps[..., ::step, ::step]

    def patches(self, maps: Tensor, side: int) -> Tensor:
        padded = pad(maps, (0, -maps.shape[2] % side, 0, -maps.shape[1] % side))
        squares = padded.unfold(1, side, side).unfold(2, side, side)
        return squares.flatten(-2).movedim(0, 2).contiguous()

    def parents(self, local: Tensor, rows: int, columns: int) -> Tensor:
        row = (torch.arange(rows, device=local.device) // 2).clamp(max=local.shape[0] - 1)
        column = (torch.arange(columns, device=local.device) // 2).clamp(max=local.shape[1] - 1)
        return local[row][:, column]

    def at_pixels(self, local: Tensor, side: int, shape: Sequence[int]) -> Tensor:
        images = local.permute(2, 0, 1).contiguous()[None]
        return interpolate(images, scale_factor=side, mode="bilinear")[0, :, : shape[0], : shape[1]]


class WidePixels(Cells):
    """The cells of a sphere. None is wider than the twelve of nside 1."""

    def counts(self, shape: Sequence[int], side: int) -> tuple[int, int]:
        return 1, max(shape[1] // side**2, 12)

    def thinned(self, maps: Tensor, step: int) -> Tensor:
        _, count = self.counts(maps.shape[-2:], step)
        children = nested_order(nside_of(maps.shape[-1])).reshape(count, -1)
        chosen = np.empty(count, int)
        chosen[nested_order(nside_of(count))] = children[:, children.shape[1] // 4]
        return maps[..., torch.from_numpy(chosen)]

    def patches(self, maps: Tensor, side: int) -> Tensor:
        order = nested_order(nside_of(maps.shape[-1])).reshape(
            *self.counts(maps.shape[1:], side), -1
        )
        return maps[:, 0, torch.from_numpy(order)].movedim(0, 2).contiguous()

    def parents(self, local: Tensor, rows: int, columns: int) -> Tensor:
        return local.repeat_interleave(columns // local.shape[1], 1)

    def at_pixels(self, local: Tensor, side: int, shape: Sequence[int]) -> Tensor:
        cells, weights = _bilinear(nside_of(local.shape[1]), nside_of(shape[1]))
        values = embedding_bag(
            cells.to(local.device),
            local[0].contiguous(),
            mode="sum",
            per_sample_weights=weights.to(local),
        )
        return values.T[:, None]


@lru_cache(maxsize=4)
def _bilinear(coarse: int, fine: int) -> tuple[Tensor, Tensor]:
    """The four NESTED pixels of one nside around each RING pixel of another, and their weights."""
    from astropy_healpix import HEALPix

    centres = HEALPix(fine).healpix_to_lonlat(np.arange(12 * fine**2))
    cells, weights = HEALPix(coarse, order="nested").bilinear_interpolation_weights(*centres)
    return torch.tensor(cells.T.copy(), dtype=torch.int32), torch.tensor(weights.T.copy())


def cells_of(geometry: Geometry) -> Cells:
    """The cells of a geometry."""
    return WidePixels() if geometry.on_sphere else Tiles()
