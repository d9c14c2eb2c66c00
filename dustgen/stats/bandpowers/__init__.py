"""Bandpowers of masked maps, flat or spherical: the pseudo-C_ℓ method with pure B modes.

A bin holds its lower edge. Further bins are added on both sides of those asked for, so that power
from outside them is solved for. A mean that exceeds a map's rms is taken for a zero level, and
removed. The cuts "galNNN" come from the packaged dust map, and are close to Planck's own masks but
not the same. Filtering of the time streams enters only through a transfer function.
"""

from dustgen.stats.bandpowers.result import Bandpowers
from dustgen.stats.bandpowers.workspace import Workspace

__all__ = ["Bandpowers", "Workspace"]
