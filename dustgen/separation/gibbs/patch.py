"""The data of one group of fields on a periodic grid."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.fft import next_fast_len
from torch import Generator, Tensor

from dustgen.errors import DustgenError
from dustgen.maps.domain import Domain
from dustgen.maps.flat_smoothing import beam_transfer
from dustgen.maps.geometry import Flat
from dustgen.separation.channels import Channels
from dustgen.separation.gibbs.bins import ring_edges, ring_profiles
from dustgen.separation.gibbs.noise import split_noise
from dustgen.separation.gibbs.smoothed_edges import smoothed_edges
from dustgen.separation.harmonic.grid import undo_eb, widths_in_pixels
from dustgen.separation.harmonic.likelihood import SpectrumBins
from dustgen.separation.harmonic.shells import Shells
from dustgen.separation.metropolis import normal

LEAST_SIDE = 8
LARGEST_POWER = 1e6
"""Bins are reported until undoing the finest beam multiplies D_ℓ by about this."""
PADDING_PIXELS, PADDING_BEAMS = 12, 3.0
"""Opposite edges of an open patch are kept this far apart, in pixels and in the widest FWHM."""


@dataclass(frozen=True)
class ObservedPatch:
    """Maps have axes (field, band, y, x), and are in units of `noise`.

    Attributes
    ----------
    values
        Smoothly filled where they are not `observed`.
    noise, colour, excess
        The `white` rms in µK_RJ, the `colour` and the `excess` from `split_noise`.
    beams
        Each band's FWHM beyond the finest, in pixels. Amplitudes are seen through the finest beam.
    left_out
        The pixels of the data, (y, x), that smoothing may have spoilt. They are not `observed`.
    bins
        How the bands see the sources once each mode is divided by its `colour`.
    profile
        For each shell: the rms of a source, over that of the first shell in its ring.
    ell_edges, band_power
        The multipoles that bound the rings, and D_ℓ for a source of unit variance in each.
    ramps
        (2, y, x): degrees along x and y from the centre of the map, running back in any padding.
    """

    values: Tensor
    observed: Tensor
    noise: Tensor
    colour: Tensor
    excess: Tensor
    fields: tuple[str, ...]
    domain: Domain
    beams: Tensor
    left_out: Tensor
    bins: SpectrumBins
    profile: Tensor
    ell_edges: Tensor
    band_power: Tensor
    ramps: Tensor

    @classmethod
    def of(
        cls, data: Channels, group: list[int], ell_edges: ArrayLike | None, random: Generator
    ) -> Self:
        """Of a `group` of fields, with the sources' spectra binned between some multipoles."""
        fwhm = data.beams()[:, group]
        pixel = data.maps.pixel_size
        if pixel is None:
            raise DustgenError("gibbs needs the size of a pixel: give --pixel-size")
        if not np.allclose(fwhm, fwhm[:, :1]):
            raise DustgenError("gibbs needs the two polarised fields of a band to have one beam")
        domain = _domain(data, fwhm.max() / pixel)
        geometry = Flat(domain.shape, pixel)
        shells = Shells.of(geometry, data.values.device)
        ell_per_k = geometry.ell_per_k
        left_out = smoothed_edges(data, group, domain.periodic)
        area = int((data.valid & ~left_out).sum())
        if area < LEAST_SIDE**2:
            raise DustgenError(
                f"{area} pixels lie clear of the edges that smoothing has blurred: "
                "give gibbs a larger patch, or the maps before smoothing"
            )

        given = data.values[:, group].transpose(0, 1)
        rms = data.noise.expand_as(data.values)[:, group].transpose(0, 1)
        rms = _placed(rms.where(given.isfinite() & ~left_out, torch.nan), domain)
        observed = rms.isfinite()
        power = _noise_power(data, group, shells.k * ell_per_k, domain)
        white, colour, excess, added = split_noise(rms, power)
        values = _placed(given, domain).where(observed, domain.embed(given))
        if added.any():
            values = values + added[:, None, None] * normal(values, random)

        edges = ring_edges(shells, domain, ell_edges, ell_per_k)
        ring = shells.ring_index(edges)
        profile, band_power = ring_profiles(shells.k, ring, fwhm.min() / pixel)
        beams = widths_in_pixels(data, fwhm.min(), fwhm[:, 0])
        transfer = profile[:, None] * beam_transfer(shells.k[:, None], beams) / colour
        return cls(
            values=values / white[:, None, None],
            observed=observed,
            noise=white,
            colour=colour,
            excess=excess,
            fields=tuple(data.maps.fields[i] for i in group),
            domain=domain,
            beams=beams,
            left_out=left_out,
            bins=SpectrumBins(shells, ring, transfer),
            profile=profile,
            ell_edges=edges * ell_per_k,
            band_power=band_power,
            ramps=_ramps(domain).to(values) * pixel / 60,
        )

    @property
    def shells(self) -> Shells:
        return self.bins.shells

    @property
    def missing(self) -> float:
        """The share of the weight of completed maps that the data do not supply."""
        return float(self.excess.mean())

    @property
    def templates(self) -> Tensor:
        """The maps, (template, y, x), whose levels have a flat prior: on a patch, a constant."""
        return torch.ones_like(self.ramps[:1])

    @property
    def reported_bins(self) -> int:
        """How many bins of the CMB's spectrum the beam and the pixels let through."""
        return int((self.band_power < LARGEST_POWER).sum())

    @property
    def measures_b(self) -> bool:
        """Whether the spectrum of B is free of what a mask would leak into it from E."""
        return True

    def whitened(self, matrices: Tensor) -> Tensor:
        """Matrices (..., shell, band, band) with each row and column divided by its `colour`.

        That takes the scatter of maps to that of whitened ones, and a precision the other way.
        """
        return matrices / (self.colour[:, :, None] * self.colour[:, None, :])

    def scatter(self, maps: Tensor) -> Tensor:
        """Of maps (..., field, band, y, x) once whitened, with E and B in place of Q and U."""
        eb = self.shells.geometry.to_eb(maps, self.fields, -4)
        return self.whitened(self.shells.scatter(eb))

    def apply(self, spread: Tensor, maps: Tensor) -> Tensor:
        """`Shells.apply` to maps (..., field, j, y, x). The matrices of Q and U act on E and B.

        No matrix couples E to B, so the sign of B, and with it the handedness, cancels.
        """
        geometry = self.shells.geometry
        applied = self.shells.apply(spread, geometry.to_eb(maps, self.fields, -4))
        return undo_eb(geometry, applied, self.fields, -4)

    def filtered(self, transfer: Tensor, maps: Tensor) -> Tensor:
        """Maps (..., band, y, x), with each band's modes times a `transfer`, (shell, band)."""
        return self.shells.geometry.filter(maps, transfer.T[:, self.shells.index])

    def smoothed(self, maps: Tensor) -> Tensor:
        """Maps (..., band, y, x) taken from the finest beam to each band's own."""
        return self.filtered(beam_transfer(self.shells.k[:, None], self.beams), maps)


