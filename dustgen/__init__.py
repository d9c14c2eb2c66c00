"""Statistically faithful realisations of dust maps from one example.

Names load on first use, so that importing dustgen does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dustgen.errors import DustgenError
from dustgen.version import __version__

if TYPE_CHECKING:
    from dustgen.galaxy import Galaxy
    from dustgen.inference import bandpowers, constrain
    from dustgen.io import read, write
    from dustgen.maps import Maps
    from dustgen.separation import separate
    from dustgen.sky.cloud import simulate
    from dustgen.survey import observe
    from dustgen.synthesis import Model, denoise
    from dustgen.validation import validate

_HOMES = {
    "Maps": "maps",
    "read": "io",
    "write": "io",
    "simulate": "sky.cloud",
    "observe": "survey",
    "Model": "synthesis",
    "denoise": "synthesis",
    "Galaxy": "galaxy",
    "separate": "separation",
    "validate": "validation",
    "bandpowers": "inference",
    "constrain": "inference",
}
_PACKAGES = (
    "maps",
    "io",
    "wph",
    "stats",
    "sky",
    "synthesis",
    "galaxy",
    "survey",
    "separation",
    "validation",
    "inference",
)

__all__ = [
    "DustgenError",
    "Galaxy",
    "Maps",
    "Model",
    "__version__",
    "bandpowers",
    "constrain",
    "denoise",
    "observe",
    "read",
    "separate",
    "simulate",
    "validate",
    "write",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"dustgen.{_HOMES[name]}"), name)
    # The PySM component needs an extra, so `dir` leaves it out.
    if name in (*_PACKAGES, "pysm"):
        return import_module(f"dustgen.{name}")
    raise AttributeError(f"module 'dustgen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_PACKAGES})
