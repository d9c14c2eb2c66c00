"""Sharing a batch of independent problems among the cores of a CPU.

torch splits each operation among its threads, which gains little on maps that fit in the cache, and
stalls when another program takes a core. Here each thread takes whole problems instead: a lane.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor

import torch
from torch import Tensor

from dustgen.runtime import Progress, computation

MOST_LANES = 4
"""Lanes take turns to run Python, so further cores serve better as threads within the lanes."""

Work = Callable[[slice, Progress | None], Sequence[Tensor]]
"""From a part of a batch, and a callback, to tensors whose first axis runs over that part."""


def lane_count(device: torch.device) -> int:
    """How many lanes a device has."""
    return min(torch.get_num_threads(), MOST_LANES) if device.type == "cpu" else 1


def in_lanes(
    work: Work, count: int, device: torch.device, progress: Progress | None
) -> Sequence[Tensor]:
    """The results of some `work` on a batch of `count` problems.

    The first lane runs in the calling thread, and reports the progress. If it fails or is
    interrupted, the others stop at their next report.
    """
    lanes, threads = min(count, lane_count(device)), torch.get_num_threads()
    if lanes == 1:
        return work(slice(0, count), progress)
    size = -(-count // lanes)
    first, *others = (slice(start, start + size) for start in range(0, count, size))
    threads_each = threads // (1 + len(others))
    is_over = threading.Event()

    def stop_if_over(done: float, total: float) -> None:
        if is_over.is_set():
            raise CancelledError

    def run(part: slice) -> Sequence[Tensor]:
        _set_own_threads(threads_each, threads)
        with computation():
            return work(part, stop_if_over)

    _set_own_threads(threads_each, threads)
    try:
        with ThreadPoolExecutor(len(others)) as pool:
            try:
                futures = [pool.submit(run, part) for part in others]
                results = [work(first, progress), *(future.result() for future in futures)]
            finally:
                is_over.set()
    finally:
        torch.set_num_threads(threads)
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _set_own_threads(count: int, usual: int) -> None:
    """Give this thread `count` of torch's threads, and leave the `usual` number to the host's.

    A thread takes its number for good at its first use of torch: the last that any thread has set.
    """
    torch.get_num_threads()
    torch.set_num_threads(count)
    other = threading.Thread(target=torch.set_num_threads, args=(usual,))
    other.start()
    other.join()
