"""Patches, projections, whole-sky images and masks, against skies from healpy and pixell."""

import ducc0
import healpy
import numpy as np
import pytest
import torch
from astropy.wcs import WCS
from scipy.ndimage import distance_transform_edt, gaussian_filter

from dustgen import DustgenError, Maps, read, write
from dustgen.io import read_samples
from dustgen.maps import Healpix
from dustgen.maps.patch import cut_patch, patch_grid
from dustgen.maps.polarisation import qu_to_eb
from dustgen.stats import resolved_scales

NSIDE = 64
PIXELS = np.arange(12 * NSIDE**2)


def harmonics(low, high, b=0.0):
    """T, E and B with white spectra between two multipoles."""
    ell, m = healpy.Alm.getlm(high)
    real, imaginary = np.random.default_rng(0).normal(size=(2, 3, len(ell)))
    return (real + 1j * imaginary * (m > 0)) * (ell >= low) * [[1], [1], [b]]


def exactly(alm, wcs, shape):
    """I and COSMO Q and U at the pixels of an image, which are NaN off the sky."""
    world = np.radians(wcs.all_pix2world(*np.indices(shape)[::-1], 0)).reshape(2, -1)
    lon, lat = np.nan_to_num(world[[wcs.wcs.lng, wcs.wcs.lat]])
    where = np.stack([np.pi / 2 - lat, lon % (2 * np.pi)], 1)
    # ducc0 0.42 can go wrong at angles that lie exactly on a line of its own grid.
    where = where * (1 - 1e-10) + 1e-10
    settings = {"lmax": healpy.Alm.getlmax(alm.shape[1]), "loc": where, "epsilon": 1e-8}
    i = ducc0.sht.synthesis_general(alm=alm[:1], spin=0, **settings)
    qu = ducc0.sht.synthesis_general(alm=alm[1:], spin=2, **settings)
    return np.where(np.isnan(world[0]), np.nan, np.vstack([i, qu])).reshape(3, *shape)


def cards(projection, step, lat, shape, **more):
    """A cut-out at some latitude of an image whose reference is on the equator."""
    header = {"CTYPE1": f"GLON-{projection}", "CTYPE2": f"GLAT-{projection}"}
    header |= {"CDELT1": -step, "CDELT2": step, "CRPIX1": 1, "CRPIX2": 1, "PV2_1": 1.0}
    if projection != "CEA":
        del header["PV2_1"]
    x, y = WCS(header | more).all_world2pix(more.pop("lon", 0), lat, 0)
    return header | more | {"CRPIX1": (shape[1] + 1) / 2 - x, "CRPIX2": (shape[0] + 1) / 2 - y}


def error(found, truth):
    return np.sqrt(np.nanmean((found - truth) ** 2) / np.nanmean(truth**2))


def b_over_e(maps):
    """With a smooth window on the valid pixels, which itself turns 1 or 2% of E into B."""
    distance = distance_transform_edt(np.pad(maps.valid, 1))[1:-1, 1:-1]
    window = gaussian_filter(1.0 * (distance > 0.6 * distance.max()), 0.25 * distance.max())
    q, u = (torch.from_numpy(np.nan_to_num(maps.field(name)[0, 0]) * window) for name in "QU")
    e, b = qu_to_eb(q, u)
    return float(b.square().sum() / e.square().sum())


@pytest.fixture
def table(tmp_path):
    """Write HEALPix maps with healpy, and return the path."""

    def save(name, values, coord="G", **options):
        healpy.write_map(tmp_path / name, 1.0 * values, coord=coord, overwrite=True, **options)
        return tmp_path / name

    return save


@pytest.fixture
def truth(image):
    """The exact I, Q and U on the grid of some maps, in its pixel frame."""

    def on_grid(alm, maps):
        header = dict(maps.wcs.to_header()) | {"POLCCONV": "COSMO"}
        path = image("truth.fits", exactly(alm, maps.wcs, maps.shape), **header)
        return read(path, fields="IQU").data[0, 0]

    return on_grid


@pytest.fixture(scope="module")
def cloud():
    """A positive sphere."""
    values = healpy.alm2map(harmonics(2, 100)[0], NSIDE)
    return np.exp(0.2 * values / values.std())


