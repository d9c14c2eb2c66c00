"""The look of every figure. Figures are made without pyplot, so no global state is touched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.rcsetup import cycler

from dustgen.display import png

# Colours that stay distinct in colour blindness (Okabe and Ito).
BLACK = "#111111"
BLUE = "#0072b2"
ORANGE = "#d55e00"
GREY = "#888888"

DPI = 130
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "axes.linewidth": 0.7,
    "axes.formatter.limits": (-3, 4),
    "axes.formatter.use_mathtext": True,
    "axes.prop_cycle": cycler(
        color=[BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", GREY]
    ),
    "xtick.direction": "in",
    "ytick.direction": "in",
    "xtick.top": True,
    "ytick.right": True,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
}


class Figure(matplotlib.figure.Figure):
    """A figure that Jupyter shows, though pyplot has never heard of it."""

    def _repr_png_(self) -> bytes:
        return png(self)


@contextmanager
def panels(
    rows: int, columns: int, *, size: tuple[float, float] = (2.6, 2.2), **options: Any
) -> Iterator[tuple[Figure, np.ndarray]]:
    """A figure and its axes (row, column), each `size` inches, to draw on in a `with` block."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(columns * size[0], rows * size[1]), dpi=DPI, layout="constrained")
        yield figure, figure.subplots(rows, columns, squeeze=False, **options)


def plain(text: str) -> str:
    """A user's text, escaped so that matplotlib does not read it as mathematics."""
    return text.replace("$", r"\$")
