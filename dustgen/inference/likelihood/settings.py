"""The parameters of the likelihood, and its settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dustgen.errors import DustgenError, whole_number
from dustgen.maps.units import listed, one_number
from dustgen.settings import Settings
from dustgen.sky.components import Parameter

PARAMETERS = {
    "r": Parameter(0.0, -1.0, 1.0),
    "lensing": Parameter(1.0, 0.0, 5.0),
    "dust": Parameter(20.0, 0.0),
    "dust.alpha": Parameter(-0.4, -2.0, 1.0, prior=(-0.4, 0.5)),
    "dust.beta": Parameter(1.54, 0.4, 3.0, prior=(1.54, 0.11)),
    "dust.temperature": Parameter(19.6, 8.0, 50.0, free=False),
    "dust.decorrelation": Parameter(0.0, -0.05, 0.2, free=False),
    "dust.moment": Parameter(0.0, -0.5, 0.5, prior=(0.0, 0.05)),
    "dust.moment_slope": Parameter(0.0, -1.0, 1.0, free=False),
    "synchrotron": Parameter(2.0, 0.0),
    "synchrotron.alpha": Parameter(-0.8, -3.0, 1.0, prior=(-0.8, 0.5)),
    "synchrotron.beta": Parameter(-3.1, -4.5, -1.5, prior=(-3.1, 0.3)),
    "synchrotron.curvature": Parameter(0.0, -0.5, 0.5, free=False),
    "synchrotron.decorrelation": Parameter(0.0, -0.05, 0.2, free=False),
    "synchrotron.moment": Parameter(0.0, -1.0, 1.0, prior=(0.0, 0.1)),
    "synchrotron.moment_slope": Parameter(0.0, -1.0, 1.0, free=False),
    "correlation": Parameter(0.0, -1.0, 1.0),
}
"""Where each starts or is held, its bounds, whether it is fitted, and any normal prior."""
SCATTER = 0.2


@dataclass(frozen=True)
class LikelihoodSettings(Settings):
    """The options of `constrain`, which describes them."""

    task = "constrain"

    lmin: float | None = None
    lmax: float = 300.0
    moments: bool = True
    free: Any = ()
    fixed: Any = None
    priors: Any = None
    scatter: float | None = None
    draws: int = 8000

    def __post_init__(self) -> None:
        for name in ("lmin", "lmax", "scatter"):
            if getattr(self, name) is not None or name == "lmax":
                self._keep(name, one_number(getattr(self, name), name, ""))
                if not 0 <= getattr(self, name) < math.inf:
                    raise DustgenError(f"{name} is {getattr(self, name)}: give 0 or more")
        self._keep("draws", whole_number("draws", self.draws, 256, 10**7))
        self._keep("free", tuple(str(name).strip() for name in listed(self.free or ())))
        for name in ("fixed", "priors"):
            if not isinstance(getattr(self, name) or {}, Mapping):
                raise DustgenError(f"{name} is {getattr(self, name)!r}: give values by name")
            self._keep(name, _flattened(getattr(self, name) or {}))
        for name in (*self.free, *self.fixed, *self.priors):
            if name not in PARAMETERS:
                raise DustgenError(
                    f"there is no parameter {name!r}: choose from {', '.join(PARAMETERS)}"
                )
        for name in self.fixed.keys() & {*self.free, *self.priors}:
            raise DustgenError(f"{name} is fixed, and also free or under a prior: choose one")
        if "r" in self.fixed:
            raise DustgenError("r cannot be fixed: it is what constrain measures")
        self._keep("fixed", {name: _value(name, given) for name, given in self.fixed.items()})
        self.parameters()

    def parameters(self) -> dict[str, Parameter]:
        """Every parameter, as these settings have it."""
        parameters = {}
        for name, usual in PARAMETERS.items():
            changes: dict[str, Any] = {}
            if name.endswith(".moment"):
                changes["free"] = self.moments
            if name in (*self.free, *self.priors):
                changes["free"] = True
            if name in self.priors:
                changes["prior"] = _prior(name, self.priors[name])
            if name in self.fixed:
                changes = {"free": False, "value": self.fixed[name]}
            owner = name.partition(".")[0]
            owners = ("dust", "synchrotron") if name == "correlation" else (owner,)
            # A foreground that is held at 0 has nothing to fit.
            if any(self.fixed.get(one) == 0 for one in owners):
                changes["free"] = False
            parameters[name] = usual.changed(name, **changes)
        return parameters


def _flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    """{"dust": {"beta": 1.5}}, as TOML reads dust.beta = 1.5, by its dotted name."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        entries = value.items() if isinstance(value, Mapping) else [(None, value)]
        flat |= {name if key is None else f"{name}.{key}": one for key, one in entries}
    return flat


def _value(name: str, given: Any) -> float:
    value, usual = one_number(given, name, ""), PARAMETERS[name]
    if not (usual.lower <= value <= usual.upper and math.isfinite(value)):
        raise DustgenError(f"{name} is {value:g}: give {usual.lower:g} to {usual.upper:g}")
    return value


def _prior(name: str, given: Any) -> tuple[float, float] | None:
    if given is None or given == "flat":
        return None
    numbers = [one_number(number, f"the prior on {name}", "") for number in listed(given)]
    if len(numbers) != 2 or not all(map(math.isfinite, numbers)):
        raise DustgenError(f"the prior on {name} is {given!r}: give a mean and a width, or flat")
    return numbers[0], numbers[1]
