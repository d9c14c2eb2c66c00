"""The settings of a model, checked, and the recipes that hold them."""

import dataclasses
import math
import re
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from dustgen.errors import DustgenError
from dustgen.maps.units import frequencies
from dustgen.sky.tables import read_toml
from dustgen.synthesis.objective import Emphasis

CHOICES = {"model": ("default", "paper", "gaussian"), "scatter": ("natural", "none")}
WHOLE_NUMBERS = {"iterations": (0, 100_000), "J": (1, 20), "L": (2, 16)}
NUMBERS = ("beta", "temperature", "lmin", "lmax", "given_lmax")
NAMES = (*CHOICES, *WHOLE_NUMBERS, *NUMBERS, "size", "out_freqs", "emphasis")
READING = ("fields", "freqs", "unit", "beam", "offset", "pixel_size", "convention", "axes", "periodic")
SIDES = (8, 16384)


def checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as plain JSON values. None leaves a setting to its default."""
    return {name: None if value is None else _checked(name, value) for name, value in settings.items()}


def read_recipe(path: str | Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keyword arguments for `Model` in a TOML file, and those for `read` in its [input] table."""
    settings = read_toml(Path(path))
    reading = settings.pop("input", {})
    if not isinstance(reading, dict):
        raise DustgenError(f"{path}: input must be a table, [input]")
    for table, known in ((settings, NAMES), (reading, READING)):
        if unknown := sorted(table.keys() - set(known)):
            raise DustgenError(f"{path} has the unknown setting {unknown[0]!r}: expected some of {', '.join(known)}")
    try:
        return checked(settings), reading
    except DustgenError as error:
        raise DustgenError(f"{path}: {error}") from None


def whole_number(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """A whole number within limits."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limits = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
        raise DustgenError(f"{name} is {value!r}: give a whole number {limits}")
    return int(value)


def _checked(name: str, value: Any) -> Any:
    if name in CHOICES and value not in CHOICES[name]:
        raise DustgenError(f"{name} is {value!r}: expected one of {', '.join(CHOICES[name])}")
    if name in WHOLE_NUMBERS:
        return whole_number(name, value, *WHOLE_NUMBERS[name])
    if name in NUMBERS:
        return _number(name, value)
    if name == "out_freqs":
        return list(frequencies(value))
    return _size(value) if name == "size" else _emphasis(value) if name == "emphasis" else value


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise DustgenError(f"{name} is {value!r}: give a number, 0 or more")
    return float(value)


def _size(value: Any) -> list[int]:
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,9}\s*([xX×,]\s*\d{1,9}\s*)?", value):
        value = [int(side) for side in re.findall(r"\d+", value)]
    sides = list(value) if isinstance(value, list | tuple) else [value]
    if len(sides) not in (1, 2) or isinstance(value, str):
        raise DustgenError(f"size is {value!r}: give one side, or height and width as in 256x512")
    return [whole_number("a side of size", side, *SIDES) for side in (sides[0], sides[-1])]


def _emphasis(value: Any) -> dict[str, float]:
    known = [field.name for field in dataclasses.fields(Emphasis)]
    if not isinstance(value, Mapping) or value.keys() - set(known):
        raise DustgenError(f"emphasis is {value!r}: expected a table with some of {', '.join(known)}")
    return {name: _number(f"emphasis.{name}", weight) for name, weight in value.items()}
