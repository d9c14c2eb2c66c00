"""Bringing maps to one resolution."""

import itertools
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from dustgen.errors import DustgenError
from dustgen.maps.core import Maps, beam_table
from dustgen.maps.flat_smoothing import smooth_with_variance
from dustgen.maps.frames import is_polarised, stokes_indices
from dustgen.maps.geometry import Flat, Sphere, geometry_of
from dustgen.maps.levels import noise_maps
from dustgen.maps.noise import Noise
from dustgen.maps.noise_power import variance_ratio
from dustgen.maps.patch import sphere_of_patch
from dustgen.maps.regrid import square_grid
from dustgen.maps.sphere_smoothing import MaskedSphere

__all__ = ["extra_width", "match_beams", "match_beams_with_error", "unseen_share"]


def extra_width(beams: ArrayLike, target: ArrayLike) -> np.ndarray:
    """The FWHM √(target² − beams²) of the Gaussians that widen `beams` to `target`, in arcmin."""
    beams, target = np.broadcast_arrays(np.asarray(beams, float), np.asarray(target, float))
    finer = target < beams * (1 - 1e-6)
    if finer.any():
        raise DustgenError(
            f"a beam of {target[finer][0]:.4g}′ is finer than the maps' own "
            f"{beams[finer][0]:.4g}′: maps can be smoothed but not sharpened, "
            "so ask for a wider one"
        )
    return np.sqrt(np.where(target > beams * (1 + 1e-6), target**2 - beams**2, 0))


def match_beams(
    maps: Maps, beam: Any = None, *, noise: ArrayLike | None = None
) -> tuple[Maps, np.ndarray | None]:
    """Smooth every channel to one resolution, and carry the noise along.

    Each pixel becomes a Gaussian-weighted mean of the valid pixels around it. Spheres are smoothed
    in spherical harmonics, with their holes filled.

    Parameters
    ----------
    maps
        Flat or HEALPix maps with their beams. Flat edges are open unless `maps.periodic`.
    beam
        The FWHM to reach, in arcmin or with a unit. The default is that of the widest beam.
    noise
        The rms per pixel, in the unit of the maps or as a Quantity: one per band, or an array that
        broadcasts to (band, field, y, x). The noise has the spectrum of `maps.noise`, and is white
        if that is None.

    Returns
    -------
    maps, noise
        The smoothed maps, whose `noise` records the smoothing; and, if `noise` was given, the rms
        per pixel after smoothing, (band, field, y, x).
    """
    matched, rms, _ = match_beams_with_error(maps, beam, noise, with_error=False)
    return matched, rms


def unseen_share(maps: Maps, beam: float | None = None) -> np.ndarray:
    """How much of each pixel's kernel in `match_beams` lies in holes or beyond open edges.

    The result has axes (band, field, y, x).
    """
    assert maps.beams is not None and maps.pixel_size
    reach = math.ceil((beam or maps.beams.max()) / maps.pixel_size) + 4
    if maps.healpix:
        return _unseen_on_sphere(maps, extra_width(maps.beams, beam or maps.beams.max()))
    pad = 0 if maps.periodic else min(reach, *maps.shape)
    holes = np.pad(np.isnan(maps.data[:1]), [(0, 0)] * 3 + [(pad, pad)] * 2, constant_values=True)
    if not holes.any():
        return np.zeros(maps.sizes[1:])
    # The holes of Q and U are smoothed as scalars, under other names.
    names = tuple(map(str, range(len(maps.fields))))
    scalars = maps.replace(
        data=holes.astype(float),
        fields=names,
        units=(None,) * len(names),
        noise=None,
        wcs=None,
        periodic=True,
    )
    share = match_beams(scalars, beam)[0].data[0]
    return abs(share[..., pad : pad + maps.shape[0], pad : pad + maps.shape[1]])


def _unseen_on_sphere(maps: Maps, widths: np.ndarray) -> np.ndarray:
    sphere_with = _masked_spheres()
    unseen = cache(MaskedSphere.unseen)
    share = np.zeros(maps.sizes[1:])
    for band, field in np.argwhere(widths):
        sphere = sphere_with(np.isfinite(maps.data[0, band, field]))
        share[band, field] = unseen(sphere, widths[band, field])
    return share


def _masked_spheres() -> Callable[[np.ndarray], MaskedSphere]:
    """A function from valid pixels to their `MaskedSphere`. Maps with one mask share its work."""
    spheres: dict[bytes, MaskedSphere] = {}
    return lambda valid: spheres.setdefault(np.packbits(valid).tobytes(), MaskedSphere(valid))


