"""Observations of the sphere, against healpy."""

from pathlib import Path

import healpy as hp
import numpy as np
import pytest

import dustgen
from dustgen import DustgenError, Maps, observe, sky
from dustgen.maps import Healpix, LazyMaps
from dustgen.maps.pixel_window import pixel_window
from dustgen.sky import gathering
from dustgen.sky.instruments import Channel, Instrument

SHARED = Path("/work/shared/data/sky")
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="no outside maps")
NSIDE, LMAX = 32, 64
ELL = np.arange(LMAX + 1)
WINDOW = pixel_window(NSIDE, LMAX)
TELESCOPE = Instrument("test", (Channel(353.0, 120.0, depth_p=100.0, knee=20.0, slope=-2.0),))
BARE = {"components": "none", "noise": 0, "unit": "uK_RJ"}


def spectra(maps, other=None):
    """The mean TT, EE, BB, TE, EB and TB of the first band."""
    pairs = zip(maps.data, (other or maps).data, strict=True)
    each = [hp.anafast(a[0, :, 0], b[0, :, 0], lmax=LMAX, iter=1) for a, b in pairs]
    return np.mean(each, 0)


def ratio(measured, expected):
    """In ℓ = 4 to 31, and 32 to 64."""
    modes = 2 * ELL + 1
    parts = (slice(4, 32), slice(32, None))
    return [np.average(measured[part] / expected[part], weights=modes[part]) for part in parts]


@pytest.fixture(scope="module")
def alm():
    """Of a sky that healpy drew, in which T, E and B are all correlated."""
    np.random.seed(0)
    t, e, b = (hp.synalm((ELL > 1) / (ELL + 5.0) ** 2) for _ in range(3))
    return np.array([t + e + b, e, b])


def dust_of(alm, frame="G"):
    values = hp.alm2map(alm, NSIDE)
    return Maps(values, healpix=Healpix(NSIDE, frame), fields="IQU", freqs=353, unit="uK_RJ")


def smoothed(alm):
    with_beam = hp.smoothalm(alm, np.radians(2), inplace=False)
    return [hp.almxfl(row, WINDOW) for row in with_beam]


def test_dust_maps_get_the_beam_and_the_window_with_healpys_signs(alm):
    observed = observe(dust_of(alm), TELESCOPE, **BARE)
    expected = hp.alm2map(smoothed(alm), NSIDE)
    np.testing.assert_allclose(observed.data.data[0, 0, :, 0], expected, atol=0.01 * expected.std())
    assert observed.data.provenance["observation"]["transfer"] == {"pixel_window": True, "lmax": 95}
    truth = hp.alm2map([hp.almxfl(row, WINDOW) for row in alm], NSIDE)
    np.testing.assert_allclose(
        observed.truth["dust"].data[0, 0, :, 0], truth, atol=0.03 * truth.std()
    )

    scalars = observe(dust_of(alm), TELESCOPE, fields="EB", **BARE).data.data[0, 0, :, 0]
    expected = hp.alm2map(smoothed(alm), NSIDE, pol=False)[1:]
    np.testing.assert_allclose(scalars, expected, atol=0.01 * expected.std())


def test_dust_maps_are_turned_to_another_grid_and_frame(alm):
    like = Maps(np.ones(12 * NSIDE**2), healpix=Healpix(NSIDE, "C"))
    observed = observe(dust_of(alm), TELESCOPE, like=like, **BARE).data
    turned = [hp.Rotator(coord="GC").rotate_alm(row) for row in smoothed(alm)]
    expected = hp.alm2map(turned, NSIDE)
    np.testing.assert_allclose(observed.data[0, 0, :, 0], expected, atol=0.01 * expected.std())


def test_holes_in_the_dust_stay_and_do_not_dim_their_rims():
    values = np.ones(12 * NSIDE**2)
    values[:2000] = np.nan
    dust = Maps(values, healpix=NSIDE, fields="I", freqs=353, unit="uK_RJ")
    np.testing.assert_allclose(observe(dust, TELESCOPE, **BARE).data.data.ravel(), values, 1e-3)


