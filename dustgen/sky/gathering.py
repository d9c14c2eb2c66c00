"""Observed skies gathered into an `Observation`: in memory, or made as they are read."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from dustgen import io
from dustgen.errors import DustgenError
from dustgen.io.files import parse_path
from dustgen.io.output import PathLike
from dustgen.maps import LazyMaps, Maps
from dustgen.maps.summary import as_html
from dustgen.sky.band_noise import stated_noise
from dustgen.sky.bands import conversion
from dustgen.sky.components import COMPONENTS, SPECTRAL_UNITS
from dustgen.sky.instruments import Instrument
from dustgen.sky.provenance import FORMAT, recorded, with_recorded_noise
from dustgen.sky.settings import ObservationSettings
from dustgen.version import __version__

MOST_VALUES = 2**27
"""A larger observation is not held in memory, but made again whenever a part of it is read."""
MOST_KEPT = 2**28
"""Values of such a part that are kept, with its splits and truth."""

Skies = Iterator[dict[str, np.ndarray]]
"""Batches of the "data", the splits and the truth by name, (realisation, band, field, y, x)."""


class Observing(Protocol):
    """What the observers of flat maps and of the sphere share. `Observer` describes it."""

    template: Maps
    instrument: Instrument
    fields: tuple[str, ...]
    unit: str
    beam: float
    components: tuple[str, ...]
    defaults: dict[str, float | None]


@dataclass(frozen=True, repr=False)
class Observation:
    """Mock data, and the maps that went into them.

    Parameters
    ----------
    data
        What the instrument sees, which is NaN where it does not look. The instrument and the
        settings are in `data.provenance`.
    truth
        By name, each component's amplitude, in the unit and at the frequency that `separate` uses,
        and the spectral parameters that vary. The amplitudes have the dust's beam, and any pixel
        window that the data have.
    splits
        Maps of the same sky with independent noise, whose mean is `data`. One split gives none.
    hits
        The time spent on each pixel, which is 1 at the instrument's stated depth and 0 where
        nothing is observed; or None for even coverage.
    """

    data: Maps
    truth: dict[str, Maps]
    splits: tuple[Maps, ...] = ()
    hits: Maps | None = None

    def __repr__(self) -> str:
        return f"<Observation by {self.instrument.name}: {self.data}>"

    def _repr_html_(self) -> str:
        record = self.data.provenance["observation"]
        values = [f"{name} = {x:g}" for name, x in record["parameters"].items() if x is not None]
        rows = [("sky", ", ".join(record["components"])), ("parameters", ", ".join(values))]
        rows += [("splits", str(len(self.splits) or 1)), ("truth", ", ".join(self.truth) or "none")]
        return as_html(f"Observation by {self.instrument.name}", self.data, rows)

    @property
    def instrument(self) -> Instrument:
        """The channels that were observed."""
        return Instrument.from_record(self.data.provenance["observation"]["instrument"])

    @property
    def noise(self) -> np.ndarray:
        """The rms in a pixel, 1/f noise included, (band, field), in the unit of the data.

        It is that where the `hits` are 1. With a noise factor of 0 it is the instrument's own.
        """
        rms = stated_noise(self.data)
        if rms is not None:
            return rms.copy()
        levels = np.array(self.data.provenance["observation"]["noise_uK_RJ"])
        return levels * conversion(self.instrument.bands, "uK_RJ", str(self.data.units[0]))[:, None]

    def write(self, path: PathLike, overwrite: bool = False) -> None:
        """Write everything to one file.

        Its extras are named "truth_cmb", "split_1", "hits" and so on. The last split follows from
        the others and the data, and is not stored.

        Parameters
        ----------
        path
            A FITS or HDF5 file.
        overwrite
            Whether to replace a file that exists.
        """
        io.check_output(path, overwrite, io.RICH_SUFFIXES)
        extras = {f"split_{number}": maps for number, maps in enumerate(self.splits[:-1], 1)}
        extras |= {f"truth_{name}": maps for name, maps in self.truth.items()}
        extras |= {} if self.hits is None else {"hits": self.hits}
        io.write(self.data, path, overwrite, extras=extras)


def read_observation(path: PathLike) -> Observation:
    """Read a mock observation.

    Parameters
    ----------
    path
        A file that `dustgen observe` or `Observation.write` wrote.

    Returns
    -------
    Observation
        A large one is loaded only as it is used.
    """
    if parse_path(path).name is not None:
        raise DustgenError(f"{path} is a part of a file: read it with dustgen.read")
    data = io.read(path, keep_beams=True)
    if recorded(data) is None:
        raise DustgenError(f"{path} was not written by dustgen observe: read it with dustgen.read")
    extras = {name: x for name, x in io.read_extras(path).items() if isinstance(x, Maps)}
    hits = extras.pop("hits", None)
    splits = [extras.pop(name) for name in list(extras) if name.startswith("split_")]
    if splits:
        splits.append(last_split(data, splits))
    truth = {name.removeprefix("truth_"): maps for name, maps in extras.items()}
    return Observation(with_recorded_noise(data), truth, tuple(splits), hits)


def last_split(data: Maps, others: list[Maps]) -> Maps:
    """The split that makes `data` the mean of it and the others."""
    others = list(others)

    def load(start: int, stop: int) -> np.ndarray:
        mean = data[start:stop].data
        return mean + sum(mean - split[start:stop].data for split in others)

    if isinstance(data, LazyMaps):
        return LazyMaps(others[0][:0], len(data), load)
    return others[0].replace(data=load(0, len(data)))


def gathered(
    make: Callable[[range, bool], Skies],
    count: int,
    observer: Observing,
    record: dict[str, Any],
    seed: int,
    settings: ObservationSettings,
    hits: np.ndarray | None,
    depth: np.ndarray | None,
) -> Observation:
    """The observation of `count` skies. `make` gives those of some indices, and data if asked."""
    provenance = {"version": __version__, "seed": seed, "start": settings.start}
    data = with_recorded_noise(
        observer.template.replace(provenance=provenance | {"observation": record})
    )
    data = data.replace(noise=data.noise and replace(data.noise, depth=depth))
    split = data.replace(noise=data.noise and data.noise.scaled(math.sqrt(settings.splits)))

    copies = 1 if settings.splits == 1 else settings.splits + 1
    is_lazy = count > 1 and copies * count * math.prod(data.sizes[1:]) > MOST_VALUES
    latest = _Latest(make)
    made: dict[str, Maps] = {}
    for name, array in latest.skies(range(1 if is_lazy else count)).items():
        if _is_truth(name):
            maps = _truth(name, array, observer)
        else:
            maps = (data if name == "data" else split).replace(data=array)
        made[name] = LazyMaps(maps, count, partial(latest.load, name)) if is_lazy else maps

    splits = tuple(maps for name, maps in made.items() if name.startswith("split_"))
    truth = {name: maps for name, maps in made.items() if _is_truth(name) and settings.truth}
    return Observation(made["data"], truth, splits, None if hits is None else _hits(hits, observer))


class _Latest:
    """Keeps the skies that were made last, since their data, splits and truth are read in turn."""

    def __init__(self, make: Callable[[range, bool], Skies]) -> None:
        self._make = make
        self._indices = range(0)
        self._arrays: dict[str, np.ndarray] = {}
        self._values_per_sky = 0

    def skies(self, indices: range, with_data: bool = True) -> dict[str, np.ndarray]:
        self._indices, self._arrays = range(0), {}
        self._arrays = _joined(self._make(indices, with_data), len(indices))
        self._indices = indices
        if with_data:
            self._values_per_sky = sum(array[0].size for array in self._arrays.values())
        return self._arrays

    def load(self, name: str, start: int, stop: int) -> np.ndarray:
        indices, with_data = range(start, stop), not _is_truth(name)
        if len(indices) > 1 and len(indices) * self._values_per_sky > MOST_KEPT:
            batches = ({name: batch[name]} for batch in self._make(indices, with_data))
            return _joined(batches, len(indices))[name]
        if self._indices != indices or name not in self._arrays:
            self.skies(indices, with_data)
        return self._arrays[name].copy()


def _joined(batches: Skies, count: int) -> dict[str, np.ndarray]:
    """Batches of `count` skies in all, as one."""
    arrays: dict[str, np.ndarray] = {}
    done = 0
    for batch in batches:
        for name, maps in batch.items():
            if name not in arrays:
                arrays[name] = np.empty((count, *maps.shape[1:]), np.float32)
            arrays[name][done : done + len(maps)] = maps
        done += len(maps)
    return arrays


def record_of(
    observer: Observing,
    rms: np.ndarray,
    values: Mapping[str, float],
    settings: ObservationSettings,
    dust: dict[str, Any],
) -> dict[str, Any]:
    """What the provenance keeps of an observation, whose noise has some `rms`, (band, field)."""
    parameters = observer.defaults | dict(values)
    to_rj = conversion(observer.instrument.bands, observer.unit, "uK_RJ")
    return {
        "format": FORMAT,
        "instrument": observer.instrument.to_record(),
        "fields": list(observer.fields),
        "noise_uK_RJ": (rms * to_rj[:, None] * (parameters["noise"] or 1)).tolist(),
        "components": [*observer.components, "dust"],
        "parameters": parameters,
        "settings": settings.to_record(),
        "dust": dust,
    }


def _is_truth(name: str) -> bool:
    return name != "data" and not name.startswith("split_")


def _truth(name: str, array: np.ndarray, observer: Observing) -> Maps:
    """The maps of an amplitude, such as "dust", or of a spectral parameter, such as "dust.beta"."""
    owner, _, key = name.partition(".")
    part = COMPONENTS[owner]
    fields = (key,) if key else observer.fields
    unit = SPECTRAL_UNITS.get(key) if key else part.unit
    return observer.template.replace(
        data=array,
        fields=fields,
        units=(unit,) * len(fields),
        freqs=None if key or part.nu0 is None else (part.nu0,),
        beams=np.full((1, len(fields)), observer.beam),
        layout=("field",),
        provenance={},
    )


def _hits(hits: np.ndarray, observer: Observing) -> Maps:
    return observer.template.replace(
        data=hits[None, None, None].astype(np.float32),
        fields=("hits",),
        units=(None,),
        freqs=None,
        beams=None,
        layout=(),
        provenance={},
        notes=(),
    )
