"""Figures of `Maps`: which maps to show, and with what titles and units."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps.axes import field_names
from dustgen.maps.core import Maps
from dustgen.maps.frames import is_polarised, pixel_position, to_sky_frame
from dustgen.maps.grid import in_bounds, within
from dustgen.maps.true_pixels import is_wide
from dustgen.maps.units import frequencies, same_frequencies

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from dustgen.maps.pictures import Panel

SIGNED = ("Q", "U", "E", "B")
MOST_BANDS = 4
"""Of more bands, this many are shown by default, spread from the first to the last."""
COLUMNS = 4


def plot(maps: Maps, fields: Any, freqs: Any, ax: "Axes | None", **colours: Any) -> Any:
    """`Maps.plot`, which describes the arguments."""
    from dustgen.maps.pictures import draw, show

    shown = panels_of(maps, fields, freqs, **colours)
    if ax is not None:
        if len(shown) > 1:
            raise DustgenError(
                f"ax holds one map, and {len(shown)} are chosen: give one field and one frequency"
            )
        show(ax, shown[0])
        return ax.figure
    if len(shown) == 3 and shown[0].is_sky:
        return draw([shown[:1], shown[1:]], fill=True)
    count = len(_field_numbers(maps, fields))
    columns = count if 1 < count <= COLUMNS else 2 if shown[0].is_sky else COLUMNS
    return draw([shown[start : start + columns] for start in range(0, len(shown), columns)])


def side_by_side(
    columns: Mapping[str, Maps],
    fields: str | Sequence[str] | None = None,
    freqs: Any = None,
    *,
    stretch: str = "auto",
    limits: tuple[float, float] | None = None,
    cmap: str | None = None,
) -> "Figure":
    """Draw several sets of maps next to one another, on the colour scales of the first.

    Parameters
    ----------
    columns
        `Maps` by the title of their column, such as an example and some realisations. They have
        the same units, and may lie on different grids.
    fields, freqs, stretch, limits, cmap
        As for `Maps.plot`. The first column sets the defaults.

    Returns
    -------
    matplotlib.figure.Figure
        With a row for each band and field.
    """
    from dustgen.maps.pictures import draw_compared

    is_named = isinstance(columns, Mapping) and len(columns) > 0
    if not is_named or not all(isinstance(maps, Maps) for maps in columns.values()):
        raise DustgenError('give Maps by title, as in {"example": example, "new": samples[0]}')
    first = next(iter(columns.values()))
    fields = [first.fields[number] for number in _field_numbers(first, fields)]
    if first.freqs and all(maps.freqs for maps in columns.values()):
        freqs = [first.freqs[number] for number in _band_numbers(first, freqs)]
    shown = {
        str(title): panels_of(maps, fields, freqs, stretch=stretch, limits=limits, cmap=cmap)
        for title, maps in columns.items()
    }
    units = {tuple(panel.unit for panel in column) for column in shown.values()}
    if len(units) > 1:
        raise DustgenError(
            "the maps differ in their units or bands, and so cannot share colour scales: convert "
            "them with to_unit, or plot each alone"
        )
    return draw_compared(shown)


def panels_of(maps: Maps, fields: Any = None, freqs: Any = None, **colours: Any) -> list["Panel"]:
    """The first realisation's panels, band by band. `colours` are keywords of `colour_scale`."""
    from dustgen.maps.pictures import Panel, colour_scale
    from dustgen.maps.style import plain

    if not len(maps):
        raise DustgenError("the maps have no realisation to draw: give Maps with one or more")
    bands, numbers = _band_numbers(maps, freqs), _field_numbers(maps, fields)
    first, is_sky = maps[:1], is_wide(maps)
    shown = []
    for band in bands:
        for number, image in zip(numbers, _images(first, band, numbers, is_sky), strict=True):
            name = maps.fields[number]
            scale = colour_scale(image, name in SIGNED or None, **colours)
            title = plain(name) + _band_title(maps, band)
            shown.append(Panel(image, scale, title, unit_label(maps.units[number]), is_sky))
    return shown


def _images(maps: Maps, band: int, fields: list[int], is_sky: bool) -> list[np.ndarray]:
    """Some fields of one band, as images of a few hundred pixels or Mollweide views."""
    from dustgen.maps.pictures import WIDTH, healpix_view, mollweide, thinned

    values = maps.data[0, band]
    if maps.healpix:
        return list(healpix_view(values[:, 0])[fields])
    if not is_sky:
        return [thinned(values[field]) for field in fields]

    step = math.ceil(max(maps.shape) / (2 * WIDTH))
    wcs = in_bounds(maps.wcs, maps.shape)
    if is_polarised(maps) and maps.convention != "plain":
        # In COSMO, so that a sky looks the same on any grid. Only the thinned pixels are turned.
        coarse = maps.data[:1, band : band + 1, :, ::step, ::step]
        turned = maps.replace(data=coarse, wcs=wcs[::step, ::step])
        if maps.convention != "unstated":
            turned = to_sky_frame(turned.replace(convention="cosmo"))
        values = turned.data[0, 0]
    else:
        values = values[:, ::step, ::step]

    def values_at(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
        x, y = pixel_position(wcs, lon % (2 * math.pi), lat)
        rows = np.nan_to_num(y / step).round().clip(0, values.shape[1] - 1).astype(int)
        columns = np.nan_to_num(x / step).round().clip(0, values.shape[2] - 1).astype(int)
        return np.where(within(maps.shape, y, x), values[:, rows, columns][fields], np.nan)

    return list(mollweide(values_at))


def _field_numbers(maps: Maps, fields: Any) -> list[int]:
    names = maps.fields if fields is None else field_names(fields)
    names = (fields,) if isinstance(fields, str) and fields in maps.fields else names
    for name in names:
        if name not in maps.fields:
            raise DustgenError(f"the maps have no field {name}, only {', '.join(maps.fields)}")
    return [maps.fields.index(name) for name in names]


def _band_numbers(maps: Maps, freqs: Any) -> list[int]:
    count = maps.sizes[1]
    if freqs is None:
        return np.linspace(0, count - 1, min(count, MOST_BANDS)).round().astype(int).tolist()
    own, numbers = maps.freqs or (), []
    for freq in frequencies(freqs):
        matches = [band for band, each in enumerate(own) if same_frequencies([each], [freq])]
        if not matches:
            listed = ", ".join(f"{each:g}" for each in own) or "no stated frequency"
            raise DustgenError(f"the maps have no band at {freq:g} GHz: they have {listed}")
        numbers.append(matches[0])
    return numbers


def _band_title(maps: Maps, band: int) -> str:
    if maps.freqs:
        return f", {maps.freqs[band]:.4g} GHz"
    return f", band {band}" if maps.sizes[1] > 1 else ""


def unit_label(unit: str | None) -> str:
    """A unit as it is printed: uK_CMB has a µ and a subscript."""
    from dustgen.maps.style import plain

    text = re.sub(r"^u(?=K|Jy)", "µ", plain(unit or ""))
    return re.sub(r"K_(CMB|RJ)$", r"K$_\\mathrm{\1}$", text)
