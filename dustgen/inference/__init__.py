"""Dust realisations as input to simulation-based inference."""

from dustgen.inference.dataset import Realisations
from dustgen.inference.galaxy_patches import GalaxyPatches
from dustgen.inference.likelihood import constrain
from dustgen.inference.measurement import bandpowers
from dustgen.inference.simulator import Simulator
from dustgen.inference.summaries import (
    cross_spectra,
    fitted_spectra,
    scattering_statistics,
    wph_statistics,
)
from dustgen.inference.survey_skies import SurveySkies
from dustgen.inference.symmetry import transform

__all__ = [
    "GalaxyPatches",
    "Realisations",
    "Simulator",
    "SurveySkies",
    "bandpowers",
    "constrain",
    "cross_spectra",
    "fitted_spectra",
    "scattering_statistics",
    "transform",
    "wph_statistics",
]
