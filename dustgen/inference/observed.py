"""Real observations, brought to the form of a simulator's maps."""

import math
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps import Maps
from dustgen.maps.blanks import mask_blanks
from dustgen.maps.orientation import reordering
from dustgen.maps.units import same_frequencies
from dustgen.sky.bands import conversion
from dustgen.sky.gathering import Observing


def as_simulated(observed: Maps, observer: Observing, valid: np.ndarray) -> np.ndarray:
    """Observed maps (n, band, field, y, x) in the observer's channels, orientation and unit.

    They are NaN outside the pixels (y, x) that are `valid` in the simulations.
    """
    if not isinstance(observed, Maps):
        raise DustgenError(
            f"the observation is a {type(observed).__name__}: give Maps, as dustgen.read does"
        )
    if observed.convention == "unstated":
        raise DustgenError(
            "the convention of the observed Q and U is unknown: read them with convention="
        )
    simulated = observer.template
    bands, fields = _channel_numbers(observed, simulated)
    values = mask_blanks(observed).data
    if observed.healpix and simulated.healpix:
        frames = observed.healpix.frame, simulated.healpix.frame
        if None not in frames and frames[0] != frames[1]:
            raise _mismatch("frame", *frames)
    else:
        values = reordering(observed, simulated).apply(values, observed.fields)
    values = values[:, bands][:, :, fields]

    if values.shape[-2:] != simulated.shape:
        raise _mismatch("shape", values.shape[-2:], simulated.shape)
    size = observed.pixel_size
    if size is not None and not math.isclose(size, simulated.pixel_size or 0, rel_tol=1e-3):
        raise _mismatch("pixel_size", size, simulated.pixel_size)
    if observed.beams is not None and simulated.beams is not None:
        beams = observed.beams[bands][:, fields]
        if not np.allclose(beams, simulated.beams, rtol=1e-3):
            raise _mismatch("beams", beams, simulated.beams, "read them with keep_beams=True")
    units = [observed.units[field] for field in fields]
    if None in units or np.isnan(values[..., valid]).any():
        raise DustgenError(
            "the maps must have a unit, and be valid wherever the dust realisations are observed"
        )

    by_field = [conversion(observer.instrument.bands, str(unit), observer.unit) for unit in units]
    factors = np.stack(by_field, 1)
    return np.where(valid, values * factors[..., None, None], np.nan)


def _channel_numbers(observed: Maps, simulated: Maps) -> tuple[list[int], list[int]]:
    """Where the simulated bands and fields lie among the observed ones, which may be more."""
    if not set(simulated.fields) <= set(observed.fields):
        raise _mismatch("fields", observed.fields, simulated.fields)
    fields = [observed.fields.index(name) for name in simulated.fields]

    # Two channels of an instrument may have one frequency, so each band is used once, in order.
    unused = dict(enumerate(observed.freqs or ()))
    bands = []
    for wanted in simulated.freqs or ():
        matches = [band for band, freq in unused.items() if same_frequencies([freq], [wanted])]
        if not matches:
            raise _mismatch("freqs", observed.freqs, simulated.freqs)
        bands.append(min(matches, key=lambda band: abs(unused[band] - wanted)))
        del unused[bands[-1]]
    return bands, fields


def _mismatch(name: str, got: Any, wanted: Any, remedy: str = "make the two agree") -> DustgenError:
    got, wanted = np.asarray(got).tolist(), np.asarray(wanted).tolist()
    return DustgenError(f"the maps have {name} {got}, and the simulator {wanted}: {remedy}")
