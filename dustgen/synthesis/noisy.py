"""Keeps the noise of an example out of its model."""

from collections.abc import Sequence

import numpy as np

from dustgen.maps import Maps
from dustgen.maps.domain import Domain
from dustgen.runtime import computation
from dustgen.stats.scales import resolved_scales
from dustgen.synthesis.denoising import MOST_EXCESS, DenoiseSettings, NoisyChannels, denoised
from dustgen.synthesis.noise_sources import DRAWS, find_noise

SEED = 0x6E6F697365
"""Of the realisations of the noise. It is none that the example's own noise is likely to have."""
SETTINGS = DenoiseSettings(iterations=8, draws=4)
NEGLIGIBLE = 0.05
"""Noise is left in if it has under this share of the power in every octave that is resolved."""
FLOOR_MARGIN, FLOOR_SHARE = 1.3, 0.1
"""A floor near the end of the resolved scales may be resampling error. It counts as noise only if
it has this share of the power in the octave that ends this many times sooner."""
PLAIN_DUST = 8.0
"""There is dust under the noise if, above some scale, it adds this many σ to the power."""


@computation()
def without_noise(example: Maps, halves: Sequence[Maps] | None, domain: Domain) -> tuple[Maps, str]:
    """The example to fit, and what was taken for noise; or the same example and "".

    The example is one from `each_example`, and the domain is its own.

    The noise is that of two half-mission maps, or else what the example records, or else what it
    plainly shows. The result is the same in every call.
    """

    def with_noise(count: int) -> NoisyChannels | None:
        found = find_noise(example, domain, count, SEED, halves=halves)
        return found and NoisyChannels.of(example, domain, found)

    def without_record() -> tuple[Maps, str]:
        cleaned, line = without_noise(example.replace(noise=None), None, domain)
        return (cleaned if line else example), line

    record = example.noise if halves is None else None
    if record and not record.is_white and example.pixel_size is None:
        return without_record()
    # One realisation of the noise is enough to tell whether it matters.
    noisy, is_known = with_noise(1), halves is not None or example.noise is not None
    if noisy is None or _is_negligible(noisy, is_known):
        return example, ""
    noisy = with_noise(DRAWS)
    assert noisy is not None
    if noisy.excess > MOST_EXCESS and record:
        # The record is not of these maps, which may have been filtered since.
        return without_record()
    if not _has_dust(noisy):
        return example, ""
    values, _, line = denoised(noisy, SETTINGS)
    return example.replace(data=values, noise=None), line


def _is_negligible(noisy: NoisyChannels, is_known: bool) -> bool:
    """Whether the noise is faint in every octave that a model would learn."""
    scales = resolved_scales(noisy.data, domain=noisy.spectra.domain)
    k, highest, limit = noisy.spectra.k, scales.high, NEGLIGIBLE
    if scales.cut and not is_known:
        highest, limit = highest / FLOOR_MARGIN, FLOOR_SHARE
    octaves = np.floor(np.log2(k / highest))
    weights = (octaves == np.unique(octaves[octaves < 0])[:, None]) * noisy.spectra.modes
    total, noise = (weights @ x.diagonal(0, 1, 2) for x in (noisy.total, noisy.noise))
    return bool((noise <= limit * total).all())


def _has_dust(noisy: NoisyChannels) -> bool:
    """Whether some channel has plainly more power than its noise, above some scale."""
    modes = noisy.spectra.modes[:, None]
    ratios = noisy.total.diagonal(0, 1, 2) / noisy.noise.diagonal(0, 1, 2).clip(1e-30)
    chance = np.sqrt(2 * modes.cumsum(0))
    return bool(((modes * (ratios - 1)).cumsum(0) > PLAIN_DUST * chance).any())
