"""NumPy, FITS, HEALPix and HDF5 files in and out."""

from dustgen.io.output import MAP_SUFFIXES, RICH_SUFFIXES, atomic_output, check_output

__all__ = ["MAP_SUFFIXES", "RICH_SUFFIXES", "atomic_output", "check_output"]
