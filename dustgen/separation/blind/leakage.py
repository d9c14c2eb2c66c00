"""What other emission adds to the error of each source, also through errors of the mixing.

Take the sources of fixed spectra U, such as the CMB. The bands x split into y = U⁺x, and null
combinations Zᵀx that hold none of those sources. The foregrounds show in Zᵀx as a signal f, and
in y as G f. Any weights W that keep the sources then leave in them

    leak = (W Z + G) f.

The sources are independent of the foregrounds, so G is the regression of y on f. It is fitted over
all scales, each weighted by how quiet y is there. Its uncertainty is the chance correlation that
no blind method can avoid. The leak's variance is its square at the fitted G, plus that uncertainty.
"""

import torch
from torch import Tensor

from dustgen.separation.blind.cross_spectra import spliced
from dustgen.separation.blind.mixture import FieldMixture, SourceEstimate
from dustgen.separation.blind.signals import MARGIN, chance_limit
from dustgen.separation.harmonic.shells import ring_sums
from dustgen.separation.harmonic.unmixing import null_combinations, unmixing

MODES_PER_BAND, RING_RATIO = 10, 1.3
"""A ring has at least so many independent modes, and spans at least this ratio of wavenumbers."""
PRIOR_WIDTH = 2.0
"""Before the fit, a foreground may pass the weights with this many times the gain of the noise."""


def leaked_variance(mixture: FieldMixture, estimate: SourceEstimate) -> Tensor:
    """The variance, (source, y, x), that is not the noise's. A nameless source has none."""
    sources = mixture.sources
    variance = torch.zeros_like(estimate.maps)
    fixed = [i for i, source in enumerate(sources) if source.fixed]
    if fixed:
        variance[fixed] = _in_fixed_spectra(mixture, estimate, fixed)
    # A source with a pivot may trace the foregrounds, but it is told by the brightness in one band.
    anchored = [i for i in fixed if sources[i].pivot is None]
    for i, source in enumerate(sources):
        if source.pivot is not None:
            others = _in_pivot_band(mixture, estimate, source.pivot, variance, anchored)
            variance[i] = others / estimate.mixing[source.pivot, i] ** 2
    if mixture.smoothing_error is not None:
        error = mixture.shells.filtered(estimate.weights, mixture.smoothing_error.values)
        inside = error.where(mixture.footprint.domain.valid, torch.nan)
        variance += mixture.smoothing_error.zone_mean(inside.square())
    return variance


def _in_fixed_spectra(mixture: FieldMixture, estimate: SourceEstimate, fixed: list[int]) -> Tensor:
    """The variance of the leak into the sources whose true spectra are at hand."""
    spectra = mixture.spectra()[:, fixed]
    weights = estimate.weights[:, fixed]
    response = weights @ spectra
    # Where the method had to find these spectra itself, the sources also leak into each other.
    found = estimate.maps[fixed]
    variance = (torch.tensordot(response[1], found, 1) - found).square()
    null = null_combinations(spectra)
    if not null.shape[1]:
        return variance

    information, pull, to_foregrounds = _regression(mixture, spectra, null)
    if not to_foregrounds.any():
        return variance
    # The prior on G is centred where the weights of the largest scales would leak nothing.
    usual_weights = unmixing(response[1]) @ weights[1]
    prior = 1 / (PRIOR_WIDTH * usual_weights.norm(dim=1, keepdim=True)) ** 2
    covariance = torch.linalg.inv(information + prior.expand_as(pull).diag_embed())
    slopes = torch.einsum("sij,sj->si", covariance, pull - prior * usual_weights @ null)

    passed = weights @ null + response @ slopes
    filters = torch.cat([passed @ to_foregrounds, to_foregrounds], 1)
    filtered = mixture.shells.filtered(filters, mixture.values)
    leak, foregrounds = filtered.split([len(fixed), null.shape[1]])
    doubt = [(torch.tensordot(one, foregrounds, 1) * foregrounds).sum(0) for one in covariance]
    return variance + leak.square() + torch.stack(doubt).clamp(min=0)