def test_gaussian_foregrounds_and_the_cmb_have_their_spectra():
    options = {"nside": NSIDE, "n": 12, "seed": 0, "noise": 0, "r": 0.1, "dust_amplitude": 5}
    observed = observe("gaussian", TELESCOPE, **options)
    cmb = sky.cmb_spectra(ELL, r=0.1)
    measured = spectra(observed.truth["cmb"])
    for row, name in enumerate(("TT", "EE", "BB")):
        assert ratio(measured[row], cmb[name].numpy() * WINDOW**2) == pytest.approx([1, 1], 0.05)
    te = cmb["TE"].numpy() * WINDOW**2 * ELL**2.5
    assert (measured[3] * ELL**2.5) @ te / (te @ te) == pytest.approx(1, abs=0.15)

    per_d_ell = 2 * np.pi / (ELL * (ELL + 1)).clip(1) * WINDOW**2
    dust = 5 * (ELL.clip(1) / 80) ** -0.42 * per_d_ell
    measured, beam = spectra(observed.data), hp.gauss_beam(np.radians(2), LMAX, pol=True)[:, 2]
    assert ratio(measured[2], dust * beam**2) == pytest.approx([1, 1], 0.05)
    amplitudes = [observed.truth[name] for name in ("dust", "synchrotron")]
    own = [spectra(maps) for maps in amplitudes]
    assert ratio(own[0][3], np.sqrt(own[0][0] * own[0][1])) == pytest.approx([0.36] * 2, abs=0.04)
    cross = ratio(spectra(*amplitudes)[2], np.sqrt(own[0][2] * own[1][2]))
    assert cross == pytest.approx([0.2, 0.2], abs=0.04)
    # At 23 GHz, in µK_CMB.
    synchrotron = own[1][2] * ((23 / 30) ** -3.1 * 1.0137) ** 2
    expected = 1.6 * (ELL.clip(1) / 80) ** -0.6 * per_d_ell
    assert ratio(synchrotron, expected) == pytest.approx([1, 1], 0.05)


def noise_only(**options):
    keywords = BARE | {"noise": 1, "nside": NSIDE, "seed": 1, "parameters": {"dust": 0}} | options
    return observe("gaussian", keywords.pop("instrument", TELESCOPE), **keywords)


def test_splits_have_independent_noise_of_the_stated_spectrum():
    observed = noise_only(n=8, splits=3)
    power = np.radians(100 / 60) ** 2 * (1 + (ELL.clip(1) / 20) ** -2)
    for measured, level in zip(spectra(observed.data), (0.5, 1, 1), strict=False):
        assert ratio(measured, level * power) == pytest.approx([1, 1], 0.06)
    first, _, last = observed.splits
    assert ratio(spectra(last)[2], 3 * power) == pytest.approx([1, 1], 0.06)
    assert ratio(spectra(first, last)[2], 3 * power) == pytest.approx([0, 0], abs=0.04)
    mean = np.mean([split.data for split in observed.splits], 0)
    np.testing.assert_allclose(mean, observed.data.data, atol=1e-5)
    np.testing.assert_allclose(first.noise.rms, observed.data.noise.rms * 3**0.5)
    np.testing.assert_array_equal(noise_only(start=2).data.data[0], observed.data.data[2])


@pytest.mark.parametrize(("depth_at", "reference"), [("deepest", 400), ("mean", 250)])
def test_the_variance_of_the_noise_follows_the_hits(depth_at, reference):
    counts = np.repeat([400.0, 100.0, 0.0], 1024)
    hits = Maps(hp.reorder(counts, n2r=True), healpix=Healpix(16, "E"))
    white = Instrument("white", (Channel(353.0, depth_p=100.0, depth_at=depth_at),))
    observed = noise_only(instrument=white, hits=hits, n=4, fields="QU")
    assert observed.data.healpix == Healpix(NSIDE, "E")

    values = hp.reorder(observed.data.data.reshape(8, -1), r2n=True).reshape(8, 3, -1)
    rms = 100 / hp.nside2resol(NSIDE, arcmin=True) * np.sqrt(reference / np.array([400, 100]))
    assert values[:, :2].std((0, 2)) == pytest.approx(rms, rel=0.05)
    assert np.isnan(values[:, 2]).all()
    noise = observed.data.noise
    assert np.nanstd(observed.data.data / noise.depth) == pytest.approx(noise.rms[0, 0], rel=0.02)


def test_a_footprint_cuts_the_sky_after_its_beams():
    options = {"nside": 16, "seed": 0, "noise": 0}
    cut, whole = (observe("gaussian", "so_sat", hits=hits, **options) for hits in (None, "none"))
    seen = cut.hits.data[0, 0, 0] > 0
    assert (cut.data.valid == seen).all() and whole.hits is None
    np.testing.assert_array_equal(cut.data.data[..., seen], whole.data.data[..., seen])


@needs_shared
def test_the_nominal_survey_is_close_to_the_simons_observatorys():
    real = hp.read_map(SHARED / "so_sat_hits_64.fits")
    options = {"nside": 64, "bands": 93, "fields": "I", "truth": False}
    nominal = observe("gaussian", "so_sat", **options).hits.data.ravel()
    assert np.corrcoef(real, nominal)[0, 1] > 0.99
    assert nominal.mean() == pytest.approx(real.mean(), rel=0.01)
    given = observe("gaussian", "so_sat", hits=SHARED / "so_sat_hits_64.fits", **options)
    np.testing.assert_array_equal(given.hits.data.ravel(), real)


