"""The internal linear combination: the sum of the bands of least variance that keeps a spectrum."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dustgen.runtime import Progress
from dustgen.separation.blind.fields import separate_fields
from dustgen.separation.blind.mixture import FieldMixture, SourceEstimate
from dustgen.separation.blind.needlet_ilc import by_scale_and_place
from dustgen.separation.blind.sources import SourceSettings
from dustgen.separation.channels import Channels
from dustgen.separation.harmonic.unmixing import unmixing
from dustgen.separation.result import Separation
from dustgen.settings import Settings


@dataclass(frozen=True)
class IlcSettings(Settings):
    """The options of `ilc`.

    Parameters
    ----------
    components
        Each is kept in turn, with the others nulled. By default it is the CMB alone.
    spectra
        Further sources: by name, one number for each band, in the unit of the data.
    scales
        The number of starlet scales, or needlets, whose weights vary across the map. With 0, one
        set serves all scales and places. That is the default for a flat map, but not for a sphere.
    """

    task = "ilc"

    components: str | Sequence[str] | None = None
    spectra: Mapping[str, ArrayLike] | None = None
    scales: int | None = None


def ilc(
    data: Channels, settings: IlcSettings, *, seed: int, progress: Progress | None
) -> Separation:
    """Each of the components, with the others nulled."""
    components = settings.components
    if components is None:
        components = () if settings.spectra else ("cmb",)
    wanted = SourceSettings(components, known=components, spectra=settings.spectra).wanted(data)
    if settings.scales == 0 or (settings.scales is None and not data.maps.healpix):
        return separate_fields(data, wanted, _over_all_scales, is_model=False)
    solve = partial(by_scale_and_place, scales=settings.scales)
    return separate_fields(data, wanted, solve, is_model=False)


def _over_all_scales(mixture: FieldMixture) -> SourceEstimate:
    footprint = mixture.footprint
    pixels = footprint.matched & footprint.deep
    values, depth = mixture.values[:, pixels], footprint.depth[pixels]
    mean = values @ depth**-2 / (depth**-2).sum()
    weights = _weights((values - mean[:, None]) / depth, mixture.known)
    maps = torch.einsum("sb,byx->syx", weights, mixture.values)
    weights = weights.expand(len(mixture.shells.k), -1, -1)
    return SourceEstimate(maps, mixture.known, weights, mixture.noise_through(weights))


def _weights(values: Tensor, spectra: Tensor) -> Tensor:
    """(AᵀR⁻¹A)⁻¹AᵀR⁻¹, through a root of the covariance R, which is far better conditioned."""
    root = torch.linalg.qr(values.T, mode="r").R
    _, sizes, axes = torch.linalg.svd(root)
    whitening = axes / (sizes + 1e-9 * sizes[0] + 1e-30)[:, None]
    return unmixing(whitening @ spectra) @ whitening
