"""Gaussian twins, against NumPy's transforms and the known statistics of Gaussian fields."""

import numpy as np
import pytest
import torch
from scipy.stats import kurtosis

from dustgen import DustgenError, stats


def clumpy_skies(count, shape):
    """Two maps to a sky, in very different units. The second is partly a shifted first."""
    rng = np.random.default_rng(0)
    a, b = rng.lognormal(0, 0.7, (2, count, *shape)) * rng.uniform(0.5, 1.5, (count, 1, 1))
    return np.stack([a, 1e-9 * (np.roll(a, (1, 2), (1, 2)) + b)], 1)


def twins_of(skies, seed=0, **options):
    return stats.gaussian_twins(skies, torch.Generator().manual_seed(seed), **options).numpy()


def cross_periodograms(skies):
    modes = np.fft.fft2(skies / np.array([1, 1e-9])[:, None, None])
    return modes[:, :, None] * modes[:, None].conj()


@pytest.mark.parametrize("shape", [(32, 32), (27, 40), (40, 27)])
def test_twins_keep_every_cross_periodogram_and_lose_the_tails(shape):
    skies = clumpy_skies(4, shape)
    twins = twins_of(skies)
    np.testing.assert_allclose(cross_periodograms(twins), cross_periodograms(skies), rtol=1e-6)
    assert kurtosis(skies, (2, 3)).min() > 2 and abs(kurtosis(twins, (2, 3))).max() < 0.6
    assert abs(np.corrcoef(twins[0, 0].ravel(), twins_of(skies, 1)[0, 0].ravel())[0, 1]) < 0.2
    np.testing.assert_array_equal(twins, twins_of(skies))
    one = twins_of(skies[0, 0])
    np.testing.assert_allclose(abs(np.fft.fft2(one)), abs(np.fft.fft2(skies[0, 0])))


@pytest.mark.parametrize("shape", [(8, 8), (7, 10), (10, 7)])
def test_twins_of_the_mean_spectra_have_gaussian_sample_variance(shape):
    skies = clumpy_skies(4000, shape)
    twins = twins_of(skies.astype(np.float32), spectra="mean")
    np.testing.assert_allclose(twins.mean((2, 3)), skies.mean((2, 3)), rtol=1e-5)
    true, found = (cross_periodograms(x).mean(0).reshape(4, -1)[:, 1:] for x in (skies, twins))
    assert abs(found / true - 1).max() < 0.12

    def scatter(x):
        """Of the variance of white noise, which is 1 for a Gaussian field."""
        variance = x[:, 0].var((1, 2))
        return variance.std() / variance.mean() / np.sqrt(2 / (np.prod(shape) - 1))

    assert scatter(twins) == pytest.approx(1, abs=0.05) and scatter(skies) > 3


@pytest.mark.parametrize(
    "skies, options, message",
    [
        (np.ones((2, 8, 8)), {"spectra": "all"}, "'own' or 'mean'"),
        (np.ma.masked_less(np.eye(8), 1), {}, "masked"),
        (torch.full((2, 8, 8), torch.nan), {}, "not finite"),
        (np.ones((0, 8, 8)), {}, "empty"),
        (np.ones((2, 1, 3, 1, 48)), {}, "HEALPix"),
    ],
)
def test_what_has_no_twin_is_refused(skies, options, message):
    with pytest.raises(DustgenError, match=message):
        twins_of(skies, **options)
