"""Reading maps.

Each file is opened as a `Source` (`files`), the settings are shared out among the files and held
against what they say (`options`, `conflicts`), and then the values are loaded (`pipeline`).
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.io.conflicts import check_beam_area, check_convention, checked_inputs
from dustgen.io.conventions import PLAIN, has_q_or_u
from dustgen.io.files import file_format, open_source, parse_path
from dustgen.io.options import InputFile, share_options
from dustgen.io.output import PathLike
from dustgen.io.parsing import reading
from dustgen.io.pipeline import AS_STORED, load_maps
from dustgen.io.record import DEPTH
from dustgen.io.settings import ReadSettings
from dustgen.io.source import Request, Source
from dustgen.maps import Maps
from dustgen.maps.grid import SKY_CONVENTIONS, valid_pixels


def read(
    *paths: PathLike | Sequence[PathLike],
    fields: str | Sequence[str] | None = None,
    freqs: Any = None,
    unit: str | Sequence[str | None] | None = None,
    beam: Any = None,
    beam_area: Any = None,
    offset: Any = None,
    pixel_size: float | str | None = None,
    convention: str | None = None,
    axes: str | Sequence[str] | None = None,
    patch: str | Sequence[Any] | None = None,
    mask: Any = None,
    periodic: bool | None = None,
    keep_beams: bool = False,
    need_convention: bool = True,
    plain: bool = False,
) -> Maps:
    """Maps from FITS, HEALPix, .npy, .npz or HDF5 files, on one grid, in one unit and at one beam.

    The options say what the files do not, and win where they do. Each that is an angle, a
    frequency or a unit may be astropy's. A file that dustgen wrote comes back as it was stored.

    Parameters
    ----------
    *paths
        Files, or one folder of realisations. "FILE[NAME]" picks an HDU, column, dataset or extra.
    fields
        Names such as "I,Q,U": along an axis of each array, or one per file. Some of the names that
        a file states pick out those maps.
    freqs
        GHz, or text such as "250um", in the same way.
    unit
        What the values are in, such as "MJy/sr": one for all, or one per file. It converts nothing.
    beam
        The FWHM, in arcmin or with a unit: one for all, or one per file.
    beam_area
        In arcsec² or with a unit, for maps in Jy/beam whose beam is not Gaussian. They are
        converted to MJy/sr.
    offset
        A zero level that is added to the values, in their unit: one for all, or one per file.
    pixel_size
        In arcmin or with a unit. It resamples nothing.
    convention
        "iau" or "cosmo", or "pixel" for Q and U whose angles already run from x to y.
    axes
        The leading axes of a bare array, such as "field,band", where their lengths do not tell.
        "band" takes the columns of a HEALPix table for bands.
    patch
        A flat patch of a whole sky: (lon, lat, size) in degrees, and optionally their frame; or
        (SkyCoord, size).
    mask
        An array or file that is 0 at pixels to leave out.
    periodic
        Whether opposite edges join; by default found from the maps when they are used.
    keep_beams
        Leave each channel at its own resolution.
    need_convention
        If false, Q and U of no stated convention are left as they are, for work on single pixels.
    plain
        Take the values as they are, for maps of noise or labels: they may be zero or constant, and
        are never turned.

    Returns
    -------
    Maps
        Their `data` has axes (realisation, band, field, y, x), with Q and U in the pixel frame and
        NaN at missing pixels. Their `notes` list what was done or assumed. A large set of
        realisations is loaded only as it is used.
    """
    keywords = {name: value for name, value in locals().items() if name != "paths"}
    settings = ReadSettings(**keywords)
    files = _open_inputs(paths, settings)

    as_stored = len(files) == 1 and files[0].source.stored and beam is None
    maps = load_maps(files, replace(settings, keep_beams=keep_beams or as_stored or plain))
    if plain:
        is_unmarked = has_q_or_u(maps.fields) and maps.convention is None
        return maps.replace(convention=PLAIN) if is_unmarked else maps
    if convention and "X1" in maps.fields:
        # Two of the unnamed maps may well be the Q and U that it was meant for.
        check_convention(maps)
    # An extra, such as a map of flags, may well be constant.
    is_extra = as_stored and files[0].request.name
    if not is_extra:
        _check_usable(maps[0], ", ".join(str(file.request) for file in files))
    return maps


def read_extras(path: PathLike) -> dict[str, Maps | np.ndarray]:
    """What `write` stored beside a file's maps.

    Parameters
    ----------
    path
        A FITS or HDF5 file.

    Returns
    -------
    dict
        The maps and arrays by name, in the order written. It is empty for any other file.
    """
    request = parse_path(path)
    with reading(request):
        kind = None if os.path.isdir(request.path) else file_format(request.path)
        if kind == "FITS":
            from dustgen.io.fits import fits_extras

            arrays = fits_extras(request.path)
        elif kind == "HDF5":
            from dustgen.io.hdf5 import hdf5_extras

            arrays = hdf5_extras(request.path)
        else:
            return {}
    return {
        name: _stored_maps(Request(request.path, name)) if values is None else values
        for name, values in arrays.items()
        if not name.startswith(DEPTH)
    }


def read_samples(path: PathLike, example: Maps) -> Maps:
    """Realisations of an example, made by dustgen or by any other program.

    Parameters
    ----------
    path
        A file or a folder. A bare array has shape (n, *input shape), as `write` makes it; its maps
        may be of another size than the example's.
    example
        Gives the fields, bands, units, beams, grid and convention that the file does not state.

    Returns
    -------
    Maps
        Their `data` has axes (n, band, field, y, x).
    """
    file = open_input(parse_path(path))
    source = file.source
    if source.stored:
        return load_maps([file], AS_STORED)
    if example.healpix:
        return read(path)

    wcs = source.wcs
    pixel_size = source.pixel_size
    if wcs is None:
        resized = example[:0].replace(data=np.empty((0, 1, 1, *source.shape[-2:])))
        wcs = resized.wcs
        pixel_size = pixel_size or example.pixel_size
    completed = replace(
        source,
        axes=_sample_axes(source, example, path),
        fields=source.fields or example.fields,
        freqs=source.freqs or example.freqs,
        units=source.units or example.units,
        beams=example.beams if source.beams is None else source.beams,
        pixel_size=pixel_size,
        wcs=wcs,
        has_blanks=False,
        has_square_pixels=source.wcs is None,
    )
    settings = replace(AS_STORED, convention=_sample_convention(file, example))
    return load_maps([replace(file, source=completed)], settings)


def open_input(request: Request) -> InputFile:
    """A file with nothing loaded yet."""
    with reading(request):
        return InputFile(request, open_source(request))


def _open_inputs(paths: Sequence[Any], settings: ReadSettings) -> list[InputFile]:
    """The files, each with its own share of the settings, unless those conflict with them."""
    requests = []
    for item in paths:
        for path in item if isinstance(item, list | tuple) else [item]:
            requests.append(replace(parse_path(path), settings=settings))
    if not requests:
        raise DustgenError("no input: give one or more FITS, .npy, .npz or HDF5 files")

    files = [open_input(request) for request in requests]
    files = checked_inputs(share_options(files, settings))
    if not settings.plain:
        check_beam_area(files)
    if settings.periodic is not None and files[0].source.healpix:
        raise DustgenError(
            f"{requests[0]}: a whole sphere has no edges: leave out --periodic or --open"
        )
    if settings.patch is None:
        return files
    from dustgen.io.healpix_patch import cut_in_pairs

    return cut_in_pairs(files)


def _stored_maps(request: Request) -> Maps:
    return load_maps([open_input(request)], AS_STORED)


def _sample_axes(source: Source, example: Maps, path: PathLike) -> tuple[str, ...]:
    """The leading axes of an array of samples, whose bands and fields are the example's."""
    bands, fields = example.sizes[1:3]
    inner = example.array_axes[1:]
    for axes in (source.axes, ("realisation", *inner), inner, ("realisation", "band", "field")):
        if axes is None or len(axes) != len(source.shape) - 2:
            continue
        lengths = dict(zip(axes, source.shape, strict=False))
        if (lengths.get("band", 1), lengths.get("field", 1)) == (bands, fields):
            return axes
    expected = ", ".join(map(str, example[:0].to_array().shape[1:]))
    raise DustgenError(
        f"{path}: the samples have shape {source.shape}, and the example's fields and bands "
        f"need (n, {expected})"
    )


def _sample_convention(file: InputFile, example: Maps) -> str | None:
    """The convention that samples state, or else the one that `write` would have given them."""
    if file.source.convention in (*SKY_CONVENTIONS, "pixel"):
        return file.source.convention
    is_turned_back = example.wcs is None or file_format(file.request.path) == "FITS"
    if is_turned_back and example.convention in SKY_CONVENTIONS:
        return example.convention
    return "pixel"


def _check_usable(maps: Maps, origin: str) -> None:
    valid = maps.valid
    if not valid.any():
        raise DustgenError(
            f"{origin}: every pixel is masked (NaN, blank or left out by the mask) in some map"
        )
    values = valid_pixels(maps.data, valid)
    if valid.size > 1 and (values == values[..., :1]).all():
        raise DustgenError(f"{origin}: every map is constant, so there is nothing to learn from it")
