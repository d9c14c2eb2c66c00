"""How the texture follows the large-scale magnetic field, whose direction polarisation gives.

With t the small scales of the intensity's channel and p the large scales of Q/I + iU/I:

    t    →  t + Re(α ê* s)      filaments lie along the field; s has E = t and B = 0, and ê = p/|p|
    δp   →  δp + a p t          and are less polarised than their surroundings

Tiles draw a texture without these two effects, which then has no direction.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from dustgen.maps.fourier import wavenumbers
from dustgen.maps.polarisation import eb_to_qu
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics

WEAK = 0.05
"""Where |p|² is under this share of its mean, the field has no clear direction."""
WHITENING, FINEST = 1.0, 2.0
"""Ridges are t times this power of k, up to so many radians per pixel."""
MOST_ALIGNED, RESPONSE = 0.9, 1.2
"""The largest α, and about how fast ⟨cos 2θ⟩ grows with it."""


@dataclass(frozen=True)
class FieldCoupling:
    """α and a of an example.

    Attributes
    ----------
    intensity
        The channel of t, or None if there is none or no polarisation.
    pairs
        The polarised channels. The first pair is p.
    alignment, depolarisation
        α, and a for each pair. An imaginary part turns the effect, and so gives TB.
    local_alignment
        ⟨cos 2θ⟩ on the example's ridges, where θ is their angle to its field on all scales.
    """

    intensity: int | None
    pairs: tuple[tuple[int, int], ...]
    alignment: complex = 0
    depolarisation: tuple[complex, ...] = ()
    local_alignment: float = 0.0

    def measured(self, large: Tensor, small: Tensor) -> tuple["FieldCoupling", Tensor]:
        """The coupling in periodic channels (channel, y, x), and their small scales less a p t."""
        if self.intensity is None:
            return self, small
        t, small = small[self.intensity], small.clone()
        p = torch.complex(*large[list(self.pairs[0])])
        # For an isotropic t, ⟨s t⟩ after the change is α* ê ⟨t²⟩. Every octave counts alike.
        k = wavenumbers((t.shape[0], t.shape[1]), half=True, device=t.device).float()
        ridges = irfft2(rfft2(t) * k**WHITENING * (k < FINEST), s=t.shape)
        shear = torch.complex(*eb_to_qu(ridges, torch.zeros_like(t)))
        local = p + torch.complex(*small[list(self.pairs[0])])
        direction = _direction(p, p.abs().square().mean())
        alignment = _regression(shear, direction * ridges).conjugate()
        cosine = float((shear * local.conj()).sgn().real[ridges > ridges.std()].mean().nan_to_num())
        slopes = []
        for q, u in self.pairs:
            slopes.append(_regression(torch.complex(small[q], small[u]), p * t))
            small[q] -= (slopes[-1] * p * t).real
            small[u] -= (slopes[-1] * p * t).imag
        coupling = FieldCoupling(self.intensity, self.pairs, alignment, tuple(slopes), cosine)
        return coupling, small

    def cosine(self, sky: np.ndarray, harmonics: ChannelHarmonics, window: np.ndarray) -> float:
        """⟨cos 2θ⟩ on the ridges that a sky on the grid has under a window in ℓ."""
        assert self.intensity is not None
        scalar, ell = replace(harmonics, count=1, pairs=()), np.arange(harmonics.lmax + 1)
        alm = scalar.filtered(scalar.from_grid(sky[[self.intensity]]), ell**WHITENING * window)
        with_shear = replace(harmonics, count=3, pairs=((1, 2),))
        ridges, q, u = with_shear.to_grid(np.concatenate([alm, alm, 0 * alm]))
        first, second = self.pairs[0]
        cosines = np.cos(np.angle((q + 1j * u) * (sky[first] - 1j * sky[second])))
        on_ridges = ridges > np.sqrt(harmonics.mean(ridges**2))
        return float(harmonics.mean(cosines * on_ridges) / (harmonics.mean(on_ridges) + 1e-20))

    def aligned(
        self, sky: np.ndarray, harmonics: ChannelHarmonics, window: np.ndarray
    ) -> "FieldCoupling":
        """With α changed by what that `cosine` lacks of `local_alignment`.

        An example's ridges follow its small-scale field too, which a template may leave weak.
        """
        if self.intensity is None:
            return self
        lack = self.local_alignment - self.cosine(sky, harmonics, window)
        real = np.clip(self.alignment.real + lack / RESPONSE, -MOST_ALIGNED, MOST_ALIGNED)
        return replace(self, alignment=complex(real, self.alignment.imag))

    def applied(
        self,
        small: np.ndarray,
        p: np.ndarray,
        harmonics: ChannelHarmonics,
        strength: np.ndarray | None = None,
    ) -> np.ndarray:
        """The maps on the grid of a texture's coefficients, in a field p on that grid.

        Each channel is first multiplied by its `strength` on the grid, if there is one.
        """
        maps = harmonics.to_grid(small) if strength is None else _scaled(small, strength, harmonics)
        if self.intensity is None:
            return maps
        pure_e = np.stack([small[self.intensity], np.zeros_like(small[0])])
        q, u = ChannelHarmonics(harmonics.lmax, 2, ((0, 1),)).to_grid(pure_e)
        stress = np.complex64(self.alignment) * directions(p, harmonics).conj()
        t = maps[self.intensity]
        t += (stress.real * q - stress.imag * u) * (
            1 if strength is None else strength[self.intensity]
        )
        t /= np.sqrt(1 + abs(stress) ** 2 / 2)
        for (q_row, u_row), slope in zip(self.pairs, self.depolarisation, strict=True):
            change = np.complex64(slope) * p * t
            maps[q_row] += change.real
            maps[u_row] += change.imag
        return maps


def directions(p: np.ndarray, harmonics: ChannelHarmonics) -> np.ndarray:
    """ê on the grid, which fades to 0 where p does."""
    return _direction(p, np.float32(harmonics.mean(abs(p) ** 2)))


def _direction(p: Any, mean_power: Any) -> Any:
    return p / (abs(p) ** 2 + WEAK * mean_power + 1e-20) ** 0.5


def _scaled(alm: np.ndarray, strength: np.ndarray, harmonics: ChannelHarmonics) -> np.ndarray:
    """Maps times their strengths. Those in the places of Q and U are for the E and B parts."""
    maps, spin_two = harmonics.to_grid(alm), replace(harmonics, count=2, pairs=((0, 1),))
    for row in set(range(len(alm))).difference(*harmonics.pairs):
        maps[row] *= strength[row]
    for e, b in harmonics.pairs:
        of_e = spin_two.to_grid(np.stack([alm[e], np.zeros_like(alm[e])]))
        maps[[e, b]] = strength[e] * of_e + strength[b] * (maps[[e, b]] - of_e)
    return maps


def _regression(values: Tensor, on: Tensor) -> complex:
    return complex((values * on.conj()).mean() / (on.abs().square().mean() + 1e-20))
