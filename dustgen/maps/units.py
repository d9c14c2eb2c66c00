"""Units of brightness, frequency and angle.

The conversion factors take floats, NumPy arrays or tensors of frequency, and return the same kind.
"""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from dustgen.errors import DustgenError

PLANCK = 6.62607015e-34
BOLTZMANN = 1.380649e-23
LIGHT_SPEED = 299792458.0
T_CMB = 2.7255
H_OVER_K = PLANCK / BOLTZMANN * 1e9
"""K per GHz."""

_PREFIXES = {"G": 1e9, "M": 1e6, "k": 1e3, "": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_SOLID_ANGLES = {
    "sr": 1.0,
    "deg2": math.radians(1) ** 2,
    "arcmin2": math.radians(1 / 60) ** 2,
    "arcsec2": math.radians(1 / 3600) ** 2,
}
_AREAS = {name: name for name in (*_SOLID_ANGLES, "pixel", "beam")}
_AREAS |= dict.fromkeys(("ster", "sterad", "steradian"), "sr")
_AREAS |= {"pix": "pixel", "px": "pixel", "bm": "beam"}
_AREAS |= {f"sq{name}": f"{name}2" for name in ("deg", "arcmin", "arcsec")}
"""The spellings of what a flux is per."""
_SCALES = {"": "", "cmb": "_CMB", "thermo": "_CMB", "thermodynamic": "_CMB"}
_SCALES |= dict.fromkeys(("rj", "ant", "antenna", "rayleighjeans", "tb"), "_RJ")
_BRIGHTNESS = re.compile(r"([GMkmun]?)(K|K_RJ|K_CMB|Jy/(?:sr|deg2|arcmin2|arcsec2|pixel|beam))")

_GHZ = {
    "": 1.0,
    "hz": 1e-9,
    "khz": 1e-6,
    "mhz": 1e-3,
    "ghz": 1.0,
    "thz": 1e3,
    "cm-1": LIGHT_SPEED * 1e-7,
    "1/cm": LIGHT_SPEED * 1e-7,
}
_METRES = {
    "angstrom": 1e-10,
    "nm": 1e-9,
    "um": 1e-6,
    "micron": 1e-6,
    "microns": 1e-6,
    "mm": 1e-3,
    "cm": 1e-2,
    "m": 1.0,
}
_ARCMIN = dict.fromkeys(("", "'", "′", "arcmin", "arcminute", "arcminutes", "amin"), 1.0)
_ARCMIN |= dict.fromkeys(('"', "''", "″", "arcsec", "arcsecond", "arcseconds", "asec"), 1 / 60)
_ARCMIN |= dict.fromkeys(("d", "°", "deg", "degree", "degrees"), 60.0)
_ARCMIN |= {"rad": math.degrees(60), "mas": 1e-3 / 60}


def unit_name(unit: object) -> str | None:
    """The one spelling of a unit: "MJy/sr" for "MJY/SR", "uK_CMB" for "µKcmb".

    Unknown units are kept as they are. The case of a prefix is never changed, so mJy and MJy stay
    apart.
    """
    return None if unit is None else _name_of(str(unit).strip())


@lru_cache
def _name_of(text: str) -> str | None:
    if text.lower() in ("", "unknown", "none", "n/a"):
        return None
    plain = re.sub(r"^(µ|μ|micro|\$?\\?mu\$? ?)", "u", text, flags=re.IGNORECASE)
    return _kelvin_name(plain) or _jansky_name(plain) or text


def _kelvin_name(text: str) -> str | None:
    """The name of a temperature such as "mK", "K (Tb)" or "uK_{CMB}"."""
    match = re.fullmatch(r"([mun]?)(?i:kelvin|k)([\w\s,(){}\[\]-]*)", text)
    if not match:
        return None
    scale = re.sub(r"[\W_]", "", match[2]).lower()
    return f"{match[1]}K{_SCALES[scale]}" if scale in _SCALES else None


def _jansky_name(text: str) -> str | None:
    """The name of a flux per area, written as "Jy/arcsec^2" or as "Jy arcsec-2"."""
    text = re.sub(r"[\s^*()]", "", text)
    match = re.fullmatch(r"([GMkKmun]?)(?i:jy(?:/(\w+)|\.?([a-z]+)-([12])))", text)
    if not match:
        return None
    prefix, divisor, base, power = match.groups()
    area = _AREAS.get((divisor or base + power.strip("1")).lower())
    # In a header of capitals, MJY/BEAM is milli far more often than mega: the user must say.
    if not area or (text.startswith("MJY") and area != "sr"):
        return None
    return f"{prefix.replace('K', 'k')}Jy/{area}"


def carried_unit(value: Any) -> str | None:
    """The name of the unit of a Quantity or an NDData; None for anything that has no unit."""
    if isinstance(value, np.ma.MaskedArray) and not hasattr(value, "unit"):
        value = value.data
    return unit_name(getattr(value, "unit", None))


def is_intensity(unit: str | None) -> bool:
    """Whether a unit, as `unit_name` spells it, is one of surface brightness."""
    return unit is not None and _BRIGHTNESS.fullmatch(unit) is not None


def rj_per_cmb(freqs: Any) -> Any:
    """K_RJ per K_CMB at frequencies in GHz: x² eˣ / (eˣ − 1)², with x = hν / kT."""
    half = freqs * (H_OVER_K / T_CMB / 2)
    sinh = half.sinh() if hasattr(half, "sinh") else np.sinh(half)
    return (half / sinh) ** 2


def mjy_per_rj(freqs: Any) -> Any:
    """MJy/sr per K_RJ at frequencies in GHz: 2kν² / c²."""
    return (2 * BOLTZMANN * 1e18 / LIGHT_SPEED**2 * 1e20) * freqs**2


def conversion(
    source: str | None,
    target: str | None,
    freqs: Any = None,
    *,
    pixel_size: float | None = None,
    beam: Any = None,
) -> Any:
    """The factor that takes values in one unit to another.

    Frequencies (GHz) are needed between K_CMB, K_RJ and Jy; the pixel size for Jy/pixel; and the
    beam's FWHM for Jy/beam (both in arcmin). Where the frequency does not matter the factor is a
    float.
    """
    source, target = unit_name(source), unit_name(target)
    if source == target:
        return 1.0
    old, new = _BRIGHTNESS.fullmatch(source or ""), _BRIGHTNESS.fullmatch(target or "")
    # Plain kelvin does not say which scale it is on, and converts only to itself.
    if not old or not new or (old[2] == "K") != (new[2] == "K"):
        raise DustgenError(
            f"cannot convert {source or 'an unknown unit'} to {target or 'an unknown unit'}: "
            "state the unit with --unit, such as MJy/sr, Jy/beam, K_RJ or uK_CMB"
        )
    prefix, base = old.groups()
    new_prefix, new_base = new.groups()
    factor = _PREFIXES[prefix] / _PREFIXES[new_prefix]
    if base == new_base:
        return factor
    if freqs is None and "K" in (base[0], new_base[0]):
        raise DustgenError(
            f"converting {source} to {target} needs the frequency of each band: give --freqs"
        )
    if isinstance(freqs, Sequence):
        freqs = np.asarray(freqs, float)
    in_mjy = factor * _in_mjy(base, freqs, pixel_size, beam)
    return in_mjy / _in_mjy(new_base, freqs, pixel_size, beam)


def carried_conversion(own: str, wanted: str, freq: Any = None, **areas: Any) -> float:
    """The factor from the unit that an array carries to the one that is wanted of it.

    astropy has only one kelvin, which is therefore taken to be on the scale that is wanted.
    `freq` and `areas` are as in `conversion`.
    """
    if own == wanted:
        return 1.0
    if is_intensity(own) and is_intensity(wanted):
        if own.endswith("K") and "K" in wanted:
            own += wanted.partition("K")[2]
        elif wanted.endswith("K") and "K" in own:
            wanted += own.partition("K")[2]
        if own.endswith("K") == wanted.endswith("K"):
            return float(conversion(own, wanted, freq, **areas))
    in_mjy = mjy_per_unit(own) if is_intensity(wanted) else None
    if in_mjy:
        return in_mjy * float(conversion("MJy/sr", wanted, freq, **areas))
    factor = None if is_intensity(wanted) else _astropy_factor(own, wanted)
    if factor is None:
        raise DustgenError(
            f"the values are in {own}, which cannot be converted to {wanted}: "
            "convert them first, or give their bare numbers"
        )
    return factor


def mjy_per_unit(unit: str | None) -> float | None:
    """MJy/sr in a brightness that only astropy knows, such as W / (m2 Hz sr). None for others."""
    return None if unit is None or is_intensity(unit) else _astropy_factor(unit, "MJy/sr")


def _astropy_factor(source: str, target: str) -> float | None:
    from astropy.units import Unit

    try:
        return float(Unit(source).to(target))
    except ValueError:
        return None


def _in_mjy(base: str, freqs: Any, pixel_size: float | None, beam: Any) -> Any:
    """MJy/sr per unit."""
    if base == "K_RJ":
        return mjy_per_rj(freqs)
    if base == "K_CMB":
        return mjy_per_rj(freqs) * rj_per_cmb(freqs)
    if base == "Jy/pixel":
        if pixel_size is None:
            raise DustgenError("converting Jy/pixel needs the size of a pixel: give --pixel-size")
        return 1e-6 / (pixel_size**2 * _SOLID_ANGLES["arcmin2"])
    if base == "Jy/beam":
        if beam is None or not np.all(np.asarray(beam) > 0):
            raise DustgenError("converting Jy/beam needs the width of the beam: give --beam")
        # A Gaussian beam covers π FWHM² / (4 ln 2).
        return 1e-6 / (math.pi / (4 * math.log(2)) * beam**2 * _SOLID_ANGLES["arcmin2"])
    return 1e-6 / _SOLID_ANGLES[base.removeprefix("Jy/")]


def frequency(value: object) -> float:
    """GHz, from a number of GHz, a Quantity, or text such as "353", "353000 MHz" or "250um"."""
    number, unit = split_number(value, "GHz")
    ghz = math.nan
    if unit in _GHZ:
        ghz = number * _GHZ[unit]
    elif unit in _METRES and number > 0:
        ghz = LIGHT_SPEED * 1e-9 / _METRES[unit] / number
    if 1e-3 <= ghz <= 1e6:
        return ghz
    raise DustgenError(
        f"{str(value)!r} is not a frequency from 1 MHz to 1000 THz: "
        "give GHz, or a unit as in 353000MHz or 250um"
    )


def frequencies(values: object) -> tuple[float, ...]:
    """GHz, from one frequency, a sequence of them, or text with commas."""
    return tuple(frequency(value) for value in listed(values))


def same_frequencies(first: Sequence[float] | None, second: Sequence[float] | None) -> bool:
    """Whether two lists name the same bands, allowing for rounding, as of 849.3 µm for 353 GHz."""
    if first is None or second is None:
        return first is None and second is None
    return len(first) == len(second) and bool(np.allclose(first, second, rtol=2e-4, atol=0))


def angle(value: object, what: str = "angle") -> float:
    """arcmin, from a number of arcmin, a Quantity, or text such as "5", "18arcsec" or "1deg"."""
    number, unit = split_number(value, "arcmin")
    if unit not in _ARCMIN or not 0 <= number * _ARCMIN[unit] <= 180 * 60:
        raise DustgenError(
            f"the {what} {str(value)!r} is not an angle from 0 to 180°: "
            "give arcmin, or a unit as in 18arcsec or 1deg"
        )
    return number * _ARCMIN[unit]


def one_number(value: Any, what: str, unit: str = "") -> float:
    """A float, from one real number or from a Quantity, which is converted to `unit`."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    if isinstance(value, list | tuple) or np.size(value) != 1:
        raise DustgenError(f"{what} is an array: give one number")
    try:
        if np.any(getattr(value, "mask", False)):
            raise ValueError
        own = carried_unit(value)
        if own in ("deg_C", "deg_F"):
            return _in_unit(value, unit)
        number = np.asarray(value).item()
        return number * carried_conversion(own, unit) if own else float(number)
    except (TypeError, ValueError):
        in_unit = f"in {unit}" if unit else "with no unit"
        raise DustgenError(f"{what} is {value}: give a number {in_unit}") from None


def listed(values: Any) -> list[Any]:
    """The items of text with commas, of a sequence or of an array; anything else is one item."""
    if isinstance(values, str):
        return [item.strip() for item in values.split(",")]
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    if getattr(values, "quantity", None) is not None:  # A column of an astropy table.
        values = values.quantity
    if isinstance(values, Sequence) or getattr(values, "shape", ()) != ():
        return list(values)
    return [values]


def _in_unit(quantity: Any, unit: str) -> float:
    """One astropy Quantity in a unit. Wavelengths count as frequencies, and °C as kelvin."""
    from astropy.units import spectral, temperature

    return float(quantity.to_value(unit, spectral() + temperature()))


def split_number(value: Any, quantity_unit: str | None = None) -> tuple[float, str]:
    """The number that a value starts with, or NaN, and the unit that follows it, in lower case.

    An astropy Quantity or Angle is first converted to `quantity_unit`.
    """
    if quantity_unit and carried_unit(value) and not np.any(getattr(value, "mask", False)):
        try:
            return _in_unit(value, quantity_unit), quantity_unit.lower()
        except (AttributeError, TypeError, ValueError):
            return math.nan, ""
    text = str(value.item() if hasattr(value, "detach") else value)
    match = re.fullmatch(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*?)\s*", text)
    if not match:
        return math.nan, ""
    return float(match[1]), re.sub("[µμ]", "u", match[2]).lower()
