"""A fitted model as a JSON record and named arrays, in memory and in HDF5.

The record is a tree of the model's dataclasses. Only the types in `TYPES` are ever built from it,
so loading a file runs no code of the file's.
"""

import dataclasses
import hashlib
import json
import os
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch

from dustgen.errors import DustgenError
from dustgen.io import atomic_output, check_output
from dustgen.io.output import PathLike
from dustgen.maps import Healpix, Maps, Noise
from dustgen.maps.base import check_memory
from dustgen.maps.stretch import Stretch
from dustgen.stats.scales import Scales
from dustgen.synthesis.covariance import SpectralCovariance
from dustgen.synthesis.derived import DerivedMaps
from dustgen.synthesis.envelope import Envelope
from dustgen.synthesis.fitting import FittedModel
from dustgen.synthesis.polarisation import EBPolarisation, LocalPolarisation
from dustgen.synthesis.setup import Binning, Setup
from dustgen.synthesis.steps import Mixing, Stretches
from dustgen.synthesis.target import Target
from dustgen.synthesis.texture import Texture
from dustgen.synthesis.transform import Transform
from dustgen.version import __version__

FORMAT, FORMAT_VERSION = b"dustgen model", 1
SUFFIXES = (".h5", ".hdf5")
TYPES = {
    kind.__name__: kind
    for kind in (
        *(FittedModel, Setup, Binning, Scales, SpectralCovariance, DerivedMaps, Target, Texture),
        *(Transform, EBPolarisation, LocalPolarisation, Stretches, Stretch, Mixing, Noise),
        *(Envelope, Healpix),
    )
}
DESCRIPTION = (
    *("fields", "freqs", "units", "calibrations", "beams", "noise", "pixel_size"),
    *("periodic", "convention", "layout", "healpix"),
)
"""What is kept of `Maps`, besides their size, type, WCS and any values."""


class PackedModel(NamedTuple):
    """A model as it is stored and sent to workers. The record names each array by its path."""

    record: str
    arrays: dict[str, np.ndarray]

    def checksum(self) -> str:
        digest = hashlib.sha256(self.record.encode())
        for name in sorted(self.arrays):
            array = self.arrays[name]
            digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
            digest.update(array.tobytes())
        return digest.hexdigest()


def pack(fitted: FittedModel) -> PackedModel:
    """The model as JSON and NumPy arrays."""
    arrays: dict[str, np.ndarray] = {}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            arrays[path] = value.detach().cpu().contiguous().numpy()
            return {"tensor": path}
        if isinstance(value, np.ndarray):
            arrays[path] = np.ascontiguousarray(value)
            return {"array": path}
        if isinstance(value, Maps):
            return {"maps": encode(_description(value), path)}
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            if isinstance(value, Noise) and value.depth is None:
                del fields["depth"]
            return {"type": type(value).__name__, **encode(fields, path)}
        if isinstance(value, dict):
            return {"items": {key: encode(item, f"{path}/{key}") for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return [encode(item, f"{path}/{index}") for index, item in enumerate(value)]
        return value.item() if isinstance(value, np.generic) else value

    return PackedModel(json.dumps(encode(fitted, "model"), separators=(",", ":")), arrays)


def unpack(packed: PackedModel, device: torch.device) -> FittedModel:
    """The inverse of `pack`, with tensors on a device and tuples for lists."""

    def decode(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(decode, node))
        if not isinstance(node, dict):
            return node
        if "tensor" in node:
            return torch.tensor(packed.arrays[node["tensor"]], device=device)
        if "array" in node:
            return packed.arrays[node["array"]].copy()
        if "maps" in node:
            return _template(decode(node["maps"]))
        items = {key: decode(item) for key, item in node["items"].items()}
        return TYPES[node["type"]](**items) if "type" in node else items

    return decode(json.loads(packed.record))


def write_model(packed: PackedModel, path: PathLike, overwrite: bool) -> None:
    """Write HDF5: the dataset "record", and each array at its path."""
    check_output(path, overwrite, SUFFIXES)
    with (
        atomic_output(path, overwrite) as temporary,
        temporary.open("w+b") as raw,
        h5py.File(raw, "w", libver=("v110", "v110")) as file,
    ):
        file.attrs.update(format=np.bytes_(FORMAT), format_version=FORMAT_VERSION)
        file.attrs.update(
            dustgen_version=np.bytes_(__version__), sha256=np.bytes_(packed.checksum())
        )
        file["record"] = np.bytes_(packed.record)
        for name, array in packed.arrays.items():
            file[name] = array


def read_model(path: PathLike) -> PackedModel:
    """What `write_model` wrote, checked against its checksum."""
    if not os.path.isfile(os.path.expanduser(path)):
        raise DustgenError(f"{path}: there is no such file")
    try:
        with h5py.File(os.path.expanduser(path), "r", locking=False) as file:
            packed, checksum = _contents(file), file.attrs["sha256"].decode()
    except DustgenError as error:
        raise DustgenError(f"{path}: {error}") from None
    # HDF5 raises almost every type of exception on damaged files.
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise DustgenError(f"{path}: the file is damaged, or is not a model ({cause})") from None
    if packed.checksum() != checksum:
        raise DustgenError(
            f"{path}: the model is damaged or edited, as its checksum shows: fit it again"
        )
    return packed


def is_model_file(path: PathLike) -> bool:
    """Whether a file says that it is a model."""
    try:
        with h5py.File(os.path.expanduser(path), "r", locking=False) as file:
            return np.array_equal(file.attrs.get("format"), FORMAT)
    except (OSError, KeyError, RuntimeError):
        return False


def _contents(file: h5py.File) -> PackedModel:
    if not np.array_equal(file.attrs.get("format"), FORMAT):
        raise DustgenError("this is not a model: make one of these maps with `dustgen fit`")
    version = int(file.attrs["format_version"])
    if version > FORMAT_VERSION:
        raise DustgenError(
            f"the model has format version {version}, and dustgen {__version__} reads up to "
            f"version {FORMAT_VERSION}: upgrade dustgen"
        )
    names: list[str] = []
    file.visit(names.append)
    datasets = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
    size = sum(dataset.nbytes for dataset in datasets.values())
    check_memory((size,), 3, "no model is so large, so the file is damaged")
    record = datasets.pop("record")[()].decode()
    return PackedModel(record, {name: np.asarray(x[()]) for name, x in datasets.items()})


def _description(template: Maps) -> dict[str, Any]:
    wcs = None if template.wcs is None else template.wcs.to_header_string()
    about = {name: getattr(template, name) for name in DESCRIPTION}
    if len(template):
        about |= {"data": template.data, "provenance": template.provenance}
    return about | {"sizes": template.sizes, "dtype": template.data.dtype.name, "wcs": wcs}


def _template(about: dict[str, Any]) -> Maps:
    sizes, dtype = about.pop("sizes"), about.pop("dtype")
    data = about.pop("data") if sizes[0] else np.empty(sizes, dtype)
    if about["wcs"] is not None:
        from astropy.io.fits import Header

        from dustgen.io.headers import celestial_wcs

        about["wcs"] = celestial_wcs(Header.fromstring(about["wcs"]))
    return Maps(np.zeros((1, 1))).replace(data=data, **about)
