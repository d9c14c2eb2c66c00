"""Q and U between the sky's conventions and the pixel frame.

IAU angles run from north through east, and COSMO has the opposite sign of U. Pixel-frame angles
run from x to y. A map without a WCS is taken to have north along y and east along −x.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from dustgen.maps.base import AnyMaps, Gridded
from dustgen.maps.grid import SKY_CONVENTIONS, in_bounds

Rotation = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""The phase and sign for `turned` at pixels (x, y)."""
FRAME_AXES = {
    "G": ("GLON", "GLAT"),
    "C": ("RA--", "DEC-"),
    "E": ("ELON", "ELAT"),
    None: ("XLON", "XLAT"),
}
_ASTROPY_FRAMES: dict[str | None, str] = {
    "G": "galactic",
    "C": "icrs",
    "E": "barycentricmeanecliptic",
}
_NODES = 16


def is_polarised(maps: Gridded) -> bool:
    """Whether the maps have both Q and U."""
    return {"Q", "U"} <= set(maps.fields)


def stokes_indices(maps: Gridded) -> list[int]:
    """The places of Q and U among the fields."""
    return [maps.fields.index("Q"), maps.fields.index("U")]


def to_pixel_frame(maps: AnyMaps) -> AnyMaps:
    """Maps whose Q and U are still in their `convention`, turned to the pixel frame."""
    if maps.convention not in SKY_CONVENTIONS or not is_polarised(maps):
        return maps
    phase, sign = _sky_to_pixels(maps)
    return turned(maps, phase, sign)


def to_sky_frame(maps: AnyMaps) -> AnyMaps:
    """The inverse of `to_pixel_frame`."""
    if maps.convention not in SKY_CONVENTIONS or not is_polarised(maps):
        return maps
    phase, sign = _sky_to_pixels(maps)
    # A rotation is undone by its conjugate, and a reflection by itself.
    return turned(maps, np.where(sign > 0, np.conj(phase), phase), sign)


def turned(maps: AnyMaps, phase: Any, sign: Any) -> AnyMaps:
    """The maps with Q + iU replaced by phase × (Q + i sign U)."""
    q, u = maps.field("Q"), sign * maps.field("U")
    data = maps.data.copy()
    data[:, :, maps.fields.index("Q")] = np.real(phase) * q - np.imag(phase) * u
    data[:, :, maps.fields.index("U")] = np.imag(phase) * q + np.real(phase) * u
    return maps.replace(data=data)


def spin_rotation(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The phase and sign for `turned`, from the directions x + iy of the old frame's two axes.

    Where a projection shears the axes, this is the nearest rotation, or rotation with a reflection.
    """
    sign = np.where((np.conj(first) * second).imag < 0, -1, 1)
    return np.exp(2j * np.nan_to_num(np.angle(first - 1j * sign * second))), sign


def unit_vectors(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Points on the sphere, (3, ...), from radians."""
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def north_and_east(lon: np.ndarray, lat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The unit vectors, (3, ...), that point north and east at some angles in radians."""
    return unit_vectors(lon, lat + np.pi / 2), unit_vectors(lon + np.pi / 2, np.zeros_like(lat))


def lon_lat(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `unit_vectors`."""
    x, y, z = points
    return np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))


def frame_of(wcs: Any) -> str | None:
    """G, C or E for a Galactic, equatorial or ecliptic WCS, and None for any other."""
    longitude = wcs.wcs.ctype[wcs.wcs.lng][:4].ljust(4, "-")
    return next((frame for frame, axes in FRAME_AXES.items() if axes[0] == longitude), None)


def frame_rotation(source: Any, target: Any) -> np.ndarray:
    """The matrix that takes unit vectors between frames, each G, C, E, None or that of a WCS.

    An unknown frame is taken to be the same as the other.
    """
    if source is None or target is None or source == target:
        return np.eye(3)
    from astropy.coordinates import SkyCoord
    from astropy.wcs.utils import wcs_to_celestial_frame

    def named(frame: Any) -> Any:
        if isinstance(frame, str | None):
            return _ASTROPY_FRAMES.get(frame)
        # An equatorial WCS has an equinox of its own.
        return wcs_to_celestial_frame(frame) if frame_of(frame) == "C" else named(frame_of(frame))

    old, new = named(source), named(target)
    if old is None or new is None or old is new:
        return np.eye(3)
    axes = SkyCoord([0, 90, 0], [0, 0, 90], unit="deg", frame=old)
    return axes.transform_to(new, merge_attributes=False).cartesian.xyz.value


