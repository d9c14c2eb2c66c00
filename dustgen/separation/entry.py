"""`separate`: one entry to every method."""

import math
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import torch

from dustgen.errors import DustgenError
from dustgen.maps import Maps
from dustgen.maps.base import check_memory
from dustgen.maps.blanks import mask_blanks
from dustgen.runtime import Progress, computation, part_of, pick_device, pick_seed
from dustgen.separation.channels import Channels
from dustgen.separation.observed import observed
from dustgen.separation.result import Separation, stack
from dustgen.settings import Settings
from dustgen.sky.observation import Observation
from dustgen.version import __version__

METHODS = {
    "parametric": ("parametric.method", "parametric", "ParametricSettings"),
    "gibbs": ("gibbs.method", "gibbs", "GibbsSettings"),
    "ilc": ("blind.ilc", "ilc", "IlcSettings"),
    "fastica": ("blind.fastica", "fastica", "FasticaSettings"),
    "gmca": ("blind.gmca", "gmca", "GmcaSettings"),
    "lgmca": ("blind.local_gmca", "local_gmca", "LocalGmcaSettings"),
    "smica": ("blind.smica", "smica", "SmicaSettings"),
}
"""Each method's module, its function `run(data, settings, *, seed, progress)`, and its settings.

Settings whose `is_random` is true have the seed recorded with the result.
"""
TAKE_MANY, VALUES_AT_ONCE = ("parametric",), 2**21
"""These methods take a list of skies with up to so many values in all, and their `seeds`."""
BYTES_PER_VALUE = 250


@computation()
def separate(
    data: Maps | Observation,
    method: str = "parametric",
    *,
    instrument: Any = None,
    noise: Any = None,
    seed: int | None = None,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
    **options: Any,
) -> Separation:
    """Separate maps in several bands into components. Each realisation is treated on its own.

    Parameters
    ----------
    data
        Flat or HEALPix maps with their frequencies and a unit of brightness, or what `observe`
        returns.
    method
        "parametric", "gibbs", "ilc", "fastica", "gmca", "lgmca" or "smica".
    instrument
        A name, a file or an `Instrument`. It gives the bandpasses, and the beams and noise where
        they are not stated. Maps from `observe` bring their own. Without one, each band is a
        single frequency.
    noise
        The total rms per pixel in the unit of the data: one value, one per band, one per band and
        field, or maps. It has the spectrum of `data.noise` or of the instrument, or else is white.
        A `dustgen.maps.Noise` gives both the level and the spectrum.
    seed
        For the methods that draw random numbers. By default one is drawn, and recorded.
    device
        "auto", "cpu" or a CUDA device.
    progress
        Called with the work done and the total.
    **options
        The fields of the method's settings, such as `components`, `fixed` and `shared`.
        `help(dustgen.separation)` lists them.

    Returns
    -------
    Separation
        Maps of the components and their errors, the residuals, flags and diagnostics.
    """
    run, settings = _method(method, options)
    maps, bands, rms = observed(data, instrument, noise)
    check_memory(
        maps.sizes[1:], BYTES_PER_VALUE, "separate a smaller region, or fewer fields at a time"
    )
    where = pick_device(device)
    seed = pick_seed(seed)
    results: list[Separation] = []
    size = max(VALUES_AT_ONCE // math.prod(maps.sizes[1:]), 1) if method in TAKE_MANY else 1
    for first in range(0, len(maps), size):
        block = maps[first : first + size]
        skies = [Channels.of(mask_blanks(sky), bands, rms, where) for sky in block.blocks(1)]
        seeds = [_seed_of(seed, first + index) for index in range(len(skies))]
        report = part_of(progress, first, len(maps), len(skies))
        if method in TAKE_MANY:
            results += run(skies, settings, seeds=seeds, progress=report)
        else:
            results.append(run(skies[0], settings, seed=seeds[0], progress=report))
    provenance: dict[str, Any] = {
        "version": __version__,
        "method": method,
        "options": settings.to_record(),
        "data_hash": maps.digest(),
    }
    if getattr(settings, "is_random", False):
        provenance["seed"] = seed
    return replace(stack(results), provenance=provenance)


def _method(name: str, options: dict[str, Any]) -> tuple[Callable[..., Any], Settings]:
    """A method's function and its checked settings. Only that method's code is imported."""
    if name not in METHODS:
        raise DustgenError(f"unknown method {name!r}: choose from {', '.join(METHODS)}")
    module_name, function, settings_class = METHODS[name]
    module = import_module(f"dustgen.separation.{module_name}")
    return getattr(module, function), getattr(module, settings_class).of(options)


def _seed_of(seed: int, index: int) -> int:
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0])