def match_beams_with_error(
    maps: Maps, beam: Any, noise: ArrayLike | None, with_error: bool = True
) -> tuple[Maps, np.ndarray | None, np.ndarray | None]:
    """`match_beams`, and a map like the error of the smoothing, (band, field, y, x), or None.

    Only spheres whose pixels are too coarse for their beams have an error beyond the noise. It
    costs another transform, and is None unless `with_error`.
    """
    if maps.beams is None:
        raise DustgenError("bringing maps to one resolution needs their beams: give --beam")
    target = beam_table(maps.beams.max() if beam is None else beam, *maps.beams.shape)
    widths = extra_width(maps.beams, target)
    rms = None if noise is None else noise_maps(noise, maps)
    if not widths.any():
        return maps, rms, None
    _check_pixels(maps)

    # The variance that each pixel would end with, were the noise even and the sky whole.
    variance = None
    if rms is not None:
        white = Noise(1.0).for_channels(*widths.shape)
        geometry = geometry_of(maps)
        gain = _variance_gain(maps.noise or white, widths, geometry)
        if not maps.healpix:
            # A flat map's kernel accounts for the white part itself.
            gain = gain / _variance_gain(white, widths, geometry)
        variance = rms**2 * gain[..., None, None]

    data, errors = maps.data.copy(), None
    if maps.healpix:
        errors = _smooth_spheres(maps, data, variance, widths, with_error)
    else:
        _smooth_planes(maps, data, variance, widths)

    growth = _growth_of_flux_per_beam(maps, target)
    spectrum = maps.noise and maps.noise.smoothed(widths).scaled(growth)
    growth = growth[..., None, None]
    data *= growth.astype(data.dtype)
    return (
        maps.replace(data=data, beams=target, noise=spectrum),
        None if variance is None else np.sqrt(variance) * growth,
        None if errors is None else errors * growth,
    )


def _check_pixels(maps: Maps) -> None:
    if maps.pixel_size is None:
        raise DustgenError(
            "bringing maps to one resolution needs the size of a pixel: give --pixel-size"
        )
    if square_grid(maps) is not maps and not sphere_of_patch(maps):
        raise DustgenError(
            "the pixels are not equal squares on the sky, so no beam would be round on them: "
            "pass the maps through dustgen.maps.true_pixels.on_true_pixels first"
        )


def _variance_gain(noise: Noise, widths: np.ndarray, geometry: Flat | Sphere) -> np.ndarray:
    """The factor, (band, field), by which smoothing changes the variance of noise in a pixel."""
    return variance_ratio(noise.smoothed(widths), geometry) / variance_ratio(noise, geometry)


def _growth_of_flux_per_beam(maps: Maps, target: np.ndarray) -> np.ndarray:
    """The ratio of the beams' areas, (band, field), for maps in Jy/beam, and 1 for the others."""
    assert maps.beams is not None
    per_beam = np.array([(unit or "").endswith("Jy/beam") for unit in maps.units])
    grows = per_beam & (maps.beams > 0)
    return np.divide(target**2, maps.beams**2, out=np.ones(target.shape), where=grows)


def _smooth_planes(
    maps: Maps, data: np.ndarray, variance: np.ndarray | None, widths: np.ndarray
) -> None:
    """Smooth `data` and their `variance` in place."""
    for band, field in np.argwhere(widths):
        values = torch.from_numpy(data[:, band, field])
        own = None if variance is None else torch.from_numpy(variance[band, field])
        fwhm = widths[band, field] / maps.pixel_size
        values, own = smooth_with_variance(values, own, fwhm, bool(maps.periodic))
        data[:, band, field] = values.numpy()
        if variance is not None and own is not None:
            variance[band, field] = own[0].numpy()


def _smooth_spheres(
    maps: Maps, data: np.ndarray, variance: np.ndarray | None, widths: np.ndarray, with_error: bool
) -> np.ndarray | None:
    """Smooth `data` and their `variance` in place. Returns the first realisation's error."""
    sphere_with, errors = _masked_spheres(), None
    for band, fields in _smoothed_together(maps, widths):
        fwhm = widths[band, fields[0]]
        valid = np.isfinite(data[0, band, fields]).all(0)
        quietest = None
        if variance is not None and valid.any():
            quietest = np.nanmin(variance[band, fields][:, valid]) ** 0.5
            variance[band, fields] = sphere_with(valid).variance(variance[band, fields], fwhm)
        for index, sky in enumerate(data[:, band, fields]):
            sphere = sphere_with(np.isfinite(sky).all(0))
            wants_error = with_error and index == 0
            data[index, band, fields], error = sphere.smooth(sky, fwhm, quietest, wants_error)
            if error is not None:
                errors = np.zeros(maps.sizes[1:]) if errors is None else errors
                errors[band, fields] = error
    return errors


def _smoothed_together(maps: Maps, widths: np.ndarray) -> list[tuple[int, list[int]]]:
    """The band and fields of each transform: Q with U, since their axes turn, and others alone."""
    groups = [[index] for index in range(len(maps.fields))]
    if is_polarised(maps):
        pair = stokes_indices(maps)
        if np.ptp(widths[:, pair], axis=1).any():
            raise DustgenError(
                "the Q and U of a HEALPix map have different beams: give them the same"
            )
        groups = [pair, *(group for group in groups if group[0] not in pair)]
    channels = itertools.product(range(len(widths)), groups)
    return [(band, group) for band, group in channels if widths[band, group[0]]]
