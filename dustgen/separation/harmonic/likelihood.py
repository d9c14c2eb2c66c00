"""The likelihood of bands that mix isotropic Gaussian sources (Delabrouille et al. 2003).

The noise is white with unit variance. In each shell the bands have the covariance C = R Rᵀ + 1,
where the response R is the beams × the mixing matrix × the rms of each source. With n modes in the
shell, whose scatter is S = Σ x x†,

    −2 ln L = Σ_shells [n ln det C + tr(C⁻¹ S)].

Mixing matrices have axes (..., band, source) and columns of about unit length, rms have
(..., field, ring, source), and scatters have (..., field, shell, band, band).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dustgen.separation.harmonic.shells import Shells, ring_sums

POWER_FLOOR = 0.01
"""The scale of the weak prior that keeps the power of a source off zero, in units of the noise."""


@dataclass(frozen=True)
class SpectrumBins:
    """The rings in which each source has one rms, and how the bands see them.

    Attributes
    ----------
    ring
        For each shell. The mean of the maps is left out of every ring.
    transfer
        (shell, band): each band's beam over the rms of its noise, times the shape of the sources'
        spectrum within the ring.
    """

    shells: Shells
    ring: Tensor
    transfer: Tensor

    @property
    def modes(self) -> Tensor:
        """The number of modes in each ring."""
        return self.total(self.shells.modes, 0)

    def total(self, values: Tensor, axis: int) -> Tensor:
        """Sums along an axis of shells, over each ring."""
        return ring_sums(values, self.ring, axis)

    def response(self, mixing: Tensor, rms: Tensor) -> Tensor:
        """R, with axes (..., field, shell, band, source)."""
        seen = self.transfer[..., None] * mixing[..., None, None, :, :]
        return seen * rms[..., self.ring, None, :]


class SpectralLikelihood:
    """The likelihood at one mixing matrix and rms.

    Attributes
    ----------
    response, precision
        R, and C⁻¹ with axes (..., field, shell, band, band).
    cost
        −2 ln L of each ring, (..., field, ring). It is NaN where rounding has made C singular.
    """

    def __init__(self, bins: SpectrumBins, mixing: Tensor, rms: Tensor, scatter: Tensor) -> None:
        self.bins = bins
        self.rms = rms
        self.scatter = scatter
        self.response = bins.response(mixing, rms)

        identity = torch.eye(mixing.shape[-2], dtype=mixing.dtype, device=mixing.device)
        root, failed = torch.linalg.cholesky_ex(self.response @ self.response.mT + identity)
        inverse_root = torch.linalg.solve_triangular(root, identity, upper=False)
        self.precision = inverse_root.mT @ inverse_root

        log_determinant = 2 * root.diagonal(0, -2, -1).log().sum(-1)
        cost = bins.shells.modes * log_determinant + (self.precision * scatter).sum((-2, -1))
        self.cost = bins.total(cost.masked_fill(failed != 0, torch.nan), -1)

    def signal_modes(self) -> Tensor:
        """n rᵀC⁻¹r: the modes of each shell in which each source stands above all else."""
        share = (self.response * (self.precision @ self.response)).sum(-2)
        return self.bins.shells.modes[:, None] * share

    def gradient(self) -> Tensor:
        """Of the whole cost by the mixing matrix. By the response it is 2 (n − C⁻¹S) C⁻¹R."""
        bins = self.bins
        weighted = self.precision @ self.response
        expected = bins.shells.modes[:, None, None] * weighted
        found = self.precision @ (self.scatter @ weighted)
        response_per_mixing = bins.transfer[..., None] * self.rms[..., bins.ring, None, :]
        return 2 * (response_per_mixing * (expected - found))[..., 1:, :, :].sum((-4, -3))

    def fisher(self, slopes: Tensor) -> Tensor:
        """The information on parameters that move one mixing matrix by `slopes`, at fixed spectra.

        F_ij = Σ n [tr(R_iᵀ C⁻¹ R_j RᵀC⁻¹R) + tr(RᵀC⁻¹R_i RᵀC⁻¹R_j)], with R_i = ∂R/∂x_i.
        """
        bins = self.bins
        transfer = (bins.transfer * bins.shells.modes[:, None] ** 0.5)[1:, :, None]
        rms = self.rms[:, bins.ring[1:], None, :]
        response, precision = self.response[:, 1:], self.precision[:, 1:]
        weighted = precision @ response
        bands = transfer * precision * transfer.mT
        sources = rms.mT * (response.mT @ weighted) * rms
        mixed = transfer * weighted * rms
        # The information on the elements of the mixing matrix, which is summed over shells once.
        elements = torch.einsum("fsab,fsmn->ambn", bands, sources)
        elements += torch.einsum("fsan,fsbm->ambn", mixed, mixed)
        return slopes.flatten(1) @ elements.flatten(2).flatten(0, 1) @ slopes.flatten(1).T

    def better_rms(self) -> Tensor:
        """One fixed-point step (MacKay's) towards the likeliest spectra.

        The power of a source with the response r is multiplied by Σ rᵀC⁻¹S C⁻¹r / Σ n rᵀC⁻¹r.
        """
        weighted = self.precision @ self.response
        share = (self.response * weighted).sum(-2)
        expected = self.bins.total(self.bins.shells.modes[:, None] * share, -2)
        found = self.bins.total((self.scatter @ weighted * weighted).sum(-2), -2)
        return ((self.rms**2 * found + POWER_FLOOR) / (expected + 1)).sqrt()
