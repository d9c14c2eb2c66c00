"""The figures of a report."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator, NullLocator

from dustgen.maps.fourier import multipoles_per_wavenumber
from dustgen.maps.pictures import Panel, colour_scale, draw_compared, healpix_view, thinned
from dustgen.maps.style import BLACK, BLUE, ORANGE, panels, plain
from dustgen.validation import kinds
from dustgen.validation.verdict import Comparison

# In inches. Fixed margins draw three times faster than fitted ones.
PANEL_WIDTH, PANEL_HEIGHT = 2.7, 2.15
LEFT, RIGHT, BELOW, ABOVE = 0.72, 0.15, 0.45, 0.27
LEGEND = 0.25


def draw_maps(
    pictures: dict[str, dict[str, np.ndarray]], signed: set[str], is_sky: bool = False
) -> Figure:
    """A row for each stretched map, flat or HEALPix, and a column for each source."""
    columns: dict[str, list[Panel]] = {source: [] for source in pictures}
    for name in next(iter(pictures.values())):
        for source, maps in pictures.items():
            image = healpix_view(maps[name].ravel()) if is_sky else thinned(maps[name])
            colours = colour_scale(image, name in signed, "linear")
            columns[source].append(Panel(image, colours, plain(name), is_sky=is_sky))
    return draw_compared(columns)


def draw_curves(comparisons: list[Comparison], pixel_size: float | None) -> Figure:
    """A panel for each comparison. With a pixel size in arcmin, wavenumbers become multipoles."""
    comparisons, columns = _arranged(comparisons)
    rows = math.ceil(len(comparisons) / columns)
    with panels(rows, columns) as (figure, axes):
        _fix_margins(figure, rows, columns)
        for ax, comparison in zip(axes.flat, comparisons, strict=False):
            if comparison.kind.form == "joint":
                _draw_contours(ax, comparison)
            else:
                _draw_curve(ax, comparison, pixel_size)
        for ax in axes.flat[len(comparisons) :]:
            ax.remove()
        _add_legend(figure, len(comparisons[0].samples))
    return figure


def _arranged(comparisons: list[Comparison]) -> tuple[list[Comparison], int]:
    """The panels in order, and a number of columns that leaves few gaps."""
    count = len(comparisons)
    columns = count if count <= 4 else min((4, 3), key=lambda n: -count % n)
    names = [c.kind.name for c in comparisons]
    statistics = list(dict.fromkeys(names))
    fields = count // len(statistics)
    if len(statistics) == 1 or names != statistics * fields:
        return comparisons, columns

    # Every field has the same statistics, so each statistic starts a row of its own if it can.
    by_statistic = sorted(comparisons, key=lambda c: statistics.index(c.kind.name))
    if fields == 1:
        return by_statistic, count
    divisors = [n for n in (4, 3, 2) if fields % n == 0]
    return by_statistic, max(divisors, default=columns)


def _fix_margins(figure: Figure, rows: int, columns: int) -> None:
    width = max(columns, 1.7) * PANEL_WIDTH + RIGHT  # The legend needs 1.7 panels.
    height = rows * PANEL_HEIGHT + LEGEND
    figure.set_layout_engine(None)
    figure.set_size_inches(width, height)
    figure.subplots_adjust(
        left=LEFT / width,
        right=1 - RIGHT / width,
        bottom=BELOW / height,
        top=1 - (ABOVE + LEGEND) / height,
        wspace=LEFT / (PANEL_WIDTH - LEFT),
        hspace=(BELOW + ABOVE) / (PANEL_HEIGHT - BELOW - ABOVE),
    )


def _add_legend(figure: Figure, count: int) -> None:
    of_samples = f"{count} realisations, 5–95%" if count > 1 else "realisation"
    entries: dict[str, Any] = {
        "example": Line2D([], [], color=BLACK, marker="o", markersize=2.5, linewidth=0.8),
        of_samples: (Patch(color=BLUE, alpha=0.25, lw=0), Line2D([], [], color=BLUE)),
        "Gaussian field": Line2D([], [], color=ORANGE, linestyle="--"),
    }
    figure.legend(entries.values(), entries.keys(), loc="upper center", ncols=3, borderaxespad=0.2)


def _draw_curve(ax: Axes, c: Comparison, pixel_size: float | None) -> None:
    """The example with its sampling error, the samples' mean and band, and the Gaussian field."""
    x = c.x
    ax.set(xlabel=c.kind.x, ylabel=c.kind.y)
    if c.kind.axis == "wavenumber" and pixel_size:
        x = x * multipoles_per_wavenumber(pixel_size)
        ax.set_xlabel("multipole ℓ")
        if c.kind in (kinds.SPECTRUM, kinds.REFIT_SPECTRUM):
            ax.set_ylabel(r"$C_\ell$")

    # The statistics are held as logarithms or atanh, and drawn as they are.
    undo = {"log": np.exp, "atanh": np.tanh}.get(c.kind.form, np.asarray)
    marker = "_" if len(x) == 1 else ""
    with np.errstate(invalid="ignore"):
        low, high = undo(np.percentile(c.samples, [5, 95], axis=0))
        ax.fill_between(x, low, high, color=BLUE, alpha=0.25, linewidth=0)
        ax.plot(x, undo(c.samples.mean(0)), color=BLUE, marker=marker)
    ax.plot(x, undo(c.gaussian), color=ORANGE, linestyle="--", marker=marker)
    if c.kind.form == "density":
        ax.plot(x, c.example, "o", color=BLACK, markersize=1.6)
        ax.set_ylim(c.example[c.example > 0].min() / 3, c.example.max() * 3)
        ax.set_xlabel(plain(c.label))
    else:
        ax.plot(x, undo(c.example), "o", color=BLACK, markersize=2.5)
        low, high = undo(c.example - c.error), undo(c.example + c.error)
        ax.vlines(x, low, high, color=BLACK, linewidth=0.8)
        ax.set_title(plain(c.label), y=1)
    _scale_axes(ax, c.kind, x)


