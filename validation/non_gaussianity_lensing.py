"""The bias that dust leaves in the quadratic estimators of CMB lensing (Hu & Okamoto 2002).

Dust is independent of the CMB, so all that it adds to the estimator's power, beyond the Gaussian
N0 that an analysis subtracts, is its own trispectrum. That is the estimator's power on a dust map,
less its power on twins with the same Fourier amplitudes.
"""

import math

import ducc0
import numpy as np
import study
import torch
from non_gaussianity_skies import CLOUDS, MODEL, TWINS, Measured, on_the_sky, twins
from scipy.fft import fft2, fftfreq, ifft2

import dustgen
from dustgen.maps import Flat
from dustgen.sky import cmb_spectra

PIXEL, BEAM = 3.0, 1.4
"""In arcmin."""
NOISE = {"T": 10.0, "E": 14.1, "B": 14.1}
"""In µK arcmin. This and the beam are those of the Simons Observatory's large telescope."""
TO_150 = 0.047
"""Dust at 150 GHz over that at 353 GHz, in µK_CMB, for β = 1.54 and T = 20 K."""
MULTIPOLES = (600, 3000)
EDGES = (100, 250, 450, 700, 1000)
"""Of the bins of L."""
SKY_FRACTION = 0.4
CONVERGENCE = {
    50: 21.08, 100: 15.97, 150: 11.80, 200: 9.021, 300: 5.840, 500: 3.030, 700: 1.837,
    1000: 1.054, 1500: 0.544, 2000: 0.337, 3000: 0.171,
}  # fmt: skip
"""10⁸ C_L^κκ, from CAMB with the cosmology of scripts/cmb_table.py."""


