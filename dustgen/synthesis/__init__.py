"""Microcanonical gradient descent: models, their realisations and ensembles.

fit:     examples → Transform → channels → Statistics → Target
sample:  noise → Parametrisation → channels → Statistics → loss against the Target

The words that these modules share:

maps
    (n, band, field, y, x). *Scaled* maps are divided by the examples' rms, so are of order 1.
channels
    (n, channel, y, x): what the descent shapes, such as log I, E, B and their changes from band to
    band, each with zero mean and unit variance over the examples.
derived maps
    Functions of the channels, such as I itself and P/I, whose spectra and histograms count too.
envelope
    The smooth level and strength of an uneven example, *beneath* which a second fit is made.
template
    `Maps` with no realisations, which give the example's fields, bands, units and pixels.
grid
    The periodic array on which work is done: the maps, with padding if their edges are open.
given, held
    Observed maps that are *given* are *held* fixed, while the rest is drawn.
stream
    The random generator of one realisation.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dustgen.synthesis.cost import estimate_cost
    from dustgen.synthesis.denoising import denoise
    from dustgen.synthesis.ensemble import generate_ensemble
    from dustgen.synthesis.model import Model
    from dustgen.synthesis.settings import read_recipe

_HOMES = {
    "Model": "model",
    "denoise": "denoising",
    "estimate_cost": "cost",
    "generate_ensemble": "ensemble",
    "read_recipe": "settings",
}

__all__ = ["Model", "denoise", "estimate_cost", "generate_ensemble", "read_recipe"]


def __getattr__(name: str) -> Any:
    """Names load on first use, so that what needs one module does not import them all."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
