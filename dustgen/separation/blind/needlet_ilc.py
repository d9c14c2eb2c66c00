"""The ILC whose weights depend on scale and on place.

Any weights that keep the sources are those of least noise, which give y, less some multiple of the
null combinations v of the bands, which hold none of the sources. The variance is least for the
regression of y on v:

    s = y − ⟨y vᵀ⟩ ⟨v vᵀ⟩⁻¹ v.

Each coefficient of that regression also fits a chance correlation, which takes C_ℓ / modes from the
source. So it is made in three steps, each of which keeps only what is beyond chance: over all
multipoles, on those v that hold more than noise; in narrow bands of multipole; and in the cells of
each needlet.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dustgen.separation.blind.mixture import FieldMixture, SourceEstimate
from dustgen.separation.blind.starlet import starlet, starlet_filters
from dustgen.separation.harmonic.shells import ring_sums
from dustgen.separation.harmonic.unmixing import null_combinations, unmixing

MODES_PER_BAND, RING_RATIO = 12, 1.2
"""A band of multipoles has at least so many modes for each channel, and spans this ratio."""
POWER_MODES = 16
"""The spectrum of a source, by which its modes are weighted, is taken in rings of so many."""
LARGEST_LEAK = 5.0
"""A foreground as high as the noise in v is expected in y at up to this many times its noise."""
CELL = 16
"""The side of a cell, in independent coefficients of a needlet."""
CHANCE_MARGIN = 2.0
"""A band's or a cell's own weights count as far as they gain over this times what chance does."""
FLUKES = 4
"""Chance is taken to fit so many more coefficients than a band has. With one foreground, one band
in six would otherwise pass the margin, and lose a part of the source."""
EDGE_MARGIN, EDGE_WAVENUMBER = 2.0, 1.0
"""Weights allow for the edges of holes if those raise the power by more than this factor, beyond so
many radians per pixel. On larger scales the excess is that of the sky beside the holes."""


def by_scale_and_place(mixture: FieldMixture, scales: int | None) -> SourceEstimate:
    """The sources of known spectra, with weights that vary by place in so many needlets."""
    scales = mixture.scales(scales)
    weights = least_noise = mixture.least_noise_weights(mixture.known)
    has_spare_bands = len(mixture.known) > len(mixture.sources)
    if has_spare_bands:
        # The sky's power falls about as k⁻², until the sources' own spectra are known.
        power = mixture.shells.k.clamp(min=mixture.shells.k[1])[:, None] ** -2
        weights = _by_multipole(mixture, least_noise, power.expand(-1, len(mixture.sources)))
        weights = _by_multipole(mixture, least_noise, _power(mixture, weights))
    maps = mixture.shells.filtered(weights, mixture.values)
    if has_spare_bands:
        maps = maps - _by_place(mixture, maps, _power(mixture, weights), scales)
    return SourceEstimate(maps, mixture.known, weights, mixture.noise_through(weights))


def _power(mixture: FieldMixture, weights: Tensor) -> Tensor:
    """The smoothed spectra, (shell, source), of the maps that some weights give."""
    shells = mixture.shells
    sums = (weights @ mixture.widest_spectra.scatter * weights).sum(-1)
    least = round(POWER_MODES / mixture.footprint.share)
    ring = shells.ring_index(shells.ring_edges(least, RING_RATIO))
    power = ring_sums(sums, ring) / ring_sums(shells.modes, ring)[:, None]
    return power[ring].maximum(weights.square() @ mixture.floor)


class _Regression(NamedTuple):
    """Of one source on the null combinations v = Vᵀx, in each band of multipoles.

    Attributes
    ----------
    axes, columns
        V, and what each v adds to the bands, (multipoles, band, null). Each v has unit noise.
    variances
        Of each v.
    slopes, chance
        The coefficients, (multipoles, null), and their variance from chance correlation.
    clean
        The share of the modes, (multipoles, 1), that can speak for other multipoles.
    signal
        The share of each v that is foreground.
    plausible
        The variance of the coefficients that foregrounds may be expected to give.
    """

    axes: Tensor
    columns: Tensor
    variances: Tensor
    slopes: Tensor
    chance: Tensor
    clean: Tensor
    signal: Tensor
    plausible: Tensor


def _by_multipole(mixture: FieldMixture, least_noise: Tensor, power: Tensor) -> Tensor:
    """The weights (shell, source, band). Each shell counts by 1 / the `power` of a source there."""
    bands = _overlapping_bands(mixture)
    rows = []
    for start, own_power in zip(least_noise.unbind(1), power.T, strict=True):
        found = _regression(mixture, start[1], bands / own_power)
        at_all_scales = _common_weights(found, start[1], null_combinations(mixture.known))
        common = -found.signal * (at_all_scales @ found.columns)
        trust = found.plausible / (found.plausible + found.chance)
        departure = found.slopes - common
        gain = (trust * departure.square() / found.chance).sum(1, True)
        chance = CHANCE_MARGIN * (trust.sum(1, True) + FLUKES)
        kept = (1 - chance / gain).nan_to_num(0).clamp(min=0)
        slopes = common + kept * trust * departure
        # The weights of least noise change within a band, which must not let foregrounds in.
        slopes = slopes[:, None] + found.signal[:, None] * (start @ found.columns)
        if not mixture.footprint.deep.all():
            # What the edges bring into a band is removed as it is at the other multipoles.
            passed = (1 - found.signal[:, None]) * ((start - at_all_scales) @ found.columns)
            slopes = slopes + passed @ _from_edges(mixture, found, bands)
        rows.append(start - torch.einsum("ms,msn,mbn->sb", bands, slopes, found.axes))
    return torch.stack(rows, 1)


def _regression(mixture: FieldMixture, start: Tensor, weight: Tensor) -> _Regression:
    """Of the source that the weights `start` keep, with a `weight` (multipoles, shell)."""
    shells, spectra = mixture.shells, mixture.widest_spectra
    weight = weight * (shells.k > 0)
    weight = weight / (weight @ shells.modes)[:, None]
    modes = mixture.footprint.share / (weight.square() @ shells.modes)[:, None]
    clean_modes = 1 / (weight.square() @ (shells.modes / spectra.share))[:, None]
    covariance = torch.tensordot(weight, spectra.scatter, 1)
    noise = weight * shells.modes @ spectra.noise

    # The null combinations are turned so that they are uncorrelated, with the variances λ.
    whitening = noise.rsqrt()[..., None]
    axes = whitening * null_combinations(whitening * mixture.known)
    variances, rotation = torch.linalg.eigh(axes.mT @ covariance @ axes)
    axes, variances = axes @ rotation, variances.clamp(min=1e-6)
    columns = noise[..., None] * axes
    least_noise = start - (axes @ (start @ columns)[..., None])[..., 0]
    start_noise = (least_noise.square() * noise).sum(1, True)
    with_bands = least_noise[:, None] @ covariance
    cross, total = (with_bands @ axes)[:, 0], (with_bands[:, 0] * least_noise).sum(1, True)
    unexplained = (total - (cross.square() / variances).sum(1, True)).maximum(1e-6 * start_noise)

    # Noise alone gives λ = (1 ± √(count / modes))² (Marchenko & Pastur). A λ below that means that
    # the stated noise is wrong, and then y is not the estimate of least noise either.
    edge = (axes.shape[-1] / modes).sqrt()
    signal = (1 - 1 / variances) * (variances > (1 + edge) ** 2)
    lacking = ((1 - edge).clamp(min=0) ** 2 / variances - 1).clamp(min=0)
    return _Regression(
        axes=axes,
        columns=columns,
        variances=variances,
        slopes=cross / variances,
        chance=unexplained / (variances * modes),
        clean=clean_modes / modes,
        signal=signal,
        plausible=LARGEST_LEAK**2 * start_noise * (signal + lacking).square(),
    )


def _common_weights(found: _Regression, start: Tensor, null: Tensor) -> Tensor:
    """The weights w = start + null × c that remove foregrounds of one spectrum at all multipoles.

    Each slope is then −signal × w · column. c is fitted to the slopes by least squares.
    """
    response = -(found.signal[..., None] * found.columns.mT).flatten(0, 1)
    sigma = (found.chance / found.clean).sqrt().flatten()
    prior = torch.eye(null.shape[1]).to(null) / (LARGEST_LEAK * start.norm())
    design = torch.cat([response @ null / sigma[:, None], prior])
    wanted = (found.slopes.flatten() - response @ start) / sigma
    change = unmixing(design)[:, : len(wanted)] @ wanted
    return start + null @ change


def _from_edges(mixture: FieldMixture, found: _Regression, bands: Tensor) -> Tensor:
    """The share, (multipoles, null, null), of the null combinations that is due to filled holes.

    Where a mask cuts a bright foreground, the filled maps have it at multipoles where the sky under
    the window has none. With that excess E over the variances Λ, the share is E (Λ + E)⁻¹.
    """
    shells = mixture.shells
    weight = bands * (shells.k > 0)
    weight = weight / (weight @ shells.modes)[:, None]
    covariance = torch.tensordot(weight, mixture.filled_scatter, 1)
    covariance = covariance / mixture.footprint.deep.double().mean()
    root = found.variances.sqrt()[:, None]
    relative = found.axes / root
    ratios, directions = torch.linalg.eigh(relative.mT @ covariance @ relative)
    is_fine = weight @ (shells.modes * shells.k) > EDGE_WAVENUMBER
    share = (1 - EDGE_MARGIN / ratios.clamp(min=EDGE_MARGIN)) * is_fine[:, None]
    return root.mT * (directions * share[:, None] @ directions.mT) / root


def _overlapping_bands(mixture: FieldMixture) -> Tensor:
    """Smooth windows (band of multipoles, shell) that sum to 1, and so keep the filters compact."""
    shells = mixture.shells
    least = round(MODES_PER_BAND * len(mixture.known) / mixture.footprint.share)
    edges = shells.ring_edges(least, RING_RATIO)
    centres = (edges[1:] + edges[:-1]) / 2
    rises = ((shells.k - centres[:-1, None]) / centres.diff()[:, None]).clamp(0, 1)
    rises = (torch.pi / 2 * rises).sin().square()
    ones = torch.ones_like(shells.k)[None]
    return torch.cat([ones, rises]) - torch.cat([rises, 0 * ones])


def _by_place(mixture: FieldMixture, maps: Tensor, power: Tensor, scales: int) -> Tensor:
    """What the null combinations explain of the sources' `maps`, cell by cell in each needlet."""
    shells, footprint, cells = mixture.shells, mixture.footprint, mixture.cells
    null = null_combinations(mixture.known)
    both = torch.cat([maps, torch.tensordot(null.T, mixture.values, 1)])
    filters = shells.average(starlet_filters(shells.geometry, scales, maps.device) ** 2)
    null_scatter = null.T @ mixture.widest_spectra.scatter @ null

    explained = torch.zeros_like(maps)
    for j, part in enumerate(starlet(both, scales, shells.geometry)[:-1]):
        weight = footprint.inside(j) / footprint.depth
        # Every other coefficient more than samples a needlet.
        step = max(2**j // 2, 1)
        sample = cells.patches(cells.thinned(part * weight, step), CELL * 2**j // step)
        counted = sample[..., :1, :].count_nonzero(-1)[..., None] * step**2
        modes = counted * _modes_per_pixel(shells.modes, filters[j], power, null_scatter)[:, None]
        slopes = _significant_slopes(sample[:, :, : len(maps)], sample[:, :, len(maps) :], modes)
        if slopes.any():
            explained += cells.times(slopes, CELL * 2**j, part[len(maps) :])
    return explained


def _modes_per_pixel(modes: Tensor, window: Tensor, power: Tensor, null_scatter: Tensor) -> Tensor:
    """How many independent products of each source with a null combination a pixel is worth.

    For the spectra P and V within a needlet's `window`, that is ⟨P⟩ ⟨V⟩ / ⟨P V⟩.
    """
    scatter = window[:, None, None] * null_scatter
    shares = (scatter * torch.linalg.pinv(scatter.sum(0), hermitian=True)).sum((1, 2))
    power = window[:, None] * power
    return (modes @ power) / modes.sum() * shares.sum() / (shares @ power)


def _significant_slopes(sources: Tensor, nulls: Tensor, modes: Tensor) -> Tensor:
    """The regression, (..., source, null), of samples (..., source, n) on (..., null, n).

    It is shrunk by 1 − chance / gain, where the gain is the share of the
    variance that it explains over that left, and chance gives count / (modes − count).
    """
    count = nulls.shape[-2]
    covariance = nulls @ nulls.mT
    covariance.diagonal(0, -2, -1).mul_(1 + 1e-13).add_(1e-300)
    cross = sources @ nulls.mT
    slopes = torch.linalg.solve_ex(covariance, cross.mT).result.mT
    explained = (slopes * cross).sum(-1, True)
    gain = explained / (sources.square().sum(-1, True) - explained)
    chance = CHANCE_MARGIN * (count + 2) / (modes - count)
    kept = (1 - chance / gain).clamp(0, 1).where((modes > 3 * count) & (gain > 0), 0)
    return (kept * slopes).nan_to_num(0, 0, 0)
