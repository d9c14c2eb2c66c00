"""The kernel for the moments of locally normalised filter responses.

With a_k the responses of some small filters at a pixel,

    b_k = a_k / (⟨a²⟩_k + QUIET)^½

says which pattern lies there, whatever its strength. The moments are the means over pixels of
|b_k|, |b_k| |b_l| and |b_k| b_l.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from dustgen.wph.operation import PLAIN, Operation, adjoint, gradient_dtype
from dustgen.wph.sums import inner

QUIET = 0.003
"""Responses have unit variance over the examples. Those far under √QUIET count for little."""
CACHE_PIXELS = 8192
"""A CPU takes about this many pixels at once, which then stay in its cache."""


def response_moments(
    maps: Tensor, filters: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The means of |b|, and of its products with |b| and b.

    Parameters
    ----------
    maps
        Periodic, (n, channel, y, x).
    filters
        (filter, channel, side, side), with an odd side.
    weights
        (n, 1, pixel), of mean 1. These and the maps broadcast together.

    Returns
    -------
    means, products
        (n, filter) and (n, filter, 2 × filter).
    """
    margin = filters.shape[-1] // 2
    wrapped = pad(maps, (margin, margin, margin, margin), mode="circular")
    if weights is None and not PLAIN.get():
        return _Moments.apply(wrapped, filters)
    responses = _responses(wrapped, filters)
    b = responses * (responses.square().mean(1, keepdim=True) + QUIET).rsqrt()
    sizes = b.abs()
    weighted = sizes if weights is None else sizes * weights
    products = torch.cat([inner(weighted, sizes), inner(weighted, b)], 2)
    return weighted.mean(2), products / b.shape[2]


def _responses(wrapped: Tensor, filters: Tensor) -> Tensor:
    """a, with axes (n, filter, pixel)."""
    if wrapped.is_cpu:
        return conv2d(wrapped, filters).flatten(2)
    # A GPU would round the inputs of `conv2d` to ten bits, which is too few for smooth maps.
    side = filters.shape[-1]
    windows = wrapped.unfold(2, side, 1).unfold(3, side, 1).permute(0, 1, 4, 5, 2, 3)
    patches = windows.reshape(len(wrapped), filters[0].numel(), -1)
    return filters.flatten(1).expand(len(wrapped), -1, -1).bmm(patches)


class _Moments(Operation):
    """`response_moments`, strip by strip."""

    @staticmethod
    def forward(ctx: Any, wrapped: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
        n, count, overlap = len(wrapped), len(filters), filters.shape[-1] - 1
        height, width = wrapped.shape[2] - overlap, wrapped.shape[3] - overlap
        rows = max(4, CACHE_PIXELS // (n * width)) if wrapped.is_cpu else height
        sums, products = wrapped.new_zeros(n, count), wrapped.new_zeros(n, count, 2 * count)
        kept, dtype = [], gradient_dtype(wrapped)
        for top in range(0, height, rows):
            responses = _responses(wrapped[:, :, top : top + rows + overlap], filters)
            both = responses.new_empty(n, 2 * count, responses.shape[2])
            sizes, b = both.chunk(2, 1)
            torch.mul(responses, responses, out=sizes)
            gains = sizes.mean(1, keepdim=True).add_(QUIET).rsqrt_()
            torch.mul(responses, gains, out=b)
            torch.abs(b, out=sizes)
            sums += sizes.sum(2)
            products += inner(sizes, both)
            kept += [b.to(dtype, copy=True), gains.to(dtype)]
        ctx.save_for_backward(filters, *kept)
        ctx.shape, ctx.rows, ctx.pixels = wrapped.shape, rows, height * width
        return sums / ctx.pixels, products / ctx.pixels

    @staticmethod
    @adjoint
    def backward(ctx: Any, of_means: Tensor, of_products: Tensor) -> tuple[Tensor, None]:
        filters, *kept = ctx.saved_tensors
        count, channels, side, _ = filters.shape
        n, width = ctx.shape[0], ctx.shape[3] - side + 1
        dtype = kept[0].dtype
        with_sizes, with_b = (of_products / ctx.pixels).chunk(2, 2)
        symmetric, with_b = (with_sizes + with_sizes.mT).to(dtype), with_b.to(dtype)
        of_means = (of_means[..., None] / ctx.pixels).to(dtype)
        transposed = filters.flatten(1).T.to(dtype).expand(n, -1, -1)
        # The gradient for each column of the filters, which is shifted into place at the end.
        columns = filters.new_zeros(n, channels, side, ctx.shape[2], width)
        for strip, (b, gains) in enumerate(zip(kept[::2], kept[1::2], strict=True)):
            sizes = b.abs()
            of_sizes = torch.baddbmm(of_means, symmetric, sizes).baddbmm_(with_b, b)
            of_b = of_sizes.mul_(b.sign()).baddbmm_(with_b.mT, sizes)
            # Through the normalisation: gain × (g − b ⟨b g⟩_k)
            along = torch.mul(b, of_b, out=sizes).mean(1, keepdim=True)
            of_responses = of_b.addcmul_(b, along, value=-1).mul_(gains)
            of_patches = transposed.bmm(of_responses).to(filters.dtype)
            of_patches = of_patches.view(n, channels, side, side, -1, width)
            for y, part in enumerate(of_patches.unbind(2)):
                columns.narrow(3, strip * ctx.rows + y, part.shape[3]).add_(part)
        gradient = filters.new_zeros(ctx.shape)
        for x, part in enumerate(columns.unbind(2)):
            gradient.narrow(3, x, width).add_(part)
        return gradient, None