@pytest.mark.parametrize("patch", ["30,0,40", "90,42,40", "0,65,40", "10,-90,40.3", "10,20,40,C"])
@pytest.mark.parametrize("band", [(54, 74), (118, 128)])
def test_a_patch_keeps_the_power_up_to_twice_the_nside(patch, band, table, truth):
    alm = harmonics(*band, b=1)
    maps = read(table("sky.fits", healpy.alm2map(alm, NSIDE)), patch=patch)
    if patch.endswith("C"):
        alm = healpy.Rotator(coord="GC").rotate_alm(alm)
    for found, expected in zip(maps.data[0, 0], truth(alm, maps), strict=True):
        assert found.var() == pytest.approx(expected.var(), rel=0.02)
        assert error(found, expected) < 0.02


@pytest.mark.parametrize("patch", ["0,88,40", "100,-20,40,E"])
def test_pure_e_stays_pure_in_a_patch(patch, table):
    path = table("sky.fits", healpy.alm2map(harmonics(80, 128), NSIDE))
    assert b_over_e(read(path, patch=patch)) < 0.013


@pytest.mark.parametrize("brightness", [30, 1e3, 1e6])
@pytest.mark.parametrize("where", [(30, 40), (30, 62)])
def test_a_bright_source_does_not_ring(brightness, where, cloud, table):
    bright = cloud + brightness * (healpy.ang2pix(NSIDE, *where, lonlat=True) == PIXELS)
    plain, maps = (read(table("sky.fits", sky), patch="30,40,40") for sky in (cloud, bright))
    lon, lat = maps.wcs.all_pix2world(*np.indices(maps.shape).reshape(2, -1)[::-1], 0)
    away = healpy.ang2vec(lon, lat, lonlat=True) @ healpy.ang2vec(*where, lonlat=True) < 0.9994
    change = (maps.data - plain.data).ravel()
    assert np.abs(change[away]).max() < 1.5 * cloud.std()
    assert change.min() > -1.5 * cloud.std()
    assert change.sum() == pytest.approx(brightness * (where == (30, 40)), abs=0.1 * brightness)


def test_the_galactic_plane_does_not_ring(outside):
    path = outside("healpix/check1therm_353p0_64.fits")
    maps = read(path, patch="0,10,60")
    lon, lat = maps.wcs.all_pix2world(*np.indices(maps.shape)[::-1], 0)
    bilinear = healpy.get_interp_val(healpy.read_map(path), lon, lat, lonlat=True)
    ratio = (maps.field("I")[0, 0] / bilinear)[np.abs(lat) > 3]
    assert ratio.min() > 0.4
    centres = np.radians(healpy.pix2ang(NSIDE, PIXELS, lonlat=True))
    strip = (np.cos(centres[0]) > np.cos(0.35)) & (np.abs(centres[1]) < 0.2)
    inside = (np.cos(np.radians(lon)) > np.cos(0.35)) & (np.abs(np.radians(lat)) < 0.2)
    mean = healpy.read_map(path)[strip].mean()
    assert maps.field("I")[0, 0][inside].mean() == pytest.approx(mean, rel=0.04)
    assert np.abs(np.log(ratio)).mean() < 0.04


@pytest.mark.parametrize("patch", ["0,0,41", "0,10,60", "20,0,40"])
def test_the_galactic_plane_keeps_its_power(patch, outside):
    path = outside("healpix/check1therm_353p0_64.fits")
    maps = read(path, patch=patch)
    alm = healpy.map2alm(healpy.read_map(path))
    expected = exactly(np.stack([alm] * 3), maps.wcs, maps.shape)[0]
    images = np.stack([maps.field("I")[0, 0], expected])
    window = np.hanning(len(expected))
    images = (images - expected.mean()) * window * window[:, None]
    power = np.abs(np.fft.fft2(images)) ** 2
    along = 2 * np.pi * np.fft.fftfreq(len(window), np.radians(maps.pixel_size / 60))
    ell = np.hypot(along, along[:, None]) / NSIDE
    for centre in (1, 1.5, 1.9):
        found, wanted = power[:, np.abs(ell - centre) < 0.1].sum(1)
        assert found == pytest.approx(wanted, rel=0.05)


