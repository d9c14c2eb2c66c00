"""Realisations of the noise in maps, from each way in which it may be known."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from dustgen.errors import DustgenError
from dustgen.maps import Maps
from dustgen.maps.domain import Domain
from dustgen.maps.fourier import wavenumbers
from dustgen.maps.levels import in_units_of, noise_levels
from dustgen.maps.noise import Noise
from dustgen.maps.noise_draws import draw_noise
from dustgen.maps.orientation import reordering
from dustgen.maps.units import same_frequencies
from dustgen.runtime import generator
from dustgen.stats.standard import StandardMaps, standard_maps
from dustgen.synthesis.covariance import MatrixFilter, fit_covariance
from dustgen.synthesis.signal_spectrum import UNSURE, RingSpectra, beam_variance, fit_spectrum

DRAWS = 16
"""The realisations of the noise from which its spectrum is measured."""
FULL_RING = 50
"""The modes that a ring needs for its own power to count as much as a smooth spectrum."""
FLOOR_FROM, CORNER_FROM = 2.2, 2.9
"""A floor is looked for above the first wavenumber, by comparing the two sides of the second."""
FLATNESS, NEARLY_FLAT = 1.3, 1.65
"""The highest ratio of those powers on a floor, and in other maps once one has shown a floor. A k⁻²
law has 1.8."""
EVIDENCE = 25.0
"""The fall in χ², from that of one power law, that plainly shows a floor."""
LEAST_DUST = 4.0
"""At some scale the dust has at least this many times the power of its floor."""
GAUSSIAN_SHARE = 0.25
"""The least share of a floor's variance that is typical of its pixels. Point sources have less."""
DEPTH_REACH = 5.0
"""The σ, in pixels, over which the local variance of the noise is measured."""
UNEVEN = 2.0
"""The depth is uneven if that variance scatters this many times as much as by chance."""


class FoundNoise(NamedTuple):
    """Realisations (n, band, field, y, x) of the noise in some maps, and how it is known."""

    draws: np.ndarray
    source: str

    def rms(self, data: Maps) -> np.ndarray:
        """In a valid pixel, (band, field)."""
        return np.sqrt(np.square(self.draws[..., data.valid], dtype=float).mean((0, -1)))

    def describe(self, data: Maps) -> str:
        """Such as "the noise that the maps record, of rms 0.01 in Q, 0.02 in U"."""
        parts = []
        for name, unit, levels in zip(data.fields, data.units, self.rms(data).T, strict=True):
            if levels.any():
                ends = dict.fromkeys(f"{level:.2g}" for level in (levels.min(), levels.max()))
                parts.append(" ".join(filter(None, [" to ".join(ends), unit, "in", name])))
        return f"{self.source}, of rms {', '.join(parts) or 0}"


def find_noise(
    data: Maps,
    domain: Domain,
    count: int,
    seed: int,
    level: Any = None,
    samples: Maps | None = None,
    halves: Sequence[Maps] | None = None,
) -> FoundNoise | None:
    """Up to `count` realisations of the noise that is given, or else recorded, or else shown."""
    if samples is not None:
        if not isinstance(samples, Maps):
            raise DustgenError(
                f"noise_samples is a {type(samples).__name__}: wrap it, as in dustgen.Maps(array)"
            )
        draws = _values_like(data, samples[:count], "noise realisations")
        return FoundNoise(draws, "noise like the realisations")
    if halves is not None:
        draws = _noise_like(_half_difference(data, halves), domain, count, seed)
        return FoundNoise(draws, "the noise by which the halves differ")
    if level is not None or data.noise is not None:
        return FoundNoise(_stated_noise(data, level, count, seed), "the stated noise")
    rms = _shown_noise(data, domain)
    if rms is None:
        return None
    draws = torch.randn((count, *rms.shape), generator=generator(seed)).numpy() * rms
    return FoundNoise(draws, "the white noise on which the spectrum levels off")


