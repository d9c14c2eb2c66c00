"""The emission of one sky, as harmonic coefficients in the frame of the survey."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from dustgen.runtime import generator
from dustgen.sky.bands import Band
from dustgen.sky.model import SkyModel
from dustgen.survey.pixels import SurveyPixels

Key = tuple[int, ...]
"""What fixes the random numbers of a sky, such as (seed, number)."""
Numbers = Mapping[str, float]
"""The parameters of one sky by name. Those that have no value are left out."""


@dataclass(eq=False)
class Emission:
    """A sky at the dust's beam, to which one component is added after another.

    Coefficients have axes (3, ℓm), for T, E and B.

    Attributes
    ----------
    pixels, bands, unit
        Of the data.
    wants_truth
        Whether the maps of the spectral parameters are needed.
    amplitudes
        By name, the coefficients of each component, in the unit that `separate` uses.
    spectral
        By name, the spectral parameters that vary, at the observed pixels.
    texture
        The dust's coefficients with C_ℓ = 1, a part of which synchrotron may share.
    holes
        The pixels, (y, x), at which the dust is unknown, if there are any.
    """

    pixels: SurveyPixels
    bands: tuple[Band, ...]
    unit: str
    wants_truth: bool
    amplitudes: dict[str, np.ndarray] = field(default_factory=dict)
    spectral: dict[str, np.ndarray] = field(default_factory=dict)
    texture: np.ndarray | None = None
    holes: np.ndarray | None = None
    _laws: dict[str, np.ndarray] = field(default_factory=dict)
    _varying: np.ndarray | None = None

    def law(self, name: str, values: Mapping[str, float | np.ndarray]) -> np.ndarray:
        """A component's emission per unit amplitude, (band, ...), under numbers or maps."""
        model = SkyModel([name], self.bands, self.unit)
        own = {key: values[key] for key in values.keys() & model.parameters}
        known = {key: torch.as_tensor(value, dtype=torch.float64) for key, value in own.items()}
        return model.spectrum(model.components[0], known)[0].float().numpy()

    def add_uniform(self, name: str, alm: np.ndarray, values: Numbers) -> None:
        """Add a component that has one spectrum over the whole sky."""
        self.amplitudes[name], self._laws[name] = alm, self.law(name, values)

    def add_varying(self, in_bands: np.ndarray) -> None:
        """Add emission that is known band by band, (band, 3, ℓm)."""
        self._varying = in_bands if self._varying is None else self._varying + in_bands

    def in_band(self, band: int) -> np.ndarray:
        """The coefficients of the whole sky in one band."""
        terms = [law[band] * self.amplitudes[name] for name, law in self._laws.items()]
        if self._varying is not None:
            terms.append(self._varying[band])
        return sum(terms[1:], terms[0])

    def stream(self, key: Key, name: str) -> torch.Generator:
        """The random numbers of one component."""
        return generator(*key, zlib.crc32(f"observe {name}".encode()))
