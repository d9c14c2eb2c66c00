"""From the sources of each field to the result of a blind separation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.special import chdtri, chdtriv
from torch import Tensor

from dustgen.maps.geometry import eb_names
from dustgen.separation.blind.sources import BlindSource
from dustgen.separation.channels import Channels
from dustgen.separation.harmonic.footprint import Footprint
from dustgen.separation.harmonic.grid import cropped, undo_eb
from dustgen.separation.result import Separation, make_result


class SeparatedField(NamedTuple):
    """One field's sources, in the order asked for, with zeros for those that it lacks.

    Attributes
    ----------
    fitted, shown
        (source, y, x), at the widest beam and at the one asked for.
    finest_fitted, finest_shown, finest_other
        What takes the bands in µK_RJ to `fitted`, `shown` and `other` at the finest scale.
    mixing
        (band, source), in µK_RJ.
    noise, leaked
        The variance of `shown`: from each band's noise, (source, band), and from other emission.
    variation, other
        (band, y, x) in µK_RJ: what local spectra add, and what extra sources and offsets do.
    residual_noise
        (band, band) in µK_RJ²: the covariance that noise alone leaves in the residual.
    """

    fitted: Tensor
    shown: Tensor
    finest_fitted: Tensor
    finest_shown: Tensor
    finest_other: Tensor
    mixing: Tensor
    noise: Tensor
    leaked: Tensor
    variation: Tensor | None
    other: Tensor
    residual_noise: Tensor
    extras: int
    has_offsets: bool
    converged: bool


def assemble(
    data: Channels,
    matched: Channels,
    footprint: Footprint,
    sources: Sequence[BlindSource],
    fields: list[SeparatedField],
    beyond: tuple[Tensor | None, Tensor | None],
    beam: float | None,
    is_model: bool,
) -> Separation:
    """The result for channels, before and after their beams were `matched`.

    `beyond` is what the fields lacked of the bands that gave the `fitted` and the `shown` sources.
    It takes the weights of the finest scale, which for Q and U are half E's and half B's.
    """
    geometry, turned = footprint.shells.geometry, data.maps.fields
    pair = [turned.index(name) for name in "QU"] if eb_names(turned) != turned else []

    def restored(maps: Tensor, finest: Tensor, left: Tensor | None) -> Tensor:
        """Maps (i, field, y, x), with the fields and the pixels of the data."""
        stokes = undo_eb(geometry, maps, turned, 1) if maps[:, pair].any() else maps
        if left is not None:
            stokes = stokes + torch.einsum("fib,bfyx->ifyx", in_stokes(list(finest)), left)
        return cropped(stokes, footprint.domain, data.valid)

    def joined(name: str, axis: int = 0) -> Tensor:
        return torch.stack([getattr(field, name) for field in fields], axis)

    def in_stokes(variances: list[Tensor]) -> Tensor:
        """Variances or weights (field, ...). Q and U each have half of E's and half of B's."""
        values = torch.stack(variances)
        values[pair] = values[pair].mean(0)
        return values

    names = [source.name for source in sources]
    # Each field has a mixing matrix of its own, so what E and B give of Q and U is kept apart.
    fitted, finest = joined("fitted", 1), joined("finest_fitted")
    by_source = fitted.new_zeros(len(names), *data.values.shape)
    for field, is_own in zip(
        fields, torch.eye(len(fields)).to(finest)[..., None, None], strict=True
    ):
        own = restored(fitted * is_own, finest * is_own, beyond[0])
        by_source.addcmul_(field.mixing.T[:, :, None, None, None], own[:, None])
    emission = dict(zip(names, by_source, strict=True))
    emission["other"] = restored(joined("other", 1), joined("finest_other"), beyond[0])
    if fields[0].variation is not None:
        emission["spectral variation"] = restored(joined("variation", 1), finest, None)
    shown = restored(joined("shown", 1), joined("finest_shown"), beyond[1])

    relative_variance = (data.noise / footprint.noise(data)[..., None, None]).square()
    variance = torch.einsum(
        "fsb,bfyx->fsyx", in_stokes([f.noise for f in fields]), relative_variance
    )
    variance = variance + cropped(
        in_stokes([f.leaked for f in fields]), footprint.domain, data.valid
    )

    rms = footprint.noise(matched).T
    residual_noise = in_stokes([f.residual_noise for f in fields]) / rms[..., None] / rms[:, None]
    freedom = rms.new_tensor([_degrees_of_freedom(covariance) for covariance in residual_noise])

    return make_result(
        matched,
        dict(zip(names, shown, strict=True)),
        emission,
        units={source.name: source.unit for source in sources},
        errors=dict(zip(names, variance.sqrt().unbind(1), strict=True)),
        parameters={"mixing": torch.stack([f.mixing for f in fields]) / data.scale.T[..., None]},
        diagnostics={
            "sources": names,
            "extra sources": [f.extras for f in fields],
            "offsets removed": [f.has_offsets for f in fields],
            "converged": all(f.converged for f in fields),
        },
        beam=beam,
        pivots={s.name: data.bands[s.pivot].freq for s in sources if s.pivot is not None},
        freedom=freedom[:, None, None] if is_model else None,
    )


def _degrees_of_freedom(covariance: Tensor) -> float:
    """Of the χ² that has the same median as a pixel's squared residuals, of covariance C.

    Weights that change with scale spread the residual over more bands than are spare. Its sum of
    squares is then nearly tr C × χ²_ν / ν, with ν = (tr C)² / tr C² (Satterthwaite).
    """
    mean = float(covariance.trace())
    if mean < 1e-6:
        return 0.0
    effective = mean**2 / float(covariance.square().sum())
    median = mean * chdtri(effective, 0.5) / effective
    return float(chdtriv(0.5, median))
