"""Instruments: bands with their beams and noise, read from TOML files."""

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps import Noise, units
from dustgen.maps.axes import MAX_CHANNELS
from dustgen.maps.grid import checked_pixel_size
from dustgen.sky.bands import Band, as_bands, conversion
from dustgen.sky.columns import frequency_unit
from dustgen.sky.survey_fields import SurveyField, survey_fields
from dustgen.sky.tables import read_bandpass, read_toml

FOLDER = Path(__file__).parent / "data"
KEYS = (
    *("freq", "beam", "width", "bandpass", "bandpass_unit", "bandpass_column", "response"),
    *("depth_i", "depth_p", "depth_unit", "knee", "slope", "depth_at", "survey"),
)
"""What a band may state. At the top of a file, any of them applies to every band."""


@dataclass(frozen=True)
class Channel:
    """One band of an instrument.

    Attributes
    ----------
    band
        Its bandpass, or a frequency in GHz.
    beam
        FWHM in arcmin.
    depth_i, depth_p
        White noise in µK_RJ arcmin, of I and of each of Q and U; None where unknown or not
        measured. `depth_i` defaults to `depth_p` / √2.
    knee, slope
        The noise power is white times 1 + (ℓ / knee)^slope.
    depth_at
        Under a hit map, whether the depths are those of the "deepest" pixel or of the "mean" hits.
    survey
        The `SurveyField`s that it observes, or none for the whole sky.
    origin
        The instrument that it first belonged to, which sets this. It keeps the channel's noise
        apart from that of any like it, and the same in any selection or union of channels.
    """

    band: Band
    beam: float = 0.0
    depth_i: float | None = None
    depth_p: float | None = None
    knee: float = 0.0
    slope: float = -2.0
    origin: str = dataclasses.field(default="", compare=False)
    depth_at: str = "deepest"
    survey: tuple[SurveyField, ...] = ()

    def __post_init__(self) -> None:
        keep = partial(object.__setattr__, self)
        keep("band", as_bands([self.band])[0])
        keep("beam", units.angle(self.beam, "beam"))
        for name in ("depth_i", "depth_p"):
            if getattr(self, name) is not None:
                depth = units.one_number(getattr(self, name), name, "uK arcmin")
                keep(name, _number(depth, name, 0))
        if self.depth_i is None and self.depth_p is not None:
            keep("depth_i", self.depth_p / math.sqrt(2))
        keep("knee", _number(self.knee, "knee", 0))
        keep("slope", _number(self.slope, "slope", -10, 0 if self.knee else math.inf))
        if self.depth_at not in ("deepest", "mean"):
            raise DustgenError(f"depth_at is {self.depth_at!r}: give deepest or mean")
        keep("survey", survey_fields(self.survey))

    def depth(self, field: str) -> float | None:
        """The depth of I, Q, U, E or B."""
        return self.depth_i if field == "I" else self.depth_p

    def noise_key(self, field: str) -> str:
        """Text that names the noise of one field of this channel, and no other."""
        numbers = (self.band.freq, self.depth(field) or 0, self.knee, self.slope)
        return " ".join([self.origin, field, *(f"{number:.6g}" for number in numbers)])


