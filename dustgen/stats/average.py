"""Weighted means and counts over pixels, from which every statistic is built."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dustgen.stats.arguments import as_tensor, with_weights


def average(density: Tensor, weights: Tensor | None = None, draws: Tensor | None = None) -> Tensor:
    """The weighted mean over pixels, ⟨x⟩ = Σ w x / Σ w.

    Parameters
    ----------
    density
        Maps (..., y, x), in any unit. Masked and NaN pixels have no weight.
    weights
        Pixel weights (y, x), or one set per map. They need no normalising.
    draws
        Bootstrap weights (draw, row, column), as from `bootstrap_weights`, which multiply the
        pixel weights. Their grid of cells covers the map, and may be coarser or finer than it.

    Returns
    -------
    Tensor
        (...), or (draw, ...) with `draws`, in the unit of the maps.
    """
    return weighted_mean(*with_weights(density, weights), draws)


def weighted_mean(x: Tensor, weights: Tensor | None, draws: Tensor | None = None) -> Tensor:
    """`average`, for tensors that have been through `with_weights`."""
    if draws is None and weights is None:
        return x.mean((-2, -1))
    weights = x.new_ones(x.shape[-2:]) if weights is None else weights.to(x.dtype)
    if draws is None:
        return (x * weights).sum((-2, -1)) / weights.sum((-2, -1))

    draws = as_tensor(draws).to(x)
    cells = zip(_cells(x, draws), draws.shape[1:], strict=True)
    in_row, in_column = (one_hot(cell, count).to(x.dtype) for cell, count in cells)

    def total(maps: Tensor) -> Tensor:
        per_cell = in_row.T @ (maps @ in_column)
        return torch.einsum("drc,...rc->d...", draws, per_cell)

    weights = weights[(None,) * (x.ndim - weights.ndim)]
    with torch.autocast(x.device.type, enabled=False):
        return total(x * weights) / total(weights)


def bin_shares(index: Tensor, bins: int, weights: Tensor | None, draws: Tensor | None) -> Tensor:
    """The share of the weight in each bin, ([draw,] ..., bin), in float64.

    `index` is the bin of each pixel, (..., y, x), from 0 to `bins` − 1.
    """
    cells = 1
    if draws is not None:
        # Each cell of the bootstrap's grid has bins of its own, which the draws then combine.
        draws = as_tensor(draws).to(index.device, torch.float64)
        row, column = _cells(index, draws)
        cells = draws[0].numel()
        index = index + bins * (row[:, None] * draws.shape[2] + column)

    pixels = index.shape[-2] * index.shape[-1]
    if weights is None:
        rows = [torch.bincount(row, None, cells * bins) for row in index.reshape(-1, pixels)]
    else:
        index, weights = torch.broadcast_tensors(index, weights.double())
        pairs = zip(index.reshape(-1, pixels), weights.reshape(-1, pixels), strict=True)
        rows = [torch.bincount(row, row_weights, cells * bins) for row, row_weights in pairs]
    counts = torch.stack(rows).double().reshape(*index.shape[:-2], cells, bins)

    if draws is None:
        counts = counts[..., 0, :]
    else:
        counts = torch.einsum("dc,...cb->d...b", draws.flatten(1), counts)
    return counts / counts.sum(-1, keepdim=True)


def pair_weights(weights: Tensor | None, shift: tuple[int, int]) -> Tensor | None:
    """The lesser weight of each pixel and of the one that `roll` by (y, x) brings onto it."""
    return None if weights is None else weights.minimum(weights.roll(shift, (-2, -1)))


def _cells(maps: Tensor, draws: Tensor) -> list[Tensor]:
    """The cell of the bootstrap's grid that holds each row of pixels, and each column."""
    sides = zip(maps.shape[-2:], draws.shape[1:], strict=True)
    return [torch.arange(pixels, device=maps.device) * cells // pixels for pixels, cells in sides]
