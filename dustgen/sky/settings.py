"""The settings of a mock observation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dustgen.errors import DustgenError, whole_number
from dustgen.io.manifest import MOST_REALISATIONS
from dustgen.maps import Noise, units
from dustgen.maps.grid import checked_pixel_size
from dustgen.settings import Settings
from dustgen.sky.instruments import Instrument
from dustgen.sky.measured import with_bandpasses
from dustgen.sky.parameters import parameter_unit

SKY_KEYWORDS = {
    "r": "r",
    "lensing": "lensing",
    "beta": "dust.beta",
    "temperature": "dust.temperature",
    "noise": "noise",
}
"""The settings that are also `parameters` of the sky, and their names there."""
MOST_SPLITS = 64
SPECTRA = ("TT", "EE", "BB")


@dataclass(frozen=True)
class ObservationSettings(Settings):
    """The keywords of `observe`, which describes them.

    Once they are checked, `parameters` holds every number of the sky that was given, whether there
    or by its own keyword. The `Observer` checks what depends on the dust and the instrument.
    """

    task = "observe"

    components: str | Sequence[str] | None = ("cmb", "synchrotron")
    r: float | None = None
    lensing: float | None = None
    dust_amplitude: float | None = None
    dust_spectrum: str | None = None
    dust_ell: float = 80.0
    beta: float | None = None
    temperature: float | None = None
    parameters: Mapping[str, float] | None = None
    noise: float | None = None
    bands: Sequence[float] | None = None
    fields: str | Sequence[str] | None = None
    beam: float | None = None
    pixel_size: float | None = None
    unit: str = "uK_CMB"
    start: int = 0
    n: int | None = None
    splits: int = 1
    hits: Any = None
    hits_frame: str | None = None
    nside: int | None = None
    like: Any = None
    bandpasses: Any = None
    pixel_window: bool = True
    truth: bool = True
    store: Any = None

    def __post_init__(self) -> None:
        self._keep("start", whole_number("the start", self.start, 0))
        self._keep("splits", whole_number("the number of splits", self.splits, 1, MOST_SPLITS))
        if self.n is not None:
            self._keep("n", whole_number("n", self.n, 1, MOST_REALISATIONS))
        self._keep("dust_ell", units.one_number(self.dust_ell, "the multipole"))
        self._check_parameters()
        if self.dust_amplitude is not None:
            amplitude = units.one_number(self.dust_amplitude, "the dust's amplitude", "uK2")
            if not 0 <= amplitude < math.inf:
                raise DustgenError(
                    f"dust cannot be scaled to {amplitude:g} µK_CMB²: give 0 or more"
                )
            self._keep("dust_amplitude", amplitude)
        elif self.dust_spectrum is not None:
            raise DustgenError(
                f"the dust's spectrum {self.dust_spectrum} is named but not its level: "
                "give --dust-amplitude too"
            )
        if self.bands is not None:
            self._keep("bands", units.frequencies(self.bands))
        if self.pixel_size is not None:
            self._keep("pixel_size", checked_pixel_size(self.pixel_size))
        if self.beam is not None:
            beams = units.listed(self.beam)
            if len(beams) != 1:
                raise DustgenError(
                    "give one beam for all bands, or state each in an instrument file"
                )
            self._keep("beam", units.angle(beams[0], "beam"))

    @property
    def dust_row(self) -> int:
        """Where the `dust_spectrum` lies among TT, EE and BB."""
        spectrum = str(self.dust_spectrum or "BB").upper()
        if spectrum not in SPECTRA:
            raise DustgenError(f"the dust has no spectrum {spectrum}: choose TT, EE or BB")
        return SPECTRA.index(spectrum)

    def count(self, realisations: int) -> int:
        """The number of skies, given that of the dust's realisations. A lone one serves all."""
        if self.n is not None and 1 < realisations < self.n:
            raise DustgenError(
                f"n is {self.n}, and the dust has {realisations} realisations: give as many, or one"
            )
        return self.n or realisations

    def check_bands(self, chosen: Instrument, observed: Instrument) -> None:
        """Refuse to leave out in silence a band that is named in `bands`."""
        left_out = [one for one in chosen.channels if one not in observed.channels]
        if left_out and self.bands is not None:
            raise DustgenError(
                f"{chosen.name} measures only I at {left_out[0].band.freq:g} GHz: "
                "leave it out, or give --out-fields I"
            )

    def adapted(self, instrument: Instrument) -> Instrument:
        """An instrument with the `bandpasses` and the `beam` for its own, and only the `bands`."""
        if self.bandpasses is not None:
            instrument = with_bandpasses(instrument, self.bandpasses)
        if self.bands is not None:
            instrument = instrument.select(self.bands)
        if self.beam is None:
            return instrument
        channels = tuple(replace(channel, beam=self.beam) for channel in instrument.channels)
        return replace(instrument, channels=channels)

    def _check_parameters(self) -> None:
        is_array = getattr(self.noise, "shape", ()) != ()
        is_table = is_array or isinstance(self.noise, Noise | list | tuple)
        if is_table or units.carried_unit(self.noise):
            raise DustgenError(
                "noise is one factor on the instrument's levels: give a bare number, and state the "
                "level of each band as its depth in an instrument file"
            )
        if not isinstance(self.parameters, Mapping | None):
            raise DustgenError(
                f"the parameters are {self.parameters!r}: give numbers by name, "
                'such as {"synchrotron.beta": -3}'
            )

        given = self.parameters or {}
        numbers = {name: _number(name, given[name]) for name in given if given[name] is not None}
        for keyword, name in SKY_KEYWORDS.items():
            if getattr(self, keyword) is None:
                continue
            number = _number(name, getattr(self, keyword))
            self._keep(keyword, number)
            if name in numbers and numbers[name] != number:
                raise DustgenError(
                    f"{name} is given as both {number:g} and {numbers[name]:g}: give it once"
                )
            numbers[name] = number
        self._keep("parameters", numbers)


def _number(name: str, value: object) -> float:
    """One value of a parameter, in its own unit. Only the noise can be switched on and off."""
    if isinstance(value, bool) and name != "noise":
        raise DustgenError(f"{name} is {value}: give a number")
    return units.one_number(value, name, parameter_unit(name))
