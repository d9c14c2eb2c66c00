import numpy as np
import pytest
import torch
from scipy.optimize import rosen

from dustgen import DustgenError
from dustgen.synthesis.descent import descend


def rosenbrock(x):
    return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1)


def starts(n):
    return 0.3 * torch.randn(n, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_finds_the_known_minimum():
    outcome = descend(rosenbrock, starts(4), 120, history=6)
    assert np.allclose(outcome.initial, rosen(starts(4).T.numpy()))
    assert (outcome.point - 1).abs().max() < 1e-3


def test_problems_are_independent_and_stop_on_their_own():
    together = descend(rosenbrock, starts(4), 100, history=6, enough=0.5)
    alone = descend(rosenbrock, starts(4)[2:3], 100, history=6, enough=0.5)
    assert torch.allclose(together.point[2], alone.point[0], atol=1e-8)
    assert ((together.final <= 0.5) & (together.final > 0.05)).all()


def test_steps_back_from_where_the_loss_is_undefined():
    outcome = descend(lambda x: (x - x.log() + 50).sum(1), torch.full((1, 3), 2.0), 30, history=3)
    assert torch.allclose(outcome.point, torch.ones(3), atol=0.01)


@pytest.mark.parametrize(
    "loss", [lambda x: x.sum(1) * torch.nan, lambda x: 1 + x.sum(1) - x.sum(1).detach()]
)
def test_failure_is_an_error(loss):
    with pytest.raises(DustgenError, match="descent failed"):
        descend(loss, starts(2), 12, history=3)


def test_the_last_step_is_like_any_other():
    values = []

    def watched(x):
        values.append(rosenbrock(x).detach())
        return rosenbrock(x)

    descend(watched, starts(4), 12, history=4)
    for count in range(1, 12):
        outcome = descend(rosenbrock, starts(4), count, history=4)
        assert torch.equal(outcome.final, torch.stack(values[: count + 1]).amin(0))
        assert torch.allclose(outcome.final, rosenbrock(outcome.point))
