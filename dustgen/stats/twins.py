"""Gaussian twins: skies with the spectra of given ones, and none of their other structure."""

import math

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from dustgen.errors import DustgenError
from dustgen.runtime import computation
from dustgen.stats.arguments import without_holes


@computation()
def gaussian_twins(skies: Tensor, generator: torch.Generator, *, spectra: str = "own") -> Tensor:
    """Skies with the same auto and cross spectra as these, and random phases.

    Parameters
    ----------
    skies
        Periodic maps (sky, ..., y, x) with no holes, such as `Maps.data`, or one map (y, x). Each
        map keeps its mean. The spectra between all the maps of a sky are kept, and so are those of
        E and B if the maps are Q and U.
    generator
        The random stream.
    spectra
        With "own", a twin keeps its sky's Fourier amplitudes, so it has exactly the same
        bandpowers. With "mean", each twin is a Gaussian draw from the mean spectra of all the
        skies, mode by mode, so its bandpowers have Gaussian sample variance.

    Returns
    -------
    Tensor
        Like `skies`.
    """
    if spectra not in ("own", "mean"):
        raise DustgenError(f"spectra is {spectra!r}: expected 'own' or 'mean'")
    skies = without_holes(skies)
    if not skies.numel() or not skies.isfinite().all():
        raise DustgenError("the skies are empty or not finite: give maps with no holes")
    shape = skies.shape[-2:]
    if min(shape) < 2:
        raise DustgenError(f"the maps have shape {tuple(shape)}: give flat maps, not HEALPix")
    maps = skies.reshape(len(skies) if skies.ndim > 2 else 1, -1, *shape)
    modes = rfft2(maps)

    def white_modes(count: int) -> Tensor:
        """Modes of unit variance, (sky, count, ky, kx), with the symmetry of a real map's."""
        size = (len(maps), count, *shape)
        noise = torch.randn(size, generator=generator, dtype=maps.dtype, device=generator.device)
        return rfft2(noise.to(maps.device)) / math.sqrt(math.prod(shape))

    if spectra == "own":
        # All the maps of a sky turn by the same phase, which keeps their cross spectra.
        twins = modes * white_modes(1).sgn()
    else:
        twins = torch.einsum("yxab,nbyx->nayx", _spectral_root(modes), white_modes(maps.shape[1]))
    twins[..., 0, 0] = modes[..., 0, 0]
    return irfft2(twins, s=shape).reshape(skies.shape)


def _spectral_root(modes: Tensor) -> Tensor:
    """R, (ky, kx, map, map), for which R R† is the mean of a a† over modes a (sky, map, ky, kx)."""
    covariance = torch.zeros((), dtype=torch.complex128, device=modes.device)
    for batch in modes.split(64):
        a = batch.to(torch.complex128).permute(2, 3, 1, 0)
        covariance = covariance + a @ a.mH / len(modes)
    # The root is taken of the correlation, so that maps in very different units keep their digits.
    rms = covariance.diagonal(dim1=-2, dim2=-1).real.sqrt().clamp_min(1e-150)[..., None]
    variances, axes = torch.linalg.eigh(covariance / rms / rms.mT)
    root = rms * (axes * variances.clamp_min(0).sqrt()[..., None, :]) @ axes.mH
    return root.to(modes.dtype)
