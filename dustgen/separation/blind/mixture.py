"""What the blind methods share: one field's channels at one resolution, their noise, and the way back to maps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps.beams import beam_transfer
from dustgen.maps.domain import Domain
from dustgen.separation.blind.grid import cropped, rotated, widths_in_pixels
from dustgen.separation.blind.shells import Shells
from dustgen.separation.blind.sources import UNPOLARISED, Source, identify, unmixing
from dustgen.separation.blind.starlet import starlet, starlet_filters
from dustgen.separation.channels import Channels
from dustgen.separation.result import Separation, make_result

LEAST_SIDE = 16


class Estimate(NamedTuple):
    """The sources of one field.

    Attributes
    ----------
    mixing
        (band, source), in units of each band's noise.
    variance
        (source, band): what the noise of each band adds to a pixel of each source.
    variation
        What changes of the spectra across the map add to the model of the channels.
    """

    maps: Tensor
    mixing: Tensor
    variance: Tensor
    variation: Tensor | None = None
    converged: bool = True


class Coefficients(NamedTuple):
    """Starlet details and the rms of their noise, (band, coefficient), both divided by a `level` for each band.

    The levels make the noise equal between the bands. Otherwise a noisy band would outrank a faint source.
    """

    values: Tensor
    noise: Tensor
    level: Tensor


@dataclass(frozen=True)
class Mixture:
    """One field at the widest beam, on a periodic grid.

    Attributes
    ----------
    values
        (band, y, x), in units of `noise`.
    noise
        The rms of each band's white noise before the beams were matched, in µK_RJ.
    smoothing, beams
        For each band, the FWHM in pixels of the Gaussian that matched it, and of its own beam beyond the finest.
    native
        Makes `values` as they were before matching.
    """

    values: Tensor
    noise: Tensor
    smoothing: Tensor
    beams: Tensor
    domain: Domain
    sources: Sequence[Source]
    native: Callable[[], Tensor]

    @cached_property
    def shells(self) -> Shells:
        return Shells.of(self.domain.shape, self.values.device)

    @property
    def known(self) -> Tensor:
        """The known spectra, (band, source), in units of the noise."""
        spectra = [s.spectrum / self.noise for s in self.sources if s.known and s.spectrum is not None]
        return torch.stack(spectra, 1) if spectra else self.noise.new_zeros(len(self.noise), 0)

    @property
    def free(self) -> Tensor:
        """Which sources have a spectrum to be found."""
        return torch.tensor([not source.known for source in self.sources], device=self.values.device)

    def scales(self, asked: int | None) -> int:
        """The number of starlet scales. By default the coarsest has about 16 independent values a side."""
        most = int(math.log2(min(self.domain.extent) / 4))
        if asked is not None and not (isinstance(asked, int) and 1 <= asked <= most):
            raise DustgenError(f"{asked!r} scales were asked for: these maps allow 1 to {most}")
        return max(2, most - 2) if asked is None else asked

    def inside(self, scale: int) -> Tensor:
        """The pixels at which a starlet scale does not feel the edges or holes."""
        weights = self.domain.weights(3 * 2**scale)
        return self.domain.valid if weights is None else weights > weights.max() / 2

    def scale_noise(self, scales: int) -> Tensor:
        """The covariance of each band's noise between starlet scales at one pixel, (band, scale, scale)."""
        filters = starlet_filters(self.domain.shape, scales, self.values.device).flatten(1)
        transfer = beam_transfer(self.shells.k, self.smoothing[:, None])[:, self.shells.index]
        power = (transfer**2 * self.shells.copies).flatten(1) / self.shells.copies.sum()
        return torch.stack([filters * band @ filters.T for band in power])

    def coefficients(self, scales: int) -> Coefficients:
        """Nearly independent starlet details.

        Each scale is divided by its second principal component, since what remains beside the brightest source is
        what limits the estimate of a spectrum.
        """
        details, noise = starlet(self.values, scales)[:-1], self.scale_noise(scales).diagonal(0, 1, 2).sqrt()
        values, levels = [], []
        for j, detail in enumerate(details):
            z = detail[:, :: 2**j, :: 2**j][:, self.inside(j)[:: 2**j, :: 2**j]]
            if z.shape[1] > len(z):
                size = torch.linalg.eigvalsh(z @ z.T / z.shape[1])[-2].clamp(min=noise[:, j].max() ** 2).sqrt()
                values.append(z / size)
                levels.append((noise[:, j, None] / size).expand_as(z))
        noise = torch.cat(levels, 1)
        level = noise.square().mean(1, keepdim=True).sqrt()
        return Coefficients(torch.cat(values, 1) / level, noise / level, level)

    def named(self, mixing: Tensor, sample: Coefficients) -> Tensor:
        """A mixing matrix of some coefficients as one of `values`, in the order and units of the sources."""
        return sample.level * identify(mixing, sample.values, self.sources, self.noise * sample.level[:, 0])

    def least_squares(self, mixing: Tensor) -> Estimate:
        """The unbiased sources of least noise. Mode by mode, bands count as far as their beams resolve it."""
        transfer = beam_transfer(self.shells.k[:, None], self.beams).clamp(min=1e-5)
        weights = unmixing(transfer[..., None] * mixing) * transfer[:, None]
        noise = beam_transfer(self.shells.k[:, None, None], self.smoothing)
        maps = self.shells.apply(self.shells.spread(weights), self.values)
        return Estimate(maps, mixing, self.mean_square(weights * noise))

    def mean_square(self, weights: Tensor) -> Tensor:
        """The mean over all modes of the square of weights (shell, source, band)."""
        return (weights**2 * self.shells.modes[:, None, None]).sum(0) / self.shells.modes.sum()


