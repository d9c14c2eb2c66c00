"""Figures of a separation: maps, spectra and corner plots. They show the first realisation."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from scipy.ndimage import gaussian_filter

from dustgen.errors import DustgenError
from dustgen.io.output import save_figure
from dustgen.maps import Maps
from dustgen.maps.pictures import Panel, colour_scale, draw, healpix_view, thinned
from dustgen.maps.style import BLACK, BLUE, GREY, ORANGE, panels, plain
from dustgen.separation.result import Separation

FIGURES = ("maps.png", "residuals.png", "spectra.png", "corner.png")
MOST_PARAMETERS = 12
"""The largest corner plot."""
COLUMNS = 5
"""The most maps in a row."""


def save_figures(
    result: Separation, folder: str | os.PathLike[str], overwrite: bool = False
) -> list[Path]:
    """Write the figures that apply into a folder, and return their paths."""
    figures = [plot_maps(result), plot_residuals(result), plot_spectra(result)]
    draws = pixel_draws(result)
    if draws:
        figures.append(plot_corner(draws))
    paths = [Path(folder) / name for name in FIGURES[: len(figures)]]
    for figure, path in zip(figures, paths, strict=True):
        save_figure(figure, path, overwrite)
    return paths


def plot_maps(result: Separation) -> Figure:
    """Draw each component, spectral parameter and χ², with a row for each field.

    Parameters
    ----------
    result
        From `separate`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    titled = {}
    for name, maps in (result.components | result.spectral | {"χ²": result.chi2}).items():
        titled[f"{name} ({maps.units[0]})" if maps.units[0] else name] = maps.data[0, 0]
    return _grid(titled, result.data)


def plot_residuals(result: Separation) -> Figure:
    """Draw the residual of each band in units of its noise, with a row for each field.

    Parameters
    ----------
    result
        From `separate`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    in_sigma = result.residual.data[0] / result.noise.data[0]
    names = [f"{freq:g} GHz" for freq in result.data.freqs or ()]
    titled = {}
    for band, name in enumerate(names):
        number = f" ({band + 1})" if names.count(name) > 1 else ""
        titled[f"{name}{number} / σ"] = in_sigma[band]
    return _grid(titled, result.data)


def plot_spectra(result: Separation) -> Figure:
    """Draw the rms of the data, the components and the noise against frequency, in µK_RJ.

    Parameters
    ----------
    result
        From `separate`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    spectra = {name: _first_sky(result, x) for name, x in result.spectra.items()}
    order = np.argsort(result.data.freqs or ())
    freqs = np.array(result.data.freqs)[order]
    legend: dict[str, Any] = {}
    with panels(1, len(result.data.fields), size=(4.8, 3.6)) as (figure, axes):
        for index, (ax, field) in enumerate(zip(axes[0], result.data.fields, strict=True)):
            curves = {name: x[order, index] for name, x in spectra.items()}
            _draw_spectra(ax, freqs, curves, error_bars=result.data.shape == (1, 1))
            ax.set_title(plain(field))
            handles, labels = ax.get_legend_handles_labels()
            legend |= dict(zip(labels, handles, strict=True))
        figure.legend(legend.values(), legend, loc="outside right center")
    return figure


def _draw_spectra(
    ax: Axes, freqs: np.ndarray, curves: dict[str, np.ndarray], error_bars: bool
) -> None:
    data, noise, residual = curves.pop("data"), curves.pop("noise"), curves.pop("residual")
    for colour, (name, curve) in enumerate(curves.items()):
        if curve.any():
            positive = np.where(curve > 0, curve, np.nan)
            ax.plot(freqs, positive, ".-", color=f"C{colour}", label=plain(name))
    bars = noise if error_bars else None
    ax.errorbar(freqs, data, bars, fmt="o", color=BLACK, mfc="none", label="data")
    ax.plot(freqs, noise, "--", color=GREY, label="noise")
    ax.plot(freqs, residual, "x", color=GREY, label="residual")

    ax.set(xscale="log", yscale="log", xlabel="frequency (GHz)", ylabel="rms (µK$_{RJ}$)")
    faintest = np.nanmin(np.minimum(noise, np.where(data > 0, data, noise)))
    ax.set_ylim(faintest / 10, np.nanmax(data + noise) * 3)
    ticks = (1, 2, 5) if freqs[-1] < 100 * freqs[0] else (1,)
    ax.xaxis.set_major_locator(LogLocator(subs=ticks))
    ax.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())


def _first_sky(result: Separation, values: np.ndarray) -> np.ndarray:
    return values if len(result.data) == 1 else values[0]


