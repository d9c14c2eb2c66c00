"""dustgen observe."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

import dustgen
from dustgen.cli.options import (
    Device,
    Inputs,
    Output,
    Overwrite,
    Seed,
    option,
    progress_bar,
    reads_maps,
)
from dustgen.errors import DustgenError

if TYPE_CHECKING:
    from dustgen.maps import Maps
    from dustgen.sky.observation import Observation


@reads_maps
def observe(
    inputs: Inputs,
    output: Output,
    instrument: Annotated[
        str,
        option(
            "NAME|FILE",
            "planck, wmap, haslam, cbass, litebird, litebird_early, so_sat, so_lat or a TOML "
            "file; join them with +.",
        ),
    ],
    dust_model: Annotated[
        str | None,
        option(
            "galaxy|gaussian", "The foregrounds, without INPUT; the Galaxy by default.", "--dust"
        ),
    ] = None,
    n: Annotated[
        int | None, option("N", "How many skies; one, or as many as INPUT has.", "-n")
    ] = None,
    nside: Annotated[int | None, option("N", "Of HEALPix maps; that of INPUT, or 256.")] = None,
    like: Annotated[str | None, option("FILE", "Observe on the pixels of this map.")] = None,
    hits: Annotated[
        str | None,
        option("FILE|none", "A hit map; on the sphere, the instrument's own survey by default."),
    ] = None,
    hits_frame: Annotated[str | None, option("G|C|E", "That of a hit map with none.")] = None,
    splits: Annotated[int, option("K", "Also make K splits, with independent noise.")] = 1,
    bandpasses: Annotated[
        str | None, option("FOLDER|A,B", "Measured bandpasses for the instrument's bands.")
    ] = None,
    components: Annotated[
        str, option("A,B", "Besides dust: cmb, synchrotron, freefree, ame, sz, co; or none.")
    ] = "cmb,synchrotron",
    r: Annotated[
        float | None, option("R", "The tensor-to-scalar ratio; 0 by default.", "--r", "-r")
    ] = None,
    lensing: Annotated[float | None, option("A", "The lensing amplitude; 1 by default.")] = None,
    dust_amplitude: Annotated[
        float | None, option("D", "Scale the dust to this D_l at 353 GHz, in uK_CMB^2.")
    ] = None,
    dust_spectrum: Annotated[
        str | None, option("BB|EE|TT", "That of --dust-amplitude; BB, or TT for I alone.")
    ] = None,
    dust_ell: Annotated[float, option("L", "The multipole of --dust-amplitude.")] = 80.0,
    beta: Annotated[
        float | None, option("B", "The dust's index, where its bands do not tell it; 1.54.")
    ] = None,
    temperature: Annotated[
        float | None, option("K", "The dust's temperature, likewise; 20.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        option(
            "NAME=VALUE",
            "Another parameter, such as synchrotron.beta=-3 or galaxy.te=0.3. Repeatable.",
            "--set",
        ),
    ] = None,
    noise_factor: Annotated[
        float | None, option("F", "Multiplies the instrument's noise; 1 by default, 0 adds none.")
    ] = None,
    out_freqs: Annotated[
        str | None, option("100,143", "Only these of the instrument's bands.")
    ] = None,
    out_fields: Annotated[
        str | None, option("Q,U", "The fields to observe; by default the dust's.")
    ] = None,
    out_beam: Annotated[
        str | None, option("FWHM", "One beam in place of the instrument's.")
    ] = None,
    out_unit: Annotated[str, option("UNIT", "Of the data.")] = "uK_CMB",
    pixel_window: Annotated[
        bool, typer.Option(help="Whether HEALPix maps are averaged over their pixels.")
    ] = True,
    truth: Annotated[bool, typer.Option(help="Whether to keep the components' maps.")] = True,
    store: Annotated[
        str | None, option("FOLDER", "Keep the Galaxy's realisations here, and reuse them.")
    ] = None,
    seed: Seed = None,
    start: Annotated[
        int, option("I", "The index of the first sky, to observe a set in parts with one seed.")
    ] = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Observe the Galaxy, or dust maps, and the CMB with an instrument, and keep the truth."""
    from dustgen.io import RICH_SUFFIXES, check_output
    from dustgen.io.fits_writer import check_columns
    from dustgen.io.output import HDF5_SUFFIXES
    from dustgen.maps.axes import field_names
    from dustgen.maps.units import listed
    from dustgen.settings import assignments
    from dustgen.sky import instruments

    check_output(output, overwrite, RICH_SUFFIXES)
    chosen = instruments.instrument(instrument)
    parameters = assignments(settings or ())
    dust = _dust(inputs, dust_model)
    is_healpix = like is None and (isinstance(dust, str | None) or dust.healpix)
    if is_healpix and n and output.suffix.lower() not in HDF5_SUFFIXES:
        bands = len(listed(out_freqs or chosen.freqs))
        fields = out_fields or getattr(dust, "fields", "IQU")
        check_columns(n * bands * len(field_names(fields)))
    with progress_bar("Observing") as progress:
        result = dustgen.observe(
            dust,
            chosen,
            n=n,
            nside=nside,
            like=like,
            hits=hits,
            hits_frame=hits_frame,
            splits=splits,
            bandpasses=bandpasses,
            pixel_window=pixel_window,
            truth=truth,
            store=store,
            components=components,
            r=r,
            lensing=lensing,
            dust_amplitude=dust_amplitude,
            dust_spectrum=dust_spectrum,
            dust_ell=dust_ell,
            beta=beta,
            temperature=temperature,
            parameters=parameters,
            noise=noise_factor,
            bands=out_freqs,
            fields=out_fields,
            beam=out_beam,
            pixel_size=inputs.pixel_size,
            unit=out_unit,
            seed=seed,
            start=start,
            device=device,
            progress=progress,
        )
        result.write(output, overwrite)

    typer.echo(_summary(result))
    observed = result.instrument.freqs
    left_out = [f"{freq:g}" for freq in chosen.freqs if freq not in observed]
    if left_out and not out_freqs:
        typer.echo(
            f"Left out {', '.join(left_out)} GHz, "
            "where only I is measured; --out-fields I keeps every band."
        )
    skies = "1 sky" if len(result.data) == 1 else f"{len(result.data)} skies"
    seed = result.data.provenance["seed"]
    parts = "the data" + f", in {splits} splits," * (splits > 1) + " and the truth" * truth
    typer.echo(f"Wrote {output}: {parts} of {skies}, with seed {seed}.")


