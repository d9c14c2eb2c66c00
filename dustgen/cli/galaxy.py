"""`dustgen galaxy`."""

import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dustgen.cli.options import Device, Overwrite, Seed, option, progress_bar
from dustgen.cli.skies import (
    Footprint,
    Like,
    TemplateConvention,
    TemplateFrame,
    TemplateUnit,
    _read_template,
)
from dustgen.errors import DustgenError

if TYPE_CHECKING:
    from dustgen.galaxy.synchrotron import Synchrotron

# Help must not import torch, so this repeats `PARAMETERS`. A test holds the two together.
EPILOG = """\b
Parameters of --set, with their defaults and plausible ranges:
  amplitude                1      0.7 to 1.3     factor on I, Q and U; 1 is Planck's
  slope                    -2.42  -2.7 to -2.2   d ln C_l / d ln l of EE and BB
  bb_ee                    0.54   0.4 to 0.7     BB / EE, at fixed EE
  te                       0.36   0.2 to 0.5     the TE correlation
  tb                       0.05   -0.05 to 0.15  the TB correlation
  beta                     1.53   1.4 to 1.7     mean spectral index
  temperature              19.6   16 to 24       mean temperature, in K
  beta_variation           0.04   0 to 0.1       rms of beta over the sky
  temperature_variation    1.5    0 to 3         rms of T over the sky, in K
  decorrelation            0.002  0 to 0.009     1 - the BB correlation of 217 and 353 GHz
  non_gaussianity          1      0 to 2         of filaments and clumps; 0 is the Gaussian twin
  synchrotron.amplitude    1      0.7 to 1.3     factor on I, Q and U
  synchrotron.beta         -3.1   -3.3 to -2.9   mean spectral index
  synchrotron.correlation  0.2    0 to 0.4       of its texture with the dust's
  large_scales             planck, or drawn for new ones under the same envelope
  iterations               the steps of the descent
"""


