"""Maps that have the data's statistics once noise is added (Régaldo-Saint Blancard et al. 2021).

It is the descent of synthesis, from a filter of the data, with a forward map that adds noise. The
data say little of the scales that the noise swamps, so the power there is set by a smooth spectrum.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from dustgen.errors import DustgenError, whole_number
from dustgen.maps import Maps
from dustgen.maps.domain import Domain
from dustgen.maps.noise import Noise
from dustgen.runtime import Progress, computation, pick_device, pick_seed
from dustgen.settings import Settings
from dustgen.stats.scales import CORNER, Scales
from dustgen.synthesis import cost
from dustgen.synthesis.covariance import (
    shape_of,
)
from dustgen.synthesis.dust_prior import DustPrior
from dustgen.synthesis.examples import each_example, example_sets
from dustgen.synthesis.noise_sources import DRAWS, FoundNoise, find_noise
from dustgen.synthesis.parametrisation import Free, Preconditioner, solve, total_loss
from dustgen.synthesis.restoring import Shares, restored
from dustgen.synthesis.sampler import DESCENT
from dustgen.synthesis.settings import MOST_ITERATIONS
from dustgen.synthesis.setup import Binning, ChannelMaps, fit_setup
from dustgen.synthesis.signal_spectrum import (
    RingSpectra,
    beam_variance,
    noise_factors,
    signal_covariance,
)
from dustgen.synthesis.statistics.base import LossWeights
from dustgen.synthesis.statistics.histogram import Histograms
from dustgen.synthesis.statistics.minkowski import MinkowskiFunctionals
from dustgen.synthesis.statistics.scattering import ScatteringCovariances
from dustgen.synthesis.statistics.spectrum import PowerSpectra
from dustgen.synthesis.target import measure
from dustgen.synthesis.transform import Transform, fit_transform
from dustgen.version import __version__
from dustgen.wph.wavelets import octave_count

STATISTICS = (MinkowskiFunctionals, Histograms, PowerSpectra, ScatteringCovariances)
WEIGHTS = LossWeights(
    spectrum=3,
    anisotropy=0,
    histogram=2,
    perimeter=0,
    euler=0,
    views=0.3,
    norms=1.5,
    sectors=0.7,
    linear=0.25,
    skew=0.7,
    moduli=0.5,
    cross=1,
    decay=1,
)
"""Noise hides the level sets and the finer anisotropy, and makes the spectrum harder to hold."""
CLOSE_ENOUGH = 1.15
"""The descent stops at this share of the mismatch between draws of the noise, before it fits
them."""
MOST_EXCESS = 1.5
"""Noise with more than this many times the data's power is not the noise of those data."""
MOST_DRAWS = 1024