def _domain(data: Channels, widest: float) -> Domain:
    """The valid pixels, with no more padding than beams of the `widest` FWHM in pixels need."""
    domain = Domain.of(data.maps, data.values.device)
    if min(domain.extent) < LEAST_SIDE or domain.area < LEAST_SIDE**2:
        raise DustgenError(
            f"{domain.area} pixels are good in every channel: "
            f"gibbs needs a patch of {LEAST_SIDE} × {LEAST_SIDE}"
        )
    if domain.periodic:
        return domain
    padding = min(max(PADDING_PIXELS, PADDING_BEAMS * widest), 2 * max(domain.extent))
    shape, box = [], []
    for side in domain.extent:
        padded = 2 * next_fast_len(math.ceil((side + padding) / 2))
        shape.append(padded)
        box.append(slice((padded - side) // 2, (padded + side) // 2))
    rows, columns = box
    valid = domain.valid.new_zeros(shape)
    valid[rows, columns] = domain.valid[domain.box]
    return Domain(valid, False, domain.source, (rows, columns))


def _noise_power(data: Channels, group: list[int], ell: Tensor, domain: Domain) -> Tensor:
    """The spectrum of the noise relative to its mean, (shell, band), averaged over the fields."""
    if not domain.periodic:
        # The mean of an open patch holds the noise of all larger scales.
        ell = ell.clamp(min=ell[1])
    power = torch.as_tensor(data.noise_power(ell.cpu().numpy())).to(ell)
    return power[:, group].mean(1).T


def _placed(maps: Tensor, domain: Domain) -> Tensor:
    """Maps (..., y, x) on the working grid, with NaN in the padding."""
    grid = maps.new_full((*maps.shape[:-2], *domain.shape), torch.nan)
    grid[(..., *domain.box)] = maps[(..., *domain.source)]
    return grid


def _ramps(domain: Domain) -> Tensor:
    """Pixels from the centre along x and y. They return smoothly, as a kink is not like the sky."""
    lines = []
    for length, box in zip(domain.shape, domain.box, strict=True):
        last = box.stop - box.start - 1
        place = (np.arange(length) - box.start) % length
        # Across the padding, t goes from 0 to 1.
        t = np.clip((place - last) / (length - last), 0, 1)
        smooth_step = t**3 * (6 * t**2 - 15 * t + 10)
        lines.append(place - last / 2 - length * smooth_step)
    y, x = lines
    return torch.tensor(np.stack(np.meshgrid(x, y)))
