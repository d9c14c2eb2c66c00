"""What is known of how some maps were observed: their bands, beams and noise."""

from dataclasses import replace
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps import Maps, Noise
from dustgen.maps.core import beam_table
from dustgen.maps.geometry import geometry_of
from dustgen.maps.levels import noise_levels
from dustgen.maps.noise_power import variance_ratio
from dustgen.separation.channels import rj_scale
from dustgen.sky import instruments
from dustgen.sky.bands import Band, as_bands
from dustgen.sky.observation import Observation
from dustgen.sky.provenance import recorded

SAME_BEAM = 1.15
"""A beam up to this many times an instrument's own is another estimate of it, and no smoothing."""
LEAST_ROUGHNESS = 0.6
"""Maps that vary less from pixel to pixel than this times white noise cannot hold that noise."""


def observed(
    data: Maps | Observation, instrument: Any, noise: Any
) -> tuple[Maps, tuple[Band, ...], np.ndarray]:
    """The maps with their beams and noise spectrum; their bands; and the total rms in a pixel.

    The rms is (band, field, y, x) or (band, field, 1, 1), in the unit of the maps. A `noise` that
    is given wins over that of the maps, which wins over that of the instrument. Maps whose beams
    differ may come back on other pixels, which are square on the sky.
    """
    maps = data.data if isinstance(data, Observation) else data
    if not isinstance(maps, Maps):
        raise DustgenError(
            f"the data are of type {type(maps).__name__}: wrap them as Maps(array, freqs=, unit=)"
        )
    if maps.freqs is None:
        raise DustgenError("separation needs the frequency of each band: give --freqs")

    telescope = (recorded(maps) or (None, None))[0]
    if instrument is not None:
        telescope = instruments.instrument(instrument).select(maps.freqs)
    bands = as_bands(maps.freqs) if telescope is None else telescope.bands
    is_image = maps.healpix is not None or min(maps.shape) > 1
    if telescope is not None and maps.beams is None and is_image:
        maps = maps.replace(beams=beam_table(telescope.beams[:, None], *maps.sizes[1:3]))
    scale = rj_scale(maps, bands)

    if isinstance(noise, Noise):
        maps, noise = maps.replace(noise=noise.for_channels(*maps.sizes[1:3])), None
    spectrum = maps.noise or _instrument_noise(maps, telescope, scale, needed=noise is None)
    if not spectrum.is_white and maps.pixel_size is None:
        raise DustgenError("1/f or smoothed noise needs the size of a pixel: give --pixel-size")
    if not is_image:
        # The pixels of a list are unrelated, and so is their noise.
        spectrum = replace(spectrum, knee=0 * spectrum.knee, smoothing=0 * spectrum.smoothing)

    # `Noise.rms` is the white level alone: 1/f noise raises the total, and smoothing lowers it.
    total_per_white = np.sqrt(variance_ratio(spectrum, geometry_of(maps)))
    if noise is None:
        rms = (spectrum.rms * total_per_white)[..., None, None]
    else:
        rms = _in_data_units(noise, maps, bands)
        spectrum = replace(spectrum, rms=_typical(rms) / total_per_white)
        if rms.shape[-2:] != (1, 1):
            spectrum = replace(spectrum, depth=None)
    maps, rms = _on_true_pixels(maps.replace(noise=spectrum), rms)
    # A level that is not a map is that of a pixel whose depth is 1.
    if maps.noise and maps.noise.depth is not None and rms.shape[-2:] == (1, 1):
        rms = rms * maps.noise.depth
    return maps, bands, rms


def _on_true_pixels(maps: Maps, rms: np.ndarray) -> tuple[Maps, np.ndarray]:
    """Maps whose beams must be matched, on pixels that are square on the sky, with their noise."""
    if maps.wcs is None or maps.beams is None or not np.ptp(maps.beams):
        return maps, rms
    from dustgen.maps.true_pixels import on_true_pixels

    moved = on_true_pixels(maps)
    if moved is maps:
        return maps, rms
    if rms.shape[-2:] != (1, 1):
        raise DustgenError(
            "the pixels are not equal squares on the sky, so beams cannot be matched on them: "
            "pass the maps and those of the noise through dustgen.maps.true_pixels.on_true_pixels"
        )
    assert maps.noise and moved.noise
    return moved, rms * (moved.noise.rms / maps.noise.rms)[..., None, None]


def _instrument_noise(
    maps: Maps, telescope: instruments.Instrument | None, scale: np.ndarray, *, needed: bool
) -> Noise:
    """An instrument's noise, in the maps' unit and with the smoothing that they have had.

    If it is unknown and its level is not `needed`, it is white noise of no particular level.
    """
    try:
        if telescope is None:
            raise DustgenError(
                "the noise levels are missing: give the rms per pixel with --noise, "
                "or an --instrument"
            )
        noise = telescope.noise_spectrum(maps.fields, maps.pixel_size)
    except DustgenError:
        if needed:
            raise
        return Noise(1.0).for_channels(*maps.sizes[1:3])
    # Mocks of format 1 hold their noise factor in their provenance alone.
    _, mock_noise = recorded(maps) or (None, None)
    noise = (mock_noise or noise).scaled(1 / scale)
    if maps.beams is None:
        return noise
    own = telescope.beams[:, None]
    # A beam much wider than the instrument's means that the maps, and their noise, were smoothed.
    wider = (maps.beams > SAME_BEAM * own) & (own > 0)
    if not wider.any() or _holds_white_noise(maps, noise, wider):
        return noise
    return noise.smoothed(np.sqrt(np.where(wider, maps.beams**2 - own**2, 0)))


def _holds_white_noise(maps: Maps, noise: Noise, chosen: np.ndarray) -> bool:
    """Whether the `chosen` channels are as rough as their noise would be without smoothing.

    Forecasts often smooth the sky and then add white noise. The sky is left out by taking the
    combination of bands whose second differences are the least.
    """
    sky = maps[0].data[0]
    for field in np.flatnonzero(chosen.any(0)):
        whitened = sky[:, field] / noise.rms[:, field, None, None]
        differences = np.diff(whitened, 2).reshape(len(sky), -1) / np.sqrt(6)
        differences = differences[:, np.isfinite(differences).all(0)]
        if differences.shape[1] < 30 * len(sky):
            return False
        covariance = differences @ differences.T / differences.shape[1]
        if np.linalg.eigvalsh(covariance)[0] < LEAST_ROUGHNESS:
            return False
    return True


def _typical(rms: np.ndarray) -> np.ndarray:
    """The median of the usable values of each map of the rms, (band, field)."""
    usable = np.ma.masked_where(~(np.isfinite(rms) & (rms > 0)), rms)
    return np.ma.median(usable.reshape(*rms.shape[:2], -1), axis=-1).filled(1.0)


def _in_data_units(noise: Any, maps: Maps, bands: tuple[Band, ...]) -> np.ndarray:
    """`noise_levels`, with maps of the rms in another unit converted through the bandpasses."""
    if not isinstance(noise, Maps) or None in noise.units:
        return noise_levels(noise, maps)
    rms = noise_levels(noise.replace(units=(None,) * len(noise.units)), maps)
    if noise.units == maps.units and not noise.calibrations:
        return rms
    own = rj_scale(maps.replace(units=noise.units, calibrations=noise.calibrations), bands)
    return rms * (own / rj_scale(maps, bands))[..., None, None]
