"""Thin shells of modes, on which every isotropic operator between maps is one small matrix."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Self

import torch
from torch import Tensor

from dustgen.maps.geometry import Flat, Sphere

STEPS = 256
"""Shells per factor e in |k|. A Gaussian beam is then constant over a shell to 0.1% of its peak."""


@dataclass(frozen=True)
class Shells:
    """The modes of a periodic grid or a sphere, grouped by wavenumber. Shell 0 is the mean.

    Attributes
    ----------
    index, copies
        For each mode of the geometry: its shell, and the number of real modes that it stands for.
    k, modes
        For each shell: the mean wavenumber in radians per pixel, and the number of real modes.
    """

    geometry: Flat | Sphere
    index: Tensor
    copies: Tensor
    k: Tensor
    modes: Tensor

    @classmethod
    @lru_cache(maxsize=1)
    def of(cls, geometry: Flat | Sphere, device: torch.device) -> Self:
        """The shells of a geometry. A sphere has one for each ℓ."""
        copies = torch.tensor(geometry.count, device=device)
        multipoles = geometry.multipoles(device)
        if geometry.on_sphere:
            ell = multipoles.new_tensor(geometry.ell)
            return cls(geometry, multipoles.long(), copies, ell / geometry.ell_per_k, 2 * ell + 1)
        occupied = (STEPS * (multipoles / geometry.ell_per_k).log()).round().unique()
        rings = geometry.rings(((occupied[:-1] + 0.5) / STEPS).exp(), device)
        return cls(geometry, rings.index, copies, rings.k, rings.modes)

    @cached_property
    def share(self) -> Tensor:
        """Each shell's part of white noise. A sphere's last also stands for all finer scales."""
        if self.geometry.on_sphere:
            return self.k.new_tensor(self.geometry.share)
        return self.modes / self.modes.sum()

    def scatter(self, maps: Tensor) -> Tensor:
        """Σ x x† over the real modes of each shell, (..., shell, i, i), for maps (..., i, y, x)."""
        modes = self.geometry.to_modes(maps) * self.copies.sqrt()
        real = modes.real.contiguous()
        imaginary = modes.imag.contiguous()
        count = maps.shape[-3]
        sums = maps.new_zeros(*maps.shape[:-2], count, len(self.k))
        for i in range(count):
            products = real[..., i, None, :] * real[..., i:, :]
            products.addcmul_(imaginary[..., i, None, :], imaginary[..., i:, :])
            sums[..., i, i:, :].index_add_(-1, self.index, products)
            sums[..., i + 1 :, i, :] = sums[..., i, i + 1 :, :]
        return sums.movedim(-1, -3).contiguous()

    def average(self, values: Tensor) -> Tensor:
        """The mean over each shell, (..., shell), of values (..., mode)."""
        sums = values.new_zeros(*values.shape[:-1], len(self.k))
        return sums.index_add_(-1, self.index, values * self.copies) / self.modes

    def over_modes(self, values: Tensor) -> Tensor:
        """The mean over all modes of values (shell, ...): from a spectrum, a pixel's variance."""
        return torch.tensordot(self.share, values, 1)

    def tapered(self, power: Tensor, window: Tensor) -> Tensor:
        """What spectra (..., shell) become when their maps are multiplied by a window.

        The correlation function is multiplied by that of the window.
        """
        geometry = self.geometry
        if isinstance(geometry, Sphere):
            coupled = geometry.coupled(power.numpy(force=True), window.numpy(force=True))
            return power.new_tensor(coupled).clamp(min=0)
        overlap = geometry.to_pixels(geometry.to_modes(window).abs().square())
        correlation = geometry.to_pixels(power[..., self.index])
        tapered = geometry.to_modes(correlation * overlap).real
        return self.average(tapered) / math.sqrt(window.numel())

    def filtered(self, matrices: Tensor, maps: Tensor) -> Tensor:
        """Maps (i, y, x): each mode of maps (j, y, x) times its shell's matrix, (shell, i, j)."""
        # The finest shell's matrix acts on the pixels, and so on what no mode of a sphere holds.
        # What all the matrices do alike, such as keeping the CMB, is then exact there too.
        finest = matrices[-1]
        modes = self.mixed(matrices - finest, self.geometry.to_modes(maps))
        return torch.tensordot(finest, maps, 1) + self.geometry.to_pixels(modes)

    def mixed(self, matrices: Tensor, modes: Tensor) -> Tensor:
        """Modes (..., i, mode): modes (..., j, mode) times matrices (..., shell, i, j)."""
        columns = (column.mT.contiguous()[..., self.index] for column in matrices.unbind(-1))
        terms = (column * modes[..., j, None, :] for j, column in enumerate(columns))
        return reduce(Tensor.add_, terms)

    def spread(self, matrices: Tensor) -> Tensor:
        """Matrices (..., shell, i, j) repeated for each mode, as (..., i, j, mode)."""
        return matrices.movedim(-3, -1).contiguous()[..., self.index]

    def apply(self, spread: Tensor, maps: Tensor) -> Tensor:
        """Maps (..., i, y, x): each mode of maps (..., j, y, x) times its `spread` matrix."""
        modes = self.geometry.to_modes(maps)
        # The matrices are real, so the real and imaginary parts are multiplied apart.
        parts = torch.stack([modes.real, modes.imag])[..., None, :, :]
        total = spread[..., 0, :] * parts[..., 0, :]
        for j in range(1, maps.shape[-3]):
            total.addcmul_(spread[..., j, :], parts[..., j, :])
        return self.geometry.to_pixels(torch.complex(*total))

    def ring_edges(self, least: int, ratio: float) -> Tensor:
        """Edges in k of wider rings, each with `least` modes and spanning `ratio`, or more."""
        k = self.k.tolist()
        up_to = self.modes.cumsum(0).tolist()
        edges = [k[1] / 2]
        used = 1.0
        for shell in range(2, len(k) - 1):
            inside = up_to[shell] - used
            beyond = up_to[-1] - up_to[shell]
            if min(inside, beyond) >= least and k[shell] > ratio * edges[-1]:
                edges.append(math.sqrt(k[shell] * k[shell + 1]))
                used = up_to[shell]
        return self.k.new_tensor([*edges, k[-1] * 1.001])

    def ring_index(self, edges: Tensor) -> Tensor:
        """The ring between some `edges` that each shell lies in. The mean goes with the first."""
        return (torch.bucketize(self.k, edges) - 1).clamp(min=0)


def ring_sums(values: Tensor, ring: Tensor, axis: int = 0) -> Tensor:
    """Sums along an axis of shells, over each ring of a `ring_index`. The mean is left out."""
    values = values.movedim(axis, 0)[1:]
    sums = values.new_zeros(int(ring[-1]) + 1, *values.shape[1:])
    return sums.index_add_(0, ring[1:], values).movedim(0, axis)
