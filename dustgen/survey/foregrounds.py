"""The dust that a survey sees: a Gaussian field, or the Galaxy with its own synchrotron."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.galaxy import PARAMETERS, Galaxy, Realisation
from dustgen.galaxy.foregrounds import StoredGalaxy
from dustgen.galaxy.synchrotron import Synchrotron
from dustgen.io.output import PathLike
from dustgen.maps.base import check_memory
from dustgen.maps.harmonics import rotated
from dustgen.maps.units import rj_per_cmb
from dustgen.runtime import Progress, part_of
from dustgen.sky.components import DUST_BETA, DUST_PIVOT, DUST_TEMPERATURE
from dustgen.sky.parameters import default_parameters
from dustgen.sky.settings import ObservationSettings
from dustgen.sky.templates import FOREGROUND_SLOPE
from dustgen.survey.components import add_mean, power_law, variance
from dustgen.survey.emission import Emission, Key, Numbers
from dustgen.survey.pixels import SurveyPixels, stokes_harmonics

MOST_CACHED = 2**28
"""Bytes of the Galaxy's realisations that are kept in memory."""


class Dust(ABC):
    """Where the dust of each sky comes from.

    Attributes
    ----------
    fields, beam
        Those that it has, and its FWHM in arcmin.
    notes
        What was done or assumed in taking it.
    """

    fields: tuple[str, ...] = ("I", "Q", "U")
    beam: float = 0.0
    notes: tuple[str, ...] = ()

    def defaults(self, components: tuple[str, ...]) -> dict[str, float | None]:
        """Every parameter of a sky with this dust and some other components."""
        defaults = default_parameters(components)
        return defaults | (
            {"synchrotron.slope": FOREGROUND_SLOPE} if "synchrotron" in defaults else {}
        )

    @abstractmethod
    def add(
        self, sky: Emission, values: Numbers, number: int, key: Key, progress: Progress | None
    ) -> None:
        """Add the dust of some `number` to an empty sky. `key` is that of the sky."""

    @abstractmethod
    def scaled(self, sky: Emission, values: Numbers, settings: ObservationSettings) -> Numbers:
        """The parameters that give it the `dust_amplitude`. `sky` is empty."""

    @abstractmethod
    def to_record(self) -> dict[str, Any]:
        """What the provenance keeps of it."""


class GaussianDust(Dust):
    """Dust of one spectrum, with D_ℓ^BB = dust.power × (ℓ / 80)^dust.slope at 353 GHz.

    Its intensity has a mean of four times its rms.
    """

    TE, TT_OVER_EE = 0.36, 60.0
    """The correlation of T and E, and about the ratio of their powers in Planck's dust."""

    def defaults(self, components: tuple[str, ...]) -> dict[str, float | None]:
        spectrum = {"dust.beta": DUST_BETA, "dust.temperature": DUST_TEMPERATURE}
        power = {"dust.power": 28.0, "dust.slope": -0.42, "dust.bb_ee": 0.5}
        return super().defaults(components) | spectrum | power

    def add(
        self, sky: Emission, values: Numbers, number: int, key: Key, progress: Progress | None
    ) -> None:
        harmonics = sky.pixels.harmonics
        sky.texture = harmonics.white(sky.stream(key, "dust"))
        sky.texture[0] = math.sqrt(1 - self.TE**2) * sky.texture[0] + self.TE * sky.texture[1]
        level = values["dust.power"] * (values["dust"] * float(rj_per_cmb(DUST_PIVOT))) ** 2
        power = np.outer(
            self._over_bb(values), level * power_law(harmonics.lmax, values["dust.slope"])
        )
        alm = harmonics.filtered(sky.texture, np.sqrt(power))
        add_mean(alm, 4 * math.sqrt(variance(power[0])))
        beta = values["dust.beta"] + values["dust.tilt"]
        sky.add_uniform("dust", alm, {**values, "dust.beta": beta})

    def scaled(self, sky: Emission, values: Numbers, settings: ObservationSettings) -> Numbers:
        assert settings.dust_amplitude is not None
        share = self._over_bb(values)[settings.dust_row]
        share *= (settings.dust_ell / 80) ** values["dust.slope"]
        return {"dust.power": settings.dust_amplitude / share}

    def to_record(self) -> dict[str, Any]:
        return {"model": "gaussian"}

    def _over_bb(self, values: Numbers) -> list[float]:
        """TT, EE and BB over BB."""
        return [self.TT_OVER_EE / values["dust.bb_ee"], 1 / values["dust.bb_ee"], 1.0]


