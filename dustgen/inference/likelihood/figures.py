"""The bandpowers beside their best fit."""

import numpy as np
from matplotlib.figure import Figure

from dustgen.inference.likelihood.data import as_matrices
from dustgen.inference.likelihood.fitter import Fitter
from dustgen.maps.style import BLACK, BLUE, GREY, ORANGE, panels

MOST_BANDS = 6
"""Of more bands, this many are shown, evenly spread."""


def plot_bandpowers(fitter: Fitter, index: int) -> Figure:
    """A panel for each pair of bands, in one realisation."""
    selection = fitter.selection
    posterior = fitter.posterior(selection.powers[index])
    values = fitter.priors.values(posterior.best[None])
    dust, synchrotron, _ = fitter.model.foregrounds(values, values["correlation"])
    cmb = values["r"] * fitter.model.tensors + values["lensing"] * fitter.model.lensing
    curves = {
        "best fit": (posterior.fitted, BLACK),
        "CMB": (cmb, BLUE),
        "dust": (dust[0], ORANGE),
        "synchrotron": (synchrotron[0], "#009e73"),
    }
    data, errors = as_matrices(posterior.data), as_matrices(posterior.covariance.variances() ** 0.5)

    order = np.argsort([band.freq for band in selection.bands], kind="stable")
    shown = order[np.linspace(0, len(order) - 1, min(len(order), MOST_BANDS)).round().astype(int)]
    with panels(len(shown), len(shown), size=(2.1, 1.6), sharex=True) as (figure, axes):
        for (row, column), ax in np.ndenumerate(axes):
            if column > row:
                ax.remove()
                continue
            pair = (slice(None), shown[row], shown[column])
            ax.errorbar(selection.ell, data[pair], errors[pair], fmt=".", ms=3, lw=0.6, color=GREY)
            for label, (curve, colour) in curves.items():
                ax.plot(selection.ell, as_matrices(curve)[pair], color=colour, lw=0.9, label=label)
            # Wide beams leave huge errors at high ℓ, which would hide the rest.
            fitted, error = as_matrices(posterior.fitted)[pair], np.quantile(errors[pair], 0.25)
            ax.set_ylim(min(fitted.min(), 0) - 3 * error, 1.3 * max(fitted.max(), 0) + 3 * error)
            freqs = [selection.bands[band].freq for band in (shown[column], shown[row])]
            ax.set_title("{:g} × {:g} GHz".format(*freqs))
        figure.supxlabel("multipole ℓ")
        figure.supylabel(r"$D_\ell^{BB}$ in µK$_\mathrm{CMB}^2$")
        figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="upper right", fontsize=11)
    return figure
