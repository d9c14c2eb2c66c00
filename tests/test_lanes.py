"""Batches that are shared among threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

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


def test_realisations_do_not_depend_on_what_the_model_did_before(three_threads, tmp_path):
    example = dustgen.simulate(64, seed=0)
    fresh, saved, used = (dustgen.Model(example, iterations=2) for _ in range(3))
    saved.save(tmp_path / "model.h5")
    used.sample(seed=1)
    expected = fresh.sample(3, seed=1).data
    for model in (saved, used, dustgen.Model.load(tmp_path / "model.h5")):
        np.testing.assert_array_equal(model.sample(3, seed=1).data, expected)


def test_a_thread_that_the_host_starts_meanwhile_has_all_its_threads(three_threads):
    all_have_begun = threading.Barrier(3)

    def work(part, progress):
        all_have_begun.wait()
        with ThreadPoolExecutor(1) as host:
            theirs = host.submit(torch.get_num_threads).result()
        return (torch.tensor([[torch.get_num_threads(), theirs]]),)

    assert in_lanes(work, 3, CPU, None)[0].tolist() == [[1, 3]] * 3


def test_two_threads_of_the_host_can_draw_from_one_model(three_threads):
    model = dustgen.Model(dustgen.simulate(32, seed=0), iterations=2)

    def draw(size):
        return model.sample(3, seed=1, size=size).data

    with ThreadPoolExecutor(2) as host:
        together = list(host.map(draw, (32, 24)))
    for size, maps in zip((32, 24), together, strict=True):
        np.testing.assert_array_equal(maps, draw(size))
