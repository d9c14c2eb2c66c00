"""The isotropic model of a tile, which is fitted to one realisation of a flat model.

A model holds no pixels, but it can draw some. They are brought to the tiles' scale, lose the scales
that are wider than a tile, and are measured in eight orientations.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from dustgen.maps import Maps
from dustgen.maps.domain import Domain
from dustgen.maps.fourier import to_modes, to_pixels, wavenumbers
from dustgen.maps.orientation import Reordering
from dustgen.maps.polarisation import eb_to_qu, qu_to_eb
from dustgen.stats.scales import Scales
from dustgen.synthesis.covariance import ROLL_OFF, fit_amplitudes, matrix_power
from dustgen.synthesis.fitting import Fit, Fitting
from dustgen.synthesis.sampler import Sampler
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.setup import Binning, fit_setup
from dustgen.synthesis.sphere.continued import ContinuedSpectra
from dustgen.synthesis.sphere.field import FieldCoupling
from dustgen.synthesis.target import Target, stacked
from dustgen.synthesis.transform import Transform, fit_transform
from dustgen.wph.transforms import resize, signed
from dustgen.wph.wavelets import fast_side, octave_count

HIGHEST = math.pi / ROLL_OFF
"""Tiles have full power up to this wavenumber, and none beyond π, in any direction."""
CYCLES = 2.0
"""Tiles lack the scales under about this many cycles along their side."""
SIDES = (128, 256)
"""The realisation is shrunk to no fewer pixels than the first. More than the second gain little."""
SEED = 0
"""Of that realisation, which is the same for every sky."""


@dataclass(frozen=True, eq=False)
class TileModel:
    """What a flat model says about a sphere.

    Attributes
    ----------
    fit
        The model of a tile. Its maps have Q and U, also where the flat model's have E and B.
    side, zoom
        The size of the realisation in the tiles' pixels, and their width in the flat model's.
    lowest
        The wavenumber in `high_pass`.
    spectra, mixture
        Of the texture's channels, with E and B for Q and U: their amplitudes on the flat model's
        pixels, and a root of their correlation matrix on large scales.
    means
        Of the channels, and of the first band's scaled maps.
    coupling
        To the large-scale field.
    """

    fit: Fit
    side: int
    zoom: float
    lowest: float
    spectra: ContinuedSpectra
    mixture: np.ndarray
    means: tuple[np.ndarray, np.ndarray]
    coupling: FieldCoupling

    @property
    def transform(self) -> Transform:
        return self.fit.fitted.setup.transform

    def high_pass(self, k: np.ndarray) -> np.ndarray:
        """The filter that leaves a tile its scales. k is in radians per pixel of the tile."""
        return -np.expm1(-((k / self.lowest) ** 2))


@torch.no_grad()
def fit_tiles(flat: Fit, settings: ModelSettings, zoom: float, tile_side: int) -> TileModel:
    """The model for tiles whose pixels are `zoom` times as wide as the flat model's.

    Where the flat model lacks those scales, the nearest that it has stand in.
    """
    zoom = max(zoom, 1, HIGHEST / flat.fitted.setup.scales.high)
    drawn_side = min(flat.fitted.template.shape)
    if settings.model == "default":
        drawn_side = min(drawn_side, fast_side(round(SIDES[1] * zoom)))
    side = min(drawn_side, max(fast_side(round(drawn_side / zoom)), SIDES[0]))
    example = _realisation(flat, settings, drawn_side)
    transform = _isotropic_transform(example, flat.fitted.setup.transform)
    scaled = transform.scaled(example.data)
    channels = transform.forward(scaled)[0]
    means = channels.mean((1, 2))

    # Wavenumbers are in the pixels that were drawn, until the texture is shrunk.
    lowest = 2 * math.pi * CYCLES / min(side, tile_side)
    k = wavenumbers(example.shape, half=True, device=channels.device).float()
    high_pass = -torch.expm1(-(k * (drawn_side / side) / lowest).square())
    small = irfft2(rfft2(channels) * high_pass, s=example.shape)
    coupling, texture = _no_coupling(transform).measured(channels - small, small)
    whole = channels - small + texture - means[:, None, None]
    spectra, mixture = _spectra(whole, coupling.pairs, flat.fitted.setup.scales.high)

    copies = [_turned(texture, side, eighths, coupling.pairs)[None] for eighths in range(8)]
    binning_side = min(side, tile_side)
    octaves = max(1, octave_count((binning_side, binning_side)) - 1)
    binning = Binning(binning_side, octaves, settings.L)
    fit = _fitted(copies, transform, example, settings, Scales(lowest / 2, HIGHEST, ""), binning)
    all_means = means.cpu().numpy(), scaled[0, 0].mean((1, 2)).cpu().numpy()
    return TileModel(fit, side, drawn_side / side, lowest, spectra, mixture, all_means, coupling)


def stokes_names(fields: tuple[str, ...]) -> tuple[str, ...]:
    """The fields of a sky: Q and U take the places of E and B."""
    if {"Q", "U"} <= set(fields) or not {"E", "B"} <= set(fields):
        return fields
    return tuple({"E": "Q", "B": "U"}.get(name, name) for name in fields)


def _realisation(flat: Fit, settings: ModelSettings, side: int) -> Maps:
    """Periodic maps with Q and U, which lie as a tile does: with a handedness of +1."""
    template, transform = flat.fitted.template, flat.fitted.setup.transform
    settings = replace(settings, scatter="none")
    sampler = Sampler(flat.fitted, flat.statistics, flat.resample, settings, (side, side), False)
    targets = sampler.targets(SEED, range(1))
    maps = sampler.draw(SEED, range(1), targets, (), None)[0]
    fields, pair = stokes_names(template.fields), list(transform.polarisation.pair)
    if fields != template.fields:
        first, second = maps[:, :, pair].unbind(2)
        maps[:, :, pair] = torch.stack(eb_to_qu(first, second), 2)
    data = np.empty((1, *template.sizes[1:3], side, side))
    replace(transform, units=abs(transform.units)).store(maps, data)
    data = Reordering(reverse_x=template.handedness < 0).apply(data, fields)
    return template.replace(data=data, fields=fields, wcs=None, convention=None, periodic=True)


def _isotropic_transform(example: Maps, flat: Transform) -> Transform:
    """Local channels, in which Q and U have no mean and the same unit."""
    copies = [example]
    for _ in range(3 if flat.polarisation.pair else 0):
        q, u = flat.polarisation.pair
        data = copies[-1].data.copy()
        data[:, :, q], data[:, :, u] = -copies[-1].data[:, :, u], copies[-1].data[:, :, q]
        copies.append(example.replace(data=data))
    domains = [Domain.of(example, flat.device)] * len(copies)
    if flat.polarisation.is_local:
        return fit_transform(copies, domains, flat.bands, polarisation="fractions")
    # The published models, and pure E or B, have a polarisation that does not scale with I.
    return fit_transform(copies, domains, flat.bands, polarisation="stokes")


def _no_coupling(transform: Transform) -> FieldCoupling:
    sources, polarisation = list(transform.sources), transform.polarisation
    fields, pairs = transform.units.shape[1], []
    for start in range(0, transform.units.size, fields) if polarisation.pair else ():
        q, u = (start + field for field in polarisation.pair)
        if q in sources and u in sources:
            pairs.append((sources.index(q), sources.index(u)))
    is_coupled = pairs and polarisation.intensity in sources
    intensity = sources.index(polarisation.intensity or 0) if is_coupled else None
    return FieldCoupling(intensity, tuple(pairs))


def _spectra(
    channels: Tensor, pairs: tuple[tuple[int, int], ...], highest: float
) -> tuple[ContinuedSpectra, np.ndarray]:
    """The `spectra` and `mixture` of periodic channels (channel, y, x)."""
    channels = channels.clone()
    for q, u in pairs:
        channels[q], channels[u] = (x.clone() for x in qu_to_eb(channels[q], channels[u]))
    covariance = fit_amplitudes([channels], highest)
    side = channels.shape[-1]
    k = wavenumbers((side, side), half=True, device=channels.device)
    white = (rfft2(channels) / covariance.amplitude((side, side)))[:, k * side < 2 * math.pi * 12]
    correlations = torch.corrcoef(torch.view_as_real(white[:, 1:]).flatten(1).double())
    mixture = (
        matrix_power(torch.atleast_2d(correlations).nan_to_num()[None], 0.5)[0]
        .float()
        .cpu()
        .numpy()
    )
    return ContinuedSpectra.of(covariance, covariance.log_amplitudes.cpu().numpy()), mixture


def _turned(texture: Tensor, side: int, eighths: int, pairs: tuple[tuple[int, int], ...]) -> Tensor:
    """A periodic texture on `side` pixels, turned by some eighths of a circle from x to y.

    At 45° it is periodic on a square √2 times as wide, where mode (x, y) moves to (x − y, x + y).
    """
    modes = resize(to_modes(texture), (side, side))
    if eighths % 2:
        wider = min((fast_side(round(share * side)) for share in (1.36, 1.39, 1.41)),
                    key=lambda one: abs(one - math.sqrt(2) * side))  # fmt: skip
        cycles = signed(torch.arange(side, device=texture.device), side)
        y, x = torch.meshgrid(cycles, cycles, indexing="ij")
        fits = x.abs() + y.abs() < wider // 2
        turned = modes.new_zeros(len(modes), wider, wider)
        turned[:, (x + y)[fits], (x - y)[fits]] = modes[:, fits]
        modes = turned
    maps = to_pixels(modes).real.rot90(eighths // 2, (2, 1)).contiguous()
    for q, u in pairs:
        p = torch.complex(maps[q], maps[u]) * 1j**eighths
        maps[q], maps[u] = p.real, p.imag
    return maps


def _fitted(
    copies: list[Tensor],
    transform: Transform,
    example: Maps,
    settings: ModelSettings,
    scales: Scales,
    binning: Binning,
) -> Fit:
    """The model whose target is the plain mean over the copies: a tile mixes all orientations."""
    everywhere = [np.ones(x.shape[-2:], bool) for x in copies]
    domains = [Domain.from_mask(x, periodic=True, device=transform.device) for x in everywhere]
    setup = fit_setup(transform, copies, domains, scales, binning)
    fitting = Fitting(settings, setup, copies, domains)
    for channels, domain in zip(copies, domains, strict=True):
        fitting.add(channels, domain)
    fitted, bootstrap = fitting.result(example[:0], "")
    mean = {name: x.mean(0, keepdim=True) for name, x in stacked(fitting.values).items()}
    return Fit(replace(fitted, target=Target(mean, {}, {}, 1)), bootstrap)