def _scale_axes(ax: Axes, kind: kinds.CurveKind, x: np.ndarray) -> None:
    """Make the axes logarithmic where that suits the curve, and give them few ticks."""
    ax.xaxis.set_major_locator(MaxNLocator(5))
    ax.yaxis.set_major_locator(MaxNLocator(5))
    if kind.axis != "plain":
        ax.set_xscale("log")
        ax.xaxis.set_minor_locator(NullLocator())
    if kind.axis == "wavenumber":
        ax.xaxis.set(major_locator=LogLocator(10, (1, 3)), major_formatter="{x:g}")
    if kind.axis == "pixels":
        ax.xaxis.set(major_locator=FixedLocator(x.tolist()), major_formatter="{x:.0f}")

    low, high = ax.dataLim.intervaly
    is_wide = kind.form == "log" and low > 0 and (kind.axis == "wavenumber" or high > 30 * low)
    if is_wide or kind.form == "density":
        ax.set_yscale("log")
        ax.yaxis.set(major_locator=LogLocator(numticks=6), minor_locator=NullLocator())
    if is_wide and high < 10 * low:  # The axis must reach two powers of ten, to have two labels.
        ax.set_ylim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))


def _draw_contours(ax: Axes, c: Comparison) -> None:
    """The contours of a joint histogram that hold 50%, 90% and 99% of the pixels."""
    sources = ((c.gaussian, ORANGE, "--"), (c.samples.mean(0), BLUE, "-"), (c.example, BLACK, "-"))
    for shares, colour, line in sources:
        densest_first = np.sort(shares)[::-1]
        last_bins = np.searchsorted(densest_first.cumsum(), [0.5, 0.9, 0.99])
        levels = np.unique(densest_first.take(last_bins, mode="clip"))
        levels = levels[levels > 0]
        if levels.size:
            grid = shares.reshape(c.x.shape[1], -1).T
            ax.contour(*c.x, grid, levels, colors=colour, linestyles=line, linewidths=0.9)
    ax.set(xlabel=plain(c.kind.x), ylabel=plain(c.kind.y))