def galaxy(
    output: Annotated[
        Path | None, option("FILE", "A FITS, HDF5 or .npy file.", "-o", "--output")
    ] = None,
    nside: Annotated[
        int | None, option("N", "Of the HEALPix maps, or of a patch's pixels; 256 by default.")
    ] = None,
    like: Like = None,
    patch: Annotated[
        str | None, option("LON,LAT,SIZE", "A flat patch, in Galactic degrees; or add ,C or ,E.")
    ] = None,
    footprint: Footprint = None,
    freqs: Annotated[
        str | None, option("95,150", "Bands in GHz, or with a unit (250um); 353 by default.")
    ] = None,
    instrument: Annotated[
        str | None, option("NAME|FILE", "Its bandpasses, with no beam and no noise.")
    ] = None,
    unit: Annotated[str, option("UNIT", "Such as uK_CMB or MJy/sr.")] = "uK_RJ",
    n: Annotated[int, option("N", "How many skies.", "-n")] = 1,
    seed: Seed = None,
    start: Annotated[int, option("I", "The number of the first sky of the seed.")] = 0,
    settings: Annotated[
        list[str] | None, option("NAME=VALUE", "A parameter from below. Repeatable.", "--set")
    ] = None,
    components: Annotated[str, option("A,B", "dust, synchrotron or both.")] = "dust",
    template: Annotated[
        str | None, option("FILE", "I, Q and U at 353 GHz, in place of Planck's large scales.")
    ] = None,
    template_unit: TemplateUnit = None,
    template_frame: TemplateFrame = None,
    template_convention: TemplateConvention = None,
    store: Annotated[
        Path | None,
        option("DIR", "Keep realisations here. With one seed, other parameters need no descent."),
    ] = None,
    export: Annotated[
        Path | None, option("DIR", "Write one sky for PySM, litebird_sim and TOAST.")
    ] = None,
    plot: Annotated[
        Path | None, option("FILE", "Draw the first sky, in a .png, .pdf, .svg or .jpg file.")
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Make I, Q and U skies of our Galaxy, with no example."""
    options = locals() | {"given_fields": None, "given_freqs": None}
    from dustgen.galaxy import Galaxy
    from dustgen.galaxy.export import CONFIGURATION
    from dustgen.galaxy.export import export as export_sky
    from dustgen.galaxy.foregrounds import plan, sample_foregrounds
    from dustgen.io import MAP_SUFFIXES, check_output, describe, write
    from dustgen.io.output import FIGURE_SUFFIXES, save_figure
    from dustgen.runtime import pick_seed
    from dustgen.settings import assignments
    from dustgen.sky import instruments

    if not (output or export or plot):
        raise DustgenError("there is nowhere to write: give -o FILE, --export DIR or --plot FILE")
    if plot:
        check_output(plot, overwrite, FIGURE_SUFFIXES)
    if output:
        check_output(output, overwrite, MAP_SUFFIXES)
    if export:
        check_output(export / CONFIGURATION, overwrite)
        if n != 1 or like or patch:
            raise DustgenError("--export writes one HEALPix sky: omit -n, --like and --patch")
    if freqs and instrument:
        raise DustgenError("--freqs and --instrument each set the bands: give only one of them")
    bands = instruments.instrument(freqs or instrument) if freqs or instrument else None

    parameters = assignments(settings or ())
    has_dust, synchrotron = _components(components, parameters)
    if parameters.keys() & {"template", "device"}:
        raise DustgenError("--set takes no template or device: give --template or --device")
    if not template and (template_unit or template_frame or template_convention):
        raise DustgenError("there is no template to describe: add --template FILE")
    large_scales = _read_template(options) if template else None
    model = Galaxy(**parameters, template=large_scales, device=device)
    seed = pick_seed(seed)
    grid, lines = plan(model, seed, n, start, store, nside, like, footprint, patch)
    typer.echo("\n".join(f"{heading:<10} {line}" for heading, line in lines))

    began = time.perf_counter()
    with ExitStack() as stack:
        progress = stack.enter_context(progress_bar("Drawing"))
        if (output or plot) and export and not store:
            store = Path(stack.enter_context(TemporaryDirectory()))
        shared: dict[str, Any] = {"footprint": footprint, "store": store, "progress": progress}
        shared |= {"dust": has_dust, "synchrotron": synchrotron}
        if output or plot:
            where: dict[str, Any] = {"start": start, "nside": nside, "like": like, "patch": patch}
            maps = sample_foregrounds(
                model, n, seed, freqs=bands or 353, unit=unit, **shared, **where
            )
        if output:
            write(maps, output, overwrite)
        if plot:
            save_figure(maps.plot(), plot, overwrite)
        if export:
            shared |= {"nside": grid.nside, "freqs": bands, "overwrite": overwrite}
            export_sky(model, export, seed, start, **shared)
    if output:
        typer.echo(f"\n{describe(maps)}")
    written = " and ".join(
        str(path) for path in (output, export and export / CONFIGURATION, plot) if path
    )
    skies = "1 sky" if n == 1 else f"{n} skies"
    typer.echo(f"Wrote {written}: {skies} with seed {seed} ({time.perf_counter() - began:.1f} s)")


def _components(text: str, parameters: dict[str, Any]) -> tuple[bool, "Synchrotron | None"]:
    """Whether there is dust, and any synchrotron, whose parameters are taken from the others."""
    from dustgen.galaxy.synchrotron import Synchrotron

    names = {name.strip().lower() for name in text.split(",")}
    if not names <= {"dust", "synchrotron"}:
        raise DustgenError(f"--components is {text!r:.60}: give dust, synchrotron or both")
    keys = [key for key in parameters if key.startswith("synchrotron.")]
    own = {key.removeprefix("synchrotron."): parameters.pop(key) for key in keys}
    if own and "synchrotron" not in names:
        raise DustgenError(f"{keys[0]} is set, with no synchrotron: add it to --components")
    return "dust" in names, Synchrotron.of(own) if "synchrotron" in names else None
