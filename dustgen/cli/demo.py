"""`dustgen demo`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from dustgen.cli.options import Device, Overwrite, progress_bar

FILES = ("example.fits", "realisations.fits", "demo.png", "report.html", "sky.fits", "sky.png")
COUNT = 4
BASELINE_ITERATIONS = 15
MOST_NSIDE = 64


def demo(
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="The folder.")
    ] = Path("dustgen-demo"),
    size: Annotated[int, typer.Option(metavar="N", help="The side of the maps in pixels.")] = 256,
    seed: Annotated[int, typer.Option(metavar="S", help="Another seed gives another cloud.")] = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Simulate a cloud, make realisations of it, validate them, and end with a whole sky."""
    import dustgen
    from dustgen.io import check_output
    from dustgen.io.output import save_figure
    from dustgen.maps import side_by_side

    example_file, samples_file, picture, report_file, sky_file, sky_picture = (
        check_output(output / name, overwrite) for name in FILES
    )
    began = time.perf_counter()
    example = dustgen.simulate(size, seed=seed, device=device)
    typer.echo(f"Simulated one example, {example!r}.")
    model = dustgen.Model(example, device=device)
    with progress_bar("Generating") as progress:
        samples = model.sample(COUNT, seed, progress=progress)
    baseline = dustgen.Model(
        example, model="gaussian", iterations=BASELINE_ITERATIONS, device=device
    ).sample(1, seed)
    typer.echo(f"Made {COUNT} realisations and a Gaussian baseline.")
    dustgen.write(example, example_file, overwrite)
    dustgen.write(samples, samples_file, overwrite)
    shown = {"Example": example} | {f"Realisation {i + 1}": samples[i] for i in range(3)}
    save_figure(side_by_side(shown | {"Gaussian baseline": baseline}), picture, overwrite)
    report = dustgen.validate(example, samples, device=device)
    report.save(report_file, overwrite=overwrite)
    typer.echo(report.summary())

    nside = min(2 ** (size // 4).bit_length(), MOST_NSIDE)
    with progress_bar("Making a whole sky") as progress:
        sky = model.sample(1, seed, nside=nside, progress=progress)
    dustgen.write(sky, sky_file, overwrite)
    save_figure(sky.plot(), sky_picture, overwrite)
    typer.echo(f"Made a whole sky at nside {nside}.")
    seconds = time.perf_counter() - began
    typer.echo(f"Done in {seconds:.0f} s. Open {picture}, {sky_picture} and {report_file}.")
