"""An instrument's noise on the pixels of a survey."""

import math

import numpy as np
import torch

from dustgen.maps import Noise, Sphere
from dustgen.maps.noise_power import variance_ratio
from dustgen.runtime import generator
from dustgen.sky.draws import noise_purpose, white_levels
from dustgen.sky.instruments import Instrument
from dustgen.survey.emission import Key
from dustgen.survey.pixels import ROWS, SurveyPixels
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics

LEAST_EXCESS = 1e-3
"""1/f noise ends where it adds less than this share to the white noise's power."""


class SurveyNoise:
    """Noise with N_ℓ = depth² (1 + (ℓ / knee)^slope), over the root of the hits.

    The white part is drawn in the pixels, and the 1/f part in harmonics, equally in E and B. Each
    channel and field has streams of its own.

    Attributes
    ----------
    white, rms
        The rms in a pixel where `Noise.depth` is 1, (band, field), without and with the 1/f part.
    """

    def __init__(
        self, instrument: Instrument, fields: tuple[str, ...], unit: str, pixels: SurveyPixels
    ) -> None:
        self._channels, self._fields, self._pixels = instrument.channels, fields, pixels
        self.white = white_levels(instrument, fields, unit, pixels.grid.pixels.pixel_size)
        knees, slopes = np.transpose([(one.knee, one.slope) for one in instrument.channels])
        spectrum = Noise(np.ones(self.white.shape), knees[:, None], slopes[:, None])
        self.rms = self.white * np.sqrt(variance_ratio(spectrum, Sphere(pixels.grid.nside)))
        kept = pixels.grid.kept
        self._per_area = (pixels.areas[kept] ** -0.5).astype(np.float32)
        self._per_hits = np.float32(1) if pixels.hits is None else pixels.hits[kept] ** -0.5

    def draw(self, key: Key, number: int = 0) -> np.ndarray:
        """One of the independent draws of a sky, (band, field, observed pixel)."""
        noise = np.zeros((*self.white.shape, len(self._per_area)), np.float32)
        for band, channel in enumerate(self._channels):
            if not self.white[band].any():
                continue
            for values, field in zip(noise[band], self._fields, strict=True):
                stream = generator(*key, noise_purpose(channel, field, number))
                torch.from_numpy(values).normal_(generator=stream)
            noise[band] *= self._per_area
            if channel.knee:
                noise[band] += self._excess(band, key, number)
            noise[band] *= self.white[band, :, None].astype(np.float32) * self._per_hits
        return noise

    def _excess(self, band: int, key: Key, number: int) -> np.ndarray:
        """The 1/f part, (field, observed pixel), where the white part has an rms of 1."""
        channel, harmonics = self._channels[band], self._pixels.harmonics
        scalar = ChannelHarmonics(harmonics.lmax, 1)
        # Q and U each need both E and B.
        rows = {ROWS[field] for field in self._fields}
        rows |= {1, 2} if {"Q", "U"} & set(self._fields) else set()
        alm = np.zeros((3, len(harmonics.ell)), np.complex64)
        for row in rows:
            stream = generator(*key, noise_purpose(channel, "IEB"[row], number), 1)
            alm[row] = scalar.white(stream)[0]

        spectrum = Noise(1.0, channel.knee, channel.slope)
        excess = spectrum.relative_power(np.arange(scalar.lmax + 1), on_sphere=True) - 1
        side = math.radians((self._pixels.grid.pixels.pixel_size or 0) / 60)
        transfer = side * np.sqrt(excess) * (excess > LEAST_EXCESS)
        return self._pixels.values(alm, transfer, self._fields)
