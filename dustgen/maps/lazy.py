"""A set of realisations that stays where it is until a part of it is asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dustgen.maps.base import check_memory
from dustgen.maps.core import Maps, realisation_numbers


class LazyMaps(Maps):
    """`Maps` that are loaded or made only when they are asked for.

    Indexing and `blocks` load only what they return. `data` loads everything.

    Parameters
    ----------
    template
        Maps with the same bands, fields, grid, type and other attributes.
    count
        The number of realisations.
    load
        `load(start, stop)` gives the `data` of those from `start` to before `stop`.
    """

    def __init__(self, template: Maps, count: int, load: Callable[[int, int], np.ndarray]) -> None:
        values = ("data", "_original", "_checksums")
        vars(self).update({name: x for name, x in vars(template).items() if name not in values})
        self._sizes = (count, *template.sizes[1:])
        self._dtype = template.data.dtype
        self._load = load

    @property
    def sizes(self) -> tuple[int, ...]:
        return self._sizes

    @property
    def data(self) -> np.ndarray:  # type: ignore[override]
        return self[:].data

    def _checksums_now(self) -> np.ndarray:
        """None is needed, since values that are not held cannot be edited."""
        return np.empty(0)

    def replace(self, **changes: Any) -> Maps:  # type: ignore[override]
        """As `Maps.replace`. The copy is lazy too, unless `data` is among the `changes`."""
        if "data" not in changes:
            return super().replace(**changes)
        loaded = Maps.__new__(Maps)
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        vars(loaded).update(public)
        loaded.data = np.empty((0, *self.sizes[1:]))
        return loaded.replace(**changes)

    def __getitem__(self, index: Any) -> Maps:
        runs = _runs(index, len(self))
        count = sum(map(len, runs))
        sizes = (count, *self.sizes[1:])
        check_memory(sizes, self._dtype.itemsize, "go through them with .blocks()")
        parts = [self._load(run.start, run.stop) for run in runs if run]
        if not parts:
            return self.replace(data=np.empty(sizes, self._dtype))
        data = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return self.replace(data=data, original=self.original and self.original[index])


def _runs(index: Any, count: int) -> list[range]:
    """The runs of consecutive realisations that a NumPy index picks from `count`."""
    if isinstance(index, slice):
        chosen = range(count)[index]
        return [chosen] if chosen.step == 1 else [range(i, i + 1) for i in chosen]
    numbers = realisation_numbers(index, count)
    breaks = np.flatnonzero(np.diff(numbers) != 1) + 1
    return [range(run[0], run[-1] + 1) for run in np.split(numbers, breaks) if run.size]
