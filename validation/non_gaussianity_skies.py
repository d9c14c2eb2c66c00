"""The dust of non_gaussianity.py: true clouds, a model's realisations, and their Gaussian twins."""

import math
from typing import NamedTuple

import numpy as np
import torch

import dustgen
from dustgen.maps import Flat
from dustgen.stats import gaussian_twins

CLOUDS, MODEL, TWINS = "true clouds", "dustgen", "Gaussian twins"
AMPLITUDE, SLOPE = 300.0, -0.54
"""Dust BB at 353 GHz, about as on the cleanest 70%: D_ℓ in µK_CMB² at ℓ = 80, and its slope."""


class Measured(NamedTuple):
    """A value and its standard error, or arrays of them."""

    value: float
    error: float

    @classmethod
    def mean(cls, samples: np.ndarray) -> "Measured":
        """Of independent samples along the first axis."""
        return cls(samples.mean(0), samples.std(0, ddof=1) / math.sqrt(len(samples)))

    def over(self, other: "Measured") -> "Measured":
        """The ratio to an independent measurement."""
        ratio = self.value / other.value
        return Measured(ratio, np.hypot(self.error, ratio * other.error) / abs(other.value))

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ± {self.error:{spec.lstrip('+')}}"


def twins(maps: dustgen.Maps, seed: int, spectra: str = "own") -> dustgen.Maps:
    data = gaussian_twins(maps.data, torch.Generator().manual_seed(seed), spectra=spectra)
    return maps.replace(data=data.numpy())


def on_the_sky(skies: dict[str, dustgen.Maps], pixel_size: float) -> dict[str, dustgen.Maps]:
    """Sets of I, Q, U at 353 GHz, on pixels of a size in arcmin, with Planck's spectrum.

    One isotropic filter serves every field of every sky. It takes the mean BB of the true clouds
    to D_ℓ = AMPLITUDE × (ℓ / 80)^SLOPE µK_CMB², so any other set keeps its errors.
    """
    grid = Flat(skies[CLOUDS].shape, pixel_size)
    side = grid.shape[0]
    rings = grid.rings(2 * math.pi / side * np.arange(0.5, side / math.sqrt(2)))
    ell = grid.multipoles().clamp_min(1)
    wanted = AMPLITUDE * (ell / 80) ** SLOPE * 2 * math.pi / (ell * (ell + 1))

    found = torch.zeros_like(ell)
    for block in skies[CLOUDS].blocks(64):
        b = grid.to_eb(torch.tensor(block.data[:, 0]), "IQU")[:, 2]
        found += grid.to_modes(b).abs().square().sum(0) / len(skies[CLOUDS]) / grid.ell_per_k**2
    transfer = rings.spread(rings.mean(found / wanted)).rsqrt()
    transfer[0] = 0

    def filtered(maps: dustgen.Maps) -> dustgen.Maps:
        data = np.concatenate(
            [grid.filter(torch.tensor(x.data), transfer) for x in maps.blocks(64)]
        )
        return dustgen.Maps(
            data, fields="IQU", freqs=[353], unit="uK_CMB", pixel_size=pixel_size, periodic=True
        )

    return {name: filtered(maps) for name, maps in skies.items()}


def polarisation(maps: dustgen.Maps) -> dustgen.Maps:
    """Q and U alone."""
    return dustgen.Maps(
        maps.data[:, :, 1:],
        fields="QU",
        freqs=maps.freqs,
        unit="uK_CMB",
        pixel_size=maps.pixel_size,
        periodic=True,
    )