class Patch:
    """The Fourier plane of a periodic square. Its modes have the variance C_ℓ / area."""

    def __init__(self, side: int) -> None:
        self.side, self.pixel = side, math.radians(PIXEL / 60)
        self.area = (side * self.pixel) ** 2
        along = 2 * math.pi * fftfreq(side, self.pixel)
        self.vector = np.stack(np.meshgrid(along, along, indexing="ij"))  # (ℓy, ℓx)
        self.ell = np.hypot(*self.vector).clip(1)
        known, power = np.log(list(CONVERGENCE.items())).T
        self.kappa_power = 1e-8 * np.exp(np.interp(np.log(self.ell), known, power))

    def cmb_power(self, lensing: float) -> dict[str, np.ndarray]:
        spectra = cmb_spectra(self.ell, lensing=lensing)
        return {field: spectra[2 * field].numpy() for field in "TEB"}

    def gaussian(self, power: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return fft2(rng.normal(size=power.shape), norm="ortho") * np.sqrt(power / self.area)

    def teb(self, stokes: np.ndarray) -> dict[str, np.ndarray]:
        """The modes of T, E and B, from maps (..., 3, y, x) of T, Q and U."""
        maps = Flat((self.side, self.side)).to_eb(torch.tensor(stokes), "IQU").numpy()
        return dict(zip("TEB", np.moveaxis(fft2(maps, norm="forward"), -3, 0), strict=True))

    def lensed(self, modes: np.ndarray, kappa: np.ndarray) -> np.ndarray:
        """The complex map X(x + ∇φ), from the modes of X and of κ = −∇²φ / 2."""
        deflection = ifft2(2j * self.vector * kappa / self.ell**2, norm="forward").real
        pixels = np.indices(kappa.shape) + deflection / self.pixel
        points = 2 * math.pi / self.side * pixels.reshape(2, -1).T.copy()
        values = ducc0.nufft.u2nu(
            grid=modes, coord=points, forward=False, epsilon=1e-6, fft_order=True
        )
        return values.reshape(kappa.shape)


class Estimator:
    """The convergence κ from a pair of fields, "TT" or "EB".

    Lensing correlates modes with ℓ₁ + ℓ₂ = L, as ⟨X(ℓ₁) Y(ℓ₂)⟩ = f φ(L) / area, where

        f_TT = C^TT(ℓ₁) L·ℓ₁ + C^TT(ℓ₂) L·ℓ₂        f_EB = C^EE(ℓ₁) L·ℓ₁ sin 2(θ₁ − θ₂)

    With w the inverse power of the CMB and the noise, the estimate is

        φ(L) = area Σ f w₁ w₂ X(ℓ₁) Y(ℓ₂) / Σ f² w₁ w₂.

    Each f is a sum of terms u(L) a(ℓ₁) b(ℓ₂), so both sums are convolutions.
    """

    def __init__(self, pair: str, patch: Patch) -> None:
        self.pair, self.patch = pair, patch
        ell, cmb = patch.ell, patch.cmb_power(lensing=1)
        beam_squared = np.exp(-((ell * math.radians(BEAM / 60)) ** 2) / (8 * math.log(2)))
        is_used = (ell > MULTIPOLES[0]) & (ell < MULTIPOLES[1])
        noise = {field: math.radians(NOISE[field] / 60) ** 2 / beam_squared for field in pair}
        self.filters = [is_used / (cmb[field] + noise[field]) for field in pair]

        angle = 2 * np.arctan2(*patch.vector)
        sin, cos, one = np.sin(angle), np.cos(angle), np.ones_like(angle)
        self.terms = []
        for along in patch.vector:
            gradient = along * cmb[pair[0]]
            if pair == "TT":
                self.terms += [(along, gradient, one), (along, one, gradient)]
            else:
                self.terms += [(along, gradient * sin, cos), (along, -gradient * cos, sin)]

        response = self._sum(self.terms, *self.filters, squared=True).real / patch.area
        self.bin = np.digitize(ell, EDGES) - 1
        self.is_kept = (self.bin >= 0) & (self.bin < len(EDGES) - 1)
        self.scale = np.zeros_like(ell)
        self.scale[self.is_kept] = (ell**2 / 2)[self.is_kept] / response[self.is_kept]
        # Both orders of a pair of modes enter TT, and carry the same noise.
        n0 = (2 if pair == "TT" else 1) * ell**2 / 2 * self.scale
        # The Fisher information of each mode on the amplitude of C_L^κκ.
        self.information = self.is_kept * (patch.kappa_power / (patch.kappa_power + n0)) ** 2 / 2

    def _sum(self, terms: list, x: np.ndarray, y: np.ndarray, squared: bool = False) -> np.ndarray:
        """Σ f x(ℓ₁) y(ℓ₂) over ℓ₁ + ℓ₂ = L, or the same with f²."""
        total = 0
        for u, a, b in terms:
            if squared:
                total += u * self._sum(terms, a * x, b * y)
                continue
            first, second = (ifft2(modes, norm="forward") for modes in (a * x, b * y))
            total += u * fft2(first * second, norm="forward")
        return total

    def kappa(self, modes: dict[str, np.ndarray]) -> np.ndarray:
        x, y = (modes[field] * w for field, w in zip(self.pair, self.filters, strict=True))
        return self.scale * self._sum(self.terms, x, y)

    def amplitudes(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The cross power of two κ over the true C_L^κκ: in each bin of L, and last in all."""
        ratio = (first * second.conj()).real * self.patch.area / self.patch.kappa_power
        parts = [self.bin == index for index in range(len(EDGES) - 1)] + [self.is_kept]
        return np.array([np.average(ratio, weights=self.information * part) for part in parts])

    def survey_error(self) -> float:
        """The statistical error of the lensing amplitude on `SKY_FRACTION` of the sky."""
        return (self.information.sum() * 4 * math.pi * SKY_FRACTION / self.patch.area) ** -0.5


def normalisation(estimator: Estimator, count: int) -> Measured:
    """The estimate's cross power with the κ that lensed the CMB, over the power of that κ."""
    patch, rng = estimator.patch, np.random.default_rng(0)
    unlensed, spin = patch.cmb_power(lensing=0), np.exp(2j * np.arctan2(*patch.vector))
    ratios = []
    for _ in range(count):
        t, e, kappa = (
            patch.gaussian(power, rng)
            for power in (unlensed["T"], unlensed["E"], patch.kappa_power)
        )
        # Lensing one CMB by κ and by −κ cancels most of the estimator's noise.
        found = 0
        for sign in (1, -1):
            p = patch.lensed(e * spin, sign * kappa)
            stokes = np.stack([patch.lensed(t, sign * kappa).real, p.real, p.imag])
            found += sign / 2 * estimator.kappa(patch.teb(stokes))
        ratios.append(estimator.amplitudes(found, kappa) / estimator.amplitudes(kappa, kappa))
    return Measured.mean(np.array(ratios)[:, -1])


def dust_power(estimators: list[Estimator], dust: dustgen.Maps) -> np.ndarray:
    """The estimators' power on dust alone, in percent of C_L^κκ, (sky, estimator, bin)."""
    rows = []
    for stokes in dust.data[:, 0]:
        modes = estimators[0].patch.teb(TO_150 * stokes)
        kappas = [one.kappa(modes) for one in estimators]
        rows.append([one.amplitudes(x, x) for one, x in zip(estimators, kappas, strict=True)])
    return 100 * np.array(rows)


def run(table: study.Table, skies: dict[str, dustgen.Maps], examples: int) -> dict[str, Measured]:
    """Print the rows, and return the bias for each kind of dust, (estimator, bin)."""
    dust = on_the_sky(skies, PIXEL)
    patch = Patch(dust[CLOUDS].shape[0])
    estimators = [Estimator("TT", patch), Estimator("EB", patch)]
    # Twins against twins of their own are the null test.
    dust[TWINS] = twins(dust[CLOUDS][: len(dust[MODEL])], seed=0)
    bias = {}
    for name, maps in dust.items():
        n0 = dust_power(estimators, twins(maps, seed=1))
        bias[name] = Measured.mean(dust_power(estimators, maps) - n0)
    # The model also inherits the sampling error of its examples.
    inherited = bias[CLOUDS].error * math.sqrt(len(dust[CLOUDS]) / examples)
    bias[MODEL] = Measured(bias[MODEL].value, np.hypot(bias[MODEL].error, inherited))

    for index, estimator in enumerate(estimators):
        pair = estimator.pair
        found = normalisation(estimator, count=64)
        text = f"{pair}: response to a known lensing potential"
        table.check(text, "0.95 to 1.05", f"{found:.3f}", abs(found.value - 1) < 0.05)
        table.show(f"{pair}: error of the lensing amplitude, %", 100 * estimator.survey_error())
        total = {name: Measured(x.value[index, -1], x.error[index, -1]) for name, x in bias.items()}
        for name in (CLOUDS, MODEL):
            table.show(f"{pair}: bias of the lensing amplitude, %, {name}", f"{total[name]:.3f}")
        null = total[TWINS]
        text = f"{pair}: the same, {TWINS}"
        table.check(text, "0 within 3σ", f"{null:.3f}", abs(null.value) < 3 * null.error)
        ratio = total[MODEL].over(total[CLOUDS])
        text = f"{pair}: bias with {MODEL} over that with {CLOUDS}"
        table.check(text, "0.75 to 1.25", f"{ratio:.2f}", abs(ratio.value - 1) <= 0.25)
        by_bin = bias[MODEL].over(bias[CLOUDS])
        lowest = Measured(by_bin.value[index, 0], by_bin.error[index, 0])
        table.show(f"{pair}: the same at L = {EDGES[0]} to {EDGES[1]}", f"{lowest:.2f}")
    return bias
