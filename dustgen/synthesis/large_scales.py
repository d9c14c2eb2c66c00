"""The large scales that coarser or smoother given maps hold."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.fft import rfft2
from torch.nn.functional import avg_pool2d

from dustgen.maps.flat_smoothing import beam_transfer
from dustgen.maps.fourier import irfft2, to_modes, to_pixels, wavenumbers, wavevectors
from dustgen.maps.noise import SIGMA_PER_FWHM
from dustgen.solvers import conjugate_gradients
from dustgen.synthesis.covariance import ROLL_OFF, shape_of
from dustgen.synthesis.given import Given
from dustgen.wph.transforms import resize
from dustgen.wph.wavelets import Shape, fast_side

LEAST_TRANSFER = 0.5
"""Under a wider beam, the modes that keep this much of their amplitude are held."""
STEPS = 20
"""Of conjugate gradients, in each correction."""


class LargeScales:
    """Between fine maps and the given, coarse ones. A coarse pixel is the mean of its fine ones.

    Attributes
    ----------
    join
        The highest wavenumber that is held in every direction, in radians per fine pixel.
    """

    def __init__(self, given: Given, device: torch.device) -> None:
        self.zoom, self.shape = given.zoom, shape_of(given.values)
        cut = given.highest
        if given.beam > 0:
            cut = min(cut, math.sqrt(-2 * math.log(LEAST_TRANSFER)) / (given.beam * SIGMA_PER_FWHM))
        self.join = min(cut, math.pi) / self.zoom
        k = wavenumbers(self.shape, half=True, device=device)
        self.is_held, self.has_cut = k <= cut, bool((k > cut).any())
        self.beam = beam_transfer(k, given.beam).float()
        self.sharpening = 1 / self.beam.clamp_min(LEAST_TRANSFER ** (ROLL_OFF**2))
        beyond = (k / cut - 1) / (ROLL_OFF - 1)
        self.window = (0.5 + 0.5 * torch.cos(math.pi * beyond.clamp(0, 1))).float()
        # A grid that resolves twice the cut multiplies the held modes without aliases.
        sides = [2 * fast_side(int(min(cut, math.pi) / math.pi * side) + 2) for side in self.shape]
        is_smaller = all(new < old for new, old in zip(sides, self.shape, strict=True))
        self.small_shape = (sides[0], sides[1]) if is_smaller else self.shape
        ky, kx = wavevectors(given.grid, device=device)
        spline = torch.outer(_spline(ky.flatten(), self.zoom), _spline(kx.flatten(), self.zoom))
        self.spline = spline.to(torch.complex64)

    def pooled(self, maps: Tensor) -> Tensor:
        """The mean of fine maps within each coarse pixel."""
        return avg_pool2d(maps.flatten(1, -3), self.zoom).unflatten(1, maps.shape[1:-2])

    def blurred(self, maps: Tensor) -> Tensor:
        """Fine maps as the given ones would show them."""
        return filtered(self.pooled(maps), self.beam)

    def sharpened(self, coarse: Tensor) -> Tensor:
        """Coarse maps without their beam on the held scales."""
        return filtered(coarse, self.sharpening)

    def lifted(self, coarse: Tensor) -> Tensor:
        """Smooth fine maps whose means are some coarse ones."""
        if self.zoom == 1:
            return coarse
        return to_pixels(to_modes(coarse).tile(self.zoom, self.zoom) * self.spline).real

    def faded(self, coarse: Tensor) -> Tensor:
        """Fine maps with the held modes of coarse ones. The others fade out, so nothing rings."""
        return self.lifted(filtered(coarse, self.window) if self.has_cut else coarse)

    def drawn_part(self, maps: Tensor) -> Tensor:
        """Fine maps without their large scales."""
        return maps - self.faded(self.pooled(maps))

    def repeated(self, coarse: Tensor) -> Tensor:
        """Fine maps that have the value of its coarse pixel in each of their own."""
        return coarse.repeat_interleave(self.zoom, -2).repeat_interleave(self.zoom, -1)

    def held_modes(self, coarse: Tensor) -> Tensor:
        """Coarse maps, cut off sharply after the held modes."""
        return filtered(coarse, self.is_held) if self.has_cut else coarse

    def correction(self, gap: Tensor, level: Tensor) -> Tensor:
        """The coarse maps c that have the held modes of `gap`, and the least Σ (c / level)².

        Those modes alone would ring from each bright cloud across the faint sky. With L the cut,
        c = level² L λ, where L level² L λ = L gap.
        """
        if not self.has_cut:
            return gap
        weight, shape = level.double().square(), self.small_shape
        is_held = resize(self.is_held.double(), shape, half=True)

        def only_held(x: Tensor, factor: Tensor) -> Tensor:
            # L factor L x. The other modes pass as they are, so that rounding cannot grow.
            held = filtered(x, is_held)
            return filtered(factor * held, is_held) + x - held

        residual = filtered(_resampled(gap.double(), shape), is_held)
        multipliers = conjugate_gradients(
            partial(only_held, factor=_resampled(weight, shape)),
            torch.zeros_like(residual),
            residual,
            axes=2,
            steps=STEPS,
            precondition=partial(only_held, factor=_resampled(1 / weight, shape)),
        ).x
        return (weight * _resampled(multipliers, self.shape)).float()


def filtered(maps: Tensor, transfer: Tensor) -> Tensor:
    """Periodic maps, with the modes of their `rfft2` multiplied by a transfer function."""
    return irfft2(rfft2(maps) * transfer, s=shape_of(maps))


def _resampled(maps: Tensor, shape: Shape) -> Tensor:
    if shape_of(maps) == shape:
        return maps
    return irfft2(resize(rfft2(maps, norm="forward"), shape, half=True), s=shape, norm="forward")


def _spline(k: Tensor, zoom: int) -> Tensor:
    """The response of the quadratic spline that keeps each coarse pixel's mean.

    A sinc would ring.
    """
    window = torch.exp(1j * k[:, None] * torch.arange(zoom, device=k.device)).mean(1)
    power = window.abs().square()
    return window.conj() * power / power.square().view(zoom, -1).sum(0).tile(zoom)
