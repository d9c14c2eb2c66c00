"""What the commands that fit, show and use a model share."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dustgen.cli.options import Inputs, option
from dustgen.errors import DustgenError

if TYPE_CHECKING:
    from dustgen.maps import Maps
    from dustgen.synthesis import Model
    from dustgen.synthesis.sphere.skies import Skies

Kind = Annotated[str | None, option("default|paper|gaussian", "Which statistics to match.")]
Scatter = Annotated[str | None, option("natural|none", "Vary as independent skies do, or not.")]
Iterations = Annotated[int | None, option("K", "The most steps of the descent.")]
Size = Annotated[str | None, option("HxW", "Another size, at the same pixel scale.")]
OutFreqs = Annotated[
    str | None, option("100,217", "Continue each pixel's spectrum to these bands.")
]
Beta = Annotated[float | None, option("B", "The index for --out-freqs, needed with one band.")]
Temperature = Annotated[float | None, option("K", "The temperature for --out-freqs, likewise.")]
Octaves = Annotated[int | None, option("J", "The number of wavelet octaves.", "-J", "--J")]
EnvelopeOption = Annotated[
    str | None,
    option("example|none|FILE", "Whose gradient, plane or bright cloud the realisations get."),
]
KeepNoise = Annotated[
    bool | None, typer.Option("--keep-noise", help="Learn the example's noise with its dust.")
]
Halves = Annotated[
    tuple[str, str] | None,
    option("FILE FILE", "Half-mission maps of the example, which describe its noise."),
]
Recipe = Annotated[Path | None, option("FILE.toml", "Settings from a file; options override them.")]


def chosen_settings(options: Mapping[str, Any], inputs: Inputs) -> tuple[dict[str, Any], Inputs]:
    """The keywords of `Model` that a command's options and recipe set, and how to read its maps."""
    from dustgen.synthesis import read_recipe
    from dustgen.synthesis.settings import ModelSettings

    settings, reading = read_recipe(options["recipe"]) if options["recipe"] else ({}, {})
    options = {**options, "J": options["octaves"]}
    for field in dataclasses.fields(ModelSettings):
        if options.get(field.name) is not None:
            settings[field.name] = options[field.name]
    # A mistake is refused before any map is read.
    ModelSettings.of(settings)
    return settings, dataclasses.replace(inputs, **reading | inputs.options())


def read_halves(paths: tuple[str, str] | None, inputs: Inputs) -> list["Maps"] | None:
    """The two halves, read with the example's options. Commas join the files of one half."""
    from dustgen.io import read

    if not paths:
        return None
    return [read(_files_of(path), **inputs.options()) for path in paths]


def _files_of(text: str) -> list[str]:
    from dustgen.io.files import parse_path

    return [text] if parse_path(text).path.exists() else text.split(",")


def model_path(inputs: Inputs, *, for_given: tuple[str, ...] = ()) -> str | None:
    """The input, if it is a model. Of the options for reading maps, only `for_given` may be set."""
    if not inputs.paths or len(inputs.paths) > 1 or not _is_model(inputs.paths[0]):
        return None
    spare = sorted(inputs.options().keys() - set(for_given))
    if spare:
        raise DustgenError(
            f"{inputs.paths[0]} is a model, and --{spare[0].replace('_', '-')} is for maps: "
            "give it to `dustgen fit`"
        )
    return inputs.paths[0]


def _is_model(path: str) -> bool:
    import h5py

    # Only a file that may be a model is worth the import of torch.
    if not h5py.is_hdf5(os.path.expanduser(path)):
        return False
    from dustgen.synthesis.model_file import is_model_file

    return is_model_file(path)


def explain(model: "Model", example: "Maps | None", skies: "Skies | None" = None) -> None:
    """Print what a model matches, what any skies will be, and what makes a flat example unfit."""
    from dustgen.io.summary import row
    from dustgen.maps.domain import Domain
    from dustgen.synthesis.description import Description

    rows = dict(model.describe())
    if skies:
        rows.pop("size", None)
        if rows.pop("envelope", None) and not model.fitted.sphere:
            rows["envelope"] = "the example is uneven, and skies get the texture beneath that"
        rows |= skies.describe()
    for heading, text in rows.items():
        typer.echo(row(heading, text))
    if example is not None and not example.healpix:
        domain = Domain.of(example[0], model.device)
        for caution in Description.of(model.fitted).cautions(example[0], domain):
            typer.echo(row("caution", str(caution)))
