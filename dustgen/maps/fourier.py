"""The Fourier plane of a flat map."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def wavevectors(
    shape: tuple[int, int], *, half: bool = False, device: torch.device | str = "cpu"
) -> tuple[Tensor, Tensor]:
    """(ky, kx) in radians per pixel and float64, to broadcast over `fft2`, or `rfft2` if `half`."""
    along_x = torch.fft.rfftfreq if half else torch.fft.fftfreq
    ky = torch.fft.fftfreq(shape[0], dtype=torch.float64, device=device)
    kx = along_x(shape[1], dtype=torch.float64, device=device)
    return 2 * math.pi * ky[:, None], 2 * math.pi * kx[None]


def wavenumbers(
    shape: tuple[int, int], *, half: bool = False, device: torch.device | str = "cpu"
) -> Tensor:
    """|k| in radians per pixel, in float64."""
    return torch.hypot(*wavevectors(shape, half=half, device=device))


def multipoles_per_wavenumber(pixel_size: float) -> float:
    """ℓ / k for pixels of a size in arcmin."""
    return 1 / math.radians(pixel_size / 60)


def to_modes(x: Tensor) -> Tensor:
    """`fft2` divided by the number of pixels. Use it for every complex transform that is scaled."""
    pixels = x.shape[-2] * x.shape[-1]
    if pixels < 2**20:
        return torch.fft.fft2(x, norm="forward")
    # With several threads, MKL 2024 scales a complex64 transform of 2048×2048 twice.
    return torch.fft.fft2(x) * (1 / pixels)


def to_pixels(modes: Tensor) -> Tensor:
    """The inverse of `to_modes`, which needs no scaling."""
    return torch.fft.ifft2(modes, norm="forward")


def irfft2(modes: Tensor, s: Sequence[int], norm: str | None = None) -> Tensor:
    """`torch.fft.irfft2`, for modes that need not be exactly those of real maps of shape `s`.

    After the transform along y, a real map has real values at kx = 0 and at the Nyquist frequency.
    A CPU ignores their imaginary parts, and cuFFT's result is undefined, so they are dropped here.
    """
    rows = torch.fft.ifft(modes, s[0], dim=-2, norm=norm)
    # The stride reaches the Nyquist column only if the width is even. No gradient changes.
    rows.detach().imag[..., :: (s[1] + 1) // 2] = 0
    return torch.fft.irfft(rows, s[1], norm=norm)


def multiplicity(width: int, like: Tensor) -> Tensor:
    """How many modes of the full plane each column of a half plane stands for."""
    column = torch.arange(width // 2 + 1, device=like.device)
    return (1 + ((column > 0) & (2 * column < width))).to(like.dtype)