def separate_fields(data: Channels, sources: Sequence[Source], solve: Callable[[Mixture], Estimate]) -> Separation:
    """Match the beams and solve for each field on its own, with E and B in place of Q and U on flat maps."""
    matched, valid = data.matched(), data.valid
    if int(valid.sum()) < LEAST_SIDE**2:
        raise DustgenError(f"{int(valid.sum())} pixels are good in every channel: blind methods need {LEAST_SIDE**2}")
    if data.maps.healpix:
        domain, turn = Domain.from_mask(valid.cpu().numpy(), periodic=True, device=valid.device), ()
    else:
        domain, turn = Domain.of(data.maps, valid.device), data.maps.fields
        if min(domain.extent) < LEAST_SIDE:
            raise DustgenError(f"the maps are {domain.extent} pixels: blind methods need {LEAST_SIDE} a side")

    def embedded(values: Tensor) -> Tensor:
        return values if data.maps.healpix else rotated(domain.embed(values), turn, 1)

    beams, power = (
        data.beams(),
        data.noise.square().where(valid if data.noise.shape[-1] > 1 else valid.any(), torch.nan),
    )
    noise, grid = power.nanmean((2, 3)).sqrt(), embedded(matched.values)
    smoothing, own = widths_in_pixels(data, beams, beams.max()), widths_in_pixels(data, beams.min(0), beams)
    found = []
    for f, field in enumerate(data.maps.fields):
        present = [s for s in sources if field not in tuple("QUEB") or s.name not in UNPOLARISED]
        if not present:
            raise DustgenError(f"{sources[0].name} is not polarised: separate I alone, or add the CMB")
        unit = noise[:, f, None, None]
        mixture = Mixture(
            grid[:, f] / unit, noise[:, f], smoothing[:, f], own[:, f], domain, present,
            lambda f=f, unit=unit: embedded(data.values)[:, f] / unit,  # type: ignore[misc]
        )  # fmt: skip
        _check_distinct(mixture)
        found.append(_in_brightness(solve(mixture), mixture, sources))
    return _result(matched, sources, found, domain, turn, power / noise[..., None, None] ** 2)


def _check_distinct(mixture: Mixture) -> None:
    known = mixture.known
    if known.numel() and torch.linalg.svdvals(known / known.norm(dim=0))[-1] < 1e-8:
        names = ", ".join(s.name for s in mixture.sources if s.known)
        raise DustgenError(f"these bands cannot tell the spectra of {names} apart: leave one out")


def _in_brightness(estimate: Estimate, mixture: Mixture, sources: Sequence[Source]) -> Estimate:
    """The estimate in µK_RJ, with zeros for the sources that the field lacks."""
    place = estimate.mixing.new_tensor([[a is b for b in mixture.sources] for a in sources])
    return Estimate(
        torch.einsum("ij,jyx->iyx", place, estimate.maps),
        mixture.noise[:, None] * estimate.mixing @ place.T,
        place @ estimate.variance,
        None if estimate.variation is None else estimate.variation * mixture.noise[:, None, None],
        estimate.converged,
    )


def _result(
    data: Channels,
    sources: Sequence[Source],
    found: list[Estimate],
    domain: Domain,
    turn: tuple[str, ...],
    depth: Tensor,
) -> Separation:
    """`depth` is the variance of the noise over its mean, (band, field, y, x)."""

    def restored(fields: Sequence[Tensor]) -> Tensor:
        return cropped(rotated(torch.stack(list(fields), 1), turn, 1, back=True), domain, data.valid)

    names, maps = [s.name for s in sources], restored([e.maps for e in found])
    emission = {name: restored([e.mixing[:, i, None, None] * e.maps[i] for e in found]) for i, name in enumerate(names)}
    if variation := [e.variation for e in found if e.variation is not None]:
        emission["spectral variation"] = restored(variation)
    variance = torch.stack([e.variance for e in found])
    if {"Q", "U"} <= set(turn):
        stokes = [turn.index("Q"), turn.index("U")]
        variance[stokes] = variance[stokes].mean(0)
    errors = torch.einsum("fsb,bfyx->sfyx", variance, depth).sqrt().where(data.valid, torch.nan)
    return make_result(
        data,
        dict(zip(names, maps, strict=True)),
        emission,
        units={s.name: s.unit for s in sources},
        errors=dict(zip(names, errors, strict=True)),
        parameters={"mixing": torch.stack([e.mixing for e in found]) / data.scale.T[..., None]},
        diagnostics={"sources": names, "converged": all(e.converged for e in found)},
        pivots={s.name: data.bands[s.pivot].freq for s in sources if s.pivot is not None},
    )
