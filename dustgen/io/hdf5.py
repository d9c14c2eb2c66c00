"""HDF5 files. dustgen's own hold the dataset /maps and the group /extras, each with a JSON record.

They use HDF5 1.10's layout and strings of fixed length, so that checksums cover all of their
metadata. The values have checksums too, which every reader of HDF5 tests.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dustgen.errors import DustgenError
from dustgen.io.arrays import KEYWORDS, LARGEST_KEYWORD, archive_source
from dustgen.io.record import FORMAT_VERSION, array_shape, decode, encode, stored_source, with_depth
from dustgen.io.source import Request, Source
from dustgen.maps import Maps

CHUNK_VALUES = 2**16


def open_hdf5(request: Request) -> Source:
    """The maps of an HDF5 file."""
    with h5py.File(request.path, "r", locking=False) as file:
        kind = _plain_value(file.attrs.get("format"))
        if kind == "dustgen model":
            raise DustgenError(
                "this is a model, and holds no maps: give it to `dustgen generate` or "
                "`dustgen inspect`, or open it with dustgen.Model.load"
            )
        if kind == "dustgen":
            return _open_stored(file, request)
        source = _open_foreign(file, request)
        # pixell keeps the cards of its WCS as the datasets of a group, and its maps are COSMO.
        if "wcs/CTYPE1" in file:
            cards = {key: _plain_value(value[()]) for key, value in file["wcs"].items()}
            source = replace(source, wcs=_wcs(cards), convention=source.convention or "cosmo")
        return source


def hdf5_extras(path: Path) -> dict[str, np.ndarray | None]:
    """The extras of a file by name: arrays loaded, and None for maps."""
    with h5py.File(path, "r", locking=False) as file:
        extras: dict[str, np.ndarray | None] = {}
        if _plain_value(file.attrs.get("format")) == "dustgen":
            for name, dataset in file.get("extras", {}).items():
                is_map = "axes" in decode(dataset.attrs["dustgen"])
                extras[name] = None if is_map else np.asarray(dataset[()])
        return extras


def write_hdf5(path: Path, maps: Maps, extras: Mapping[str, Maps | np.ndarray], block: int) -> None:
    """Write maps as (realisation, *input shape), with Q and U in the pixel frame."""
    # Through a Python file, a full disk is an OSError, and not a failure of HDF5's own to close.
    # With no cache of chunks, that error comes from the write and is not lost in a later flush.
    options = {"libver": ("v110", "v110"), "rdcc_nbytes": 0}
    with path.open("w+b") as raw, h5py.File(raw, "w", **options) as file:
        file.attrs.update(format=np.bytes_("dustgen"), format_version=FORMAT_VERSION)
        datasets = [(_create(file, "maps", maps, None), maps)]
        if extras:
            group = file.create_group("extras", track_order=True)
            for name, item in extras.items():
                dataset = _create(group, name, item, name)
                if isinstance(item, Maps):
                    datasets.append((dataset, item))
        # Block by block, since lazy maps and their extras may be made together.
        for start in range(0, max(len(item) for _, item in datasets), block):
            for dataset, item in datasets:
                if start < len(item):
                    dataset[start : start + block] = item[start : start + block].to_array()


def _create(group: h5py.Group, key: str, item: Maps | np.ndarray, name: str | None) -> h5py.Dataset:
    """A dataset with its record. That of an array is filled, and that of maps is not."""
    if not isinstance(item, Maps):
        dataset = group.create_dataset(key, data=item, **_with_checksums(item.shape))
        dataset.attrs["dustgen"] = np.bytes_(encode(item, name))
        return dataset
    shape = array_shape(item)
    dataset = group.create_dataset(key, shape, item[:0].data.dtype, **_with_checksums(shape))
    dataset.attrs["dustgen"] = np.bytes_(encode(item, name))
    if item.wcs is not None:
        dataset.attrs["wcs"] = np.bytes_(item.wcs.to_header_string())
    return dataset


def _with_checksums(shape: tuple[int, ...]) -> dict[str, Any]:
    """The options of a dataset that is stored in chunks, each with a checksum.

    At level 0, gzip only adds an Adler-32. HDF5's own Fletcher-32 would pass a chunk that was
    zeroed whole, since the sum of zeros is zero.
    """
    if not shape or not math.prod(shape):
        return {}
    chunk: list[int] = []
    for length in reversed(shape):
        room = CHUNK_VALUES // math.prod(chunk)
        # The last chunk along an axis is stored whole, so the parts are equal, and many or exact.
        is_split_coarsely = room < min(length, 16)
        parts = length if is_split_coarsely else math.ceil(length / room)
        chunk.insert(0, math.ceil(length / parts))
    return {"chunks": tuple(chunk), "compression": "gzip", "compression_opts": 0}


def _open_stored(file: h5py.File, request: Request) -> Source:
    """The main maps or an extra of a file that dustgen wrote."""
    extras = list(file.get("extras", ()))
    if request.name not in (None, "maps", *extras):
        raise DustgenError(
            f"there are no maps named {request.name}, only {', '.join(['maps', *extras])}"
        )
    dataset = file[f"extras/{request.name}" if request.name in extras else "maps"]
    record = decode(dataset.attrs["dustgen"])
    source = stored_source(
        record,
        dataset.shape,
        partial(_load, request.path, dataset.name),
        in_pixel_frame=record.get("convention") != "unstated",
    )
    if "depth" in record:
        depth = file.get(f"extras/{record['depth']}")
        source = with_depth(source, None if depth is None else depth[()])
    if "wcs" in dataset.attrs:
        return replace(source, wcs=_wcs(dataset.attrs["wcs"]))
    return source


def _open_foreign(file: h5py.File, request: Request) -> Source:
    """The maps among a file's datasets, described by small datasets and by attributes."""
    names: list[str] = []
    file.visit(names.append)
    datasets = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
    arrays, keywords = {}, {}
    for name, dataset in datasets.items():
        if name in KEYWORDS and dataset.size <= LARGEST_KEYWORD:
            keywords[KEYWORDS[name]] = dataset[()]
        else:
            arrays[name] = dataset.shape or (), dataset.dtype
    keywords |= _keywords(file)
    return archive_source(request, arrays, _load, lambda name: keywords | _keywords(file[name]))


def _keywords(item: h5py.HLObject) -> dict[str, Any]:
    return {KEYWORDS[key.lower()]: item.attrs[key] for key in item.attrs if key.lower() in KEYWORDS}


def _plain_value(value: Any) -> Any:
    """A value that h5py has read, as Python's own text, number or list."""
    value = np.asarray(value).tolist()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _wcs(cards: dict[str, Any] | bytes) -> Any:
    """The celestial WCS of some FITS cards, by keyword or as the text of a header."""
    from astropy.io.fits import Header

    from dustgen.io.headers import celestial_wcs

    return celestial_wcs(Header(cards) if isinstance(cards, dict) else Header.fromstring(cards))


def _load(path: Path, name: str, index: slice) -> np.ndarray:
    with h5py.File(path, "r", locking=False) as file:
        return file[name][index]
