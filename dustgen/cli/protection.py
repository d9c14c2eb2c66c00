"""No command writes over a file that it reads, even with --overwrite."""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dustgen.errors import DustgenError

OUTPUTS = ("output", "json", "plot", "sacc")
"""The parameters that name what a command writes."""
INPUTS = (
    *("paths", "mask", "given", "samples", "noise", "noise_samples", "cubes"),
    *("instrument", "recipe", "fix", "regions", "settings", "envelope", "halves"),
    *("like", "template", "footprint", "split", "simulations", "hits", "bandpasses"),
)
"""Those that may name what it reads."""


def protecting_inputs(command: Callable[..., None]) -> Callable[..., None]:
    """The command, which first refuses an output that is one of its inputs."""

    @functools.wraps(command)
    def protected(**values: Any) -> None:
        sources = [path for name in INPUTS for path in _existing_paths(values.get(name))]
        if values.get("recipe"):
            sources += _existing_paths(_files_in(values["recipe"]))
        for output in filter(None, map(values.get, OUTPUTS)):
            for source in sources:
                _check_apart(Path(os.path.expanduser(output)), source)
        command(**values)

    return protected


def _files_in(recipe: Path) -> list[Any]:
    """The mask and envelope that a recipe names. The command reports a recipe that is unusable."""
    from dustgen.io.settings import recipe_input
    from dustgen.sky.tables import read_toml

    try:
        settings = read_toml(recipe)
        mask = recipe_input(settings.get("input", {}), recipe).get("mask")
    except DustgenError:
        return []
    envelope = settings.get("envelope")
    beside = envelope and Path(recipe).parent / os.path.expanduser(str(envelope))
    return [path for path in (mask, beside) if path]


def _existing_paths(value: Any) -> Iterator[Path]:
    """The files and folders that an option names, as in FILE[HDU], A,B or NAME=FILE."""
    if not value:
        return
    from dustgen.io.files import parse_path

    for text in map(str, value if isinstance(value, list | tuple) else [value]):
        assigned = text.partition("=")[2].strip("\"' ")
        for name in {text, assigned, *text.split(",")} - {""}:
            path = parse_path(name).path
            if os.path.exists(path):
                yield path


def _check_apart(output: Path, source: Path) -> None:
    if not os.path.exists(output):
        return
    if output.samefile(source) or _is_part(output, of=source) or _is_part(source, of=output):
        raise DustgenError(
            f"writing {output} would destroy the input {source}: choose another name"
        )


def _is_part(path: Path, *, of: Path) -> bool:
    """Whether a file is one of those that make up the ensemble in a folder."""
    from dustgen.io.blocks import BLOCK_NAME
    from dustgen.io.manifest import MANIFEST

    path = path.resolve()
    has_its_name = path.name == MANIFEST or BLOCK_NAME.fullmatch(path.name)
    return bool(has_its_name) and path.parent.samefile(of)
