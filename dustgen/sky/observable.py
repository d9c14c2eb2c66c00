"""Which beams, bands, fields and components of some dust can be observed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps import Maps, units
from dustgen.maps.axes import MAX_CHANNELS, field_names
from dustgen.maps.base import check_memory
from dustgen.sky.bands import conversion
from dustgen.sky.components import POLARISED
from dustgen.sky.instruments import Instrument
from dustgen.sky.model import SkyModel
from dustgen.sky.parameters import (
    OBSERVABLE,
)

LARGEST_CONVERSION = 1e28
"""With more of their unit than this in 1 µK_RJ, as of µK_CMB above 4 THz, data overflow float32."""


def own_beam(dust: Maps) -> float:
    """The FWHM in arcmin of dust maps."""
    by_field = np.zeros(1) if dust.beams is None else dust.beams[0]
    own = float(by_field.max())
    if np.ptp(by_field) > 1e-6 * own:
        raise DustgenError(
            "the fields of the dust maps have different beams: smooth them to the widest"
        )
    return own


def observed_beams(own: float, instrument: Instrument) -> np.ndarray:
    """The FWHM in arcmin of the data in each band, given the dust's `own`."""
    beams = np.where(instrument.beams > 0, instrument.beams, own)
    for freq, beam in zip(instrument.freqs, beams, strict=True):
        if beam < own * (1 - 1e-6):
            raise DustgenError(
                f"the beam of {instrument.name} at {freq:g} GHz is {beam:.4g}′, "
                f"finer than the dust's own {own:.4g}′: "
                "leave that band out with --out-freqs, or observe at a wider beam with --out-beam"
            )
    return beams


def check_output(
    instrument: Instrument,
    fields: Sequence[str],
    unit: str,
    shape: tuple[int, int],
    bytes_per_value: float,
) -> None:
    """Refuse data that are too large to make, or in a unit that cannot hold them."""
    bands = len(instrument.channels)
    remedy = "observe fewer with --out-freqs"
    if bands * len(fields) > MAX_CHANNELS:
        raise DustgenError(
            f"{bands} bands of {len(fields)} fields are more than {MAX_CHANNELS} channels: {remedy}"
        )
    check_memory((bands, len(fields), *shape), bytes_per_value, f"{remedy}, or a smaller map")

    remedy = "give --out-unit MJy/sr"
    if not units.is_intensity(unit) or unit.endswith(("K", "/beam", "/pixel")):
        raise DustgenError(f"data cannot be observed in {unit}: {remedy}, K_RJ or uK_CMB")
    factors = conversion(instrument.bands, "uK_RJ", unit)
    for freq, factor in zip(instrument.freqs, factors, strict=True):
        if not factor < LARGEST_CONVERSION:
            raise DustgenError(f"data at {freq:g} GHz are beyond float32 in {unit}: {remedy}")


def checked_fields(own: tuple[str, ...], given: str | Sequence[str] | None) -> tuple[str, ...]:
    """The fields to observe, which are by default the dust's `own`."""
    wanted = own if given is None else field_names(given)
    within_reach = set(own)
    if {"Q", "U"} <= within_reach or {"E", "B"} <= within_reach:
        within_reach |= set("QUEB")
    if not wanted or not set(wanted) <= within_reach or len(set(wanted)) < len(wanted):
        raise DustgenError(
            f"the fields {','.join(wanted)} cannot be observed from dust maps of {','.join(own)}"
        )
    return wanted


def checked_components(
    given: Any, fields: Sequence[str], instrument: Instrument
) -> tuple[str, ...]:
    """The components besides dust, in a fixed order."""
    listed = given if isinstance(given, set) else units.listed(given)
    names = {str(name).lower() for name in listed} - {"", "none", "dust"}
    for name in sorted(names):
        if name not in OBSERVABLE:
            raise DustgenError(f"unknown component {name!r}: choose from {', '.join(OBSERVABLE)}")
        if name not in POLARISED and "I" not in fields:
            raise DustgenError(
                f"{name} is not polarised, and I is not among the fields {','.join(fields)}: "
                "leave it out"
            )
    if "co" in names and not SkyModel(["co"], instrument.bands).mixing().any():
        raise DustgenError(
            f"no band of {instrument.name} holds a CO line: leave co out, or give bandpasses"
        )
    return tuple(name for name in OBSERVABLE if name in names)


def measuring(instrument: Instrument, fields: Sequence[str]) -> Instrument:
    """The instrument without the channels that measure only I, if polarisation is wanted."""
    if set(fields) == {"I"}:
        return instrument
    kept = [c for c in instrument.channels if c.depth_i is None or c.depth_p is not None]
    if not kept:
        raise DustgenError(
            f"{instrument.name} does not measure polarisation: observe I alone, with --out-fields I"
        )
    return replace(instrument, channels=tuple(kept))