def _stated_noise(data: Maps, level: Any, count: int, seed: int) -> np.ndarray:
    """Realisations (n, band, field, y, x) of the noise that maps record, or at another level."""
    if level is None:
        return draw_noise(data, count, generator(seed))
    stated = data.noise or Noise(1.0).for_channels(*data.sizes[1:3])
    if stated.smoothing.any():
        raise DustgenError(
            "these maps were smoothed, so their noise is not white: leave out --noise to use the "
            "spectrum that they record, or give realisations of it (--noise-samples)"
        )
    rms = noise_levels(level, data)
    if not (np.broadcast_to(rms, data.sizes[1:])[..., data.valid] >= 0).all():
        raise DustgenError(
            "the noise level is negative or missing where the data are valid: mask those pixels"
        )
    # The level replaces that of the white part, and any knee stays.
    unit_noise = data.replace(noise=Noise(**stated.to_record()).scaled(1 / stated.rms))
    return draw_noise(unit_noise, count, generator(seed)) * rms


def _values_like(data: Maps, maps: Maps, name: str) -> np.ndarray:
    """The values of maps that describe the data's noise, in its unit and stored as it is."""
    maps = maps.replace(data=reordering(maps, data).apply(maps.data, maps.fields), wcs=None)
    sizes = [size for size in (maps.pixel_size, data.pixel_size) if size]
    same_pixels = len(sizes) < 2 or math.isclose(*sizes, rel_tol=0.01)
    same_bands = not (maps.freqs and data.freqs) or same_frequencies(maps.freqs, data.freqs)
    same_maps = (maps.sizes[1:], maps.fields) == (data.sizes[1:], data.fields)
    if not (same_maps and same_pixels and same_bands):
        raise DustgenError(
            f"the {name} are {maps!r} and the data {data!r}: their grids, bands and fields must "
            "match"
        )
    maps = in_units_of(data, maps)
    if not maps.valid[data.valid].all():
        raise DustgenError(
            f"the {name} have invalid pixels where the data are valid: mask those in the data too"
        )
    return maps.data


def _half_difference(data: Maps, halves: Sequence[Maps]) -> np.ndarray:
    """(first − second) / 2, (band, field, y, x): a realisation of the noise in the halves' mean."""
    is_maps = isinstance(halves, list | tuple) and all(isinstance(x, Maps) for x in halves)
    if not isinstance(halves, Maps) and not is_maps:
        raise DustgenError("halves must be two dustgen.Maps, as in halves=(first, second)")
    sets = [halves] if isinstance(halves, Maps) else halves
    if (count := sum(map(len, sets))) != 2:
        raise DustgenError(f"the halves hold {count} realisations: give two, one from each half")
    first, second = np.concatenate([_values_like(data, x, "halves") for x in sets]).astype(float)

    difference = (first - second) / 2
    noise, residual, total = (
        x[..., data.valid].var(-1, dtype=float)
        for x in (difference, (first + second) / 2 - data.data[0], data.data[0])
    )
    if (noise <= 1e-12 * total).all():
        raise DustgenError(
            "the two halves are identical, so they say nothing of the noise: give one from each "
            "half of the mission"
        )
    # Their mean may be of other data than the maps, but only by noise and a little calibration.
    if (residual > 2.5 * noise + 0.01 * total).any() or (noise > 1.5 * total).any():
        raise DustgenError(
            "the mean of the halves is not the data: check that they show the same sky in the same "
            "unit, orientation and convention"
        )
    return difference


def _noise_like(difference: np.ndarray, domain: Domain, count: int, seed: int) -> np.ndarray:
    """Gaussian realisations with the spectra and the uneven depth of one, (band, field, y, x)."""
    draws = np.zeros((count, *difference.shape))
    standard = StandardMaps.of(difference, domain)
    maps, sizes = standard.values, standard.sizes
    is_noisy = sizes > 0
    maps = maps[torch.tensor(is_noisy)]
    covariance = fit_covariance([standard.tapered[torch.tensor(is_noisy)]], math.inf)
    white = irfft2(rfft2(maps) * covariance.whitening(domain.shape, len(maps)), s=domain.shape)
    depth = _relative_rms(white, domain, 1.0)
    fresh = torch.randn((count, *maps.shape), generator=generator(seed)).to(maps)
    coloured = MatrixFilter(covariance.root(domain.shape, len(maps))).on_pixels(fresh) * depth
    # That spectrum is too coarse for the steep fall of smoothed noise, which full rings measure.
    spectra = RingSpectra.of(domain)
    ratios = spectra.powers(maps[None]) / spectra.powers(coloured).clip(1e-30)
    gains = spectra.on_grid(np.sqrt(ratios) ** (spectra.modes / (spectra.modes + FULL_RING)))
    coloured = irfft2(rfft2(coloured) * gains, s=domain.shape)
    values = coloured[(..., *domain.box)].cpu().numpy() * sizes[is_noisy, None, None]
    draws.reshape(count, -1, *draws.shape[-2:])[(slice(None), is_noisy, *domain.source)] = values
    return draws


