"""From channels to the mixture of each field, and the separation of each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps.geometry import eb_names, geometry_of
from dustgen.maps.units import angle
from dustgen.separation.blind import signals
from dustgen.separation.blind.assembly import SeparatedField, assemble
from dustgen.separation.blind.leakage import leaked_variance
from dustgen.separation.blind.mixture import FieldMixture, SourceEstimate
from dustgen.separation.blind.sources import BlindSource
from dustgen.separation.channels import Channels
from dustgen.separation.harmonic.footprint import Footprint
from dustgen.separation.harmonic.grid import undo_eb, widths_in_pixels
from dustgen.separation.result import Separation
from dustgen.sky.components import COMPONENTS, POLARISED

UNPOLARISED = COMPONENTS.keys() - set(POLARISED)


def separate_fields(
    data: Channels,
    sources: Sequence[BlindSource],
    solve: Callable[[FieldMixture], SourceEstimate],
    beam: float | str | None = None,
    *,
    extras: bool = False,
    is_model: bool = True,
) -> Separation:
    """Match the beams and solve for each field on its own, with E and B for Q and U.

    The sources have the widest beam, or else are estimated again at `beam` with the mixing matrix
    that was found. With `extras`, further sources take up the signals that those asked for leave.
    If the sources are no model of the whole sky, as in an ILC, their χ² is not judged.
    """
    fwhm = None if beam is None else angle(beam, "beam")
    matched = data.matched()
    footprint = Footprint.of(matched)
    bands = _Scalars(matched.values, data, footprint)
    unsmoothed = _Scalars(data.values, data, footprint)
    separated = []
    for index, mixture in enumerate(_mixtures(data, matched, bands, unsmoothed, sources)):
        width = None
        if fwhm is not None:
            width = float(widths_in_pixels(data, data.beams()[:, index].min(), fwhm))
        separated.append(_separated(mixture, sources, solve, width, extras, is_model))
    beyond = bands.beyond, (bands if fwhm is None else unsmoothed).beyond
    return assemble(data, matched, footprint, sources, separated, beyond, fwhm, is_model)


@dataclass
class _Scalars:
    """Maps (band, field, y, x) on the working grid, with E and B for Q and U.

    Either sign of B serves, since the sources are turned back. Filling holes is dear, so nothing is
    done until it is needed.
    """

    given: Tensor
    data: Channels
    footprint: Footprint

    @cached_property
    def values(self) -> Tensor:
        filled = self.footprint.filled(self.given)
        return self.footprint.shells.geometry.to_eb(filled, self.data.maps.fields, 1)

    @cached_property
    def beyond(self) -> Tensor | None:
        """What `values` lack: the shallow pixels, and the finest scales of a sphere's Q and U."""
        footprint, fields = self.footprint, self.data.maps.fields
        geometry = footprint.shells.geometry
        is_inexact = geometry.on_sphere and eb_names(fields) != fields
        if not is_inexact and footprint.deep.equal(footprint.domain.valid):
            return None
        return footprint.placed(self.given) - undo_eb(geometry, self.values, fields, 1)


def _mixtures(
    data: Channels,
    matched: Channels,
    bands: _Scalars,
    unsmoothed: _Scalars,
    sources: Sequence[BlindSource],
) -> Iterator[FieldMixture]:
    """The mixture of each field."""
    footprint = bands.footprint
    noise = footprint.noise(data)
    error = matched.smoothing_error
    if error is not None:
        in_eb = footprint.shells.geometry.to_eb(error.values, data.maps.fields, 1)
        error = replace(error, values=in_eb)

    def in_noise(values: Tensor, index: int) -> Tensor:
        return values[:, index] / noise[:, index, None, None]

    beams = noise.new_tensor(data.beams() / (data.maps.pixel_size or 1))
    smoothing = widths_in_pixels(data, data.beams(), data.beams().max())
    noise_power = _noise_power(data, footprint)
    for index, field in enumerate(data.maps.fields):
        is_polarised = field in ("Q", "U", "E", "B")
        present = [s for s in sources if not (is_polarised and s.name in UNPOLARISED)]
        if not present:
            raise DustgenError(
                f"{sources[0].name} is not polarised: separate I alone, or add the CMB"
            )
        mixture = FieldMixture(
            values=in_noise(bands.values, index),
            noise=noise[:, index],
            noise_power=noise_power[..., index],
            beams=beams[:, index],
            smoothing=smoothing[:, index],
            smoothing_error=error and replace(error, values=in_noise(error.values, index)),
            footprint=footprint,
            sources=present,
            unsmoothed=partial(lambda i: in_noise(unsmoothed.values, i), index),
        )
        _check_distinct(mixture)
        yield mixture


