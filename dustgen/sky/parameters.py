"""The parameters of a mock sky: their names, defaults, units and allowed signs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps.core import real_values
from dustgen.sky.components import COMPONENTS, SPECTRAL_UNITS

Parameters = Mapping[str, Tensor]
"""By name, each with one value for each realisation."""

OBSERVABLE = {
    "dust": {"dust": 1.0, "dust.tilt": 0.0, "noise": 1.0},
    "cmb": {"r": 0.0, "lensing": 1.0},
    "synchrotron": {"synchrotron": 1.6, "synchrotron.scatter": 0.0, "synchrotron.correlation": 0.2},
    "freefree": {"freefree": 2.0},
    "ame": {"ame": 0.9},
    "sz": {"sz": 1.0},
    "co": {"co": 1.0},
}
"""The components that can be observed, and their parameters besides those of their laws."""
SIGNED = (
    "r",
    "dust.tilt",
    "dust.beta",
    "synchrotron.beta",
    "synchrotron.curvature",
    *("dust.slope", "synchrotron.slope", "galaxy.slope", "galaxy.tb"),
)
"""A negative r is no sky, but a prior may reach there. The CMB's power is then clipped at zero."""
AMPLITUDE_UNITS = {"dust.power": "uK2", "synchrotron": "uK2", "freefree": "pc cm-6", "co": "K km/s"}
"""Of the amplitudes that have one."""


def parameter_unit(name: str) -> str:
    """The unit of a parameter of the sky, or "" if it has none."""
    return AMPLITUDE_UNITS.get(name) or SPECTRAL_UNITS.get(name.partition(".")[2], "")


def default_parameters(components: Sequence[str]) -> dict[str, float | None]:
    """Those of dust and some other components. The dust's β and T are None, which means fitted."""
    defaults: dict[str, float | None] = {}
    for name in ("dust", *components):
        for key, parameter in COMPONENTS[name].parameters.items():
            defaults[f"{name}.{key}"] = None if name == "dust" else parameter.value
        defaults |= OBSERVABLE[name]
    return defaults


def checked_parameters(
    given: Mapping[str, Any], defaults: Mapping[str, Any], count: int, device: torch.device | str
) -> dict[str, Tensor]:
    """Every parameter that has a value, in float32, for each of `count` realisations."""
    unknown = given.keys() - defaults.keys()
    if unknown:
        raise DustgenError(
            f"this sky has no parameter {min(unknown)!r}: choose from {', '.join(defaults)}"
        )
    return {
        name: _checked(name, value, count, device)
        for name, value in {**defaults, **given}.items()
        if value is not None
    }


def _checked(name: str, given: Any, count: int, device: torch.device | str) -> Tensor:
    is_bare = isinstance(given, Tensor | float | int)
    numbers = given if is_bare else real_values(given, parameter_unit(name))
    values = torch.as_tensor(numbers, dtype=torch.float32, device=device).flatten()
    if name in SIGNED:
        sign, allowed = "finite", values.isfinite()
    elif name.endswith("correlation"):
        sign, allowed = "finite", values.abs() <= 1
    elif name.endswith(("temperature", "peak", "bb_ee")):
        sign, allowed = "positive", values.isfinite() & (values > 0)
    else:
        sign, allowed = "non-negative", values.isfinite() & (values >= 0)
    if len(values) not in (1, count) or not allowed.all():
        several = f", or one for each of {count} realisations" if count > 1 else ""
        got = f"{len(values)} values" if len(values) > 4 else given
        span = " from -1 to 1" if name.endswith("correlation") else ""
        raise DustgenError(f"{name} is {got}: give a {sign} number{span}{several}")
    return values.expand(count)
