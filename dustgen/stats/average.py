"""Weighted means over pixels, which every statistic is built from.

`weights` is None, one map (y, x), or a stack (draw, y, x) such as the bootstrap's. A stack puts a draw axis first
in the result. Weights need no normalisation.
"""

import torch
from torch import Tensor


def average(density: Tensor, weights: Tensor | None = None, taper: Tensor | None = None) -> Tensor:
    """The mean of maps (..., y, x) under `weights`, times one more map of weights, `taper`."""
    if weights is None:
        weights, taper = taper, None
    if weights is None:
        return density.mean((-2, -1))
    rows = weights.flatten(-2).to(density.dtype)
    total = rows.sum(-1) if taper is None else rows @ taper.flatten().to(density.dtype)
    columns = (density if taper is None else density * taper).reshape(-1, rows.shape[-1])
    return (rows @ columns.T / total[..., None]).reshape(rows.shape[:-1] + density.shape[:-2])


def tally(index: Tensor, bins: int, weights: Tensor | None = None) -> Tensor:
    """The total weight of the pixels that hold each whole number below `bins`, in float64, for maps (..., y, x)."""
    maps = index.reshape(-1, index.shape[-2] * index.shape[-1])
    if weights is None:
        counts = torch.stack([torch.bincount(image, minlength=bins) for image in maps])
        return counts.double().reshape(*index.shape[:-2], bins)
    rows = weights.reshape(-1, maps.shape[1]).double()
    counts = torch.stack([torch.bincount(image, row, bins) for row in rows for image in maps])
    return counts.reshape(*weights.shape[:-2], *index.shape[:-2], bins)
