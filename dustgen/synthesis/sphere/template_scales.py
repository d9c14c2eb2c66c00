"""What a template says about the sky, whatever the texture: its large scales, and their roughness.

Its local maps (log I, Q/I, U/I) are filled in its holes, and cut at the join.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from dustgen.synthesis.polarisation import LocalPolarisation
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.layers import LocalMaps, inpainted
from dustgen.synthesis.sphere.resolution import FWHM, Resolution, falling, find_resolution, gaussian
from dustgen.synthesis.sphere.template_maps import TemplateMaps

FADE = (0.65, 1.0)
"""Where the template gives way to the texture, in units of the join."""
REACH = 2.5
"""Local power is averaged under a Gaussian whose FWHM is this many wavelengths of the join."""
PEAK = 0.25
"""A pixel whose ln I exceeds that of the large scales by twice this is kept as a source."""


@dataclass(frozen=True)
class LargeScales:
    """Coefficients (band, field, ℓm) up to the join, of local maps and of scaled I, Q and U."""

    local: np.ndarray
    physical: np.ndarray


class TemplateScales:
    """The analysis of a template.

    Parameters
    ----------
    maps
        The template, matched to a model.
    band
        The transforms of one band of the new skies.
    given_lmax, highest
        The join, or None to find it; and the multipole up to which the new skies have full power.

    Attributes
    ----------
    is_kept
        Whether the template has each field.
    resolutions, joins
        Of the fields that it has, by their index; and the multipoles of all, (field, 1).
    low, coarse
        The transforms of a band up to the highest join, and up to thrice that.
    large, peaks
        The large scales, and the coefficients of the compact sources of the first band.
    """

    def __init__(
        self, maps: TemplateMaps, band: ChannelHarmonics, given_lmax: float | None, highest: int
    ) -> None:
        self.maps, self.band, self.lead = maps, band, maps.bands[0]
        self.is_kept = np.isin(range(band.count), maps.fields)
        self._is_log = maps.transform.stretches.is_log[self.lead] & self.is_kept
        self._known = np.isfinite(maps.scaled[0, maps.fields[0]])
        self._nside = math.isqrt(len(self._known) // 12)
        self._filled = self._local_maps()

        self.resolutions = found = self._resolutions(given_lmax, highest)
        top = max(one.join for one in found.values())
        self.joins = np.array([[found[f].join if f in found else top] for f in range(band.count)])
        self.low, self.coarse = replace(band, lmax=top), replace(band, lmax=min(band.lmax, 3 * top))
        self.large = self._analysed(self._filled)
        self.peaks, self._log_rms = self._compact_sources(), self._local_rms()

    def __str__(self) -> str:
        names, groups = self.maps.description.fields, dict[Resolution, list[str]]()
        for field, resolution in self.resolutions.items():
            groups.setdefault(replace(resolution, slope=0), []).append(names[field])
        kept = [
            f"{', '.join(own)} up to ℓ = {one.join} ({one.reason})" for one, own in groups.items()
        ]
        text = f"the template gives {', and '.join(kept)}"
        drawn = [name for name, is_kept in zip(names, self.is_kept, strict=True) if not is_kept]
        if drawn:
            text += f"; all scales of {', '.join(drawn)} are drawn"
        if not self._known.all():
            text += f"; the {1 - self._known.mean():.1%} of the sky that it lacks is drawn"
        return text

    def kept(self, harmonics: ChannelHarmonics) -> np.ndarray:
        """The window (field, ℓ) that leaves the large scales."""
        return falling(np.arange(harmonics.lmax + 1), *(share * self.joins for share in FADE))

    def last_octave(self) -> np.ndarray:
        """The window (field, ℓ) in which local power is measured."""
        ell, joins = np.arange(self.low.lmax + 1), self.joins
        return falling(ell, 0.65 * joins, joins) * (1 - falling(ell, 0.25 * joins, 0.6 * joins))

    def meaning(self, band: int) -> LocalMaps:
        """How the local maps of a band give its I, Q and U."""
        transform = self.maps.transform
        polarisation = transform.polarisation
        assert isinstance(polarisation, LocalPolarisation)
        ceiling, logarithm = polarisation.ceiling, polarisation.logarithm
        polarisation = replace(
            polarisation,
            ceiling=None if ceiling is None else ceiling[[band]].cpu(),
            logarithm=None if logarithm is None else logarithm[:, [band]].cpu(),
        )
        return LocalMaps(transform.stretches.table[band], polarisation)

    def log_strength(self, texture: np.ndarray) -> np.ndarray:
        """Scalar coefficients of ln strength, with which a texture has the template's local rms."""
        low = self.low
        octave = low.filtered(low.resized(texture, self.band), self.last_octave())
        variances = low.mean(low.to_grid(octave) ** 2)
        for pair in map(list, low.pairs):
            variances[pair] = variances[pair].mean()
        log_strength = self._log_rms.copy()
        log_strength[:, 0] -= math.sqrt(math.pi) * np.log(variances.clip(1e-20))
        return log_strength * self.is_kept[:, None]

    def with_holes_drawn(self, texture: np.ndarray) -> LargeScales:
        """In a hole, a texture (band, field, ℓm) adds what its continuation from the rim lacks."""
        if self._known.all():
            return self.large
        low, nside, lead = self.low, self._nside, self.lead
        log_strength = self.log_strength(texture[lead])
        strength = np.exp(replace(low, pairs=()).to_healpix(log_strength, nside))
        drawn = [low.to_healpix(low.resized(maps, self.band), nside) for maps in texture]
        filled = self._filled.copy()
        for row, band in enumerate(self.maps.bands):
            maps = strength * drawn[lead] + drawn[band] - drawn[lead]
            filled[row] += (maps - inpainted(maps, self._known, low.pairs)) * self.is_kept[:, None]
        return self._analysed(filled)

    def _local_maps(self) -> np.ndarray:
        """(band, field, pixel), smooth in the template's holes and 0 in the fields it lacks."""
        own, transform = self.maps.bands, self.maps.transform
        scaled = torch.ones(1, *transform.units.shape, 1, len(self._known))
        scaled[0, own, :, 0] = torch.from_numpy(self.maps.scaled).nan_to_num(1)
        local = transform.unmixed(scaled.to(transform.device))[0, own, :, 0].cpu().numpy()
        local[:, ~self.is_kept] = 0
        return np.stack([inpainted(maps, self._known, self.band.pairs) for maps in local])

    def _resolutions(self, given_lmax: float | None, highest: int) -> dict[int, Resolution]:
        """From the spectra of I, Q and U over their smooth level, to which all the sky counts."""
        harmonics = replace(self.band, lmax=int(2.5 * self._nside))
        broad = replace(self.band, lmax=min(harmonics.lmax, 48))
        beam = gaussian(np.arange(broad.lmax + 1), 0.08)
        level = broad.filtered(broad.from_healpix(self._filled[0], 0), beam)
        meaning = self.meaning(self.lead)
        slopes = meaning.slopes(broad.to_healpix(level, self._nside)[:, None])
        relative = meaning.physical(self._filled[0][:, None]) / slopes
        alm = harmonics.from_healpix(relative[:, 0], 1)
        averaging = math.radians(self.maps.averaging / 60) / FWHM
        window = gaussian(np.arange(harmonics.lmax + 1), averaging)

        resolutions, pair = {}, self.maps.transform.polarisation.pair
        for field in self.maps.fields:
            rows = pair if field in pair else (field,)
            spectrum = sum(harmonics.spectrum(alm[row], alm[row]) for row in rows) / window**2
            stated = self.maps.beams[:, rows].max()
            resolutions[field] = find_resolution(
                spectrum, self.maps.nside, stated, given_lmax, highest
            )
        return resolutions

    def _analysed(self, filled: np.ndarray) -> LargeScales:
        """The large scales of local maps on the template's pixels, without its beams."""
        low, local, physical = self.low, [], []
        found = [
            self.resolutions[f].sigma if f in self.resolutions else 0 for f in range(low.count)
        ]
        averaging = math.radians(self.maps.averaging / 60) / FWHM
        for row, band in enumerate(self.maps.bands):
            stated = np.radians(self.maps.beams[row] / 60) / FWHM
            sigmas = np.hypot(np.where(stated > 0, stated, found), averaging)
            beams = gaussian(np.arange(low.lmax + 1), sigmas[:, None]).clip(0.1)
            maps = self.meaning(band).physical(filled[row][:, None])[:, 0]
            local.append(low.filtered(low.from_healpix(filled[row]), 1 / beams))
            # Iterations would spread what the plane has beyond the join to the poles.
            physical.append(low.filtered(low.from_healpix(maps, 0), 1 / beams))
        return LargeScales(np.stack(local), np.stack(physical))

    def _under(self, window: np.ndarray) -> np.ndarray:
        """The first band's local maps through a filter, on the template's pixels."""
        return self.low.to_healpix(self.low.filtered(self.large.local[0], window), self._nside)

    def _compact_sources(self) -> np.ndarray:
        """The coefficients, up to thrice the join, of what the large scales miss of bright peaks.

        No texture has such peaks in the right places, and their flux would ring without them.
        """
        excess = self._filled[0] - self._under(self.kept(self.low))
        share = 1 - falling(excess, PEAK, 2 * PEAK) ** 2
        harmonics = replace(self.coarse, lmax=min(self.coarse.lmax, 4 * self._nside))
        alm = harmonics.from_healpix(excess * share * self._is_log[:, None], 0)
        window = falling(np.arange(harmonics.lmax + 1), harmonics.lmax / 2, harmonics.lmax)
        return self.coarse.resized(harmonics.filtered(alm, window), harmonics)

    def _local_rms(self) -> np.ndarray:
        """ln of the template's local rms in its last octave, as scalar coefficients."""
        low, known, joins = self.low, self._known, self.joins
        octave = self._under(self.last_octave())
        # The mean of |x| is not ruled by a compact source, as that of x² is.
        power = abs(octave) * math.sqrt(math.pi / 2)
        for pair in map(list, low.pairs):
            power[pair] = power[pair].mean(0)
        scalars, ell = replace(low, pairs=()), np.arange(low.lmax + 1)
        kernels = gaussian(ell, REACH * 2 * math.pi / FWHM / joins)

        def smoothed(maps: np.ndarray) -> np.ndarray:
            alm = scalars.from_healpix(np.where(known, maps, 0), 1)
            return scalars.to_healpix(scalars.filtered(alm, kernels), self._nside)

        local = smoothed(power) / smoothed(np.ones_like(power)).clip(1e-3)
        local = local.clip(0.1 * np.median(local[:, known], 1, keepdims=True) + 1e-20)
        log_rms = inpainted(np.log(local), known, ())

        # Dust is rougher on its clouds than between them. The last octave shows by how much it is
        # on the octave before, and the texture is then as much rougher on the last.
        before = falling(ell, 0.25 * joins, 0.45 * joins) * (1 - kernels)
        clouds = self._under(before)
        for row in np.flatnonzero(self._is_log):
            height, last = ((x[row] / local[row]).clip(-3, 3) for x in (clouds, clouds + octave))
            roughness = (power[row] / local[row])[known]
            slope = np.polyfit(height[known], roughness, 1)[0].clip(0, 0.5)
            log_rms[row] += slope * last - slope**2 * last[known].var()
        return scalars.from_healpix(log_rms, 1)
