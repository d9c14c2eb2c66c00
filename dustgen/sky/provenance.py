"""What the provenance of a mock observation says of its instrument and its noise."""

from dataclasses import replace

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps import Maps, Noise
from dustgen.sky.bands import Band, conversion
from dustgen.sky.instruments import Instrument

FORMAT = 3
"""Format 3 adds surveys to the instrument, and the "transfer" of maps of the sphere."""


def recorded(maps: Maps) -> tuple[Instrument, Noise | None] | None:
    """The instrument that observed some maps and its noise in µK_RJ, if `observe` made them.

    The noise is as it was observed, before any smoothing. For data made with a noise factor of 0
    it is the instrument's own. It is None where the instrument states no depths.
    """
    record = maps.provenance.get("observation")
    if record is None:
        return None
    if record["format"] > FORMAT:
        raise DustgenError(
            f"the observation has format {record['format']}, newer than {FORMAT}: upgrade dustgen"
        )
    instrument = Instrument.from_record(record["instrument"]).select(maps.freqs)
    if not np.all(record["noise_uK_RJ"]) or not set(maps.fields) <= set(record["fields"]):
        return instrument, None
    noise = instrument.noise_spectrum(maps.fields, maps.pixel_size)
    return instrument, noise.scaled(record["parameters"]["noise"] or 1)


def recorded_bands(maps: Maps) -> list[Band | float]:
    """The bands of some maps: the bandpass of each that `observe` made, and else its frequency."""
    record = maps.provenance.get("observation")
    bands = Instrument.from_record(record["instrument"]).bands if record else ()
    freqs = maps.freqs or ()
    if [band.freq for band in bands] == list(freqs):  # Two of them may have one frequency.
        return list(bands)
    by_freq = {band.freq: band for band in bands}
    return [by_freq.get(freq, freq) for freq in freqs]


def with_recorded_noise(data: Maps) -> Maps:
    """Observed maps, with the noise that was added to them as their `noise`."""
    instrument, noise = recorded(data) or (None, None)
    if instrument is None or noise is None:
        return data
    if data.provenance["observation"]["parameters"]["noise"] == 0:
        return data
    factors = conversion(instrument.bands, "uK_RJ", str(data.units[0]))
    depth = data.noise.depth if data.noise else None
    return data.replace(noise=replace(noise.scaled(factors[:, None]), depth=depth))
