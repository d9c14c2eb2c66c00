"""Microcanonical gradient descent: models, their realisations and ensembles."""

from dustgen.synthesis.denoising import denoise
from dustgen.synthesis.ensemble import generate_ensemble
from dustgen.synthesis.model import Model, estimate_cost
from dustgen.synthesis.settings import read_recipe

__all__ = ["Model", "denoise", "estimate_cost", "generate_ensemble", "read_recipe"]
