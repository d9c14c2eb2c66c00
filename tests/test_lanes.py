"""Batches that are shared among threads."""

import threading

import numpy as np
import pytest
import torch

import dustgen
from dustgen.lanes import in_lanes

CPU = torch.device("cpu")


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert after == 3


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7])
def test_lanes_cover_the_batch_in_order(three_threads, count):
    x, seen = torch.arange(count), []

    def work(part, progress):
        seen.append(torch.get_num_threads())
        return x[part], x[part] ** 2

    same, squares = in_lanes(work, count, CPU, None)
    assert same.equal(x) and squares.equal(x**2)
    assert sum(seen) <= 3 and len(seen) >= min(count, 2)


def test_an_interruption_stops_every_lane(three_threads):
    has_begun = threading.Event()

    def work(part, progress):
        if part.start == 0:
            has_begun.wait()
            raise KeyboardInterrupt
        has_begun.set()
        while True:
            progress(0, 1)

    with pytest.raises(KeyboardInterrupt):
        in_lanes(work, 2, CPU, None)


def test_an_error_in_another_lane_reaches_the_caller(three_threads):
    def work(part, progress):
        return (torch.tensor([1 / (1 - part.start)]),)

    with pytest.raises(ZeroDivisionError):
        in_lanes(work, 2, CPU, None)


def test_realisations_in_lanes_are_those_of_one_thread(three_threads):
    model = dustgen.Model(dustgen.simulate(32, seed=0), iterations=3)
    together = model.sample(3, seed=1, batch=3).data
    torch.set_num_threads(1)
    in_turn = model.sample(3, seed=1, batch=1).data
    torch.set_num_threads(3)
    np.testing.assert_array_equal(together, in_turn)
