"""Models give on a GPU what they give on the CPU, and their steps can be replayed as graphs."""

import numpy as np
import pytest
import torch

import dustgen
from dustgen import Galaxy, Maps, Model
from dustgen.galaxy import realisation
from dustgen.maps import Healpix
from dustgen.synthesis import generate_ensemble
from dustgen.synthesis.descent import WARM_UP, descend
from dustgen.synthesis.settings import ITERATIONS

STEPS = {"iterations": WARM_UP + 1, "scatter": "none"}
"""The last step is captured."""
ROUGH = 0.05
"""A descent magnifies rounding, and a CPU may take its gradients in half precision."""
NSIDE = 32
POLE = np.arange(12 * NSIDE**2) < 100
RANDOM = np.random.default_rng(0)
BANDS = dustgen.simulate(32, (217, 353, 857), seed=0, n=2, device="cpu")
CLOUDS = Maps(BANDS.data[:, 1:2], fields="IQU", freqs=353, unit="MJy/sr", periodic=True)
CLOUDS = CLOUDS.replace(pixel_size=Healpix(NSIDE).pixel_size)
CLOUD = CLOUDS[0]
INTENSITY = Maps(CLOUD.data[0, 0, 0], fields="I")
NOISE = 0.3 * INTENSITY.data.std() * RANDOM.normal(size=(2, *INTENSITY.sizes)).astype(np.float32)


def holed(maps):
    data = maps.data.copy()
    data[..., 8:13, 10:18] = np.nan
    return maps.replace(data=data, periodic=False)


def sloped(maps):
    return maps.replace(data=maps.data * np.geomspace(1, 300, maps.shape[1]), periodic=False)


def whole_sky(nside):
    """I, Q and U with random values, brighter towards the equator."""
    values = RANDOM.normal(size=(3, 12 * nside**2))
    level = 1 + 3 * np.sin(np.linspace(0, np.pi, values.shape[1])) ** 4
    stokes = level * [np.exp(0.2 * values[0]), 0.03 * values[1], 0.03 * values[2]]
    return Maps(stokes, fields="IQU", freqs=353, unit="MJy/sr", healpix=Healpix(nside, "G"))


def test_replayed_steps_are_those_of_the_cpu(on_both):
    def loss(x):
        return (x.cumsum(1).cosh() - 1).sum(1)

    def work(device):
        start = torch.linspace(-1, 2, 12, device=device).view(2, 6)
        return descend(loss, start, 8, history=3, replay=start.is_cuda).point

    on_both(work)


FLAT = {
    "natural scatter": (CLOUD, {"scatter": "natural", "iterations": WARM_UP + 2}),
    "bands": (BANDS[0], {"out_freqs": [100]}),
    "open examples": (holed(CLOUDS), {"size": 24, "lmin": 10, "lmax": 80}),
    "Q and U": (Maps(CLOUD.data[0, 0, 1:], fields="QU"), {}),
    "paper": (Maps(CLOUD.data[0, 0], fields="IEB"), {"model": "paper", "J": 2}),
    "paper in bands": (holed(BANDS[0]), {"model": "paper", "J": 1, "L": 2}),
    "unnamed maps": (Maps(BANDS.data[0, 0, :2], fields="a,b"), {}),
    "gaussian": (BANDS[0], {"model": "gaussian"}),
    "own envelope": (sloped(CLOUD), {}),
    "other envelope": (CLOUD, {"envelope": sloped(INTENSITY)}),
    "given field": (CLOUD, {"given": INTENSITY}),
    "given pixels": (CLOUD, {"given": holed(CLOUDS[1])}),
    "given large scales": (CLOUD, {"given": CLOUDS[1], "given_lmax": 30}),
    "given coarse Q and U": (
        CLOUD,
        {"given": Maps(CLOUD.data[0, 0, 1:, ::2, ::2], fields="QU", pixel_size=220)},
    ),
    "halves": (
        INTENSITY.replace(data=INTENSITY.data + NOISE.mean(0)),
        {"halves": [INTENSITY.replace(data=INTENSITY.data + noise) for noise in NOISE]},
    ),
}


@pytest.mark.parametrize("case", FLAT)
def test_flat_realisations(case, on_both):
    example, settings = FLAT[case]

    def work(device):
        model = Model(example, device=device, **STEPS | settings)
        assert bool(model.fitted.envelopes) == (case == "own envelope")
        assert bool(model.fitted.noise) == (case == "halves")
        return model.sample(2, seed=0).data

    on_both(work, ROUGH)


def test_a_saved_model_and_its_gradient(on_both, tmp_path):
    def work(device):
        Model(INTENSITY, model="gaussian", device=device, **STEPS).save(tmp_path / f"{device}.h5")
        model = Model.load(tmp_path / f"{device}.h5", device=device)
        generate_ensemble(model, 2, tmp_path / device, seed=0)
        return dustgen.read(tmp_path / device).data

    def gradient(device):
        x = torch.tensor(CLOUDS.data[1], device=device, requires_grad=True)
        model = Model(CLOUD, device=device)
        model.loss(x).backward()
        return [x.grad, *model.statistics(holed(CLOUD)).values()]

    on_both(work, ROUGH)
    on_both(gradient)


def test_denoising(on_both):
    noisy = holed(CLOUD.replace(data=CLOUD.data + 0.1 * NOISE[0]))
    options = {"iterations": WARM_UP + 1, "draws": 2, "seed": 0}
    level = 0.1 * NOISE.std()
    on_both(lambda device: dustgen.denoise(noisy, level, device=device, **options).data, ROUGH)


SKIES = {
    "from a flat example": (CLOUD, {"nside": NSIDE}),
    "with a template": (CLOUD, {"nside": NSIDE, "template": whole_sky(8), "footprint": POLE}),
    "from a whole sky": (whole_sky(NSIDE), {"footprint": POLE}),
}


@pytest.mark.parametrize("case", SKIES)
def test_skies(case, on_both, monkeypatch):
    monkeypatch.setattr("dustgen.synthesis.sphere.example.MOST_TILES", 2)
    example, options = SKIES[case]

    def work(device):
        scatter = "natural" if case == "from a flat example" else "none"
        model = Model(example, iterations=1, scatter=scatter, device=device)
        return model.sample(seed=0, **options).data

    on_both(work, ROUGH)


def test_the_galaxy(on_both, monkeypatch):
    # The model of its tiles is fitted to a large flat realisation, and kept for later calls.
    monkeypatch.setattr("dustgen.synthesis.sphere.tile_model.SIDES", (32, 32))
    monkeypatch.setattr(realisation, "_sampler", realisation._sampler.__wrapped__)
    monkeypatch.setitem(ITERATIONS, "default", (1, 1))

    def work(device):
        galaxy = Galaxy(iterations=1, device=device)
        return galaxy.realisation(0, nside=NSIDE, footprint=POLE).texture

    on_both(work, ROUGH)
