"""Power spectra of the channels and the derived maps."""

import math
from functools import cache
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from dustgen.maps.rings import Rings
from dustgen.stats.weighted import weighted_field
from dustgen.synthesis.covariance import SECTORS, octave_edges
from dustgen.synthesis.setup import ChannelMaps, Setup
from dustgen.synthesis.statistics.base import LossWeights, Named, Statistic, Term
from dustgen.wph.harmonics import squared_modulus
from dustgen.wph.transforms import half_transform
from dustgen.wph.wavelets import Shape

MOST_MODES = 32
"""A ring weighs as its number of modes does, up to this many."""


class _SpectrumGrid(NamedTuple):
    """The filters and bins of one shape.

    Attributes
    ----------
    whitening
        Takes `rfft2` to modes of unit power under the examples' smooth spectrum.
    colour
        That spectrum for I, E and B, over its mean in each octave.
    cells
        The bins of each tensor.
    """

    whitening: Tensor
    colour: Tensor
    cells: dict[str, Rings]


class PowerSpectra(Statistic):
    """Power over the smooth spectrum, in tensors (n, map, cell).

    "spectrum.rings" has narrow rings, and "spectrum.sectors" sectors of whole octaves. For I, E and
    B of the end bands, "spectrum.octaves" has plain bandpowers and "spectrum.cross" has TE, TB and
    EB in thirds of an octave.
    """

    name = "spectrum"

    def __init__(self, setup: Setup, parameters: Named) -> None:
        super().__init__(setup, parameters)
        self._grid = cache(self._make_grid)
        self._physical = torch.tensor(sum(setup.end_bands, []), device=self.device)

    def measure(self, channels: ChannelMaps) -> Named:
        grid = self._grid(channels.shape)
        white = self._white_modes(channels, grid)
        power = squared_modulus(white)
        products = {
            "spectrum.rings": power,
            "spectrum.sectors": power,
            "spectrum.octaves": power.index_select(1, self._physical) * grid.colour,
        }
        bands = white.index_select(1, self._physical).split(list(map(len, self.setup.end_bands)), 1)
        if pairs := [pair for band in bands for pair in combinations(band.unbind(1), 2)]:
            products["spectrum.cross"] = torch.stack([(a * b.conj()).real for a, b in pairs], 1)
        return {name: grid.cells[name].mean(x) for name, x in products.items()}

    def terms(self, mean: Named, shape: Shape, weights: LossWeights) -> dict[str, Term]:
        each_map = self.map_weights(weights)[:, None]
        map_weights: dict[str, Tensor | float] = {
            "spectrum.rings": weights.spectrum * each_map,
            "spectrum.sectors": weights.anisotropy * each_map,
            "spectrum.octaves": weights.spectrum * weights.physical / len(self.setup.physical),
        }
        terms = {
            name: Term(mean[name], weight * self._shares(name, shape), is_power=True)
            for name, weight in map_weights.items()
        }
        if "spectrum.cross" in mean:
            shares = self._shares("spectrum.cross", shape) / 3
            weight = weights.correlations * shares
            terms["spectrum.cross"] = Term(shares.new_ones(()), weight, is_power=False)
        return terms

    def _shares(self, name: str, shape: Shape) -> Tensor:
        """The share of each cell in a tensor's weight."""
        cells, scales = self._grid(shape).cells[name], self.setup.scales
        example_cells = self._grid(self.setup.shape).cells[name]
        modes = cells.modes.minimum(example_cells.modes).clamp_max(MOST_MODES)
        is_resolved = (cells.k > scales.low) & (cells.k < scales.high)
        modes = modes * (is_resolved & (modes >= cells.sectors))
        return modes / modes.sum().clamp_min(1)

    def _white_modes(self, channels: ChannelMaps, grid: _SpectrumGrid) -> Tensor:
        weights, rings = channels.weights, grid.cells["spectrum.rings"]
        if weights is None or weights.domain.whole:
            modes = channels.modes
        else:
            modes = half_transform(weighted_field(channels.with_derived, weights.domain))
        white = modes * grid.whitening
        if weights is None or weights.extra is None:
            return white

        # Weights would leak power between rings, so each ring is first given unit power.
        level = rings.spread(rings.mean(squared_modulus(white))).sqrt()
        flat = irfft2(white / level.clamp_min(1e-10), s=channels.shape, norm="ortho")
        extra = weights.extra / weights.extra[:, weights.domain.valid].mean(1)[:, None, None]
        return level * rfft2(flat * extra.sqrt()[:, None], norm="ortho")

    def _make_grid(self, shape: Shape) -> _SpectrumGrid:
        covariance, binning = self.setup.covariance, self.setup.binning
        window, amplitude = covariance.window(shape), covariance.amplitude(shape)
        window[0, 0] = 0

        def rings(per_octave: int, sectors: int = 1) -> Rings:
            return Rings(shape, octave_edges(binning.side, per_octave), self.device, sectors)

        octaves, smooth = rings(1), amplitude[self._physical].square()
        cells = {
            "spectrum.rings": rings(binning.rings_per_octave),
            "spectrum.sectors": rings(1, SECTORS),
            "spectrum.octaves": octaves,
            "spectrum.cross": rings(3),
        }
        whitening = (window / amplitude / math.sqrt(math.prod(shape))).to(torch.complex64)
        return _SpectrumGrid(whitening, smooth / octaves.spread(octaves.mean(smooth)), cells)