def sky_position(wcs: Any, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The longitude and latitude of pixels, in radians."""
    world = np.radians(wcs.all_pix2world(x, y, 0))
    return world[wcs.wcs.lng], world[wcs.wcs.lat]


def sky_vectors(wcs: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The unit vectors, (3, ...), of pixels."""
    return unit_vectors(*sky_position(wcs, x, y))


def pixel_position(wcs: Any, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """The inverse of `sky_position`: x and y, which are NaN where the projection has no place."""
    world = np.degrees([lon, lat] if wcs.wcs.lng == 0 else [lat, lon])
    return np.array(wcs.all_world2pix(*world, 0, quiet=True))


def slopes(
    function: Callable[..., np.ndarray], x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The change of a function of pixel coordinates across each pixel, along x and along y."""
    return function(x + 0.5, y) - function(x - 0.5, y), function(x, y + 0.5) - function(x, y - 0.5)


def over_grid(rotation: Rotation, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The phase and sign of a rotation at every pixel.

    A WCS is slow to evaluate, so the phase is interpolated by a Chebyshev series on each tile of
    the image. Tiles are halved until the series converges, or near a pole, until they are small.
    """
    phase, sign = np.empty(shape, complex), np.empty(shape, np.int8)
    nodes = chebyshev.chebpts2(_NODES)
    to_series = np.linalg.inv(chebyshev.chebvander(nodes, _NODES - 1))
    tiles = [(np.arange(shape[0]), np.arange(shape[1]))]
    while tiles:
        rows, columns = tiles.pop()
        window = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        if len(rows) * len(columns) <= 64**2:
            phase[window], sign[window] = rotation(*np.meshgrid(columns, rows))
            continue
        node_x = np.interp(nodes, [-1, 1], columns[[0, -1]])
        node_y = np.interp(nodes, [-1, 1], rows[[0, -1]])
        phases, signs = rotation(*np.meshgrid(node_x, node_y))
        series = to_series @ phases @ to_series.T
        last_terms = max(abs(series[-2:]).max(), abs(series[:, -2:]).max())
        if np.ptp(signs) == 0 and last_terms < 1e-7:
            down = chebyshev.chebvander(np.linspace(-1, 1, len(rows)), _NODES - 1)
            across = chebyshev.chebvander(np.linspace(-1, 1, len(columns)), _NODES - 1)
            phase[window] = down @ series @ across.T
            sign[window] = signs[0, 0]
        elif len(rows) > len(columns):
            tiles += [(half, columns) for half in np.array_split(rows, 2)]
        else:
            tiles += [(rows, half) for half in np.array_split(columns, 2)]
    phase /= abs(phase)
    return phase, sign


def iau_rotation(
    along_x: np.ndarray, along_y: np.ndarray, lon: np.ndarray, lat: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The phase and sign that take IAU Q and U at (lon, lat) to axes that are vectors (3, ...)."""
    north, east = north_and_east(lon, lat)
    axes = along_x + 1j * along_y
    return spin_rotation((north * axes).sum(0), (east * axes).sum(0))


def _sky_to_pixels(maps: Gridded) -> tuple[Any, Any]:
    to_iau = 1 if maps.convention == "iau" else -1
    if maps.healpix:
        return 1, -to_iau
    if maps.wcs is None:
        return -1, to_iau
    wcs = in_bounds(maps.wcs, maps.shape)

    def rotation(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        along_x, along_y = slopes(partial(sky_vectors, wcs), x, y)
        return iau_rotation(along_x, along_y, *sky_position(wcs, x, y))

    phase, sign = over_grid(rotation, maps.shape)
    return phase, sign * to_iau
