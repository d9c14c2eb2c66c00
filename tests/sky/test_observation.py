import numpy as np
import pytest
import torch

import dustgen
from dustgen import DustgenError, Maps
from dustgen.cli import main
from dustgen.maps.beams import match_beams
from dustgen.maps.geometry import Flat
from dustgen.sky import gathering
from dustgen.sky.bands import Band
from dustgen.sky.cmb import cmb_spectra
from dustgen.sky.fitting import fit
from dustgen.sky.instruments import Channel, Instrument, instrument
from dustgen.sky.mbb import fit_mbb
from dustgen.sky.model import SkyModel
from dustgen.sky.observation import observe, read_observation
from dustgen.sky.observer import Observer
from dustgen.sky.provenance import recorded
from dustgen.sky.scaling import dust_power

PIXEL = 15.0
ELL = 2 * np.pi * np.hypot(*np.meshgrid(*[np.fft.fftfreq(64, np.radians(PIXEL / 60))] * 2))


@pytest.fixture(scope="module")
def cloud():
    return dustgen.simulate(32, (217, 353, 857), seed=0, n=3)


def empty(count, **options):
    about = {
        "fields": "IQU",
        "freqs": [353],
        "unit": "uK_RJ",
        "pixel_size": PIXEL,
        "periodic": True,
    } | options
    return Maps(np.zeros((count, 1, 3, 64, 64), np.float32), **about)


def spectra(data):
    """C_l over the Fourier plane, between I, E and B of maps (realisation, IQU, y, x)."""
    modes = np.fft.fft2(Flat((64, 64)).to_eb(torch.as_tensor(data), "IQU").numpy()).swapaxes(0, 1)
    return (modes[:, None] * modes.conj()).real.mean(2) * np.radians(PIXEL / 60) ** 2 / 64**2


def test_the_cmb_has_its_spectra_through_the_beam():
    data = observe(empty(40), [150], components="cmb", r=0.3, lensing=0.5, beam=30, seed=0).data
    beam = np.exp(-((ELL * np.radians(0.5)) ** 2) / (8 * np.log(2)))
    found, expected = spectra(data.data[:, 0]) / beam, cmb_spectra(ELL, r=0.3, lensing=0.5)
    for low, high in ((40, 130), (130, 200), (250, 350)):
        ring = (low < ELL) & (high > ELL)
        for name, pair in {"TT": (0, 0), "EE": (1, 1), "BB": (2, 2), "TE": (0, 1)}.items():
            assert found[pair][ring].mean() == pytest.approx(
                expected[name][ring].mean().item(), rel=0.12
            )


def test_synchrotron_has_its_stated_amplitude():
    data = observe(
        empty(20), [23], components="synchrotron", parameters={"synchrotron": 4}, seed=0
    ).data.data[:, 0]
    ring = (ELL > 40) & (ELL < 400)
    power = (
        spectra(data)[2, 2][ring]
        * ELL[ring]
        * (ELL[ring] + 1)
        / (2 * np.pi)
        * (ELL[ring] / 80) ** 0.6
    )
    assert power.mean() == pytest.approx(4, rel=0.04)
    assert data[:, 0].min() > 0


def test_noise_has_its_depth_and_knee_and_the_recorded_rms():
    telescope = Instrument("mine", (Channel(Band.delta(100), 30.0, 3.0, 6.0, 100.0, -2.0),))
    result = observe(empty(30), telescope, components=(), unit="uK_RJ", noise=2, seed=0)
    np.testing.assert_allclose(result.data.data.std((0, 3, 4)), result.noise, rtol=0.02)
    for low, high in ((1, 70), (400, 700)):
        ring = (low < ELL) & (high > ELL)
        expected = np.radians(12 / 60) ** 2 * (1 + (ELL[ring] / 100) ** -2)
        assert (spectra(result.data.data[:, 0])[2, 2][ring] / expected).mean() == pytest.approx(
            1, abs=0.1
        )


def test_the_noise_of_an_open_map_has_the_recorded_rms():
    telescope = Instrument("mine", (Channel(100, depth_p=6.0, knee=100, slope=-3),))
    result = observe(empty(150, periodic=False), telescope, components=None, unit="uK_RJ", seed=0)
    found = np.sqrt(np.mean(result.data.data**2, (0, 3, 4)))
    np.testing.assert_allclose(found, result.noise, rtol=0.02)
    np.testing.assert_allclose(result.data.noise.rms * PIXEL, [[6 / np.sqrt(2), 6, 6]])


@pytest.mark.parametrize("unit", [None, "MJy/sr", "K_RJ"])
def test_blackbodies_are_fitted_through_the_bandpasses_of_a_mock(unit):
    dust = empty(1).replace(data=np.ones((1, 1, 3, 4, 4)))
    options = {"fields": "I", "bands": [217, 353, 545, 857], "beam": 0, "noise": 0}
    data = observe(dust, "planck", components=(), beta=1.7, temperature=17, **options).data
    for found in (fit_mbb(data, unit=unit), fit_mbb(data.to_unit(unit or "mK_CMB"))):
        np.testing.assert_allclose(found.beta, 1.7, rtol=1e-4)
        np.testing.assert_allclose(found.temperature, 17, rtol=1e-4)