class GalaxyDust(Dust):
    """The dust and the synchrotron of realisations of a `galaxy` under a `seed`.

    With `always_refined`, a realisation serves any non-Gaussianity, and not only the galaxy's.
    """

    def __init__(
        self, galaxy: Galaxy, seed: int, store: PathLike | None, always_refined: bool = False
    ) -> None:
        self.galaxy, self._seed = galaxy, seed
        self._stored = StoredGalaxy(galaxy, store)
        self._refined = always_refined or galaxy.settings.non_gaussianity > 0
        self._cache: dict[int, Realisation] = {}

    def defaults(self, components: tuple[str, ...]) -> dict[str, float | None]:
        others = tuple(name for name in components if name != "synchrotron")
        usual = default_parameters(others)
        defaults = {name: usual[name] for name in usual if not name.startswith("dust.")}
        defaults |= {f"galaxy.{name}": getattr(self.galaxy.settings, name) for name in PARAMETERS}
        if "synchrotron" in components:
            defaults |= {f"synchrotron.{k}": x for k, x in Synchrotron().to_record().items()}
        return defaults

    def models(self, values: Numbers) -> tuple[Galaxy, Synchrotron | None]:
        """The Galaxy and any synchrotron under some parameters, which they check."""
        own = _within("synchrotron", values)
        galaxy = self.galaxy.replace(**_within("galaxy", values))
        return galaxy, Synchrotron(**own) if own else None

    def realisation(
        self, pixels: SurveyPixels, number: int, progress: Progress | None
    ) -> Realisation:
        """That of some number, refined only on the footprint."""
        if number in self._cache:
            return self._cache[number]
        key = (self._seed, number)
        drawn = self._stored.realisation_on(pixels.grid, key, progress, self._refined)
        if len(self._cache) * drawn.texture.nbytes < MOST_CACHED:
            self._cache[number] = drawn
        return drawn

    def keep(self, pixels: SurveyPixels, numbers: range, progress: Progress | None) -> None:
        """Draw some realisations now, and keep them all."""
        check_memory((len(numbers), 3, 4 * pixels.grid.nside**2), 8, "give a smaller n or nside")
        for done, number in enumerate(numbers):
            report = part_of(progress, done, len(numbers))
            self._cache[number] = self.realisation(pixels, number, report)

    def add(
        self, sky: Emission, values: Numbers, number: int, key: Key, progress: Progress | None
    ) -> None:
        """The bands are integrated on a Gauss-Legendre grid, whose quadrature is exact."""
        pixels, (galaxy, synchrotron) = sky.pixels, self.models(values)
        realisation = self.realisation(pixels, number, progress)
        parts: dict[str, Any] = {"dust": (*galaxy.coefficients(realisation), galaxy.dust_of)}
        if synchrotron:
            coefficients = synchrotron.coefficients(galaxy, realisation)
            parts["synchrotron"] = (*coefficients, synchrotron.sky_of)

        finest = max(pixels.harmonics.lmax, parts["dust"][0].lmax)
        stokes = stokes_harmonics(pixels.harmonics.lmax, finest)
        in_bands = np.zeros((len(sky.bands), 3, *stokes.grid), np.float32)
        for name, (harmonics, galactic, sky_of) in parts.items():
            alm = rotated(galactic, harmonics.lmax, "G", pixels.frame)
            on_grid = replace(harmonics, grid_lmax=finest).to_grid(alm)
            part = sky_of(on_grid.reshape(len(alm), -1))
            part.stokes[...] *= values["dust"] if name == "dust" else 1
            in_bands += part.emission(sky.bands, sky.unit).reshape(in_bands.shape)
            sky.amplitudes[name] = stokes.from_grid(part.stokes.reshape(in_bands.shape[1:]))
            if sky.wants_truth:
                observed = vars(sky_of(pixels.grid.channels(harmonics, alm)))
                sky.spectral |= {f"{name}.{k}": x for k, x in observed.items() if k != "stokes"}
        sky.add_varying(np.stack([stokes.from_grid(maps) for maps in in_bands]))

    def scaled(self, sky: Emission, values: Numbers, settings: ObservationSettings) -> Numbers:
        raise DustgenError(
            "the Galaxy has Planck's amplitude: scale it with --set galaxy.amplitude=FACTOR, and "
            "leave out --dust-amplitude"
        )

    def to_record(self) -> dict[str, Any]:
        return {"model": "galaxy", "galaxy": self.galaxy.settings.to_record()}


def _within(owner: str, values: Numbers) -> dict[str, Any]:
    """The parameters named "owner.key", by their keys."""
    prefix = f"{owner}."
    return {name.removeprefix(prefix): x for name, x in values.items() if name.startswith(prefix)}
