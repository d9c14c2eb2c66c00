"""What a realisation costs, and how many to make at once."""

import math
from typing import NamedTuple

import torch

from dustgen.errors import DustgenError, whole_number
from dustgen.lanes import lane_count
from dustgen.maps import Maps
from dustgen.memory import available_to_job
from dustgen.runtime import free_memory, pick_device
from dustgen.synthesis.settings import ITERATIONS
from dustgen.wph.wavelets import Shape

BYTES_PER_VALUE = {"default": 650, "gaussian": 1200, "paper": 7000}
"""Peak memory for each pixel of each channel."""
SECONDS_PER_VALUE = {"default": 5.5e-7, "gaussian": 2.4e-7, "paper": 3.9e-6}
"""One iteration for each pixel of each channel, on two CPU cores."""
GPU_GAIN = 100
"""How many times faster a data-centre GPU is."""
BATCH_VALUES = {"cpu": 3 * 2**16, "cuda": 3 * 2**23}
"""A batch fills the cache of a CPU, or all the cores of a GPU. More gains nothing."""
LANE_VALUES = 3 * 2**18
"""Realisations up to this size are drawn side by side, each on its own share of a CPU's cores."""
MOST_IN_BATCH = 8192
WORKER_BYTES = 250 * 10**6
"""What a process takes before it has any work."""
REPLAY_VALUES = 3 * 2**21
"""Under this many values a GPU mostly waits for launches, so a CUDA graph replays the steps."""


class Cost(NamedTuple):
    """A rough estimate for one realisation of some number of `values`. `memory` is in bytes."""

    seconds: float
    memory: int
    values: int
    device: torch.device

    def __str__(self) -> str:
        where = "a data-centre GPU" if self.device.type == "cuda" else "two CPU cores"
        return (
            f"about {self.seconds:.2g} s on {where} and {self.memory / 1e9:.2g} GB for each "
            "realisation"
        )


def estimate(
    model: str, channels: int, shape: Shape, iterations: int, device: torch.device
) -> Cost:
    """The time and memory of one realisation in a batch."""
    values = channels * math.prod(shape)
    seconds = (iterations + 2) * values * SECONDS_PER_VALUE[model]
    if device.type == "cuda":
        seconds /= GPU_GAIN
    return Cost(seconds, values * (BYTES_PER_VALUE[model] + 6 * channels), values, device)


def estimate_cost(example: Maps, device: str | torch.device = "auto") -> Cost:
    """The time and memory of one realisation at default settings, without measuring the example.

    Parameters
    ----------
    example
        Flat maps, of which only the size counts.
    device
        Where it would be drawn.

    Returns
    -------
    Cost
        With `seconds`, and `memory` in bytes.
    """
    channels = math.prod(example.sizes[1:3])
    iterations = ITERATIONS["default"][example.sizes[1] > 1]
    return estimate("default", channels, example.shape, iterations, pick_device(device))


def check_room(cost: Cost) -> None:
    """Refuse work that cannot fit in memory."""
    if cost.memory > (free := free_memory(cost.device)):
        raise DustgenError(
            f"one realisation needs about {cost.memory / 1e9:.3g} GB, and the {cost.device.type} "
            f"has {free / 1e9:.3g} GB free: use a smaller map, a smaller --size or fewer bands"
        )


def has_room(cost: Cost, batch: int) -> bool:
    """Whether a batch may be tried. On a GPU any may, since one that fails is halved."""
    return (
        batch == 1 or cost.device.type == "cuda" or batch * cost.memory <= free_memory(cost.device)
    )


def checked_batch(cost: Cost, batch: int | None, n: int = MOST_IN_BATCH) -> int:
    """The batch for `n` realisations: by default `batch_size`, and never one that cannot fit."""
    if batch is None:
        return batch_size(cost)
    batch = min(n, whole_number("batch", batch, 1, MOST_IN_BATCH))
    if not has_room(cost, batch):
        raise DustgenError(
            f"a batch of {batch} needs about {batch * cost.memory / 1e9:.3g} GB of memory, and "
            f"{free_memory(cost.device) / 1e9:.3g} GB is free: give a smaller batch, or none"
        )
    return batch


def check_workers(cost: Cost, batch: int, workers: int) -> None:
    """Refuse more CPU workers than this machine has memory for."""
    needed, free = workers * (WORKER_BYTES + batch * cost.memory), available_to_job()
    if cost.device.type == "cpu" and needed > free:
        raise DustgenError(
            f"{workers} workers need about {needed / 1e9:.3g} GB of memory, and "
            f"{free / 1e9:.3g} GB is free: give fewer workers"
        )


def batch_size(cost: Cost) -> int:
    """How many realisations to make at once."""
    lanes = lane_count(cost.device) if cost.values <= LANE_VALUES else 1
    useful = lanes * max(1, BATCH_VALUES[cost.device.type] // cost.values)
    affordable = int(0.7 * free_memory(cost.device)) // cost.memory
    return max(1, min(useful, affordable, MOST_IN_BATCH))


def worth_replaying(cost: Cost, batch: int) -> bool:
    """Whether a batch gains from a CUDA graph, and has room for a second copy of its memory."""
    small = cost.device.type == "cuda" and batch * cost.values <= REPLAY_VALUES
    return small and 3 * batch * cost.memory < free_memory(cost.device)
