"""The bins of multipoles. A bin holds its lower edge and not its upper one."""

import math
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps import Flat
from dustgen.stats.bandpowers.grids import Grid, effective_area

LOWEST = 2
GUARDS = (1, 1, 2)
"""The widths of the bins beyond the last one that is asked for, in units of the first of them."""


def resolution(geometry: Grid, weights: np.ndarray) -> float:
    """The narrowest Δℓ whose bandpowers are nearly independent: 2π over the side of the field."""
    return 2 * math.pi / math.sqrt(effective_area(geometry, weights))


def highest_multipole(geometry: Grid) -> float:
    """The limit of a grid: 3 nside, or an image's Nyquist multipole."""
    return math.pi * geometry.ell_per_k if isinstance(geometry, Flat) else geometry.lmax + 1


def default_edges(geometry: Grid, weights: np.ndarray) -> np.ndarray:
    """Bins of Δℓ = 10, or wider on a small field, up to two thirds of the limit of the grid.

    After thirty bins they widen in step with ℓ.
    """
    highest = 2 / 3 * highest_multipole(geometry)
    width = min(10 * math.ceil(resolution(geometry, weights) / 10), max(1, highest // 3))
    edges = [max(width, LOWEST)]
    while (following := edges[-1] + width * (1 + edges[-1] // (30 * width))) <= highest:
        edges.append(following)
    return np.array(edges, float)


def checked_edges(given: Any, geometry: Grid) -> np.ndarray:
    """The edges that a user gave. On the sphere they are rounded up to whole multipoles."""
    try:
        edges = np.array(given, float)
    except (TypeError, ValueError):
        edges = np.empty(0)
    if geometry.on_sphere:
        edges = np.ceil(edges)
    if edges.ndim != 1 or len(edges) < 2 or not (np.diff(edges) > 0).all() or edges[0] < 0:
        raise DustgenError(
            f"the edges are {given!r}: give two or more rising multipoles, such as 30, 50, 70"
        )
    highest = highest_multipole(geometry)
    if edges[-1] > highest:
        raise DustgenError(
            f"the bins reach ℓ = {edges[-1]:g}, and the pixels hold multipoles under "
            f"{highest:.0f}: give lower edges"
        )
    return edges


def with_guards(edges: np.ndarray, geometry: Grid, narrowest: float) -> np.ndarray:
    """The edges with more on both sides, so that power from outside them is solved for too."""
    first, last = (max(narrowest, min(width, 2 * narrowest)) for width in np.diff(edges)[[0, -1]])
    lower, width = [], math.ceil(first)
    edge = edges[0] - width
    while edge >= LOWEST + width / 2:
        lower.append(edge)
        width *= 1 + (len(lower) > 1)
        edge -= width
    if edges[0] > LOWEST + (0 if geometry.on_sphere else narrowest):
        lower.append(LOWEST)

    highest = highest_multipole(geometry)
    upper = edges[-1] + math.ceil(last) * np.cumsum(GUARDS)
    upper = upper[upper < highest - narrowest].tolist()
    if len(upper) < len(GUARDS) and edges[-1] + (not geometry.on_sphere) * narrowest < highest:
        upper.append(highest)
    return np.array([*lower[::-1], *edges, *upper])
