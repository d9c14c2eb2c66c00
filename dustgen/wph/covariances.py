"""Scattering covariances (Cheng et al. 2024), octave by octave.

With z = x ⋆ ψ(j, t) the wavelet transform of a map, each octave j measures the means of |z|, |z|²
and |z|⁴. It then band-passes the map and the moduli |z| of all finer octaves to its own scales, and
takes the covariances of all those fields. docs/method.md has the formulas.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fft import rfft2

from dustgen.maps.fourier import irfft2, multiplicity
from dustgen.wph.bands import DiscTransform, Modes, band_rows, laid_out, nested_discs, pick
from dustgen.wph.fields import OctaveWeights
from dustgen.wph.harmonics import modulus_norms
from dustgen.wph.operation import uncompiled
from dustgen.wph.sums import gram
from dustgen.wph.transforms import convolve, resize, unfolded
from dustgen.wph.wavelets import (
    PEAK,
    Shape,
    bump,
    cosines,
    fast_side,
    frequencies,
    support,
    wavelets,
)

CACHE_VALUES = 2**20
"""A CPU filters only as many channels at once as give this many values, to stay in its cache."""
SECTORS = 8
"""The power of a modulus is split into this many directions, which measures filaments' lengths."""


class Octave(NamedTuple):
    """The statistics of one octave. The first axis of each is the batch.

    Attributes
    ----------
    norms
        (channel, direction, 3): the means of |z|, |z|² and |z|⁴.
    sectors
        (channel, finer octave, direction, sector): the power of each finer modulus in this band.
        None for the first octave.
    grams
        A covariance matrix for each group of channels. Its rows run over (channel, source,
        direction), where the sources are the map and then the moduli of each finer octave.
    bridge
        The same over all channels, with the directions summed; None if there is one group.
    """

    norms: Tensor
    sectors: Tensor | None
    grams: list[Tensor]
    bridge: Tensor | None


class _Wavelets(NamedTuple):
    """What makes the moduli of an octave.

    Attributes
    ----------
    grid
        The pixels on which the moduli are sampled.
    centres
        For each direction, the roll of the spectrum that moves its wavelet to the origin. Empty
        unless the grid is larger than the map.
    filters
        The wavelets in Fourier space, (direction, y, x).
    transform
        From moduli to the modes that the next octave needs; None for the last.
    """

    grid: Shape
    centres: list[Shape]
    filters: Tensor
    transform: DiscTransform | None


class _BandPass(NamedTuple):
    """The band-pass filters of an octave, as vectors over the modes of its disc (see `bands`).

    Attributes
    ----------
    box
        A box of modes that holds the disc.
    modes
        The disc.
    directions
        (direction, place): the filters for the map.
    radial
        (finer octave, 1, place): the isotropic filter for the moduli.
    sectors
        (place, sector): the angular windows that split the power of the moduli.
    """

    box: Shape
    modes: Modes
    directions: Tensor
    radial: Tensor
    sectors: Tensor


