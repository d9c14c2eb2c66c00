from pathlib import Path

import numpy as np
import pytest

import dustgen
from dustgen import DustgenError, Maps
from dustgen.galaxy.masks import galactic_mask
from dustgen.maps import Healpix
from dustgen.stats.bandpowers import Bandpowers

hp = pytest.importorskip("healpy")

NSIDE, LMAX = 32, 95
ELL = np.arange(LMAX + 1)
FLAT_D = 2 * np.pi / (ELL * (ELL + 1)).clip(1) * (ELL > 1)
EDGES = [15, 25, 35, 45, 55]
CUT = np.abs(hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2))[0] - 0.3) < 0.6


def coefficients(rng, ee=1.0, bb=1.0):
    ell, m = hp.Alm.getlm(LMAX)
    real, imaginary = rng.normal(size=(2, 3, len(ell)))
    t, e, b = np.where(m > 0, (real + 1j * imaginary) / 2**0.5, real) * FLAT_D[ell] ** 0.5
    return np.array([t, ee**0.5 * (0.6 * t + 0.8 * e), bb**0.5 * (0.6 * t + 0.8 * b)])


def skies(count, ee=1.0, bb=1.0, seed=0, fwhm=0.0, **keywords):
    rng, fwhm = np.random.default_rng(seed), np.radians(fwhm / 60)
    maps = [hp.alm2map(coefficients(rng, ee, bb), NSIDE, fwhm=fwhm) for _ in range(count)]
    return Maps(np.array(maps)[:, None], fields="IQU", healpix=NSIDE, **keywords)


@pytest.mark.parametrize("case", ["sphere", "flat"])
def test_every_spectrum_is_namasters_under_an_apodised_mask(case):
    """The values are from validation/bandpowers.py --store-values, with NaMaster 3.0."""
    with np.load(Path(__file__).with_name("namaster.npz")) as stored:
        values, weights, edges, theirs = (
            stored[f"{case}_{name}"] for name in ("maps", "weights", "edges", "spectra")
        )
    grid = {"healpix": 32} if case == "sphere" else {"pixel_size": 5, "periodic": False}
    powers = dustgen.bandpowers(Maps(values.astype(float), fields="IQU", **grid), weights, edges)
    np.testing.assert_allclose(powers.weights, weights / weights.max(), atol=1e-6)

    modes = (2 * powers.ell + 1) * np.diff(edges) * powers.sky_fraction
    for name, expected in zip(powers.spectra, theirs, strict=True):
        a, b, ab = (powers[x][0, 0, 0] for x in (name[0] * 2, name[1] * 2, name))
        errors = np.sqrt((a * b + ab**2) / modes)
        assert np.sqrt(np.mean(((ab - expected) / errors) ** 2)) < 0.1, name


@pytest.mark.parametrize("purify", [True, False])
def test_spectra_under_a_binary_mask_and_a_beam_are_the_truth(purify):
    powers = dustgen.bandpowers(skies(30, 4, fwhm=150, beam=150), CUT, EDGES, purify=purify)
    assert powers["BB"].shape == (30, 1, 1, 4)
    np.testing.assert_allclose(powers.ell, [19.5, 29.5, 39.5, 49.5])
    truth = {"TT": 1, "EE": 4, "BB": 1, "TE": 1.2, "TB": 0.6, "EB": 0.72}
    for name, value in truth.items():
        assert powers[name].mean() == pytest.approx(value, rel=0.05), name
    np.testing.assert_allclose(powers.windows("TT").sum(-1), 1, atol=1e-6)


@pytest.mark.parametrize("blank", [np.nan, 0])
def test_pure_b_holds_no_e_whatever_the_masked_pixels_hold(blank):
    maps = skies(2, ee=300, bb=0)
    powers = dustgen.bandpowers(maps, CUT, EDGES)
    assert np.abs(powers["BB"]).max() < 0.01
    assert np.abs(dustgen.bandpowers(maps, CUT, EDGES, purify=False)["BB"]).max() > 0.3
    holed = maps.replace(data=np.where(CUT, maps.data, blank))
    np.testing.assert_allclose(dustgen.bandpowers(holed, edges=EDGES)["EE"], powers["EE"])


def flat_e_modes(slope, side=128):
    """Periodic Q and U on pixels of 10′, whose E has C_ℓ ∝ ℓ^slope."""
    kx, ky = np.meshgrid(*[np.fft.fftfreq(side)] * 2)
    white = np.fft.fft2(np.random.default_rng(0).normal(size=kx.shape))
    e, angle = white * np.hypot(kx, ky).clip(1e-3) ** (slope / 2), 2 * np.arctan2(ky, kx)
    return np.fft.ifft2([e * np.cos(angle), e * np.sin(angle)]).real


