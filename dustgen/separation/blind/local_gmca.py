"""Local GMCA (Bobin et al. 2013): a mixing matrix for each scale and place.

Local mixing matrices have axes (row, column, band, source), over the `Cells` of the map.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.runtime import Progress
from dustgen.separation.blind.cells import Cells
from dustgen.separation.blind.fields import separate_fields
from dustgen.separation.blind.mixture import FieldMixture, SourceEstimate
from dustgen.separation.blind.sources import SourceSettings
from dustgen.separation.blind.sparsity import regressed, sparsest_mixing, sparsify
from dustgen.separation.blind.starlet import starlet, starlet_in_shells
from dustgen.separation.channels import Channels
from dustgen.separation.harmonic.unmixing import unmixing
from dustgen.separation.result import Separation

CELL = 8
"""The side of the smallest patch, in independent coefficients of a scale."""
LEVELS = 3
"""The number of sizes of patch. Each is twice the last."""
LOCAL_ROUNDS = 4
SIGNIFICANT = 40.0
"""The gain in 2 ln L for which a patch gets its own spectrum. Less is mostly chance."""
SCORE_STRIDE = 4
"""Mixing matrices are compared on every so many pixels along each axis."""


@dataclass(frozen=True)
class LocalGmcaSettings(SourceSettings):
    """The options of `lgmca`, besides those that choose the sources.

    Parameters
    ----------
    scales
        The number of starlet scales.
    """

    task = "lgmca"

    scales: int | None = None


def local_gmca(
    data: Channels, settings: LocalGmcaSettings, *, seed: int, progress: Progress | None
) -> Separation:
    """GMCA on a quadtree at each scale. Patches split while that quietens the known sources."""
    solve = partial(_solve, scales=settings.scales)
    return separate_fields(data, settings.wanted(data), solve, extras=settings.sources is None)


def _solve(mixture: FieldMixture, scales: int | None) -> SourceEstimate:
    if not mixture.known.numel():
        raise DustgenError(
            "lgmca chooses its patches by the sources of known spectrum: include one, such as cmb"
        )
    scales = mixture.scales(scales)
    mixing = sparsest_mixing(mixture, scales)
    noise = mixture.scale_noise(scales)
    footprint, cells = mixture.footprint, mixture.cells
    domain = footprint.domain
    depth = footprint.relative_noise

    # Local matrices with the side of their cells in pixels. The first is the whole map's.
    candidates = [(mixing.expand(*cells.counts(domain.shape, CELL), -1, -1), CELL)]
    maps = mixture.values.new_zeros(mixing.shape[1], *domain.shape)
    model = torch.zeros_like(mixture.values)
    valid_cells = cells.thinned(domain.valid, CELL)
    valid_cells = valid_cells | ~valid_cells.any()
    sampled_weights = []
    for j, part in enumerate(starlet(mixture.values, scales, mixture.shells.geometry)):
        rms = noise[:, j, j, None].sqrt()
        rms = rms.clamp(min=1e-5 * rms.max())
        counted = part * (footprint.inside(j) / depth)
        # The smooth rest has too few modes for a fit of its own.
        if j < scales:
            values = cells.thinned(counted, 2**j) / rms[..., None]
            local = _local_mixing(cells, values, mixing / rms, mixture.free) * rms
            candidates.append((_in_pivot_units(local, mixing, mixture), CELL * 2**j))

        # Finer scales place the spectra more sharply, so their matrices compete here too.
        sample = cells.thinned(counted, SCORE_STRIDE)
        scores = [_score(mixture, *candidate, sample, rms) for candidate in candidates]
        scores[0] -= SIGNIFICANT * 4 ** (j + 1) / domain.area
        best, side = candidates[scores.index(min(scores))]
        # Interpolating the weights, like the mixing, keeps the response to known spectra.
        weights = unmixing(best / rms) / rms.T
        sources = cells.times(weights, side, part)
        maps += sources
        model += cells.times(best, side, sources)
        sampled = cells.at_pixels(weights.flatten(2), side // CELL, valid_cells.shape)
        sampled_weights.append(sampled[:, valid_cells].unflatten(0, weights.shape[2:]))

    weights = torch.stack(sampled_weights)
    variance = torch.einsum("isbp,bij,jsbp->sb", weights, noise, weights) / weights.shape[-1]
    variation = model - torch.einsum("bs,syx->byx", mixing, maps)
    mean_weights = starlet_in_shells(weights.mean(-1), mixture.shells)
    return SourceEstimate(maps, mixing, mean_weights, variance, variation)


def _score(mixture: FieldMixture, local: Tensor, side: int, sample: Tensor, rms: Tensor) -> float:
    """The sum of the log variances of the known sources and of the residual, at one scale.

    The `sample` is the thinned details, with zeros where they do not count.
    """
    cells, side, inside = mixture.cells, side // SCORE_STRIDE, sample[0] != 0
    sources = cells.times(unmixing(local / rms) / rms.T, side, sample)
    residual = (sample - cells.times(local, side, sources))[:, inside] / rms
    known = sources[~mixture.free][:, inside]
    return float(known.var(1).log().sum() + residual.var(1).sum().clamp(min=1e-6).log())


def _local_mixing(cells: Cells, values: Tensor, mixing: Tensor, free: Tensor) -> Tensor:
    """The best mixing matrix for each cell, for coefficients (band, y, x) of unit noise."""
    unit_noise = values.new_ones(len(values), 1)
    local = mixing[None, None]
    for level in reversed(range(LEVELS)):
        patches = cells.patches(values, CELL * 2**level)
        parent = cells.parents(local, *patches.shape[:2])
        found = sparsify(patches, unit_noise, regressed(patches, mixing, free), free, LOCAL_ROUNDS)

        # The gain in 2 ln L of each known source is n ln(variance before / variance after).
        parent_weights = unmixing(parent)[..., ~free, :]
        before = (parent_weights @ patches).square().sum(-1)
        after = (unmixing(found)[..., ~free, :] @ patches).square().sum(-1)
        gain = patches[..., :1, :].count_nonzero(-1) * (before / after).log()
        is_significant = gain > SIGNIFICANT * free.sum()

        # What the new spectra would move out of a known source goes back, if it may be chance.
        by_chance = parent_weights @ (found - parent) * ~is_significant[..., None]
        found = found - parent[..., ~free] @ by_chance
        local = found.where(is_significant.any(-1)[..., None, None], parent)
    return local


def _in_pivot_units(local: Tensor, mixing: Tensor, mixture: FieldMixture) -> Tensor:
    """Local columns scaled so that each source is still the brightness in its pivot band."""
    local = local.clone()
    for i, source in enumerate(mixture.sources):
        if source.pivot is not None:
            local[..., i] *= mixing[source.pivot, i] / local[..., source.pivot, i, None]
    return local
