"""The sources that a blind method looks for, and the options that choose them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dustgen.errors import DustgenError, whole_number
from dustgen.maps.core import real_values
from dustgen.maps.units import listed
from dustgen.separation.channels import Channels
from dustgen.settings import Settings
from dustgen.sky.bands import Band
from dustgen.sky.components import component
from dustgen.sky.model import SkyModel

SYNCHROTRON_BELOW = 80.0
"""Synchrotron is looked for by default if a band is below this frequency in GHz."""


@dataclass(frozen=True)
class BlindSource:
    """One source.

    Attributes
    ----------
    spectrum
        µK_RJ per `unit` in each band: exact if `known`, or else the usual one, by which the source
        is recognised. None for a source without a name.
    pivot
        The band at whose frequency the amplitude is the brightness, if there is one.
    exact
        Whether the spectrum is the true one, as the CMB's is even if the method is to find it.
    extra
        Whether the source only takes up emission that the others leave, and is not returned.
    unseen
        Whether it is too faint for its spectrum to be found, and so is held at the usual one.
    """

    name: str
    spectrum: Tensor | None = None
    known: bool = False
    unit: str | None = "uK_RJ"
    pivot: int | None = None
    exact: bool = False
    extra: bool = False
    unseen: bool = False

    @property
    def fixed(self) -> bool:
        """Whether its `spectrum` can be taken for the truth."""
        return self.exact or (self.known and not self.unseen)


@dataclass(frozen=True)
class SourceSettings(Settings):
    """The options of the blind methods that say which sources to look for.

    Parameters
    ----------
    components
        The named sources. By default: cmb, dust, synchrotron and sz, as far as the bands allow.
    sources
        How many there are in all. By default, as many as the maps need.
    known
        The components whose spectra are held at their laws. By default, those whose laws have no
        free parameter.
    spectra
        Further known sources: by name, one number for each band, in the unit of the data.
    """

    components: str | Sequence[str] | None = None
    sources: int | None = None
    known: str | Sequence[str] | None = None
    spectra: Mapping[str, ArrayLike] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.spectra, Mapping | None):
            raise DustgenError(
                f"spectra is {self.spectra!r}: give them by name, as in {{'mine': [1, 2, 3]}}"
            )
        if self.sources is not None:
            self._keep("sources", whole_number("sources", self.sources, 1))

    def wanted(self, data: Channels) -> list[BlindSource]:
        """The components, then those of the `spectra`, then nameless ones up to `sources`."""
        spectra = self.spectra or {}
        channels = len(set(data.bands))
        if channels < 2:
            raise DustgenError("separation needs channels in two or more different bands")
        components = self.components
        if components is None:
            room = (self.sources or max(2, channels - 1)) - len(spectra)
            components = _usual_components(data)[: max(1, room)]
        names = list(dict.fromkeys([*listed(components), *spectra]))

        count = self.sources or len(names)
        if count < len(names):
            raise DustgenError(
                f"{count} sources were asked for: give at least {len(names)}, "
                f"for {', '.join(names)}"
            )
        if not 0 < count <= channels:
            raise DustgenError(
                f"{count} sources cannot be separated from {channels} channels: "
                f"ask for 1 to {channels}, or add channels"
            )
        sources = [
            _from_spectrum(data, name, spectra[name])
            if name in spectra
            else _from_law(name, data.bands, data.values.device)
            for name in names
        ]
        sources += [BlindSource(f"source{i + 1}") for i in range(len(names), count)]
        if self.known is None:
            return sources

        known = [*listed(self.known), *spectra]
        for name in known:
            if name not in names:
                raise DustgenError(
                    f"{name!r} is marked as known but is not a component: "
                    f"choose from {', '.join(names)}"
                )
        return [replace(source, known=source.name in known) for source in sources]


def _usual_components(data: Channels) -> list[str]:
    names = ["cmb", "dust"]
    if min(band.freq for band in data.bands) < SYNCHROTRON_BELOW:
        names.append("synchrotron")
    if "I" in data.maps.fields:
        names.append("sz")
    return names


@lru_cache(maxsize=16)
def _from_law(name: str, bands: tuple[Band, ...], device: torch.device) -> BlindSource:
    """A component of the sky. Its spectrum counts as known if its law has no free parameter."""
    part = component(name)
    pivot = None
    if part.nu0 is not None:
        freqs = np.array([band.freq for band in bands])
        pivot = int(np.abs(np.log(freqs / part.nu0)).argmin())
        part = component(name, nu0=float(freqs[pivot]))
    spectrum = SkyModel([part], bands, device=device).mixing()[:, 0]
    if not (spectrum.any() and spectrum.isfinite().all()):
        raise DustgenError(f"none of the bands sees {name}: leave it out")
    known = not any(parameter.free for parameter in part.parameters.values())
    return BlindSource(name, spectrum, known, part.unit, pivot, exact=known)


def _from_spectrum(data: Channels, name: str, values: ArrayLike) -> BlindSource:
    """A source whose spectrum the user gives, in the unit of the data."""
    unit = data.maps.units[0]
    spectrum = real_values(values, unit).astype(float)
    if spectrum.shape != (len(data.bands),) or not (np.isfinite(spectrum).all() and spectrum.any()):
        raise DustgenError(
            f"the spectrum of {name} is {spectrum.tolist()}: "
            f"give one number for each of {len(data.bands)} bands"
        )
    return BlindSource(name, data.scale[:, 0] * data.scale.new_tensor(spectrum), True, unit)
