"""The settings of a model, and the recipes that hold them."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, Self

from dustgen.errors import DustgenError, whole_number
from dustgen.io.settings import recipe_input
from dustgen.maps import Maps
from dustgen.maps.units import frequencies
from dustgen.settings import Settings
from dustgen.sky.tables import read_toml
from dustgen.synthesis.statistics import MODELS
from dustgen.synthesis.statistics.base import LossWeights

FITTED = ("model", "J", "L", "lmin", "lmax", "keep_noise")
"""The settings that shape the fit, and so cannot change afterwards."""
OWN_ENVELOPES = ("example", "none")
"""The values of `envelope` that name no other map."""
SIDES = (8, 16384)
MOST_ITERATIONS = 100_000
ITERATIONS = {"default": (20, 30), "paper": (100, 200), "gaussian": (100, 200)}
"""The defaults, for one band and for several."""
HELD_ITERATIONS = (24, 30)
"""The same where maps are given. Their steps are not shortened at bright pixels, and gain less."""


@dataclasses.dataclass(frozen=True)
class ModelSettings(Settings):
    """The settings of `Model`, which describes them. None leaves one to its default."""

    task = "a model"

    model: str = "default"
    scatter: str | None = None
    iterations: int | None = None
    size: Any = None
    J: int | None = None
    L: int = 4
    out_freqs: Any = None
    beta: float | None = None
    temperature: float | None = None
    lmin: float | None = None
    lmax: float | None = None
    given_lmax: float | None = None
    emphasis: Mapping[str, float] | None = None
    envelope: Any = "example"
    keep_noise: bool = False

    def __post_init__(self) -> None:
        _check_choice("model", self.model, list(MODELS))
        self._keep("L", whole_number("L", self.L, 2, 16))
        self._keep("envelope", _envelope(self.envelope))
        if self.keep_noise not in (True, False):
            raise DustgenError(f"keep_noise is {self.keep_noise!r}: give true or false")
        self._keep("keep_noise", bool(self.keep_noise))
        checks = {
            "scatter": lambda name, value: _check_choice(name, value, ["natural", "none"]),
            "iterations": lambda name, value: whole_number(name, value, 0, MOST_ITERATIONS),
            "J": lambda name, value: whole_number(name, value, 1, 20),
            "out_freqs": lambda name, value: list(frequencies(value)),
            "size": _size,
            "emphasis": _emphasis,
        }
        checks |= dict.fromkeys(("beta", "temperature", "lmin", "lmax", "given_lmax"), _number)
        for name, check in checks.items():
            if getattr(self, name) is not None:
                self._keep(name, check(name, getattr(self, name)))

    @property
    def has_other_envelope(self) -> bool:
        """Whether `envelope` is another map."""
        return self.envelope not in OWN_ENVELOPES

    def to_record(self) -> dict[str, Any]:
        """The settings as JSON holds them. `envelope` and `keep_noise` appear if they are set."""
        unset = [("envelope", "example"), ("keep_noise", False)]
        return dict(item for item in super().to_record().items() if item not in unset)

    def resolved(self, bands: int, *, conditional: bool) -> Self:
        """The settings for one use, checked together, with the scatter and iterations that suit."""
        is_default = self.model == "default"
        if (self.emphasis or conditional) and not is_default:
            raise DustgenError(
                f"emphasis and given maps need the default model, not the {self.model} model"
            )
        if self.has_other_envelope and not is_default:
            raise DustgenError(f"an envelope needs the default model, not the {self.model} model")
        if self.has_other_envelope and conditional:
            raise DustgenError(
                "given maps bring their own large scales, and take no other map's envelope: "
                "give --envelope example"
            )
        if self.out_freqs is None and (self.beta, self.temperature) != (None, None):
            raise DustgenError(
                "beta and temperature only set the spectrum at other bands: give --out-freqs too"
            )
        if self.given_lmax is not None and not conditional:
            raise DustgenError(
                "given_lmax limits what is kept of given maps, and there are none: add --given FILE"
            )
        scatter = self.scatter or ("natural" if is_default and not conditional else "none")
        iterations = self.iterations
        if iterations is None:
            iterations = (HELD_ITERATIONS if conditional else ITERATIONS[self.model])[bands > 1]
        return dataclasses.replace(self, scatter=scatter, iterations=iterations)


def read_recipe(path: str | Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings in a TOML file.

    Parameters
    ----------
    path
        The file. Its top level holds settings of `Model`, and its [input] table those of `read`.

    Returns
    -------
    settings, reading
        Keyword arguments for `Model` and for `read`.
    """
    settings = read_toml(Path(path))
    table = settings.pop("input", {})
    names = [field.name for field in dataclasses.fields(ModelSettings)]
    unknown = sorted(settings.keys() - set(names))
    if unknown:
        raise DustgenError(
            f"{path} has the unknown setting {unknown[0]!r}: expected some of {', '.join(names)}"
        )
    try:
        checked, reading = ModelSettings.of(settings), recipe_input(table, Path(path))
    except DustgenError as error:
        raise DustgenError(f"{path}: {error}") from None
    if checked.has_other_envelope:
        beside = Path(path).parent / os.path.expanduser(checked.envelope)
        checked = dataclasses.replace(checked, envelope=beside)
    return {name: getattr(checked, name) for name in settings}, reading


def _check_choice(name: str, value: Any, choices: list[str]) -> str:
    if value not in choices:
        raise DustgenError(f"{name} is {value!r}: expected one of {', '.join(choices)}")
    return str(value)


def _envelope(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.path.abspath(os.path.expanduser(value))
    if not isinstance(value, Maps | str):
        raise DustgenError(
            f"envelope is {value!r:.60}: expected 'example', 'none', a file or dustgen.Maps"
        )
    return value


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise DustgenError(f"{name} is {value!r}: give a number, 0 or more")
    return float(value)


def _size(name: str, value: Any) -> list[int]:
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,9}\s*([xX×,]\s*\d{1,9}\s*)?", value):
        value = [int(side) for side in re.findall(r"\d+", value)]
    sides = list(value) if isinstance(value, list | tuple) else [value]
    if len(sides) not in (1, 2) or isinstance(value, str):
        raise DustgenError(f"{name} is {value!r}: give one side, or height and width as in 256x512")
    return [whole_number(f"a side of {name}", side, *SIDES) for side in (sides[0], sides[-1])]


def _emphasis(name: str, value: Any) -> dict[str, float]:
    known = [field.name for field in dataclasses.fields(LossWeights)]
    if not isinstance(value, Mapping) or value.keys() - set(known):
        raise DustgenError(f"{name} is {value!r}: expected a table with some of {', '.join(known)}")
    if value.get("decay") == 0:
        raise DustgenError(
            f"{name}.decay is 0: give a positive factor, or 1 to weigh all octaves alike"
        )
    return {kind: _number(f"{name}.{kind}", weight) for kind, weight in value.items()}