@pytest.mark.parametrize("slope", [0, -1, -3])
def test_an_open_patch_is_tapered_even_if_its_seam_does_not_show(slope):
    patch = Maps(flat_e_modes(slope)[:, :64, :64], fields="QU", pixel_size=10)
    powers = dustgen.bandpowers(patch, edges=[100, 200, 300])
    assert np.abs(powers["BB"] / powers["EE"]).max() < 1e-4


def test_maps_that_state_or_show_that_they_are_periodic_get_no_taper():
    for slope, periodic in ((-3, None), (0, True)):
        maps = Maps(flat_e_modes(slope), fields="QU", pixel_size=10, periodic=periodic)
        assert (dustgen.bandpowers(maps).weights == 1).all()


def test_the_lowest_bin_of_a_small_field_allows_for_larger_scales():
    maps = Maps(flat_e_modes(-2), fields="QU", pixel_size=10)
    powers = dustgen.bandpowers(maps, np.outer(*[np.hanning(128)] * 2), [30, 50, 70])
    np.testing.assert_allclose(powers.windows("BB").sum(-1), 1, atol=1e-6)


def test_intensity_alone_has_the_same_spectrum():
    maps = skies(2)
    alone = Maps(maps.data[:, 0, :1, 0], fields="I", healpix=NSIDE)
    first, second = (dustgen.bandpowers(one, CUT, EDGES)["TT"] for one in (maps, alone))
    np.testing.assert_allclose(first, second)


def test_a_zero_level_changes_nothing():
    maps = skies(1)
    raised = [maps.replace(data=maps.data + [[[x]], [[0]], [[0]]]) for x in (100, 1e4)]
    first, second = (dustgen.bandpowers(one, CUT, EDGES)["TT"] for one in raised)
    np.testing.assert_allclose(first, second, rtol=1e-6)
    np.testing.assert_allclose(first, dustgen.bandpowers(maps, CUT, EDGES)["TT"], rtol=0.05)


def test_the_pixel_window_is_that_of_averaged_pixels():
    alm = coefficients(np.random.default_rng(1))[0]
    sharp, averaged = hp.alm2map(alm, NSIDE), hp.ud_grade(hp.alm2map(alm, 4 * NSIDE), NSIDE)
    expected = dustgen.bandpowers(Maps(sharp, healpix=NSIDE), edges=EDGES)["TT"]
    found = dustgen.bandpowers(Maps(averaged, healpix=NSIDE), edges=EDGES, pixel_window=True)
    np.testing.assert_allclose(found["TT"], expected, rtol=0.02)


@pytest.mark.parametrize("through_file", [False, True])
@pytest.mark.parametrize("mirrored", [False, True])
def test_car_maps_have_the_spectra_of_their_coefficients(through_file, mirrored, tmp_path):
    enmap, curvedsky = (pytest.importorskip(f"pixell.{x}") for x in ("enmap", "curvedsky"))
    shape, wcs = enmap.fullsky_geometry(res=np.radians(1.5))
    alm = coefficients(np.random.default_rng(2), ee=300)
    image = curvedsky.alm2map(alm, enmap.zeros((3, *shape), wcs))
    image = image[..., ::-1] if mirrored else image
    maps = Maps(image, fields="IQU")
    if through_file:
        enmap.write_map(str(tmp_path / "car.fits"), image)
        maps = dustgen.read(tmp_path / "car.fits", fields="I,Q,U", convention="cosmo")
    powers = dustgen.bandpowers(maps, edges=EDGES)
    for name, c_ell in zip(["TT", "EE", "BB", "TE", "EB", "TB"], hp.alm2cl(alm), strict=True):
        expected = (c_ell / FLAT_D.clip(1e-30))[15:55].reshape(4, 10).mean(1)
        np.testing.assert_allclose(powers[name][0, 0, 0], expected, rtol=1e-3, err_msg=name)

    e_alone = curvedsky.alm2map(alm * [[1], [1], [0]], enmap.zeros((3, *shape), wcs))[
        :, 20:80, :150
    ]
    mask = np.ones(e_alone.shape[1:])
    leak = dustgen.bandpowers(Maps(e_alone, fields="IQU"), mask, EDGES)["BB"]
    assert np.abs(leak).max() < 0.02


