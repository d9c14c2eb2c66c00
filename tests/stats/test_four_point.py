import runpy

import numpy as np
import pytest
import torch

from dustgen import DustgenError, stats
from dustgen.maps.domain import Domain
from dustgen.maps.polarisation import qu_to_eb


def gaussian(seed, *shape):
    """Maps with a k⁻² spectrum."""
    k = np.hypot(np.fft.fftfreq(shape[-2])[:, None], np.fft.fftfreq(shape[-1])).clip(0.02)
    white = np.random.default_rng(seed).normal(size=shape)
    return torch.tensor(np.fft.ifft2(np.fft.fft2(white) / k).real)


@pytest.mark.parametrize("zoom", [1, 1.6])
def test_gaussian_fields_have_no_excess_even_if_e_and_b_are_correlated(zoom):
    e, other = gaussian(0, 2, 24, 135, 160)
    for legs in ((e,), (e, other), (e, e + other / 2)):
        assert stats.four_point_excess(*legs, zoom=zoom).mean() == pytest.approx(1, abs=0.12)


def test_edges_and_holes_make_no_excess():
    valid = np.ones((150, 150), bool)
    valid[40:90, 30:70] = False
    domain = Domain.from_mask(valid, periodic=False)
    e, b = domain.embed(gaussian(1, 2, 24, 200, 200)[..., :150, :150])
    for legs in ((e,), (e, b)):
        excess = stats.four_point_excess(*legs, weights=domain.weights(18))
        assert excess.mean() == pytest.approx(1, abs=0.15)


def test_the_tt_excess_is_that_of_the_squared_field_over_random_phases():
    x = gaussian(2, 128, 128).numpy() * (1 + 0.5 * np.cos(np.arange(128) * np.pi / 32))
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(128)] * 2))
    leg = np.fft.fft2(x) * k**0.5 * (k > 1 / 18) * (k < 1 / 3.6)
    phases = np.exp(
        1j * np.angle(np.fft.fft2(np.random.default_rng(0).normal(size=(99, 128, 128))))
    )

    def power(modes):  # ∇·(T ∇T) / L² is −T² / 2.
        squared = np.fft.fft2(np.fft.ifft2(modes).real ** 2)
        return np.mean(abs(squared[..., (k > 1 / 135) & (k < 1 / 27)]) ** 2)

    expected = power(leg) / power(leg * phases)
    assert expected > 5
    assert stats.four_point_excess(1e22 * x) == pytest.approx(expected, rel=0.05)


def test_the_eb_excess_is_the_outside_tools(outside):
    oracle = runpy.run_path(str(outside("../tools/judge.py")))["four_point_excess"]
    maps = np.load(outside("mhd/iqu_512.npy")).astype(float)
    found = stats.four_point_excess(*qu_to_eb(*torch.tensor(maps[1:])))
    assert found == pytest.approx(oracle(maps), rel=0.05)


def test_a_small_map_is_refused():
    with pytest.raises(DustgenError, match="over 27"):
        stats.four_point_excess(gaussian(0, 20, 64))


def test_draws_may_be_finer_than_the_grid_of_the_estimate():
    x = gaussian(0, 128, 128)
    fine, coarse = (
        stats.bootstrap_weights((side, side), torch.Generator().manual_seed(0), 4)
        for side in (128, 64)
    )
    expected = stats.four_point_excess(x, draws=coarse)
    assert stats.four_point_excess(x, draws=fine) == pytest.approx(expected, rel=0.1)
