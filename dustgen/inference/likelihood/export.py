"""BB spectra in SACC, the format of BBPower and of other likelihoods."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.inference.likelihood.data import Selection, pairs
from dustgen.inference.likelihood.fitter import Fitter
from dustgen.io import atomic_output, check_output
from dustgen.io.output import PathLike
from dustgen.sky.bands import RESPONSE_POWERS, Band

LINE_WIDTH = 1e-5
"""Of each line of a bandpass, over its frequency."""


def check_sacc(path: PathLike, overwrite: bool) -> list[Path]:
    """The files of the data, the noise and the fiducial model, if they can be written."""
    if not find_spec("sacc"):
        raise DustgenError("writing SACC needs an extra: pip install 'dustgen[sacc]'")
    path = check_output(path, overwrite, (".fits",))
    others = [path.with_stem(f"{path.stem}_{name}") for name in ("noise", "fiducial")]
    return [path, *(check_output(other, overwrite) for other in others)]


def write_sacc(fitter: Fitter, index: int, path: PathLike, overwrite: bool) -> list[Path]:
    """Write one realisation's spectra with their covariance, and its noise and best fit."""
    paths, selection = check_sacc(path, overwrite), fitter.selection
    powers = selection.powers[index]
    posterior, noise = fitter.posterior(powers), fitter.data(powers)[1]

    # SACC holds C_ℓ, in order of spectrum and then of bin.
    to_c_ell = 2 * np.pi / (selection.ell * (selection.ell + 1))[:, None]
    spectra = (posterior.data, noise, posterior.fitted)
    files = [_spectra(selection, one * to_c_ell) for one in spectra]
    order = np.arange(noise.size).reshape(noise.shape).T.ravel()
    scale = np.broadcast_to(to_c_ell, noise.shape).ravel()
    covariance = posterior.covariance.matrix() * np.outer(scale, scale)
    files[0].add_covariance(covariance[np.ix_(order, order)])
    for file, name in zip(files, paths, strict=True):
        with atomic_output(name, overwrite) as temporary:
            file.save_fits(str(temporary), overwrite=True)
    return paths


def _spectra(selection: Selection, spectra: np.ndarray) -> Any:
    """A Sacc of some C_ℓ (bin, pair), with a tracer for each band and windows at every ℓ."""
    import sacc

    file, powers = sacc.Sacc(), selection.powers
    shells = powers.multipoles
    ell = np.arange(np.ceil(shells.max()) + 1).astype(int)
    # BBPower sorts the tracers by name.
    digits = len(str(len(selection.bands)))
    names = [f"band{number + 1:0{digits}}" for number in range(len(selection.bands))]
    for name, band, beam in zip(names, selection.bands, powers.coupling.transfer, strict=True):
        nu, response = _bandpass(band)
        file.add_tracer(
            "NuMap",
            name,
            quantity="cmb_polarization",
            spin=2,
            nu=nu,
            bandpass=response,
            ell=ell,
            beam=np.interp(ell, shells, beam[-1]),
            nu_unit="GHz",
            map_unit="uK_CMB",
        )

    nearest, bins = np.rint(shells).astype(int), selection.ell
    for pair, (first, second) in enumerate(zip(*pairs(len(names)), strict=True)):
        weights = np.zeros((len(ell), len(bins)))
        np.add.at(weights, nearest, selection.windows[:, pair].T)
        window = sacc.BandpowerWindow(
            ell, weights * np.outer(ell * (ell + 1.0), 1 / (bins * (bins + 1)))
        )
        file.add_ell_cl("cl_bb", names[first], names[second], bins, spectra[:, pair], window=window)
    return file


def _bandpass(band: Band) -> tuple[np.ndarray, np.ndarray]:
    """A table of narrow lines, which integrates spectra of intensity as the band does."""
    nodes = np.array(band.nodes)
    areas = np.array(band.weights) * nodes ** (RESPONSE_POWERS[band.response] - 2)
    nu = np.outer(nodes, [1 - LINE_WIDTH, 1, 1 + LINE_WIDTH])
    response = np.outer(areas / nodes, [0, 1, 0])
    return nu.ravel(), response.ravel() / response.max()