def test_data_that_overflow_and_batches_of_another_shape_are_refused(cloud):
    with pytest.raises(DustgenError, match="6000 GHz are beyond float32"):
        observe(cloud, [Band.top_hat(90, 20), 6000])
    with pytest.raises(DustgenError, match="the dust has shape"):
        Observer(cloud, "so_sat")(cloud.data[:, :1], {}, torch.Generator())


def test_the_core_keeps_its_precision_under_autocast(cloud):
    observer = Observer(cloud, "so_sat")
    expected = observer(cloud.data[:1], {}, [(0, 0)])
    with torch.autocast("cpu"):
        assert torch.equal(observer(cloud.data[:1], {}, [(0, 0)]), expected)


def test_fitting_noiseless_data_returns_the_truth_of_every_component():
    rng = np.random.default_rng(0)
    values = {"dust": (50, 150), "dust.beta": (1.3, 1.8), "dust.temperature": (16, 24)}
    values = {name: torch.tensor(rng.uniform(*span, (16, 16))) for name, span in values.items()}
    data = SkyModel(["dust"], (217, 545, 1200), "MJy/sr").predict(values).movedim(-1, 0)
    dust = Maps(data, freqs=(217, 545, 1200), unit="MJy/sr", pixel_size=5, periodic=True)
    names = ["cmb", "synchrotron", "freefree", "ame", "sz", "co"]
    settings = {"synchrotron.scatter": 0.1, "sz": 30, "co": 30}
    result = observe(
        dust,
        "planck+wmap+haslam+cbass",
        components=names,
        parameters=settings,
        noise=0,
        beam=0,
        seed=0,
    )
    model = SkyModel([*names, "dust"], result.instrument.bands, "uK_CMB").with_parameter(
        "ame.peak", free=False
    )
    found = fit(
        model.positive(),
        torch.tensor(result.data.data).flatten(2)[0].T,
        torch.tensor(result.noise[:, 0]),
    )
    assert set(result.truth) == set(model.free)
    for name, truth in result.truth.items():
        np.testing.assert_allclose(
            found.values[name], truth.data.ravel(), atol=2e-3 * np.abs(truth.data).max()
        )
    np.testing.assert_allclose(
        result.truth["dust.beta"].data[0, 0, 0], values["dust.beta"], rtol=1e-4
    )


def test_only_the_rest_of_the_beam_is_applied_and_a_finer_one_is_refused(cloud):
    smoothed = match_beams(cloud.replace(beams=np.zeros((3, 3))), 150)[0]
    first, second = (
        observe(maps, [353], components="cmb", beam=200, seed=0).data.data
        for maps in (cloud, smoothed)
    )
    np.testing.assert_allclose(first, second, atol=1e-4 * first.max())
    with pytest.raises(DustgenError, match="finer than the dust's own 150"):
        observe(smoothed, "planck")


def test_dust_is_scaled_to_the_stated_power_and_keeps_its_scatter():
    rng = np.random.default_rng(0)
    modes = np.fft.fft2(rng.normal(size=(30, 3, 64, 64))) * np.maximum(ELL, 1) ** -1.21
    dust = Maps(1e22 * np.fft.ifft2(modes).real, fields="IQU", axes="realisation,field")
    data = observe(dust, [353], components=(), dust_amplitude=4.7, pixel_size=PIXEL, seed=0).data
    ring = (ELL > 40) & (ELL < 300)
    power = (
        spectra(data.data[:, 0])[2, 2][ring]
        * ELL[ring] ** 2
        / (2 * np.pi)
        * (ELL[ring] / 80) ** 0.42
    )
    assert power.mean() == pytest.approx(4.7, rel=0.08)
    assert np.std([dust_power(data[i]) for i in range(10)]) > 0.3
    with pytest.raises(DustgenError, match="--dust-amplitude too"):
        observe(
            dust.replace(freqs=(353.0,), units=("uK_RJ",) * 3),
            [353],
            dust_spectrum="EE",
            pixel_size=PIXEL,
        )
    with pytest.raises(DustgenError, match="--dust-ell between"):
        observe(dust, [353], dust_amplitude=4.7, pixel_size=1)


