"""`dustgen constrain`."""

from pathlib import Path
from typing import Annotated

import typer

from dustgen.cli.options import Output, Overwrite, Seed, option, progress_bar


def constrain(
    paths: Annotated[Path, typer.Argument(metavar="SPECTRA", help="A file of dustgen spectra.")],
    output: Output,
    simulations: Annotated[
        Path | None, option("FILE", "The spectra of 20 or more simulations, for the covariance.")
    ] = None,
    lmin: Annotated[
        float | None, option("L", "The lowest multipole; 30, or the first on a wide survey.")
    ] = None,
    lmax: Annotated[float, option("L", "The highest.")] = 300.0,
    moments: Annotated[
        bool, typer.Option(help="Whether the foregrounds' indices may vary over the sky.")
    ] = True,
    free: Annotated[
        str | None, option("NAMES", "More parameters to fit, such as dust.decorrelation.")
    ] = None,
    fix: Annotated[
        list[str] | None, option("NAME=VALUE", "Hold a parameter, as in lensing=1. Repeatable.")
    ] = None,
    prior: Annotated[
        list[str] | None, option("NAME=MEAN,WIDTH", "A normal prior, or NAME=flat. Repeatable.")
    ] = None,
    scatter: Annotated[
        float | None, option("F", "Of foreground bandpowers about their power laws; 0.2.")
    ] = None,
    draws: Annotated[int, option("N", "Points kept from all the Markov chains.")] = 8000,
    figures: Annotated[
        Path | None, option("DIR", "Where to draw; by default beside the output, under its name.")
    ] = None,
    sacc: Annotated[
        Path | None, option("FILE.fits", "Also write the spectra and their covariance as SACC.")
    ] = None,
    seed: Seed = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit r, lensing and foregrounds to BB spectra in several bands."""
    from dustgen import inference
    from dustgen.inference.likelihood import export
    from dustgen.io.output import HDF5_SUFFIXES, check_output, save_figure

    output = check_output(output, overwrite, HDF5_SUFFIXES)
    prefix = f"{figures}/" if figures else f"{output.with_suffix('')}_"
    pictures = [check_output(f"{prefix}{name}.png", overwrite) for name in ("bandpowers", "corner")]
    if sacc:
        export.check_sacc(sacc, overwrite)
    with progress_bar("Fitting") as progress:
        result = inference.constrain(
            paths,
            simulations,
            lmin=lmin,
            lmax=lmax,
            moments=moments,
            free=free,
            fixed=dict(text.partition("=")[::2] for text in fix or ()),
            priors=dict(text.partition("=")[::2] for text in prior or ()),
            scatter=scatter,
            draws=draws,
            seed=seed,
            progress=progress,
        )
    result.write(output, overwrite)
    typer.echo(result.summary())
    for path, figure in zip(
        pictures, (result.plot_bandpowers(), result.plot_corner()), strict=True
    ):
        save_figure(figure, path, overwrite)
    written = [output, *pictures, *(result.write_sacc(sacc, overwrite=overwrite) if sacc else ())]
    typer.echo(f"Wrote {', '.join(map(str, written))} (seed {result.provenance['seed']})")
    if not result.describes_data.all():
        raise typer.Exit(1)
