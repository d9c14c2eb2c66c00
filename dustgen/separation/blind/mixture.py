"""What the blind methods work on: one field's bands at one resolution, and their noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from dustgen.errors import whole_number
from dustgen.maps.flat_smoothing import beam_transfer
from dustgen.separation.blind import cross_spectra
from dustgen.separation.blind.cells import Cells, cells_of
from dustgen.separation.blind.naming import identify
from dustgen.separation.blind.sources import BlindSource
from dustgen.separation.blind.starlet import starlet, starlet_filters
from dustgen.separation.harmonic.footprint import Footprint
from dustgen.separation.harmonic.shells import Shells
from dustgen.separation.harmonic.unmixing import unmixing
from dustgen.separation.smoothing_error import SmoothingError

LEAST_WEIGHT = 1e-5
"""No band counts for less than this, in amplitude, beside the best."""
REFIT_ROUNDS = 5


class SourceEstimate(NamedTuple):
    """The sources of one field.

    Attributes
    ----------
    maps
        (source, y, x).
    mixing
        (band, source), in units of each band's noise.
    weights
        (shell, source, band): what takes the modes of the bands to those of the sources.
    variance
        (source, band): what the noise of each band adds to a pixel of each source.
    variation
        (band, y, x): what changes of the spectra across the map add to the model of the bands.
    """

    maps: Tensor
    mixing: Tensor
    weights: Tensor
    variance: Tensor
    variation: Tensor | None = None
    converged: bool = True


class StarletSample(NamedTuple):
    """Starlet details and the rms of their noise, (band, coefficient), over each band's `level`.

    The levels make the noise equal between the bands, or a noisy band would outrank a faint source.
    """

    values: Tensor
    noise: Tensor
    level: Tensor


@dataclass(frozen=True)
class FieldMixture:
    """One field at the widest beam, on a periodic grid or the sphere: X = A S + N.

    Attributes
    ----------
    values
        (band, y, x), in units of `noise`.
    noise
        The rms of each band's noise before the beams were matched, in µK_RJ.
    noise_power
        (shell, band): the spectrum of that noise. It is 1 for white noise.
    beams
        The FWHM in pixels of each band's own beam.
    smoothing
        The FWHM in pixels of the Gaussian that brought each band to the widest beam.
    smoothing_error
        The error which that made on a sphere of too coarse pixels, or None.
    unsmoothed
        Makes `values` as they were before matching.
    """

    values: Tensor
    noise: Tensor
    noise_power: Tensor
    beams: Tensor
    smoothing: Tensor
    smoothing_error: SmoothingError | None
    footprint: Footprint
    sources: Sequence[BlindSource]
    unsmoothed: Callable[[], Tensor]

    @property
    def shells(self) -> Shells:
        return self.footprint.shells

    @property
    def cells(self) -> Cells:
        return cells_of(self.shells.geometry)

    @property
    def known(self) -> Tensor:
        """The known spectra, (band, source), in units of the noise."""
        return self.spectra()[:, ~self.free]

    @property
    def free(self) -> Tensor:
        """Which sources have a spectrum to be found."""
        return torch.tensor([not source.known for source in self.sources], device=self.noise.device)

    def spectra(self) -> Tensor:
        """The known or usual spectra, (band, source), over the noise; 0 for a nameless source."""
        columns = [0 * self.noise if s.spectrum is None else s.spectrum for s in self.sources]
        return torch.stack(columns, 1) / self.noise[:, None]

    @cached_property
    def matched_power(self) -> Tensor:
        """The spectrum of the noise in `values`, (shell, band)."""
        return self.noise_power * beam_transfer(self.shells.k[:, None], self.smoothing) ** 2

    @cached_property
    def masked_power(self) -> Tensor:
        """That spectrum under the window."""
        return self.footprint.tapered(self.matched_power.T).T

    @cached_property
    def floor(self) -> Tensor:
        """The least power that each band of `values` is taken to have."""
        return cross_spectra.noise_floor(self.values, self.matched_power, self.footprint)

    @cached_property
    def resolutions(self) -> dict[float, cross_spectra.CrossSpectra]:
        """The cross spectra at the widest beam and at some finer ones, by their FWHM in pixels."""
        widest = cross_spectra.cross_spectra(
            self.values, self.matched_power, float(self.smoothing.max()), self.footprint
        )
        if self.smoothing_error is not None:
            error = self.footprint.power(self.smoothing_error.values)
            widest = widest._replace(noise=widest.noise + error)
        found = {float(self.beams.max()): widest}
        for fwhm in cross_spectra.finer_beams(self.beams, self.footprint):
            found[fwhm] = cross_spectra.of_sharper_bands(
                self.unsmoothed(), self.noise_power, self.beams, fwhm, self.footprint
            )
        return found

    @property
    def widest_spectra(self) -> cross_spectra.CrossSpectra:
        """The cross spectra of `values`."""
        return next(iter(self.resolutions.values()))

    @cached_property
    def filled_scatter(self) -> Tensor:
        """The scatter of `values` without the window, as filters meet them."""
        return self.shells.scatter(self.values)

    def scales(self, asked: int | None) -> int:
        """The number of starlet scales. By default the coarsest has about 16 values a side."""
        most = int(math.log2(self.footprint.side / 4))
        return max(2, most - 2) if asked is None else whole_number("scales", asked, 1, most)

    def scale_noise(self, scales: int) -> Tensor:
        """The covariance of the noise between starlet scales at a pixel, (band, scale, scale)."""
        shells = self.shells
        filters = starlet_filters(shells.geometry, scales, self.values.device)
        in_a_mode = self.matched_power.T * shells.share / shells.modes
        variances = in_a_mode[:, shells.index] * shells.copies
        return torch.stack([filters * variance @ filters.T for variance in variances])

    def starlet_sample(self, scales: int) -> StarletSample:
        """Nearly independent starlet details: every 2^j-th of scale j, away from the edges.

        Each scale is divided by the rms of its second principal component, since what remains
        beside the brightest source is what limits the estimate of a spectrum.
        """
        scale_rms = self.scale_noise(scales).diagonal(0, 1, 2).sqrt()
        values, noises = [], []
        depth = self.footprint.relative_noise
        for j, detail in enumerate(starlet(self.values, scales, self.shells.geometry)[:-1]):
            inside = self.cells.thinned(self.footprint.inside(j), 2**j)
            sample = self.cells.thinned(detail / depth, 2**j)[:, inside]
            if sample.shape[1] <= len(sample):
                continue
            second_power = torch.linalg.eigvalsh(sample @ sample.T / sample.shape[1])[-2]
            size = second_power.clamp(min=scale_rms[:, j].max() ** 2).sqrt()
            values.append(sample / size)
            noises.append((scale_rms[:, j, None] / size).expand_as(sample))
        noise = torch.cat(noises, 1)
        level = noise.square().mean(1, keepdim=True).sqrt()
        return StarletSample(torch.cat(values, 1) / level, noise / level, level)

    def named(self, mixing: Tensor, sample: StarletSample) -> Tensor:
        """A mixing matrix of `values`, put in the order and the units of the sources."""
        level = sample.level
        noise = self.noise * level[:, 0]
        usual = self.spectra() / level
        return level * identify(mixing / level, sample.values, self.sources, usual, noise)

    def refitted(self, mixing: Tensor, free: Tensor) -> Tensor:
        """The mixing with its `free` columns moved to leave the least residual over all scales.

        Starlet details hardly show a faint source under a wide beam. This regresses the residual
        on the sources, which corrects the space that the columns span, but not how they divide it.
        """
        floor = (self.shells.modes[:, None] * self.floor).diag_embed()
        scatter = self.widest_spectra.scatter + floor
        mixing = mixing.clone()
        for _ in range(REFIT_ROUNDS):
            weights = self.least_noise_weights(mixing)
            band_by_source = scatter @ weights[:, free].mT
            source_by_source = (weights @ band_by_source).sum(0)
            residual_by_source = band_by_source.sum(0) - mixing @ source_by_source
            mixing[:, free] += torch.linalg.solve(source_by_source[free], residual_by_source.T).T
        return mixing

    def least_squares(self, mixing: Tensor) -> SourceEstimate:
        """The unbiased sources of least noise, (AᵀN⁻¹A)⁻¹AᵀN⁻¹ x in each mode."""
        weights = self.least_noise_weights(mixing)
        maps = self.shells.filtered(weights, self.values)
        return SourceEstimate(maps, mixing, weights, self.noise_through(weights))

    def sharper(self, mixing: Tensor, width: float) -> SourceEstimate:
        """`least_squares` of the unmatched bands, at the finest beam widened by `width` pixels."""
        k = self.shells.k[:, None]
        beyond_finest = (self.beams**2 - self.beams.min() ** 2).sqrt()
        transfer = beam_transfer(k, beyond_finest).clamp(min=LEAST_WEIGHT)
        whitening = transfer * (self.noise_power + self.floor).rsqrt()
        weights = _weighted_unmixing(mixing, whitening) / transfer[:, None]
        weights = weights * beam_transfer(k[..., None], width)
        maps = self.shells.filtered(weights, self.unsmoothed())
        variance = self.shells.over_modes(weights**2 * self.noise_power[:, None])
        return SourceEstimate(maps, mixing, weights, variance)

    def noise_through(self, weights: Tensor) -> Tensor:
        """The variance, (i, band), that each band's noise leaves in a pixel after some weights."""
        return self.shells.over_modes(weights**2 * self.matched_power[:, None])

    def residual(self, estimate: SourceEstimate) -> Tensor:
        """What the sources leave of the bands, (band, y, x)."""
        residual = self.values - torch.tensordot(estimate.mixing, estimate.maps, 1)
        return residual if estimate.variation is None else residual - estimate.variation

    def residual_noise(self, estimate: SourceEstimate) -> Tensor:
        """The covariance, (band, band), of a pixel's residuals if the sources describe the sky."""
        left = torch.ones_like(self.noise).diag() - estimate.mixing @ estimate.weights
        return self.shells.over_modes(left * self.matched_power[:, None] @ left.mT)

    def least_noise_weights(self, mixing: Tensor) -> Tensor:
        """(AᵀN⁻¹A)⁻¹AᵀN⁻¹, (shell, source, band)."""
        power = self.matched_power + self.floor
        if self.shells.geometry.on_sphere:
            # A mask shares the 1/f noise among the lowest multipoles, the mean included.
            power = self.masked_power + self.floor
        return _weighted_unmixing(mixing, power.rsqrt())


def _weighted_unmixing(mixing: Tensor, whitening: Tensor) -> Tensor:
    """The weights (shell, source, band), given 1 / rms of the noise in each shell and band."""
    whitening = (whitening / whitening.amax(1, keepdim=True)).clamp(min=LEAST_WEIGHT)
    return unmixing(whitening[..., None] * mixing) * whitening[:, None]
