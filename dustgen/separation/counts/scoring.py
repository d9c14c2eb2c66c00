"""Fisher's method of scoring for one small problem, damped and within bounds.

It takes the steps of `dustgen.sky.least_squares`, whose batches would cost a lone problem twenty
times as much.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

MOST_STEPS = 500


class Point(NamedTuple):
    """Parameters, −2 ln L there, the Fisher matrix, and the gradient of ln L."""

    x: np.ndarray
    cost: float
    fisher: np.ndarray
    gradient: np.ndarray


def maximise(
    evaluate: Callable[[np.ndarray], Point],
    here: Point,
    lower: np.ndarray,
    upper: np.ndarray,
    tolerance: float,
) -> tuple[Point, bool]:
    """The best point, and whether a further step would lower the cost by under the `tolerance`."""
    damping = 1e-6
    for _ in range(MOST_STEPS):
        trial = _bounded_step(here, damping, lower, upper)
        move = trial - here.x
        expected_gain = move @ (2 * here.gradient - here.fisher @ move)
        if not expected_gain > tolerance:
            return here, bool(np.isfinite(expected_gain))
        there = evaluate(trial)
        gain_ratio = (here.cost - there.cost) / expected_gain
        if gain_ratio > 0:
            here = there
        # The damping eases where the quadratic predicted the gain well, and else it grows.
        if gain_ratio > 0.25:
            damping *= max(1 - (2 * min(gain_ratio, 1) - 1) ** 3, 0.1)
        else:
            damping = max(4 * damping, 1e-2)
    return here, False


def _bounded_step(here: Point, damping: float, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Where the damped Newton step leads, turning along each bound that it meets."""
    x, gradient, diagonal = here.x, here.gradient, here.fisher.diagonal()
    matrix = here.fisher + np.diag(damping * diagonal)
    # A parameter stays on a bound if the gradient pushes it outwards.
    moves = (diagonal > 0) & np.where(gradient > 0, x < upper, x > lower)
    while True:
        # A parameter that does not move has the equation 1 × step = 0.
        system = matrix if moves.all() else np.where(moves & moves[:, None], matrix, np.eye(len(x)))
        _, step, failed = dposv(system, gradient * moves)
        if failed:
            step = np.linalg.lstsq(system, gradient * moves)[0] * moves
        end = x + step
        if not ((end < lower) | (end > upper)).any():
            return end
        bound = np.where(step < 0, lower, upper)
        reach = np.where(step == 0, np.inf, (bound - x) / step)
        met = reach <= reach.min()
        step = step * reach.min()
        x = np.where(met, bound, (x + step).clip(lower, upper))
        gradient, moves = gradient - matrix @ step, moves & ~met
