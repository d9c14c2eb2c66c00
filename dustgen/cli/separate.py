"""`dustgen separate`."""

import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from dustgen.cli.options import Device, Inputs, Output, Overwrite, Seed, noise_option, progress_bar, reads_maps
from dustgen.errors import DustgenError


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


@reads_maps
def separate(
    inputs: Inputs,
    output: Output,
    method: Annotated[
        str, _option("NAME", "parametric (the default), gibbs, ilc, fastica, gmca, lgmca or smica.")
    ] = "parametric",
    instrument: Annotated[str | None, _option("NAME|FILE", "Gives bandpasses, beams and noise: planck+wmap.")] = None,
    noise: Annotated[
        str | None, _option("RMS|FILE", "Per pixel, in the maps' unit: one, one per band, or files of rms maps.")
    ] = None,
    components: Annotated[str | None, _option("cmb,dust", "What to separate.")] = None,
    sources: Annotated[int | None, _option("N", "The number of sources, for blind methods.")] = None,
    fix: Annotated[list[str] | None, _option("NAME=VALUE", "Hold a parameter at a number or a map; repeats.")] = None,
    free: Annotated[str | None, _option("NAMES", "Parameters to fit besides the usual ones.")] = None,
    shared: Annotated[str | None, _option("NAMES", "Spectral parameters with one value in each region.")] = None,
    regions: Annotated[
        str | None, _option("SIDE|FILE", "Tiles of this many pixels a side, or a map of labels.")
    ] = None,
    posterior: Annotated[bool, typer.Option("--posterior", help="Sample each pixel's posterior.")] = False,
    chains: Annotated[int | None, _option("N", "Markov chains.")] = None,
    draws: Annotated[int | None, _option("N", "Draws kept from each chain.")] = None,
    settings: Annotated[
        list[str] | None, _option("NAME=VALUE", "Any option of the method, as a line of TOML; repeats.", "--set")
    ] = None,
    recipe: Annotated[Path | None, _option("FILE.toml", "Options of the method; the command line wins.")] = None,
    figures: Annotated[Path | None, _option("DIR", "Where to draw maps, residuals, spectra and a corner plot.")] = None,
    seed: Seed = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Separate maps in several bands into the CMB and foregrounds."""
    from dustgen import separation
    from dustgen.io import RICH_SUFFIXES, check_output

    check_output(output, overwrite, RICH_SUFFIXES)
    if figures:
        from dustgen.separation.figures import FIGURES, save_figures

        for name in FIGURES:
            check_output(figures / name, overwrite)
    options = _options(recipe, settings or [])
    maps = inputs.read(keep_beams=True, need_convention=False)
    given: dict[str, Any] = {"sources": sources, "chains": chains, "draws": draws, "posterior": posterior or None}
    lists = {"components": components, "free": free, "shared": shared}
    given |= {name: text.split(",") for name, text in lists.items() if text}
    given |= {"regions": regions and (int(regions) if regions.lstrip("-").isdigit() else _map(regions, inputs))}
    _merge(options, {name: value for name, value in given.items() if value is not None})
    if fix:
        _merge(options, {"fixed": dict(_fixed(text, inputs) for text in fix)})
    common: dict[str, Any] = {"instrument": instrument, "seed": seed, "device": device}
    common["noise"] = noise_option(noise, inputs) if noise else None
    if misplaced := options.keys() & {*common, "method", "data", "progress"}:
        raise DustgenError(f"{min(misplaced)} is not an option of the method: give it on the command line")
    with progress_bar("Separating") as progress:
        result = separation.separate(maps, method, progress=progress, **common, **options)
    result.write(output, overwrite)
    typer.echo(result.summary())
    written = [output, *(save_figures(result, figures, overwrite) if figures else [])]
    drawn = f" (seed {result.provenance['seed']})" if result.quality.keys() & {"rhat"} or method == "gibbs" else ""
    typer.echo(f"wrote {', '.join(map(str, written))}{drawn}")


def _options(recipe: Path | None, lines: list[str]) -> dict[str, Any]:
    from dustgen.sky.tables import read_toml

    options = read_toml(recipe) if recipe else {}
    for line in lines:
        name, _, value = line.partition("=")
        try:
            _merge(options, tomllib.loads(f'{name}="{value}"' if _is_word(value) else line))
        except tomllib.TOMLDecodeError as error:
            raise DustgenError(f"cannot read --set {line} ({error}): write NAME=VALUE, as in draws=1000") from None
    return options


def _is_word(text: str) -> bool:
    """Whether a value is text that TOML would want in quotes."""
    return text.isidentifier() and text not in ("true", "false", "inf", "nan")


def _merge(options: dict[str, Any], more: dict[str, Any]) -> None:
    for name, value in more.items():
        if isinstance(value, dict) and isinstance(options.get(name), dict):
            _merge(options[name], value)
        else:
            options[name] = value


def _map(path: str, inputs: Inputs) -> Any:
    from dustgen.io import read

    return read(path, patch=inputs.patch, plain=True)


def _fixed(text: str, inputs: Inputs) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    if not value:
        raise DustgenError(f"cannot read --fix {text}: write NAME=NUMBER or NAME=FILE, as in dust.temperature=19.6")
    with suppress(ValueError):
        return name, float(value)
    return name, _map(value, inputs)
