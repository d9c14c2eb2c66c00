"""The Maps type, its units and noise, and the geometries that it lies on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dustgen.maps.core import Maps
from dustgen.maps.grid import Healpix
from dustgen.maps.lazy import LazyMaps
from dustgen.maps.noise import Noise
from dustgen.maps.plotting import side_by_side

if TYPE_CHECKING:
    from dustgen.maps.geometry import Flat, Sphere, geometry_of

__all__ = ["Flat", "Healpix", "LazyMaps", "Maps", "Noise", "Sphere", "geometry_of", "side_by_side"]


def __getattr__(name: str) -> Any:
    """The geometries load on first use, so that reading a file does not import torch."""
    if name in __all__:
        return getattr(import_module("dustgen.maps.geometry"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
