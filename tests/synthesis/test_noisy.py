"""What is taken for noise in an example, and what is left of the dust."""

import re

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import dustgen
from dustgen import DustgenError, Maps, Model
from dustgen.maps import Noise
from dustgen.maps.domain import Domain
from dustgen.synthesis.noisy import without_noise

SIDE = 128
K = 2 * np.pi * np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIDE)] * 2))


def white(seed):
    return np.random.default_rng(seed).normal(size=(SIDE, SIDE))


def gaussian(slope, seed=0, damping=0.0):
    amplitude = (K > 0) * K.clip(1e-3) ** (slope / 2) * np.exp(-damping * K / 2)
    field = np.fft.ifft2(np.fft.fft2(white(seed)) * amplitude).real
    return field / field.std()


def lognormal():
    field = np.exp(0.5 * gaussian(-2.5, damping=0.8))
    return field / field.std()


def as_maps(values, fields="I", **options):
    return Maps(values, fields=fields, **{"periodic": True, "pixel_size": 5} | options)


def cleaned(maps, halves=None):
    return without_noise(maps, halves, Domain.of(maps))


def octaves(values):
    """Power in the five finest octaves. The last takes in the corners."""
    power = abs(np.fft.fft2(np.squeeze(values))) ** 2
    edges = [*np.pi / 2.0 ** np.arange(5, 0, -1), 9]
    return np.histogram(K, edges, weights=power)[0]


@pytest.mark.parametrize("stated", [None, 1.0, 0.5, 1.1, 30.0])
def test_white_noise_is_removed_whatever_is_stated(stated):
    clean, line = cleaned(as_maps(lognormal() + white(1), noise=stated))
    ratios = octaves(clean.data) / octaves(lognormal())
    assert ratios[:-1] == pytest.approx(1, abs=0.2) and 0.5 < ratios[-1] < 2
    assert clean.data.min() > 0 and clean.noise is None
    assert clean.data.mean() == pytest.approx(lognormal().mean(), rel=0.02)
    level_and_factor = [float(number) for number in re.findall(r"\d[\d.]*", line)]
    assert np.prod(level_and_factor) == pytest.approx(1, abs=0.05)


def test_realisations_of_a_noisy_example_lack_the_noise():
    noisy = as_maps(lognormal() + white(1))
    sample = Model(noisy, scatter="none", iterations=10).sample(seed=0)
    assert octaves(sample.data)[:-1] == pytest.approx(octaves(lognormal())[:-1], rel=0.2)
    assert sample.data.min() > 0


def test_a_signed_map_stays_signed_and_the_result_is_repeatable():
    noisy = as_maps(gaussian(-3) + white(1))
    first, second = (cleaned(noisy)[0].data for _ in range(2))
    assert np.array_equal(first, second)
    assert first.min() == pytest.approx(gaussian(-3).min(), rel=0.25)


def test_a_clean_intensity_beside_noisy_polarisation_is_kept():
    i = lognormal()
    q, u = (0.05 * i * gaussian(-3.5, seed) for seed in (2, 3))
    noisy = as_maps([i, q + q.std() * white(4), u + u.std() * white(5)], "IQU")
    clean, line = cleaned(noisy)
    assert np.array_equal(clean.field("I"), noisy.field("I"))
    assert "in Q" in line and "in I" not in line
    assert (clean.field("Q") - q).std() < 0.45 * q.std()
    fraction = np.hypot(clean.field("Q"), clean.field("U")) / i
    assert fraction.max() < 1.5 * (np.hypot(q, u) / i).max()


def with_sources():
    values = gaussian(-3)
    values.flat[np.random.default_rng(0).integers(SIDE**2, size=30)] += 30
    return values


@pytest.mark.parametrize(
    "maps",
    [
        *(as_maps(gaussian(slope)) for slope in (0, -0.5, -1, -2, -3)),
        as_maps(lognormal()[:90, :70], periodic=False),
        as_maps(gaussian_filter(white(0), 0.4)),
        as_maps(gaussian_filter(lognormal(), 3, mode="wrap") + 1e-4 * white(1)),
        as_maps(with_sources()),
        as_maps(lognormal(), noise=1e-3),
        as_maps(white(0), noise=1.0),
    ],
)
def test_maps_without_noise_that_matters_are_left_alone(maps):
    same, line = cleaned(maps)
    assert same is maps and line == ""


def test_the_simulated_cloud_is_left_alone(cloud, bands):
    assert [cleaned(maps[0])[1] for maps in (cloud, bands)] == ["", ""]


def test_halves_describe_correlated_noise_of_uneven_depth():
    depth = np.linspace(0.5, 2.5, SIDE)
    noises = [depth * gaussian_filter(white(seed), 0.6, mode="wrap") for seed in (1, 2)]
    halves = [as_maps(lognormal() + noise) for noise in noises]
    full = as_maps(lognormal() + sum(noises) / 2)
    for clean in (
        cleaned(full, halves)[0],
        dustgen.denoise(full, halves=halves, seed=0),
    ):
        assert octaves(clean.data)[:-1] == pytest.approx(octaves(lognormal())[:-1], rel=0.2)
        # The shallow side is left no rougher than the deep one.
        steps, true = (np.diff(np.log(x), axis=-2).squeeze() for x in (clean.data, lognormal()))
        sides = [steps[:, side].std() / true[:, side].std() for side in (np.s_[:40], np.s_[-40:])]
        assert sides[1] == pytest.approx(sides[0], rel=0.3)


def test_halves_may_have_another_unit():
    first, second = (lognormal() + white(seed) for seed in (1, 2))
    full = as_maps((first + second) / 2, unit="mK_RJ", freqs=[353])
    halves = [as_maps(1e3 * x, unit="uK_RJ", freqs=[353]) for x in (first, second)]
    line = cleaned(full, halves)[1]
    assert "halves" in line and "0.7" in line and "mK_RJ" in line


def test_halves_that_do_not_fit():
    first, second = (lognormal() + white(seed) for seed in (1, 2))
    full = as_maps((first + second) / 2)
    for halves, message in (
        ([as_maps(first)] * 2, "identical"),
        ([as_maps(first)], "give two"),
        ([first, second], "two dustgen.Maps"),
        ([as_maps(first[:64]), as_maps(second[:64])], "must match"),
        ([as_maps(first, "E"), as_maps(second, "E")], "must match"),
        ([as_maps(first[::-1]), as_maps(second[::-1])], "orientation"),
        ([as_maps(1e3 * first), as_maps(1e3 * second)], "same unit"),
    ):
        with pytest.raises(DustgenError, match=message):
            cleaned(full, halves)
    with pytest.raises(DustgenError, match="one way"):
        dustgen.denoise(full, Noise(1.0), halves=[as_maps(first), as_maps(second)])


def test_denoise_finds_noise_that_is_plainly_shown():
    clean = dustgen.denoise(as_maps(lognormal() + white(1)), seed=0)
    assert "white noise" in clean.provenance["noise"]
    assert (clean.data - lognormal()).std() < 0.45
