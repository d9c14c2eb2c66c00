"""Observations of CAR maps against pixell, of measured bandpasses against PySM, and flat splits."""

from pathlib import Path

import healpy as hp
import numpy as np
import pytest
from astropy.wcs import WCS
from pixell import curvedsky, enmap

import dustgen
from dustgen import DustgenError, Maps, observe, sky
from dustgen.maps import Healpix
from dustgen.maps.frames import to_pixel_frame
from dustgen.sky.instruments import Channel, Instrument

BANDPASSES = Path("/work/shared/data/sky/so_bandpasses")
LMAX = 48
ELL = np.arange(LMAX + 1)
TELESCOPE = Instrument("test", (Channel(353.0, 240.0, depth_p=100.0, knee=20.0, slope=-1.0),))
BARE = {"components": "none", "noise": 0, "unit": "uK_RJ"}
WHOLE = enmap.fullsky_geometry(res=np.radians(2), variant="fejer1")
STRIP = enmap.band_geometry(np.radians([-60, 20]), res=np.radians(2), variant="fejer1")


@pytest.fixture(scope="module")
def alm():
    np.random.seed(0)
    t, e, b = (hp.synalm((ELL > 1) / (ELL + 5.0) ** 2) for _ in range(3))
    return np.array([t + e + b, e, b])


def on_car(alm, geometry):
    return curvedsky.alm2map(alm, enmap.zeros((3, *geometry[0]), geometry[1]))


def as_pixell_reads(maps, folder):
    dustgen.write(maps, folder / "car.fits", overwrite=True)
    values = enmap.read_map(str(folder / "car.fits"))
    return values.reshape(-1, *values.shape[-3:])


@pytest.mark.parametrize(("geometry", "rim"), [(WHOLE, 0), (STRIP, 5)])
def test_car_dust_is_smoothed_on_its_own_pixels(alm, tmp_path, geometry, rim):
    values, wcs = np.array(on_car(alm, geometry)), WCS(geometry[1].to_header())
    dust = Maps(values, wcs=wcs, fields="IQU", freqs=353, unit="uK_RJ")
    observed = observe(to_pixel_frame(dust.replace(convention="cosmo")), TELESCOPE, **BARE).data
    expected = np.array(on_car(hp.smoothalm(alm, np.radians(4), inplace=False), geometry))
    error = np.array(as_pixell_reads(observed, tmp_path)[0]) - expected
    assert error[:, rim : values.shape[1] - rim].std() < 0.003 * expected.std()
    assert not observed.provenance["observation"]["transfer"]["pixel_window"]


def test_healpix_dust_is_observed_on_car_with_pixells_signs(alm, tmp_path):
    dust = Maps(
        hp.alm2map(alm, 32), healpix=Healpix(32, "C"), fields="IQU", freqs=353, unit="uK_RJ"
    )
    observed = observe(dust, TELESCOPE, like=enmap.zeros(*STRIP), **BARE).data
    expected = np.array(on_car(hp.smoothalm(alm, np.radians(4), inplace=False), STRIP))
    got = np.array(as_pixell_reads(observed, tmp_path)[0])
    np.testing.assert_allclose(got, expected, atol=0.01 * expected.std())


def test_noise_on_car_has_the_instruments_spectrum(tmp_path):
    options = BARE | {"noise": 1, "parameters": {"dust": 0}, "n": 8, "seed": 0}
    noise = observe("gaussian", TELESCOPE, like=enmap.zeros(*WHOLE), **options).data
    skies = as_pixell_reads(noise, tmp_path).astype(float)
    measured = np.mean([hp.alm2cl(curvedsky.map2alm(one, lmax=LMAX)) for one in skies], 0)
    expected = np.radians(100 / 60) ** 2 * (1 + 20 / ELL[4:])
    ratios = np.average(measured[:3, 4:] / expected, 1, ELL[4:])
    assert ratios == pytest.approx([0.5, 1, 1], rel=0.05)
    latitude = enmap.posmap(*WHOLE)[0]
    np.testing.assert_allclose(noise.noise.depth, np.cos(latitude) ** -0.5, rtol=1e-3)


@pytest.mark.skipif(not BANDPASSES.exists(), reason="no outside bandpasses")
def test_measured_bandpasses_are_integrated_as_pysm_does(tmp_path):
    import pysm3
    import pysm3.units as u
    from astropy.table import QTable

    options = {
        "nside": 4,
        "hits": "none",
        "beam": 0,
        "components": "none",
        "fields": "I",
        "seed": 0,
    }
    observed = observe("gaussian", "so_sat", bandpasses=BANDPASSES, noise=0, **options)
    amplitude = observed.truth["dust"].data.ravel().astype(float)
    dust = pysm3.ModifiedBlackBody(
        np.stack([amplitude] * 3) * u.uK_RJ,
        freq_ref_I=353 * u.GHz,
        freq_ref_P=353 * u.GHz,
        map_mbb_index=1.54 * u.dimensionless_unscaled,
        map_mbb_temperature=20 * u.K,
        nside=4,
    )
    files = sorted(BANDPASSES.glob("bandpass*"))
    for got, path in zip(observed.data.data[0, :, 0, 0], files, strict=True):
        nu, weights = QTable.read(path, format="ascii.ipac").columns.values()
        emission = dust.get_emission(nu, np.array(weights))[0]
        factor = pysm3.bandpass_unit_conversion(nu, np.array(weights), u.uK_CMB)
        np.testing.assert_allclose(got, (emission * factor).value, rtol=1e-4)

    nominal = observe("gaussian", "so_sat", **options)
    np.testing.assert_allclose(observed.noise, nominal.noise)
    (tmp_path / "mine.toml").write_text(f'band = [{{ freq = 93, bandpass = "{files[2]}" }}]')
    assert sky.instrument(tmp_path / "mine.toml").bands[0] == observed.instrument.bands[2]
    with pytest.raises(DustgenError, match="has no band"):
        observe("gaussian", "haslam", bandpasses=files[0], **options)


def test_flat_maps_take_hits_and_splits():
    dust = Maps(np.zeros((2, 64, 64)), fields="QU", freqs=353, unit="uK_RJ", pixel_size=10)
    white = Instrument("white", (Channel(353.0, depth_p=10.0),))
    hits = np.repeat([4.0, 1.0, 1.0, 0.0], 16) * np.ones((64, 1))
    options = BARE | {"noise": 1, "seed": 0, "n": 4}
    even = observe(dust, white, **options).data
    observed = observe(dust, white, hits=hits, splits=2, **options)
    np.testing.assert_allclose(observed.data.data, even.data * observed.data.noise.depth, 1e-6)
    first, second = (split.data for split in observed.splits)
    assert first[..., :16].std() == pytest.approx(2**0.5, rel=0.03)
    assert second[..., 16:48].std() == pytest.approx(2 * 2**0.5, rel=0.03)
    assert abs(np.mean(first[..., :16] * second[..., :16])) < 0.08
    assert np.isnan(first[..., 48:]).all()