def _noise_power(data: Channels, footprint: Footprint) -> Tensor:
    """The spectrum of noise that has unit variance in a pixel, (shell, band, field)."""
    shells = footprint.shells
    ell = shells.k * geometry_of(data.maps).ell_per_k
    power = ell.new_tensor(data.noise_power(ell.cpu().numpy())).movedim(-1, 0)
    if not footprint.domain.periodic and data.spectrum.knee.any():
        # The 1/f noise of scales beyond an open map is part of its mean.
        beyond = (1 - shells.over_modes(power)).clamp(min=0)
        power[0] += beyond * shells.modes.sum()
    return power


def _check_distinct(mixture: FieldMixture) -> None:
    known = mixture.known
    if known.numel() and torch.linalg.svdvals(known / known.norm(dim=0))[-1] < 1e-8:
        names = ", ".join(source.name for source in mixture.sources if source.known)
        raise DustgenError(f"these bands cannot tell the spectra of {names} apart: leave one out")


def _separated(
    given: FieldMixture,
    wanted: Sequence[BlindSource],
    solve: Callable[[FieldMixture], SourceEstimate],
    width: float | None,
    extras: bool,
    is_model: bool,
) -> SeparatedField:
    """Solve one mixture. `width` is the beam asked for, in pixels beyond the finest."""
    offsets = signals.offsets(given)[:, None, None]
    unexplained = signals.signal_count(given) - int(given.free.sum())
    extra_count = max(0, unexplained) if extras else 0
    extra_sources = [BlindSource(f"extra{i}", extra=True) for i in range(extra_count)]
    mixture = replace(
        given,
        values=given.values - offsets,
        unsmoothed=lambda: given.unsmoothed() - offsets,
        sources=[*signals.with_unseen_held(given, -unexplained), *extra_sources],
    )
    fit = solve(mixture)
    shown = fit if width is None else mixture.sharper(fit.mixing, width)

    # What the model of the bands holds besides the sources that were asked for.
    first_extra = len(given.sources)
    extra_mixing = fit.mixing[:, first_extra:]
    other = offsets + torch.tensordot(extra_mixing, fit.maps[first_extra:], 1)
    levels = fit.maps.new_zeros(len(fit.maps), 1, 1)
    if is_model:
        # The mixing is fitted to the fluctuations, so what it misses of the means is no misfit.
        other += mixture.footprint.mean(mixture.residual(fit))[:, None, None]
        levels = signals.sure_levels(mixture, fit, offsets.flatten())[:, None, None]
        other -= torch.tensordot(fit.mixing, levels, 1)

    # (wanted, found): it drops the extra sources, and gives zeros for those that the field lacks.
    select = fit.mixing.new_zeros(len(wanted), len(mixture.sources))
    names = [source.name for source in wanted]
    for column, source in enumerate(given.sources):
        select[names.index(source.name), column] = 1
    noise = mixture.noise
    return SeparatedField(
        fitted=torch.tensordot(select, fit.maps + levels, 1),
        shown=torch.tensordot(select, shown.maps + levels, 1),
        finest_fitted=select @ fit.weights[-1] / noise,
        finest_shown=select @ shown.weights[-1] / noise,
        finest_other=noise[:, None] * extra_mixing @ fit.weights[-1, first_extra:] / noise,
        mixing=noise[:, None] * fit.mixing @ select.T,
        noise=select @ shown.variance,
        leaked=torch.tensordot(select, leaked_variance(mixture, fit), 1),
        variation=None if fit.variation is None else fit.variation * noise[:, None, None],
        other=other * noise[:, None, None],
        residual_noise=mixture.residual_noise(fit) * noise.outer(noise),
        extras=extra_count,
        has_offsets=bool(offsets.any()),
        converged=fit.converged,
    )
