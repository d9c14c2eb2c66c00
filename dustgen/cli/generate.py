"""`dustgen generate`."""

import dataclasses
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dustgen.cli.options import Device, Inputs, Overwrite, Seed, progress_bar, reads_maps
from dustgen.errors import DustgenError

if TYPE_CHECKING:
    from dustgen.maps import Maps
    from dustgen.synthesis import Model


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


@reads_maps
def generate(
    inputs: Inputs,
    output: Annotated[
        str, _option("FILE|DIR/", "A .npy, FITS or HDF5 file, or a folder for a set that can resume.", "-o", "--output")
    ],
    n: Annotated[int, _option("N", "How many realisations; 1 by default.", "-n")] = 1,
    seed: Seed = None,
    model: Annotated[str | None, _option("default|paper|gaussian", "Which statistics to match.")] = None,
    scatter: Annotated[str | None, _option("natural|none", "Vary as independent skies do, or not.")] = None,
    iterations: Annotated[int | None, _option("K", "The most steps of the descent.")] = None,
    size: Annotated[str | None, _option("HxW", "Another size, at the same pixel scale.")] = None,
    out_freqs: Annotated[str | None, _option("100,217", "Continue each pixel's spectrum to these bands.")] = None,
    beta: Annotated[float | None, _option("B", "The index for --out-freqs, needed with one band.")] = None,
    temperature: Annotated[float | None, _option("K", "The temperature for --out-freqs, likewise.")] = None,
    lmin: Annotated[float | None, _option("L", "The lowest multipole to model.")] = None,
    lmax: Annotated[float | None, _option("L", "The highest; by default the last resolved.")] = None,
    given: Annotated[
        list[str] | None, _option("FILE", "Maps to keep; the rest is drawn. Repeat for more files.")
    ] = None,
    given_fields: Annotated[str | None, _option("I", "The fields of the given maps, if they do not say.")] = None,
    given_freqs: Annotated[str | None, _option("353", "Their bands, likewise.")] = None,
    given_lmax: Annotated[float | None, _option("L", "Keep them only up to this multipole.")] = None,
    octaves: Annotated[int | None, _option("J", "The number of wavelet octaves.", "-J", "--J")] = None,
    recipe: Annotated[Path | None, _option("FILE.toml", "Settings from a file; options override them.")] = None,
    batch: Annotated[int | None, _option("N", "Realisations at once; by default sized to the memory.")] = None,
    workers: Annotated[int | None, _option("N", "Fill a folder with a local Dask cluster.")] = None,
    scheduler: Annotated[str | None, _option("ADDRESS", "Fill a folder with an existing Dask cluster.")] = None,
    shard: Annotated[str | None, _option("I/N", "Fill every Nth block of a folder, from block I.")] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Make new realisations with the statistics of an example."""
    from dustgen.io import MAP_SUFFIXES, check_output, write
    from dustgen.synthesis import Model, generate_ensemble, read_recipe

    to_folder = output.endswith(("/", "\\")) or Path(output).is_dir()
    if not to_folder:
        check_output(output, overwrite, MAP_SUFFIXES)
        if (workers, scheduler, shard) != (None, None, None):
            raise DustgenError("--workers, --scheduler and --shard fill a folder: give -o DIR/")
    settings, reading = read_recipe(recipe) if recipe else ({}, {})
    options = {"model": model, "scatter": scatter, "iterations": iterations, "size": size, "J": octaves}
    options |= {"given_lmax": given_lmax}
    options |= {"out_freqs": out_freqs, "beta": beta, "temperature": temperature, "lmin": lmin, "lmax": lmax}
    settings |= {name: value for name, value in options.items() if value is not None}
    inputs = dataclasses.replace(inputs, **reading | inputs.options())
    example = inputs.read()

    if given:
        settings["given"] = _read_given(given, given_fields, given_freqs, inputs, example)

    began = time.perf_counter()
    built = Model(example, **settings, device=device)
    _explain(built)
    with progress_bar("Generating") as progress:
        if to_folder:
            spread = {"workers": workers, "scheduler": scheduler, "shard": _shard(shard), "device": device}
            outcome = str(generate_ensemble(built, n, output, seed=seed, batch=batch, progress=progress, **spread))
        else:
            samples = built.sample(n, seed, batch=batch, progress=progress)
            write(samples, output, overwrite)
            initial, final = samples.provenance["loss"]
            outcome = (
                f"made {n} realisation{'s' * (n > 1)} with seed {samples.provenance['seed']}; the mismatch with the "
                f"targets fell from {initial:.2g} to {final:.2g}"
            )
    typer.echo(f"{output}: {outcome} ({time.perf_counter() - began:.1f} s on the {built.device.type})")


def _read_given(paths: list[str], fields: str | None, freqs: str | None, inputs: Inputs, example: "Maps") -> "Maps":
    """Given maps follow the example's convention, and have its fields and bands if they have as many unnamed maps."""
    from dustgen.io import describe, read

    maps = read(*paths, fields=fields, freqs=freqs, convention=inputs.convention)
    if (
        (fields, freqs) == (None, None)
        and maps.fields[0] == "X0"
        and maps.data[0].size // maps.data[0, 0, 0].size == len(example.fields) * example.sizes[1]
    ):
        maps = read(*paths, fields=example.fields, freqs=example.freqs, axes=inputs.axes, convention=inputs.convention)
    typer.echo(f"given:\n{describe(maps)}")
    return maps


def _explain(model: "Model") -> None:
    from dustgen.io.summary import row
    from dustgen.stats.cautions import cautions

    warnings = [("caution", str(caution)) for caution in cautions(model.example, model.domain, model.scales)]
    for heading, text in model.describe() + warnings:
        typer.echo(row(heading, text))


def _shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise DustgenError(f"--shard is {text!r}: expected I/N, such as 3/8")
    return int(match[1]), int(match[2])
