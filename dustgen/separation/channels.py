"""The checked input of every method: one sky, its bands and its noise, in µK_RJ."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps import Maps, Noise, units
from dustgen.maps.beams import extra_width, match_beams, match_beams_with_error, unseen_share
from dustgen.maps.domain import is_periodic
from dustgen.maps.geometry import geometry_of
from dustgen.maps.noise_power import noise_shape
from dustgen.separation.smoothing_error import SmoothingError
from dustgen.sky.bands import Band, conversion

LEAST_UNSEEN = 1e-3
"""A kernel that misses less of the sky than this counts as whole."""
SURPRISE = 4.0
"""The sky that a kernel misses may differ from the rest by this many times the change that a second
smoothing makes."""


@dataclass(frozen=True)
class Channels:
    """One sky in several bands. Tensors are float64.

    Attributes
    ----------
    values
        µK_RJ, with axes (band, field, y, x). Bad pixels are NaN.
    noise
        The total rms per pixel in µK_RJ, of the same shape or (band, field, 1, 1). It is positive
        wherever a value is good.
    maps
        The same sky in the unit it came in, with what is known about it. Its `noise` is known.
    scale
        µK_RJ per unit of `maps`, (band, field).
    smoothing
        The FWHM in arcmin, (band, field), by which `matched` has smoothed each channel.
    unmatched
        The pixels, (field, y, x), so near an edge or a hole that the widest beam saw sky which the
        other bands lack.
    is_even
        Whether the noise was observed with one level in all pixels.
    smoothing_error
        That which `matched` made on a sphere of too coarse pixels, or None.
    """

    values: Tensor
    noise: Tensor
    bands: tuple[Band, ...]
    maps: Maps
    scale: Tensor
    smoothing: np.ndarray
    unmatched: Tensor
    is_even: bool
    smoothing_error: SmoothingError | None = None

    @classmethod
    def of(
        cls, maps: Maps, bands: tuple[Band, ...], noise: np.ndarray, device: torch.device
    ) -> "Channels":
        """From one realisation and the rms in its unit. A pixel without a usable rms is bad."""
        is_usable = np.isfinite(noise) & (noise > 0)
        if not is_usable.all():
            maps = maps.replace(data=np.where(is_usable, maps.data, np.nan))
        is_empty = np.isnan(maps.data[0]).all((-1, -2)).any(1)
        if is_empty.any():
            freqs = ", ".join(f"{bands[index].freq:g}" for index in np.flatnonzero(is_empty))
            raise DustgenError(
                f"no pixel at {freqs} GHz has both a value and a noise level: leave it out"
            )
        scale = torch.tensor(rj_scale(maps, bands), device=device)
        values = torch.tensor(maps.data[0], device=device) * scale[..., None, None]
        rms = torch.tensor(noise, device=device) * scale[..., None, None]
        is_even = noise.shape[-2:] == (1, 1)
        unmatched = torch.zeros_like(values[0], dtype=torch.bool)
        return cls(values, rms, bands, maps, scale, np.zeros(scale.shape), unmatched, is_even)

    @cached_property
    def valid(self) -> Tensor:
        """The pixels, (y, x), that are good in every band and field."""
        return self.values.sum((0, 1)).isfinite()

    @property
    def spectrum(self) -> Noise:
        """The knee, slope and smoothing of the noise, with a typical rms in the maps' unit."""
        return self.maps.noise or Noise(1.0).for_channels(*self.maps.sizes[1:3])

    def noise_power(self, ell: ArrayLike) -> np.ndarray:
        """N_ℓ / (noise² Ω), (band, field, *ell.shape), where Ω is the solid angle of a pixel."""
        return noise_shape(self.spectrum, geometry_of(self.maps), np.asarray(ell))

    def beams(self) -> np.ndarray:
        """The FWHM in arcmin, (band, field), for a method that cannot do without."""
        if self.maps.beams is None:
            raise DustgenError(
                "the beams are unknown: give one FWHM, or one per band, with --beam, "
                "or an --instrument"
            )
        return self.maps.beams

    def matched(self) -> "Channels":
        """All channels at the widest beam, with the rms of their noise after smoothing."""
        widths = extra_width(self.beams(), self.beams().max())
        if not widths.any():
            return self
        scale = self.scale[..., None, None]
        maps = self.maps.replace(periodic=not self.maps.healpix and is_periodic(self.maps))
        rms = (self.noise / scale).cpu().numpy()
        smoothed, noise, error = match_beams_with_error(maps, None, rms)
        assert noise is not None
        matched = Channels.of(smoothed, self.bands, noise, self.values.device)
        unmatched = torch.tensor(_unmatched(maps, smoothed, noise), device=self.values.device)
        matched = replace(matched, smoothing=widths, unmatched=unmatched, is_even=self.is_even)
        if error is None:
            return matched
        error_in_rj = self.values.new_tensor(error) * matched.scale[..., None, None]
        return replace(matched, smoothing_error=SmoothingError.of(error_in_rj, matched.valid))


def _unmatched(maps: Maps, smoothed: Maps, noise: np.ndarray) -> np.ndarray:
    """The pixels, (field, y, x), where the sky that smoothing lacked may exceed a band's noise."""
    share = unseen_share(maps)
    if not share.any():
        return np.zeros(maps.sizes[2:], bool)
    twice, _ = match_beams(smoothed.replace(beams=maps.beams, units=(None,) * len(maps.fields)))
    contrast = np.nanstd(twice.data[0] - smoothed.data[0], (-2, -1), float, keepdims=True)
    return ((share > LEAST_UNSEEN) & (SURPRISE * contrast * share > noise)).any(0)


def rj_scale(maps: Maps, bands: tuple[Band, ...]) -> np.ndarray:
    """µK_RJ per unit of the maps, (band, field), allowing for the bandpasses."""
    scale = np.empty(maps.sizes[1:3])
    for index, (field, unit) in enumerate(zip(maps.fields, maps.units, strict=True)):
        if unit is None or not units.is_intensity(unit) or unit.endswith("K"):
            raise DustgenError(
                f"the unit of {field} is {'unknown' if unit is None else repr(unit)}, and "
                "separation needs a brightness: state it with --unit, such as uK_CMB, mK_RJ or "
                "MJy/sr"
            )
        for row, (freq, band) in enumerate(zip(maps.freqs or (), bands, strict=True)):
            # The bandpass applies in the unit in which the map was calibrated.
            base = str(maps.calibrated_unit(freq, field))
            if "Jy" in base:
                base = "MJy/sr"
            beam = None if maps.beams is None else maps.beams[row, index]
            to_base = units.conversion(unit, base, freq, pixel_size=maps.pixel_size, beam=beam)
            scale[row, index] = to_base * _rj_per_unit(band, base)
    return scale


@lru_cache(maxsize=1024)
def _rj_per_unit(band: Band, unit: str) -> float:
    return float(conversion([band], unit, "uK_RJ")[0])
