"""The operations that wavelet statistics are made of, each with a hand-written adjoint where autograd's is slow.

Spectra are in FFT order and normalised "forward", so that a sum over modes is a mean over pixels on any grid.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from dustgen.wph.wavelets import Shape

TINY = 1e-18
"""Moduli are taken to be at least this when dividing by them; inputs are of order 1."""
CHUNK = 1024


def resize(spectrum: Tensor, box: Shape, *, half: bool = False) -> Tensor:
    """Crop or zero-pad a spectrum to a box of modes; `half` for the half plane of `rfft2`."""
    size = (box[0], box[1] // 2 + 1) if half else box
    return spectrum if spectrum.shape[-2:] == size else _Resize.apply(spectrum, size, half)


def _resized(spectrum: Tensor, size: Shape, half: bool) -> Tensor:
    rows, columns = min(size[0], spectrum.shape[-2]), min(size[1], spectrum.shape[-1])
    make = spectrum.new_empty if (rows, columns) == size else spectrum.new_zeros
    result = make(*spectrum.shape[:-2], *size)
    for y in _both_ends(rows):
        for x in [slice(columns)] if half else _both_ends(columns):
            result[..., y, x] = spectrum[..., y, x]
    return result


def _both_ends(count: int) -> list[slice]:
    return [slice((count + 1) // 2), slice(-(count // 2), None)]


class _Resize(Function):
    @staticmethod
    def forward(ctx: Any, spectrum: Tensor, size: Shape, half: bool) -> Tensor:
        ctx.back = (tuple(spectrum.shape[-2:]), half)
        return _resized(spectrum, size, half)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Resize.apply(grad, *ctx.back), None, None


def multiplicity(width: int, like: Tensor) -> Tensor:
    """How many modes of the full plane each column of a half plane stands for."""
    column = torch.arange(width // 2 + 1, device=like.device)
    return (1 + ((column > 0) & (2 * column < width))).to(like.dtype)


class _HalfSpectrum(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: Shape) -> Tensor:
        ctx.shape, spectrum = x.shape[-2:], torch.fft.rfft2(x)
        return spectrum if spectrum.shape[-2:] == size else _resized(spectrum, size, half=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        height, width = ctx.shape
        grad = grad * multiplicity(width, grad)[: grad.shape[-1]].reciprocal()
        if grad.shape[-2:] != (height, width // 2 + 1):
            grad = _resized(grad, (height, width // 2 + 1), half=True)
        return torch.fft.irfft2(grad, s=ctx.shape, norm="forward"), None


def half_transform(x: Tensor, box: Shape | None = None) -> Tensor:
    """`rfft2`, not normalised and cropped to a box of modes, with an adjoint that stays in the half plane."""
    height, width = box or x.shape[-2:]
    return _HalfSpectrum.apply(x, (height, width // 2 + 1))


class _Modulus(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        # torch's complex abs is one fused pass on a GPU, but is not vectorised on a CPU.
        size = z.abs() if z.is_cuda else (z.real * z.real).addcmul_(z.imag, z.imag).sqrt_()
        ctx.save_for_backward(z, size.clamp_min_(TINY))
        return size

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        z, size = ctx.saved_tensors
        return z * (grad / size)


def modulus(z: Tensor) -> Tensor:
    """|z|, with a gradient of zero where z is."""
    return _Modulus.apply(z)


class _Convolution(Function):
    @staticmethod
    def forward(ctx: Any, spectrum: Tensor, filters: Tensor) -> Tensor:
        ctx.filters, ctx.shared = filters, spectrum.shape[-3] == 1
        return torch.fft.ifft2(spectrum * filters, norm="forward")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = torch.fft.fft2(grad)
        if not ctx.shared:
            return grad.mul_(ctx.filters), None
        total = grad[..., :1, :, :] * ctx.filters[0]
        for index in range(1, len(ctx.filters)):
            total.addcmul_(grad[..., index : index + 1, :, :], ctx.filters[index])
        return total, None


def convolve(spectrum: Tensor, filters: Tensor) -> Tensor:
    """The maps (..., filter, y, x) of spectra (..., 1 or filter, y, x) under filters whose values are real."""
    return _Convolution.apply(spectrum, filters)


class _SquaredModulus(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        return (z.real * z.real).addcmul_(z.imag, z.imag)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * grad)


def squared_modulus(z: Tensor) -> Tensor:
    """|z|²."""
    return _SquaredModulus.apply(z)


class _Harmonics(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, size: Tensor, count: int) -> tuple[Tensor, ...]:
        phases, harmonics = [z * size.reciprocal()], [z]
        for index in range(count):
            harmonics.append(harmonics[-1] * phases[-1])
            if index + 1 < count:
                phases.append(phases[-1] * phases[-1])
        ctx.save_for_backward(phases[0])
        return tuple(harmonics[1:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (phase,) = ctx.saved_tensors
        back, turned = phase.conj_physical(), torch.empty_like(phase)
        total = torch.zeros_like(phase)
        parts, sums = (torch.view_as_real(x).flatten(-2) for x in (turned, total))
        is_angle = torch.arange(parts.shape[-1], device=phase.device).remainder(2).to(parts.dtype)
        for index, grad in enumerate(grads):
            # Turned back, a gradient's real part changes the modulus, and its imaginary part p times the angle.
            torch.mul(grad, back.mul_(back), out=turned)
            sums.addcmul_(parts, 1 + is_angle * (2 ** (index + 1) - 1))
        return total.mul_(phase), None, None


def harmonics(z: Tensor, size: Tensor, count: int) -> tuple[Tensor, ...]:
    """|z| e^(ip arg z) for p = 2, 4, ..., 2**count, by squaring the phase. `size` is |z|."""
    return _Harmonics.apply(z, size.detach(), count)


class _Shifted(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, along_y: Tensor, along_x: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, along_y, along_x)
        return along_y.T @ (b.conj_physical().mul_(a) @ along_x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        a, b, along_y, along_x = ctx.saved_tensors
        plane = (along_y.conj() @ grad) @ along_x.mH
        return plane * b, plane.conj_physical_().mul_(a), None, None


def shifted_sums(a: Tensor, b: Tensor, along_y: Tensor, along_x: Tensor) -> Tensor:
    """Σ a b* e^(ikτ) over the modes, (..., offset, offset), given e^(ikτ) along each axis as (mode, offset)."""
    if a is b:
        parts = squared_modulus(a) @ torch.view_as_real(along_x).flatten(-2)
        return along_y.T @ torch.view_as_complex(parts.unflatten(-1, (-1, 2)))
    return _Shifted.apply(a, b, along_y, along_x)


class _PowerMeans(Function):
    @staticmethod
    def forward(ctx: Any, m: Tensor) -> Tensor:
        ctx.save_for_backward(m)
        square = m * m
        return torch.stack([m.mean((-2, -1)), square.mean((-2, -1)), square.mul_(square).mean((-2, -1))], -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (m,) = ctx.saved_tensors
        first, second, fourth = (grad / m.shape[-2:].numel())[..., None, None].unbind(-3)
        return (m * m).mul_(4 * fourth).add_(2 * second).mul_(m).add_(first)


def power_means(m: Tensor, weights: Tensor | None = None) -> Tensor:
    """The means of m, m² and m⁴ over the pixels, on a new last axis."""
    if weights is None:
        return _PowerMeans.apply(m)
    return torch.stack([(weights * m**p).mean((-2, -1)) for p in (1, 2, 4)], -1)


def inner(a: Tensor, b: Tensor) -> Tensor:
    """a @ bᴴ for a few rows and a very long last axis, which cuBLAS only does quickly in chunks."""
    whole = a.shape[-1] // CHUNK * CHUNK
    if not a.is_cuda or whole == 0:
        return a @ b.mH
    left = _chunks(a, whole)
    right = left if b is a else _chunks(b, whole)
    return (left @ right.mH).sum(-3) + a[..., whole:] @ b[..., whole:].mH


def _chunks(rows: Tensor, length: int) -> Tensor:
    return rows[..., :length].unflatten(-1, (-1, CHUNK)).transpose(-2, -3).contiguous()


class _Gram(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return inner(rows, rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return (grad + grad.mT) @ ctx.saved_tensors[0]


def gram(rows: Tensor) -> Tensor:
    """rows @ rowsᵀ, for real rows."""
    return _Gram.apply(rows)


def as_rows(spectra: Tensor) -> Tensor:
    """Complex planes (..., y, x) as real vectors, whose dot products are the real parts of Σ a b*."""
    return torch.view_as_real(spectra).flatten(-3)
