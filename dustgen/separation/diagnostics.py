"""Whether Markov chains have converged: the rank-normalised diagnostics of Vehtari et al. (2021).

Draws have axes (chain, draw, ...), and the results have the remaining axes.
"""

import math

import numpy as np
import torch
from torch import Tensor

RHAT_LIMIT = 1.01
"""Chains whose R-hat is below this count as converged."""


def convergence(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The split R-hat, and the bulk effective sample size of all chains together.

    R-hat is the larger of its values for the draws and for their distances from the median.
    """
    ordered, order = ranked(_halves(draws).flatten(-2))
    middle = ordered.shape[-1] // 2
    median = ordered[..., middle - 1 : middle + 1].mean(-1, keepdim=True)
    distance, reorder = ranked((ordered - median).abs())
    bulk = _normal_scores(ordered, order, 2 * len(draws))
    tails = _normal_scores(distance, order.gather(-1, reorder), 2 * len(draws))
    rhat = torch.maximum(_scale_reduction(bulk), _scale_reduction(tails))
    return rhat.double(), _effective_size(bulk).double()


def ranked(values: Tensor) -> tuple[Tensor, Tensor]:
    """Values sorted along their last axis, and their order. On a CPU, NumPy is far quicker."""
    if values.device.type != "cpu":
        return values.sort()
    order = torch.from_numpy(np.argsort(values.numpy()))
    return values.gather(-1, order), order


def _halves(draws: Tensor) -> Tensor:
    """Each chain cut in two, with axes (..., chain, draw)."""
    half = draws.shape[1] // 2
    return torch.cat([draws[:, :half], draws[:, -half:]]).movedim((0, 1), (-2, -1))


def _normal_scores(ordered: Tensor, order: Tensor, chains: int) -> Tensor:
    """Φ⁻¹((rank − 3/8) / (count + 1/4)) of sorted draws, put back in their chains.

    Equal draws share their mean rank.
    """
    count = ordered.shape[-1]
    # The mean place in the run of equal values that each draw is in is (first + last) / 2.
    starts = torch.ones_like(ordered, dtype=torch.bool)
    starts[..., 1:] = ordered[..., 1:] != ordered[..., :-1]
    first = starts.flatten().nonzero()[:, 0]
    lengths = first.diff(append=first.new_tensor([ordered.numel()]))
    run = starts.flatten().cumsum(0) - 1
    half_ranks = torch.arange(2 * count - 1, dtype=torch.float64, device=ordered.device) / 2 + 1
    # Scores are of order 1, whatever the draws, so single precision serves from here on.
    table = torch.special.ndtri((half_ranks - 3 / 8) / (count + 1 / 4)).float()
    scores = table.take(2 * (first % count) + lengths - 1).take(run).view(ordered.shape)
    return scores.new_empty(scores.shape).scatter_(-1, order, scores).unflatten(-1, (chains, -1))


def _scale_reduction(chains: Tensor) -> Tensor:
    """R-hat: the root of the variance of all the draws over that within a chain."""
    length = chains.shape[-1]
    means = chains.mean(-1, keepdim=True)
    within = (chains - means).square_().sum(-1).mean(-1) / (length - 1)
    between = means[..., 0].var(-1)
    return ((length - 1) / length + between / within).sqrt()


def _effective_size(chains: Tensor) -> Tensor:
    """The number of draws over their autocorrelation time, τ = −1 + 2 Σ ρ(lag)."""
    count, length = chains.shape[-2:]
    means = chains.mean(-1, keepdim=True)
    spectrum = torch.fft.rfft(chains - means, 2 * length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(-2)
    autocovariance = torch.fft.irfft(power)[..., :length] / length
    within = autocovariance[..., :1] * length / (length - 1)
    correlation = 1 - (within - autocovariance) / (autocovariance[..., :1] + means.var(-2))
    correlation[..., 0] = 1

    # Geyer's rule: sum pairs of lags, made to fall, up to the first pair that is not positive.
    lags = correlation[..., : 2 * max((length - 1) // 2, 1)].unflatten(-1, (-1, 2))
    pairs = lags.sum(-1).cummin(-1).values
    stop = (pairs[..., :-1] > 0).sum(-1, keepdim=True)
    kept = torch.arange(pairs.shape[-1], device=chains.device) < stop
    next_lag = lags[..., 0].gather(-1, stop)[..., 0].clamp(min=0)
    time = -1 + 2 * (pairs * kept).sum(-1) + next_lag
    return count * length / time.clamp(min=1 / math.log10(count * length))
