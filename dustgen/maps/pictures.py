"""Images of maps in panels: Mollweide views, colour scales and colour bars."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import AsinhNorm, LogNorm, Normalize
from matplotlib.patches import Ellipse
from matplotlib.ticker import NullLocator

from dustgen.errors import DustgenError
from dustgen.maps.frames import unit_vectors
from dustgen.maps.grid import Healpix
from dustgen.maps.sphere_sampling import pixel_at
from dustgen.maps.style import DPI, STYLE, Figure, plain

WIDTH = 1000
"""The most pixels across an image. Finer maps are sampled, and so cost no more."""
STRETCHES = ("auto", "linear", "log", "asinh")
INVALID = "#c8c8c8"
GAP, TITLE, BAR = 0.08, 0.25, 0.95
"""Inches between panels, for a title, and for a colour bar with its labels."""


class Panel(NamedTuple):
    """One image, (y, x), and how to show it. The title and the unit are matplotlib's text."""

    image: np.ndarray
    colours: ScalarMappable
    title: str = ""
    unit: str = ""
    is_sky: bool = False


def thinned(image: np.ndarray) -> np.ndarray:
    """Every nth pixel of a flat map, so that it has at most `WIDTH` along a side."""
    step = math.ceil(max(image.shape) / WIDTH)
    return image[::step, ::step]


