"""Skies, separation, validation, inference and statistics are the same on a GPU as on the CPU."""

from functools import cache

import numpy as np
import pytest
import torch

import dustgen
from dustgen import Maps, sky, stats, wph
from dustgen.inference import GalaxyPatches, Realisations, Simulator, SurveySkies, transform
from dustgen.maps import Flat, Healpix, Sphere
from dustgen.maps.domain import Domain
from dustgen.separation import METHODS
from dustgen.separation.parametric.sampler import Effort

RANDOM = np.random.default_rng(0)
DUST = dustgen.simulate(32, (217, 353, 857), seed=0, n=4, width=8, device="cpu")
PLANCK = sky.instrument("planck").select([30, 70, 143, 217, 353, 545])
ANY = 2.0
"""A real GPU draws other random numbers, so that only the size of such a result is known."""


def holed(maps):
    data = maps.data.copy()
    data[..., 8:13, 10:18] = np.nan
    return maps.replace(data=data, periodic=False)


def whole_skies(n, nside):
    values = RANDOM.normal(size=(n, 1, 3, 1, 12 * nside**2)) * [[[0.2]], [[0.03]], [[0.03]]]
    values[:, :, 0] = np.exp(values[:, :, 0])
    return Maps(values, fields="IQU", freqs=353, unit="MJy/sr", healpix=Healpix(nside, "G"))


def test_clouds(on_both):
    cubes = RANDOM.random((4, 3, 16, 16))
    on_both(lambda device: dustgen.simulate(16, (100, 353), seed=0, n=2, device=device).data)
    on_both(lambda device: dustgen.simulate(cubes=cubes, device=device).data)


def test_spectra(on_both):
    def work(device):
        model = sky.SkyModel(["cmb", "synchrotron", "dust"], PLANCK, device=device).positive()
        truth = {"cmb": torch.linspace(-80, 80, 4, device=device), "synchrotron": 40, "dust": 25}
        best = sky.fit(model, model.predict(truth), noise=0.01)
        values = torch.tensor(DUST.data[0, :, 0, 0].T, device=device)
        return [
            best.values["dust"],
            sky.fit_mbb(values, DUST.freqs, "MJy/sr").beta,
            sky.continue_spectrum(DUST[0], [95], device=device).data,
            sky.dust_power(DUST[0], ell=200, device=device),
        ]

    on_both(work)


@pytest.mark.parametrize("dust", [DUST[:2], holed(DUST[0])], ids=["periodic", "open"])
def test_observations(dust, on_both):
    options = {"components": "cmb,synchrotron,freefree,ame,sz,co", "r": 0.1, "seed": 0}
    on_both(lambda device: dustgen.observe(dust, "so_sat+wmap", device=device, **options).data.data)


@pytest.mark.parametrize("dust", ["gaussian", whole_skies(1, 8)], ids=["gaussian", "maps"])
def test_observations_of_the_sphere(dust, on_both):
    def work(device):
        return dustgen.observe(dust, PLANCK, nside=8, splits=2, seed=0, device=device).data.data

    on_both(work, uses_gpu=False)


@cache
def observed(grid):
    options = {"components": "cmb", "seed": 0, "device": "cpu"}
    if grid == "sphere":
        return dustgen.observe(whole_skies(1, 8), PLANCK, fields="QU", **options).data
    dust = dustgen.simulate(18, (217, 353, 857), seed=0, width=8, device="cpu")
    data = dustgen.observe(dust, PLANCK, fields="I" if grid == "open" else "QU", **options).data
    return holed(data) if grid == "open" else data


SHARED = {"shared": "dust.beta", "fixed": {"dust.temperature": 20}}
SEPARATIONS = {
    **{method: (method, {}) for method in METHODS},
    "gibbs": ("gibbs", {"chains": 2, "draws": 20, "thin": 1}),
    "needlets": ("ilc", {"scales": 2}),
    "shared": ("parametric", SHARED),
    "regions": ("parametric", {**SHARED, "regions": 4}),
}