@dataclass(frozen=True)
class Instrument:
    """The channels of an instrument. `dustgen.sky.instrument` makes one from a name or a file.

    Parameters
    ----------
    name
        It also keeps the instrument's random noise apart from that of any other.
    channels
        One `Channel` for each band, with its bandpass, beam and noise.
    """

    name: str
    channels: tuple[Channel, ...]

    def __post_init__(self) -> None:
        if not self.channels:
            raise DustgenError(f"the instrument {self.name} has no bands: give one or more")
        # Channels of one origin and frequency are numbered, so that their noise differs.
        channels = []
        seen: Counter[tuple[str, float]] = Counter()
        for channel in self.channels:
            origin = channel.origin or self.name
            twins = seen[origin, channel.band.freq]
            seen[origin, channel.band.freq] += 1
            channels.append(replace(channel, origin=f"{origin} {twins + 1}" if twins else origin))
        object.__setattr__(self, "channels", tuple(channels))

    @property
    def bands(self) -> tuple[Band, ...]:
        """The bandpass of each channel."""
        return tuple(channel.band for channel in self.channels)

    @property
    def freqs(self) -> tuple[float, ...]:
        """The nominal frequency of each channel, in GHz."""
        return tuple(band.freq for band in self.bands)

    @property
    def beams(self) -> np.ndarray:
        """The FWHM of each channel, in arcmin."""
        return np.array([channel.beam for channel in self.channels])

    def select(self, freqs: Any) -> Self:
        """The channels nearest to some frequencies, in their order.

        Parameters
        ----------
        freqs
            In GHz or with a unit. Each must be within 6% of a band, as 30 GHz is of 28.4.

        Returns
        -------
        Instrument
        """
        chosen: list[int] = []
        for freq in units.frequencies(freqs):
            distance = np.abs(np.log(np.divide(self.freqs, freq)))
            distance[chosen] = np.inf
            if distance.min() > 0.06:
                listing = ", ".join(f"{own:g}" for own in self.freqs)
                raise DustgenError(
                    f"{self.name} has no band left at {freq:g} GHz: its bands are {listing}"
                )
            chosen.append(int(distance.argmin()))
        return replace(self, channels=tuple(self.channels[index] for index in chosen))

    def noise(self, fields: Sequence[str], pixel_size: Any) -> np.ndarray:
        """The rms of the white noise in one pixel, which is the depth over the pixel's side.

        Parameters
        ----------
        fields
            Any of I, Q, U, E and B, such as "QU".
        pixel_size
            In arcmin or with a unit.

        Returns
        -------
        numpy.ndarray
            In µK_RJ, with axes (band, field).
        """
        if pixel_size is None:
            raise DustgenError(
                f"the noise of {self.name} in a pixel depends on its size: give --pixel-size"
            )
        depths = np.empty((len(self.channels), len(fields)))
        for row, column in np.ndindex(depths.shape):
            depth = self.channels[row].depth(fields[column])
            if depth is None:
                raise DustgenError(
                    f"{self.name} has no noise level for {fields[column]} at {self.freqs[row]:g} "
                    "GHz: leave out that band or field, or state its depth in an instrument file"
                )
            depths[row, column] = depth
        return depths / checked_pixel_size(pixel_size)

    def noise_spectrum(self, fields: Sequence[str], pixel_size: Any) -> Noise:
        """The white and 1/f noise of the channels, N_ℓ = depth² (1 + (ℓ / knee)^slope).

        Parameters
        ----------
        fields, pixel_size
            As in `noise`.

        Returns
        -------
        Noise
            In µK_RJ, with axes (band, field).
        """
        knees = [channel.knee for channel in self.channels]
        slopes = [channel.slope for channel in self.channels]
        noise = Noise(self.noise(fields, pixel_size), knees, slopes)
        return noise.for_channels(len(self.channels), len(fields))

    def to_record(self) -> dict[str, Any]:
        """The instrument as plain data.

        Returns
        -------
        dict
            Which JSON can hold.
        """
        return asdict(self)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """The inverse of `to_record`.

        Parameters
        ----------
        record
            What `to_record` gave, also after a trip through JSON.

        Returns
        -------
        Instrument
        """
        channels = []
        for entry in record["channels"]:
            channels.append(Channel(**entry | {"band": Band(**entry["band"])}))
        return cls(record["name"], tuple(channels))


def built_in() -> list[str]:
    """The names of the instruments that come with dustgen."""
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def instrument(source: Any) -> Instrument:
    """A built-in instrument, or one from a file or from bands.

    A TOML file has a `name`, and a `[[band]]` table for each band. A key at the top applies to
    every band. Only `freq` is required.

    - `freq`: in GHz, or as in "250um". `width`: of a top hat, in GHz.
    - `bandpass`: a text, IPAC, ECSV or FITS table of frequency and response, relative to the file.
      `bandpass_unit` and `bandpass_column` say what the table does not. `response` is what it
      multiplies: "intensity" (HFI, PySM; the default) or "brightness" (LFI, WMAP).
    - `beam`: the FWHM, in arcmin or with a unit.
    - `depth_i`, `depth_p`: white noise of I, and of each of Q and U, in `depth_unit` × arcmin. By
      default `depth_i` is `depth_p` / √2. Under a hit map they hold where `depth_at` says: in the
      "deepest" pixel (the default), or at the "mean" hits.
    - `knee`, `slope`: the noise power is white × (1 + (ℓ / knee)^slope).
    - `survey`: a list of fields, each with its `hits`, and `ra`, `dec`, `width`, `height` and
      `edge` in degrees. Hits are half at the sides, where they fall as cos² over `edge`.

    Parameters
    ----------
    source
        A name (planck, wmap, haslam, cbass, litebird, litebird_early, so_sat or so_lat), a TOML
        file, or several of these joined by "+". Frequencies in GHz, or `Band`s, give an instrument
        with no beam and no noise.

    Returns
    -------
    Instrument
        Its channels are in order of frequency if several instruments were joined.
    """
    if isinstance(source, Instrument):
        return source
    if not isinstance(source, str | os.PathLike):
        bands = [
            band if isinstance(band, Band) else Band.delta(units.frequency(band))
            for band in units.listed(source)
        ]
        return Instrument("ideal", tuple(map(Channel, bands)))

    text = os.fspath(source).strip()
    name = text.lower().replace("-", "_").replace("c_bass", "cbass")
    if name in built_in():
        return _built_in(name)
    path = os.path.expanduser(text)
    if os.path.isfile(path):
        return _read(Path(path))
    if "+" in text:
        return _joined([instrument(part) for part in text.split("+")])
    if text[:1].isdigit() and not text.endswith(".toml"):
        return instrument(units.frequencies(text))
    raise DustgenError(
        f"no instrument or file is called {text!r}: "
        f"give a TOML file or one of {', '.join(built_in())}"
    )


