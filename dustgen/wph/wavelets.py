"""Bump-steerable wavelets and Gaussian low-pass filters, and the grids that hold them.

The definitions are those of Mallat, Zhang & Rochette (2020), with the constants of PyWPH.
"""

import math
from functools import lru_cache
from itertools import product

import scipy
import torch
from torch import Tensor

from dustgen.errors import DustgenError, whole_number

Shape = tuple[int, int]

PEAK = 0.85 * math.pi
"""The wavelet of octave j peaks at PEAK / 2**j radians per pixel, and ends at twice that."""
LOW_PASS_WIDTH = 2**0.55 / (0.496 * PEAK)
"""The standard deviation in pixels of the low-pass filter of octave 0."""


def wavelength(j: int) -> float:
    """The wavelength in pixels at which octave j peaks."""
    return 2 * math.pi * 2**j / PEAK


def octave_count(shape: Shape, J: int | None = None) -> int:
    """J, checked against the size of the map; by default log2(side) - 1."""
    side = min(shape)
    largest = (side - 1).bit_length() - 1
    if side < 4:
        raise DustgenError(
            f"a map of {shape[0]}×{shape[1]} pixels is too small for wavelets: 4×4 is the least"
        )
    if J is None:
        return side.bit_length() - 2
    J = whole_number("J", J, 1)
    if largest < J:
        raise DustgenError(
            f"J = {J} does not fit a {shape[0]}×{shape[1]} map: the largest J allowed is {largest}"
        )
    return J


def fast_side(least: int) -> int:
    """The smallest even length, at least `least`, whose FFT is quick."""
    return 2 * scipy.fft.next_fast_len(math.ceil(least / 2), real=True)


@lru_cache
def support(shape: Shape, j: int) -> Shape:
    """A box of Fourier modes that holds octave j: the map's own for j < 2, then halving."""
    needed = [max(8, math.ceil(side / 2 ** (j - 1))) for side in shape]
    return min(shape[0], fast_side(needed[0])), min(shape[1], fast_side(needed[1]))


def frequencies(shape: Shape, box: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    """(ky, kx) in radians per pixel, in FFT order, for a box of the modes of a map."""
    ky = torch.fft.fftfreq(box[0], shape[0] / box[0], dtype=torch.float64, device=device)
    kx = torch.fft.fftfreq(box[1], shape[1] / box[1], dtype=torch.float64, device=device)
    return ky[:, None] * 2 * math.pi, kx[None] * 2 * math.pi


def bump(k: Tensor, j: int) -> Tensor:
    """The radial profile of octave j: exp(−u² / (1 − u²)) with u = 2ʲ k / PEAK − 1, or 0."""
    offset = (k * 2**j / PEAK - 1).square().clamp_max(1)
    return torch.exp(-offset / (1 - offset))


def cosines(ky: Tensor, kx: Tensor, L: int, count: int) -> Tensor:
    """cos(θ − tπ/L) for t < `count`, with θ the angle of each wavevector, as (t, y, x)."""
    angle = (torch.arange(count, dtype=ky.dtype, device=ky.device) * math.pi / L)[:, None, None]
    return (kx * angle.cos() + ky * angle.sin()) / torch.hypot(ky, kx).clamp_min(1e-30)


def wavelets(ky: Tensor, kx: Tensor, j: int, L: int, count: int) -> Tensor:
    """The wavelets bump(k) max(0, cos(θ − tπ/L))^(L − 1) for t < `count`, as (t, y, x)."""
    gain = 2 ** (L - 1) * math.factorial(L - 1) / (1.29 * math.sqrt(L * math.factorial(2 * L - 2)))
    along_y, along_x = [ky], [kx]
    if j == 0:
        # The finest wavelets reach beyond the Nyquist lines. Those aliases are folded in.
        period = ky.new_tensor(2 * math.pi)
        along_y.append(ky - period.copysign(ky))
        along_x.append(kx - period.copysign(kx))

    total = ky.new_zeros(count, ky.numel(), kx.numel())
    for y, x in product(along_y, along_x):
        cosine = cosines(y, x, L, count)
        total += bump(torch.hypot(y, x), j) * cosine.clamp_min(0) ** (L - 1) * (cosine >= 0)
    return gain * total


def low_pass(shape: Shape, j: int, device: torch.device) -> Tensor:
    """The transform of a periodic, sampled Gaussian of octave j, with axes (1, y, x)."""
    sigma = LOW_PASS_WIDTH * 2.0**j
    transforms = []
    for side in shape:
        # Four periods, summed onto one.
        position = torch.arange(-2 * side, 2 * side, dtype=torch.float64, device=device)
        profile = torch.exp(-0.5 * (position / sigma) ** 2).view(4, side).sum(0)
        profile = profile / (sigma * math.sqrt(2 * math.pi))
        transforms.append(torch.fft.fft(profile).real)
    return torch.outer(*transforms)[None]
