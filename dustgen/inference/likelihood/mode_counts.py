"""How much bandpowers scatter under a survey's weights and depth, from quick simulations.

Gaussian fields a and b with spectra D_a and D_b have Var(D_ab) = D_a D_b / ν. The number of modes ν
differs between the sky, which is even, and noise, which follows the hits. It does not depend on
the band, so a few dozen single fields give it: each pair of them is one simulation.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import toeplitz

from dustgen.inference.likelihood.data import Selection
from dustgen.maps import Flat
from dustgen.maps.polarisation import eb_to_qu
from dustgen.runtime import generator
from dustgen.sky.cmb import cmb_spectra
from dustgen.stats.bandpowers.grids import Grid
from dustgen.stats.bandpowers.workspace import Estimator, Workspace

FIELDS = 32
"""Of the sky, and as many of noise. That makes 500 to 1000 cross spectra of each kind."""
STREAM = 2101
LAGS = 3


@dataclass(frozen=True)
class ModeCounts:
    """The numbers of modes in each bin, (3, bin): of sky × sky, sky × noise and noise × noise.

    `correlation`, (bin, bin), is that between the bandpowers of one spectrum.
    """

    modes: np.ndarray
    correlation: np.ndarray


def simulated_counts(selection: Selection, workspace: Workspace) -> ModeCounts:
    """Those of the selected bins. They use a random stream of their own, and so never change."""
    powers, geometry = selection.powers, workspace.geometry
    ell = workspace.transform.multipoles
    estimator = Estimator(workspace, "QU", np.ones((1, 2, len(ell))))
    depth = 1.0 if powers.depth is None else np.nan_to_num(powers.depth).astype(np.float32)

    # The sky is the lensed CMB as the middle band sees it, and the noise is white.
    stream, multipoles = generator(STREAM), geometry.multipoles()
    cmb = cmb_spectra(multipoles)
    beam = powers.coupling.transfer[len(selection.bands) // 2, -1]
    beam = np.interp(multipoles, powers.multipoles, beam)
    amplitudes = np.sqrt([cmb["EE"].numpy(), cmb["BB"].numpy()]) * beam
    modes = []
    for index in range(2 * FIELDS):
        white = torch.randn(2, *geometry.shape, generator=stream).numpy()
        stokes = _coloured(white, amplitudes, geometry) if index < FIELDS else white * depth
        modes.append(workspace.modes(stokes[None], "QU")[0])
    spectra = estimator.decoupled(workspace.pseudo_spectra(np.array(modes)))[-1]

    sky, noise = slice(FIELDS), slice(FIELDS, None)
    autos = spectra.diagonal().T
    amplitude = np.sqrt(np.repeat([autos[sky].mean(0), autos[noise].mean(0)], FIELDS, 0))
    relative = spectra / (amplitude[:, None] * amplitude)
    above = np.triu_indices(FIELDS, 1)
    mixed = relative[sky, noise].reshape(FIELDS**2, -1)
    kinds = relative[sky, sky][above], mixed, relative[noise, noise][above]

    # The modes of the whole sky, times a smooth factor.
    whole = np.diff(selection.edges) * (2 * selection.ell + 1)
    factors = [smoothed((kind**2).mean(0) * whole, selection.ell, 3) for kind in kinds]
    return ModeCounts(whole / np.array(factors), bin_correlation(mixed, selection.edges))


def smoothed(
    values: np.ndarray, ell: np.ndarray, degree: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Positive values (bin,), fitted by the exponential of a polynomial in ln ℓ.

    Their errors are taken to be proportional to them, with these inverse variances.
    """
    weights = np.ones(len(ell)) if weights is None else weights
    basis = np.polynomial.polynomial.polyvander(
        np.log(ell / ell.mean()), min(degree, len(ell) // 2)
    )
    projection = basis @ np.linalg.solve(basis.T * weights @ basis, basis.T * weights)
    log = projection @ np.log(values.clip(1e-3 * np.median(np.abs(values))))
    # The mean of a logarithm is too low. Each step brings the mean of value / fit nearer 1.
    for _ in range(3):
        log += projection @ (values * np.exp(-log) - 1).clip(-1, 1)
    return np.exp(log)


def bin_correlation(residuals: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The correlation (bin, bin) of residuals (sample, bin), from the mean at each of a few lags.

    Two bins share the modes near their common edge, so it falls as their widths grow.
    """
    count = residuals.shape[1]
    scale = np.outer(*[np.diff(edges) ** -0.5] * 2)
    measured = np.corrcoef(residuals.T)
    by_lag = np.zeros(count)
    for lag in range(1, min(LAGS + 1, count)):
        by_lag[lag] = (
            measured.diagonal(lag) @ scale.diagonal(lag) / (scale.diagonal(lag) ** 2).sum()
        )
    values, vectors = np.linalg.eigh(np.eye(count) + toeplitz(by_lag) * scale)
    return vectors * values.clip(0.05) @ vectors.T


def _coloured(white: np.ndarray, amplitudes: np.ndarray, geometry: Grid) -> np.ndarray:
    """Q and U from two white maps, with E and B of some amplitudes (2, mode)."""
    amplitudes = (amplitudes / math.sqrt((amplitudes**2).mean())).astype(np.float32)
    if not isinstance(geometry, Flat):
        spin_two = replace(geometry, spin_two=True)
        return spin_two.to_pixels(spin_two.to_modes(white) * amplitudes)
    e, b = torch.tensor(geometry.to_pixels(geometry.to_modes(white) * amplitudes))
    return torch.stack(eb_to_qu(e, b)).numpy()