@pytest.mark.parametrize("blank", [healpy.UNSEEN, 0, -32768, "mask"])
def test_missing_pixels_do_not_leak_into_a_patch(blank, cloud, table):
    hole = np.isin(PIXELS, healpy.query_disc(NSIDE, healpy.ang2vec(30, 40, lonlat=True), 0.15))
    whole = read(table("whole.fits", cloud + 100), patch="35,40,40")
    options = {"mask": ~hole} if blank == "mask" else {}
    values = np.where(hole, 1e5 if blank == "mask" else blank, cloud + 100)
    maps = read(table("sky.fits", values), patch="35,40,40", **options)
    assert 0.8 < maps.valid.mean() < 0.86
    assert np.nanmax(np.abs(maps.data - whole.data)) < 1.5 * cloud.std()


def test_labels_stay_labels_in_a_patch(table):
    maps = read(table("labels.fits", 10.0 * (PIXELS % 3)), patch="0,0,30", plain=True)
    assert set(maps.data.ravel()) == {0, 10, 20}


def test_a_small_patch_of_a_huge_sphere_reads_only_its_surroundings():
    sphere, asked = Healpix(65536, "G"), []

    def latitude(pixels):
        asked.append(len(pixels))
        return healpy.pix2ang(sphere.nside, pixels, lonlat=True)[1][None]

    wcs, shape = patch_grid("10,50,0.05", sphere)
    found = cut_patch(latitude, sphere, wcs, shape, [], "cosmo")
    assert sum(asked) < 5 * found.size
    np.testing.assert_allclose(found[0], wcs.all_pix2world(*np.indices(shape)[::-1], 0)[1], 1e-8)


DISTORTED = {
    "CAR": cards("CAR", 0.25, -60, (64, 128)),
    "CEA": cards("CEA", 0.2, 50, (64, 128)),
    "SFL": cards("SFL", 0.2, 40, (64, 128), lon=70),
    "AIT": cards("AIT", 0.2, 40, (64, 128), lon=120),
    "MOL": cards("MOL", 0.2, -50, (64, 128), lon=100),
    "TAN": cards("TAN", 0.3, 45, (64, 128)),
    "SIN": cards("SIN", 0.15, 45, (64, 128)),
    "sheared": cards("TAN", 0.2, 0, (64, 128), PC1_2=0.5),
    "swapped": cards("CAR", 0.25, 0, (64, 128))
    | {"CTYPE1": "GLAT-CAR", "CTYPE2": "GLON-CAR", "CRPIX1": 250},
}


@pytest.mark.parametrize("name", DISTORTED)
def test_distorted_pixels_become_true_squares_with_the_same_sky(name, image, truth):
    header, alm = DISTORTED[name], harmonics(200, 300)
    path = image("a.fits", exactly(alm, WCS(header), (64, 128)), **header, POLCCONV="COSMO")
    maps = read(path, fields="IQU")
    y, x = np.array(maps.shape) // 2
    centre, right, up, diagonal = maps.wcs.pixel_to_world(
        x + np.r_[0, 1, 0, 1], y + np.r_[0, 0, 1, 1]
    )
    sides = [centre.separation(point).arcmin for point in (right, up, diagonal)]
    assert sides == pytest.approx(maps.pixel_size * np.sqrt([1, 1, 2]), rel=0.005)
    expected = np.where(maps.valid, truth(alm, maps), np.nan)
    assert error(maps.data[0, 0], expected) < 0.04
    assert np.nanvar(maps.data) == pytest.approx(np.nanvar(expected), rel=0.015)
    assert b_over_e(maps) < b_over_e(maps.replace(data=expected[None, None])) + 0.001


