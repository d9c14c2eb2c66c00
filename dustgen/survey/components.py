"""The components besides dust, on the sphere. They have the parameters of those on flat maps."""

import math

import numpy as np
import torch

from dustgen.sky.cmb import cmb_spectra
from dustgen.sky.model import SkyModel
from dustgen.sky.templates import (
    FOREGROUND_SLOPE,
    FREE_FREE_CONTRAST,
    SYNCHROTRON_CONTRAST,
    SYNCHROTRON_INTENSITY,
    cluster_fluxes,
    cluster_profile,
    tracer,
)
from dustgen.survey.emission import Emission, Key, Numbers
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics


def add_component(name: str, sky: Emission, values: Numbers, key: Key, beam: np.ndarray) -> None:
    """Add a component to a sky that has its dust, under the dust's `beam`, (3, ℓ)."""
    adders = {"cmb": _add_cmb, "synchrotron": _add_synchrotron}
    adders.get(name, _add_stand_in)(name, sky, values, sky.stream(key, name), beam)


def power_law(lmax: int, slope: float) -> np.ndarray:
    """C_ℓ for D_ℓ = (ℓ / 80)^slope, from ℓ = 2."""
    ell = np.arange(lmax + 1).clip(1)
    return 2 * math.pi / (ell * (ell + 1.0)) * (ell / 80) ** slope * (ell >= 2)


def variance(power: np.ndarray) -> float:
    """Of a map that has some C_ℓ."""
    return float((2 * np.arange(len(power)) + 1) @ power) / (4 * math.pi)


def add_mean(alm: np.ndarray, mean: float) -> None:
    """Add a constant to the intensity of some coefficients."""
    alm[0, 0] += mean * math.sqrt(4 * math.pi)


def _add_cmb(
    name: str, sky: Emission, values: Numbers, stream: torch.Generator, beam: np.ndarray
) -> None:
    """In µK_CMB. Power below zero is clipped, and so is a correlation of T and E beyond ±1."""
    harmonics = sky.pixels.harmonics
    power = cmb_spectra(np.arange(harmonics.lmax + 1), values["r"], values["lensing"])
    rms = np.sqrt(np.stack([power[pair].numpy() for pair in ("TT", "EE", "BB")]).clip(0))
    rho = (power["TE"].numpy() / (rms[0] * rms[1]).clip(1e-30)).clip(-1, 1)

    white = harmonics.white(stream)
    white[0] = harmonics.filtered(white[:2], np.stack([np.sqrt(1 - rho**2), rho])).sum(0)
    sky.add_uniform(name, harmonics.filtered(white, rms * beam), values)


def _add_synchrotron(
    name: str, sky: Emission, values: Numbers, stream: torch.Generator, beam: np.ndarray
) -> None:
    """In µK_RJ at 30 GHz, from D_80 of BB at 23 GHz in µK_CMB². EE is twice BB.

    Each of T, E and B is ρ × the dust's texture + √(1 − ρ²) × noise of its own.
    """
    harmonics, rho = sky.pixels.harmonics, values["synchrotron.correlation"]
    law = {key: values[key] for key in ("synchrotron.beta", "synchrotron.curvature")}
    at_23_ghz = float(SkyModel([name], [23.0], "uK_CMB").mixing(law))
    amplitude = math.sqrt(values[name]) / at_23_ghz

    power = power_law(harmonics.lmax, values["synchrotron.slope"])
    mean = SYNCHROTRON_INTENSITY * amplitude
    levels = [
        SYNCHROTRON_CONTRAST * mean / math.sqrt(variance(power)),
        2**0.5 * amplitude,
        amplitude,
    ]
    assert sky.texture is not None
    white = rho * sky.texture + math.sqrt(1 - rho**2) * harmonics.white(stream)
    alm = harmonics.filtered(white, np.outer(levels, np.sqrt(power)) * beam)
    add_mean(alm, mean)
    if not values["synchrotron.scatter"]:
        sky.add_uniform(name, alm, values)
        return

    scalar = ChannelHarmonics(harmonics.lmax, 1)
    departure = values["synchrotron.scatter"] * _unit_field(scalar, stream, beam)
    beta = values["synchrotron.beta"] + scalar.to_grid(departure)[0]
    stokes, laws = harmonics.to_grid(alm), sky.law(name, {**values, "synchrotron.beta": beta})
    sky.amplitudes[name] = alm
    sky.add_varying(np.stack([harmonics.from_grid(law * stokes) for law in laws]))
    at_pixels = sky.pixels.grid.channels(scalar, departure)[0]
    sky.spectral["synchrotron.beta"] = values["synchrotron.beta"] + at_pixels


def _add_stand_in(
    name: str, sky: Emission, values: Numbers, stream: torch.Generator, beam: np.ndarray
) -> None:
    """Free-free emission, spinning dust, CO or clusters, which are made on HEALPix pixels."""
    scalar, nside = ChannelHarmonics(sky.pixels.harmonics.lmax, 1), sky.pixels.grid.nside
    pixel_area, transfer = math.pi / (3 * nside**2), np.ones(scalar.lmax + 1)
    if name == "freefree":
        pattern = FREE_FREE_CONTRAST * scalar.to_healpix(_unit_field(scalar, stream, beam), nside)
        amplitude = values[name] * np.exp(pattern - FREE_FREE_CONTRAST**2 / 2)
    elif name == "sz":
        fluxes = cluster_fluxes(torch.randn(1, 12 * nside**2, generator=stream), pixel_area)
        amplitude = values[name] * fluxes.numpy() / pixel_area
        transfer = beam[0] * cluster_profile(torch.arange(scalar.lmax + 1.0)).numpy()
    else:
        dust = torch.from_numpy(scalar.to_healpix(sky.amplitudes["dust"][:1], nside))
        amplitude = tracer(name, dust[None], {name: torch.tensor([values[name]])})[0].numpy()

    def coefficients(intensity: np.ndarray) -> np.ndarray:
        alm = np.zeros((3, len(scalar.ell)), np.complex64)
        alm[:1] = scalar.filtered(scalar.from_healpix(intensity, iterations=1), transfer)
        return alm

    if name != "freefree":
        sky.add_uniform(name, coefficients(amplitude), values)
        return
    # It absorbs its own emission, so its spectrum varies with its amplitude.
    sky.amplitudes[name] = coefficients(amplitude)
    laws = sky.law(name, {**values, name: amplitude})
    sky.add_varying(np.stack([coefficients(law * amplitude) for law in laws]))


def _unit_field(scalar: ChannelHarmonics, stream: torch.Generator, beam: np.ndarray) -> np.ndarray:
    """Coefficients with the foregrounds' spectrum, and a variance of 1 before the beam."""
    power = power_law(scalar.lmax, FOREGROUND_SLOPE)
    return scalar.filtered(scalar.white(stream), np.sqrt(power / variance(power)) * beam[0])
