"""A generative model: one example and its settings."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps import Maps
from dustgen.maps.domain import Domain
from dustgen.maps.lazy import check_memory
from dustgen.runtime import Progress, generator, pick_device, pick_seed
from dustgen.sky.continuation import continue_spectrum
from dustgen.stats.bootstrap import bootstrap_weights
from dustgen.stats.scales import resolved_scales
from dustgen.synthesis import cost
from dustgen.synthesis.channels import Channels
from dustgen.synthesis.descent import Outcome, descend
from dustgen.synthesis.objective import Emphasis, ScatteringObjective
from dustgen.synthesis.paper import PaperObjective
from dustgen.synthesis.settings import SIDES, checked, whole_number
from dustgen.version import __version__
from dustgen.wph.labels import CLASSES
from dustgen.wph.wavelets import octave_count

ITERATIONS = 50
PAPER_ITERATIONS = 100
"""The paper takes twice as many for several bands."""
START, BOOTSTRAP = 0, 1
"""The random streams of a realisation."""


class Model:
    """Measures one example, and draws realisations with its statistics.

    Parameters
    ----------
    example
        One realisation of flat maps.
    model
        "default"; "paper" for the published model; "gaussian" for its baseline.
    scatter
        "natural" makes realisations differ as independent skies would, and "none" gives each the example's own
        statistics. The default model has the first, and the others the second.
    iterations
        The most steps that a descent takes.
    size
        One side or (height, width), in the example's pixels.
    out_freqs, beta, temperature
        Bands to continue each pixel's spectrum to. A one-band example needs β and T (K).
    lmin, lmax
        The multipoles to model; by default all that the example resolves.
    J, L
        The numbers of wavelet octaves and directions.
    emphasis
        Weights of the default model's statistics, by the names in `Emphasis`.
    """

    def __init__(
        self,
        example: Maps,
        *,
        model: str = "default",
        scatter: str | None = None,
        iterations: int | None = None,
        size: int | str | tuple[int, int] | None = None,
        out_freqs: Any = None,
        beta: float | None = None,
        temperature: float | None = None,
        lmin: float | None = None,
        lmax: float | None = None,
        J: int | None = None,
        L: int = 4,
        emphasis: Mapping[str, float] | None = None,
        device: str | torch.device = "auto",
    ) -> None:
        self.example, self.device = checked_example(example), pick_device(device)
        settings = {"model": model, "scatter": scatter, "iterations": iterations, "size": size, "J": J, "L": L}
        settings |= {"out_freqs": out_freqs, "beta": beta, "temperature": temperature, "lmin": lmin, "lmax": lmax}
        self.settings = _with_defaults(checked(settings | {"emphasis": emphasis}), example)
        self.shape: tuple[int, int] = tuple(self.settings["size"] or example.shape)  # type: ignore[assignment]
        self._continued(example.replace(data=example.data[..., :: example.shape[0] // 8, :: example.shape[1] // 8]))
        self._values = math.prod((*example.sizes[1:3], *self.shape))
        self.cost = estimate_cost(example, self.settings, self.device)
        cost.check_fits(self.cost)
        self.domain = Domain.of(example, self.device)
        self.scales = resolved_scales(example, lmin, lmax, domain=self.domain)
        self.channels = Channels(example, self.domain)
        self.objective = self._objective()
        self._digest = example.digest()

    def describe(self) -> list[tuple[str, str]]:
        """What is modelled and how, as pairs of a heading and a line."""
        settings, first = self.settings, self.channels.stretches[0]
        stretches = [f"{name}: {s}" for name, s in zip(self.example.fields, first, strict=True) if s.reason != "signed"]
        rows = [
            ("edges", "periodic" if self.domain.periodic else "open"),
            ("scales", str(self.scales)),
            ("transform", "; ".join(stretches)),
            ("channels", ", ".join(self.channels.names)),
            ("model", f"{settings['model']}, scatter {settings['scatter']}, {settings['iterations']} iterations"),
        ]
        return [row for row in rows if row[1]]

    def batch_size(self) -> int:
        """How many realisations are made at once."""
        return cost.batch_size(self.cost, self._values)

    def sample(
        self,
        n: int = 1,
        seed: int | None = None,
        *,
        start: int = 0,
        batch: int | None = None,
        progress: Progress | None = None,
    ) -> Maps:
        """Realisations `start` to `start + n`, periodic, in the example's fields and units.

        Each depends only on the model, the seed and its number. The provenance has the seed, and the mean loss before
        and after the descent. If a GPU runs out of memory, the batch is halved.
        """
        n, start, seed = whole_number("n", n, 1), whole_number("start", start, 0), pick_seed(seed)
        batch = self.batch_size() if batch is None else whole_number("batch", batch, 1)
        sizes = (n, *self.example.sizes[1:3], *self.shape)
        check_memory(sizes, self.example.data.itemsize, "write them to a folder, or draw them in parts with start=")
        data, losses, done = np.empty(sizes, self.example.data.dtype), np.empty((n, 2)), 0
        while done < n:
            part = slice(done, min(done + batch, n))
            try:
                maps, outcome = self._draw(seed, range(start, start + n)[part], _share(progress, part, n))
            except torch.OutOfMemoryError:
                if batch == 1:
                    raise DustgenError("the GPU has no room for one realisation: use --device cpu") from None
                batch = (part.stop - part.start) // 2 or 1
                continue
            self.channels.store(maps, data[part])
            losses[part], done = torch.stack([outcome.initial, outcome.final], 1).cpu().numpy(), part.stop
        provenance = {"version": __version__, "seed": seed, "start": start, "settings": self.settings}
        provenance |= {"example_hash": self._digest, "loss": losses.mean(0).tolist()}
        return self._continued(self.example.replace(data=data, periodic=True, provenance=provenance, notes=()))

    def _objective(self) -> ScatteringObjective | PaperObjective:
        settings = self.settings
        side = min(*self.shape, *self.domain.extent)
        J = octave_count((side, side) if side < min(self.example.shape) else self.example.shape, settings["J"])
        common = (self.channels, self.domain, self.scales, self.shape)
        if settings["model"] == "default":
            emphasis = Emphasis(**settings["emphasis"] or {})
            return ScatteringObjective(*common, settings["J"] or max(1, J - 1), settings["L"], emphasis)
        return PaperObjective(*common, J, settings["L"], CLASSES if settings["model"] == "paper" else ["S11"])

    def _draw(self, seed: int, numbers: range, progress: Progress | None) -> tuple[Tensor, Outcome]:
        objective = self.objective
        noise = [torch.randn(objective.count, *self.shape, generator=generator(seed, i, START)) for i in numbers]
        target = self._targets(seed, numbers)
        origin = objective.start(torch.stack([values.to(self.device) for values in noise]), target)
        small = self.device.type == "cuda" and len(numbers) * self._values <= cost.REPLAY_VALUES
        outcome = descend(
            lambda u: objective.loss(objective.measure(origin + objective.step(u)), target),
            origin.new_zeros(len(numbers), objective.variables),
            self.settings["iterations"],
            history=objective.history,
            tolerance=objective.tolerance,
            replay=small and self.settings["model"] == "default",
            progress=progress,
        )
        return self.channels.inverse(origin + objective.step(outcome.point)), outcome

    def _targets(self, seed: int, numbers: range) -> Tensor:
        """The statistics of each realisation. Maps larger than the example scatter less."""
        target = self.objective.target
        if self.settings["scatter"] == "none":
            return target.expand(len(numbers), -1)
        streams = (generator(seed, i, BOOTSTRAP) for i in numbers)
        draws = torch.cat([bootstrap_weights(self.domain.shape, stream, device=self.device) for stream in streams])
        share = min(1.0, math.sqrt(self.domain.area / math.prod(self.shape)))
        return self.objective.resample(1 + share * (draws - 1))

    def _continued(self, maps: Maps) -> Maps:
        freqs, beta, temperature = (self.settings[name] for name in ("out_freqs", "beta", "temperature"))
        if freqs is None and (beta, temperature) != (None, None):
            raise DustgenError("beta and temperature only set the spectrum at other bands: give --out-freqs too")
        if freqs is None:
            return maps
        return continue_spectrum(maps, freqs, beta=beta, temperature=temperature, device=self.device)


def checked_example(example: Maps) -> Maps:
    """Flat maps of one sky, large enough to measure."""
    if not isinstance(example, Maps):
        raise DustgenError(f"the example is a {type(example).__name__}: wrap it, as in dustgen.Maps(array, fields=...)")
    if example.healpix:
        raise DustgenError("the example is a whole sphere: cut a flat patch with --patch LON,LAT,SIZE")
    if len(example) != 1:
        raise DustgenError(f"the example holds {len(example)} realisations: give one, such as maps[0]")
    if example.convention == "unstated":
        raise DustgenError("the convention of the example's Q and U is unknown: give --convention iau or cosmo")
    if min(example.shape) < SIDES[0] or example.valid.sum() < SIDES[0] ** 2:
        height, width = example.shape
        raise DustgenError(f"the example is {height}×{width} with {example.valid.sum()} valid pixels: 8×8 is the least")
    return example


def estimate_cost(
    example: Maps, settings: Mapping[str, Any] | None = None, device: str | torch.device = "auto"
) -> cost.Cost:
    """The time and memory of one realisation, without measuring the example."""
    settings = _with_defaults({"model": "default", **(settings or {})}, example)
    shape = max(example.shape, tuple(settings.get("size") or example.shape), key=math.prod)
    channels = math.prod(example.sizes[1:3])
    return cost.estimate(settings["model"], channels, (shape[0], shape[1]), settings["iterations"], pick_device(device))


def _with_defaults(settings: dict[str, Any], example: Maps) -> dict[str, Any]:
    default = settings["model"] == "default"
    if settings.get("emphasis") and not default:
        raise DustgenError(f"emphasis sets weights of the default model, not of the {settings['model']} model")
    iterations = ITERATIONS if default else PAPER_ITERATIONS * (1 + (example.sizes[1] > 1))
    defaults = {"scatter": "natural" if default else "none", "iterations": iterations}
    return settings | {name: value for name, value in defaults.items() if settings.get(name) is None}


def _share(progress: Progress | None, part: slice, n: int) -> Progress | None:
    """Report the iterations of one batch as its share of n realisations."""
    if progress is None:
        return None
    return lambda done, total: progress(part.start + (part.stop - part.start) * done / total, n)