class Scattering:
    """The scattering covariances of maps of one shape.

    Parameters
    ----------
    shape
        (y, x) of the maps.
    octaves, L
        The octaves j, and the number of directions in a half turn.
    groups
        The sizes of consecutive groups of channels. All covariances are taken within a group.
    device, dtype
        Those of the maps.
    exact
        By default each octave is sampled on the smallest grid that holds its wavelets. That is
        quick, but aliases the moduli by a few percent. With `exact` all are on the map's own grid,
        and the band-passes leave out the Nyquist lines, whose direction is ambiguous.
    """

    def __init__(
        self,
        shape: Shape,
        octaves: range,
        L: int,
        groups: Sequence[int],
        device: torch.device,
        *,
        dtype: torch.dtype = torch.float32,
        exact: bool = False,
    ) -> None:
        self.shape = shape
        self.octaves = octaves
        self.L = L
        self.groups = list(groups)
        self.device = device
        self.dtype = dtype
        self.exact = exact

        discs = nested_discs(shape, octaves, device)
        self._places = discs[0].places(shape)
        self._bands = [self._make_band(j, disc) for j, disc in zip(octaves, discs, strict=True)]
        next_discs = zip(octaves, [*discs[1:], None], strict=True)
        self._wavelets = [self._make_wavelets(j, disc) for j, disc in next_discs]

    @uncompiled
    def __call__(self, half: Tensor, weights: OctaveWeights | None = None) -> list[Octave]:
        """Measure real maps from their `rfft2`, which has axes (batch, channel, y, x)."""
        height, width = map(min, self.shape, self._bands[0].box)
        spectrum = unfolded(half, self.shape, (height, width))
        linear = pick(half, self._places)[:, :, None]
        moduli = None  # Of all finer octaves: (batch, channel, octave, direction, place).

        results = []
        for j, band, psi in zip(self.octaves, self._bands, self._wavelets, strict=True):
            linear = linear[..., : band.directions.shape[-1]]
            band_weights = None if weights is None else weights(j, band.box)
            covariances = self._covariances(linear, moduli, band, band_weights)

            if j > 0:
                spectrum = resize(spectrum, psi.grid)
            grid_weights = None if weights is None else weights(j, psi.grid)
            norms, newest = _moduli(spectrum, psi, grid_weights)
            results.append(Octave(norms, *covariances))

            if moduli is not None and newest is not None:
                newest = torch.cat([moduli[..., : newest.shape[-1]], newest], 2)
            moduli = newest
        return results

    def _covariances(
        self, linear: Tensor, moduli: Tensor | None, band: _BandPass, weights: Tensor | None
    ) -> tuple[Tensor | None, list[Tensor], Tensor | None]:
        """The `sectors`, `grams` and `bridge` of an octave."""
        directions = band.directions
        if weights is not None:
            linear, directions = _weighted(linear, band, weights)
        if moduli is None:
            rows = (linear * directions)[:, :, None]
            sectors = None
        else:
            rows, sectors = band_rows(linear, directions, moduli, band.radial, band.sectors)

        # By Parseval's theorem, the dot product of two rows is the covariance of their fields.
        if len(self.groups) == 1:
            return sectors, [gram(rows.flatten(1, 3))], None
        grams = [gram(group.flatten(1, 3)) for group in rows.split(self.groups, 1)]
        return sectors, grams, gram(rows.sum(3).flatten(1, 2))

    def _grid(self, j: int) -> Shape:
        if self.exact:
            return self.shape
        return support((fast_side(self.shape[0]), fast_side(self.shape[1])), j)

    def _box(self, j: int) -> Shape:
        return self.shape if j == 0 else self._grid(j)

    def _make_wavelets(self, j: int, next_disc: Modes | None) -> _Wavelets:
        grid, box = self._grid(j), self._box(j)
        ky, kx = frequencies(self.shape, box, self.device)
        filters = wavelets(ky, kx, j, self.L, self.L)

        # The finest wavelets wrap around the Nyquist lines. To pad them to a quick size without
        # a tear, each is first moved to the origin, which leaves the modulus as it is.
        centres = []
        if box != grid:
            cycles_per_pixel = 0.8 * PEAK / (2 * math.pi)
            padded = []
            for t, wavelet in enumerate(filters):
                angle = t * math.pi / self.L
                y = round(cycles_per_pixel * self.shape[0] * math.sin(angle))
                x = round(cycles_per_pixel * self.shape[1] * math.cos(angle))
                centres.append((-y, -x))
                padded.append(resize(wavelet.roll((-y, -x), (0, 1)), grid))
            filters = torch.stack(padded)

        filters = _without_tails(filters).to(self.dtype.to_complex())
        transform = None if next_disc is None else DiscTransform(next_disc, grid)
        return _Wavelets(grid, centres, filters, transform)

    def _make_band(self, j: int, disc: Modes) -> _BandPass:
        height, width = self.shape
        box = self._box(j)
        ky = disc.y.double()[None] * (2 * math.pi / height)
        kx = disc.x.double()[None] * (2 * math.pi / width)

        # A mode of the half plane stands for its mirror image too.
        radial = bump(torch.hypot(ky, kx), j) * multiplicity(box[1], ky).sqrt()[disc.x]
        if self.exact:
            radial = radial * (2 * disc.y != -height) * (2 * disc.x != width)
        directions = radial * cosines(ky, kx, self.L, self.L) ** (2 * self.L - 2)
        finer = range(self.octaves.start, j)
        sectors = cosines(ky, kx, SECTORS, SECTORS if finer else 0) ** (4 * SECTORS)

        # The transforms are not normalised, so the filters divide by their numbers of pixels.
        pixels = [math.prod(self._grid(octave)) for octave in finer]
        radial = self._as_vector(radial)
        return _BandPass(
            box,
            disc,
            self._as_vector(directions) / (height * width),
            radial / radial.new_tensor(pixels)[:, None, None],
            self._as_vector(sectors).T.contiguous(),
        )

    def _as_vector(self, filters: Tensor) -> Tensor:
        """Filters (..., 1, mode), with each value twice: for a mode's real and imaginary part."""
        return _without_tails(filters).to(self.dtype).flatten(-2).repeat_interleave(2, -1)


def _moduli(
    spectrum: Tensor, psi: _Wavelets, weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The norms of an octave's moduli, and their vectors (batch, channel, 1, direction, place)."""
    at_once = max(1, CACHE_VALUES // (len(spectrum) * psi.filters.numel()))
    if spectrum.is_cpu and spectrum.shape[1] > at_once:
        parts = [_moduli(channels, psi, weights) for channels in spectrum.split(at_once, 1)]
        norms, vectors = zip(*parts, strict=True)
        return torch.cat(norms, 1), None if psi.transform is None else torch.cat(vectors, 1)

    if psi.centres:
        moved = [resize(spectrum.roll(centre, (-2, -1)), psi.grid) for centre in psi.centres]
        spectra = torch.stack(moved, 2)
    else:
        spectra = spectrum[:, :, None]
    moduli, means = modulus_norms(convolve(spectra, psi.filters), weights)
    if psi.transform is None:
        return means, None
    if weights is not None:
        # Centred first, or the mean would print the pattern of the weights on the field.
        moduli = (moduli - means[..., :1, None]) * weights.sqrt()
    return means, psi.transform(moduli)[:, :, None]


def _weighted(linear: Tensor, band: _BandPass, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors of band-passed maps times √weights, which spreads them over the whole box.

    The modes of the disc come first. The second result is the factor for each place that makes
    dot products into means over pixels.
    """
    plane = (band.box[0], band.box[1] // 2 + 1)
    inside = band.modes.places(band.box)
    is_outside = torch.ones(math.prod(plane), dtype=torch.bool, device=inside.device)
    is_outside.index_fill_(0, inside, False)
    places = torch.cat([inside, is_outside.nonzero()[:, 0]])

    columns = places % plane[1]
    factors = multiplicity(band.box[1], linear).sqrt()[columns].repeat_interleave(2)
    filters = band.directions / factors[: linear.shape[-1]]
    maps = irfft2(laid_out(linear * filters, inside, plane), s=band.box)
    return pick(rfft2(maps * weights.sqrt()), places), factors


def _without_tails(filters: Tensor) -> Tensor:
    """Products of the faint tails would be subnormal numbers, which are slow on a CPU."""
    return filters * (filters.abs() > 1e-5)
