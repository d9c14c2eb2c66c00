"""Four-point statistics: how the power at small scales varies from place to place."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from dustgen.maps.fourier import to_pixels
from dustgen.synthesis.covariance import shape_of
from dustgen.synthesis.setup import ChannelMaps, Setup
from dustgen.synthesis.statistics.base import LossWeights, Named, Statistic, Term
from dustgen.wph.harmonics import squared_modulus
from dustgen.wph.transforms import box_of, half_transform, unfolded
from dustgen.wph.wavelets import Shape, fast_side, frequencies

BANDS = ((3.0, 16.0), (10.0, 48.0))
"""The shortest and longest wavelength of each band, in resolution elements."""
LEAST_MODES = 6
"""An octave with fewer modes than this is left out."""


class _Band(NamedTuple):
    """What makes the local power of a band, and bins its modes.

    Attributes
    ----------
    gradient
        (map, y, x): the filter that whitens each map within the band, and takes ∂x + i∂y.
    turn
        e^(−2iφ) on the box of large-scale modes.
    octaves
        (mode, octave): the weights that average the modes of that box.
    """

    gradient: Tensor
    turn: Tensor
    octaves: Tensor


class LocalPower(Statistic):
    """The spectra of local auto and cross power, among I, E and B of the first band.

    With z = (∂x + i∂y) of a map within a broad band, Re(z_a z_b*) is the local power and z_a z_b
    its quadrupole. That is split, as Q and U are, into an even and an odd part. The spectra of the
    three are the trispectrum with two short sides, which is what biases the lensing of the CMB.

    "local_power.j" has axes (n, kind, pair of maps, octave). The kinds are the power of the three,
    and that of the sum and the difference of the first two.
    """

    name = "local_power"

    def __init__(self, setup: Setup, parameters: Named) -> None:
        super().__init__(setup, parameters)
        self._bands = cache(self._make_bands)
        self._maps = torch.tensor(setup.physical, device=self.device)
        self._pairs = torch.triu_indices(len(self._maps), len(self._maps)).T.tolist()

    def measure(self, channels: ChannelMaps) -> Named:
        values = {}
        half = channels.modes.index_select(1, self._maps)
        for j, band in self._bands(channels.shape).items():
            grid, box = shape_of(band.gradient), shape_of(band.turn)
            z = to_pixels(unfolded(half, channels.shape, grid) * band.gradient).unbind(1)
            power = torch.stack([(z[a] * z[b].conj()).real for a, b in self._pairs], 1)
            quadrupole = torch.stack([z[a] * z[b] for a, b in self._pairs], 1)
            if channels.weights:
                weights = channels.weights(2 * j + 2, grid)[:, 0]
                power, quadrupole = (_tapered(x, weights) for x in (power, quadrupole))

            power = unfolded(half_transform(power), grid, box)
            turned = box_of(quadrupole, box) * band.turn
            mirrored = turned.flip(-2, -1).roll((1, 1), (-2, -1)).conj()
            even, odd = (turned + mirrored) / 2, (turned - mirrored) / 2
            kinds = torch.stack([power, even, odd, power + even, power - even], 1)
            values[f"local_power.{j}"] = squared_modulus(kinds).flatten(-2) @ band.octaves
        return values

    def terms(self, mean: Named, shape: Shape, weights: LossWeights) -> dict[str, Term]:
        terms = {}
        for j, band in self._bands(shape).items():
            values = mean[f"local_power.{j}"]
            is_measured = band.octaves.any(0)
            share = weights.local_power * weights.decay**-j * is_measured / values.numel()
            terms[f"local_power.{j}"] = Term(values, share, is_power=True)
        return terms

    def _make_bands(self, shape: Shape) -> dict[int, _Band]:
        covariance, side = self.setup.covariance, self.setup.binning.side
        element = max(1, math.pi / self.setup.scales.high)
        amplitude = covariance.amplitude(shape)[self._maps].to(torch.complex64)
        bands = {}
        for j, (shortest, longest) in enumerate(BANDS):
            high, low = (2 * math.pi / (element * x) for x in (shortest, longest))
            if j and low < 4 * math.pi / side:
                break
            grid = _box(shape, high + low / 2)
            ky, kx = frequencies(shape, grid, self.device)
            k = torch.hypot(ky, kx).clamp_min(1e-9)
            rise = ((k / low).log2() + 0.5).clamp(0, 1) * (2 * (high / k).log2()).clamp(0, 1)
            # Every octave of the band has the same variance.
            level = unfolded(amplitude, shape, grid).real * math.prod(shape)
            gradient = torch.sin(math.pi / 2 * rise) * (kx + 1j * ky) / k**2 / level

            ky, kx = frequencies(shape, _box(shape, low), self.device)
            count = max(1, round(math.log2(low * side / (4 * math.pi))))
            octave = (low / torch.hypot(ky, kx)).log2().floor().flatten()
            members = (octave[:, None] == torch.arange(count, device=self.device)).float()
            modes = members.sum(0)
            octaves = members * (modes >= LEAST_MODES) * math.prod(shape) / modes.clamp_min(1)
            turn = torch.exp(-2j * torch.atan2(ky, kx))
            bands[j] = _Band(gradient.to(torch.complex64), turn.to(torch.complex64), octaves)
        return bands


def _box(shape: Shape, k: float) -> Shape:
    """A box of modes that reaches a wavenumber, and is quick to transform."""
    height, width = (min(side, fast_side(math.ceil(side * k / math.pi) + 2)) for side in shape)
    return height, width


def _tapered(x: Tensor, weights: Tensor) -> Tensor:
    """Centred first, or the mean would print the pattern of the weights on the field."""
    return (x - (x * weights).mean((-2, -1), keepdim=True)) * weights.sqrt()