def test_a_realisation_depends_only_on_the_seed_and_its_index(cloud, monkeypatch, tmp_path):
    whole = observe(cloud, "so_sat", seed=3)
    close = {"rtol": 1e-4, "atol": 1e-3}
    np.testing.assert_allclose(
        observe(cloud[2], "so_sat", seed=3, start=2).data.data, whole.data[2].data, **close
    )
    assert not np.allclose(observe(cloud, "so_sat", seed=4).data.data, whole.data.data, **close)
    monkeypatch.setattr(gathering, "MOST_VALUES", 0)
    lazy = observe(cloud, "so_sat", seed=3)
    assert isinstance(lazy.data, dustgen.maps.LazyMaps)
    np.testing.assert_allclose(lazy.data[1].data, whole.data[1].data, **close)
    lazy.write(tmp_path / "data.h5")
    stored = read_observation(tmp_path / "data.h5")
    np.testing.assert_allclose(stored.data.data, whole.data.data, **close)
    np.testing.assert_allclose(stored.truth["cmb"].data, whole.truth["cmb"].data, **close)


def test_the_core_takes_parameters_for_each_realisation(cloud):
    dust = cloud.replace(data=cloud.data[:, 1:2], freqs=(353.0,))
    observer, keys = (
        Observer(dust, "litebird", ["cmb", "synchrotron"], fields="B"),
        [(0, i) for i in range(3)],
    )
    values = {
        "r": [0, 0.1, 1],
        "dust": [1, 2, 0],
        "dust.beta": [1.4, 1.5, 1.6],
        "dust.tilt": [0.1, 0, 0.2],
    }
    together = observer(
        torch.tensor(dust.data), {name: torch.tensor(x) for name, x in values.items()}, keys
    )
    for i in range(3):
        one = {
            "r": values["r"][i],
            "dust": values["dust"][i],
            "dust.beta": values["dust.beta"][i] + values["dust.tilt"][i],
        }
        torch.testing.assert_close(
            observer(torch.tensor(dust[i].data), one, [keys[i]])[0], together[i], rtol=0, atol=2e-3
        )


def test_spectra_fitted_once_give_the_same_data(cloud):
    observer, dust, keys = (
        Observer(cloud, "litebird"),
        torch.tensor(cloud.data),
        [(0, i) for i in range(3)],
    )
    values = {"dust": 3.0, "dust.tilt": 0.1}
    again = observer(dust, values, keys, observer.spectral_maps(dust, values))
    torch.testing.assert_close(again, observer(dust, values, keys), rtol=1e-4, atol=0.05)


def test_holes_and_open_edges_stay_where_they_are(cloud):
    data = cloud.data[..., :27, :].copy()
    data[..., 5:8, 9] = np.nan
    result = observe(cloud.replace(data=data, periodic=False), "litebird", seed=0)
    np.testing.assert_array_equal(result.data.valid, np.isfinite(data[0, 0, 0]))


@pytest.mark.parametrize("suffix", [".h5", ".fits"])
def test_the_command_stores_the_truth_the_instrument_and_the_noise(cloud, tmp_path, capsys, suffix):
    dustgen.write(cloud, tmp_path / "dust.h5")
    path = tmp_path / f"data{suffix}"
    options = [
        "--instrument",
        "planck",
        "--r",
        "0.1",
        "--set",
        "synchrotron.beta=-3",
        "--pixel-size",
        "20",
        "--seed",
        "5",
    ]
    assert not main(["observe", str(tmp_path / "dust.h5"), *options, "-o", str(path)])
    assert "Left out 545, 857 GHz" in capsys.readouterr().out
    found = read_observation(path)
    expected = observe(
        cloud, "planck", r=0.1, parameters={"synchrotron.beta": -3}, pixel_size=20, seed=5
    )
    np.testing.assert_allclose(found.data.data, expected.data.data, rtol=1e-6)
    assert set(found.truth) == set(expected.truth)
    np.testing.assert_array_equal(found.truth["dust.beta"].data, expected.truth["dust.beta"].data)
    telescope, noise = recorded(dustgen.read(path, keep_beams=True))
    assert telescope.channels == instrument("planck").channels[:7]
    np.testing.assert_allclose(noise.rms, telescope.noise("IQU", 20))
    np.testing.assert_allclose(found.data.noise.rms, expected.noise, rtol=1e-6)
    assert all(truth.noise is None for truth in expected.truth.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": "cmb,soot"}, "unknown component"),
        ({"components": "sz", "fields": "QU"}, "not polarised"),
        ({"parameters": {"ame.peak": 20}}, "no parameter 'ame.peak'"),
        ({"r": -1}, "non-negative"),
        ({"temperature": 0}, "positive"),
        ({"bands": "353,545"}, "only I at 545"),
        ({"unit": "K"}, "cannot be observed in K"),
        ({"r": 0.1, "parameters": {"r": 0.2}}, "both 0.1 and 0.2"),
        ({"parameters": [1]}, "numbers by name"),
        ({"parameters": {"r": True}}, "give a number"),
        ({"parameters": {"dust": 1e38}}, "beyond float32"),
        ({"lenzing": 1}, "no option 'lenzing'"),
        ({"dust_amplitude": -1}, "cannot be scaled"),
    ],
)
def test_mistakes_are_named(cloud, options, message):
    with pytest.raises(DustgenError, match=message):
        observe(cloud, "planck", **options)
