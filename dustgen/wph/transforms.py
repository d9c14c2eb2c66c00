"""Kernels for Fourier transforms between maps and boxes of their lowest modes.

Spectra are in FFT order and divided by the number of pixels, so that a sum over modes is a mean
over pixels on any grid.
"""

from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.fft import fft, fft2, ifft, ifft2, rfft2

from dustgen.maps.fourier import irfft2, multiplicity, to_modes, to_pixels
from dustgen.wph.operation import PLAIN, apply_linear
from dustgen.wph.wavelets import Shape

NARROW = 3
"""Of a box this many times narrower than its map, only its own columns are transformed."""


def resize(spectrum: Tensor, box: Shape, *, half: bool = False) -> Tensor:
    """Crop or zero-pad a spectrum to a box of modes; `half` for the half plane of `rfft2`."""
    size = (box[0], box[1] // 2 + 1) if half else box
    if spectrum.shape[-2:] == size:
        return spectrum
    if not PLAIN.get():
        there = partial(_resized, size=size, half=half)
        back = partial(_resized, size=(spectrum.shape[-2], spectrum.shape[-1]), half=half)
        return apply_linear(spectrum, there, back)

    for axis, length in zip((-2, -1), size, strict=True):
        kept = min(length, spectrum.shape[axis])
        negative = 0 if half and axis == -1 else kept // 2
        gap = list(spectrum.shape)
        gap[axis] = length - kept
        head = spectrum.narrow(axis, 0, kept - negative)
        tail = spectrum.narrow(axis, spectrum.shape[axis] - negative, negative)
        spectrum = torch.cat([head, spectrum.new_zeros(gap), tail], axis)
    return spectrum


def _resized(spectrum: Tensor, size: Shape, half: bool) -> Tensor:
    rows, columns = map(min, size, spectrum.shape[-2:])
    make = spectrum.new_empty if (rows, columns) == size else spectrum.new_zeros
    result = make(*spectrum.shape[:-2], *size)
    sources = _corners(spectrum, rows, columns, half)
    for source, target in zip(sources, _corners(result, rows, columns, half), strict=True):
        target.copy_(source)
    return result


def _corners(spectrum: Tensor, rows: int, columns: int, half: bool) -> list[Tensor]:
    """Views that hold the lowest modes of a spectrum, which lie in its corners."""
    sides = [spectrum[..., :columns]] if half else _ends(spectrum, spectrum.ndim - 1, columns)
    return [corner for side in sides for corner in _ends(side, spectrum.ndim - 2, rows)]


def _ends(x: Tensor, axis: int, count: int) -> list[Tensor]:
    """Views of the `count` lowest frequencies along an axis: the positive, then the negative."""
    length = x.shape[axis]
    negative = count // 2
    if count % 2:
        return [x.narrow(axis, 0, negative + 1), x.narrow(axis, length - negative, negative)]
    # Two ends of one length make a single view, and so a single copy.
    return [x.unfold(axis, negative, length - negative)]


def box_of(x: Tensor, box: Shape) -> Tensor:
    """A box of the modes of maps."""
    height, width = x.shape[-2:]
    if NARROW * box[1] > width:
        return resize(to_modes(x), box)
    columns = resize(fft(x), (height, box[1]))
    return resize(fft(columns, dim=-2), box) * (1 / (height * width))


def maps_of(spectrum: Tensor, shape: Shape) -> Tensor:
    """The maps of a box of modes."""
    if NARROW * spectrum.shape[-1] > shape[1]:
        return to_pixels(resize(spectrum, shape))
    columns = ifft(resize(spectrum, (shape[0], spectrum.shape[-1])), dim=-2, norm="forward")
    return ifft(resize(columns, shape), norm="forward")


def signed(index: Tensor, length: int) -> Tensor:
    """The frequencies, in whole cycles, at some places of an FFT."""
    return (index + length // 2) % length - length // 2


def half_transform(x: Tensor) -> Tensor:
    """`rfft2`, not normalised, with an adjoint that stays in the half plane."""
    return apply_linear(x, rfft2, partial(_half_adjoint, shape=x.shape[-2:]))


def _half_adjoint(grad: Tensor, shape: torch.Size) -> Tensor:
    # `irfft2` adds each mode's mirror image, which the adjoint must not count.
    shares = multiplicity(shape[1], grad).reciprocal()
    return irfft2(grad * shares, s=shape, norm="forward")


def unfolded(half: Tensor, shape: Shape, box: Shape) -> Tensor:
    """A box of the modes of real maps of some shape, from their `half_transform`."""
    index, factors = _mirror(shape, box, half.dtype.to_real(), half.device)
    modes = half.flatten(-2).gather(-1, index.expand(*half.shape[:-2], -1))
    return torch.view_as_complex(torch.view_as_real(modes) * factors).unflatten(-1, box)


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _mirror(
    shape: Shape, box: Shape, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each mode's place in the half plane, and the factors of its real and imaginary part."""
    height, width = shape
    y = signed(torch.arange(box[0], device=device), box[0])
    x = signed(torch.arange(box[1], device=device), box[1])
    # A mode with x < 0 is the conjugate of the mode at (−y, −x).
    sign = torch.where(x < 0, -1, 1).expand(box)
    index = sign * y[:, None] % height * (width // 2 + 1) + x.abs()
    factors = torch.stack([sign.abs(), sign], -1).flatten(0, 1).to(dtype)
    return index.flatten(), factors / (height * width)


def convolve(spectrum: Tensor, filters: Tensor) -> Tensor:
    """The maps (..., filter, y, x) of spectra (..., 1 or filter, y, x) times real filters."""
    back = partial(_convolution_adjoint, filters=filters, shared=spectrum.shape[-3] == 1)
    return apply_linear(spectrum, lambda modes: ifft2(modes * filters, norm="forward"), back)


def _convolution_adjoint(grad: Tensor, filters: Tensor, shared: bool) -> Tensor:
    """`shared` is whether all filters acted on one spectrum, whose gradient is then their sum."""
    grad = fft2(grad)
    if not shared:
        return grad.mul_(filters)
    total = grad[..., :1, :, :] * filters[0]
    for index in range(1, len(filters)):
        total.addcmul_(grad[..., index : index + 1, :, :], filters[index])
    return total