def _regression(
    mixture: FieldMixture, spectra: Tensor, null: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The normal equations of G, and the filter that takes the bands to f.

    Their axes are (source, null, null), (source, null) and (shell, null, band).
    """
    ring, modes, covariance, whitening = _in_rings(mixture)
    count = null.shape[1]

    # In each ring, the null combinations v = Vᵀx have unit noise and the variances λ, of which
    # λ − 1 is foreground. The estimate of least noise, y′ = D x, has none of their noise.
    whitened = whitening[..., None] * spectra
    axes = whitening[..., None] * null_combinations(whitened)
    powers, rotation = torch.linalg.eigh(axes.mT @ covariance @ axes)
    axes = axes @ rotation
    is_signal = powers > chance_limit(count, modes)[:, None]
    powers = powers.clamp(min=1)
    signal = (powers - 1) * is_signal
    direct = unmixing(whitened) * whitening[:, None]
    to_null = _foreground_directions(mixture, null, axes, powers[:, -1] * modes)

    # With f = B v, ⟨y′vᵀ⟩ measures (D Z + G) B (λ − 1), with the variance λ × unexplained / modes.
    cross = direct @ covariance @ axes
    measured = cross - direct @ null @ to_null * (powers - 1)[:, None]
    total = (direct @ covariance * direct).sum(-1)
    noise = unmixing(whitened).square().sum(-1)
    unexplained = total - (cross.square() / powers[:, None]).sum(-1)
    bands = (whitening > 0).sum(1, keepdim=True)
    weight = (modes[:, None] - bands).clamp(min=0) / unexplained.maximum(1e-3 * noise)
    # A ring says nothing if the sources of fixed spectra take up all of its bands.
    weight = weight.where(bands > spectra.shape[1], 0)

    information = torch.einsum("rs,rij,rj,rkj->sik", weight, to_null, signal**2 / powers, to_null)
    pull = torch.einsum("rs,rij,rj,rsj->si", weight, to_null, signal / powers, measured)
    to_foregrounds = to_null * (signal / powers).sqrt()[:, None] @ axes.mT
    return information, pull, to_foregrounds[ring]


def _in_rings(mixture: FieldMixture) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each shell's ring; and each ring's independent modes, covariance and 1 / rms of the noise."""
    shells = mixture.shells
    least = round(MODES_PER_BAND * len(mixture.noise) / mixture.footprint.share)
    spectra, ring = spliced(mixture.resolutions, shells, shells.ring_edges(least, RING_RATIO))
    # The sky's power falls about as k⁻². Undoing that lets all the modes of a wide ring count.
    weight = shells.k**2
    total = ring_sums(weight * shells.modes, ring)
    covariance = ring_sums(weight[:, None, None] * spectra.scatter, ring) / total[:, None, None]
    noise = ring_sums((weight * shells.modes)[:, None] * spectra.noise, ring) / total[:, None]
    return ring, ring_sums(shells.modes * spectra.share, ring), covariance, noise.rsqrt()


def _foreground_directions(
    mixture: FieldMixture, null: Tensor, axes: Tensor, precision: Tensor
) -> Tensor:
    """B, (ring, null, null): the foregrounds f that go with each of a ring's combinations v = Vᵀx.

    A ring says nothing of the bands that are too noisy there, or left out. Those are filled in from
    the covariance Φ of Zᵀx over the whole map, by the Wiener filter B = Φ M (MᵀΦ M + ε)⁻¹ with
    M = ZᵀV. The ring measures its brightest signal to one part in √`precision`, which sets ε.
    """
    whole_map = null.T @ mixture.widest_spectra.scatter.sum(0) @ null
    powers, directions = torch.linalg.eigh(whole_map)
    root = directions * powers.clamp(min=1e-15 * powers[-1] + 1e-100).sqrt()
    left, sizes, right = torch.linalg.svd(axes.mT @ null @ root)
    ridge = sizes[:, :1] ** 2 / precision[:, None] + 1e-300
    return root @ right.mT * (sizes / (sizes**2 + ridge))[:, None] @ left.mT


def _in_pivot_band(
    mixture: FieldMixture,
    estimate: SourceEstimate,
    band: int,
    variance: Tensor,
    anchored: list[int],
) -> Tensor:
    """The variance of what may be wrongly counted to, or against, the source of a pivot band.

    That is the leak in the sources of fixed spectra, the nameless sources, and the residual as far
    as it exceeds the noise.
    """
    in_band = estimate.mixing[band]
    leaked = torch.tensordot(in_band[anchored] ** 2, variance[anchored], 1)

    nameless = [i for i, source in enumerate(mixture.sources) if source.spectrum is None]
    unnamed = torch.tensordot(in_band[nameless], estimate.maps[nameless], 1)

    residual = mixture.residual(estimate)[band]
    power = mixture.footprint.mean(residual.square()).clamp(min=1e-300)
    excess = (1 - MARGIN * mixture.residual_noise(estimate)[band, band] / power).clamp(min=0)
    return leaked + unnamed.square() + excess * residual.square()
