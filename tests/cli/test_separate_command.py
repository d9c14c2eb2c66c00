import numpy as np
import pytest
import torch
from astropy.io import fits

import dustgen
from dustgen.cli import main
from dustgen.io import read_extras
from dustgen.maps.core import Healpix
from dustgen.maps.flat_smoothing import smooth
from dustgen.separation.figures import pixel_draws, plot_corner, plot_maps
from dustgen.sky.model import SkyModel

FREQS = [30, 44, 70, 100, 143, 217, 353, 545]
GRID = {"CTYPE1": "GLON-TAN", "CTYPE2": "GLAT-TAN", "CDELT1": -0.1, "CDELT2": 0.1}


@pytest.fixture(scope="module")
def observation():
    dust = dustgen.simulate(32, seed=0, n=2, width=8, device="cpu")
    return dustgen.observe(dust, "litebird", seed=0, device="cpu")


@pytest.fixture
def pixels(tmp_path, monkeypatch):
    """The arguments that read a bare array of 2 × 2 pixels."""
    monkeypatch.chdir(tmp_path)
    spectrum = SkyModel(["cmb", "synchrotron", "dust"], FREQS).predict(
        {"cmb": 50, "synchrotron": 200, "dust": 300}
    )
    np.save("sky.npy", spectrum.numpy()[:, None, None] * np.array([[1, 2], [3, 4]]))
    return [
        "separate",
        "sky.npy",
        "--freqs",
        ",".join(map(str, FREQS)),
        "--unit",
        "uK_RJ",
        "--device",
        "cpu",
    ]


@pytest.mark.parametrize("suffix", ["fits", "h5"])
def test_an_observation_brings_its_noise_and_beams_and_its_result_reads_back(
    observation, tmp_path, suffix
):
    source, output = tmp_path / f"obs.{suffix}", tmp_path / f"out.{suffix}"
    observation.write(source)
    held = "--fix dust.beta=1.54 --fix dust.temperature=20 --shared synchrotron.beta"
    assert main(["separate", str(source), *held.split(), "-o", str(output)]) == 0
    maps, data = read_extras(output), observation.data
    assert {"cmb", "dust.error", "synchrotron.beta", "residual", "chi2", "flag"} <= maps.keys()
    assert maps["residual"].sizes == data.sizes and maps["cmb"].beams.min() == data.beams.max()
    truth = smooth(
        torch.tensor(observation.truth["cmb"].data),
        data.beams.max() / data.pixel_size,
        periodic=True,
    )
    assert ((maps["cmb"].data - truth.numpy()) / maps["cmb.error"].data).std() == pytest.approx(
        1, abs=0.15
    )
    assert dustgen.read(f"{output}[dust]").freqs == (353,)
    assert dustgen.read(output).provenance["method"] == "parametric"


def test_a_posterior_with_figures(pixels, tmp_path, capsys):
    options = "--noise 1 --posterior --chains 3 --draws 200 --seed 4 --set prior=flat"
    options += " --fix dust.temperature=20"
    options += (
        " --components synchrotron,dust,cmb --fix synchrotron.beta=-3.1 --figures plots -o out.h5"
    )
    assert main(pixels + options.split()) == 0
    assert "largest R-hat" in capsys.readouterr().out
    assert {path.stem for path in tmp_path.glob("plots/*.png")} == {
        "maps",
        "residuals",
        "spectra",
        "corner",
    }
    assert read_extras("out.h5")["samples.dust"].shape == (3, 200, 1, 2, 2)


