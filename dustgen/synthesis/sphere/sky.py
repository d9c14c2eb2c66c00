"""Whole skies of a flat model, as the coefficients of their channels."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dustgen.maps import Healpix
from dustgen.maps.frames import unit_vectors
from dustgen.runtime import Progress, generator, part_of
from dustgen.synthesis.fitting import Fit
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.sphere.bandpowers import Bandpowers, corrections
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.field import directions
from dustgen.synthesis.sphere.grids import Region
from dustgen.synthesis.sphere.sweeps import SkyTexture, tile_side
from dustgen.synthesis.sphere.tile_model import HIGHEST, fit_tiles
from dustgen.synthesis.sphere.tiling import TileShape

LEAST_NSIDE = 32
"""Coarser skies are drawn at this nside, and lose their smallest scales."""
SKY, FIELD, SPECTRA = 3, 0, 1
"""The random stream of a sky's large scales, and its parts."""
PIXELS_AT_ONCE = 2**20


class SkySampler:
    """What the skies of one model at one resolution have in common.

    They have full power up to ℓ = 2 nside, and none beyond 2.6 nside.

    Parameters
    ----------
    flat, settings
        The flat model, without any envelope, and its settings with their defaults filled in.
    nside
        The resolution: any whole number. A model with no pixel size takes its pixel.
    footprint
        The part of the sky that is needed.
    """

    def __init__(
        self, flat: Fit, settings: ModelSettings, nside: int, footprint: Region | None = None
    ) -> None:
        self.settings, self.footprint = settings, footprint
        self.highest = 2 * max(nside, LEAST_NSIDE)
        pixel = HIGHEST / self.highest
        arcmin = flat.fitted.template.pixel_size or Healpix(nside).pixel_size
        self.flat_pixel = math.radians(arcmin / 60)
        shape = TileShape(tile_side(pixel), pixel)
        self.model = fit_tiles(flat, settings, pixel / self.flat_pixel, shape.side)
        self.texture = SkyTexture(self.model, settings, shape, self.flat_pixel, footprint)
        self.harmonics, self.transform = self.texture.harmonics, self.model.transform
        self.bandpowers = Bandpowers.of(flat)

    def draw(
        self, seed: int, number: int, progress: Progress | None = None
    ) -> tuple[np.ndarray, list[float]]:
        """The coefficients of one sky, and the mean loss of its tiles before and after."""
        harmonics, coupling = self.harmonics, self.model.coupling
        alm, losses = self.texture.draw(seed, number, part_of(progress, 0, 1, 0.95))
        high_pass = self.model.high_pass(np.arange(harmonics.lmax + 1) * self.texture.shape.pixel)
        low = replace(
            harmonics, lmax=int(np.sum(high_pass < 1 - 1e-6)) - 1, grid_lmax=harmonics.lmax
        )
        channels = low.to_grid(low.filtered(low.resized(alm, harmonics), 1 - high_pass))
        self._add_means(channels, generator(seed, number, SKY, FIELD), harmonics)
        q, u = coupling.pairs[0] if coupling.pairs else (0, 0)
        alm = harmonics.filtered(alm, high_pass)
        channels += coupling.applied(alm, channels[q] + 1j * channels[u], harmonics)
        del alm

        is_natural = self.settings.scatter == "natural"
        self._match(channels, generator(seed, number, SKY, SPECTRA) if is_natural else None)
        if progress:
            progress(1, 1)
        return harmonics.from_grid(channels), losses

    def maps_of(self, channels: np.ndarray) -> np.ndarray:
        """The maps (band, field, ...) of channels (channel, ...), in the example's units."""
        flat, sizes = channels.reshape(len(channels), 1, -1), self.transform.units.shape
        maps = np.empty(
            (1, *sizes, *flat.shape[1:]), self.bandpowers.flat.fitted.template.data.dtype
        )
        for part in _parts(flat.shape[-1]):
            values = torch.from_numpy(flat[None, ..., part]).to(self.transform.device)
            self.transform.store(self.transform.inverse(values), maps[..., part])
        return maps.reshape(*sizes, *channels.shape[1:])

    def _add_means(
        self, channels: np.ndarray, stream: torch.Generator, harmonics: ChannelHarmonics
    ) -> None:
        """The mean Q/I and U/I of a flat model are a field that turns on still larger scales."""
        means, pairs = self.model.means[0], self.model.coupling.pairs
        if not pairs:
            return
        fundamental = math.exp(self.model.spectra.log_k[0]) / self.flat_pixel
        width = max(fundamental / 2, 3)
        field = ChannelHarmonics(min(int(3 * width), harmonics.lmax), 2, ((0, 1),), harmonics.lmax)
        ell = np.arange(field.lmax + 1)
        spectrum = np.exp(-((ell / width) ** 2)) / np.maximum(ell, 1)
        q, u = field.to_grid(field.filtered(field.white(stream), spectrum))
        direction = directions(q + 1j * u, field)
        direction /= math.sqrt(field.mean(abs(direction) ** 2))
        for q_row, u_row in pairs:
            mean = np.complex64(complex(means[q_row], means[u_row])) * direction
            channels[q_row] += mean.real
            channels[u_row] += mean.imag

    def _match(self, channels: np.ndarray, stream: torch.Generator | None) -> None:
        """Give channels on the grid the model's brightness and bandpowers, in place."""
        transform, fields, weights = self.transform, self.bandpowers.fields, self._weights
        polarisation = transform.polarisation
        pair = [fields.index(field) for field in polarisation.pair if field in fields]
        pairs = ((pair[0], pair[1]),) if len(pair) == 2 else ()
        harmonics = ChannelHarmonics(self.harmonics.lmax, len(fields), pairs)
        share = 1 if weights is None else harmonics.mean(weights)
        flat = channels.reshape(len(channels), 1, -1)
        maps = np.empty((len(fields), *channels.shape[1:]), np.float32)
        self._each_part(flat, maps, lambda scaled, _: scaled[0, 0, fields], result=maps)

        # Larger or fewer scales than the example's change the mean of an exponential.
        logarithms = np.flatnonzero(transform.stretches.is_log[0, fields]).tolist()
        brightened: list[int] = []
        for row in logarithms:
            is_intensity = polarisation.has_fractions and fields[row] == polarisation.intensity
            rows = [row, *pair] if is_intensity else [row]
            mean = harmonics.mean(maps[row] if weights is None else maps[row] * weights) / share
            maps[rows] *= self.model.means[1][fields[row]] / mean
            brightened = brightened if row else rows

        ell, area = np.arange(harmonics.lmax + 1), 4 * math.pi * share
        wanted = self.bandpowers.drawn(ell, self.flat_pixel, stream, area)
        wanted = wanted._replace(power=wanted.power / transform.units[0, fields, None] ** 2)
        factors, alm = corrections(
            harmonics.from_grid(maps), harmonics, wanted, self.highest, weights, brightened
        )
        maps *= factors[:, None, None]
        changes = harmonics.to_grid(alm)
        for row in logarithms:
            np.maximum(changes[row], -maps[row] / 2, out=changes[row])
        maps += changes

        def moved(scaled: Tensor, matched: Tensor) -> Tensor:
            # Later bands keep their ratios to the first.
            before = transform.unmixed(scaled)
            scaled[0, 0, fields] = matched
            change = transform.unmixed(scaled)[:, :1] - before[:, :1]
            return transform.mixing.forward(before + change)[0]

        self._each_part(flat, maps, moved, result=channels)

    def _each_part(
        self,
        channels: np.ndarray,
        others: np.ndarray,
        function: Callable[[Tensor, Tensor], Tensor],
        result: np.ndarray,
    ) -> None:
        """Fill `result` with a function of the channels' scaled maps, and of some other maps."""
        others, result = (x.reshape(len(x), 1, -1) for x in (others, result))
        for part in _parts(channels.shape[-1]):
            values, rest = (
                torch.from_numpy(x[..., part]).to(self.transform.device) for x in (channels, others)
            )
            result[..., part] = function(self.transform.inverse(values[None]), rest).cpu().numpy()

    @cached_property
    def _weights(self) -> np.ndarray | None:
        """The footprint on the grid."""
        if self.footprint is None:
            return None
        colatitudes, longitudes = self.harmonics.angles
        rings = [
            self.footprint(unit_vectors(longitudes[0], np.full(longitudes.size, math.pi / 2 - x)).T)
            for x in colatitudes[:, 0]
        ]
        return np.array(rings, np.float32) if np.any(rings) else None


def _parts(pixels: int) -> list[slice]:
    return [slice(start, start + PIXELS_AT_ONCE) for start in range(0, pixels, PIXELS_AT_ONCE)]
