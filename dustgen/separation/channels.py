"""The checked input of every method: one sky, its bands and its noise, in µK_RJ."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps import Maps, units
from dustgen.maps.beams import extra_width, match_beams
from dustgen.maps.core import real_values
from dustgen.maps.domain import is_periodic
from dustgen.sky.bands import Band, conversion


@dataclass(frozen=True)
class Channels:
    """One sky in several bands. Tensors are float64.

    Attributes
    ----------
    values
        µK_RJ, with axes (band, field, y, x). Bad pixels are NaN.
    noise
        The rms per pixel in µK_RJ, of the same shape or (band, field, 1, 1). It is positive wherever a value is good.
    maps
        The same sky in the unit it came in, with what is known about it.
    scale
        µK_RJ per unit of `maps`, (band, field).
    smoothing
        The FWHM in arcmin, (band, field), of the Gaussians by which `matched` has smoothed the white noise.
    """

    values: Tensor
    noise: Tensor
    bands: tuple[Band, ...]
    maps: Maps
    scale: Tensor
    smoothing: np.ndarray

    @classmethod
    def of(cls, maps: Maps, bands: tuple[Band, ...], noise: np.ndarray, device: torch.device) -> "Channels":
        """From one realisation and the `noise_levels` in its unit. A pixel without a usable noise level is bad."""
        maps = maps.replace(data=np.where(np.isfinite(noise) & (noise > 0), maps.data, np.nan))
        if empty := [f"{bands[b].freq:g}" for b in np.flatnonzero(np.isnan(maps.data[0]).all((-1, -2)).any(1))]:
            raise DustgenError(f"no pixel at {', '.join(empty)} GHz has both a value and a noise level: leave it out")
        scale = torch.tensor(rj_scale(maps, bands), device=device)
        values, rms = (torch.tensor(x, device=device) * scale[..., None, None] for x in (maps.data[0], noise))
        return cls(values, rms, bands, maps, scale, np.zeros(scale.shape))

    @property
    def valid(self) -> Tensor:
        """The pixels, (y, x), that are good in every band and field."""
        return self.values.isfinite().flatten(0, 1).all(0)

    def beams(self) -> np.ndarray:
        """The FWHM in arcmin, (band, field), for a method that cannot do without."""
        if self.maps.beams is None:
            raise DustgenError("the beams are unknown: give one FWHM, or one per band, with --beam, or an --instrument")
        return self.maps.beams

    def flat(self, method: str) -> None:
        """Refuse HEALPix maps."""
        if self.maps.healpix:
            raise DustgenError(f"{method} needs flat maps, not HEALPix: cut a patch with --patch, or use parametric")

    def matched(self) -> "Channels":
        """All channels at the widest beam, with the rms of their noise after smoothing."""
        widths = extra_width(self.beams(), self.beams().max())
        if not widths.any():
            return self
        scale = self.scale[..., None, None]
        maps = self.maps.replace(periodic=not self.maps.healpix and is_periodic(self.maps))
        maps, noise = match_beams(maps, noise=(self.noise / scale).cpu().numpy())
        assert noise is not None
        matched = Channels.of(maps, self.bands, noise, self.values.device)
        return replace(matched, smoothing=widths)


def rj_scale(maps: Maps, bands: tuple[Band, ...]) -> np.ndarray:
    """µK_RJ per unit of the maps, (band, field), allowing for the bandpasses."""
    columns = []
    for index, (field, unit) in enumerate(zip(maps.fields, maps.units, strict=True)):
        if unit is None or not units.is_intensity(unit) or unit.endswith("K"):
            raise DustgenError(
                f"the unit of {field} is {'unknown' if unit is None else repr(unit)}, and separation needs a "
                "brightness: state it with --unit, such as uK_CMB, mK_RJ or MJy/sr"
            )
        base = "MJy/sr" if "Jy" in unit else unit
        beam = None if maps.beams is None else maps.beams[:, index]
        to_base = units.conversion(unit, base, maps.freqs, pixel_size=maps.pixel_size, beam=beam)
        columns.append(to_base * conversion(bands, base, "uK_RJ"))
    return np.stack(columns, 1)


def noise_levels(noise: Any, maps: Maps, bands: tuple[Band, ...]) -> np.ndarray:
    """The rms per pixel in the unit of the maps, as (band, field, y, x) or (band, field, 1, 1)."""
    count, fields = maps.sizes[1:3]
    if isinstance(noise, Maps):
        noise = _noise_maps(noise, maps, bands)
    rms = real_values(noise).astype(float)
    if rms.shape in ((), (1,), (count,), (count, 1), (count, fields)):
        if not (rms > 0).all():
            raise DustgenError(f"a noise level is {rms[~(rms > 0)][0]:g}: give a positive rms per pixel for every band")
        return np.broadcast_to(rms.reshape(len(rms) if rms.ndim else 1, -1, 1, 1), (count, fields, 1, 1))
    grid = maps.shape[1:] if maps.healpix and rms.shape[-2:] != maps.shape else maps.shape
    if rms.shape in ((count, *grid), (count, 1, *grid), (count, fields, *grid)):
        return np.broadcast_to(rms.reshape(count, -1, *maps.shape), (count, fields, *maps.shape))
    raise DustgenError(
        f"the noise has shape {rms.shape}, for {count} bands of {fields} fields on {maps.shape} pixels: "
        "give one rms, one per band, one per band and field, or maps of it"
    )


def _noise_maps(noise: Maps, maps: Maps, bands: tuple[Band, ...]) -> np.ndarray:
    """Maps of the rms in the unit of the data. Without a unit of their own they are taken to be in it."""
    if noise.sizes != (1, *maps.sizes[1:]) or (noise.freqs and not units.same_frequencies(noise.freqs, maps.freqs)):
        raise DustgenError(f"the noise is {noise} but the data are {maps}: give one rms map for each band and field")
    if set(noise.fields) & set(maps.fields) and noise.fields != maps.fields:
        raise DustgenError(f"the noise has the fields {noise.fields} but the data {maps.fields}: use the same order")
    if not any(noise.units):
        return noise.data[0]
    ratio = rj_scale(maps.replace(units=noise.units), bands) / rj_scale(maps, bands)
    return noise.data[0] * ratio[..., None, None]