def _shown_noise(data: Maps, domain: Domain) -> np.ndarray | None:
    """The rms, (band, field, y, x), of white noise that maps plainly show, or None.

    A spectrum shows it by falling like dust's onto a level floor that fills most pixels.
    """
    if min(domain.extent) < 16:
        return None
    standard = standard_maps(data, domain)
    maps, sizes = standard.values, standard.sizes
    spectra = RingSpectra.of(domain)
    powers = spectra.powers_of_tapered(standard.tapered[None])
    inner, outer = (
        np.average(powers, 1, spectra.modes * (spectra.k > low) * (spectra.k <= high))
        for low, high in ((FLOOR_FROM, CORNER_FROM), (CORNER_FROM, math.inf))
    )
    is_level = (inner < FLATNESS * outer) & (outer < FLATNESS * inner)
    # No ring lies far under white noise, as some do under the bumps of resampling error.
    least = outer[:, None] * (0.95 - 5 * np.sqrt(2 / spectra.modes))
    is_level &= (powers > least).all(1)
    if not is_level.any():
        return None

    is_fine = wavenumbers(domain.shape, half=True, device=maps.device) > FLOOR_FROM
    fine = irfft2(rfft2(maps) * is_fine, s=domain.shape)
    squares = fine[:, domain.valid].square()
    # The median of a squared Gaussian is 0.455 of its mean.
    is_gaussian = (squares.median(1).values > 0.455 * GAUSSIAN_SHARE * squares.mean(1)).tolist()
    levels, is_plain, beam = np.zeros(len(maps)), False, beam_variance(data)
    for index in np.flatnonzero((inner < NEARLY_FLAT * outer) & is_gaussian):
        power, floor = powers[index], outer[index]
        fit = fit_spectrum(spectra, power, np.full_like(power, floor), beam, UNSURE)
        levels[index] = fit.level * floor
        has_dust = fit.signal.max() > LEAST_DUST * floor
        has_knee = _power_law_misfit(spectra, power) - fit.misfit > EVIDENCE
        is_plain |= bool(is_level[index] and has_dust and has_knee)
    if not is_plain:
        return None
    rms = np.zeros((len(maps), *data.shape))
    depth = _relative_rms(fine, domain, float(is_fine.float().mean()))[(..., *domain.box)]
    rms[(..., *domain.source)] = depth.cpu().numpy() * (sizes * np.sqrt(levels))[:, None, None]
    return rms.reshape(data.sizes[1:])


def _power_law_misfit(spectra: RingSpectra, power: np.ndarray) -> float:
    """The χ² of the best power law."""
    measured, errors = spectra.logarithm(power)
    return float(np.polyfit(np.log(spectra.k), measured, 1, w=1 / errors, full=True)[1][0])


def _relative_rms(noise: Tensor, domain: Domain, independent: float) -> Tensor:
    """The local rms of maps over their overall rms, or 1 where that varies only by chance.

    A share of their pixels is `independent`.
    """
    valid = domain.valid.cpu().numpy()
    weights = scipy.ndimage.gaussian_filter(valid.astype(float), DEPTH_REACH, mode="wrap").clip(
        1e-6
    )
    chance = math.sqrt(2 / (4 * math.pi * DEPTH_REACH**2 * independent))
    ratios = np.ones(noise.shape)
    for ratio, squares in zip(ratios, noise.square().cpu().numpy(), strict=True):
        local = scipy.ndimage.gaussian_filter(squares * valid, DEPTH_REACH, mode="wrap") / weights
        if local[valid].std() > UNEVEN * chance * local[valid].mean():
            ratio[:] = np.sqrt(local / local[valid].mean())
    return torch.tensor(ratios).to(noise)
