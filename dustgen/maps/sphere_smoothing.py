"""Gaussian smoothing of whole HEALPix maps, in spherical harmonics.

HEALPix has no exact quadrature, so the coefficients a solve Y a = map by least squares. That works
up to ℓ ≈ 2.4 nside. Beyond it the rings of the polar caps are too short to tell some harmonics
apart, and a map with power there cannot be smoothed exactly by any method.
"""

import math
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from dustgen.maps.geometry import Sphere
from dustgen.maps.grid import Healpix
from dustgen.maps.noise import SIGMA_PER_FWHM, gaussian_beam
from dustgen.maps.sphere_masks import HoleFiller, clearance, nside_of
from dustgen.solvers import Iterate, conjugate_gradients

NEGLIGIBLE = 1e-8
"""Multipoles at which the beam is weaker than this are left out."""
RESOLVED_PER_NSIDE = 2.3
"""Up to this many times nside, the least-squares fit converges in a few steps."""
RESOLVED_STEPS, UNRESOLVED_STEPS = 24, 2
"""The most steps of the fit, for the resolved multipoles and then for all. The last never converge.
Bright bands all take the same number, so that their errors keep the spectra of the sky."""
LEAKAGE, CONFUSION = 1e-3, 0.03
"""Roughly the most of an unresolved multipole's amplitude that ends at resolved ones, and at other
unresolved ones."""
REACH = 3.1
"""Under 10⁻³ of a Gaussian kernel lies beyond a straight edge that is this many σ away."""
WIDE = 2.0
"""A kernel is wide if its FWHM is this many pixels."""
NOISE_TOLERANCE, RELATIVE_TOLERANCE = 0.05, 1e-4
"""The rms error allowed: over the noise, or where that is unknown, over the smoothed map."""


