"""The steps from open files to one set of maps."""

import math
from functools import partial

import numpy as np

from dustgen.io.assembly import assemble
from dustgen.io.loading import channels, load_input
from dustgen.io.masks import masked, read_mask
from dustgen.io.options import InputFile
from dustgen.io.parsing import quiet_parsers, reading
from dustgen.io.parts import Part, with_names
from dustgen.io.polarisation import in_pixel_frame, paired, under_one_convention, with_convention
from dustgen.io.settings import ReadSettings
from dustgen.io.source import WORKING_BYTES
from dustgen.maps import LazyMaps, Maps
from dustgen.maps.base import check_memory

LAZY_VALUES = 2**24
"""A set of realisations with more values than this stays on disk."""
AS_STORED = ReadSettings(keep_beams=True, need_convention=False)
"""The settings that give back what `write` stored."""


def load_maps(files: list[InputFile], settings: ReadSettings) -> Maps:
    """The maps of some files. One large set of realisations is loaded only as it is used."""
    mask = None if settings.mask is None else read_mask(settings.mask)
    if len(files) > 1 or not _stays_on_disk(files[0]):
        return _load(files, settings, mask, slice(None))
    first = _load(files, settings, mask, slice(0, 1))
    count = files[0].source.shape[0]
    maps = LazyMaps(first, count, partial(_load_values, files, settings, mask, False))
    if first.original is None:
        return maps
    load = partial(_load_values, files, settings, mask, True)
    return maps.replace(original=LazyMaps(first.original, count, load))


def _stays_on_disk(file: InputFile) -> bool:
    source = file.source
    with reading(file.request):
        is_set = file.layout[:1] == ("realisation",) and source.shape[0] > 1
    is_large = math.prod(source.shape) > LAZY_VALUES or file.request.path.is_dir()
    return is_set and is_large and source.seekable


def _load_values(
    files: list[InputFile],
    settings: ReadSettings,
    mask: Part | None,
    original: bool,
    start: int,
    stop: int,
) -> np.ndarray:
    maps = _load(files, settings, mask, slice(start, stop))
    return (maps.original if original else maps).data


@quiet_parsers()
def _load(files: list[InputFile], settings: ReadSettings, mask: Part | None, index: slice) -> Maps:
    """A slice of the files' first axis, masked, turned to the pixel frame and put on one grid."""
    parts = []
    for file in files:
        parts += _load_parts(file, settings, index, WORKING_BYTES * len(files))
    parts = with_names(parts)
    # Pairing Q with U moves fields, so their order is put back at the end.
    field_order = list(dict.fromkeys(name for part in parts for name in part.maps.fields))

    parts = paired(parts)
    if mask is not None:
        parts = masked(parts, mask)
    parts = [in_pixel_frame(part, settings.need_convention) for part in parts]
    parts = under_one_convention(parts)

    # HEALPix tables come already cut to a patch, and images of the whole sky do not.
    is_cut = all(file.source.patch for file in files)
    patch = None if is_cut else settings.patch
    source = files[0].source
    as_stored = source.stored and settings.keep_beams and len(parts) == 1
    if patch is None and (as_stored or source.has_square_pixels):
        maps = parts[0].maps
    else:
        maps = assemble(parts, keep_beams=settings.keep_beams, patch=patch, plain=settings.plain)

    if list(maps.fields) != field_order:
        maps = channels(maps, fields=[maps.fields.index(name) for name in field_order])
    return maps.replace(notes=tuple(dict.fromkeys(maps.notes)))


def _load_parts(
    file: InputFile, settings: ReadSettings, index: slice, bytes_per_value: int
) -> list[Part]:
    """The maps of one file, with Q and U still in their convention."""
    source = file.source
    convention = settings.convention
    if settings.plain and source.stored and source.patch is None:
        # Plain maps that dustgen turned as it wrote them must be turned back.
        convention = None

    parts = []
    with reading(file.request):
        shape = (len(range(source.shape[0])[index]), *source.shape[1:])
        check_memory(shape, bytes_per_value, "crop them, or take a --patch")
        for maps in load_input(file, index):
            maps = maps.replace(convention=source.convention)
            if settings.periodic is not None:
                maps = maps.replace(periodic=settings.periodic)
            part = Part(
                str(file.request),
                maps,
                named=file.fields is not None,
                in_pixel_frame=source.in_pixel_frame,
                handedness=source.handedness,
                was_bare=source.was_bare,
            )
            parts.append(with_convention(part, convention, plain=settings.plain))
    return parts
