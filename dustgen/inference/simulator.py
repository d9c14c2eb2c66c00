"""From parameters to observed maps or their summaries, in the form that the sbi package takes."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Independent, Uniform

from dustgen.errors import DustgenError, whole_number
from dustgen.galaxy import PARAMETERS, Galaxy
from dustgen.inference.dataset import Realisations
from dustgen.inference.galaxy_patches import GalaxyPatches
from dustgen.inference.observed import as_simulated
from dustgen.inference.summaries import SUMMARIES, Summary
from dustgen.inference.survey_skies import SurveySkies
from dustgen.inference.symmetry import augment
from dustgen.io.output import PathLike
from dustgen.maps import Maps
from dustgen.maps.base import check_memory
from dustgen.maps.core import real_values
from dustgen.runtime import Progress, computation, free_memory, generator, pick_device, pick_seed
from dustgen.sky.observer import Observer
from dustgen.sky.parameters import parameter_unit
from dustgen.survey.entry import GAUSSIAN

MOST_SIMULATIONS = 10**8
MOST_CACHED = 2**30
"""Bytes of dust realisations that a simulator keeps on its device."""

CHOICE, AUGMENTATION, SKY = 0, 1, 2
"""The last part of the key of each random stream of a batch."""
PRIOR = 2
"""That of the stream which draws parameters."""


class Simulator:
    """A function from parameters to data: random dust, CMB and noise, seen by an instrument.

    Parameters
    ----------
    dust
        The realisations to draw from, with replacement. Or `GalaxyPatches`, or a `Galaxy` for its
        default ones: the Galaxy's parameters can then have priors too, and cost no descent. Or
        `SurveySkies`, for a footprint on the sphere; HEALPix maps and "gaussian" stand for theirs.
    instrument
        As for `dustgen.observe`.
    parameters
        The bounds of the uniform prior on each parameter, in order, such as
        {"r": (0, 0.1), "dust": (0.5, 2)}. That on r may reach below 0, where the tensor modes take
        power from the lensing B modes.
    fixed
        Values for other parameters. `simulator.observer.defaults` lists them all.
    components
        What the sky holds besides dust.
    fields
        The fields to observe; by default those of the dust.
    summary
        "maps" for data (n, band, field, y, x) in µK_CMB. For data (n, feature): "spectra", "fit",
        "wph", "scattering", a function such as `cross_spectra`, or a list of these.
    device
        Where to compute: "auto", "cpu" or "cuda".

    Attributes
    ----------
    names
        The parameters, in order.
    prior
        Their prior, as a torch distribution on the CPU.
    observer
        The `dustgen.sky.Observer` or `dustgen.survey.SphereObserver` that makes the maps.
    """

    @computation()
    def __init__(
        self,
        dust: Realisations | GalaxyPatches | SurveySkies | Galaxy | Maps | PathLike,
        instrument: Any,
        parameters: Mapping[str, tuple[float, float]],
        *,
        fixed: Mapping[str, float] | None = None,
        components: Sequence[str] = ("cmb",),
        fields: Sequence[str] | None = None,
        summary: str | Summary | Sequence[str | Summary] = "spectra",
        device: str | torch.device = "auto",
    ) -> None:
        self.device = pick_device(device)
        self.names = tuple(parameters)
        self.fixed = dict(fixed or {})
        both = self.fixed.keys() & parameters.keys()
        if both:
            raise DustgenError(f"{min(both)} is both fixed and a parameter: keep one")
        low, high = _bounds(parameters)
        self.prior = Independent(Uniform(low, high, validate_args=False), 1)
        self._summaries = _summaries(summary)
        self.dust = _source(dust)
        extremes = self._rows(torch.stack([low, high]))
        self.observer: Any
        if isinstance(self.dust, SurveySkies):
            self.observer = self.dust.observer(instrument, components, fields, extremes)
            first = self.dust.observed(self.observer, [0], extremes[:1], key=(0,))
            self._valid = first.isfinite().flatten(0, 2).all(0).numpy()
        else:
            if isinstance(self.dust, GalaxyPatches):
                for row in extremes:
                    self.dust.check(row)
            self.observer = Observer(
                self.dust.maps, instrument, components, fields=fields, device=self.device
            )
            self._valid = self.dust.maps[0].valid
        self._cache: dict[int, tuple[Tensor, ...]] = {}
        # sbi hides a simulator's errors when it tries it, so mistakes must show here.
        trial = self._simulate(torch.stack([low, high]), key=(0,))
        self._row_shape = tuple(trial.shape[1:])

    @computation()
    def __call__(
        self, theta: ArrayLike, seed: int | None = None, *, progress: Progress | None = None
    ) -> Tensor:
        """Simulate one sky for each row of parameters.

        Parameters
        ----------
        theta
            Rows (n, parameter) in the order of `names`, or one row (parameter,).
        seed
            Without one, it comes from torch's default generator, which sbi seeds. The skies also
            depend on `theta`, so two workers that are dealt one seed do not repeat each other.
        progress
            Called with the number of simulations that are done, and the total.

        Returns
        -------
        Tensor
            (n, ...) as `summary` says, or (...) for one row, in float32 on the CPU.
        """
        rows = self._checked_rows(theta)
        seed = int(torch.randint(2**62, ())) if seed is None else pick_seed(seed)
        digest = int.from_bytes(hashlib.sha256(rows.numpy().tobytes()).digest()[:8])
        table = rows.reshape(-1, len(self.names))

        parts, done = [], 0
        for number, batch in enumerate(table.split(self._batch_size())):
            parts.append(self._simulate(batch, key=(seed, digest, number)).cpu())
            done += len(batch)
            if progress:
                progress(done, len(table))
        return torch.cat(parts) if rows.ndim == 2 else parts[0][0]

    @computation()
    def sample(
        self, n: int, seed: int | None = None, *, progress: Progress | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw parameters from the prior and simulate them, as `append_simulations` takes them.

        Parameters
        ----------
        n
            The number of simulations.
        seed
            Without one, a fresh one is drawn.
        progress
            Called with the number of simulations that are done, and the total.

        Returns
        -------
        theta : Tensor
            (n, parameter).
        data : Tensor
            (n, ...), as `summary` says.
        """
        self._check_size(whole_number("the number of simulations", n, 1))
        seed = pick_seed(seed)
        box = self.prior.base_dist
        shares = torch.rand(n, len(self.names), generator=generator(seed, PRIOR))
        theta = torch.lerp(box.low, box.high, shares)
        return theta, self(theta, seed, progress=progress)

    @computation()
    def summarise(self, observed: Maps) -> Tensor:
        """Turn an observation into data like the simulator's.

        Parameters
        ----------
        observed
            Maps on the simulator's pixels and at its beams, in any unit of brightness. Its bands
            and fields are picked from theirs. They may be stored mirrored or rotated.

        Returns
        -------
        Tensor
            (realisation, ...) as `summary` says, in float32 on the CPU.
        """
        maps = as_simulated(observed, self.observer, self._valid)
        return self._summarise(torch.tensor(maps, dtype=torch.float32, device=self.device)).cpu()

    def _checked_rows(self, theta: Any) -> Tensor:
        """Parameters as bare numbers. A Quantity must suit every parameter that it stands for."""
        self._check_size(math.prod(getattr(theta, "shape", ())[:-1]))
        units = {parameter_unit(name) for name in self.names}
        unit = units.pop() if len(units) == 1 else ""
        rows = torch.from_numpy(real_values(theta, unit)).float()
        if rows.ndim not in (1, 2) or rows.shape[-1] != len(self.names) or not len(rows):
            raise DustgenError(
                f"the parameters have shape {tuple(rows.shape)}: "
                f"give rows of {', '.join(self.names)}"
            )
        if not rows.isfinite().all():
            raise DustgenError("some parameters are masked or not finite: leave those rows out")
        return rows

    def _check_size(self, count: int) -> None:
        """Refuse more simulations than can be held."""
        whole_number("the number of simulations", count, 0, MOST_SIMULATIONS)
        # The batches and the whole briefly coexist, in float32.
        remedy = "simulate fewer at a time, or summarise them"
        check_memory((count, *self._row_shape), 2 * 4, remedy)

    def _batch_size(self) -> int:
        values = math.prod(self.observer.template.sizes[1:])
        if not isinstance(self.dust, SurveySkies):
            values += math.prod(self.dust.maps.sizes[1:])
        budget = 2**21 if self.device.type == "cpu" else 2**25
        return max(1, budget // values)

    def _rows(self, theta: Tensor) -> list[dict[str, float]]:
        """The parameters of each simulation by name, with the fixed ones."""
        return [self.fixed | dict(zip(self.names, _numbers(row), strict=True)) for row in theta]

    def _simulate(self, theta: Tensor, key: tuple[int, ...]) -> Tensor:
        """The data of one batch, from random streams that start with a key."""
        indices = torch.randint(len(self.dust), (len(theta),), generator=generator(*key, CHOICE))
        if isinstance(self.dust, SurveySkies):
            data = self.dust.observed(self.observer, indices.tolist(), self._rows(theta), key)
            return self._summarise(data)
        values = self.fixed | dict(zip(self.names, theta.to(self.device).T, strict=True))
        spectral: Tensor | None
        if isinstance(self.dust, GalaxyPatches):
            rows = self._rows(theta)
            changes = [{name: row[name] for name in row.keys() & PARAMETERS} for row in rows]
            dust, spectral = (x.to(self.device) for x in self.dust.at(indices.tolist(), changes))
            values = {name: value for name, value in values.items() if name not in PARAMETERS}
        else:
            dust, spectral = self._augmented(self.dust, indices.tolist(), key)
        stream = generator(*key, SKY, device=self.device)
        return self._summarise(self.observer(dust, values, stream, spectral))

    def _augmented(
        self, source: Realisations, indices: list[int], key: tuple[int, ...]
    ) -> tuple[Tensor, Tensor | None]:
        """Some realisations under random symmetries, and any maps of their β and T."""
        dust, *spectral = self._fetch(source, indices)

        def moved(maps: Tensor, fields: Sequence[str]) -> Tensor:
            # The stream starts afresh, so that the maps of β and T move as their dust does.
            stream = generator(*key, AUGMENTATION)
            return augment(maps, fields, source.symmetries, stream, source.maps.handedness)

        beta_and_t = moved(spectral[0], ("beta", "T")) if spectral else None
        return moved(dust, source.maps.fields), beta_and_t

    def _summarise(self, data: Tensor) -> Tensor:
        if not self._summaries:
            return data.nan_to_num(0.0)
        features = [summary(data, self.observer).flatten(1).float() for summary in self._summaries]
        return torch.cat(features, 1)

    def _fetch(self, source: Realisations, indices: list[int]) -> list[Tensor]:
        """Some realisations on the device, and their maps of β and T if no parameter sets those.

        Reading and fitting cost more than the rest of a simulation, so the results are kept while
        there is room.
        """
        fresh: dict[int, tuple[Tensor, ...]] = {}
        missing = sorted(set(indices) - self._cache.keys())
        if missing:
            dust = source.load(missing).to(self.device)
            stacks = [dust]
            spectrum_is_free = {"dust.beta", "dust.temperature"} & set(self.names)
            if source.maps.sizes[1] > 1 and not spectrum_is_free:
                stacks.append(self.observer.spectral_maps(dust, self.fixed))
            fresh = dict(zip(missing, zip(*stacks, strict=True), strict=True))

            needed = (len(self._cache) + len(missing)) * dust[0].nbytes
            if needed < min(MOST_CACHED, free_memory(self.device) / 8):
                self._cache |= fresh
        items = [fresh.get(index) or self._cache[index] for index in indices]
        return [torch.stack(maps) for maps in zip(*items, strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        """The cache is not sent to workers."""
        return vars(self) | {"_cache": {}}


def _source(dust: Any) -> Realisations | GalaxyPatches | SurveySkies:
    """What the `dust` of a simulator stands for."""
    if isinstance(dust, GalaxyPatches | SurveySkies):
        return dust
    if isinstance(dust, Galaxy):
        return GalaxyPatches(dust)
    if isinstance(dust, str) and dust == GAUSSIAN:
        return SurveySkies(dust)
    source = dust if isinstance(dust, Realisations) else Realisations(dust)
    if not source.maps.healpix:
        return source
    is_whole = len(source) == len(source.maps)
    return SurveySkies(source.maps if is_whole else source.maps[list(source.indices)])


def _numbers(row: Tensor) -> list[float]:
    """Single-precision values as their shortest decimals, so that one on a limit stays on it."""
    return [float(str(value)) for value in row.numpy()]


def _bounds(parameters: Mapping[str, tuple[float, float]]) -> tuple[Tensor, Tensor]:
    """The lower bound of every parameter, and the upper."""
    if not parameters:
        raise DustgenError('there are no parameters: give their bounds, as in {"r": (0, 0.1)}')
    table = []
    for name, given in parameters.items():
        bounds = real_values(given, parameter_unit(name))
        if bounds.shape != (2,) or not bounds[0] < bounds[1]:
            raise DustgenError(
                f"the prior on {name} is {given}: give its lower and upper bounds, or put it in "
                "`fixed`"
            )
        table.append(bounds)
    low, high = torch.tensor(np.array(table), dtype=torch.float32).T
    return low, high


def _summaries(wanted: str | Summary | Sequence[str | Summary]) -> list[Summary]:
    """The functions that `summary` stands for. There are none for "maps"."""
    if wanted == "maps":
        return []
    items = [wanted] if isinstance(wanted, str) or callable(wanted) else list(wanted)
    if not items or not all(callable(item) or item in SUMMARIES for item in items):
        raise DustgenError(
            f"unknown summary {wanted!r}: use maps, or any of {', '.join(SUMMARIES)}, or a function"
        )
    return [SUMMARIES[item] if isinstance(item, str) else item for item in items]
