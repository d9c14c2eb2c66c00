"""The parts of whole-sky synthesis, against healpy and against known fields."""

import healpy as hp
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from dustgen.maps import Healpix
from dustgen.maps.polarisation import qu_to_eb
from dustgen.synthesis.sphere.bandpowers import Wanted, corrections
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.continued import ContinuedSpectra
from dustgen.synthesis.sphere.grids import Region
from dustgen.synthesis.sphere.sweeps import tile_side
from dustgen.synthesis.sphere.tile_model import _turned
from dustgen.synthesis.sphere.tiling import TileShape, Tiling, covering, tile_frames

CPU = torch.device("cpu")
HARMONICS = ChannelHarmonics(120, 3, ((1, 2),))
ELL = np.arange(121)


def sky(seed, spectrum):
    white = HARMONICS.white(torch.Generator().manual_seed(seed))
    return HARMONICS.filtered(white, spectrum * (ELL > 1))


def turned_tiling(shape, seed):
    return Tiling(shape, tile_frames(shape) @ Rotation.random(random_state=seed).as_matrix().T, CPU)


def tiles_of(alm, tiling):
    angles, phases = tiling.places
    tiles = HARMONICS.to_points(alm, angles)
    HARMONICS.turn(tiles, phases)
    return tiles


def test_maps_and_spectra_are_healpys():
    alm = sky(0, 1 / (ELL + 5))
    expected = hp.alm2map(alm.astype(complex), 64)
    assert abs(HARMONICS.to_healpix(alm, 64) - expected).max() < 1e-4 * expected.std()
    angles = np.stack(hp.pix2ang(64, np.arange(0, 49152, 97)), -1)
    assert abs(HARMONICS.to_points(alm, angles) - expected[:, ::97]).max() < 1e-3 * expected.std()
    cross = hp.alm2cl(alm[0].astype(complex), alm[1].astype(complex))
    np.testing.assert_allclose(HARMONICS.spectrum(alm[0], alm[1]), cross, atol=1e-8)
    np.testing.assert_allclose(HARMONICS.from_grid(HARMONICS.to_grid(alm)), alm, atol=1e-5)


@pytest.mark.parametrize("nside", [32, 45, 64, 100, 128, 300, 512, 2048])
def test_tiles_cover_the_sphere(nside):
    shape = TileShape(tile_side(1.21 / nside), 1.21 / nside)
    tiling = turned_tiling(shape, nside)
    points = torch.randn(3000, 3, generator=torch.Generator().manual_seed(0))
    points /= points.norm(dim=1, keepdim=True)
    assert sum(shape.window(points, frame) for frame in tiling.frames).min() > 0.3
    assert len(tiling) * shape.side**2 < 2.6 * 12 * nside**2


def test_tiles_add_up_to_the_sky_that_they_were_cut_from():
    alm, shape = sky(1, np.ones(121)), TileShape(64, 0.02)
    tiling = turned_tiling(shape, 0)
    inner = (..., *shape.inner)
    angles, phases = tiling.places
    shares = torch.stack([tiling.share(index) for index in range(len(tiling))])
    weights = (shares * (shape.pixel / tiling.stretch[inner]) ** 2).float().numpy()
    values = tiles_of(alm, tiling)[inner] * weights
    HARMONICS.turn(values, phases[inner].conj())
    back = HARMONICS.from_points(values, angles[(*inner, slice(None))])
    assert np.linalg.norm(back - alm) < 3e-3 * np.linalg.norm(alm)


@pytest.mark.parametrize("mode", [1, 2])
def test_e_and_b_of_a_tile_are_those_of_the_sphere(mode):
    alm = sky(2, np.exp(-(((ELL - 70) / 20) ** 2)))
    alm[1:] = 0
    alm[mode] = alm[0]
    tiling = turned_tiling(TileShape(64, 0.015), 1)
    t, q, u = torch.tensor(tiles_of(alm, tiling))
    t, found = (x[:, 16:-16, 16:-16].flatten() for x in (t, qu_to_eb(q, u)[mode - 1]))
    assert np.corrcoef(t, found)[0, 1] > 0.98


