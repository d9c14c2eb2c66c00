"""Whole skies from flat models, as healpy, pixell and PySM read them."""

import subprocess
import sys

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from pixell import curvedsky, enmap

import dustgen
from dustgen import DustgenError, Maps, Model
from dustgen.maps import Healpix
from dustgen.maps.polarisation import eb_to_qu
from dustgen.synthesis import generate_ensemble

NSIDE = 32
PIXEL = Healpix(NSIDE).pixel_size
QUICK = {"iterations": 3, "scatter": "none", "device": "cpu"}


@pytest.fixture(scope="module")
def example(cloud):
    return Maps(cloud.data[0, 0], fields="IQU", freqs=[353], unit="uK_RJ", pixel_size=PIXEL)


@pytest.fixture(scope="module")
def model(example):
    return Model(example, **QUICK)


@pytest.fixture(scope="module")
def sky(model):
    return model.sample(1, 0, nside=NSIDE)


def stokes(maps):
    return maps.data[0, 0, :, 0].astype(float)


def test_healpy_and_pysm_read_a_sky(sky, tmp_path):
    import pysm3

    dustgen.write(sky, tmp_path / "sky.fits")
    values, header = hp.read_map(tmp_path / "sky.fits", field=(0, 1, 2), h=True)
    header = dict(header)
    assert np.array_equal(values, stokes(sky))
    assert (header["COORDSYS"], header["POLCCONV"], header["TUNIT2"]) == ("G", "COSMO", "uK_RJ")
    assert (values[0] > np.hypot(*values[1:])).all()
    u = pysm3.read_map(str(tmp_path / "sky.fits"), NSIDE, field=2)
    assert u.unit == pysm3.units.uK_RJ and np.allclose(u.value, values[2])


def test_a_sky_depends_on_its_seed_and_number_alone(model, sky, tmp_path):
    model.save(tmp_path / "model.h5")
    both = Model.load(tmp_path / "model.h5", device="cpu").sample(2, 0, nside=NSIDE).data
    assert np.array_equal(both[0], sky.data[0]) and not np.array_equal(both[1], both[0])
    assert np.array_equal(both[1], model.sample(1, 0, start=1, nside=NSIDE).data[0])


@pytest.mark.parametrize("variant", ["fejer1", "cc"])
def test_pixell_reads_the_same_sky_from_a_car_grid(model, sky, variant, tmp_path):
    shape, wcs = enmap.fullsky_geometry(res=np.radians(2), variant=variant)
    enmap.write_map(str(tmp_path / "like.fits"), enmap.zeros(shape, wcs))
    dustgen.write(model.sample(1, 0, like=tmp_path / "like.fits"), tmp_path / "car.fits")
    car = enmap.read_map(str(tmp_path / "car.fits"))
    assert car.shape == (3, *shape) and np.allclose(car.posmap(), enmap.posmap(shape, wcs))

    # Both grids are drawn at the least nside, so they hold one sky.
    from_car = curvedsky.map2alm(car.astype(float), lmax=48)
    for own, other in zip(from_car, hp.map2alm(stokes(sky), lmax=48), strict=True):
        assert (hp.alm2cl(own - other)[2:] < 0.01 * hp.alm2cl(other)[2:]).all()
    again = dustgen.read(tmp_path / "car.fits")
    assert again.fields == ("I", "Q", "U") and again.shape == shape


def test_a_part_of_a_car_grid_is_a_footprint(model):
    shape, wcs = enmap.geometry(np.radians([[-60, 230], [-20, 150]]), res=np.radians(2))
    part = model.sample(1, 0, like=enmap.zeros(shape, wcs))
    assert part.shape == shape and part.valid.all() and part.wcs.wcs.compare(wcs.wcs, cmp=1)
    covered = enmap.area(shape, wcs) / (4 * np.pi)
    assert covered < model._last_skies.grid.region.inside.mean() < 1.5 * covered


def test_a_footprint_in_another_frame_is_turned(model, tmp_path):
    declination = hp.pix2ang(16, np.arange(12 * 16**2), lonlat=True)[1]
    hp.write_map(tmp_path / "hits.fits", 100.0 * (declination < -40), coord="C")
    part = model.sample(1, 0, nside=NSIDE, footprint=tmp_path / "hits.fits")
    dustgen.write(part, tmp_path / "part.fits")
    is_seen = hp.read_map(tmp_path / "part.fits") != hp.UNSEEN
    assert np.array_equal(is_seen, part.valid[0])
    points = hp.Rotator(coord="GC")(hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2)))
    declination = np.degrees(np.arcsin(points[2]))
    assert is_seen[declination < -44].all() and not is_seen[declination > -36].any()


@pytest.mark.parametrize("fields", ["IQU", "IEB"])
@pytest.mark.parametrize("handedness", [1, -1])
def test_tb_has_the_sign_that_the_example_has_on_the_sky(example, fields, handedness):
    import torch

    intensity = example.data[0, 0, 0]
    e = example.data[0, 0, 1] - example.data[0, 0, 1].mean()
    b = 0.05 * (intensity - intensity.mean()) + 0.3 * e.T
    pair = [e, b] if fields == "IEB" else eb_to_qu(torch.tensor(e), torch.tensor(b), handedness)
    maps = Maps(np.stack([intensity, *pair]), fields=fields, pixel_size=PIXEL, periodic=True)
    maps = maps.replace(convention="cosmo" if handedness < 0 else None)
    drawn = Model(maps, **QUICK | {"iterations": 0}).sample(1, 0, nside=NSIDE)
    tt, _, bb, _, _, tb = hp.anafast(stokes(drawn), lmax=64)[:, 20:]
    assert drawn.fields == ("I", "Q", "U") and np.mean(tb / np.sqrt(tt * bb)) > 0.3