def mollweide(values_at: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """The view (..., y, x) of a function of longitude and latitude, in radians.

    Longitude 0 is in the middle, and rises to the left. The corners are NaN.
    """
    x, y = np.meshgrid(*((np.arange(n) + 0.5) * 2 / n - 1 for n in (WIDTH, WIDTH // 2)))
    on_sky = x**2 + y**2 < 1

    # With y = sin θ: π sin(latitude) = 2θ + sin 2θ, and longitude = −π x / cos θ.
    theta = np.arcsin(y[on_sky])
    latitude = np.arcsin((2 * theta + np.sin(2 * theta)) / math.pi)
    longitude = -math.pi * x[on_sky] / np.cos(theta)
    values = values_at(longitude, latitude)
    view = np.full((*values.shape[:-1], *x.shape), np.nan)
    view[..., on_sky] = values
    return view


def healpix_view(values: np.ndarray) -> np.ndarray:
    """The Mollweide view (..., y, x) of HEALPix maps (..., pixel) in RING order."""
    sphere = Healpix(math.isqrt(values.shape[-1] // 12))
    return mollweide(lambda lon, lat: values[..., pixel_at(sphere, unit_vectors(lon, lat))])


def colour_scale(
    image: np.ndarray,
    signed: bool | None = None,
    stretch: str = "auto",
    limits: Sequence[float] | None = None,
    cmap: str | None = None,
) -> ScalarMappable:
    """The colours that suit an image. By default their limits hold 99.6% of its valid pixels.

    Those of a signed image are symmetric about 0. Unless `signed` is given, an image counts as
    signed if it reaches about as far below 0 as above.
    """
    if stretch not in STRETCHES:
        raise DustgenError(f"the stretch is {stretch!r:.60}: give one of {', '.join(STRETCHES)}")
    values = image[np.isfinite(image)].astype(float)
    if stretch == "log":
        if values.size and values.max() <= 0:
            raise DustgenError("a map has no positive pixel for a log stretch: give asinh")
        values = values[values > 0]
    if not values.size:
        values = np.ones(1)
    least, median, most = np.percentile(values, [0.2, 50, 99.8])
    if signed is None:
        signed = bool(least < 0 < most and 0.2 < -least / most < 5)
    if signed and stretch != "log":
        most = max(-least, most)
        least = -most
    if limits is not None:
        least, most = _checked_limits(limits, stretch)

    # A Galactic plane or a bright cloud would leave the rest of a linear scale in one colour.
    typical = np.median(np.abs(values))
    has_tail = most > 12 * typical > 0 if signed else most - median > 2 * (median - least) > 0
    if stretch == "auto" and has_tail:
        stretch = "asinh" if least <= 0 else "log" if most > 3 * least else "linear"

    norm = Normalize(least, most)
    if stretch == "log":
        norm = LogNorm(least, most)
    elif stretch == "asinh":
        norm = AsinhNorm(typical or 1.0, least, most)
    name = cmap or ("RdBu_r" if signed else "inferno")
    if name not in matplotlib.colormaps:
        raise DustgenError(f"matplotlib has no colour map {name!r:.60}: give one such as viridis")
    return ScalarMappable(norm, matplotlib.colormaps[name].with_extremes(bad=INVALID))


def _checked_limits(limits: Sequence[float], stretch: str) -> tuple[float, float]:
    floor = 0 if stretch == "log" else -math.inf
    try:
        least, most = map(float, limits)
    except (TypeError, ValueError):
        least = most = math.nan
    if not floor < least < most < math.inf:
        raise DustgenError(
            f"the limits are {limits!r:.60}: give (low, high), which a log stretch needs positive"
        )
    return least, most


def show(axes: Axes, panel: Panel, with_bar: bool = True) -> None:
    """Draw a panel, with y upwards and invalid pixels in grey."""
    axes.set_title(panel.title)
    if min(panel.image.shape) == 1:
        axes.plot(panel.image.ravel(), ".")
        axes.set(xlabel="pixel", ylabel=panel.unit)
        return
    axes.set(xticks=[], yticks=[], frame_on=not panel.is_sky)
    extent = (-2, 2, -1, 1) if panel.is_sky else None
    colours = panel.colours
    image = axes.imshow(panel.image, colours.cmap, origin="lower", extent=extent)
    image.set_norm(colours.norm)
    if panel.is_sky:
        image.set_clip_path(Ellipse((0, 0), 3.984, 1.984, transform=axes.transData))
    if not with_bar:
        return

    place = (1.02, 0.1, 0.02, 0.8) if panel.is_sky else (1.03, 0, 0.04, 1)
    bar = axes.figure.colorbar(image, cax=axes.inset_axes(place), label=panel.unit)
    if isinstance(colours.norm, LogNorm | AsinhNorm):
        bar.ax.yaxis.set_minor_locator(NullLocator())
        bar.set_ticks(_round_ticks(colours.norm))
        bar.ax.yaxis.set_major_formatter(lambda x, _: f"{x:g}".replace("-", "−"))


def _round_ticks(norm: LogNorm | AsinhNorm) -> list[float]:
    """The most values of one digit that lie well apart on a stretched scale."""
    assert norm.vmin is not None and norm.vmax is not None
    top = math.floor(math.log10(max(abs(norm.vmin), abs(norm.vmax))))
    ticks = [0.0] if norm.vmin <= 0 <= norm.vmax else []
    for digit in (1, 3, 2, 5):
        for size in digit * 10.0 ** np.arange(top, top - 12, -1):
            for value in (size, -size):
                is_inside = norm.vmin <= value <= norm.vmax
                if is_inside and all(abs(norm(value) - norm(tick)) > 0.14 for tick in ticks):
                    ticks.append(value)
    return sorted(ticks)


def draw(
    rows: Sequence[Sequence[Panel]], row_names: Sequence[str] = (), fill: bool = False
) -> Figure:
    """A figure of panels. With `fill`, those of a short row grow to the figure's width.

    A row with a name is on one colour scale, and has one colour bar.
    """
    first, columns = rows[0][0], max(map(len, rows))
    side = {1: 7.0, 2: 3.8}.get(columns, 3.2) if first.is_sky else {1: 3.8}.get(columns, 2.3)
    aspect = float(np.clip(first.image.shape[0] / first.image.shape[1], 0.4, 1.5))
    is_line = min(first.image.shape) == 1
    left, below = (0.7, 0.45) if is_line else (0.3 if row_names else GAP, GAP)
    between = GAP if row_names else BAR

    # The places are set in inches: matplotlib's layouts cut off the labels of the colour bars.
    span = columns * (side + between)
    widths = [span / len(row) - between if fill else side for row in rows]
    heights = [
        width * aspect + below + (TITLE if row[0].title else 0)
        for width, row in zip(widths, rows, strict=True)
    ]
    size = (left + span - between + BAR, sum(heights))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=size, dpi=DPI)
        for number, (row, width) in enumerate(zip(rows, widths, strict=True)):
            bottom = sum(heights[number + 1 :]) + below
            for column, panel in enumerate(row):
                place = (left + column * (width + between), bottom, width, width * aspect)
                ax = figure.add_axes(tuple(np.divide(place, size * 2)))
                show(ax, panel, with_bar=not row_names or column == len(row) - 1)
                if row_names and column == 0:
                    ax.set_ylabel(row_names[number])
    return figure


def draw_compared(columns: Mapping[str, Sequence[Panel]]) -> Figure:
    """A column for each source, whose panels take the colour scales of the first one's."""
    first = next(iter(columns.values()))
    rows = []
    for index, model in enumerate(first):
        row = [
            its[index]._replace(title="" if index else plain(source), colours=model.colours)
            for source, its in columns.items()
        ]
        rows.append(row)
    return draw(rows, [panel.title for panel in first])