def test_the_car_pixels_of_maps_that_were_edited_are_not_measured(tmp_path, monkeypatch):
    enmap, curvedsky = (pytest.importorskip(f"pixell.{x}") for x in ("enmap", "curvedsky"))
    shape, wcs = enmap.fullsky_geometry(res=np.radians(2))
    alm = coefficients(np.random.default_rng(2))[0]
    image = curvedsky.alm2map(alm, enmap.zeros(shape, wcs))
    maps = Maps([image, -image], axes="realisation", unit="uK_CMB", freqs=[150])
    before = dustgen.bandpowers(maps, edges=EDGES[:3])["TT"]
    assert maps[1].to_unit("K_CMB").original.data.std() == pytest.approx(1e-6 * image.std(), 1e-4)
    assert maps.replace(noise=dustgen.maps.Noise(1.0)).original is None

    enmap.write_map(str(tmp_path / "set.fits"), enmap.enmap([image, -image]))
    monkeypatch.setattr("dustgen.io.pipeline.LAZY_VALUES", 0)
    lazy = dustgen.read(tmp_path / "set.fits", axes="realisation")
    assert isinstance(lazy, dustgen.maps.LazyMaps)
    np.testing.assert_allclose(dustgen.bandpowers(lazy, edges=EDGES[:3])["TT"], before)

    maps.data[1] *= 2
    assert maps[0].original is not None
    assert maps.original is maps[1].original is maps.to_unit("K_CMB").original is None
    after = dustgen.bandpowers(maps, edges=EDGES[:3])["TT"]
    np.testing.assert_allclose((after / before).mean((1, 2, 3)), [1, 4], rtol=0.03)


def test_splits_have_no_noise_bias_and_survive_their_file(tmp_path):
    rng, sky = np.random.default_rng(3), skies(10, freqs=[150], unit="uK_CMB")
    splits = [sky.replace(data=sky.data + 3 * rng.normal(size=sky.sizes)) for _ in range(3)]
    powers = dustgen.bandpowers(splits, CUT, EDGES)
    white = powers.windows("EE")[0, 0] @ (6 * ELL * (ELL + 1) / CUT.size)
    np.testing.assert_allclose(powers.noise("EE").mean(0)[0, 0], white, rtol=0.12)
    clean = dustgen.bandpowers(sky, CUT, EDGES)
    assert powers["BB"].mean() == pytest.approx(clean["BB"].mean(), rel=0.06)

    powers.write(tmp_path / "spectra.h5")
    again = Bandpowers.read(tmp_path / "spectra.h5")
    for name in ("BB", "ET"):
        np.testing.assert_array_equal(again[name], powers[name])
        np.testing.assert_array_equal(again.noise(name), powers.noise(name))
        np.testing.assert_array_equal(again.windows(name), powers.windows(name))
    assert (again.geometry, again.freqs, len(again[2:5])) == (powers.geometry, (150,), 3)


def test_a_galactic_cut_follows_the_frame_of_the_maps():
    maps = skies(1).replace(healpix=Healpix(NSIDE, "C"))
    weights = dustgen.bandpowers(maps, "gal060", EDGES).weights[0]
    centre, pole = (hp.ang2pix(NSIDE, *x, lonlat=True) for x in ((266.4, -28.9), (192.9, 27.1)))
    assert weights[centre] == 0 and weights[pole] > 0.95
    assert galactic_mask("gal040").data.mean() == pytest.approx(0.4, abs=1e-3)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"edges": [30]}, "two or more rising"),
        ({"edges": [30, 200]}, "pixels hold multipoles"),
        ({"mask": np.zeros(CUT.size)}, "runs from 0 to 0"),
        ({"mask": np.ones((5, 5))}, "no place on the sky"),
        ({"mask": "gal060"}, "needs the frame"),
        ({"mask": np.arange(CUT.size) % 7 > 0}, "no room to apodise"),
        ({"apodise": -1}, "0 to 60 degrees"),
        ({"transfer": np.ones(5)}, "transfer functions"),
        ({"transfer": "beam.txt"}, "real numbers"),
        ({"transfer": [[1], [1, 2]]}, "shape"),
    ],
)
def test_bad_settings_are_named(keywords, message):
    with pytest.raises(DustgenError, match=message):
        dustgen.bandpowers(skies(1), **keywords)


def test_splits_must_be_alike_and_not_the_same():
    maps = skies(1)
    with pytest.raises(DustgenError, match="same maps"):
        dustgen.bandpowers([maps, maps])
    with pytest.raises(DustgenError, match="differ in their beams"):
        dustgen.bandpowers([maps, skies(1, seed=1, beam=30)])
