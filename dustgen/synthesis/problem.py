"""What the descent is asked to do."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dustgen.runtime import Progress
from dustgen.synthesis.descent import descend
from dustgen.synthesis.objective import ScatteringObjective
from dustgen.synthesis.paper import PaperObjective

Objective = ScatteringObjective | PaperObjective


class Problem(NamedTuple):
    """From variables (n, variable) that start at zero: their statistics, the target for those, and their maps."""

    statistics: Callable[[Tensor], Tensor]
    target: Tensor
    maps: Callable[[Tensor], Tensor]


def solve(
    objective: Objective,
    problem: Problem,
    iterations: int,
    *,
    enough: float = 0.0,
    replay: bool = False,
    progress: Progress | None = None,
) -> tuple[Tensor, Tensor]:
    """The maps that the descent ends on, and their losses (n, 2) before and after it."""
    outcome = descend(
        lambda u: objective.loss(problem.statistics(u), problem.target),
        problem.target.new_zeros(len(problem.target), objective.variables),
        iterations,
        history=objective.history,
        tolerance=objective.tolerance,
        enough=enough,
        replay=replay,
        progress=progress,
    )
    return problem.maps(outcome.point), torch.stack([outcome.initial, outcome.final], 1)
