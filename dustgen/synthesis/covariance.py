"""The smooth spectral covariance C(k) of some maps, which colours the start and the steps.

Spectra have the layout of `rfft2`, and k is in radians per pixel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fft import rfft2

from dustgen.maps.fourier import irfft2, wavenumbers
from dustgen.maps.rings import Rings
from dustgen.wph.harmonics import squared_modulus
from dustgen.wph.wavelets import Shape

SECTORS = 12
"""A ring is cut into this many cells by direction."""
PRIOR_MODES = 24
"""A cell's covariance is drawn towards its neighbours' with the weight of this many modes. The mean
of its whole ring would erase TE and TB, which go as cos 2φ and sin 2φ in Q and U."""
ROLL_OFF = 1.3
"""Power fades to nothing between the highest resolved wavenumber and this many times that."""
DYNAMIC_RANGE = 14
"""ln of the largest ratio between the amplitudes of one map at two wavenumbers."""


def octave_edges(side: int, per_octave: int) -> Tensor:
    """The edges of rings in k: up to `per_octave` in an octave, and no closer than 2π / `side`.

    Ring 0 holds k = 0 alone.
    """
    cycles = [1e-6, 1.5, 2.5]
    for octave in range(2, side.bit_length()):
        count = min(per_octave, 3 * 2 ** (octave - 2))
        cycles += [2 ** (octave + step / count) * (1 - 1e-9) for step in range(count)]
    inside = [edge for edge in cycles if edge < 0.65 * side]
    return torch.tensor(inside, dtype=torch.float64) * 2 * math.pi / side


@dataclass(frozen=True, eq=False)
class SpectralCovariance:
    """C_ij(k) = a_i(|k|) a_j(|k|) M_ij(cell of k), which can be laid on a grid of any size.

    Attributes
    ----------
    highest
        The highest wavenumber that is resolved.
    edges
        Of the rings, which are a third of an octave wide.
    log_k, log_amplitudes
        ln k of the rings, and ln a there, (map, ring). It is interpolated between them.
    matrices
        M, (cell, map, map), in float64.
    """

    highest: float
    edges: Tensor
    log_k: Tensor
    log_amplitudes: Tensor
    matrices: Tensor

    @property
    def device(self) -> torch.device:
        return self.log_k.device

    def amplitude(self, shape: Shape) -> Tensor:
        """a(|k|), the square root of each map's isotropic power: (map, y, x)."""
        knots = self.log_k
        log_k = wavenumbers(shape, half=True, device=self.device).float().clamp_min(1e-9).log()
        upper = torch.bucketize(log_k, knots).clamp(1, len(knots) - 1)
        part = ((log_k - knots[upper - 1]) / (knots[upper] - knots[upper - 1])).clamp(0, 1)
        levels = self.log_amplitudes
        return torch.lerp(levels[:, upper - 1], levels[:, upper], part).exp()

    def window(self, shape: Shape) -> Tensor:
        """1 on the resolved scales, and falling smoothly to 0 beyond: (y, x)."""
        k = wavenumbers(shape, half=True, device=self.device)
        beyond = (k / self.highest - 1) / (ROLL_OFF - 1)
        return (0.5 + 0.5 * torch.cos(math.pi * beyond.clamp(0, 1))).float()

    def whitening(self, shape: Shape, count: int) -> Tensor:
        """The filter that gives the first maps unit power on the resolved scales."""
        return self.window(shape) / self.amplitude(shape)[:count]

    def root(self, shape: Shape, count: int) -> Tensor:
        """A square root of C(k) of the first maps, (map, map, y, x), which colours white noise."""
        root = self.on_grid(matrix_power(self.matrices[:, :count, :count], 0.5), shape)
        return root.mul_((self.amplitude(shape) * self.window(shape))[:count, None])

    def on_grid(self, matrices: Tensor, shape: Shape) -> Tensor:
        """A matrix for each cell as (row, column, y, x), interpolated in angle."""
        cells = Rings(shape, self.edges, self.device, SECTORS)
        table = matrices.to(self.device, torch.float32).permute(1, 2, 0)
        sector = cells.turn.floor()
        before, after = (table[..., cells.cells(turn)] for turn in (sector, sector + 1))
        return before.lerp_(after, (cells.turn - sector).float())

    def measure(self, examples: Sequence[Tensor]) -> Tensor:
        """M of some examples, each (map, y, x). The ring of k = 0 copies the next one."""
        sums, counts = zip(*map(self._cell_sums, examples), strict=True)
        totals = torch.stack(sums).sum(0).unflatten(0, (-1, SECTORS))
        modes = torch.stack(counts).sum(0).view(-1, SECTORS, 1, 1)
        angles = torch.arange(SECTORS, dtype=torch.float64, device=self.device) * math.pi / SECTORS
        nearness = (angles[:, None] - angles).cos() ** SECTORS
        near_totals, near_modes = (
            torch.einsum("st,rtij->rsij", nearness, x.double()) for x in (totals, modes)
        )
        neighbours = near_totals / near_modes.clamp_min(1e-9)
        matrices = (totals + PRIOR_MODES * neighbours) / (modes + PRIOR_MODES)
        matrices[0] = matrices[1]
        return matrices.flatten(0, 1)

    def _cell_sums(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Σ Re(x_i x_j*) / (a_i a_j) over the modes of each cell, and their number."""
        shape = shape_of(maps)
        cells = Rings(shape, self.edges, self.device, SECTORS)
        white = rfft2(maps, norm="ortho") / self.amplitude(shape)[: len(maps)]
        modes = white.flatten(1).to(torch.complex128)
        index, share = cells.index.flatten(), cells.share.flatten()
        empty = torch.zeros(len(modes), cells.size, dtype=torch.float64, device=self.device)
        rows = [empty.index_add(1, index, (row * modes.conj()).real * share) for row in modes]
        return torch.stack(rows).permute(2, 0, 1), cells.modes


def fit_covariance(examples: Sequence[Tensor], highest: float) -> SpectralCovariance:
    """The covariance of some periodic examples, each (map, y, x)."""
    isotropic_part = fit_amplitudes(examples, highest)
    return replace(isotropic_part, matrices=isotropic_part.measure(examples))


def fit_amplitudes(examples: Sequence[Tensor], highest: float) -> SpectralCovariance:
    """A covariance with its amplitudes alone, and no matrices."""
    device = examples[0].device
    edges = octave_edges(min(min(shape_of(maps)) for maps in examples), 3).to(device)
    rings = [Rings(shape_of(maps), edges, device) for maps in examples]
    spectra = [rfft2(maps, norm="ortho") for maps in examples]
    used = torch.stack([(ring.modes > 0) & (ring.k > 0) for ring in rings]).all(0)
    log_k = rings[0].k[used].log()

    # The mean of a steep spectrum over a ring is biased, so a k⁻³ guess is corrected twice.
    levels = (-1.5 * log_k).expand(len(examples[0]), -1)
    for _ in range(2):
        guess = SpectralCovariance(highest, edges, log_k, levels, torch.empty(0))
        powers = [
            ring.mean(squared_modulus(spectrum / guess.amplitude(shape_of(maps))))[:, used]
            for maps, ring, spectrum in zip(examples, rings, spectra, strict=True)
        ]
        levels = levels + 0.5 * torch.stack(powers).mean(0).clamp_min(1e-12).log()
        levels = levels.maximum(levels.amax(1, keepdim=True) - DYNAMIC_RANGE)
    return replace(guess, log_amplitudes=levels)


def shape_of(maps: Tensor | np.ndarray) -> Shape:
    """The last two sizes of an array."""
    return maps.shape[-2], maps.shape[-1]


def isotropic(matrices: Tensor) -> Tensor:
    """Matrices (cell, row, column) averaged over the sectors of each ring."""
    return matrices.unflatten(0, (-1, SECTORS)).mean(1).repeat_interleave(SECTORS, 0)


def matrix_power(matrices: Tensor, power: float) -> Tensor:
    """A power of symmetric matrices, in which directions without variance stay without."""
    # A CPU is far quicker at many small eigenproblems.
    values, vectors = torch.linalg.eigh(matrices.cpu())
    powers = torch.where(values > 1e-12, values**power, 0)
    return ((vectors * powers[:, None]) @ vectors.mT).to(matrices.device)


class MatrixFilter:
    """A real matrix for each mode, (row, column, y, x), which acts on spectra (n, column, y, x)."""

    def __init__(self, matrices: Tensor) -> None:
        # A copy for the real and the imaginary part makes the products contiguous.
        self.matrices = matrices[..., None].expand(*matrices.shape, 2).contiguous()

    def __call__(self, spectra: Tensor) -> Tensor:
        return torch.view_as_complex(_Product.apply(torch.view_as_real(spectra), self.matrices))

    def on_pixels(self, maps: Tensor) -> Tensor:
        """Maps (n, column, y, x) through the filter."""
        return irfft2(self(rfft2(maps)), s=maps.shape[-2:])


class _Product(torch.autograd.Function):
    """Σ over columns of matrix × vector, with no intermediate of the matrices' size."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, matrices: Tensor) -> Tensor:
        ctx.matrices = matrices
        result = matrices[:, 0] * vectors[:, :1]
        for column in range(1, matrices.shape[1]):
            result.addcmul_(matrices[:, column], vectors[:, column, None])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Product.apply(grad, ctx.matrices.transpose(0, 1)), None