def _joined(parts: Sequence[Instrument]) -> Instrument:
    channels: list[Channel] = []
    for part in parts:
        channels += part.channels
    channels.sort(key=lambda channel: channel.band.freq)
    return Instrument("+".join(part.name for part in parts), tuple(channels))


@cache
def _built_in(name: str) -> Instrument:
    return _read(FOLDER / f"{name}.toml")


def _read(path: Path) -> Instrument:
    common = read_toml(path)
    name = common.pop("name", path.stem)
    entries = common.pop("band", None)
    are_tables = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
    if not entries or not are_tables:
        raise DustgenError(f"{path} has no bands: give each a [[band]] table with its freq")
    if len(entries) > MAX_CHANNELS:
        raise DustgenError(f"{path} has {len(entries)} bands, and the limit is {MAX_CHANNELS}")
    channels = []
    for number, entry in enumerate(entries, 1):
        try:
            channels.append(_channel(common | entry, path.parent))
        except DustgenError as error:
            raise DustgenError(f"{path}, band {number}: {error}") from None
    return Instrument(str(name), tuple(channels))


def _channel(entry: dict[str, Any], folder: Path) -> Channel:
    """The channel of one [[band]] table, whose bandpass file is relative to `folder`."""
    unknown = entry.keys() - set(KEYS)
    if unknown:
        raise DustgenError(f"unknown key {min(unknown)!r}: use {', '.join(KEYS)}")
    if ("knee" in entry) != ("slope" in entry):
        raise DustgenError("1/f noise needs both a knee and a slope")
    band = _band(entry, folder)
    to_rj = float(conversion([band], str(entry.get("depth_unit", "uK_CMB")), "uK_RJ")[0])
    stated = {
        key: entry[key] for key in entry.keys() & {"beam", "knee", "slope", "depth_at", "survey"}
    }
    for key in entry.keys() & {"depth_i", "depth_p"}:
        stated[key] = to_rj * _number(entry[key], key, 0)
    return Channel(band, **stated)


def _band(entry: dict[str, Any], folder: Path) -> Band:
    if "freq" not in entry or {"width", "bandpass"} <= entry.keys():
        raise DustgenError("a band needs its freq, and may have either a width or a bandpass")
    freq = units.frequency(entry["freq"])
    response = entry.get("response", "intensity")
    if "width" in entry:
        return Band.top_hat(freq, _number(entry["width"], "width", 0), response)
    if "bandpass" not in entry:
        return replace(Band.delta(freq), response=response)

    path = folder / os.path.expanduser(str(entry["bandpass"])).replace("\\", "/")
    return measured_band(
        path, freq, response, entry.get("bandpass_column"), entry.get("bandpass_unit")
    )


def measured_band(
    path: Path,
    freq: float | None = None,
    response: str = "intensity",
    column: str | None = None,
    unit: str | None = None,
) -> Band:
    """The band of a table. `column` is that of its response, and `unit` that of its frequencies."""
    axis, transmission, axis_name = read_bandpass(path, None if column is None else str(column))
    unit = unit or frequency_unit(axis_name)
    rows = axis != 0
    nu = [units.frequency(f"{value} {unit}") for value in axis[rows].tolist()]
    return Band.tabulated(nu, transmission[rows], freq, response)


def _number(value: Any, name: str, lower: float, upper: float = math.inf) -> float:
    """A number from `lower` to below `upper`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and lower <= value < upper):
        limits = f"of {lower:g} or more"
        if upper < math.inf:
            limits = f"from {lower:g} to below {upper:g}"
        raise DustgenError(f"{name} is {value!r}: give a number {limits}, without quotes")
    return float(value)