class MaskedSphere:
    """Smoothing of maps that have the same `valid` pixels, (1, pixel)."""

    def __init__(self, valid: np.ndarray) -> None:
        self.valid = valid
        self.nside = nside_of(valid.size)
        self._distance, self._longest = np.zeros(valid.shape), 0.0

    @cached_property
    def _fill(self) -> HoleFiller:
        return HoleFiller(self.valid)

    def smooth(
        self, values: np.ndarray, fwhm: float, noise: float | None = None, with_error: bool = False
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """One map (1, 1, pixel), or Q and U (2, 1, pixel), smoothed by a FWHM in arcmin.

        A step at the rim of a hole would ring over the whole sphere, so holes are filled first.
        They are NaN in the result.

        Parameters
        ----------
        noise
            The rms of the noise in the result. The transform is refined until its error is well
            below.
        with_error
            Whether to estimate the error, which can take as long again.

        Returns
        -------
        smoothed, error
            `error` is that made on a map with the same power, other phases and the same holes. It
            is None where that would be far below the noise.
        """
        if not self.valid.any():
            return np.full(values.shape, np.nan), None
        values = self._filled(values.astype(float), fwhm)
        # In a bright map, even the multipoles that the beam removes leak more than the noise.
        is_bright = noise is not None and LEAKAGE * values.std() > noise
        smoother = _Smoother(self.nside, fwhm, 2 * (len(values) == 2), every_multipole=is_bright)
        smoothed, alm = smoother(values, noise)
        error = self._typical_error(smoother, fwhm, alm, noise) if with_error and noise else None
        return np.where(self.valid, smoothed, np.nan), error

    def variance(self, variance: np.ndarray, fwhm: float) -> np.ndarray:
        """The variance (field, 1, pixel) of the noise after `smooth`.

        `variance` is what each pixel would end with if all had its noise. The noise that fills a
        hole makes up for that which the hole lacks, to a few percent.
        """
        is_even = not np.ptp(variance[:, self.valid], axis=-1).any()
        if not is_even:
            # The square of a Gaussian kernel is a Gaussian that is narrower by √2.
            filled = self._fill(variance)[:, None]
            mean = _Smoother(self.nside, fwhm / 2**0.5, 0).roughly(filled)[:, 0]
            # The transform rings beside very noisy pixels, but a pixel keeps much of its own depth.
            variance = np.maximum(mean, 0.5 * variance)
        return np.where(self.valid, variance, np.nan)

    def unseen(self, fwhm: float) -> np.ndarray:
        """The share of each pixel's kernel that lies in holes, (1, pixel)."""
        if self.valid.all():
            return np.zeros(self.valid.shape)
        holes = ~self.valid[None] * 1.0
        share = _Smoother(self.nside, fwhm, 0).roughly(holes)[0]
        # Further from a hole, all that the transform gives is its ringing.
        reach = 1 + REACH * SIGMA_PER_FWHM * fwhm / Healpix(self.nside).pixel_size
        if reach > self._longest:
            self._distance, self._longest = clearance(self.valid, 2 * reach), 2 * reach
        return np.where(self._distance < reach, np.abs(share).clip(max=0.999), 0)

    def _filled(self, values: np.ndarray, fwhm: float) -> np.ndarray:
        """Maps whose holes carry on the means over a kernel, and not the noise of their rims."""
        if self.valid.all() or fwhm < WIDE * Healpix(self.nside).pixel_size:
            return self._fill(values)
        smoother = _Smoother(self.nside, fwhm, 0)
        # About a level of 0, the errors of the transform are small, and a constant stays exact.
        level = values[:, self.valid].mean(1)[:, None, None]
        sums = smoother.roughly(np.where(self.valid, values - level, 0)[:, None])[:, 0]
        means = level + sums / (1 - self.unseen(fwhm))
        return np.where(self.valid, values, self._fill(means))

    def _typical_error(
        self, smoother: "_Smoother", fwhm: float, alm: np.ndarray, noise: float
    ) -> np.ndarray | None:
        """The error made in smoothing the fine scales of a map, once their phases are turned.

        All maps get the same phases, so that the errors of bands keep their correlation.
        """
        modes = smoother.modes
        alm = alm / math.sqrt(self.valid.mean())
        unresolved = alm * (modes.shell > smoother.resolved.lmax)
        leaked = LEAKAGE * math.sqrt(_power(unresolved, modes))
        confused = CONFUSION * smoother.smoothed_rms(unresolved, modes)
        if leaked + confused < 0.2 * noise:
            return None
        # A kernel that the pixels barely sample has long tails, which reach into the holes.
        fine = unresolved if self.valid.all() else alm * (modes.shell > self.nside / 2)
        turned = fine * _fixed_phases(modes.lmax)
        values = modes.to_pixels(turned)
        found, _ = smoother(self._filled(values, fwhm), noise)
        return np.where(self.valid, found - smoother.smoothed(turned, values), 0)


class _Smoother:
    """The filter b_ℓ = exp(−(ℓ(ℓ + 1) − spin²) σ² / 2).

    What lies beyond ℓ = 3 nside is scaled by the last b_ℓ, so that a very narrow beam leaves a map
    as it is.
    """

    def __init__(self, nside: int, fwhm: float, spin: int, every_multipole: bool = False) -> None:
        ell = np.arange(3 * nside)
        window = gaussian_beam(fwhm, ell, spin)
        lmax = len(ell) - 1
        if not every_multipole:
            lmax = max(int((window > NEGLIGIBLE).sum()) - 1, 2)
        self.modes = Sphere(nside, lmax, spin_two=spin == 2)
        self.resolved = Sphere(nside, min(lmax, int(RESOLVED_PER_NSIDE * nside)), spin == 2)
        self.beyond = window[lmax]
        self.transfer = window[: lmax + 1] - self.beyond

    def __call__(self, values: np.ndarray, noise: float | None) -> tuple[np.ndarray, np.ndarray]:
        """The smoothed maps, and the coefficients of the maps as they came.

        The resolved multipoles are fitted first, so that none of their power ends in the others.
        """
        alm = self.resolved.to_modes(values)
        signal = self.smoothed_rms(alm, self.resolved)
        tolerance = NOISE_TOLERANCE * noise if noise else RELATIVE_TOLERANCE * signal
        alm = self._refined(values, alm, self.resolved, tolerance, RESOLVED_STEPS)
        if self.modes != self.resolved:
            start = np.zeros((len(values), len(self.modes.shell)), complex)
            start[:, self.modes.shell <= self.resolved.lmax] = alm
            alm = self._refined(values, start, self.modes, tolerance, UNRESOLVED_STEPS)
        return self.smoothed(alm, values), alm

    def roughly(self, values: np.ndarray) -> np.ndarray:
        """The maps smoothed by plain quadrature."""
        return self.smoothed(self.modes.to_modes(values), values)

    def smoothed(self, alm: np.ndarray, values: np.ndarray) -> np.ndarray:
        return self.modes.to_pixels(self.transfer[self.modes.shell] * alm) + self.beyond * values

    def smoothed_rms(self, alm: np.ndarray, modes: Sphere) -> float:
        return math.sqrt(_power(self.transfer[modes.shell] * alm, modes))

    def _refined(
        self, values: np.ndarray, alm: np.ndarray, modes: Sphere, tolerance: float, steps: int
    ) -> np.ndarray:
        """Coefficients improved by conjugate gradients, until the smoothed map hardly changes."""
        # In these real coordinates the normal equations YᵀY a = Yᵀ map are symmetric.
        scale = np.sqrt(modes.count)

        def as_real(coefficients: np.ndarray) -> Tensor:
            return torch.from_numpy((coefficients * scale).view(float))

        def as_alm(x: Tensor) -> np.ndarray:
            return x.numpy().view(complex) / scale

        def normal_matrix(x: Tensor) -> Tensor:
            return as_real(modes.to_modes(modes.to_pixels(as_alm(x))))

        def converged(now: Iterate) -> bool:
            return self.smoothed_rms(as_alm(now.residual), modes) <= tolerance

        residual = as_real(modes.to_modes(values - modes.to_pixels(alm)))
        fit = conjugate_gradients(
            normal_matrix, as_real(alm), residual, axes=2, steps=steps, converged=converged
        )
        # YᵀY is nearly 1, so the residual is nearly the step that is left.
        return as_alm(fit.x + fit.residual)


def _power(alm: np.ndarray, modes: Sphere) -> float:
    """The mean square of the maps that have some coefficients."""
    return float((modes.count * (alm.real**2 + alm.imag**2)).sum(-1).mean() / modes.shape[1])


@lru_cache(maxsize=2)
def _fixed_phases(lmax: int) -> np.ndarray:
    """A random factor of modulus 1 for each coefficient, the same for every call and any `lmax`."""
    columns = [np.random.default_rng(m).uniform(size=lmax + 1 - m) for m in range(lmax + 1)]
    # The coefficients of m = 0 are real, and can only change sign.
    columns[0] = np.round(columns[0]) / 2
    return np.exp(2j * np.pi * np.concatenate(columns))
