"""Adaptive importance sampling of many pixels at once.

Each pixel learns its own proposal, and then weighs a pool of fresh draws from it. The pool gives
the posterior's means and widths, and is resampled into chains. A pixel whose widths are not yet
precise learns a richer proposal from its pool and adds to it; easy ones never pay for that.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from dustgen.maps.base import check_memory
from dustgen.runtime import Progress
from dustgen.separation.diagnostics import RHAT_LIMIT, convergence
from dustgen.separation.parametric.mixture import StudentMixture
from dustgen.separation.parametric.posterior import Posterior
from dustgen.separation.parametric.proposal import Proposal, first_guess
from dustgen.separation.parametric.weighted import WeightedDraws


@dataclass(frozen=True)
class Effort:
    """How hard a sampler tries.

    Attributes
    ----------
    parts
        The components of the mixture.
    rounds, draws
        The rounds in which it learns, and the draws in each.
    thin
        The draws that are weighed for each one that is kept.
    """

    parts: int
    rounds: int
    draws: int
    thin: int


EFFORTS = (
    Effort(2, 3, 384, 2),
    Effort(4, 0, 0, 2),
    Effort(4, 0, 0, 3),
    Effort(8, 1, 2048, 8),
    Effort(16, 4, 4096, 24),
    Effort(32, 8, 8192, 96),
)
USUAL_DRAWS = 2000
"""A pool is never smaller than it would be for this many draws: the widths need it."""
LARGEST_POOL = 2**20
"""The most that one effort adds to a pool, unless even more draws are to be kept."""
PIECE = 2**13
"""The most draws of a pixel that a mixture handles at once, since each component copies them."""
DRAWS_AT_ONCE = 2**18
"""Of all the pixels that a CPU samples together."""
WIDTH_ERROR = 0.02
"""The largest fractional Monte Carlo error of a standard deviation in a converged pixel."""


@dataclass(frozen=True)
class PixelChains:
    """The posteriors of some pixels.

    Attributes
    ----------
    draws
        (chain, draw, row, pixel).
    mean, sigma
        (row, pixel). Where they come from a weighted pool, they are more precise than the draws'.
    rhat, ess
        Each pixel's largest R-hat and least effective sample size.
    """

    pixels: Tensor
    draws: Tensor
    mean: Tensor
    sigma: Tensor
    rhat: Tensor
    ess: Tensor
    converged: Tensor

    @classmethod
    def diagnosed(cls, pixels: Tensor, draws: Tensor) -> "PixelChains":
        """Chains that are judged, and summed up, by their draws alone."""
        by_row = [convergence(row) for row in draws.unbind(2)]
        worst = torch.stack([rhat for rhat, _ in by_row]).amax(0)
        least = torch.stack([ess for _, ess in by_row]).amin(0)
        mean, sigma = draws.mean((0, 1)), draws.std((0, 1))
        return cls(pixels, draws, mean, sigma, worst, least, worst < RHAT_LIMIT)

    def __getitem__(self, index: Tensor) -> "PixelChains":
        return PixelChains(*(values[..., index] for values in vars(self).values()))


def sample(
    posterior: Posterior,
    covariance: Tensor,
    shape: tuple[int, int],
    generator: Generator,
    progress: Progress | None,
) -> Iterator[PixelChains]:
    """The chains of all pixels, a few at a time. `shape` is (chains, draws).

    `covariance`, (pixel, d, d), is the best fit's. Its last rows are the spectral parameters.
    """
    first = covariance.shape[1] - len(posterior.spectral)
    best = posterior.best_of(posterior.spectral)[..., None]
    slope = posterior.coordinates.slope(best)
    covariance = covariance[:, first:, first:] / (slope * slope.mT)
    start = first_guess(posterior.coordinates.of(best)[..., 0], covariance)
    start = start.split(EFFORTS[0].parts, generator)

    pixels = torch.arange(len(posterior), device=covariance.device)
    done = 0
    for chains in _sample(posterior, start, None, pixels, EFFORTS, shape, generator):
        yield chains
        done += len(chains.pixels)
        if progress:
            progress(done, len(pixels))


def _sample(
    posterior: Posterior,
    start: StudentMixture,
    earlier: WeightedDraws | None,
    pixels: Tensor,
    efforts: tuple[Effort, ...],
    shape: tuple[int, int],
    generator: Generator,
) -> Iterator[PixelChains]:
    """Add to some pixels' pools with the first effort, and with the next ones where needed."""
    effort, last = efforts[0], len(efforts) == 1
    kept = max(math.prod(shape), USUAL_DRAWS)
    count = max(min(kept * effort.thin, LARGEST_POOL), kept)
    held = count + (earlier.count if earlier else 0)
    check_memory((sum(posterior.rows.values()), held), 48, "ask for fewer draws or chains")
    size = max((DRAWS_AT_ONCE if pixels.device.type == "cpu" else 2**24) // held, 1)

    for batch in torch.arange(len(pixels), device=pixels.device).split(size):
        part = pixels[batch]
        target, mixture = posterior[part], start[batch]
        for _ in range(effort.rounds):
            mixture = _learn(mixture, _weigh(target, mixture, effort.draws, generator), generator)
        fresh = _weigh(target, mixture, count, generator)
        pool = earlier[batch].joined(fresh) if earlier else fresh

        precise = pool.width_error() < WIDTH_ERROR
        done = precise | last
        ready = done.nonzero()[:, 0]
        if len(ready):
            found = _chains(
                part[ready], pool if done.all() else pool[ready], precise[ready], shape, generator
            )
            done[ready] = found.converged | last
            if done.any():
                yield found[done[ready]]
        rest = (~done).nonzero()[:, 0]
        if len(rest):
            richer = mixture[rest].split(efforts[1].parts, generator)
            richer = _learn(richer, fresh[rest].first(PIECE), generator)
            yield from _sample(
                posterior, richer, pool[rest], part[rest], efforts[1:], shape, generator
            )


def _learn(mixture: StudentMixture, pool: WeightedDraws, generator: Generator) -> StudentMixture:
    """A mixture that is closer to the posterior, and leans outwards.

    A variance is measured best with draws from |z² − 1| times the posterior.
    """
    leaning = torch.log1p(pool.remoteness.clamp(max=1e3) / 6)
    return mixture.refit_in_box(pool.x, pool.log_weights + leaning, generator)


def _weigh(
    posterior: Posterior, mixture: StudentMixture, count: int, generator: Generator
) -> WeightedDraws:
    """Fresh draws for each pixel, with their weights."""
    proposal = Proposal(mixture, posterior.coordinates)
    pieces = [proposal.draw(min(PIECE, count - i), generator) for i in range(0, count, PIECE)]
    log_q = torch.cat([proposal.log_density(piece) for piece in pieces], -1)
    x = torch.cat(pieces, -1)
    log_p, parameters = posterior.evaluate(posterior.coordinates.parameters(x), generator)
    log_weights = log_p + posterior.coordinates.log_flat_prior(x) - log_q
    return WeightedDraws(x, parameters, log_weights)


def _chains(
    pixels: Tensor,
    pool: WeightedDraws,
    precise: Tensor,
    shape: tuple[int, int],
    generator: Generator,
) -> PixelChains:
    """Chains from successive parts of a pool, with the pool's own moments."""
    drawn = pool.resample(math.prod(shape), generator).unflatten(-1, shape)
    found = PixelChains.diagnosed(pixels, drawn.permute(2, 3, 1, 0))
    # A rare, remote draw can make the chains' widths stray from the pool's.
    tolerance = 2 * WIDTH_ERROR * math.sqrt(max(USUAL_DRAWS / math.prod(shape), 1))
    faithful = ((found.sigma / pool.sigma.T - 1).abs() < tolerance).all(0)
    converged = found.converged & precise & faithful
    return replace(found, mean=pool.mean.T, sigma=pool.sigma.T, converged=converged)
