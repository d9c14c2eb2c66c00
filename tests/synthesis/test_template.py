"""Skies on a template, and a whole sky as the example, measured with healpy."""

import math

import healpy as hp
import numpy as np
import pytest

import dustgen
from dustgen import DustgenError, Maps
from dustgen.maps import Healpix
from dustgen.synthesis.sphere.example import split_sky
from dustgen.synthesis.sphere.resolution import find_resolution

NSIDE = 32


def galaxy(nside, seed=0):
    """A lognormal sky with a bright plane, whose E has twice the power of its B."""
    np.random.seed(seed)
    power = (np.arange(3 * nside) + 3.0) ** -2.6
    t, q, u = hp.synfast([power, 2 * power, power, 0 * power], nside, new=True)
    z = hp.pix2vec(nside, np.arange(len(t)))[2]
    i = 40 * np.exp(0.4 * t / t.std() + 2 * np.exp(-((z / 0.25) ** 2)))
    return np.stack([i, 0.05 * i * q / q.std(), 0.05 * i * u / q.std()])


def on_sphere(values, **options):
    grid = Healpix(hp.get_nside(values), "G")
    return Maps(values, fields="IQU"[: len(values)], healpix=grid, **options)


def large_scale_error(sky, template, lmax=12):
    ours, theirs = (
        np.atleast_2d(hp.map2alm(x, 2 * hp.get_nside(template))) for x in (sky, template)
    )
    is_large = hp.Alm.getlm(2 * hp.get_nside(template))[0] <= lmax
    return np.linalg.norm((ours - theirs)[:, is_large], axis=1) / np.linalg.norm(
        theirs[:, is_large], axis=1
    )


@pytest.fixture(scope="module")
def cloud():
    return dustgen.simulate(64, seed=0).data[0, 0]


@pytest.fixture(scope="module")
def model(cloud):
    return dustgen.Model(Maps(cloud, fields="IQU"), iterations=0, scatter="none")


def sky_on(model, template, seed=0):
    return model.sample(1, seed, nside=NSIDE, template=template)


def test_large_scales_come_back_and_the_spectra_go_on(model):
    template = galaxy(16)
    result = sky_on(model, on_sphere(template, unit="uK_RJ"))
    sky = result.data[0, 0, :, 0].astype(float)
    assert result.units == ("uK_RJ",) * 3
    assert (large_scale_error(sky, template) < 0.01).all()
    assert (np.hypot(*sky[1:]) < sky[0]).all()
    level = hp.anafast(sky, lmax=2 * NSIDE)[:3] * np.arange(2 * NSIDE + 1) ** 2.6
    assert level[:, 29:44].mean(1) / level[:, 16:26].mean(1) == pytest.approx(1, abs=0.3)


def test_a_bright_source_has_no_rings(model):
    plain = galaxy(16)[:1]
    template, pixel = plain.copy(), hp.ang2pix(16, 60, 50, lonlat=True)
    template[0, pixel] *= 1000
    first, second = (sky_on(model, on_sphere(x)).field("I").ravel() for x in (plain, template))
    cosines = np.array(hp.pix2vec(16, pixel)) @ hp.pix2vec(NSIDE, np.arange(len(first)))
    around = (cosines < math.cos(0.4)) & (cosines > math.cos(0.8))
    assert np.log(second / first)[around].std() < 0.15


def test_a_hole_is_filled_with_sky_and_polarisation_is_drawn(model, cloud):
    template = galaxy(16)[:1]
    centre = hp.ang2vec(60, 50, lonlat=True)
    masked = template.copy()
    masked[:, hp.query_disc(16, centre, 0.5)] = np.nan
    first, second = (sky_on(model, on_sphere(masked), seed).data[0, 0, :, 0] for seed in (0, 1))
    change = hp.smoothing(np.log(first[0] / second[0]), math.radians(15))
    inside, opposite = (hp.query_disc(NSIDE, x, 0.35) for x in (centre, -centre))
    assert np.abs(change[inside]).mean() > 4 * np.abs(change[opposite]).mean()
    assert np.median(first[0, inside]) == pytest.approx(40, rel=0.5)
    fraction, own = (np.median(np.hypot(*x[1:]) / x[0]) for x in (first, cloud))
    assert fraction == pytest.approx(own, rel=0.4)


def test_a_template_of_one_band_keeps_the_colours_of_the_others(cloud):
    bands = np.stack([cloud[:1] ** 1.1 / 8, cloud[:1]])
    example = Maps(bands, fields="I", freqs=[217, 353], axes="band,field")
    model, template = dustgen.Model(example, iterations=0, scatter="none"), galaxy(16)[:1]
    sky = sky_on(model, on_sphere(template, freqs=[353])).data[0, :, 0, 0].astype(float)
    assert large_scale_error(sky[1], template[0]) < 0.01
    assert np.median(sky[0] / sky[1]) == pytest.approx(np.median(bands[0] / bands[1]), rel=0.1)


@pytest.mark.parametrize(("fwhm", "join"), [(0, 128), (156, 61)])
def test_an_unstated_beam_is_found(fwhm, join):
    np.random.seed(1)
    power = (np.arange(192) + 1.0) ** -2.6
    spectrum = hp.anafast(hp.synfast(power, 64, fwhm=math.radians(fwhm / 60)), lmax=160)
    assert find_resolution(spectrum, 64, None, None, 512).join == pytest.approx(join, rel=0.1)


def test_unusable_templates_are_refused(model):
    template = galaxy(16)
    with pytest.raises(DustgenError, match="zero level"):
        sky_on(model, on_sphere(template[:1] - np.median(template[0])))
    with pytest.raises(DustgenError, match="model's fields"):
        sky_on(model, Maps(template[:2], fields="beta,T", healpix=Healpix(16, "G")))


def test_tiles_of_a_sky_lose_its_envelope_and_keep_its_e_and_b():
    sky = galaxy(64)
    tiles, template = split_sky(on_sphere(sky), "cpu")
    assert np.std([np.log(tile.field("I")).mean() for tile in tiles]) < 0.05
    assert template.field("I").mean() == pytest.approx(sky[0].mean(), rel=1e-3)
    # Q along the pixels' axes is E, and U is B.
    window = np.outer(*[np.hanning(tiles[0].shape[0])] * 2)
    power = np.mean([abs(np.fft.fft2(x.data[0, 0, 1:] * window)) ** 2 for x in tiles], 0)
    e, b = power[:, 0, 4:12].sum(1) + power[:, 4:12, 0].sum(1)
    assert 1.4 < e / b < 2.6
