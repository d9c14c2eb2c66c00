"""The options that define a sky model, and the problem that they pose for some maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps import Maps
from dustgen.maps.beams import match_beams
from dustgen.maps.core import real_values
from dustgen.maps.units import conversion, is_intensity, listed
from dustgen.separation.channels import Channels
from dustgen.separation.other_grids import lies_elsewhere, nearest_values
from dustgen.separation.problem import Problem
from dustgen.settings import Settings
from dustgen.sky.bands import Band
from dustgen.sky.components import POLARISED, Component, component
from dustgen.sky.model import SkyModel

GROUPS = ("I", "QU", "EB")
"""The fields that are fitted together."""


@dataclass(frozen=True)
class SkyModelSettings(Settings):
    """The options that define the sky model, for the methods that fit one.

    Parameters
    ----------
    components
        What to fit. By default, whatever the bands can tell apart.
    nu0
        The frequency of each component's amplitude in GHz, by component.
    free
        Parameters to fit besides the usual ones.
    fixed
        Parameters to hold, each at a number or a map.
    bounds, priors
        (lower, upper), and (mean, sigma) of a Gaussian, by parameter.
    """

    components: Sequence[Component | str] | str | None = None
    nu0: Mapping[str, float] = field(default_factory=dict)
    free: Sequence[str] = ()
    fixed: Mapping[str, Any] = field(default_factory=dict)
    bounds: Mapping[str, Any] = field(default_factory=dict)
    priors: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._keep("free", listed(self.free))
        for name in ("nu0", "fixed", "bounds", "priors"):
            self._keep(name, dotted(getattr(self, name), name))

    def problems(
        self, data: Channels, shared: Sequence[str] = (), positive: bool = False
    ) -> list[tuple[list[int], Problem]]:
        """The indices of each group of fields, and its problem over all the pixels.

        The `shared` parameters are freed too. If `positive`, foregrounds in I cannot be negative.
        """
        groups = _field_groups(data.maps.fields)
        device = data.values.device
        models = [SkyModel(self._components(data, g), data.bands, device=device) for g in groups]
        self._check_names(max(models, key=lambda model: len(model.parameters)), shared)

        problems = []
        for group, model in zip(groups, models, strict=True):
            if positive and data.maps.fields[group[0]] == "I":
                model = model.positive()
            problems.append((group, self._problem(self._adjusted(model, shared), data, group)))
        return problems

    def _check_names(self, model: SkyModel, shared: Sequence[str]) -> None:
        model.check_names([*self.nu0, *self.free, *self.fixed, *shared, *self.bounds, *self.priors])
        for name in (*self.free, *shared):
            if name in self.fixed:
                raise DustgenError(f"{name} is both fixed and fitted: choose one")
            if name in shared and name in model.amplitudes:
                raise DustgenError(
                    f"{name} is an amplitude: regions can share only spectral parameters"
                )

    def _components(self, data: Channels, group: list[int]) -> list[Component]:
        """The components of a group of fields."""
        wanted = _usual(data.bands) if self.components is None else listed(self.components)
        parts = []
        for part in wanted:
            if not isinstance(part, Component):
                part = component(str(part), nu0=self.nu0.get(str(part)))
            parts.append(part)
        # Components that are named for maps without intensity are all meant for polarisation.
        is_explicit = self.components is not None and "I" not in data.maps.fields
        if data.maps.fields[group[0]] == "I" or is_explicit:
            return parts
        return [part for part in parts if part.name in POLARISED]

    def _adjusted(self, model: SkyModel, shared: Sequence[str]) -> SkyModel:
        """The model with the user's bounds, priors and free parameters."""
        for name in list(model.parameters):
            if name in self.bounds:
                lower, upper = pair(self.bounds[name], f"the bounds of {name}", "lower, upper")
                model = model.with_parameter(name, lower=lower, upper=upper)
            if name in self.priors:
                prior = pair(self.priors[name], f"the prior on {name}", "mean, sigma")
                model = model.with_parameter(name, prior=prior)
            if name in (*self.free, *shared):
                model = model.with_parameter(name, free=True)
        return model

    def _problem(self, model: SkyModel, data: Channels, group: list[int]) -> Problem:
        """The problem of a group of fields. A pixel at which a fixed map is NaN has no data."""
        values = by_pixel(data.values, group)
        noise = by_pixel(data.noise, group).expand_as(values)
        fixed_maps = {}
        for name in [name for name in model.parameters if name in self.fixed]:
            held = _fixed(name, self.fixed[name], model, data, group)
            values = values.where(held.isfinite().all(1)[:, None, None], torch.nan)
            typical = float(held.nanmedian())
            model = model.with_parameter(name, free=False, value=typical)
            if (held != typical).any():
                fixed_maps[name] = held
        return Problem(model, values, noise, fixed_maps)


