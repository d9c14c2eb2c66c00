import importlib.util
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

import dustgen
from dustgen import DustgenError, Maps, Model
from dustgen.maps import Noise
from dustgen.maps.domain import Domain
from dustgen.synthesis.sampler import Sampler
from dustgen.synthesis.transform import fit_transform
from dustgen.validation.scores import error_ratio, scores


@pytest.fixture(scope="module")
def reference():
    pytest.importorskip("pywph")
    spec = importlib.util.spec_from_file_location(
        "reference", Path(__file__).parents[2] / "scripts" / "reference.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def fraction(maps):
    return np.hypot(maps.field("Q"), maps.field("U")) / maps.field("I")


def test_realisations_are_new_physical_and_valid(cloud):
    samples = Model(cloud[0]).sample(4, seed=0)
    assert dustgen.validate(cloud[0], samples).passed
    assert (samples.fields, samples.units, samples.freqs) == (
        cloud.fields,
        cloud.units,
        cloud.freqs,
    )
    assert samples.field("I").min() > 0
    assert (fraction(samples) > fraction(cloud[0]).max()).mean() < 1e-3


def test_beats_the_published_scores(outside, reference, tmp_path):
    path = outside("mhd/ieb_128.npy")
    example = dustgen.read(path, fields="IEB")
    samples = Model(example, scatter="none").sample(2, seed=0)
    found = scores(example, samples)
    ratio, worst = error_ratio(found, reference.SCORES["ieb_128"])
    assert (
        ratio < 0.35 and worst < 0.6 and found["copy"] < reference.SCORES["ieb_128"]["copy"] + 0.05
    )
    dustgen.write(samples, tmp_path / "samples.npy")
    command = [
        sys.executable,
        outside("../tools/score.py"),
        path,
        tmp_path / "samples.npy",
        "--log",
        "0",
    ]
    assert found == pytest.approx(json.loads(subprocess.check_output(command)), abs=2e-4)


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("polarised", [True, False])
def test_the_paper_loss_is_pywph_s(bands, reference, polarised):
    example = (
        Maps(bands.data[0, 0], fields="IQU")
        if polarised
        else Maps(bands.field("I")[0], freqs=bands.freqs)
    )
    samples = Model(example, model="paper", iterations=3).sample(seed=0)
    oracle = reference.Reference(example)
    initial, final = samples.provenance["loss"]
    assert final == pytest.approx(
        oracle.evaluate(oracle.channels(samples), gradient=False)[0], rel=1e-3
    )
    assert final < initial


def test_the_baseline_has_the_spectrum_but_not_the_shapes(cloud):
    gaussian, default = (
        scores(cloud[0], Model(cloud[0], model=model, scatter="none", iterations=20).sample(seed=0))
        for model in ("gaussian", "default")
    )
    assert gaussian["spectrum"] < 0.15 and gaussian["flatness"] > 3 * default["flatness"]


def test_natural_scatter_is_that_of_true_draws():
    def spread(maps):
        return np.log(np.diff(maps.data, axis=-1).var((-2, -1))).std(0).mean()

    skies = dustgen.simulate(32, seed=1, n=48)
    natural, none = (
        Model(skies[0], scatter=s, iterations=15).sample(16, seed=0) for s in ("natural", "none")
    )
    assert 0.5 < spread(natural) / spread(skies) < 1.5 and spread(none) < 0.25 * spread(skies)


def test_a_realisation_depends_only_on_the_seed_and_its_number(bands, monkeypatch):
    # The limit is for the rounding of float32, which every CPU has.
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    model = Model(bands[0], iterations=3, device="cpu")
    together = model.sample(3, seed=5)
    alone = pickle.loads(pickle.dumps(model)).sample(seed=5, start=2)
    assert abs(together.data[2] - alone.data[0]).max() < 0.02 * alone.data.std()
    assert abs(together.data[1] - alone.data[0]).max() > alone.data.std()
    unseeded = model.sample()
    assert (model.sample(seed=unseeded.provenance["seed"]).data == unseeded.data).all()


def test_bands_keep_their_spectrum_and_decorrelation(bands):
    def measures(maps):
        p, ratio = (
            maps.field("Q") + 1j * maps.field("U"),
            np.log(maps.field("I")[:, -1] / maps.field("I")[:, 0]),
        )
        first, last = (p - p.mean((2, 3), keepdims=True))[0, [0, -1]]
        return (
            ratio.mean(),
            ratio.std(),
            1 - np.vdot(first, last).real / np.linalg.norm(first) / np.linalg.norm(last),
        )

    assert measures(Model(bands[0], scatter="none").sample(seed=0)) == pytest.approx(
        measures(bands[0]), rel=0.15
    )


@pytest.mark.parametrize("fields", ["IQU", "IEB", "QUI", "logNH,Q,U", "a,b,c"])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("kind", ["EB", "fractions"])
def test_channels_are_standard_and_invertible(bands, fields, count, kind):
    example = Maps(
        bands.data[:1, :count, [1, 2, 0] if fields == "QUI" else [0, 1, 2]], fields=fields
    )
    transform = fit_transform([example], [Domain.of(example)], polarisation=kind)
    x, back = transform.forward(transform.scaled(example.data)), np.empty_like(example.data)
    transform.store(transform.inverse(x), back)
    assert x.mean((2, 3)).abs().max() < 1e-3 and (x.std((2, 3)) - 1).abs().max() < 1e-3
    assert (abs(back - example.data).max((3, 4)) < 1e-4 * example.data.std((3, 4))).all()
    assert (transform.polarisation.intensity is not None) == (fields != "a,b,c")


@pytest.mark.parametrize("fields", [None, "I", "QU", "EB", "logNH,Q,U"])
def test_other_sets_of_channels(cloud, fields):
    data = cloud.data[0, 0, {"I": [0], "QU": [1, 2], "EB": [1, 2]}.get(fields, [0, 1, 2])]
    samples = Model(Maps(data, fields=fields), scatter="none", iterations=15).sample(seed=0)
    assert np.asarray(samples).shape == (1, *data.shape)
    assert np.square(samples.data).mean() == pytest.approx(np.square(data).mean(), rel=0.1)


@pytest.mark.parametrize("model", ["default", "paper"])
@pytest.mark.parametrize("shape", [(45, 45), (32, 64), (37, 53), (8, 9)])
def test_any_shape_with_the_axes_the_right_way_round(model, shape):
    stripes = gaussian_filter(np.random.default_rng(0).normal(size=shape), (0, 1.5), mode="wrap")
    (sample,) = np.asarray(
        Model(Maps(stripes, periodic=True), model=model, iterations=10).sample(seed=0)
    )
    assert (
        sample.shape == shape
        and np.diff(sample, axis=0).std() > 1.5 * np.diff(sample, axis=1).std()
    )


@pytest.mark.parametrize("size", [(96, 80), (32, 40)])
def test_another_size_keeps_the_pixel_scale(cloud, size):
    samples = Model(cloud[0], size=size, scatter="none", iterations=20).sample(seed=0)
    assert samples.shape == size and samples.pixel_size == cloud.pixel_size
    assert np.diff(samples.data).std((0, 3, 4)) == pytest.approx(
        np.diff(cloud[0].data).std((0, 3, 4)), rel=0.15
    )


@pytest.mark.parametrize("factor", [1e-6, 1e22])
def test_units_do_not_matter(cloud, factor):
    plain, scaled = (
        Model(cloud[0].replace(data=cloud.data[:1] * np.float32(f)), iterations=3)
        for f in (1, factor)
    )
    plain, scaled = plain.sample(seed=0).data, scaled.sample(seed=0).data / factor
    assert abs(scaled - plain).max() < 0.02 * plain.std()


def test_constant_channels_stay_constant(cloud):
    i, e, _ = cloud.data[0, 0]
    samples = Model(Maps([i, e, 0 * e], fields="IEB"), iterations=10).sample(seed=0)
    assert abs(samples.field("B")).max() < 1e-5 * samples.field("E").std()
    samples = Model(Maps([i, 3.7 * i], freqs=(300, 500)), iterations=10).sample(seed=0)
    assert samples.data[0, 1] == pytest.approx(3.7 * samples.data[0, 0], rel=1e-5)


@pytest.mark.parametrize("model", ["default", "paper"])
def test_a_blob_among_zeros(model):
    x = np.zeros((32, 32))
    x[10:13, 10:14] = 1
    initial, final = Model(Maps(x), model=model, iterations=10).sample(seed=0).provenance["loss"]
    assert final < 0.7 * initial


def test_a_ramp_leaves_no_cross():
    crop = np.log(dustgen.simulate(128, seed=0).data[0, 0, 0, :80, :96]) + np.linspace(0, 3, 96)
    samples = Model(Maps(crop), envelope="none", iterations=15).sample(4, seed=0)
    power = (abs(np.fft.fft2(np.asarray(samples))) ** 2).mean(0)
    assert (power[0, 8:40] / power[3:6, 8:40].mean(0)).mean() < 1.5
    assert (power[8:32, 0] / power[8:32, 3:6].mean(1)).mean() < 1.5


def test_each_realisation_of_a_skewed_map_has_a_sensible_histogram(cloud):
    x = cloud.data[0, 0, 0] ** 5
    samples = np.asarray(Model(Maps(x), iterations=20).sample(10, seed=0))
    ratios = np.percentile(samples, [5, 50, 99.5], axis=(1, 2)).T / np.percentile(x, [5, 50, 99.5])
    assert ratios.min() > 1 / 4 and ratios.max() < 4 and samples.max() < 5 * x.max()


def test_other_bands_follow_the_given_spectrum(cloud):
    samples = Model(cloud[0], out_freqs=(353, 100), beta=1.5, temperature=20, iterations=2).sample(
        seed=0
    )
    x = 0.04799243 / 20
    ratio = (100 / 353) ** 4.5 * np.expm1(353 * x) / np.expm1(100 * x)
    assert samples.field("I")[0, 1] == pytest.approx(ratio * samples.field("I")[0, 0], rel=1e-4)


def test_running_out_of_gpu_memory_halves_the_batch(cloud, monkeypatch):
    model, draw, sizes = Model(cloud[0], iterations=1, device="cpu"), Sampler.draw, []

    def cramped(self, seed, numbers, *rest):
        sizes.append(len(numbers))
        if len(numbers) > 2:
            raise torch.OutOfMemoryError
        return draw(self, seed, numbers, *rest)

    expected = model.sample(5, seed=0, batch=2)
    monkeypatch.setattr(Sampler, "draw", cramped)
    assert (model.sample(5, seed=0, batch=8).data == expected.data).all() and sizes == [5, 2, 2, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", ["default", "paper"])
def test_a_gpu_and_its_replayed_steps_agree_with_the_cpu(bands, model):
    cpu, gpu = (
        Model(bands[0], model=model, iterations=5, device=d).sample(2, seed=0)
        for d in ("cpu", "cuda")
    )
    assert gpu.provenance["loss"] == pytest.approx(cpu.provenance["loss"], rel=0.03)
    assert abs(gpu.data - cpu.data).max() < 0.05 * cpu.data.std()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"J": 6}, "largest J allowed is 5"),
        ({"model": "best"}, "default, paper, gaussian"),
        ({"iterations": -1}, "whole number"),
        ({"size": "big"}, "256x512"),
        ({"size": 16384, "model": "paper"}, "GB"),
        ({"out_freqs": [100]}, "--beta"),
        ({"beta": 1.5}, "--out-freqs"),
        ({"emphasis": {"beauty": 1}}, "euler"),
    ],
)
def test_mistakes(cloud, settings, message):
    with pytest.raises(DustgenError, match=message):
        Model(cloud[0], **settings)


def test_unfit_examples(cloud):
    for example, message in (
        ([], "no example"),
        (cloud.data, "wrap it"),
        (Maps(np.ones((16, 16))), "constant"),
    ):
        with pytest.raises(DustgenError, match=message):
            Model(example)


def test_realisations_have_the_examples_noise_only_in_its_bands_and_pixels(cloud):
    example = cloud[0].replace(noise=Noise(0.01).for_channels(1, 3))
    holed = example.replace(data=np.where(np.arange(64) < 8, np.nan, example.data))

    def noise(**settings):
        return Model(example, iterations=0, **settings).sample(seed=0).noise

    assert (noise().rms == 0.01).all()
    assert noise(out_freqs=100, beta=1.5, temperature=20) is None
    assert noise(given=holed) is None