@dataclass(frozen=True)
class DenoiseSettings(Settings):
    """The settings of `denoise`, which describes them."""

    task = "denoise"

    iterations: int = 20
    draws: int = 8

    def __post_init__(self) -> None:
        self._keep("iterations", whole_number("iterations", self.iterations, 0, MOST_ITERATIONS))
        self._keep("draws", whole_number("draws", self.draws, 2, MOST_DRAWS) // 2 * 2)


@computation()
def denoise(
    data: Maps,
    noise: Any = None,
    *,
    noise_samples: Maps | None = None,
    halves: Sequence[Maps] | None = None,
    iterations: int = 20,
    draws: int = 8,
    seed: int | None = None,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
) -> Maps:
    """Maps with the auto and cross statistics that the data would have without their noise.

    They minimise the mismatch between the statistics of the data and the mean statistics of the
    maps plus noise (Régaldo-Saint Blancard et al. 2021). They follow the data where the signal is
    strong, and only its statistics elsewhere, so they can be a model's example.

    Parameters
    ----------
    data
        One realisation of flat maps.
    noise
        A `Noise`; or the rms of white noise in a pixel, in the data's unit: one value, one per band
        or field, an array (band, field), or maps of it. By default it is `data.noise`, or else
        the white noise that the data plainly show.
    noise_samples
        In its place, realisations of any noise whose sign is as likely either way, such as the CMB.
    halves
        In its place, the two half-mission maps whose mean the data are.
    iterations
        The most steps of the descent.
    draws
        How many noisy copies are measured at each step, in pairs whose noise has opposite signs.
    seed
        Of the noise. By default a fresh one, which the provenance records.
    device
        "auto", "cpu", "cuda" or "cuda:N".
    progress
        Called with the steps done and the total.

    Returns
    -------
    Maps
        Like the data, with no `noise`.
    """
    sets, settings = example_sets(data), DenoiseSettings(iterations, draws)
    if len(data) != 1:
        raise DustgenError(f"the data hold {len(data)} realisations: give one, such as maps[0]")
    data, device, seed = next(each_example(sets)), pick_device(device), pick_seed(seed)
    if sum(way is not None for way in (noise, noise_samples, halves)) > 1:
        raise DustgenError(
            "describe the noise in one way: by its rms (--noise), by realisations "
            "(--noise-samples) or by half-mission maps (--halves)"
        )
    if isinstance(noise, Noise):
        data, noise = data.replace(noise=noise.for_channels(*data.sizes[1:3])), None

    domain, count = Domain.of(data, device), max(DRAWS, settings.draws // 2)
    found = find_noise(data, domain, count, seed, noise, noise_samples, halves)
    if found is None:
        raise DustgenError(
            "the maps neither record noise nor plainly show it: describe the noise by its rms "
            "(--noise), by realisations (--noise-samples) or by half-mission maps (--halves)"
        )
    noisy = NoisyChannels.of(data, domain, found)
    if noisy.excess > MOST_EXCESS:
        raise DustgenError(
            f"the noise has {noisy.excess:.3g} times the data's power at the finest scales: check "
            "its level and unit. If the maps were smoothed or resampled it is not white, so give "
            "realisations of it (--noise-samples)"
        )
    values, losses, line = denoised(noisy, settings, progress)
    provenance = {
        "version": __version__,
        "seed": seed,
        "settings": {"task": settings.task, **settings.to_record()},
        "example_hash": data.digest(),
        "noise": line,
        "loss": losses,
    }
    return data.replace(data=values, noise=None, provenance=provenance, notes=())


@dataclass(frozen=True, eq=False)
class NoisyChannels:
    """Data and realisations of their noise, as channels in which the two add.

    Attributes
    ----------
    observed, noises
        (n, channel, y, x), on the working grid.
    total, noise
        Their auto and cross spectra, (ring, channel, channel).
    is_exact
        (band, field): the maps that have no noise.
    description
        What the noise is, in words.
    """

    data: Maps
    transform: Transform
    spectra: RingSpectra
    observed: Tensor
    noises: Tensor
    total: np.ndarray
    noise: np.ndarray
    is_exact: np.ndarray
    description: str

    @classmethod
    def of(cls, data: Maps, domain: Domain, found: FoundNoise) -> Self:
        transform = fit_transform([data], [domain], linear=True)
        observed = transform.channels_on(data.data, domain)
        noises, spectra = _noise_channels(found, transform, domain), RingSpectra.of(domain)
        total, noise = spectra.matrices(observed), spectra.matrices(noises)
        is_exact, words = found.rms(data) == 0, found.describe(data)
        return cls(data, transform, spectra, observed, noises, total, noise, is_exact, words)

    @property
    def excess(self) -> float:
        """The noise's power over the data's at the finest scales, in the worst channel."""
        pairs = zip(self.total.diagonal(0, 1, 2).T, self.noise.diagonal(0, 1, 2).T, strict=True)
        return 1 / max(min(self.spectra.noise_ratio(*pair) for pair in pairs), 1e-30)


def denoised(
    noisy: NoisyChannels, settings: DenoiseSettings, progress: Progress | None = None
) -> tuple[np.ndarray, list[float], str]:
    """Values like the data's, the mismatch before and after the descent, and the noise in words."""
    data, transform, spectra = noisy.data, noisy.transform, noisy.spectra
    copies, device = settings.draws * data.sizes[1] * data.sizes[2], transform.device
    cost.check_room(cost.estimate("default", copies, data.shape, settings.iterations, device))

    beam, fields = beam_variance(data), np.array(transform.sources) % data.sizes[2]
    factors = noise_factors(spectra, noisy.total, noisy.noise, beam)
    noise = noisy.noise * np.outer(factors, factors)
    noises = noisy.noises * noisy.noises.new_tensor(factors)[:, None, None]
    shares = Shares.of(spectra, signal_covariance(spectra, noisy.total, noise, fields, beam), noise)
    wanted = shares.expected_power(noisy.total).T

    start, prior = _first_estimate(noisy, noises, shares)
    start = _with_power(start, wanted, prior, spectra)
    root = shares.colouring(np.sqrt(shares.signal * (1 - shares.signal)))
    step = Preconditioner(root, start.shape[1], shape_of(start))
    free = Free(transform, start, step, prior.brightness(start))
    added = noises[: settings.draws // 2]
    added = torch.cat([added, -added])
    maps, losses = _descend(free, prior, noisy.observed, added, settings.iterations, progress)
    maps = transform.inverse(prior(_with_power(transform.forward(maps), wanted, prior, spectra)))

    values, domain = np.full(data.sizes, np.nan, data.data.dtype), spectra.domain
    transform.store(maps[(..., *domain.box)], values[(..., *domain.source)])
    values[:, noisy.is_exact] = data.data[:, noisy.is_exact]
    values[..., ~data.valid] = np.nan
    line, furthest = noisy.description, factors[np.abs(np.log(factors)).argmax()]
    if abs(furthest - 1) > 0.05:
        line += f", times up to {furthest:.3g}, as the maps show"
    return values, losses[0].tolist(), line


def _first_estimate(
    noisy: NoisyChannels, noises: Tensor, shares: Shares
) -> tuple[Tensor, DustPrior]:
    """Free channels and their prior. A second pass finds the polarisation that I does not give."""
    observed = noisy.observed
    prior = DustPrior.of(noisy.data, noisy.transform, observed, shares)
    first = restored(observed, noises, shares, prior.brightness)
    polarised = prior.polarised_like(first, shares)
    if polarised is prior:
        return first, prior
    rest = polarised.unexplained(observed, first)
    second = restored(rest, noises, shares, lambda _: prior.brightness(first))
    fields = np.array(noisy.transform.sources) % noisy.data.sizes[2]
    is_intensity = torch.tensor(fields == prior.intensity, device=first.device)
    return first.where(is_intensity[:, None, None], second), polarised


def _with_power(
    channels: Tensor, wanted: np.ndarray, prior: DustPrior, spectra: RingSpectra
) -> Tensor:
    """Channels filtered so that, through the prior, they have the wanted power and a mean of 0."""
    shape, valid = shape_of(channels), spectra.domain.valid
    for _ in range(3):
        gains = np.sqrt(wanted / spectra.powers(prior(channels)).clip(1e-30)).clip(0.5, 2)
        channels = irfft2(rfft2(channels) * spectra.on_grid(gains, mean=1.0), s=shape)
        channels = channels - prior(channels)[..., valid].mean(-1)[..., None, None]
    return channels


def _descend(
    free: Free,
    prior: DustPrior,
    observed: Tensor,
    added: Tensor,
    iterations: int,
    progress: Progress | None,
) -> tuple[Tensor, Tensor]:
    """Scaled maps, before the prior, and their losses. Holes and padding count as map."""
    shape = shape_of(observed)
    whole = Domain.from_mask(np.ones(shape, bool), periodic=True, device=observed.device)
    binning = Binning(min(shape), J=max(1, octave_count(shape) - 1), L=4, rings_per_octave=3)
    setup = fit_setup(free.transform, [observed], [whole], Scales(0, CORNER, ""), binning)
    example = ChannelMaps(observed, setup)
    statistics = [kind(setup, kind.fit([example])) for kind in STATISTICS]
    target = measure(statistics, example)
    loss = total_loss(statistics, target, shape, WEIGHTS)

    def observe(channels: Tensor) -> Tensor:
        return prior(channels) + added

    # The mismatch that the noise alone makes between one copy and the mean of many.
    each = measure(statistics, ChannelMaps(observe(free.start), setup))
    mean = {name: x.mean(0).expand_as(x) for name, x in each.items()}
    chance = float(loss(each, mean).mean()) * len(added) / (len(added) - 1)

    options = {**DESCENT, "iterations": iterations, "enough": CLOSE_ENOUGH * chance}
    return solve(free, statistics, loss, target, observe, progress=progress, **options)


def _noise_channels(found: FoundNoise, transform: Transform, domain: Domain) -> Tensor:
    """What noise adds to the channels, whose holes and padding are filled smoothly."""
    scaled = transform.scaled(found.draws)
    grid = domain.embed(scaled)
    # The means are left out, since rounding them would swamp faint noise.
    mixing = replace(transform.mixing, means=torch.zeros_like(transform.mixing.means))
    return replace(transform, mixing=mixing).forward(grid)
