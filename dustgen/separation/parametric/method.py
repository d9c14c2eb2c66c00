"""`separate(method="parametric")`: from channels to problems, and from their estimates to maps."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor

from dustgen.runtime import Progress, generator, part_of
from dustgen.separation.channels import Channels
from dustgen.separation.parametric.errors import BATCH
from dustgen.separation.parametric.estimates import Estimates
from dustgen.separation.parametric.placement import Placement
from dustgen.separation.parametric.settings import ParametricSettings, region_labels
from dustgen.separation.parametric.shared import Regions
from dustgen.separation.parametric.solution import best_fit, solve
from dustgen.separation.problem import Problem, take
from dustgen.separation.result import BAD_INPUT, Separation, make_result, place
from dustgen.sky.components import Component
from dustgen.sky.fitting import Fit

FEW_PIXELS = 256
"""Draws are kept by default for at most this many pixels."""


def parametric(
    skies: Sequence[Channels],
    settings: ParametricSettings,
    *,
    seeds: Sequence[int],
    progress: Progress | None,
) -> list[Separation]:
    """Fit emission laws to every pixel of some skies. I is fitted alone, Q with U, and E with B."""
    skies = [data if data.maps.beams is None else data.matched() for data in skies]
    labels = torch.tensor(region_labels(settings.regions, skies[0].maps)).to(skies[0].values.device)
    if settings.posterior and settings.keep_samples is None:
        settings = replace(settings, keep_samples=len(labels) <= FEW_PIXELS)
    tasks = [_tasks(data, settings, labels) for data in skies]
    if len(skies) > 1:
        for of_one_group in zip(*tasks, strict=True):
            _fit_together(of_one_group)

    results = []
    for index, (data, seed) in enumerate(zip(skies, seeds, strict=True)):
        random = generator(seed, device=data.values.device)
        report = part_of(progress, index, len(skies))
        results.append(_separated(data, tasks[index], settings, random, report))
    return results


@dataclass
class _Task:
    """A group of `fields` of one sky. Its `usable` pixels may already have a `first` fit."""

    fields: list[int]
    problem: Problem
    usable: Tensor
    regions: Regions | None
    first: Fit | None = None


def _tasks(data: Channels, settings: ParametricSettings, labels: Tensor) -> list[_Task]:
    tasks = []
    for fields, problem in settings.limited_problems(data):
        shared = [name for name in problem.spectral if name in settings.shared]
        usable = problem.has_enough_bands(shared) & labels.isfinite()
        tasks.append(
            _Task(
                fields,
                problem,
                usable,
                Regions(shared, labels, settings.by_scale)[usable] if shared else None,
            )
        )
    return tasks


def _fit_together(tasks: Sequence[_Task]) -> None:
    """Fit the pixels of several skies as one batch, so that a few slow ones are waited for once."""
    if tasks[0].regions or not all(task.usable.any() for task in tasks):
        return
    problems = [task.problem[task.usable] for task in tasks]
    joined = replace(
        problems[0],
        data=torch.cat([problem.data for problem in problems]),
        noise=torch.cat([problem.noise for problem in problems]),
        fixed={name: torch.cat([p.fixed[name] for p in problems]) for name in problems[0].fixed},
    )
    found, start = best_fit(joined, None, None), 0
    for task, problem in zip(tasks, problems, strict=True):
        task.first = _of_pixels(found, slice(start, start + len(problem)))
        start += len(problem)


def _of_pixels(found: Fit, pixels: slice) -> Fit:
    parts: dict[str, Any] = {}
    for key, x in vars(found).items():
        parts[key] = {name: x[name][pixels] for name in x} if isinstance(x, dict) else x[pixels]
    return Fit(**parts)


def _separated(
    data: Channels,
    tasks: list[_Task],
    settings: ParametricSettings,
    random: Generator,
    progress: Progress | None,
) -> Separation:
    """The result for one sky."""
    parts: dict[str, Component] = {}
    maps: dict[str, dict[str, Tensor]] = defaultdict(dict)
    freedom = torch.zeros_like(data.values[0])
    offsets = torch.zeros_like(data.scale)
    for index, task in enumerate(tasks):
        fields, problem, usable = task.fields, task.problem, task.usable
        placement = Placement.of(data, fields)
        report = part_of(progress, index, len(tasks))
        found = solve(
            problem[usable], task.regions, placement[usable], task.first, settings, random, report
        )

        parts |= {part.name: part for part in problem.model.components}
        for kind, named in _pixel_values(problem, placement, found).items():
            on_map = {name: _on_map(name, x, found.pixels, data) for name, x in named.items()}
            place(maps[kind], on_map, fields, data)
        per_field = found.freedom[:, None] / len(fields)
        freedom[fields] = _on_map("freedom", per_field, found.pixels, data).nan_to_num()
        if found.offsets is not None:
            offsets[:, fields] = found.offsets.T

    values = maps["values"]
    return make_result(
        replace(data, values=data.values - offsets[..., None, None]),
        {name: values[name] for name in parts},
        maps["emission"],
        units={name: part.unit for name, part in parts.items()},
        pivots={name: part.nu0 for name, part in parts.items()},
        spectral={name: x for name, x in values.items() if name not in parts},
        errors=maps["errors"],
        quality=maps["quality"],
        samples=maps["samples"],
        parameters={"offset": offsets / data.scale},
        diagnostics=_diagnostics(maps["quality"], offsets, data.maps.fields),
        freedom=freedom,
    )


def _pixel_values(
    problem: Problem, placement: Placement, found: Estimates
) -> dict[str, dict[str, Tensor]]:
    """All that becomes maps, by kind and by name, with axes (..., pixel, field)."""
    model = problem.model
    ones = problem.data.new_ones(len(found.pixels), 1)
    # The model's own values stand for the amplitudes that are held at a number.
    amplitudes = {name: model.parameters[name].value * ones for name in model.amplitudes}
    best = amplitudes | found.best

    is_bad = ~problem.complete | placement.unmatched
    flag = found.quality["flag"].maximum(BAD_INPUT * is_bad[found.pixels, None])
    return {
        "values": amplitudes | take(problem.fixed, found.pixels) | found.values,
        "errors": found.errors,
        "quality": found.quality | {"flag": flag * ones},
        "samples": found.samples,
        "emission": {part.name: _emission(problem, part, best) for part in model.components},
    }


def _on_map(name: str, values: Tensor, pixels: Tensor, data: Channels) -> Tensor:
    """Values (..., pixel, field) as maps (..., field, y, x). Other pixels are NaN, and flagged."""
    shape = (*values.shape[:-2], values.shape[-1], math.prod(data.maps.shape))
    if len(pixels) == shape[-1]:
        return values.mT.unflatten(-1, data.maps.shape)
    maps = values.new_full(shape, BAD_INPUT if name == "flag" else torch.nan)
    maps[..., pixels] = values.mT
    return maps.unflatten(-1, data.maps.shape)


def _emission(problem: Problem, part: Component, values: dict[str, Tensor]) -> Tensor:
    """What one component adds to the data, (band, pixel, field)."""
    spectral = [f"{part.name}.{key}" for key in part.parameters] + [part.name] * part.absorbs
    varying = [name for name in spectral if name in values and values[name].diff(dim=0).any()]
    if not varying:
        first = {name: x[:1] for name, x in values.items()}
        return (problem.model.spectrum(part, first)[0].mT * values[part.name].T).mT
    emission = []
    for start in range(0, len(values[part.name]), BATCH):
        some = {name: x[start : start + BATCH].T for name, x in values.items()}
        emission.append(problem.model.spectrum(part, some)[0] * some[part.name])
    return torch.cat(emission, 2).mT


def _diagnostics(
    quality: dict[str, Tensor], offsets: Tensor, fields: tuple[str, ...]
) -> dict[str, Any]:
    """How well the worst pixel was sampled, and the fields whose zero levels were fitted."""
    diagnostics: dict[str, Any] = {}
    if "rhat" in quality and quality["rhat"].isfinite().any():
        rhat, ess = quality["rhat"], quality["ess"]
        diagnostics["largest R-hat"] = float(rhat[rhat.isfinite()].max())
        diagnostics["least ESS"] = float(ess[ess.isfinite()].min())
    fitted = ", ".join(fields[index] for index in offsets.any(0).nonzero()[:, 0])
    diagnostics["zero levels"] = "as given"
    if fitted:
        diagnostics["zero levels"] = (
            f"fitted in {fitted}, so amplitudes are known only up to a constant"
        )
    return diagnostics