def pixel_draws(
    result: Separation, pixel: tuple[int, int] | None = None, field: str | None = None
) -> dict[str, np.ndarray]:
    """The posterior draws of one pixel, and of the parameters that are not maps.

    Parameters
    ----------
    result
        From `separate`.
    pixel
        (y, x). By default, the pixel nearest the centre that has a result.
    field
        Such as "Q". By default, the first.

    Returns
    -------
    dict
        Draws (chain, draw) by name, of at most 12 parameters. It is empty if no draws were kept.
    """
    fields = result.data.fields
    if field is not None and field not in fields:
        raise DustgenError(f"the result has no field {field}, only {', '.join(fields)}")
    index = fields.index(field) if field else 0
    if pixel is None:
        fitted = np.argwhere(np.isfinite(result.chi2.data[0, 0, index]))
        from_centre = fitted - np.array(result.data.shape) // 2
        pixel = tuple(fitted[np.hypot(*from_centre.T).argmin()])

    draws = {}
    for name, samples in result.samples.items():
        samples = _first_sky(result, samples)
        if samples.ndim == 5 and samples.shape[-2:] == result.data.shape:
            draws[name] = samples[:, :, index, pixel[0], pixel[1]]
            continue
        for entry in np.ndindex(samples.shape[2:]):
            draws[f"{name}{list(entry) or ''}"] = samples[(..., *entry)]
    varying = [name for name in draws if np.ptp(draws[name]) > 0]
    return {name: draws[name] for name in varying[:MOST_PARAMETERS]}


def plot_corner(
    samples: Mapping[str, np.ndarray], truth: Mapping[str, float] | None = None
) -> Figure:
    """Draw histograms, and the regions that hold 68% and 95% of each pair of parameters.

    Parameters
    ----------
    samples
        Draws of any shape by name, as from `pixel_draws`.
    truth
        Values to mark with lines, by name.

    Returns
    -------
    matplotlib.figure.Figure
    """
    if not samples:
        raise DustgenError(
            "there are no draws to plot: separate with posterior=True and keep_samples=True"
        )
    truth = truth or {}
    names = list(samples)
    draws = {name: np.ravel(samples[name]) for name in names}
    ranges = {name: _range(draws[name], truth.get(name)) for name in names}
    side = 1.45 if len(names) > 2 else 2.2
    with panels(len(names), len(names), size=(side, side)) as (figure, axes):
        for (row, column), ax in np.ndenumerate(axes):
            x, y = names[column], names[row]
            if column > row:
                ax.remove()
                continue
            if column == row:
                ax.hist(draws[x], 30, range=ranges[x], histtype="step", color=BLUE)
                ax.set_yticks([])
            else:
                _contours(ax, draws[x], draws[y], (ranges[x], ranges[y]))
                ax.set(ylim=ranges[y], ylabel=plain(y) if column == 0 else "")
                if y in truth:
                    ax.axhline(truth[y], color=ORANGE, lw=0.7)
            if x in truth:
                ax.axvline(truth[x], color=ORANGE, lw=0.7)

            is_bottom = row == len(names) - 1
            ax.set(xlim=ranges[x], xlabel=plain(x) if is_bottom else "")
            ax.locator_params(axis="x" if column == row else "both", nbins=3)
            for axis in (ax.xaxis, ax.yaxis):
                axis.set_major_formatter("{x:g}")
            ax.tick_params(labelbottom=is_bottom, labelleft=column == 0)
            ax.tick_params("x", labelrotation=30)
    return figure


def _range(draws: np.ndarray, truth: float | None) -> tuple[float, float]:
    """Limits that hold nearly all the draws, and the truth."""
    low, high = np.percentile(draws, [0.1, 99.9])
    return (low, high) if truth is None else (min(low, truth), max(high, truth))


def _contours(
    ax: Axes, x: np.ndarray, y: np.ndarray, ranges: tuple[tuple[float, float], ...]
) -> None:
    counts = gaussian_filter(np.histogram2d(x, y, 40, ranges)[0], 1.2)
    falling = np.sort(counts, None)[::-1]
    outer, inner = falling[np.searchsorted(falling.cumsum() / falling.sum(), [0.95, 0.68])]
    levels = [outer * (1 - 1e-9), inner, 2 * falling[0]]  # They must rise strictly.
    grid = [np.linspace(*ends, 40) for ends in ranges]
    ax.contourf(*grid, counts.T, levels, colors=["#b3d5e8", BLUE])


def _grid(titled: dict[str, np.ndarray], like: Maps) -> Figure:
    """A panel for each field of some maps (field, y, x) that is not constant."""
    rows = []
    for index, field in enumerate(like.fields):
        planes = [(f"{field}: {title}", maps[index]) for title, maps in titled.items()]
        shown = [(title, plane) for title, plane in planes if _is_worth_showing(plane)]
        rows += [shown[start : start + COLUMNS] for start in range(0, len(shown), COLUMNS)]
    rows = rows or [planes[:1]]
    return draw([[_panel(title, plane, like) for title, plane in row] for row in rows])


def _is_worth_showing(plane: np.ndarray) -> bool:
    """Whether a map varies, or is a lone pixel with a value."""
    finite = plane[np.isfinite(plane)]
    return finite.size > 0 and (plane.size == 1 or np.ptp(finite) > 0)


def _panel(title: str, values: np.ndarray, like: Maps) -> Panel:
    image = healpix_view(values[0]) if like.healpix else thinned(values)
    return Panel(image, colour_scale(image), plain(title), is_sky=bool(like.healpix))
