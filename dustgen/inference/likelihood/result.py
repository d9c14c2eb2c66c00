"""The posterior on r, and its file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from scipy.special import chdtrc

from dustgen.display import card
from dustgen.errors import DustgenError
from dustgen.inference.likelihood.export import write_sacc
from dustgen.inference.likelihood.fitter import Fitter
from dustgen.io import atomic_output, check_output
from dustgen.io.output import HDF5_SUFFIXES, PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT, FORMAT_VERSION = "dustgen constraint", 1
LEAST_PTE = 1e-4
"""The model does not describe data whose χ² is less probable than this."""
FEWEST_DRAWS = 100


@dataclass(frozen=True, eq=False, repr=False)
class Constraint:
    """What `constrain` found. Every array has the realisation as its first axis.

    Attributes
    ----------
    samples
        The chains of each fitted parameter by name, (realisation, chain, draw).
    best
        The peak of the posterior, by name.
    chi2, dof
        Of the bandpowers about the best fit, and its degrees of freedom.
    rhat, effective_draws
        The split R-hat of r, and how many independent draws its chains are worth.
    provenance
        The settings, seed and version.
    """

    samples: dict[str, np.ndarray]
    best: dict[str, np.ndarray]
    chi2: np.ndarray
    dof: int
    rhat: np.ndarray
    effective_draws: np.ndarray
    fitter: Fitter
    provenance: dict[str, Any]

    def __len__(self) -> int:
        return len(self.chi2)

    def __repr__(self) -> str:
        value = f"r = {self.r.mean():.4f} ± {self.sigma.mean():.4f}"
        doubt = "" if self.describes_data.all() else ", but the model does not describe the data"
        return f"<Constraint of {len(self)}: {value}{doubt}>"

    def _repr_html_(self) -> str:
        from dustgen.separation.figures import plot_corner

        lines = self.summary().splitlines()
        lines = lines if len(self) <= 10 else [lines[0], *lines[-3:]]
        first = plot_corner({"r": self.samples["r"][0]})
        return card("Constraint", [("", line.strip()) for line in lines], first)

    @property
    def r(self) -> np.ndarray:
        """The posterior's median. It may be negative, which keeps it unbiased."""
        return np.median(self.samples["r"], (1, 2))

    @property
    def sigma(self) -> np.ndarray:
        """The posterior's standard deviation of r."""
        return self.samples["r"].std((1, 2))

    @property
    def pte(self) -> np.ndarray:
        """The probability of a larger χ², if the model is right."""
        return chdtrc(self.dof, self.chi2)

    @property
    def describes_data(self) -> np.ndarray:
        """Whether the fit is good enough for its r to be believed."""
        return self.pte > LEAST_PTE / len(self)

    def interval(self, probability: float = 0.6827, name: str = "r") -> np.ndarray:
        """The central interval of a parameter.

        Parameters
        ----------
        probability, name
            What it holds of the posterior, and the parameter.

        Returns
        -------
        ndarray
            (realisation, 2).
        """
        if name not in self.samples or not 0 < probability < 1:
            raise DustgenError(
                f"there is no interval of {probability} for {name}: give a probability between 0 "
                f"and 1, and one of {', '.join(self.samples)}"
            )
        return np.quantile(
            self.samples[name], [0.5 - probability / 2, 0.5 + probability / 2], (1, 2)
        ).T

    def upper_limit(self, probability: float = 0.95) -> np.ndarray:
        """The limit on r under the prior r ≥ 0.

        Parameters
        ----------
        probability
            That r is below it.

        Returns
        -------
        ndarray
            NaN where too few draws are positive.
        """
        positive = [draws[draws >= 0] for draws in self.samples["r"]]
        return np.array([np.quantile(x, probability) if len(x) >= 20 else np.nan for x in positive])

    def summary(self) -> str:
        """The result in a few lines: that of one realisation in full, or a line for each."""
        selection, simulations = self.fitter.selection, self.provenance["simulations"]
        source = (
            f"{simulations} simulations" if simulations else "Gaussian simulations of the survey"
        )
        lines = [
            f"BB of {len(selection.bands)} bands in {len(selection.ell)} bins from ℓ = "
            f"{selection.edges[0]:g} to {selection.edges[-1]:g}; covariance from {source}"
        ]
        if selection.powers.instrument is None:
            lines.append("no instrument was given, so each band counts as one frequency")
        if len(self) == 1:
            for name, draws in list(self.samples.items())[1:]:
                lines.append(f"  {name:26}{np.median(draws):10.4g} ± {draws.std():.2g}")
        for index, (low, high) in enumerate(self.interval()):
            lines.append(self._line(index, low, high))
        if len(self) > 1:
            lines.append(
                f"mean r = {self.r.mean():.5f} ± {self.r.std(ddof=1) / len(self) ** 0.5:.5f}, "
                f"scatter {self.r.std(ddof=1):.5f}, mean σ(r) {self.sigma.mean():.5f}"
            )
        if not self.describes_data.all():
            lines.append(
                "The model does not describe the data, so do not trust r: cut more of the Galaxy "
                "(--mask gal040), check the beams, bandpasses and units, or --free more parameters"
            )
        if self.effective_draws.min() < FEWEST_DRAWS:
            lines.append(
                f"The chains are worth only {self.effective_draws.min():.0f} independent draws of "
                "r: raise --draws, or fix parameters that the bands cannot tell"
            )
        return "\n".join(lines)

    def write(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the chains and their summary, to be read with h5py.

        Parameters
        ----------
        path
            An HDF5 file, with the datasets "r", "sigma", "interval" (68%), "upper_limit" (95%),
            "chi2", "dof", "pte", "rhat" and "effective_draws". The groups "samples" and "best" have
            one for each parameter. The attribute "provenance" is JSON.
        overwrite
            Whether to replace a file that exists.
        """
        check_output(path, overwrite, HDF5_SUFFIXES)
        arrays = {"interval": self.interval(), "upper_limit": self.upper_limit()}
        for name in ("r", "sigma", "chi2", "dof", "pte", "rhat", "effective_draws"):
            arrays[name] = getattr(self, name)
        arrays |= {f"samples/{name}": draws for name, draws in self.samples.items()}
        arrays |= {f"best/{name}": value for name, value in self.best.items()}
        with atomic_output(path, overwrite) as temporary, h5py.File(temporary, "w") as file:
            file.attrs.update(format=FORMAT, format_version=FORMAT_VERSION)
            file.attrs["provenance"] = json.dumps(self.provenance)
            file.update(arrays)

    def write_sacc(self, path: PathLike, index: int = 0, overwrite: bool = False) -> list[Path]:
        """Write the BB spectra that were fitted in SACC, as C_ℓ in µK_CMB². It needs `sacc`.

        Parameters
        ----------
        path
            A FITS file for the spectra, bandpasses, windows and covariance. The noise and the best
            fit, which BBPower takes too, go beside it as NAME_noise.fits and NAME_fiducial.fits.
        index, overwrite
            The realisation, and whether to replace files that exist.

        Returns
        -------
        list of Path
        """
        return write_sacc(self.fitter, index, path, overwrite)

    def plot_bandpowers(self, index: int = 0) -> "Figure":
        """Draw the spectra of realisation `index`, with the best fit and its parts."""
        from dustgen.inference.likelihood.figures import plot_bandpowers

        return plot_bandpowers(self.fitter, index)

    def plot_corner(self, index: int = 0) -> "Figure":
        """Draw the posterior of realisation `index`, for each pair of parameters."""
        from dustgen.separation.figures import plot_corner

        return plot_corner({name: draws[index] for name, draws in self.samples.items()})

    def _line(self, index: int, low: float, high: float) -> str:
        limit = self.upper_limit()[index]
        return (
            f"r = {self.r[index]:.5f} ± {self.sigma[index]:.5f}, 68% from {low:.5f} to {high:.5f}"
            + f", under {limit:.5f} at 95% if r ≥ 0" * bool(np.isfinite(limit))
            + f"; χ² = {self.chi2[index]:.0f} for {self.dof}, PTE {self.pte[index]:.2g}"
        )
