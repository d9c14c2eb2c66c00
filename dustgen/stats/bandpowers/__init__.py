"""Bandpowers of masked maps, flat or spherical: the pseudo-C_ℓ method with pure B modes."""

from dustgen.stats.bandpowers.result import Bandpowers
from dustgen.stats.bandpowers.workspace import Workspace

__all__ = ["Bandpowers", "Workspace"]
