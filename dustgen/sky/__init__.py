"""Emission laws and their fitter, instruments, the simulated cloud and mock observations."""

from dustgen.sky.bands import Band
from dustgen.sky.cmb import cmb_spectra
from dustgen.sky.components import component
from dustgen.sky.continuation import continue_spectrum
from dustgen.sky.fitting import fit
from dustgen.sky.instruments import Instrument, instrument
from dustgen.sky.mbb import fit_mbb
from dustgen.sky.model import SkyModel
from dustgen.sky.observation import Observation, observe, read_observation
from dustgen.sky.observer import Observer
from dustgen.sky.scaling import dust_power

__all__ = [
    "Band",
    "Instrument",
    "Observation",
    "Observer",
    "SkyModel",
    "cmb_spectra",
    "component",
    "continue_spectrum",
    "dust_power",
    "fit",
    "fit_mbb",
    "instrument",
    "observe",
    "read_observation",
]
