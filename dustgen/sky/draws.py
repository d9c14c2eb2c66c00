"""The random numbers of a mock observation, and the instrument's noise that is made of them."""

import hashlib
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.linalg import helmert
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps import Noise
from dustgen.maps.geometry import Flat
from dustgen.maps.noise_power import variance_ratio
from dustgen.runtime import generator
from dustgen.sky.bands import conversion
from dustgen.sky.instruments import Channel, Instrument

Random = torch.Generator | Sequence[tuple[int, ...]]
"""One stream for a whole batch, or a key, such as (seed, index), for each realisation."""


def white_noise(random: Random, purpose: int, shape: Sequence[int], device: torch.device) -> Tensor:
    """Unit noise, whose first axis is the realisation.

    A realisation's key and the purpose fix its numbers, whatever the batch and the device.
    """
    if isinstance(random, torch.Generator):
        noise = torch.randn(*shape, generator=random, device=random.device, dtype=torch.float32)
        return noise.to(device)
    if len(random) != shape[0]:
        raise DustgenError(f"there are {len(random)} keys for {shape[0]} skies: give one for each")
    noise = torch.empty(*shape, dtype=torch.float32)
    for one, key in zip(noise, random, strict=True):
        one.normal_(generator=generator(*key, purpose))
    return noise.to(device)


def noise_purpose(channel: Channel, field: str, number: int = 0) -> int:
    """What sets apart the stream of one of the independent draws of a channel's noise."""
    name = channel.noise_key(field) + (f" draw {number}" if number else "")
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])


def white_levels(
    instrument: Instrument, fields: Sequence[str], unit: str, pixel_size: float | None
) -> np.ndarray:
    """The rms of white noise in a pixel, (band, field). It is 0 if no depth is stated."""
    if all(channel.depth_i is None for channel in instrument.channels):
        return np.zeros((len(instrument.channels), len(fields)))
    factors = conversion(instrument.bands, "uK_RJ", unit)
    return instrument.noise(fields, pixel_size) * factors[:, None]


def with_splits(
    signal: np.ndarray, draw: Callable[[int], np.ndarray], factor: float, count: int
) -> dict[str, np.ndarray]:
    """The "data", and if `count` is above one the splits, "split_1" and so on, whose mean it is.

    `draw(j)` is the j-th independent draw n_j of the data's noise. Split k has the noise
    n_0 + √K Σ_j H_jk n_j, where the rows of H are orthonormal and sum to zero. So the splits are
    independent, and the data do not depend on their number K.
    """
    data = signal + factor * draw(0) if factor else signal
    if count == 1:
        return {"data": data}
    splits = [data.copy() for _ in range(count)]
    for number, row in enumerate(helmert(count) if factor else (), 1):
        noise = draw(number)
        for split, weight in zip(splits, row.tolist(), strict=True):
            split += factor * math.sqrt(count) * weight * noise
    return {"data": data} | {f"split_{k}": split for k, split in enumerate(splits, 1)}


class InstrumentNoise:
    """White and 1/f noise, with a stream of its own for each channel and field.

    1/f noise is drawn on a sky that overhangs an open map, so that it does not join opposite edges.

    Attributes
    ----------
    rms
        In a pixel, 1/f noise included, (band, field), in `unit`. It is 0 where no depth is stated.
    """

    def __init__(
        self,
        instrument: Instrument,
        fields: Sequence[str],
        unit: str,
        grid: Flat,
        device: torch.device | str,
    ) -> None:
        channels = instrument.channels
        self._grid = grid
        self._fields = fields
        self._channels = channels
        self._white = white_levels(instrument, fields, unit, grid.pixel_size)

        self.rms = self._white.copy()
        self._filters: dict[int, Tensor] = {}
        ell = grid.sky.multipoles().numpy()
        for band, channel in enumerate(channels):
            if channel.knee:
                spectrum = Noise(1.0, channel.knee, channel.slope)
                gain = np.sqrt(spectrum.one_over_f(ell))
                self._filters[band] = torch.tensor(gain, dtype=torch.float32, device=device)
                self.rms[band] *= np.sqrt(variance_ratio(spectrum, grid))

    def add(self, maps: Tensor, factor: Tensor, random: Random, number: int = 0) -> None:
        """Add noise to maps (realisation, band, field, y, x), times a factor for each one."""
        height, width = self._grid.shape
        for band, field in np.argwhere(self._white).tolist():
            purpose = noise_purpose(self._channels[band], self._fields[field], number)
            grid = self._grid.sky if band in self._filters else self._grid
            noise = white_noise(random, purpose, (len(maps), *grid.shape), maps.device)
            if band in self._filters:
                noise = grid.filter(noise, self._filters[band])[:, :height, :width]
            level = self._white[band, field]
            maps[:, band, field].addcmul_(noise, factor[:, None, None], value=level)