def test_a_cut_out_by_pixell_beyond_the_reach_of_its_reference(tmp_path):
    from pixell import curvedsky, enmap

    shape, wcs = enmap.geometry(np.radians([[-68, 195], [-52, 165]]), res=np.radians(0.25))
    wcs.wcs.crpix[0] -= (0 - wcs.wcs.crval[0]) / -wcs.wcs.cdelt[0]
    wcs.wcs.crval[0] = 0
    sky = curvedsky.alm2map(harmonics(200, 300), enmap.zeros((3, *shape), wcs))
    enmap.write_map(str(tmp_path / "sky.fits"), sky)
    maps = read(tmp_path / "sky.fits", fields="IQU", convention="cosmo")
    assert maps.pixel_size == pytest.approx(15)
    assert maps.valid.sum() == pytest.approx(sky.area() / np.radians(0.25) ** 2, rel=0.03)
    assert b_over_e(maps) < 0.02


def test_a_beam_is_round_on_the_sky_far_from_the_equator(image):
    values = np.ones((2, 64, 64)) + np.linspace(0, 1e-6, 64)
    values[:, 32, 32] = 1e4
    path = image("a.fits", values, **cards("CAR", 0.1, -60, (64, 64)))
    maps = read(path, freqs="100,200", beam="0.1,40")
    source = np.nan_to_num(maps.data[0, 0, 0] - 1)
    lon, lat = maps.wcs.all_pix2world(*np.indices(maps.shape)[::-1], 0)
    for offset in (np.sin(np.radians(lon)) * np.cos(np.radians(lat)), np.radians(lat)):
        width = np.sqrt(np.cov(offset.ravel(), aweights=source.ravel().clip(0), ddof=0))
        assert 2.3548 * 60 * np.degrees(width) == pytest.approx(40, rel=0.03)
    assert np.nanmin(read(path, freqs="100,200").data) > 0.99


def test_white_noise_keeps_its_level_where_pixels_are_merged(image):
    noise = np.random.default_rng(0).normal(size=(64, 256))
    maps = read(image("a.fits", noise, **cards("CAR", 0.02, 60, (64, 256))))
    assert np.nanstd(maps.data) == pytest.approx(np.sqrt(0.5), rel=0.05)


@pytest.mark.parametrize(
    "header",
    [
        cards("CAR", 0.2, 3, (64, 96)),
        cards("TAN", 0.6, 0, (64, 96)),
        cards("SIN", 0.01, 1, (64, 96)),
    ],
)
def test_nearly_square_pixels_are_left_alone(header, image, sky):
    values = sky(64, 96)
    np.testing.assert_array_equal(read(image("a.fits", values, **header)).data[0, 0, 0], values)


@pytest.mark.parametrize(("projection", "lat"), [("CAR", -60), ("TAN", 0)])
def test_a_flux_per_pixel_is_divided_by_each_pixels_own_area(projection, lat, image):
    header = cards(projection, 0.5, lat, (48, 64))
    y, x = np.indices((48, 64))
    if projection == "CAR":
        shrinking = np.cos(np.radians(WCS(header).all_pix2world(x, y, 0)[1]))
    else:
        shrinking = (1 + np.radians(0.5 * np.hypot(y - 23.5, x - 31.5)) ** 2) ** -1.5
    flux = 3e6 * np.radians(0.5) ** 2 * shrinking * (1 + 1e-4 * (x % 2))
    maps = read(image("a.fits", flux, **header, BUNIT="Jy/pixel")).to_unit("MJy/sr")
    np.testing.assert_allclose(maps.data[0, 0, 0][maps.valid], 3, rtol=1e-3)


