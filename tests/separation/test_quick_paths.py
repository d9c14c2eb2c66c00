"""The quick ways to a result give what the general ones do."""

import numpy as np
import pytest
import torch

import dustgen
from dustgen import Maps, sky
from dustgen.separation import counts
from dustgen.separation.parametric.law_table import LawTable
from dustgen.separation.parametric.region_scales import RegionScales, cell_keys
from dustgen.separation.problem import Problem

PLANCK = sky.instrument("planck")
MODEL = sky.SkyModel(["cmb", "synchrotron", "dust"], PLANCK.bands)
RMS = PLANCK.noise("I", 10.0)[:, 0]
OPTIONS = {"instrument": PLANCK, "noise": RMS, "components": MODEL.amplitudes}


def skies(count, side):
    random = np.random.default_rng(0)
    parts = random.lognormal(size=(count, 3, side, side)) * np.reshape([50, 5, 100], (3, 1, 1))
    values = random.normal(np.einsum("bc,ncyx->nbyx", MODEL.mixing(), parts), RMS[:, None, None])
    values[0, 2, 1, :3] = np.nan
    return Maps(values, axes="realisation,band", freqs=PLANCK.freqs, unit="uK_RJ", beam=0)


def test_skies_that_are_fitted_together_are_as_each_alone():
    maps = skies(3, 6)
    together = dustgen.separate(maps, **OPTIONS)
    alone = dustgen.separate(maps[2], **OPTIONS)
    for name, expected in alone.named_maps().items():
        np.testing.assert_allclose(together[name].data[2], expected.data[0], 1e-3, 1e-3)


def test_amplitudes_in_closed_form_are_the_general_fits_also_at_bounds_and_gaps():
    maps, shared = skies(1, 24), "dust.beta,dust.temperature,synchrotron.beta"
    found = dustgen.separate(maps, shared=shared, regions=12, **OPTIONS)
    fixed = {name: found[name].data[0, 0] for name in shared.split(",")}
    general = dustgen.separate(maps, fixed=fixed, **OPTIONS)
    assert (found["synchrotron"].data == 0).any()
    for name in (*MODEL.amplitudes, "chi2"):
        np.testing.assert_allclose(found[name].data, general[name].data, 1e-5, 1e-3)


def test_haar_levels_share_out_the_pixels_scatter_and_keep_noise_white():
    random = np.random.default_rng(1)
    kept = np.flatnonzero(random.uniform(size=70 * 90) < 0.8)
    keys = np.sort(cell_keys(Maps(np.ones((70, 90))))[kept])
    rms = random.uniform(1, 4, (len(keys), 1, 1)) * [1, 2, 3]
    values = random.normal(0, rms)
    region = RegionScales(values, rms, keys)
    whitened = region.cross_spectra()[0].diagonal(0, 1, 2) / region.noise_power[:, 0].T
    assert region.modes_in_bin @ whitened == pytest.approx(((values / rms) ** 2).sum((0, 1)))
    assert (np.abs(whitened - 1) < 4 * np.sqrt(2 / region.modes_in_bin[:, None])).all()


@pytest.mark.parametrize("brightness", [10.0, 1e5])
def test_a_table_of_a_law_is_far_more_precise_than_the_data(brightness):
    data = torch.full((1, 1, len(RMS)), brightness, dtype=torch.float64)
    problem, dust = Problem(MODEL, data, torch.ones_like(data)), MODEL.components[2]
    lower, upper = problem.bounds(["dust.beta", "dust.temperature"])[..., None]
    uniform = torch.rand(2, 500, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    values = dict(zip(["dust.beta", "dust.temperature"], lower.lerp(upper, uniform), strict=True))
    (law, slopes), (exact, exact_slopes) = (
        LawTable.of(problem, dust)(values),
        MODEL.spectrum(dust, values),
    )
    assert (law / exact - 1).abs().max() * brightness < 0.01
    assert ((slopes["beta"]() - exact_slopes["beta"]()) / exact).abs().max() < 0.01


@pytest.mark.parametrize("index", [-2.3, -1.0, -1 + 3e-5, 0.5])
def test_the_derivatives_of_count_rates_are_their_differences(index):
    edges = np.logspace(1, 3, 21)
    model = counts.power_law(2, index, pivot=50) + counts.gaussian_line(30, 200, 40)
    model += counts.broken_power_law(1, 120, index, -3, pivot=80)
    model += counts.function(lambda energy, scale: (-energy / scale).exp(), scale=70)
    for term, arguments in model.arguments().items():
        rates, slopes = model.terms[term](edges, **arguments)
        for key, slope in slopes.items():
            name, step = f"{term}.{key}", 1e-5 * abs(arguments[key])
            above, below = (model.rates(edges, {name: arguments[key] + x}) for x in (step, -step))
            np.testing.assert_allclose(
                slope, (above - below) / (2 * step), 1e-5, 1e-6 * rates.max()
            )
