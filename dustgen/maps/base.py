"""Values on a grid of pixels: the part of `Maps` on which turning and resampling act.

`Maps` itself builds on those operations, since it brings an array with a WCS onto square pixels.
"""

import copy
import zlib
from typing import Any, Self, TypeVar

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps.grid import SKY_CONVENTIONS, Healpix, resized_wcs
from dustgen.maps.noise import Noise
from dustgen.memory import available_memory

ALWAYS_FITS = 2**20
"""Bytes. To look up the free memory takes longer than to read an array this small."""


class Gridded:
    """The attributes of `Maps` that follow its pixels. They are described there."""

    data: np.ndarray
    fields: tuple[str, ...]
    units: tuple[str | None, ...]
    noise: Noise | None
    pixel_size: float | None
    periodic: bool | None
    wcs: Any
    healpix: Healpix | None
    convention: str | None
    notes: tuple[str, ...]
    _original: Any = None
    _checksums: np.ndarray
    """Of each realisation, as it was when it was given its `original`."""

    @property
    def original(self) -> Any:
        """The maps on the CAR pixels that they came on, or None once they have been changed."""
        if self._original is None or not np.array_equal(self._checksums, self._checksums_now()):
            return None
        return self._original

    def _checksums_now(self) -> np.ndarray:
        return np.array([zlib.crc32(np.ascontiguousarray(sky).data) for sky in self.data])

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed.

        Parameters
        ----------
        **changes
            New values of attributes, which are taken as they are. `data` must keep its five axes.

        Returns
        -------
        Maps
            With another shape or pixel size, its WCS is adjusted to keep its centre. With other
            bands or fields its noise is unknown, unless that is among the changes. So is noise
            whose `depth` does not have the new shape.
        """
        unknown = changes.keys() - {*vars(self), "data", "original"}
        if unknown:
            raise TypeError(f"Maps has no attribute {', '.join(sorted(unknown))}")
        other = copy.copy(self)
        if changes.keys() & {"data", "wcs", "healpix", "pixel_size", "noise", "original"}:
            vars(other).pop("_original", None)
            vars(other).pop("_checksums", None)
        original = changes.pop("original", None)
        vars(other).update(changes)
        if original is not None:
            other._original, other._checksums = original, other._checksums_now()
        if len(other.sizes) != 5:
            raise DustgenError(
                f"the new data have shape {other.sizes}: give all five axes (realisation, band, "
                "field, y, x), or make new Maps of the array"
            )
        if "noise" not in changes and other.sizes[1:3] != self.sizes[1:3]:
            other.noise = None
        if other.noise and other.noise.depth is not None and other.noise.depth.shape != other.shape:
            other.noise = None
        moved = other.shape != self.shape or other.pixel_size != self.pixel_size
        if moved and self.wcs is not None and "wcs" not in changes:
            zoom = 1.0
            if other.pixel_size and self.pixel_size:
                zoom = other.pixel_size / self.pixel_size
            other.wcs = resized_wcs(self.wcs, self.shape, other.shape, zoom)
        return other

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of `data`, known without loading it."""
        return self.data.shape

    @property
    def shape(self) -> tuple[int, int]:
        """The size of one map, (y, x)."""
        return self.sizes[-2], self.sizes[-1]

    @property
    def handedness(self) -> int:
        """The sign that gives B of a flat map healpy's convention.

        It is −1 where east is to the left of north, as on the sky seen from the ground, and +1 for
        the mirror image. Without a WCS, maps in a sky convention have east to the left, and a bare
        array counts as the mirror image.
        """
        if self.wcs is None:
            return -1 if self.convention in SKY_CONVENTIONS else 1
        east_north = self.wcs.pixel_scale_matrix[[self.wcs.wcs.lng, self.wcs.wcs.lat]]
        return -1 if np.linalg.det(east_north) < 0 else 1

    def field(self, name: str) -> np.ndarray:
        """The values of one field.

        Parameters
        ----------
        name
            One of `fields`.

        Returns
        -------
        ndarray
            A view of `data`, with axes (realisation, band, y, x).
        """
        if name not in self.fields:
            raise DustgenError(
                f"the maps have no field {name}, only {', '.join(self.fields)}: "
                "name them with --fields"
            )
        return self.data[:, :, self.fields.index(name)]


AnyMaps = TypeVar("AnyMaps", bound=Gridded)


def check_memory(shape: tuple[int, ...], bytes_per_value: float, remedy: str) -> None:
    """Refuse an array that would not fit in the free memory."""
    needed = np.prod(shape, dtype=float) * bytes_per_value
    if needed <= ALWAYS_FITS:
        return
    free = available_memory()
    if needed > free:
        raise DustgenError(
            f"maps of shape {shape} need {needed / 1e9:.3g} GB of memory, and {free / 1e9:.3g} GB "
            f"is free: {remedy}"
        )