@pytest.mark.parametrize("radius", [0.001, 0.2, 0.65])
def test_a_footprint_is_covered_by_few_tiles(radius):
    shape, turn = TileShape(256, 1.21 / 2048), Rotation.random(random_state=2).as_matrix()
    inside = np.zeros(12 * 64**2, bool)
    inside[hp.query_disc(64, hp.pix2vec(64, 20000), radius)] = True
    region = Region(Healpix(64), inside, turn)
    frames = covering(shape, tile_frames(shape), region.points(shape.ramp / 3))
    points = np.transpose(hp.pix2vec(64, np.flatnonzero(inside))) @ turn
    assert region(points).all()
    assert shape.window(torch.tensor(points), torch.tensor(frames)).sum(0).min() > 0.3
    assert len(frames) <= 2 + 1.3 * inside.mean() * len(tile_frames(shape)) + 20 * radius


def test_a_tile_is_made_periodic_with_its_variance():
    shape = TileShape(80, 0.01)
    tiles = torch.randn(400, 88, 88, generator=torch.Generator().manual_seed(0))
    periodic = shape.periodic(tiles)
    assert torch.equal(periodic[(..., *shape.inner)], tiles[(..., *shape.inner)])
    assert periodic.var((0, 1)).sub(1).abs().max() < 0.04
    ramp = shape.periodic(torch.arange(88.0).expand(88, 88))[40]
    assert ramp[0] - ramp[-1] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("eighths", range(8))
def test_a_turned_wave_points_the_new_way_and_keeps_its_e(eighths):
    y, x = np.indices((64, 64))
    wave = torch.tensor(np.cos(2 * np.pi * (5 * x + 2 * y) / 64), dtype=torch.float32)
    angle = np.arctan2(2, 5)
    texture = torch.stack([wave, wave * np.cos(2 * angle), wave * np.sin(2 * angle)])
    t, q, u = _turned(texture, 64, eighths, ((1, 2),))
    peak = np.unravel_index(abs(np.fft.fft2(t)).argmax(), t.shape)
    ky, kx = (np.fft.fftfreq(len(t))[index] for index in peak)
    assert np.sin(np.arctan2(ky, kx) - angle - eighths * np.pi / 4) == pytest.approx(0, abs=1e-6)
    assert np.hypot(ky, kx) == pytest.approx(np.hypot(5, 2) / 64, rel=0.02)
    torch.testing.assert_close(torch.stack(qu_to_eb(q, u)), torch.stack([t, 0 * t]))


def test_a_power_law_is_continued_both_ways():
    log_k = np.log(np.geomspace(0.05, 2, 16))
    spectra = ContinuedSpectra(log_k, -1.3 * log_k[None])
    ell = np.array([20.0, 100, 1000, 8000])
    np.testing.assert_allclose(spectra.at(ell, 1e-3)[0], 1e-3 * (ell * 1e-3) ** -1.3)


@pytest.mark.parametrize("masked", [False, True])
def test_corrections_give_the_wanted_bandpowers_by_healpy(masked):
    alm = sky(3, 1 / (ELL + 5))
    power = np.array([[1.3], [0.8], [0.5]]) / (ELL + 5) ** 2 * ((ELL + 1) / 60) ** 0.3
    correlations = np.array([[1], [0.4], [-0.1]]) * np.ones(121)
    weights = np.broadcast_to(HARMONICS.angles[0] < 2.2, HARMONICS.grid).astype(np.float32)
    wanted = Wanted(power, correlations)
    alm += corrections(alm, HARMONICS, wanted, 110, weights if masked else None, [])[1]
    tt, ee, bb, te, _, tb = hp.alm2cl(alm.astype(complex))[:, 40:110]
    ratios = (np.array([tt, ee, bb]) / power[:, 40:110]).mean(1)
    assert ratios == pytest.approx(1, abs=0.04)
    assert (te / np.sqrt(tt * ee)).mean() == pytest.approx(0.4, abs=0.03)
    assert (tb / np.sqrt(tt * bb)).mean() == pytest.approx(-0.1, abs=0.03)


def test_the_level_of_an_exponential_is_set_by_a_factor_and_its_chance_shape_is_kept():
    alm, power = sky(4, 1 / (ELL + 5)), 1.3 / (ELL + 5) ** 2 * np.ones((3, 1))
    wanted = Wanted(power, np.array([[1], [0], [0]]) * np.ones(121), np.ones((3, 121)))
    factors, change = corrections(alm, HARMONICS, wanted, 110, None, [0, 1, 2])
    assert factors**2 == pytest.approx(1.3, rel=0.03)
    assert np.linalg.norm(change[0, HARMONICS.ell > 50]) < 0.01 * np.linalg.norm(
        alm[0, HARMONICS.ell > 50]
    )
