"""The core of a mock observation of the sphere: a sky through bandpasses, beams and noise."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps import Maps, units
from dustgen.maps.beams import extra_width
from dustgen.maps.pixel_window import pixel_window
from dustgen.runtime import Progress, computation
from dustgen.sky.cmb import cmb_spectra
from dustgen.sky.draws import with_splits
from dustgen.sky.instruments import Instrument
from dustgen.sky.observable import (
    check_output,
    checked_components,
    checked_fields,
    measuring,
    observed_beams,
)
from dustgen.sky.parameters import checked_parameters
from dustgen.survey.components import add_component
from dustgen.survey.emission import Emission, Key, Numbers
from dustgen.survey.foregrounds import Dust, GalaxyDust
from dustgen.survey.noise import SurveyNoise
from dustgen.survey.pixels import SurveyPixels

BYTES_PER_VALUE = 40
"""The memory that observing takes for each value of the data."""


class SphereObserver:
    """Observes one sky at a time on the pixels of a survey.

    The a_ℓm of band b, up to ℓ = 3 nside − 1, are b_ℓ w_ℓ times those of the whole sky in that
    band, where b_ℓ is the beam and w_ℓ the window of HEALPix pixels. Noise has neither.

    Parameters
    ----------
    dust, pixels
        Where the dust comes from, and where the sky is observed.
    instrument, components, fields, unit
        As for `dustgen.sky.Observer`.
    with_window
        Whether HEALPix maps have their pixel window. Images never have one.

    Attributes
    ----------
    template, instrument, defaults, beam
        As for `dustgen.sky.Observer`.
    noise
        The `SurveyNoise`.
    """

    @computation()
    def __init__(
        self,
        dust: Dust,
        pixels: SurveyPixels,
        instrument: Instrument,
        components: str | Sequence[str] = ("cmb",),
        *,
        fields: str | Sequence[str] | None = None,
        unit: str = "uK_CMB",
        with_window: bool = True,
    ) -> None:
        self.dust, self.pixels, self.beam = dust, pixels, dust.beam
        self.unit = str(units.unit_name(unit))
        self.fields = checked_fields(dust.fields, fields)
        grid = pixels.grid
        if not grid.pixels.healpix and len({"Q", "U"} & set(self.fields)) == 1:
            raise DustgenError("on an image Q and U turn as a pair: observe both")
        self.instrument = measuring(instrument, self.fields)
        check_output(self.instrument, self.fields, self.unit, grid.pixels.shape, BYTES_PER_VALUE)
        self.components = checked_components(components, self.fields, self.instrument)
        self.defaults = dust.defaults(self.components)
        self.noise = SurveyNoise(self.instrument, self.fields, self.unit, pixels)

        beams = observed_beams(self.beam, self.instrument)
        self.with_window = with_window and grid.pixels.healpix is not None
        lmax = pixels.harmonics.lmax
        self._window = pixel_window(grid.nside, lmax) if self.with_window else np.ones(lmax + 1)
        self._transfers = [self._window * pixels.beam(x) for x in extra_width(self.beam, beams)]

        described = Maps(
            np.ones((1, len(beams), len(self.fields), 1, 1), np.float32),
            axes="realisation,band,field",
            fields=self.fields,
            freqs=self.instrument.freqs,
            unit=self.unit,
        )
        empty = np.empty((0, *described.sizes[1:3], *grid.pixels.shape), np.float32)
        self.template = grid.placed(empty, described).replace(
            beams=np.repeat(beams[:, None], len(self.fields), 1),
            layout=("band", "field"),
            notes=dust.notes,
        )

    def checked(self, given: Numbers) -> Numbers:
        """Every parameter that has a value: those `given`, and the `defaults` of the rest."""
        checked_parameters(given, self.defaults, 1, "cpu")
        values = {name: x for name, x in {**self.defaults, **given}.items() if x is not None}
        if isinstance(self.dust, GalaxyDust):
            self.dust.models(values)
        return values

    def clips_cmb(self, given: Numbers) -> bool:
        """Whether a negative r leaves some multipole of the CMB with less than no power."""
        values = self.checked(given)
        if values.get("r", 0) >= 0:
            return False
        power = cmb_spectra(np.arange(len(self._window)), values["r"], values["lensing"])
        return any(bool((power[pair] < 0).any()) for pair in ("TT", "EE", "BB"))

    def empty_sky(self, truth: bool = False) -> Emission:
        """A sky with no component yet."""
        return Emission(self.pixels, self.instrument.bands, self.unit, truth)

    @computation()
    def __call__(
        self,
        given: Numbers,
        number: int,
        key: Key,
        *,
        splits: int = 1,
        truth: bool = True,
        progress: Progress | None = None,
    ) -> dict[str, np.ndarray]:
        """Observe one sky.

        Parameters
        ----------
        given
            Any of the `defaults` by name.
        number
            Which realisation of the dust.
        key
            What fixes the other components and the noise, such as (seed, number).
        splits, truth
            How many splits to make, and whether to keep the maps that went into the data.
        progress
            Called as the Galaxy is drawn.

        Returns
        -------
        dict
            The "data", any "split_1" and so on, and the truth by name, (band, field, y, x).
        """
        pixels, values, sky = self.pixels, self.checked(given), self.empty_sky(truth)
        self.dust.add(sky, values, number, key, progress)
        for name in self.components:
            if name not in sky.amplitudes:
                add_component(name, sky, values, key, pixels.beam(self.beam))

        seen = partial(pixels.values, fields=self.fields)
        signal = np.stack([seen(sky.in_band(i), x) for i, x in enumerate(self._transfers)])
        observed = with_splits(signal, lambda i: self.noise.draw(key, i), values["noise"], splits)
        if truth:
            observed |= {name: seen(x, self._window)[None] for name, x in sky.amplitudes.items()}
        maps = {name: pixels.placed(x, self.fields) for name, x in observed.items()}
        if truth:
            maps |= {
                name: pixels.placed(x[None, None], (name,)) for name, x in sky.spectral.items()
            }
        if sky.holes is not None:
            for one in maps.values():
                one[..., sky.holes] = np.nan
        return maps
