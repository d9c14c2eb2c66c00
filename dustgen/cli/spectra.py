"""`dustgen spectra`."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from dustgen.cli.options import Inputs, Output, Overwrite, option, progress_bar, reads_maps
from dustgen.errors import DustgenError

EPILOG = (
    "--mask is a binary mask, a map of hits or other weights; or a Galactic cut by the percentage "
    "that it keeps, such as gal040. Splits and observations on the sphere get gal060 unless a mask "
    "is given, or none."
)


@reads_maps
def spectra(
    inputs: Inputs,
    output: Output,
    split: Annotated[
        list[str] | None,
        option(
            "FILE,FILE", "Another split, with files as in INPUT, which is the first. Repeatable."
        ),
    ] = None,
    edges: Annotated[
        str | None, option("30,50,70|30:300:10", "Of the bins in l; by default 10 wide.")
    ] = None,
    instrument: Annotated[
        str | None, option("NAME|FILE", "Gives bandpasses, and the beams of files with none.")
    ] = None,
    apodise: Annotated[
        float | None, option("DEGREES", "The taper's width; 0 uses the mask as it is.")
    ] = None,
    purify: Annotated[bool, typer.Option(help="Whether to keep E modes out of B.")] = True,
    pixel_window: Annotated[
        bool | None,
        typer.Option(help="Whether the maps are averages over pixels, as real surveys' are."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure the auto and cross bandpowers of bands, with pure B modes."""
    from dustgen.inference import bandpowers
    from dustgen.io.output import HDF5_SUFFIXES, check_output

    check_output(output, overwrite, HDF5_SUFFIXES)
    bins = None if edges is None else _edges(edges)
    maps = _maps(replace(inputs, mask=None), split or [])
    with progress_bar("Measuring") as progress:
        powers = bandpowers(
            maps,
            inputs.mask,
            bins,
            pixel_window=pixel_window,
            apodise=apodise,
            purify=purify,
            instrument=instrument,
            progress=progress,
        )
    powers.write(output, overwrite)
    typer.echo(powers.summary())
    typer.echo(f"Wrote {output}")


def _maps(inputs: Inputs, others: list[str]) -> Any:
    """The splits, or the observation whose file holds them."""
    from dustgen.io import read
    from dustgen.io.files import parse_path
    from dustgen.sky.gathering import last_split, read_observation

    first = inputs.read(keep_beams=True)
    if others:
        rest = [read(text.split(","), **inputs.options(), keep_beams=True) for text in others]
        return [first, *rest]
    record = first.provenance.get("observation", {})
    assert inputs.paths
    is_whole_file = len(inputs.paths) == 1 and parse_path(inputs.paths[0]).name is None
    if not is_whole_file or record.get("settings", {}).get("splits", 1) == 1:
        return first
    observation = read_observation(inputs.paths[0])
    if not inputs.options():
        return observation
    # The options apply to each split as they do to the data, so the splits are read with them.
    names = [f"{inputs.paths[0]}[split_{n}]" for n in range(1, len(observation.splits))]
    splits = [read(name, **inputs.options(), keep_beams=True) for name in names]
    return replace(observation, data=first, splits=(*splits, last_split(first, splits)))


def _edges(text: str) -> list[float]:
    """From a list, or from FIRST:LAST:WIDTH."""
    try:
        if ":" not in text:
            return [float(number) for number in text.split(",")]
        first, last, width = map(int, text.split(":"))
        return list(range(first, min(last, 10**7) + 1, width))
    except ValueError:
        raise DustgenError(f"cannot read --edges {text}: write 30,50,70 or 30:300:10") from None
