"""The noise in BB: smooth in ℓ, so that its own scatter does not weight the data."""

import numpy as np

from dustgen.errors import DustgenError
from dustgen.inference.likelihood.data import Selection, as_matrices, as_vectors
from dustgen.inference.likelihood.mode_counts import smoothed
from dustgen.stats.bandpowers import Workspace
from dustgen.stats.bandpowers.grids import Grid, pixel_areas


def expected_noise(selection: Selection, workspace: Workspace) -> np.ndarray:
    """The bandpowers (bin, band) of the noise that the maps stated, or else of white noise."""
    powers, count = selection.powers, len(selection.bands)
    ell, geometry, model = powers.multipoles, powers.geometry, powers.noise_model
    spectra = np.ones((count, len(ell)))
    if model is not None:
        spectra = model.relative_power(ell, geometry.on_sphere)[:, -1] * model.rms[:, -1:] ** 2
    spectra = spectra * ell * (ell + 1) / (2 * np.pi * geometry.ell_per_k**2)

    # Pure B weights a pixel by W² + 4 |∇W|² / ℓ² + |ð²W|² / ℓ⁴, and so sees the shallow edges.
    squares = workspace.transform.derivative_squares()[: 3 if workspace.purify else 1]
    terms = np.array([selection.ell**0, 4 / selection.ell**2, 1 / selection.ell**4])[: len(squares)]
    even = even_depth(geometry) ** 2
    variance = np.ones(geometry.shape) if powers.depth is None else np.nan_to_num(powers.depth) ** 2
    factor = (squares @ variance.ravel()) @ terms / ((squares @ even.ravel()) @ terms)
    field = len(powers.names) - 1
    bandpowers = powers.coupling.of_noise(field, spectra)[:, selection.bins]
    return (bandpowers * factor * selection.to_cmb[:, None] ** 2).T


def even_depth(grid: Grid) -> np.ndarray:
    """The relative rms (y, x) of noise whose power is the same everywhere."""
    return np.broadcast_to((pixel_areas(grid) * grid.ell_per_k**2).clip(1e-9) ** -0.5, grid.shape)


def noise_level(
    selection: Selection, expected: np.ndarray, measured: np.ndarray | None
) -> np.ndarray:
    """The noise (bin, pair): the `expected` one, adjusted to any that was `measured` from splits.

    A stated spectrum is only rescaled, while a white one may bend. Bands have one correlation.
    """
    if measured is None:
        return as_vectors(expected[..., None] * np.eye(expected.shape[1]))
    matrices, ell = as_matrices(measured), selection.ell
    ratios = matrices.diagonal(0, 1, 2) / expected
    if not (np.median(ratios, 0) > 0).all():
        raise DustgenError("the splits of a band do not differ: r needs data with noise")
    degree = 3 if selection.powers.noise_model is None else 0
    modes = ell * np.diff(selection.edges)
    factors = np.transpose([smoothed(ratio, ell, degree, modes) for ratio in ratios.T])
    # Errors come from the low bins, where a stated spectrum may be far off.
    if degree == 0 and np.abs(np.log((ratios / factors)[:3].mean())) > 0.2:
        factors = np.transpose([smoothed(ratio, ell, 3, modes) for ratio in ratios.T])
    rms = np.sqrt(np.abs(expected) * factors)
    scale = rms[:, :, None] * rms[:, None]
    mean = np.average(matrices / scale, 0, modes)
    return as_vectors(scale * mean / np.sqrt(np.outer(mean.diagonal(), mean.diagonal())))