@pytest.fixture
def short_chains(monkeypatch):
    """Every kind of step is taken, but only a few times."""
    for name, value in {
        "gibbs.method.LEAST_WARM_UP": 4,
        "gibbs.chains.MOST_STRIDES": 1,
        "gibbs.selection.FIT_STEPS": 3,
        "gibbs.selection.MOST_ROUNDS": 1,
        "gibbs.completion.MOST_STEPS": 2,
        "parametric.regional_sampler.EFFORTS": [Effort(2, 1, 4, 1)],
    }.items():
        monkeypatch.setattr(f"dustgen.separation.{name}", value)


@pytest.mark.parametrize("grid", ["periodic", "open", "sphere"])
@pytest.mark.parametrize("case", SEPARATIONS)
def test_separations(case, grid, on_both, short_chains):
    (method, options), data = SEPARATIONS[case], observed(grid)
    options = {"components": "cmb,dust", "seed": 0, **options}
    on_both(
        lambda device: dustgen.separate(data, method, device=device, **options)["dust"].data,
        ANY if "draws" in options else 0.01,
    )


@pytest.mark.parametrize("options", [{}, SHARED], ids=["by pixel", "shared"])
def test_posteriors(options, on_both, short_chains):
    truth = {"cmb": 70, "dust": np.array([[100, 150]]), "dust.beta": 1.6}
    values = sky.SkyModel(["cmb", "dust"], PLANCK.freqs).predict(truth)
    data = Maps(values.permute(2, 0, 1).numpy(), freqs=PLANCK.freqs, unit="uK_RJ")
    options = {"components": "cmb,dust", "noise": 0.1, "posterior": True, "draws": 100, **options}
    on_both(
        lambda device: dustgen.separate(data, seed=0, device=device, **options)["dust"].data, 0.01
    )


@pytest.mark.parametrize("case", ["open", "sphere"])
def test_validation(case, on_both, monkeypatch):
    monkeypatch.setattr("dustgen.validation.tiles.MOST_TILES", 2)
    maps = whole_skies(3, 32) if case == "sphere" else DUST
    example = holed(maps[0]) if case == "open" else maps[0]

    def work(device):
        return np.array(
            [row.value for row in dustgen.validate(example, maps[1:], device=device).rows]
        )

    on_both(work, 0.01)


def test_the_simulator(on_both):
    # Turns and flips are allowed only for a set that they leave as it is.
    first = torch.tensor(DUST.data[0])
    moves = [{"turns": turns, "flip": flip} for turns in range(4) for flip in (False, True)]
    maps = DUST.replace(data=torch.stack([transform(first, "IQU", **m) for m in moves]).numpy())

    def work(device):
        dust = Realisations(maps, augment=["shift", "turn", "flip"])
        summary = ["spectra", "fit", "wph", "scattering"]
        priors = {"r": (0, 0.2), "dust": (0.5, 2)}
        bands = PLANCK.select([143, 217, 353])
        simulator = Simulator(dust, bands, priors, fields="QU", summary=summary, device=device)
        seen = dustgen.observe(
            DUST[0], bands, components="cmb", fields="QU", seed=0, device=device
        ).data
        assert simulator.sample(2, seed=0)[1].isfinite().all()
        return simulator.summarise(seen).numpy()

    on_both(work)


def test_the_simulator_of_a_survey(on_both):
    def work(device):
        skies = SurveySkies("gaussian", nside=16)
        simulator = Simulator(skies, "so_sat", {"r": (0, 0.1)}, fields="QU", device=device)
        return simulator.sample(2, seed=0)[1].numpy()

    on_both(work, uses_gpu=False)


