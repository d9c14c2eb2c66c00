"""Sums of products over pixels or modes, each with a hand-written adjoint where autograd's is slow."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

CHUNK = 1024


def _conjugate_product(a: Tensor, b: Tensor) -> Tensor:
    """a b*, in one new tensor unless b is the smaller."""
    return b.conj_physical().mul_(a) if b.numel() >= a.numel() else a * b.conj()


class _Shifted(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, waves: Tensor, pairing: Tensor, along_x: Tensor) -> Tensor:
        product = _conjugate_product(a, b)
        ctx.same, ctx.shape = a is b, product.shape
        ctx.save_for_backward(a, b, waves, pairing, along_x)
        rows = _left_product(waves, product.flatten(0, -3))
        return _left_product(pairing, rows @ along_x).view(len(a), -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, waves, pairing, along_x = ctx.saved_tensors
        rows = _left_product(pairing.mH, grad.reshape(-1, *pairing.shape)) @ along_x.mH
        plane = _left_product(waves.T, rows + rows.conj() if ctx.same else rows).view(ctx.shape)
        if ctx.same:
            return plane.mul_(a), None, None, None, None
        return plane * b, plane.conj_physical_().mul_(a), None, None, None


def _left_product(matrix: Tensor, z: Tensor) -> Tensor:
    """A matrix times each of some complex ones. A real matrix takes half the work."""
    return torch.bmm(matrix.expand(z.shape[0], -1, -1), z.view(matrix.dtype)).view(z.dtype)


def shifted_sums(a: Tensor, b: Tensor, waves: Tensor, pairing: Tensor, along_x: Tensor) -> Tensor:
    """Σ a b* e^(ikτ) over the modes, as (batch, ..., offset, offset) with all axes but the first joined.

    e^(ikτ) is `along_x`, (mode, offset), along x. Along y it is `pairing @ waves`, of real cosines and sines.
    """
    return _Shifted.apply(a, b, waves, pairing, along_x)


class _Dot(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return _conjugate_product(a, b).sum((-2, -1))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        grad = grad[..., None, None]
        return b * grad, a * grad.conj()


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Σ a b* over the last two axes."""
    return _Dot.apply(a, b) if a.is_complex() and b.is_complex() else (a * b.conj()).sum((-2, -1))


class _AllDots(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return inner(_stacked(a), _stacked(b))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        return grad.bmm(_stacked(b)).view(a.shape), grad.mH.bmm(_stacked(a)).view(b.shape)


def _stacked(planes: Tensor) -> Tensor:
    return planes.reshape(len(planes), -1, planes.shape[-2:].numel())


def all_dots(a: Tensor, b: Tensor) -> Tensor:
    """Σ a b* of every plane of a (batch, ..., y, x) with every plane of b, as (batch, plane, plane)."""
    return _AllDots.apply(a, b)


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
