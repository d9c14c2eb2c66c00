"""Q and U between the sky's conventions and the pixel frame.

IAU angles run from north through east, and COSMO has the opposite sign of U. Pixel-frame angles run from x to y. A
map without a WCS is taken to have north along y and east along −x.
"""

from typing import Any

import numpy as np

from dustgen.maps.core import Maps

SKY_CONVENTIONS = ("iau", "cosmo")


def is_polarised(maps: Maps) -> bool:
    """Whether the maps have both Q and U."""
    return {"Q", "U"} <= set(maps.fields)


def to_pixel_frame(maps: Maps) -> Maps:
    """Maps whose Q and U are still in their `convention`, turned to the pixel frame."""
    if maps.convention not in SKY_CONVENTIONS or not is_polarised(maps):
        return maps
    phase, sign = _sky_to_pixels(maps)
    return turned(maps, phase, sign)


def to_sky_frame(maps: Maps) -> Maps:
    """The inverse of `to_pixel_frame`."""
    if maps.convention not in SKY_CONVENTIONS or not is_polarised(maps):
        return maps
    phase, sign = _sky_to_pixels(maps)
    return turned(maps, np.where(sign > 0, np.conj(phase), phase), sign)


def turned(maps: Maps, phase: Any, sign: Any) -> Maps:
    """The maps with Q + iU replaced by phase × (Q + i sign U)."""
    q, u = maps.field("Q"), sign * maps.field("U")
    data = maps.data.copy()
    data[:, :, maps.fields.index("Q")] = np.real(phase) * q - np.imag(phase) * u
    data[:, :, maps.fields.index("U")] = np.imag(phase) * q + np.real(phase) * u
    return maps.replace(data=data)


def spin_rotation(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The phase and sign for `turned`, from the directions x + iy along which the old frame's two axes point.

    Where a projection shears the axes, this is the nearest rotation, or rotation with a reflection.
    """
    sign = np.where((np.conj(first) * second).imag < 0, -1, 1)
    return np.exp(2j * np.nan_to_num(np.angle(first - 1j * sign * second))), sign


def unit_vectors(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Points on the sphere, (3, ...), from radians."""
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


def pixel_centres(wcs: Any, shape: tuple[int, int], margin: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The longitude and latitude of every pixel, and of a margin around them, in radians."""
    y, x = np.mgrid[-margin : shape[0] + margin, -margin : shape[1] + margin]
    world = np.radians(wcs.wcs_pix2world(x, y, 0))
    return world[wcs.wcs.lng], world[wcs.wcs.lat]


def steps(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Centred differences along x and along y of values that have a margin of one pixel."""
    return values[..., 1:-1, 2:] - values[..., 1:-1, :-2], values[..., 2:, 1:-1] - values[..., :-2, 1:-1]


def iau_rotation(
    along_x: np.ndarray, along_y: np.ndarray, lon: np.ndarray, lat: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The phase and sign that take IAU Q and U, measured at (lon, lat), to pixel axes given as vectors (3, ...)."""
    north, east = unit_vectors(lon, lat + np.pi / 2), unit_vectors(lon + np.pi / 2, np.zeros_like(lat))
    axes = along_x + 1j * along_y
    return spin_rotation((north * axes).sum(0), (east * axes).sum(0))


def _sky_to_pixels(maps: Maps) -> tuple[Any, Any]:
    to_iau = 1 if maps.convention == "iau" else -1
    if maps.healpix:
        return 1, -to_iau
    if maps.wcs is None:
        return -1, to_iau
    lon, lat = pixel_centres(maps.wcs, maps.shape, margin=1)
    phase, sign = iau_rotation(*steps(unit_vectors(lon, lat)), lon[1:-1, 1:-1], lat[1:-1, 1:-1])
    return phase, sign * to_iau