def test_noise_maps_labels_and_samples_land_on_the_grid_of_the_data(image, sky, tmp_path):
    header, values = DISTORTED["CAR"], sky(64, 128)
    keep = np.ones((64, 128))
    keep[:20] = 0
    maps = read(image("a.fits", values, **header), mask=image("mask.fits", keep, **header))
    regions = 1 + 4 * (np.indices((64, 128))[1] // 40)
    labels = read(image("labels.fits", regions, **header), plain=True)
    assert labels.wcs.wcs.compare(maps.wcs.wcs)
    assert set(labels.data[0, 0, 0][labels.valid]) == {1, 5, 9, 13}
    np.save(tmp_path / "own.npy", np.asarray(maps))
    write(maps, tmp_path / "own.fits")
    for path in (image("samples.fits", [values] * 2, **header), *tmp_path.glob("own.*")):
        samples = read_samples(path, maps)
        difference = np.abs(samples.data - maps.data)
        assert np.nanmedian(difference) < 1e-4


def test_noise_is_carried_through_units_stacking_and_regridding(grid, sky, tmp_path):
    for name, side, step, unit in (("a", 64, 0.05, "MJy/sr"), ("b", 32, 0.1, "kJy/sr")):
        about = {"fields": "I", "freqs": 100 * side, "unit": unit, "noise": 4}
        write(Maps(sky(side, side), wcs=WCS(grid(side, step)), **about), tmp_path / f"{name}.h5")
    maps = read(tmp_path / "a.h5", tmp_path / "b.h5")
    np.testing.assert_allclose(maps.noise.rms, [[2], [0.004]])


def whole_sky(projection):
    step = {"CAR": 1, "MOL": 0.9004, "AIT": 0.9004, "HPX": 1}[projection]
    return cards(projection, step, 0, (180, 360))


@pytest.mark.parametrize(
    ("projection", "tolerance"), [("CAR", 0.002), ("MOL", 0.05), ("AIT", 0.05), ("HPX", 0.05)]
)
def test_an_image_of_the_whole_sky_is_a_sphere(projection, tolerance, image):
    alm, header = harmonics(2, 50), whole_sky(projection)
    path = image("sky.fits", exactly(alm, WCS(header), (180, 360)), **header, POLCCONV="COSMO")
    maps = read(path, fields="IQU")
    assert maps.healpix == Healpix(64, "G")
    assert maps.valid.all()
    for found, expected in zip(maps.data[0, 0, :, 0], healpy.alm2map(alm, 64), strict=True):
        assert error(found, expected) < tolerance


def test_a_whole_sky_by_pixell_is_a_sphere(tmp_path):
    from pixell import curvedsky, enmap

    alm = harmonics(2, 60)
    shape, wcs = enmap.fullsky_geometry(res=np.radians(1), variant="cc")
    sky = curvedsky.alm2map(alm, enmap.zeros((3, *shape), wcs))
    enmap.write_map(str(tmp_path / "sky.fits"), sky)
    maps = read(tmp_path / "sky.fits", fields="IQU", convention="cosmo")
    assert maps.healpix == Healpix(64, "C")
    assert maps.valid.all()
    assert error(maps.data[0, 0, :, 0], healpy.alm2map(alm, 64)) < 0.005


def test_a_wide_strip_is_a_sphere_with_a_mask(image, sky):
    maps = read(image("strip.fits", sky(30, 240), **cards("CAR", 1, -45, (30, 240))))
    area = 2 / 3 * (np.sin(np.radians(60)) - np.sin(np.radians(30))) / 2
    assert maps.valid.mean() == pytest.approx(area, rel=0.03)
    assert maps.healpix


def test_arrays_that_no_plane_holds_are_refused_as_examples(sky):
    with pytest.raises(DustgenError, match="whole sky.*--patch"):
        resolved_scales(Maps(sky(180, 360), wcs=WCS(whole_sky("CAR"))))
    with pytest.raises(DustgenError, match="CAR pixels.*from square"):
        resolved_scales(Maps(sky(64, 128), wcs=WCS(DISTORTED["CAR"])))


def test_spheres_of_other_nsides_frames_and_beams_are_brought_together(table):
    alm = harmonics(2, 30)
    turned = healpy.Rotator(coord="GC").rotate_alm(alm)
    paths = (
        table("a.fits", healpy.alm2map(alm, 32, fwhm=np.radians(4))),
        table("b.fits", healpy.alm2map(turned, 64, fwhm=np.radians(2)), coord="C"),
    )
    maps = read(*paths, freqs="100,200", beam="240,120")
    assert maps.healpix == Healpix(32, "G")
    assert maps.beams == pytest.approx(240)
    # The finer map gains the window of the wider pixel, which is 2% here.
    assert error(maps.data[0, 1], maps.data[0, 0]) < 0.03


def latitudes(nside, coord="G", nest=False):
    """The Galactic latitude of each pixel of a sphere in some frame."""
    angles = healpy.pix2ang(nside, np.arange(12 * nside**2), nest, lonlat=True)
    return healpy.Rotator(coord=[coord, "G"])(*angles, lonlat=True)[1]


@pytest.mark.parametrize(
    "kind", ["finer", "coarser", "equatorial", "smoothed", "image", "array", "masked array", "Maps"]
)
def test_a_mask_of_any_grid_applies_to_a_sphere(kind, cloud, table, image):
    north = latitudes(NSIDE)
    ramp = np.clip((north - 30) / 40, 0, 1)
    rippled = healpy.smoothing(np.sin(np.pi / 2 * ramp), lmax=100, iter=0)
    rows = np.broadcast_to(np.arange(180)[:, None] >= 120, (180, 360))
    mask = {
        "finer": lambda: table("m.fits", latitudes(256, nest=True) > 30, nest=True),
        "coarser": lambda: table("m.fits", latitudes(32) > 30),
        "equatorial": lambda: table("m.fits", latitudes(64, "C") > 30, coord="C"),
        "smoothed": lambda: table("m.fits", rippled),
        "image": lambda: image("m.fits", rows.astype("u1"), **whole_sky("CAR")),
        "array": lambda: latitudes(128) > 30,
        "masked array": lambda: np.ma.array(np.ones(len(north)), mask=north < 30),
        "Maps": lambda: Maps(1.0 * (latitudes(32, "E") > 30), healpix=Healpix(32, "E")),
    }[kind]()
    valid = read(table("sky.fits", cloud), mask=mask).valid[0]
    assert valid[north > 32].all()
    assert not valid[north < 28].any()


def test_a_plain_patch_takes_the_pixels_under_it(cloud, table):
    maps = read(table("rms.fits", cloud), patch="30,40,30", plain=True)
    under = healpy.ang2pix(
        NSIDE, *maps.wcs.all_pix2world(*np.indices(maps.shape)[::-1], 0), lonlat=True
    )
    np.testing.assert_array_equal(maps.data[0, 0, 0], cloud[under])


def test_zero_fill_in_a_patch_is_said(cloud, table):
    maps = read(table("sky.fits", cloud * (latitudes(NSIDE) > 35)), patch="30,40,30")
    assert any("zeros" in note for note in maps.notes)


def test_noise_levels_are_never_turned_and_follow_the_pixel(image):
    from dustgen.cli.options import Inputs, noise_option

    header = cards("CAR", 0.1, -60, (32, 256))
    path = image("rms.fits", np.ones((2, 32, 256)) * [[[1.5]], [[2.5]]], **header)
    inputs = Inputs([str(path)], fields="Q,U")
    rms = noise_option(str(path), inputs)
    np.testing.assert_allclose(rms.data[0, 0][:, rms.valid].T / [1.5, 2.5], 0.5**0.5, rtol=0.01)
    assert noise_option("2", inputs) == pytest.approx([2**0.5], rel=0.01)


def test_a_cameras_distortion_is_followed(image, grid, truth):
    header = grid(64, 0.2, CTYPE1="GLON-TAN-SIP", CTYPE2="GLAT-TAN-SIP")
    header |= {"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 2e-3, "B_2_0": 2e-3}
    alm = harmonics(200, 300)
    path = image("a.fits", exactly(alm, WCS(header), (64, 64)), **header, POLCCONV="COSMO")
    maps = read(path, fields="IQU")
    assert error(maps.data[0, 0], truth(alm, maps)) < 0.04


def test_a_patch_of_a_whole_sky_image(image, truth):
    alm, header = harmonics(2, 80), whole_sky("CAR")
    path = image("sky.fits", exactly(alm, WCS(header), (180, 360)), **header, POLCCONV="COSMO")
    for patch in ("180,20,40", "0,85,40"):
        maps = read(path, fields="IQU", patch=patch)
        assert error(maps.data[0, 0], truth(alm, maps)) < 0.01


def test_larger_bare_samples_keep_their_pixels(image, grid, sky, tmp_path):
    example = read(image("a.fits", sky(32, 32), **grid(32, 1)))
    np.save(tmp_path / "samples.npy", samples := sky(2, 128, 128))
    np.testing.assert_array_equal(
        read_samples(tmp_path / "samples.npy", example).data[:, 0, 0], samples
    )
