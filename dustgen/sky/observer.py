"""The batched core of a mock observation: a sky through bandpasses, beams and noise."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps import Maps, units
from dustgen.maps.beams import extra_width
from dustgen.maps.flat_smoothing import smooth
from dustgen.maps.geometry import Flat, geometry_of
from dustgen.runtime import computation
from dustgen.sky import instruments
from dustgen.sky.components import DUST_PIVOT
from dustgen.sky.continuation import brightness_factors, fitting_bytes
from dustgen.sky.draws import InstrumentNoise, Random
from dustgen.sky.dust_spectra import DustSpectra
from dustgen.sky.model import SkyModel, Values
from dustgen.sky.observable import (
    check_output,
    checked_components,
    checked_fields,
    measuring,
    observed_beams,
    own_beam,
)
from dustgen.sky.parameters import (
    Parameters,
    checked_parameters,
    default_parameters,
)
from dustgen.sky.restraint import restrained
from dustgen.sky.stokes import from_stokes, to_stokes
from dustgen.sky.templates import TRACERS, RandomSky, tracer

BYTES_PER_VALUE = 26
"""The memory that observing takes for each value of the data, besides that of fitting the dust."""


class Observer:
    """Observes batches of dust maps as tensors, with parameters for each realisation.

    The data in band b are beam_b ∗ (dust_b + Σ_c a_c ⟨S_c⟩_b) + noise_b, where a_c is the map of
    another component and ⟨S_c⟩_b its law over the bandpass.

    Parameters
    ----------
    example
        Flat dust maps, whose grid, bands, fields, unit and beam every batch has.
    instrument
        Anything that `dustgen.sky.instrument` takes.
    components
        Besides dust: any of cmb, synchrotron, freefree, ame, sz and co.
    fields
        To observe, such as "QU". By default they are the example's.
    unit
        Of the data.
    device
        Where to compute.

    Attributes
    ----------
    template
        Maps with no realisations, which describe the data.
    instrument
        Without the bands that do not measure the fields.
    defaults
        Every parameter with its default. Those of "dust.beta" and "dust.temperature" are None,
        which means fitted.
    noise
        The rms in a pixel, 1/f noise included, (band, field), in the unit of the data.
    beam
        The dust's FWHM in arcmin, which is that of the truth.
    periodic
        Whether opposite edges join.
    """

    @computation()
    def __init__(
        self,
        example: Maps,
        instrument: Any,
        components: str | Sequence[str] = ("cmb",),
        *,
        fields: str | Sequence[str] | None = None,
        unit: str = "uK_CMB",
        device: torch.device | str = "cpu",
    ) -> None:
        self.example = example[:1]
        self.unit = str(units.unit_name(unit))
        self.device = torch.device(device)
        self._freqs, self._to_rj = brightness_factors(example)
        self._grid = _flat_grid(example)
        self.periodic = self._grid.periodic
        self.fields = checked_fields(example.fields, fields)
        self.instrument = measuring(instruments.instrument(instrument), self.fields)
        channels = len(self.instrument.channels) * len(self.fields)
        bytes_per_value = BYTES_PER_VALUE + fitting_bytes(example) / channels
        check_output(self.instrument, self.fields, self.unit, example.shape, bytes_per_value)

        self.components = checked_components(components, self.fields, self.instrument)
        self.defaults = default_parameters(self.components)
        bands = self.instrument.bands
        self._models = {
            name: SkyModel([name], bands, self.unit, device=device) for name in self.components
        }

        # The sky is made at the dust's beam, and each band applies the rest of its own.
        self.beam = own_beam(example)
        beams = observed_beams(self.beam, self.instrument)
        self._smoothing = extra_width(self.beam, beams)
        self._transfer = self._grid.beam(self._smoothing[:, None], self.device).float()
        self._random_sky = RandomSky(self._grid, self.fields, self.beam, self.device)
        self._noise = InstrumentNoise(self.instrument, self.fields, self.unit, self._grid, device)
        self.noise = self._noise.rms

        first = torch.tensor(self.example.data * self._to_rj[..., None, None])
        _, notes = restrained(to_stokes(first, example), example, self._to_rj)
        self.template = self.example.replace(
            data=np.empty((0, len(bands), len(self.fields), *example.shape), np.float32),
            fields=self.fields,
            freqs=self.instrument.freqs,
            units=(self.unit,) * len(self.fields),
            beams=np.repeat(beams[:, None], len(self.fields), 1),
            noise=None,
            calibrations=(),
            periodic=self.periodic,
            layout=("band", "field"),
            notes=notes,
        )

    def __call__(
        self, dust: Tensor, values: Values, random: Random, spectral: Tensor | None = None
    ) -> Tensor:
        """Observe a batch of dust maps.

        Parameters
        ----------
        dust
            With axes (realisation, band, field, y, x), in the example's unit.
        values
            Any of the `defaults` by name, each a number or one for each realisation.
        random
            A generator for the whole batch, or a key for each realisation, such as (seed, index).
        spectral
            The dust's `spectral_maps`, which saves fitting them again. A third map is the β of
            polarisation, if that differs.

        Returns
        -------
        Tensor
            The data, (realisation, band, field, y, x), in float32.
        """
        return self.with_truth(dust, values, random, spectral)["data"]

    @computation(differentiable=True)
    def with_truth(
        self,
        dust: Tensor,
        values: Values,
        random: Random,
        spectral: Tensor | None = None,
        *,
        data: bool = True,
    ) -> dict[str, Tensor]:
        """Observe a batch of dust maps, and keep the maps that went into the data.

        Parameters
        ----------
        dust, values, random, spectral
            As in a call.
        data
            If false, only the truth is made.

        Returns
        -------
        dict
            The "data"; and by name the maps of each amplitude and of each spectral parameter that
            varies, (realisation, 1, field, y, x).
        """
        dust = self._checked_dust(dust)
        parameters = checked_parameters(values, self.defaults, len(dust), self.device)
        spectra = self._spectra(dust, parameters, spectral)

        at_pivot = from_stokes(spectra.through([DUST_PIVOT]), self.example, dust)
        truth = {
            "dust": self._in_fields(at_pivot)[:, 0],
            "dust.beta": spectra.beta[:, None] + _per_map(parameters["dust.tilt"]),
            "dust.temperature": spectra.temperature[:, None],
        }
        for name in self.components:
            truth |= self._component(name, at_pivot[:, 0], parameters, random)
        result = {name: maps[:, None] for name, maps in truth.items()}
        if not data:
            return result

        in_bands = spectra.through(self.instrument.bands, self.unit, parameters["dust.tilt"])
        if spectral is not None and spectral.shape[1] == 3:
            polarised = self._spectra(dust, parameters, spectral[:, [2, 1]])
            others = polarised.through(self.instrument.bands, self.unit, parameters["dust.tilt"])
            is_intensity = [[[field == "I"]] for field in self.example.fields]
            in_bands = in_bands.where(torch.tensor(is_intensity, device=self.device), others)
        total = self._in_fields(from_stokes(in_bands, self.example, dust))
        for name, model in self._models.items():
            known = {key: _per_map(parameters[key]) for key in parameters.keys() & model.parameters}
            known |= {key: truth[key] for key in truth.keys() & model.parameters}
            law, _ = model.spectrum(model.components[0], known)
            total.addcmul_(law.transpose(0, 1), truth[name][:, None])
        total = self._smoothed(total)
        if parameters["noise"].any():
            self._noise.add(total, parameters["noise"], random)
        return {**result, "data": total}

    @computation(differentiable=True)
    def spectral_maps(self, dust: Tensor, values: Values) -> Tensor:
        """Fit the dust's β and T, which its amplitude and its tilt do not change.

        Parameters
        ----------
        dust, values
            As in a call.

        Returns
        -------
        Tensor
            β, and T in kelvin, with axes (realisation, 2, y, x).
        """
        dust = self._checked_dust(dust)
        unscaled = {**values, "dust": 1.0}
        parameters = checked_parameters(unscaled, self.defaults, len(dust), self.device)
        spectra = self._spectra(dust, parameters, None)
        return torch.stack([spectra.beta, spectra.temperature], 1)

    @computation()
    def noise_maps(self, keys: Sequence[tuple[int, ...]], number: int = 0) -> Tensor:
        """Draw the instrument's noise alone.

        Parameters
        ----------
        keys
            One for each realisation, such as (seed, index).
        number
            Which of the independent draws. Number 0 is the noise of a call.

        Returns
        -------
        Tensor
            (realisation, band, field, y, x).
        """
        maps = torch.zeros(len(keys), *self.template.sizes[1:], device=self.device)
        self._noise.add(maps, maps.new_ones(len(keys)), keys, number)
        return maps

    def clips_cmb(self, values: Values) -> bool:
        """Whether a negative r leaves some mode of the CMB with less than no power.

        Parameters
        ----------
        values
            Any of the `defaults` by name, each one number.

        Returns
        -------
        bool
        """
        parameters = checked_parameters(values, self.defaults, 1, self.device)
        if "r" not in parameters or parameters["r"] >= 0:
            return False
        return bool((self._random_sky.cmb_power(parameters)[:3] < 0).any())

    def _checked_dust(self, given: Any) -> Tensor:
        dust = torch.as_tensor(given, device=self.device)
        if dust.shape[1:] != self.example.sizes[1:]:
            raise DustgenError(
                f"the dust has shape {tuple(dust.shape)}: give realisations of the example's "
                f"bands, fields and pixels, {self.example.sizes[1:]}"
            )
        return dust

    def _spectra(self, dust: Tensor, parameters: Parameters, known: Tensor | None) -> DustSpectra:
        """The spectra of the dust times its amplitude, with β and T `known`, held or fitted."""
        to_rj = torch.as_tensor(self._to_rj[..., None, None], device=self.device)
        stokes = to_stokes((dust * to_rj).float(), self.example)
        if self.template.notes:  # Where the example is clean, no batch need be looked at.
            stokes, _ = restrained(stokes, self.example, self._to_rj)
        stokes = stokes * _per_map(parameters["dust"])[:, None]
        if stokes.isinf().any():
            raise DustgenError("the dust is beyond float32 in µK_RJ: check its unit and amplitude")
        beta, temperature = parameters.get("dust.beta"), parameters.get("dust.temperature")
        if known is not None:
            beta, temperature = known[:, 0], known[:, 1]
        return DustSpectra(stokes, self._freqs, self.example.fields, beta, temperature)

    def _component(
        self, name: str, dust: Tensor, parameters: Parameters, random: Random
    ) -> dict[str, Tensor]:
        """The truth of one component, (realisation, field, y, x), given the dust at 353 GHz."""
        if name in TRACERS:
            maps = {"I": tracer(name, dust[:, self.example.fields.index("I")], parameters)}
        else:
            by_field = dict(zip(self.example.fields, dust.unbind(1), strict=True))
            maps = self._random_sky.draw(name, parameters, random, by_field)
        zeros = torch.zeros_like(dust[:, 0])
        truth = {name: torch.stack([maps.get(field, zeros) for field in self.fields], 1)}
        if "beta" in maps:
            scatter = _per_map(parameters[f"{name}.scatter"]) * maps["beta"][:, None]
            truth[f"{name}.beta"] = _per_map(parameters[f"{name}.beta"]) + scatter
        return truth

    def _in_fields(self, dust: Tensor) -> Tensor:
        """Dust maps, (realisation, band, field, y, x), in the fields that are observed."""
        own = self.example.fields
        if self.fields == own:
            return dust
        maps = dict(zip(own, dust.unbind(2), strict=True))
        if not set(self.fields) <= set(own):
            if {"Q", "U"} <= set(own):
                have, want, turn = "QU", "EB", self._grid.to_eb
            else:
                have, want, turn = "EB", "QU", self._grid.to_qu
            if not self.periodic or dust.isnan().any():
                raise DustgenError(
                    f"open or masked maps of {have} cannot be turned into {want}: "
                    "observe their own fields"
                )
            pair = torch.stack([maps[field] for field in have])
            maps |= zip(want, turn(pair, axis=0), strict=True)
        return torch.stack([maps[field] for field in self.fields], 2)

    def _smoothed(self, maps: Tensor) -> Tensor:
        """Maps (realisation, band, field, y, x) under the rest of each band's beam."""
        if not self._smoothing.any():
            return maps
        if self.periodic and not maps.sum().isnan():
            return self._grid.filter(maps, self._transfer)
        # Beside holes and open edges, the beam averages the pixels that are valid.
        widths = self._smoothing / self._grid.pixel_size
        bands = zip(maps.unbind(1), widths, strict=True)
        return torch.stack([smooth(one, fwhm, periodic=self.periodic) for one, fwhm in bands], 1)


def _per_map(parameter: Tensor) -> Tensor:
    """One value for each realisation, to broadcast with (realisation, field, y, x)."""
    return parameter[:, None, None, None]


def _flat_grid(dust: Maps) -> Flat:
    grid = geometry_of(dust)
    if not isinstance(grid, Flat) or grid.pixel_size is None:
        raise DustgenError(
            "this needs a flat map and its scale: give --pixel-size, or HEALPix to dustgen.observe"
        )
    return grid