def _dust(inputs: Inputs, model: str | None) -> "Maps | str | None":
    """The maps of INPUT; or else "gaussian", or None for the Galaxy."""
    if inputs.paths and model:
        raise DustgenError("INPUT and --dust each give the dust: keep one of them")
    if inputs.paths:
        # For one file --pixel-size may differ from its own, and so rescale it.
        # Several need it to be brought to one grid.
        return replace(inputs, pixel_size=None).read() if len(inputs.paths) == 1 else inputs.read()
    if inputs.options():
        name = min(inputs.options()).replace("_", "-")
        raise DustgenError(
            f"--{name} describes INPUT, and there is none: choose what is observed with --hits, "
            "--like, --out-freqs, --out-fields, --out-beam and --out-unit"
        )
    if model not in (None, "galaxy", "gaussian"):
        raise DustgenError(f"--dust is {model}: give galaxy or gaussian, or dust maps as INPUT")
    return model if model == "gaussian" else None


def _summary(result: "Observation") -> str:
    """The sky's parameters, and a table of each band's beam and noise."""
    import numpy as np

    data = result.data
    record = data.provenance["observation"]
    values = [f"{name} = {x:.6g}" for name, x in record["parameters"].items() if x is not None]
    lines = [f"Sky: {', '.join(record['components'])}; {', '.join(values)}"]
    if "dust.beta" in result.truth and record["dust"].get("model") != "galaxy":
        beta = np.nanmedian(result.truth["dust.beta"][0].data)
        temperature = np.nanmedian(result.truth["dust.temperature"][0].data)
        lines.append(f"Dust: median β {beta:.3g} and T {temperature:.3g} K")
    if data.healpix:
        window = "beam and pixel window" if record["transfer"]["pixel_window"] else "beam alone"
        grid = f"nside {data.healpix.nside}, frame {data.healpix.frame or 'unknown'}"
        lines.append(f"Maps: {grid}; {window}, to ℓ = {record['transfer']['lmax']}")
    if result.hits is not None:
        hits = result.hits.data
        lines.append(
            f"Survey: {(hits > 0).mean():.0%} of the pixels, with mean hits of {hits.mean():.3g}; "
            "the noise below is that at hits of 1"
        )
    lines += [
        *(f"Note: {note}" for note in data.notes),
        f"{'GHz':>8} {'beam':>7}  noise of {', '.join(data.fields)} in a pixel, {data.units[0]}",
    ]
    assert data.freqs is not None and data.beams is not None
    for freq, beams, noise in zip(data.freqs, data.beams, result.noise, strict=True):
        levels = "".join(f"{rms:10.3g}" for rms in noise)
        lines.append(f"{freq:8g} {beams[0]:6.3g}′ {levels}")
    return "\n".join(lines)