def test_the_simulator_of_the_galaxy(on_both, monkeypatch):
    def plain_sky(patches, index, changes):
        """In place of the Galaxy's maps, which take seconds, all on the host."""
        values = np.float32([10, 1, 1, 1.5, 20, 1.5])[:, None, None]
        return values * np.ones(patches._grid.kept.shape, np.float32)

    monkeypatch.setattr(GalaxyPatches, "_sky", plain_sky)
    monkeypatch.setattr("dustgen.galaxy.galaxy.draw_texture", lambda *arguments: None)

    def work(device):
        galaxy = dustgen.Galaxy(device=device)
        patches = GalaxyPatches(galaxy, "316,-58,60", nside=32, n=1)
        simulator = Simulator(patches, PLANCK, {"beta": (1.4, 1.7)}, fields="QU", device=device)
        return simulator.sample(1, seed=0)[1].numpy()

    on_both(work, ANY)


@pytest.mark.parametrize("moments", [wph.coefficients, wph.scattering])
def test_wavelet_moments_and_their_derivatives(moments, on_both):
    def work(device):
        x = torch.tensor(DUST.data[0, 1, :2], device=device, requires_grad=True)
        values = moments(x[0], x[1], J=2, weights=x[0] > x[0].median()).values
        found = moments(x, J=2)
        (first,) = torch.autograd.grad(found.values.abs().sum() + values.abs().sum(), x)
        (plain,) = torch.autograd.grad(moments(x, J=2).values.abs().sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(plain.square().sum(), x)
        return [values, found.select(kind=found.labels[0].kind).values, first, second]

    on_both(work)


def test_statistics(on_both):
    def work(device):
        x = torch.tensor(DUST.data[0, 1], device=device)
        i, q, u = x
        domain = Domain.of(holed(DUST[0]), device)
        draws = stats.bootstrap_weights((4, 4), torch.Generator().manual_seed(0), 2, device=device)
        edges = stats.ring_edges(0.5, 3)
        results = [
            stats.power_spectra(domain.embed(x), edges, [(0, 1)], domain=domain).power,
            stats.polarisation_fraction(i, q, u),
            stats.angle_between(stats.polarisation_angle(q, u), q),
            stats.angle_dispersion(q, u, 2),
            stats.gaussian_twins(x[None], torch.Generator().manual_seed(0)),
            transform(x, "IQU", shift=(1, 2), turns=1, flip=True),
        ]
        for options in ({}, {"weights": i > i.median(), "draws": draws}):
            results += [
                stats.average(x, **options),
                stats.power_spectra(x, edges, **options).power,
                stats.histogram(x, (-1, 1), 8, **options),
                stats.joint_histogram(q, u, ((-1, 1), (-1, 1)), 4, **options),
                stats.quantiles(x, [0.2, 0.9], **options),
                stats.increments(x, [1, 2], **options).rms,
                stats.minkowski_functionals(x, [0, 0.1], **options),
                stats.bispectrum(*stats.band_pass(i, [4, 8]), **options),
                stats.correlation(q, u, **options),
                stats.four_point_excess(q, u, **options),
            ]
        return results

    on_both(work)


def test_the_classifier(on_both):
    maps = torch.tensor(RANDOM.normal(size=(2, 4, 1, 64, 64)), dtype=torch.float32)
    on_both(lambda device: stats.classifier_test(*maps.to(device), steps=2).auc, 0.1)


@pytest.mark.parametrize("geometry", [Flat((8, 24), 60, periodic=False), Sphere(4)])
def test_geometries(geometry, on_both):
    values = torch.tensor(RANDOM.normal(size=(2, *geometry.shape)))

    def work(device):
        maps = values.to(device)
        modes = geometry.to_modes(maps)
        return [
            geometry.smooth(maps, 300),
            geometry.to_qu(geometry.to_eb(maps)),
            geometry.to_pixels(modes * geometry.beam(300, device)),
            geometry.rings([2, 8, 50], device).mean(modes.abs()),
        ]

    on_both(work)
