"""The four-point statistics by which dust biases the quadratic estimators of CMB lensing."""

import math

import scipy
import torch
from torch import Tensor
from torch.fft import irfft2, rfft2
from torch.nn.functional import adaptive_avg_pool2d

from dustgen.errors import DustgenError
from dustgen.maps.fourier import multiplicity
from dustgen.stats.arguments import as_weights, without_holes
from dustgen.stats.average import weighted_mean

LEGS = (3.6, 18.0)
ESTIMATE = (27.0, 135.0)
"""The wavelengths in pixels of the fields that are multiplied, and of the estimate."""


def four_point_excess(
    first: Tensor,
    second: Tensor | None = None,
    *,
    zoom: float = 1.0,
    weights: Tensor | None = None,
    draws: Tensor | None = None,
) -> Tensor:
    """The power of a lensing estimator, over its mean for the same sky with random phases.

    The TT estimate is ∇·(T ∇T) / L², and the EB estimate is ∇·(B ∇E) / L² with the weight
    sin 2(φ_B − φ_E). Both legs are multiplied by √k and kept at wavelengths of 3.6 to 18 pixels.
    The power of the estimate is summed over wavelengths of 27 to 135 pixels.

    Parameters
    ----------
    first, second
        T alone, or E and B, as maps (..., y, x) with no holes, in any unit.
    zoom
        A factor of 1 or more on all those wavelengths, for maps that do not resolve the shortest.
    weights, draws
        Pixel weights (y, x), which should vanish smoothly at edges and holes, and bootstrap
        weights, as for `average`.

    Returns
    -------
    Tensor
        ([draw,] ...). It is about 1 for a Gaussian field.
    """
    first = without_holes(first)
    sides = first.shape[-2:]
    if not 1 <= zoom < min(sides) / ESTIMATE[0]:
        raise DustgenError(
            f"the maps are {sides[0]}×{sides[1]} pixels and the zoom is {zoom:g}: the four-point "
            f"test needs a zoom of 1 or more, and sides of over {ESTIMATE[0]:g} pixels times that"
        )
    # This is the coarsest grid on which no product of legs is aliased into the estimate.
    shrinkage = (2 / LEGS[0] + 1 / ESTIMATE[0]) / zoom
    grid = [scipy.fft.next_fast_len(math.ceil(shrinkage * side), real=True) for side in sides]
    rows = torch.fft.fftfreq(grid[0], 1 / grid[0], device=first.device).round().long()
    columns = torch.arange(grid[1] // 2 + 1, device=first.device)
    ky, kx = torch.meshgrid(rows / sides[0], columns / sides[1], indexing="ij")  # Cycles per pixel.
    k, directions = torch.hypot(ky, kx), torch.stack([ky, kx])

    def between(shortest: float, longest: float) -> Tensor:
        return (k * zoom * shortest < 1) & (k * zoom * longest > 1)

    def leg(x: Tensor) -> Tensor:
        # Values near 1 have finite fourth powers.
        x = x - x[..., :1, :1]
        x = (x / x.abs().amax((-2, -1), keepdim=True)).float()
        modes = rfft2(x)[..., None, None, rows, : len(columns)]
        return modes * (k.sqrt() * between(*LEGS))

    # The legs have axes (..., direction, term, y, x). The estimate is Σ ∂_direction (a b) / L².
    a = b = leg(first)
    if second is not None:
        angle = 2 * torch.atan2(ky, kx)
        a = a * torch.stack([angle.cos(), angle.sin()])
        b = leg(without_holes(second)) * torch.stack([angle.sin(), -angle.cos()])
    weights = as_weights(weights, first.device)
    window = k.new_ones(grid)
    if weights is not None:
        window = adaptive_avg_pool2d(weights[None].float(), (grid[0], grid[1]))[0]
    a = irfft2(1j * directions[:, None] * a, s=grid) * window.sqrt()
    b = irfft2(b, s=grid) * window.sqrt()
    response = torch.where(between(*ESTIMATE), directions / k**2, 0)
    estimate = irfft2(1j * (response * rfft2((a * b).sum(-3))).sum(-3), s=grid)

    variance = weighted_mean(estimate**2, None, draws)
    excess = variance / _gaussian_variance(a, b, window, response)
    if draws is None:
        return excess

    def share(x: Tensor) -> Tensor:
        return weighted_mean(x.expand_as(estimate), None, draws) / x.mean((-2, -1))

    # A draw has its own part of the window, and its own power in each leg.
    powers = share(a.square().sum((-4, -3))) * share(b.square().sum((-4, -3)))
    return excess * share(window) ** 2 / (share(window**2) * powers)


def _gaussian_variance(a: Tensor, b: Tensor, window: Tensor, response: Tensor) -> Tensor:
    """The variance of the estimate for Gaussian legs with the spectra of these, each under √w.

    By Wick's theorem, the products a b and a′ b′ have the correlation ξ_aa′ ξ_bb′ + ξ_ab′ ξ_ba′.
    """
    grid, pixels = a.shape[-2:], a.shape[-2] * a.shape[-1]
    a, b = rfft2(a) / math.sqrt(pixels), rfft2(b) / math.sqrt(pixels)

    def xi(x: Tensor, y: Tensor) -> Tensor:
        """Correlation functions, (..., direction, direction′, term, term′, y, x)."""
        x, y = x[..., :, None, :, None, :, :], y[..., None, :, None, :, :, :]
        return irfft2(x * y.conj(), s=grid)

    # Each ξ holds the overlap of √w with itself at that lag. The product should hold that of w.
    of_root, of_window = irfft2(rfft2(torch.stack([window.sqrt(), window])).abs() ** 2, s=grid)
    overlap = pixels * of_window / of_root.clamp_min(of_root.max() / 4) ** 2
    spectra = rfft2((xi(a, a) * xi(b, b) + xi(a, b) * xi(b, a)).sum((-4, -3)) * overlap).real
    power = (response[:, None] * response * spectra).sum((-4, -3))
    return (power * multiplicity(grid[1], power)).sum((-2, -1)) / pixels
