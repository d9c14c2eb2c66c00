"""`separate(method="parametric")`: from channels to problems, and from their estimates to maps."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dustgen.runtime import Progress, generator, part_of
from dustgen.separation.channels import Channels
from dustgen.separation.parametric.errors import BATCH
from dustgen.separation.parametric.estimates import Estimates
from dustgen.separation.parametric.placement import Placement
from dustgen.separation.parametric.settings import ParametricSettings, region_labels
from dustgen.separation.parametric.shared import Regions
from dustgen.separation.parametric.solution import solve
from dustgen.separation.problem import Problem, take
from dustgen.separation.result import BAD_INPUT, Separation, make_result, place
from dustgen.sky.components import Component

FEW_PIXELS = 256
"""Draws are kept by default for at most this many pixels."""


def parametric(
    data: Channels, settings: ParametricSettings, *, seed: int, progress: Progress | None
) -> Separation:
    """Fit emission laws to every pixel. I is fitted alone, Q with U, and E with B."""
    if data.maps.beams is not None:
        data = data.matched()
    device = data.values.device
    labels = torch.tensor(region_labels(settings.regions, data.maps), device=device)
    if settings.posterior and settings.keep_samples is None:
        settings = replace(settings, keep_samples=len(labels) <= FEW_PIXELS)
    random = generator(seed, device=device)

    groups = settings.limited_problems(data)
    parts: dict[str, Component] = {}
    maps: dict[str, dict[str, Tensor]] = defaultdict(dict)
    freedom = torch.zeros_like(data.values[0])
    offsets = torch.zeros_like(data.scale)
    for index, (fields, problem) in enumerate(groups):
        shared = [name for name in problem.spectral if name in settings.shared]
        usable = problem.has_enough_bands(shared) & labels.isfinite()
        regions = Regions(shared, labels)[usable] if shared else None
        placement = Placement.of(data, fields)
        report = part_of(progress, index, len(groups))
        found = solve(problem[usable], regions, placement[usable], settings, random, report)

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
    maps = values.new_full(shape, BAD_INPUT if name == "flag" else torch.nan)
    maps[..., pixels] = values.mT
    return maps.unflatten(-1, data.maps.shape)


def _emission(problem: Problem, part: Component, values: dict[str, Tensor]) -> Tensor:
    """What one component adds to the data, (band, pixel, field)."""
    emission = []
    for batch in torch.arange(len(values[part.name]), device=problem.data.device).split(BATCH):
        some = take(values, batch)
        emission.append(problem.model.spectrum(part, some)[0] * some[part.name])
    return torch.cat(emission, 1)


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
