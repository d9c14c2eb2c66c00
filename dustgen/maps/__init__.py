"""The Maps type, units, polarisation, beams and pixel weights."""

from dustgen.maps.core import Maps

__all__ = ["Maps"]
