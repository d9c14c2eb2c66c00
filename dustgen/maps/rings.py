"""Means over rings of Fourier modes or of spherical harmonics."""

import math
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dustgen.maps.fourier import multiplicity, wavevectors


class Rings:
    """Rings of the half plane of `rfft2`, each cut into sectors. A ring's sector is a cell.

    Parameters
    ----------
    shape
        Of the maps, (y, x).
    edges
        Rising wavenumbers in radians per pixel. Ring i holds edges[i − 1] < k ≤ edges[i].
    device
        Of the values to be binned.
    sectors
        How many share the 180° of the half plane. The first is centred on the x axis.

    Attributes
    ----------
    ring, index
        The ring and the cell of each mode.
    share
        How many modes of the full plane each mode stands for.
    modes, k
        The number of modes in each cell, and their mean wavenumber.
    """

    def __init__(
        self, shape: tuple[int, int], edges: Tensor, device: torch.device, sectors: int = 1
    ) -> None:
        ky, kx = wavevectors(shape, half=True, device=device)
        k = torch.hypot(ky, kx)
        self.sectors = sectors
        self.size = (len(edges) + 1) * sectors
        self.ring = torch.bucketize(k, edges.to(device))
        self._wavevectors = ky, kx
        # The offset sends a mode on the border of two sectors the same way on every device.
        self.index = self.cells((self.turn + 1e-6).round()) if sectors > 1 else self.ring
        self.share = multiplicity(shape[1], k).float().expand_as(k)
        self.modes = self._sum(self.share)
        self.k = self.mean(k.float())

    @classmethod
    def of_modes(cls, k: Tensor, count: Tensor, edges: Tensor) -> Self:
        """Rings over a list of modes with wavenumbers `k`, each of which stands for `count`."""
        rings = cls.__new__(cls)
        rings.sectors, rings.size = 1, len(edges) + 1
        rings.index = rings.ring = torch.bucketize(k, edges.to(k.device))
        rings.share = count
        rings.modes = rings._sum(count)
        rings.k = rings.mean(k)
        return rings

    @cached_property
    def turn(self) -> Tensor:
        """The angle of each mode from the x axis, in sectors."""
        return torch.atan2(*self._wavevectors) * self.sectors / math.pi

    def cells(self, turn: Tensor) -> Tensor:
        """The cell of each mode's ring that lies some whole number of sectors from the x axis."""
        return self.ring * self.sectors + turn.long() % self.sectors

    def mean(self, values: Tensor) -> Tensor:
        """The mean in each cell, (..., cell), of a value for each mode; 0 in an empty cell."""
        return self._sum(values * self.share) / self.modes.clamp_min(1)

    def spread(self, values: Tensor) -> Tensor:
        """The value of its cell for each mode, from values (..., cell)."""
        return values[..., self.index]

    def _sum(self, values: Tensor) -> Tensor:
        """Row by row, so that a GPU's threads seldom meet in one bin."""
        rows = values.new_zeros(*values.shape[:-1], self.size)
        if self.index.ndim == 1:
            return rows.index_add(-1, self.index, values)
        return rows.scatter_add(-1, self.index.expand_as(values), values).sum(-2)