def by_pixel(maps: Tensor, fields: list[int]) -> Tensor:
    """Some fields of maps (band, field, y, x), with axes (pixel, field, band)."""
    return maps[:, fields].flatten(2).permute(2, 1, 0)


def _field_groups(fields: Sequence[str]) -> list[list[int]]:
    """The indices of the fields that are fitted together."""
    for name in fields:
        if name not in tuple("IQUEB"):
            raise DustgenError(
                f"a sky model is for I, Q, U, E or B, not {name}: name the fields with --fields"
            )
    groups = []
    for names in GROUPS:
        groups.append([fields.index(name) for name in names if name in fields])
    return [group for group in groups if group]


def _usual(bands: Sequence[Band]) -> list[str]:
    """The components that some bands can see and tell apart.

    With under six low bands, synchrotron stands for free-free and spinning dust too.
    """
    freqs = [band.freq for band in bands]
    low_bands = sum(freq < 80 for freq in freqs)
    is_seen = {
        "cmb": min(freqs) < 300,
        "synchrotron": low_bands > 0,
        "freefree": low_bands >= 6,
        "ame": low_bands >= 6,
        "dust": max(freqs) >= 80,
        "co": any(band.co[0] for band in bands),
    }
    return [name for name, seen in is_seen.items() if seen]


def _fixed(name: str, value: Any, model: SkyModel, data: Channels, group: list[int]) -> Tensor:
    """A number or a map, as (pixel, field) for an amplitude and (pixel, 1) for the rest."""
    if isinstance(value, str):
        raise DustgenError(
            f"{name} is fixed at {value!r}: give a number, or a file with --fix {name}=FILE"
        )
    owners = {part.name: part for part in model.components}
    if isinstance(value, Maps):
        is_one_map = value.sizes[:2] == (1, 1)
        if name in owners:
            value = _amplitude_map(value, owners[name], data.maps)
        else:
            value = nearest_values(value, data.maps)
        value = value[0, 0] if is_one_map else value

    values = real_values(value).astype(float)
    if name.endswith((".temperature", ".peak", ".width")) and (values <= 0).any():
        raise DustgenError(
            f"{name} is fixed at {np.nanmin(values):g}: give positive values, and NaN where unknown"
        )
    fields, height, width = data.values.shape[1:]
    shapes = [(), (height, width), (1, height, width), (fields, height, width)]
    if height == 1:
        shapes.append((width,))
    if values.shape not in shapes or np.isnan(values).all():
        raise DustgenError(
            f"{name} is fixed at values of shape {values.shape}: "
            f"give a finite number, or a map of {(height, width)} that covers the data"
        )
    values = np.broadcast_to(values, (fields, height, width))
    return data.values.new_tensor(values[group if name in owners else group[:1]]).flatten(1).T


def _amplitude_map(given: Maps, part: Component, data: Maps) -> np.ndarray:
    """The map of a component in its amplitude's unit, smoothed to the beam of the data."""
    if lies_elsewhere(given, data):
        raise DustgenError(
            f"the map at which {part.name} is fixed is on other pixels than the data: "
            "give it on theirs"
        )
    if given.beams is not None and data.beams is not None and given.pixel_size:
        given, _ = match_beams(given, max(given.beams.max(), data.beams.max()))
    if not (is_intensity(part.unit) and any(given.units)):
        return given.data
    factors = [conversion(unit, part.unit, part.nu0) for unit in given.units]
    return given.data * np.reshape(factors, (-1, 1, 1))


def pair(value: Any, what: str, meaning: str) -> tuple[float, float]:
    """Two numbers, or a refusal that names `what` they are and their `meaning`."""
    try:
        first, second = map(float, listed(value))
    except (TypeError, ValueError):
        raise DustgenError(f"{what}: got {value!r}, but expected two numbers ({meaning})") from None
    return first, second


def dotted(options: Mapping[str, Any] | None, what: str) -> dict[str, Any]:
    """Values by parameter name: {"dust": {"beta": 1}}, as TOML has it, is {"dust.beta": 1}."""
    if not isinstance(options, Mapping | None):
        raise DustgenError(
            f"{what} is {options!r}: give values by name, as in {{'dust.beta': ...}}"
        )
    flat: dict[str, Any] = {}
    for name, value in (options or {}).items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return flat