@pytest.mark.parametrize(
    "rows, fields, kind",
    [
        ([0], "I", "default"),
        ([1, 2], "QU", "default"),
        ([0, 1, 2], "logNH,Q,U", "default"),
        ([0], "I", "paper"),
        ([0, 1, 2], "IQU", "gaussian"),
    ],
)
def test_other_flat_models_give_skies_as_strong_as_their_example(example, rows, fields, kind):
    data = example.data[0, 0, rows]
    if "logNH" in fields:
        data[0] = 21 + np.log10(data[0])
    drawn = Model(Maps(data, fields=fields), model=kind, **QUICK).sample(1, 0, nside=NSIDE)
    rms = [np.sqrt(np.square(x.reshape(len(rows), -1)).mean(1)) for x in (stokes(drawn), data)]
    assert drawn.valid.all() and 0.5 < np.linalg.norm(rms[0]) / np.linalg.norm(rms[1]) < 2


def test_bands_keep_their_ratios_and_go_on_to_other_frequencies(bands, tmp_path):
    model = Model(bands[0], out_freqs=[150, 217, 353], **QUICK)
    north = hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2))[2] > 0.5
    skies = model.sample(1, 0, nside=NSIDE, footprint=north)
    assert skies.freqs == (150, 217, 353) and np.array_equal(skies.valid[0], north)
    dustgen.write(skies, tmp_path / "bands.fits")
    columns = hp.read_map(tmp_path / "bands.fits", field=None)[:, north]
    ratio = np.median(bands.data[0, 1, 0] / bands.data[0, 0, 0])
    assert np.median(columns[6] / columns[3]) == pytest.approx(ratio, rel=0.05)


def test_an_ensemble_of_skies_resumes_and_refuses_another_grid(model, sky, tmp_path):
    folder = tmp_path / "skies"
    assert generate_ensemble(model, 2, folder, seed=0, nside=NSIDE, shard=(0, 2)).missing == 1
    assert generate_ensemble(model, 2, folder, nside=NSIDE).made == 1
    skies = dustgen.read(folder)
    assert skies.healpix == Healpix(NSIDE, "G") and np.array_equal(skies[0].data, sky.data)
    with pytest.raises(DustgenError, match="nside 32, not 64"):
        generate_ensemble(model, 2, folder, nside=64)
    with pytest.raises(DustgenError, match="footprint_hash"):
        generate_ensemble(model, 2, folder, nside=NSIDE, footprint=np.arange(48) < 9)


def test_a_killed_ensemble_loses_only_the_sky_in_hand(model, sky, tmp_path):
    model.save(tmp_path / "model.h5")
    folder = tmp_path / "skies"
    # The run stops for good in the middle of its third sky.
    script = f"""
import time, dustgen, torch
from dustgen.synthesis import generate_ensemble
torch.set_num_threads(1)
def stop(done, total):
    if done > 0.75 * total:
        print(flush=True), time.sleep(600)
model = dustgen.Model.load({str(tmp_path / "model.h5")!r}, device="cpu")
generate_ensemble(model, 3, {str(folder)!r}, seed=0, nside={NSIDE}, progress=stop)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    assert generate_ensemble(model, 3, folder, nside=NSIDE).made == 1
    skies = dustgen.read(folder)
    assert len(skies) == 3 and np.allclose(skies[0].data, sky.data, rtol=1e-3, atol=1e-3)


def test_a_footprint_is_as_rough_as_a_whole_sky_on_a_few_tiles(model, sky):
    cap = np.arange(12 * NSIDE**2) < 0.1 * 12 * NSIDE**2
    part = model.sample(1, 0, nside=NSIDE, footprint=cap)
    start, *sweeps = map(len, model._last_skies.sampler.texture.tilings((0,)))
    assert max(sweeps) <= 3
    part, whole = (np.diff(np.log(stokes(x)[0][x.valid[0]])).std() for x in (part, sky))
    assert part == pytest.approx(whole, rel=0.3)


def test_mistakes_are_refused_before_any_work(example, sky, tmp_path):
    model = Model(example, **QUICK)
    shape, wcs = enmap.fullsky_geometry(res=np.radians(4))
    for name, values in zip("IQU", stokes(sky), strict=True):
        image = np.resize(values, shape)
        hdu = fits.ImageHDU(image, wcs.to_header(), name=name)
        fits.append(tmp_path / "unstated.fits", hdu.data, hdu.header)
    for keywords, message in [
        ({"nside": 65536}, "GB is free"),
        ({"nside": 100}, "power of two"),
        ({"nside": 32, "like": sky}, "only one"),
        ({"nside": 32, "size": 64}, "size is for flat"),
        ({"nside": 32, "given": example}, "given is for flat"),
        ({"nside": 32, "envelope": "none"}, "envelope is for flat"),
        ({"like": example}, "no place on the sky"),
        ({"template": example}, "flat map"),
        ({"template": sky.replace(healpix=Healpix(NSIDE))}, "states no frame"),
        ({"template": tmp_path / "unstated.fits"}, "convention"),
        ({"nside": 32, "footprint": np.zeros(48)}, "holds no pixel"),
        ({"nside": 32, "footprint": np.ones((8, 8))}, "no place on the sky"),
    ]:
        with pytest.raises(DustgenError, match=message):
            model.sample(**keywords)
    assert model._last_skies is None
