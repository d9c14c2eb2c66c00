"""Whole skies that keep the large scales of a template.

1. The texture beyond the join takes the strength that the template has locally, just before it.
2. That strength is corrected until the spectra of I, E and B join, from the faint sky to the plane.
3. The large scales of I, Q and U are put back to the template's.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from dustgen.errors import DustgenError
from dustgen.maps import Maps
from dustgen.runtime import Progress, generator, part_of
from dustgen.synthesis.fitting import Fit
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.example import OWN_TEXTURE
from dustgen.synthesis.sphere.field import FieldCoupling
from dustgen.synthesis.sphere.grids import Region
from dustgen.synthesis.sphere.joining import Join
from dustgen.synthesis.sphere.layers import restored, textured
from dustgen.synthesis.sphere.resolution import LEAST_JOIN, USUAL_SLOPE, gaussian
from dustgen.synthesis.sphere.sky import FIELD, SKY, SkySampler
from dustgen.synthesis.sphere.template_maps import template_maps
from dustgen.synthesis.sphere.template_scales import LargeScales, TemplateScales

PASSES, LOCAL_PASSES, STEP, GAINS = 5, 2, 0.65, (0.25, 1.6)
"""Each pass changes ln strength by STEP × ln of the ratio of the powers."""
ZONE_BEAM = math.radians(8)
"""The σ of the brightness that sets the zones. A lone cloud so counts with the sky around it."""
WEAKEST_POLARISATION = 0.5
"""Where E or B would need a lower gain than this, structure in I is made less polarised instead."""


@dataclass(frozen=True)
class _Strength:
    """Scalar coefficients of ln strength, (field, ℓm), and of κ in P/I ∝ I^−κ, (1, ℓm)."""

    coupling: FieldCoupling
    logarithm: np.ndarray
    depolarisation: np.ndarray | None = None


class TemplateSampler(SkySampler):
    """What the skies of one model on one template have in common.

    Parameters
    ----------
    flat, settings, nside, footprint
        As for `SkySampler`. `settings.given_lmax` is the join, which is found if it is None.
    template
        One HEALPix sky in the frame of the new ones, with NaN where it is masked. It has the
        model's fields or I alone, in one of its bands or several.

    Attributes
    ----------
    description
        `Maps` with no realisations, which have the fields, bands and units of the new skies.
    scales
        The analysis of the template.
    """

    def __init__(
        self,
        flat: Fit,
        settings: ModelSettings,
        nside: int,
        footprint: Region | None,
        template: Maps,
    ) -> None:
        if settings.given_lmax is not None and settings.given_lmax < LEAST_JOIN:
            raise DustgenError(f"given_lmax is {settings.given_lmax:g}: give {LEAST_JOIN} or more")
        super().__init__(flat, settings, nside, footprint)
        maps = template_maps(template, flat.fitted.template, self.transform, self.highest)
        self.transform, self.description = maps.transform, maps.description
        (bands, fields), pair = self.transform.units.shape, self.transform.polarisation.pair
        starts = range(0, bands * fields, fields) if pair else ()
        pairs = tuple((start + pair[0], start + pair[1]) for start in starts)
        self.harmonics = ChannelHarmonics(self.harmonics.lmax, bands * fields, pairs)
        band = ChannelHarmonics(self.harmonics.lmax, fields, pairs[:1])
        self.scales = TemplateScales(maps, band, settings.given_lmax, self.highest)
        # A texture that was learnt from this very sky joins it in log I as it is.
        is_own = bool(template.provenance.get(OWN_TEXTURE))
        self._is_joined = self.scales.is_kept & (np.isin(range(fields), pair) | (not is_own))

    def draw(
        self, seed: int, number: int, progress: Progress | None = None
    ) -> tuple[np.ndarray, list[float]]:
        """The coefficients of one sky, and the mean loss of its tiles before and after."""
        texture, losses = self.texture.draw(seed, number, part_of(progress, 0, 1, 0.9))
        alm = self.with_texture(texture, generator(seed, number, SKY, FIELD))
        if progress:
            progress(1, 1)
        return alm, losses

    def with_texture(self, alm: np.ndarray, stream: torch.Generator) -> np.ndarray:
        """The coefficients of the sky that has one result of `SkyTexture.draw`."""
        scales = self.scales
        band, low, lead, own = scales.band, scales.low, scales.lead, scales.maps.bands
        mixing = self.model.transform.mixing.inverse_matrix.cpu().numpy()
        texture = (mixing @ alm).reshape(-1, band.count, alm.shape[1])
        template = scales.with_holes_drawn(texture)
        drawn = self._drawn_large_scales(alm, stream)

        # What the template lacks is the texture's own, so there amplitudes add and not powers.
        kept, is_kept = scales.kept(band), scales.is_kept[:, None]
        beyond = np.where(is_kept, np.sqrt(1 - kept**2), 1 - kept)
        large = low.filtered(np.where(is_kept, template.local[0], drawn[lead]), scales.kept(low))
        small = band.filtered(texture[lead], beyond)
        strength = self._joined(large, small, scales.log_strength(texture[lead]), template)
        first, first_large = self._layered(large, small, strength, band)

        # Other bands differ from that one by the template's steps, or else by the texture's.
        skies = np.empty_like(texture)
        for row in range(len(texture)):
            sky, level = first, first_large
            if row != lead:
                is_given = is_kept & (row in own)
                given = template.local[own.index(row) if row in own else 0] - template.local[0]
                step = np.where(is_given, given, drawn[row] - drawn[lead])
                level = level + self._on(band).to_grid(low.filtered(step, scales.kept(low)))
                window = np.where(is_given, beyond, 1 - kept)
                fine = band.to_grid(band.filtered(texture[row] - texture[lead], window))
                sky = first - first_large + level + fine
            if row in own:
                sky = self._restored(sky, template, own.index(row), band)
            skies[row] = band.from_grid(sky)
        return skies.reshape(self.harmonics.count, -1)

    def _on(self, harmonics: ChannelHarmonics) -> ChannelHarmonics:
        """Transforms between the large scales and the grid of other harmonics."""
        return replace(self.scales.low, grid_lmax=harmonics.lmax)

    def _drawn_large_scales(self, alm: np.ndarray, stream: torch.Generator) -> np.ndarray:
        """Of the model's own local maps, (band, field, ℓm), with their means."""
        low = self.scales.low
        own = replace(self.texture.harmonics, lmax=low.lmax)
        channels = own.to_grid(own.resized(alm, self.texture.harmonics))
        self._add_means(channels, stream, own)
        local = self.model.transform.mixing.inverse(
            torch.from_numpy(channels)[None].to(self.transform.device)
        )
        return np.stack([low.from_grid(maps) for maps in local[0].cpu().numpy()])

    def _layered(
        self, large: np.ndarray, small: np.ndarray, strength: _Strength, harmonics: ChannelHarmonics
    ) -> tuple[np.ndarray, np.ndarray]:
        """The local maps of the leading band on some grid, and their large scales."""
        scales, low = self.scales, self._on(harmonics)
        peaks = replace(scales.coarse, grid_lmax=harmonics.lmax).to_grid(scales.peaks)
        level = low.to_grid(large) + peaks
        factors = np.exp(replace(low, pairs=()).to_grid(strength.logarithm))
        sky = textured(level, factors, small, strength.coupling, harmonics)
        if strength.depolarisation is not None:
            scalar, field = replace(low, count=1, pairs=()), self.transform.polarisation.intensity
            assert field is not None
            pair = list(low.pairs[0])
            smooth = large[[field]]
            if scales.joins[pair[0]] < scales.joins[field]:
                smooth = scalar.filtered(smooth, scales.kept(scalar)[pair[0]])
            structure = (sky[field] - scalar.to_grid(smooth)[0]).clip(-1, 2)
            sky[pair] *= np.exp(-scalar.to_grid(strength.depolarisation) * structure)
        return sky, level

    def _coupling(self, large: np.ndarray) -> FieldCoupling:
        """The model's, between local maps in place of its standardised channels.

        Ridges follow the field as closely as the example's or the template's do, whichever is more.
        """
        coupling, transform, low = self.model.coupling, self.model.transform, self.scales.low
        field = transform.polarisation.intensity
        if coupling.intensity is None or field is None:
            return FieldCoupling(None, low.pairs)
        spread = float(transform.mixing.inverse_matrix[field, coupling.intensity])
        slope = coupling.depolarisation[0] / spread
        coupling = replace(coupling, intensity=field, pairs=low.pairs, depolarisation=(slope,))
        if not self.scales.is_kept[[field, *low.pairs[0]]].all():
            return coupling
        own = coupling.cosine(low.to_grid(large), low, self.scales.last_octave()[field])
        return replace(coupling, local_alignment=max(coupling.local_alignment, own))

    def _restored(
        self, sky: np.ndarray, template: LargeScales, row: int, harmonics: ChannelHarmonics
    ) -> np.ndarray:
        scales, wanted = self.scales, template.physical[row]
        meaning = scales.meaning(scales.maps.bands[row])
        return restored(
            sky, wanted, scales.joins[:, 0], scales.is_kept, meaning, self._on(harmonics)
        )

    def _joined(
        self, large: np.ndarray, small: np.ndarray, log_strength: np.ndarray, template: LargeScales
    ) -> _Strength:
        """`log_strength`, corrected until I, E and B have no step at the join."""
        scales = self.scales
        coarse, meaning = scales.coarse, scales.meaning(scales.lead)
        small, scalars = coarse.resized(small, scales.band), replace(self._on(coarse), pairs=())
        found = map(scales.resolutions.get, range(coarse.count))
        slopes = np.array([[one.slope if one else USUAL_SLOPE] for one in found])
        join = Join(coarse, scales.joins, slopes, self.highest, self._brightness(large))
        polarisation, pair = meaning.polarisation, list(meaning.polarisation.pair)
        can_depolarise = polarisation.has_fractions and polarisation.logarithm is None
        beyond = np.arange(coarse.lmax + 1) > scales.joins.max()

        log_gains = np.zeros((coarse.count, *coarse.grid), np.float32)
        result = _Strength(self._coupling(large), log_strength)
        for number in range(PASSES if pair or self._is_joined.any() else 0):
            sky, level = self._layered(large, small, result, coarse)
            maps = meaning.physical(self._restored(sky, template, 0, coarse))
            steps = join.zone_steps(maps)
            if pair and number < LOCAL_PASSES:
                # P = I p gains small scales from I as well, by more where p is high.
                steps[pair] = join.local_steps(maps, meaning.slopes(level))[pair]
            log_gains[self._is_joined] += STEP * steps[self._is_joined]
            kappa = None
            if can_depolarise:
                weakest = log_gains[pair].min(0, keepdims=True)
                kappa = (math.log(WEAKEST_POLARISATION) - weakest).clip(0, 1)
                kappa = replace(scalars, count=1).from_grid(kappa)
            result = _Strength(
                result.coupling.aligned(sky, coarse, beyond),
                log_strength + scalars.from_grid(log_gains.clip(*np.log(GAINS))),
                kappa,
            )
        return result

    def _brightness(self, large: np.ndarray) -> np.ndarray | None:
        """The template's smooth log I on the coarse grid, if it has one."""
        scales, polarisation = self.scales, self.transform.polarisation
        field = scales.maps.fields[0] if polarisation.intensity is None else polarisation.intensity
        if field in polarisation.pair or not scales.is_kept[field]:
            return None
        low = self._on(scales.coarse)
        return low.to_grid(low.filtered(large, gaussian(np.arange(low.lmax + 1), ZONE_BEAM)))[field]
