"""The bandpowers of a simulator's maps of the sphere."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.inference.measurement import bandpowers
from dustgen.inference.survey_maps import DEFAULT_CUT
from dustgen.inference.unmixing import spectral_parameters, unmixing_matrices
from dustgen.maps import Noise
from dustgen.maps.geometry import eb_names
from dustgen.sky.model import SkyModel
from dustgen.survey import SphereObserver

LOWEST = 30
"""The default bins start here, or at nside / 2 if that is lower."""


def band_matrices(
    data: Tensor, observer: SphereObserver, kinds: Sequence[str], ells: Any, mask: Any
) -> tuple[Tensor, np.ndarray]:
    """D_ℓ without beams, (n, kind, bin, band, band), and the multipoles of the bins.

    Pixels are weighted by their hits, within a mask that by default leaves out the Galactic plane.
    """
    template = observer.template
    assert template.healpix
    if ells is None:
        lowest, highest = min(LOWEST, template.healpix.nside / 2), 2 * template.healpix.nside
        ells = np.geomspace(lowest, highest, round(2 * math.log2(highest / lowest)) + 1).round()
    if mask is None:
        mask = DEFAULT_CUT if template.healpix.frame else "none"
    noise = Noise(1.0, depth=observer.pixels.depth).for_channels(*template.sizes[1:3])
    maps = template.replace(data=data.numpy(force=True), noise=noise)
    powers = bandpowers(maps, mask, ells, pixel_window=observer.with_window)
    matrices = np.stack([powers[kind] for kind in kinds], 1)
    return torch.from_numpy(matrices).movedim(-1, 2).to(data.device), powers.ell


def as_features(matrices: Tensor, kinds: Sequence[str]) -> Tensor:
    """Those matrices as (n, kind × pair × bin), with each pair of like fields only once."""
    columns = [
        matrices[:, place, :, i, j]
        for place, kind in enumerate(kinds)
        for i, j in itertools.product(range(matrices.shape[-1]), repeat=2)
        if i <= j or kind[0] != kind[1]
    ]
    return torch.cat(columns, 1)


def fitted_on_sphere(
    data: Tensor,
    observer: SphereObserver,
    model: SkyModel,
    kinds: Sequence[str],
    ells: Sequence[float] | None,
    mask: Any,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The components' spectra W D Wᵀ, from the bandpowers D, and the free spectral parameters."""
    fitted = checked_kinds(None, observer.fields)
    matrices, ell = band_matrices(data, observer, [*kinds, *fitted], ells, mask)
    assert observer.template.beams is not None
    beam = observer.pixels.beam(float(observer.template.beams.max()))[0, ell.round().astype(int)]
    matrices = matrices * matrices.new_tensor(beam**2)[:, None, None]

    noise = data.new_tensor(observer.noise.white[:, -1])
    noise = noise.where(noise > 0, 1.0)
    free = [name for name in model.free if name not in model.amplitudes]
    # Summed over bins in ln ℓ, D_ℓ is about the variance in a pixel.
    covariance = matrices[:, len(kinds) :].sum((1, 2)) * observer.pixels.grid.kept.sum()
    found = spectral_parameters(model, covariance, noise) if free else {}

    unmixing = unmixing_matrices(model, found, noise).to(matrices)[:, None, None]
    separated = unmixing @ matrices[:, : len(kinds)] @ unmixing.mT
    return as_features(separated, kinds), found


def checked_kinds(kinds: Sequence[str] | None, fields: Sequence[str]) -> Sequence[str]:
    """The spectra that are asked for, checked: by default EE and BB, or else TT."""
    names = ["T" if name == "I" else name for name in eb_names(fields)]
    if kinds is None or not len(kinds):
        kinds = [name + name for name in names if name != "T"] or ["TT"]
    if any(len(kind) != 2 or not set(kind) <= set(names) for kind in kinds):
        raise DustgenError(
            f"the spectra {kinds} were asked for: give a list of pairs of {', '.join(names)}"
        )
    return kinds