def test_noise_regions_and_fixed_values_from_files_and_a_recipe(pixels, tmp_path):
    np.save("rms.npy", np.ones((8, 2, 2)))
    np.save("regions.npy", np.array([[0, 0], [1, 1]]))
    np.save("t.npy", np.full((2, 2), 20.0))
    (tmp_path / "r.toml").write_bytes(
        b'\xef\xbb\xbfshared = ["dust.beta"]\r\nfixed.synchrotron.beta = -3.1\r\n'
    )
    options = "--noise rms.npy --regions regions.npy --fix dust.temperature=t.npy"
    options += " --recipe r.toml -o out.fits"
    assert main(pixels + options.split()) == 0
    maps = read_extras("out.fits")
    np.testing.assert_allclose(maps["dust"].data.ravel(), [300, 600, 900, 1200], rtol=1e-5)
    assert len(np.unique(maps["dust.beta.error"].data)) == 2 and "synchrotron.beta" not in maps


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o out.h5", "noise levels are missing"),
        ("--noise 1,2 -o out.h5", "for 8 bands"),
        ("--noise 1 -o out.npy", "out.npy"),
        ("--noise 1 --fix dust.beta -o out.h5", "NAME=NUMBER"),
        ("--noise 1 --set draws -o out.h5", "NAME=VALUE"),
        ("--noise 1 --set positive=no -o out.h5", "true or false"),
        ("--noise 1 --set nu0.dust=abc -o out.h5", "not a frequency"),
        ("--noise 1 --set components=5 -o out.h5", "unknown component '5'"),
        ("--noise 1 --set fixed.dust.beta=abc -o out.h5", "--fix dust.beta=FILE"),
        ("--noise 1 --set regions=abc --shared dust.beta -o out.h5", "--regions FILE"),
        ("--noise 1 --fix dust.temperature=-5 -o out.h5", "positive values"),
        ("--noise 1 --set seed=1 -o out.h5", "command line"),
        ("--noise 1 --recipe none.toml -o out.h5", "none.toml"),
    ],
)
def test_mistakes_are_one_line_and_write_nothing(pixels, options, message, tmp_path, capsys):
    assert main(pixels + options.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not list(tmp_path.glob("out*"))


def test_figures_of_the_sphere_and_of_one_pixels_draws():
    dust = np.linspace(100, 200, 12)
    data = SkyModel(["dust"], FREQS).mixing().numpy() * dust
    maps = dustgen.Maps(data, freqs=FREQS, unit="uK_RJ", healpix=Healpix(1))
    result = dustgen.separate(
        maps, components="dust", noise=1, posterior=True, draws=200, seed=0, device="cpu"
    )
    image = plot_maps(result).axes[0].images[0].get_array()
    assert image[-2, 500] < 140 < 160 < image[1, 500]
    draws = pixel_draws(result, (0, 11))
    assert draws["dust"].mean() == pytest.approx(200, abs=0.2)
    assert len(plot_corner(draws, {"dust": 200}).axes) == 6


def test_files_in_different_units_keep_their_bandpass_calibration(tmp_path, monkeypatch):
    """Planck's maps are in K_CMB up to 353 GHz, and in MJy/sr above."""
    monkeypatch.chdir(tmp_path)
    planck, scale = (
        dustgen.sky.instrument("planck").select([100, 143, 217, 353, 545, 857]),
        np.array([[1, 2], [3, 4]]),
    )
    for band in planck.bands:
        unit = "K_CMB" if band.freq < 400 else "MJy/sr"
        value = SkyModel(["cmb", "dust"], [band], unit).predict({"cmb": 80, "dust": 50}).item()
        fits.writeto(
            f"{band.freq:g}.fits",
            value * scale,
            fits.Header({"BUNIT": unit, "FREQ": band.freq * 1e9}),
        )
    files = [f"{freq:g}.fits" for freq in planck.freqs]
    options = "--instrument planck --beam 10 --pixel-size 5 --components cmb,dust -o out.h5"
    assert main(["separate", *files, *options.split()]) == 0
    dustgen.write(dustgen.read(*files, beam=10, pixel_size=5).to_unit("mK_RJ"), "joined.h5")
    again = dustgen.separate(dustgen.read("joined.h5"), instrument="planck", components="cmb,dust")
    for maps in (read_extras("out.h5"), again):
        np.testing.assert_allclose(maps["cmb"].data[0, 0, 0], 80 * scale, rtol=1e-4)
        np.testing.assert_allclose(maps["dust.beta"].data, 1.54, rtol=1e-4)


@pytest.fixture
def polarised(tmp_path, monkeypatch):
    """Arguments that read Q and U of no stated convention: the CMB of cmb.fits, and dust of 30."""
    monkeypatch.chdir(tmp_path)
    cmb = np.random.default_rng(0).normal(0, 10, (2, 16, 16))
    sky = (
        SkyModel(["cmb", "dust"], FREQS[3:])
        .predict({"cmb": torch.tensor(cmb), "dust": 30})
        .movedim(-1, 0)
    )
    fits.writeto("sky.fits", sky.numpy(), fits.Header(GRID))
    fits.writeto("cmb.fits", cmb, fits.Header(GRID))
    options = (
        "--fields Q,U --freqs 100,143,217,353,545 --unit uK_RJ --noise 1 --beam 10 -o out.fits"
    )
    return ["separate", "sky.fits", *options.split()]


def test_a_fixed_amplitude_is_turned_with_the_data(polarised):
    assert main([*polarised, "--convention", "iau", "--fix", "cmb=cmb.fits"]) == 0
    np.testing.assert_allclose(fits.getdata("out.fits", "dust"), 30, rtol=1e-5)


@pytest.mark.parametrize("method", ["gibbs", "ilc"])
def test_methods_that_use_e_and_b_ask_for_the_convention(polarised, method, capsys):
    assert main([*polarised, "--method", method]) == 2
    assert "--convention" in capsys.readouterr().err