@pytest.mark.parametrize(("suffix", "most"), [("h5", 2**27), ("fits", 2**27), ("h5", 1)])
def test_one_file_holds_the_whole_observation(tmp_path, monkeypatch, suffix, most):
    options = {"nside": 8, "n": 3, "splits": 3, "seed": 0, "bands": [93, 145]}
    made = observe("gaussian", "so_sat", **options)
    monkeypatch.setattr(gathering, "MOST_VALUES", most)
    written = observe("gaussian", "so_sat", **options)
    assert isinstance(written.data, LazyMaps) == (most == 1)
    written.write(tmp_path / f"data.{suffix}")

    read = sky.read_observation(tmp_path / f"data.{suffix}")
    assert list(read.truth) == list(made.truth) and read.instrument == made.instrument
    for got, wanted in zip((read.data, *read.splits), (made.data, *made.splits), strict=True):
        np.testing.assert_allclose(got.data, wanted.data, atol=1e-3)
        np.testing.assert_allclose(got.noise.rms, wanted.noise.rms)
        np.testing.assert_array_equal(got.noise.depth, wanted.noise.depth)
    np.testing.assert_array_equal(read.hits.data, made.hits.data)


def test_the_galaxy_is_the_one_that_it_samples():
    from dustgen.galaxy.foregrounds import sample_foregrounds
    from dustgen.galaxy.synchrotron import Synchrotron

    bands = [sky.Band.top_hat(30, 8), sky.Band.top_hat(220, 50)]
    smooth = {"galaxy.non_gaussianity": 0, "galaxy.beta": 1.6}
    options = {"nside": NSIDE, "seed": 3, "unit": "uK_CMB"}
    observed = observe(None, bands, components="synchrotron", parameters=smooth, **options)
    galaxy = dustgen.Galaxy(non_gaussianity=0, beta=1.6)
    sampled = sample_foregrounds(galaxy, freqs=bands, synchrotron=Synchrotron(), **options)
    for got, wanted in zip(observed.data.data[0, :, :, 0], sampled.data[0, :, :, 0], strict=True):
        windowed = [hp.almxfl(row, WINDOW) for row in hp.map2alm(wanted, LMAX)]
        error = hp.alm2map(hp.map2alm(got, LMAX) - windowed, NSIDE)
        # Samples at the pixel centres alias the Galactic plane, which observing does not.
        assert (np.median(abs(error), 1) < 0.1 * np.median(abs(wanted), 1)).all()
        assert (error.std(1) < 0.04 * wanted.std(1)).all()
    assert {"dust.beta", "dust.temperature", "synchrotron.beta"} <= observed.truth.keys()


def test_every_component_is_its_truth_times_its_law():
    names = ["cmb", "synchrotron", "freefree", "ame", "sz", "co"]
    bands = [sky.Band.top_hat(freq, 0.3 * freq) for freq in (30, 105, 230)]
    scatter = {"synchrotron.scatter": 0.02}
    observed = observe("gaussian", bands, nside=16, seed=0, components=names, parameters=scatter)
    truth = {name: maps.data[0, 0, 0, 0] for name, maps in observed.truth.items()}
    assert all(values.std() > 0 for values in truth.values())
    expected = sky.SkyModel([*names, "dust"], bands, "uK_CMB").predict(truth).numpy().T
    np.testing.assert_allclose(observed.data.data[0, :, 0, 0], expected, atol=0.01 * expected.std())


def test_the_amplitude_of_dust_maps_is_set_on_the_sphere():
    options = {"nside": NSIDE, "n": 8, "seed": 0, "dust_ell": 30, "dust_amplitude": 7}
    dust = observe("gaussian", [353], pixel_window=False, **options).truth["dust"]
    options["dust_amplitude"] = 28
    record = observe(dust, [353], **options).data.provenance["observation"]
    assert record["parameters"]["dust"] == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize(
    ("dust", "instrument", "options", "message"),
    [
        ("lumpy", "so_sat", {}, "gaussian"),
        (None, "so_sat", {"hits": np.ones(192)}, "states no frame"),
        (None, "so_sat", {"dust_amplitude": 5}, "galaxy.amplitude"),
        (None, "so_sat", {"parameters": {"galaxy.beta": 9}}, "beta is 9"),
        (None, "so_sat", {"parameters": {"synchrotron.beta": 0}}, "beta of synchrotron"),
        ("gaussian", "so_sat", {"parameters": {"galaxy.te": 0.2}}, "no parameter"),
        ("gaussian", "so_sat+planck", {}, "different skies"),
        ("gaussian", "so_sat", {"hits": np.zeros(192)}, "nowhere positive"),
        ("gaussian", "so_sat", {"splits": 0}, "splits"),
        ("gaussian", "so_sat", {"r": -1}, "negative power"),
    ],
)
def test_mistakes_are_named(dust, instrument, options, message):
    with pytest.raises(DustgenError, match=message):
        observe(dust, instrument, nside=8, **options)
