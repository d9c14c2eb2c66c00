"""The Maps type."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dustgen.errors import DustgenError

AXES = ("realisation", "band", "field")


class Maps:
    """Maps of the sky with what is known about them. Treat an instance as immutable, and use `replace`.

    Attributes
    ----------
    data
        float32 or float64, with axes (realisation, band, field, y, x). Invalid pixels are NaN. Q and U are in the
        pixel frame, with angles from x to y.
    fields
        One name per field. I, Q, U, E and B have their physical meaning; other names have none.
    freqs
        GHz, one per band, or None.
    units
        One per field, each a name or None.
    beams
        FWHM in arcmin, with axes (band, field), or None.
    pixel_size
        arcmin, or None.
    periodic
        Whether opposite edges join; None leaves it to be found from the data.
    layout
        The leading axes of the array that the maps came from, for `to_array`.
    provenance
        JSON-able record of how the maps were made.
    """

    def __init__(
        self,
        array: ArrayLike,
        *,
        fields: str | Sequence[str] | None = None,
        freqs: Sequence[float] | None = None,
        unit: str | Sequence[str | None] | None = None,
        beam: ArrayLike | None = None,
        pixel_size: float | None = None,
        periodic: bool | None = None,
        axes: Sequence[str] | None = None,
        provenance: dict[str, Any] | None = None,
    ) -> None:
        values = np.asarray(array)
        values = values.astype(np.float32 if values.dtype.kind == "f" and values.itemsize <= 4 else np.float64)
        names = None if fields is None else tuple(fields.split(",") if "," in fields else fields)  # type: ignore
        self.freqs = None if freqs is None else tuple(float(f) for f in freqs)
        self.layout = tuple(axes) if axes else _match_axes(values.shape[:-2], names, self.freqs)
        missing = [axis for axis in AXES if axis not in self.layout]
        order = [[*missing, *self.layout].index(axis) for axis in AXES]
        self.data = np.ascontiguousarray(values[(None,) * len(missing)].transpose(*order, 3, 4))
        bands, count = self.data.shape[1:3]
        self.fields = names or (("I",) if self.freqs and count == 1 else tuple(f"X{i}" for i in range(count)))
        self.units = (unit,) * count if unit is None or isinstance(unit, str) else tuple(unit)
        self.beams = None if beam is None else np.broadcast_to(np.reshape(beam, (-1, 1)), (bands, count)).astype(float)
        self.pixel_size = pixel_size
        self.periodic = periodic
        self.wcs: Any = None
        self.provenance = provenance or {}

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed, such as `data`, which must keep its five axes."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int | slice) -> Self:
        """Some of the realisations."""
        return self.replace(data=self.data[index if isinstance(index, slice) else [index]])

    def blocks(self, size: int = 16) -> Iterator[Self]:
        """The realisations, at most `size` at a time."""
        return (self[start : start + size] for start in range(0, len(self), size))

    @property
    def shape(self) -> tuple[int, int]:
        """The size of one map, (y, x)."""
        return self.data.shape[-2], self.data.shape[-1]

    @property
    def valid(self) -> np.ndarray:
        """The pixels, (y, x), that are valid in every map."""
        return np.isfinite(self.data).all((0, 1, 2))

    def field(self, name: str) -> np.ndarray:
        """One field, with axes (realisation, band, y, x)."""
        return self.data[:, :, self.fields.index(name)]

    def digest(self) -> str:
        """A hash of the values and of what gives them meaning."""
        about = (self.data.shape, self.fields, self.freqs, self.units, self.pixel_size, self.periodic)
        return hashlib.sha256(repr(about).encode() + self.data.tobytes()).hexdigest()

    def to_array(self) -> np.ndarray:
        """The values with axes (realisation, *axes of the input array)."""
        sizes = dict(zip(AXES, self.data.shape, strict=False))
        kept = [axis for axis in self.layout if axis != "realisation"]
        kept = ["realisation", *(axis for axis in AXES[1:] if axis not in kept and sizes[axis] > 1), *kept]
        order = [AXES.index(axis) for axis in (*kept, *(axis for axis in AXES if axis not in kept))]
        return self.data.transpose(*order, 3, 4).reshape(*(sizes[axis] for axis in kept), *self.shape)


def _match_axes(sizes: tuple[int, ...], fields: Sequence[str] | None, freqs: Sequence[float] | None) -> tuple[str, ...]:
    """Name the leading axes of a bare array by their lengths."""
    if len(sizes) == 3:
        return AXES
    if len(sizes) == 2 and fields and freqs and sizes in ((len(freqs), len(fields)), (len(fields), len(freqs))):
        return ("band", "field") if sizes[0] == len(freqs) else ("field", "band")
    if len(sizes) == 1:
        return ("band",) if freqs and len(freqs) == sizes[0] > 1 else ("field",)
    if sizes:
        raise DustgenError(f"cannot match the leading axes {sizes} to the fields and bands: state them")
    return ()
