"""The rings of Fourier modes in which the spectra of the sources are sampled."""

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps.core import real_values
from dustgen.maps.domain import Domain
from dustgen.maps.noise import SIGMA_PER_FWHM
from dustgen.separation.harmonic.shells import Shells

USUAL_MODES, USUAL_RATIO = 30, 1.15
"""By default a ring has so many observed modes, and spans this ratio of wavenumbers, or more."""
LEAST_MODES = 8
OPEN_WIDTH = 2
"""A patch with edges mixes neighbouring wavenumbers, so its rings span this many fundamentals."""


def ring_edges(
    shells: Shells, domain: Domain, ell_edges: ArrayLike | None, ell_per_k: float
) -> Tensor:
    """The edges of the rings in k. Beyond a user's, they carry on as by default."""
    usual = _usual_edges(shells, domain)
    if ell_edges is None:
        return usual
    given = usual.new_tensor(real_values(ell_edges).ravel()) / ell_per_k
    if len(given) < 2 or not (given.diff() > 0).all():
        raise DustgenError(f"ell_edges is {ell_edges}: give two or more rising multipoles")

    # An outer bin that would be too small is merged with the user's first or last.
    if given[0] > usual[1]:
        below = usual[:-1][usual[1:] <= given[0]]
    else:
        below = usual[:1]
        given = given[1:]
    if given[-1] < usual[-2]:
        above = usual[1:][usual[:-1] >= given[-1]]
    else:
        above = usual[-1:]
        given = given[:-1]
    edges = torch.cat([below, given, above])

    for low, high in zip(edges[:-1], edges[1:], strict=True):
        modes = int(shells.modes[(shells.k > low) & (shells.k <= high)].sum())
        if modes < LEAST_MODES:
            raise DustgenError(
                f"the bin from ℓ = {low * ell_per_k:.0f} to {high * ell_per_k:.0f} holds {modes} "
                f"modes of these maps: give ell_edges with at least {LEAST_MODES} in each"
            )
    return edges


def _usual_edges(shells: Shells, domain: Domain) -> Tensor:
    """Rings that the observed pixels can tell apart, each with enough observed modes."""
    observed_share = domain.area / domain.valid.numel()
    edges = shells.ring_edges(round(USUAL_MODES / observed_share), USUAL_RATIO)
    if domain.periodic:
        return edges
    width = OPEN_WIDTH * 2 * math.pi / max(domain.extent)
    kept = [edges[0]]
    for edge in edges[1:-1]:
        if edge - kept[-1] >= width and edges[-1] - edge >= width:
            kept.append(edge)
    return torch.stack([*kept, edges[-1]])


def ring_profiles(
    k: Tensor, ring: Tensor, finest: float, window: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Rings in which D_ℓ is constant, seen through the finest beam and any pixel `window`.

    That beam's FWHM is in pixels. Returns the rms of each shell, whose wavenumbers are `k`, over
    that of the first in its `ring`; and each ring's D_ℓ when that first shell has unit variance.
    """
    k = k.clamp(min=k[1])
    # C_ℓ ∝ b_ℓ² / ℓ², in logarithms since the beam can underflow.
    log_rms = -k.log() - 0.5 * (k * finest * SIGMA_PER_FWHM) ** 2
    if window is not None:
        log_rms = log_rms + window.log()
    first = k.new_zeros(int(ring[-1]) + 1).scatter_reduce(
        0, ring, log_rms, "amax", include_self=False
    )
    profile = (log_rms - first[ring]).exp()
    band_power = (-2 * first).exp() / (2 * math.pi)
    return profile, band_power
