"""The pixels that maps lie on."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps.units import angle

SKY_CONVENTIONS = ("iau", "cosmo")
"""The conventions that tie Q and U to north and east."""
FRAME_NAMES = {"galactic": "G", "celestial": "C", "equatorial": "C", "icrs": "C", "ecliptic": "E"}


@dataclass(frozen=True)
class Healpix:
    """The grid of whole-sky maps, which are held in RING order (Górski et al. 2005).

    Parameters
    ----------
    nside
        The resolution: there are 12 nside² pixels.
    frame
        "G", "C" or "E" for Galactic, equatorial or ecliptic coordinates; None if unknown.
    """

    nside: int
    frame: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.nside, Real) and self.nside >= 1 and self.nside % 1 == 0):
            raise DustgenError(f"the nside is {self.nside!r}: give a whole number, such as 512")
        if not isinstance(self.nside, Integral):
            object.__setattr__(self, "nside", int(self.nside))
        if self.frame is not None:
            frame = FRAME_NAMES.get(str(self.frame).lower(), str(self.frame).upper())
            if frame not in FRAME_NAMES.values():
                raise DustgenError(f"the frame is {self.frame!r}: give G, C, E or None")
            object.__setattr__(self, "frame", frame)

    @property
    def pixels(self) -> int:
        """The number of pixels."""
        return 12 * self.nside**2

    @property
    def pixel_size(self) -> float:
        """The square root of a pixel's area, in arcmin."""
        return math.degrees(math.sqrt(4 * math.pi / self.pixels)) * 60


def centre_pixel(shape: tuple[int, int]) -> np.ndarray:
    """The middle of an image as FITS counts pixels: (x, y), from 1."""
    return (np.array(shape[::-1]) + 1) / 2


def resized_wcs(wcs: Any, shape: tuple[int, int], new_shape: tuple[int, int], zoom: float) -> Any:
    """The WCS of a map with the same centre, another shape, and pixels `zoom` times as wide."""
    new = wcs.deepcopy()
    new.wcs.crpix = centre_pixel(new_shape) + (wcs.wcs.crpix - centre_pixel(shape)) / zoom
    if new.wcs.has_cd():
        new.wcs.cd = wcs.wcs.cd * zoom
    else:
        new.wcs.cdelt = wcs.wcs.cdelt * zoom
    new.pixel_shape = new_shape[::-1]
    new.wcs.set()
    return new


def in_bounds(wcs: Any, shape: tuple[int, int]) -> Any:
    """The same WCS, with a cylindrical projection's reference moved to the middle of the image.

    A cut-out keeps the reference of its survey, and wcslib sees no sky more than 180° from that.
    """
    is_cylinder = wcs.wcs.ctype[0][5:8] in ("CAR", "CEA", "MER")
    if not is_cylinder or wcs.wcs.crval[wcs.wcs.lat] != 0:
        return wcs
    scale = wcs.pixel_scale_matrix
    degrees = scale @ (centre_pixel(shape) - wcs.wcs.crpix)
    degrees[wcs.wcs.lat] = 0
    moved = wcs.deepcopy()
    moved.wcs.crval = wcs.wcs.crval + degrees
    moved.wcs.crpix = wcs.wcs.crpix + np.linalg.solve(scale, degrees)
    moved.wcs.set()
    return moved


def without_sip(wcs: Any) -> Any:
    """A WCS without the polynomial distortion of a camera, which would not survive resizing."""
    if wcs is None or wcs.sip is None:
        return wcs
    ideal = wcs.deepcopy()
    ideal.sip = None
    ideal.wcs.ctype = [name.removesuffix("-SIP") for name in wcs.wcs.ctype]
    return ideal


def pixel_lattice(shape: tuple[int, int]) -> np.ndarray:
    """The x and the y of every pixel, (2, y, x)."""
    return np.indices(shape)[::-1]


def valid_pixels(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """`values[..., valid]` of maps (..., y, x), which is a view if every pixel is valid."""
    pixels = values.reshape(*values.shape[:-2], -1)
    return pixels if valid.all() else pixels.compress(valid.ravel(), -1)


def bounding_box(wanted: np.ndarray) -> tuple[slice, slice]:
    """The rows and columns of the smallest rectangle that holds every wanted pixel."""
    rows = np.flatnonzero(wanted.any(1)).tolist()
    columns = np.flatnonzero(wanted.any(0)).tolist()
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def within(shape: tuple[int, ...], y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Which positions lie inside the edges of an image."""
    height, width = shape
    return (y >= -0.5) & (y <= height - 0.5) & (x >= -0.5) & (x <= width - 0.5)


def wcs_pixel_size(wcs: Any) -> float:
    """The square root of a pixel's area in the plane of the projection, in arcmin."""
    return 60 * math.sqrt(abs(np.linalg.det(wcs.pixel_scale_matrix)))


def checked_pixel_size(given: float | str) -> float:
    """arcmin, from a number or from text with a unit."""
    size = angle(given, "pixel size")
    if not 1e-7 <= size <= 3600:
        raise DustgenError(
            f"the pixel size is {given}: give a positive angle up to 60°, in arcmin or with a unit"
        )
    return size
