"""A figure of measured bandpowers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import matplotlib
import numpy as np

from dustgen.maps.plotting import unit_label
from dustgen.maps.style import BLUE, Figure, panels

if TYPE_CHECKING:
    from dustgen.stats.bandpowers.result import Bandpowers


def plot(powers: "Bandpowers", names: Sequence[str]) -> Figure:
    """A panel for each spectrum, with a curve for each band, in the first realisation."""
    spectra = {name: powers[name][0].diagonal().T for name in names}  # (band, bin)
    bands = powers.signal.shape[2]
    colours = matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, bands)) if bands > 1 else [BLUE]
    size = (6.0, 3.4) if len(names) == 1 else (3.4, 2.8)
    with panels(1, len(names), size=size) as (figure, axes):
        for ax, (name, curves) in zip(axes[0], spectra.items(), strict=True):
            for curve, colour in zip(curves, colours, strict=True):
                ax.plot(powers.ell, curve, ".-", color=colour)
            # A cross-spectrum of fields changes sign. That of splits may too, and then has gaps.
            if name[0] == name[1] and (curves > 0).any():
                ax.set_yscale("log", nonpositive="mask")
            first, second = (unit_label(powers.units[powers.names.index(x)]) for x in name)
            unit = f"({first})²" if first == second else f"{first} {second}"
            label = r"$D_\ell$" + (f" in {unit}" if first and second else "")
            ax.set(title=name, xlabel="multipole ℓ", ylabel=label)
        if powers.freqs:
            labels = [f"{freq:.4g} GHz" for freq in powers.freqs]
            figure.legend(axes[0, 0].lines, labels, loc="outside right center")
    return figure
