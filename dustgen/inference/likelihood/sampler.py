"""Markov chains on a posterior that is nearly Gaussian, all moved at once."""

from collections.abc import Callable

import numpy as np

CHAINS, WARM_UP = 32, 512
FREEDOM = 10
"""Of the Student's t from which most proposals are drawn."""
SWEEP = 8
"""Of so many steps, all but the last are independent proposals, which are evaluated together."""


class _Student:
    def __init__(self, mean: np.ndarray, covariance: np.ndarray) -> None:
        self.mean, self.root = mean, np.linalg.cholesky(covariance)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        normal = rng.normal(size=(count, len(self.mean)))
        scale = np.sqrt(FREEDOM / rng.chisquare(FREEDOM, (count, 1)))
        return self.mean + scale * normal @ self.root.T

    def log_density(self, points: np.ndarray) -> np.ndarray:
        squares = (np.linalg.solve(self.root, (points - self.mean).T) ** 2).sum(0)
        return -(FREEDOM + len(self.mean)) / 2 * np.log1p(squares / FREEDOM)


def sample(
    log_density: Callable[[np.ndarray], np.ndarray],
    peak: np.ndarray,
    spread: np.ndarray,
    draws: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """About `draws` points (chain, draw, parameter), given the peak and the covariance there.

    Metropolis-Hastings steps propose independent points from a t distribution, which importance
    sampling first adapts. Small random steps between them free any chain that it serves badly.
    """
    proposal = _Student(peak, spread)
    for _ in range(1 + (draws >= 4 * WARM_UP)):
        points = np.vstack([peak, proposal.draw(WARM_UP - 1, rng)])
        logs = log_density(points)
        log_weights = logs - proposal.log_density(points)
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        # The weighted moments count for as much as their effective number of points deserves.
        trust = 1 / (1 + 10 * len(peak) * (weights @ weights))
        offsets = points - weights @ points
        mean = proposal.mean + trust**0.5 * (weights @ points - proposal.mean)
        spread = (1 - trust) * spread + trust * (offsets.T * weights @ offsets)
        proposal = _Student(mean, spread)
    first = rng.choice(WARM_UP, CHAINS, p=weights)
    state, log = points[first], logs[first]

    def step(trial: np.ndarray, trial_log: np.ndarray, correction: np.ndarray | float) -> None:
        taken = np.log(rng.random(CHAINS)) < trial_log - log + correction
        state[taken], log[taken] = trial[taken], trial_log[taken]
        chains.append(state.copy())

    chains: list[np.ndarray] = []
    for _ in range(-(-draws // (CHAINS * SWEEP))):
        trials = proposal.draw((SWEEP - 1) * CHAINS, rng)
        each = (np.split(x, SWEEP - 1) for x in (trials, log_density(trials)))
        for trial, trial_log in zip(*each, strict=True):
            step(trial, trial_log, proposal.log_density(state) - proposal.log_density(trial))
        trial = state + (proposal.draw(CHAINS, rng) - proposal.mean) * 2 / np.sqrt(len(peak))
        step(trial, log_density(trial), 0.0)
    return np.stack(chains, 1)
