"""Band-by-band covariances of wavelet moduli with each other and with the maps, and the norms of the moduli.

These are the phase harmonic moments S11, C01 and C00 with a second band-pass in place of shifts, which makes them
scattering covariances (Cheng et al. 2024). Each octave lives on the smallest grid that holds it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fft import irfft2

from dustgen.wph.fields import Weights
from dustgen.wph.harmonics import modulus, power_means
from dustgen.wph.sums import as_rows, gram
from dustgen.wph.transforms import convolve, half_transform, multiplicity, resize
from dustgen.wph.wavelets import PEAK, Shape, bump, cosines, fast_side, frequencies, support, wavelets

SECTORS = 8
"""The spectra of the moduli are taken in this many directions: their elongation measures the length of filaments."""


class Octave(NamedTuple):
    """What is measured at one octave. The first axis is the batch.

    Attributes
    ----------
    norms
        (channel, direction, 3): the means of |z|, |z|² and |z|⁴.
    sectors
        (channel, finer octave, direction, sector): the power of each finer modulus in this band.
    grams
        One matrix for each group of channels. Its rows run over (channel, source, direction), where the sources are
        the map in this band and then the moduli of each finer octave.
    bridge
        The same over all channels, with the directions summed; None if there is one group.
    """

    norms: Tensor
    sectors: Tensor | None
    grams: list[Tensor]
    bridge: Tensor | None


class _Filters(NamedTuple):
    grid: Shape
    box: Shape
    centres: list[Shape]
    wavelets: Tensor
    directions: Tensor
    band: Tensor
    sectors: Tensor
    share: Tensor


class Scattering:
    """The statistics for maps of one shape, whose channels fall in consecutive groups of some sizes."""

    def __init__(self, shape: Shape, octaves: range, L: int, groups: Sequence[int], device: torch.device) -> None:
        self.shape, self.octaves, self.groups = shape, octaves, list(groups)
        self._filters = [_make_filters(shape, octaves[0], j, L, device) for j in octaves]

    def __call__(self, spectrum: Tensor, weights: Weights | None = None) -> list[Octave]:
        """Measure real maps from their full spectra (batch, channel, y, x), which should be roughly white."""
        results, moduli = [], None
        for j, filters in zip(self.octaves, self._filters, strict=True):
            spectrum = spectrum if j == 0 else resize(spectrum, filters.grid)
            covariances = self._covariances(
                spectrum, moduli, filters, None if weights is None else weights(j, filters.box)
            )
            m = modulus(convolve(_centred(spectrum, filters), filters.wavelets))
            share = None if weights is None else weights(j, filters.grid)
            results.append(Octave(power_means(m, share), *covariances))
            if j + 1 in self.octaves:
                if share is not None:
                    m = (m - (m * share).mean((-2, -1), keepdim=True)) * share.sqrt()
                box = self._filters[len(results)].box
                finer = half_transform(m, box)[:, :, None]
                moduli = finer if moduli is None else torch.cat([resize(moduli, box, half=True), finer], 2)
        return results

    def _covariances(
        self, spectrum: Tensor, moduli: Tensor | None, filters: _Filters, share: Tensor | None
    ) -> tuple[Tensor | None, list[Tensor], Tensor | None]:
        half = spectrum[:, :, None, :, : filters.box[1] // 2 + 1]
        rows = as_rows(half) * filters.directions
        if share is not None:
            planes = torch.view_as_complex((rows / filters.share).unflatten(-1, (*half.shape[-2:], 2)))
            rows = as_rows(half_transform(irfft2(planes, s=filters.box) * share.sqrt())) * filters.share
        rows, sectors = rows[:, :, None], None
        if moduli is not None:
            banded = as_rows(moduli) * filters.band
            sectors = banded.square() @ filters.sectors
            rows = torch.cat([rows, banded], 2)
        if len(self.groups) == 1:
            return sectors, [gram(rows.flatten(1, 3))], None
        grams = [gram(group.flatten(1, 3)) for group in rows.split(self.groups, 1)]
        return sectors, grams, gram(rows.sum(3).flatten(1, 2))


def _centred(spectrum: Tensor, filters: _Filters) -> Tensor:
    """The spectrum on the octave's grid, for each direction.

    The finest wavelets wrap around the Nyquist lines. To pad them to a quick size without a tear, each is first moved
    to the origin, which leaves its modulus as it is.
    """
    if not filters.centres:
        return spectrum[:, :, None]
    return torch.stack([resize(spectrum.roll(centre, (-2, -1)), filters.grid) for centre in filters.centres], 2)


def _make_filters(shape: Shape, first: int, j: int, L: int, device: torch.device) -> _Filters:
    quick = (fast_side(shape[0]), fast_side(shape[1]))
    grid = support(quick, j)
    box = shape if j == 0 else grid
    ky, kx = frequencies(shape, box, device)
    psi, centres = wavelets(ky, kx, j, L, L), []
    if box != grid:
        turns = [(math.sin(t * math.pi / L), math.cos(t * math.pi / L)) for t in range(L)]
        cycles = 0.8 * PEAK / (2 * math.pi)
        centres = [(-round(cycles * shape[0] * y), -round(cycles * shape[1] * x)) for y, x in turns]
        psi = torch.stack([resize(f.roll(c, (0, 1)), grid) for f, c in zip(psi, centres, strict=True)])

    kx = kx[:, : box[1] // 2 + 1]
    radial = bump(torch.hypot(ky, kx), j)
    share = multiplicity(box[1], ky).sqrt().expand_as(radial)
    fan = cosines(ky, kx, SECTORS, SECTORS) ** (4 * SECTORS)

    def paired(planes: Tensor) -> Tensor:
        return planes.float().flatten(-2).repeat_interleave(2, -1)

    directions = paired(radial * share * cosines(ky, kx, L, L) ** (2 * L - 2))
    pixels = radial.new_tensor([math.prod(support(quick, finer)) for finer in range(first, j)])
    band, sectors = paired(_flushed(radial * share) / pixels[:, None, None, None]), paired(_flushed(fan)).T.contiguous()
    return _Filters(
        grid, box, centres, _flushed(psi).to(torch.complex64), _flushed(directions), band, sectors, paired(share)
    )


def _flushed(values: Tensor) -> Tensor:
    """Tails set to zero, before their products become subnormal numbers, which are slow on a CPU."""
    return values * (values.abs() > 1e-5)
