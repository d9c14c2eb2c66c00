"""L-BFGS for a batch of independent problems.

A step takes one evaluation, with no line search, and never waits for the device.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.memory import reused_memory
from dustgen.runtime import Progress
from dustgen.wph.operation import rough_gradients
from dustgen.wph.sums import inner

GROWTH, SHRINKAGE = 2.5, 0.4
"""A step is at most GROWTH times as long as the last, or SHRINKAGE times if that failed."""
ROUNDING = 1e-9
"""Losses are sums of squared relative errors, so one this small is already met."""
CHECK_EVERY = 5
"""The steps between two looks, on a GPU, at whether every problem is done."""
WARM_UP = 2
"""The steps that are taken before one is recorded as a CUDA graph."""


class Outcome(NamedTuple):
    """The best point of each problem, (n, variable), and its loss at the start and there."""

    point: Tensor
    initial: Tensor
    final: Tensor


@reused_memory()
@rough_gradients()
def descend(
    loss: Callable[[Tensor], Tensor],
    start: Tensor,
    iterations: int,
    *,
    history: int,
    tolerance: float = 0.0,
    enough: float = 0.0,
    replay: bool = False,
    progress: Progress | None = None,
) -> Outcome:
    """Minimise `loss`, from points (n, variable) to values (n,).

    Each problem stops on its own, once its loss is down to `enough` or to `tolerance` times its
    first value. `history` is the number of steps that are remembered. With `replay`, the step is
    recorded as a CUDA graph, which saves the launches that dominate small batches.
    """
    state = _LBFGS(loss, start, history, tolerance, enough)
    initial, step = state.value.clone(), state.step
    for iteration in range(iterations):
        if replay and iteration == WARM_UP:
            step = _recorded(state.step, start.device)
        elif iteration == iterations - 1 and not replay:
            step = state.finish
        step()
        if progress:
            progress(iteration + 1, iterations)
        is_time_to_look = not start.is_cuda or iteration % CHECK_EVERY == CHECK_EVERY - 1
        if is_time_to_look and (state.value <= state.goal).all():
            break
    stuck = (state.value >= initial) & (initial > state.goal) & (iterations >= 2 * CHECK_EVERY)
    if (stuck | ~state.value.isfinite()).any():
        raise DustgenError(
            f"the descent failed: its loss went from {initial.max():.3g} to "
            f"{state.value.max():.3g}. Look for extreme pixels or empty channels in the example "
            "with `dustgen inspect`, and mask them"
        )
    return Outcome(state.point, initial, state.value)


def _recorded(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        step()
    return graph.replay


class _LBFGS:
    """The compact form of Byrd, Nocedal & Schnabel (1994).

    With past steps S, changes of gradient Y and γ = s·y / y·y, the direction for a gradient g is

        −γ g + γ Y a − S b,   a = R⁻¹ Sᵀg,   b = R⁻ᵀ (D a + γ YᵀY a − γ Yᵀg),

    where R is the triangle of s_i·y_j, i no later than j, and D its diagonal. All updates are in
    place, so that a step can be replayed.

    Attributes
    ----------
    pairs, slot
        S and Y in a ring, (n, 2, history, variable), and the place of the next pair.
    inverse, curvatures, changes, scale
        R⁻¹, D, YᵀY and γ. A pair without positive curvature has a zero column, and so no effect.
    reach
        The longest step that may be tried.
    """

    def __init__(
        self,
        loss: Callable[[Tensor], Tensor],
        start: Tensor,
        history: int,
        tolerance: float,
        enough: float,
    ) -> None:
        count, size = start.shape
        self.loss, self.point = loss, start.clone()
        self.value, self.gradient = self._evaluate(self.point)
        self.goal = (tolerance * self.value).clamp_min(max(enough, ROUNDING))
        self.pairs = start.new_zeros(count, 2, history, size)
        self.inverse, self.changes = start.new_zeros(2, count, history, history)
        self.curvatures = start.new_zeros(count, history, 1)
        self.slot = torch.zeros(1, dtype=torch.long, device=start.device)
        self.scale = self.value / self.gradient.square().sum(1).clamp_min(1e-30)
        self.reach = torch.full_like(self.value, torch.inf)
        self.direction = -self.scale[:, None] * self.gradient

    def step(self) -> None:
        step, allowed = self._trial()
        value, gradient = self._evaluate(self.point + step)
        better = value < self.value
        # A failed step still tells the curvature, unless it went far astray.
        change = torch.where((value < 2 * self.value)[:, None], gradient - self.gradient, 0)
        taken = better[:, None].to(step.dtype)
        self.point.addcmul_(step, taken)
        self.gradient.addcmul_(change, taken)
        self.value.copy_(torch.where(better, value, self.value))
        self.reach.copy_(allowed * torch.where(better, GROWTH, SHRINKAGE))
        self.pairs.index_copy_(2, self.slot, torch.stack([step, change], 1)[:, :, None])
        products = inner(torch.stack([change, self.gradient], 1), self.pairs.flatten(1, 2)).mT
        with_steps, with_changes = products.chunk(2, 1)
        self._remember(with_steps[..., :1], with_changes[..., :1])
        self._aim(with_steps[..., 1:], with_changes[..., 1:])

    @torch.no_grad()
    def finish(self) -> None:
        """A last step, which needs no gradient."""
        point = self.point + self._trial()[0]
        value = self.loss(point)
        better = value < self.value
        self.point = point.where(better[:, None], self.point)
        self.value = value.where(better, self.value)

    def _trial(self) -> tuple[Tensor, Tensor]:
        """The next step to try, and its length."""
        length = self.direction.norm(dim=1).clamp_min(1e-30)
        allowed = length.minimum(self.reach) * (self.value > self.goal)
        return self.direction * (allowed / length)[:, None], allowed

    def _evaluate(self, point: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            value = self.loss(point)
            return value.detach(), torch.autograd.grad(value.sum(), point)[0].contiguous()

    def _remember(self, sy: Tensor, yy: Tensor) -> None:
        """Take in the newest pair, from the products of its y with every s and every y."""
        curvature, square = sy.index_select(1, self.slot), yy.index_select(1, self.slot)
        usable = curvature > 0
        self.inverse.index_fill_(1, self.slot, 0).index_fill_(2, self.slot, 0)
        column = (-self.inverse @ sy).index_fill_(1, self.slot, 1)
        self.inverse.index_copy_(2, self.slot, torch.where(usable, column / curvature, 0))
        self.changes.index_copy_(2, self.slot, yy).index_copy_(1, self.slot, yy.mT)
        self.curvatures.index_copy_(1, self.slot, curvature)
        self.scale.copy_(torch.where(usable[:, 0, 0], (curvature / square)[:, 0, 0], self.scale))
        self.slot.add_(1).remainder_(self.inverse.shape[1])

    def _aim(self, sg: Tensor, yg: Tensor) -> None:
        """Set the direction, from the products of the gradient with every s and every y."""
        scale = self.scale[:, None, None]
        a = self.inverse @ sg
        b = self.inverse.mT @ (self.curvatures * a + scale * (self.changes @ a - yg))
        combination = torch.cat([-b, scale * a], 1).mT @ self.pairs.flatten(1, 2)
        torch.addcmul(combination[:, 0], self.gradient, scale[:, 0], value=-1, out=self.direction)
