"""What was understood of some maps, as the commands print it."""

import numpy as np

from dustgen.io.parsing import printable
from dustgen.maps import Maps
from dustgen.maps.summary import facts


def describe(maps: Maps) -> str:
    """Say what some maps are, as the commands do after they read them.

    Parameters
    ----------
    maps
        Any maps. Only their first realisation is loaded.

    Returns
    -------
    str
        Lines on the grid, fields, bands, units, beams, noise, mask, and what reading did.
    """
    rows = [*facts(maps), ("valid", _valid(maps[0].valid))]
    rows += [("note", note) for note in maps.notes]
    return "\n".join(row(name, text) for name, text in rows)


def row(name: str, text: str) -> str:
    """One line of a description."""
    return f"{name:<10}{printable(text)}"


def _valid(valid: np.ndarray) -> str:
    if valid.all():
        return "all pixels"
    # Rounded down, so that maps with a hole never show 100%.
    percent = np.floor(1000 * valid.mean()) / 10
    return f"{valid.sum()} pixels, {percent:g}%"
