"""The likelihood, on skies that healpy draws and PySM scales to the bands."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

import dustgen
from dustgen import DustgenError, Maps
from dustgen.cli import main
from dustgen.inference.likelihood.covariance import Covariance
from dustgen.inference.likelihood.data import as_matrices
from dustgen.inference.likelihood.mode_counts import ModeCounts
from dustgen.inference.likelihood.posterior import Posterior
from dustgen.inference.likelihood.sampler import sample
from dustgen.inference.likelihood.settings import LikelihoodSettings
from dustgen.sky import Band, Instrument, cmb_spectra
from dustgen.sky.instruments import Channel

hp = pytest.importorskip("healpy")
pysm3 = pytest.importorskip("pysm3")

NSIDE, LMAX, R, SKIES = 32, 95, 0.05, 40
FREQS, DEPTHS = np.array([30.0, 90, 150, 220, 280]), np.array([20.0, 3, 3, 6, 15])
INSTRUMENT = Instrument("test", tuple(Channel(Band.top_hat(x, 0.3 * x)) for x in FREQS))
CUT = hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2))[0] > -0.2
EDGES = np.arange(10, 61, 10)
KNOWN = {"instrument": INSTRUMENT, "pixel_window": False}
PLAIN = {"moments": False, "scatter": 0, "fixed": {"lensing": 1}}
"""These multipoles hardly measure the lensing, whose bound at 0 would then shift r."""


def pysm_factors(law, pivot):
    """From µK_CMB at a pivot to µK_CMB in each band, by PySM's integrals over bandpasses."""
    u, factors = pysm3.units, []
    for freq in FREQS:
        nu = np.linspace(0.85 * freq, 1.15 * freq, 200)
        weights = pysm3.normalize_weights(nu, np.ones_like(nu))
        to_cmb = pysm3.bandpass_unit_conversion(nu * u.GHz, np.ones_like(nu), u.uK_CMB).value
        factors.append(np.trapezoid(weights * law(nu) / law(pivot), nu) * to_cmb)
    at_pivot = (1 * u.uK_CMB).to_value(u.uK_RJ, u.cmb_equivalencies(pivot * u.GHz))
    return at_pivot * np.array(factors)


@pytest.fixture(scope="module")
def splits():
    rng, (ell, m) = np.random.default_rng(0), hp.Alm.getlm(LMAX)
    dust = pysm_factors(lambda nu: nu**2.6 / np.expm1(0.0479924 * nu / 19.6), 353)
    synchrotron = pysm_factors(lambda nu: nu**-3.0, 23)
    cmb = {name: x.numpy() for name, x in cmb_spectra(ell, R).items()}
    power_law = 2 * np.pi / (ell * (ell + 1)).clip(1) * (ell.clip(1) / 80) ** -0.5

    def stokes(ee, bb):
        real, imaginary = rng.normal(size=(2, 2, len(ell)))
        white = np.where(m > 0, (real + 1j * imaginary) / 2**0.5, real)
        return np.array(hp.alm2map_spin(white * np.sqrt([ee, bb]), NSIDE, 2, LMAX))

    skies = np.array(
        [
            stokes(cmb["EE"], cmb["BB"])
            + np.multiply.outer(dust, stokes(60 * power_law, 30 * power_law))
            + np.multiply.outer(synchrotron, stokes(8 * power_law, 2 * power_law))
            for _ in range(SKIES)
        ]
    )
    rms = 2**0.5 * DEPTHS[:, None, None] / hp.nside2resol(NSIDE, arcmin=True)
    described = {"fields": "QU", "freqs": FREQS, "unit": "uK_CMB", "healpix": NSIDE}
    return [Maps(skies + rms * rng.normal(size=skies.shape), **described) for _ in range(2)]


@pytest.fixture(scope="module")
def powers(splits):
    return dustgen.bandpowers(splits, CUT, EDGES, **KNOWN)


@pytest.fixture(scope="module")
def first(powers):
    return dustgen.constrain(powers[0], seed=0, draws=2000)


@pytest.mark.parametrize("with_simulations", [False, True])
def test_r_and_the_foregrounds_come_back_with_true_errors(powers, with_simulations):
    simulations = powers if with_simulations else None
    result = dustgen.constrain(powers, simulations, seed=0, draws=256, **PLAIN)
    assert abs(result.r.mean() - R) < 3 * result.sigma.mean() / SKIES**0.5
    assert result.r.std() == pytest.approx(result.sigma.mean(), rel=0.3)
    assert result.chi2.mean() == pytest.approx(result.dof, rel=0.12)
    truth = {"dust": (30, 2), "dust.beta": (1.6, 0.005), "synchrotron.beta": (-3, 0.02)}
    for name, (value, tolerance) in truth.items():
        assert result.best[name].mean() == pytest.approx(value, abs=tolerance), name


def test_stated_noise_serves_in_place_of_splits_in_any_unit(splits):
    rms = DEPTHS / hp.nside2resol(NSIDE, arcmin=True)
    mean = (splits[0].data + splits[1].data)[:20] / 2
    described = {"fields": "QU", "freqs": FREQS, "unit": "uK_CMB", "healpix": NSIDE, "noise": rms}
    maps = Maps(mean, **described).to_unit("MJy/sr")
    measured = dustgen.bandpowers(maps, CUT, EDGES, **KNOWN)
    result = dustgen.constrain(measured, seed=0, draws=256, **PLAIN)
    assert abs(result.r.mean() - R) < 3 * result.sigma.mean() / 20**0.5
    assert result.chi2.mean() == pytest.approx(result.dof, rel=0.15)


def test_simulations_pass_on_the_extra_variance_of_their_dust(powers, first):
    values = first.fitter.priors.values(np.array([[x[0] for x in first.best.values()]]))
    dust = as_matrices(first.fitter.model.foregrounds(values, np.zeros(1))[0][0])
    gains, signal = 0.5 * np.random.default_rng(1).normal(size=SKIES), powers.signal.copy()
    signal[:, -1] += np.multiply.outer(gains, np.moveaxis(dust, 0, -1))
    results = [
        dustgen.constrain(powers[0], simulations, seed=0, draws=1000, moments=False)
        for simulations in (powers, replace(powers, signal=signal))
    ]
    gaussian, varied = (result.samples["dust"].std() for result in results)
    assert varied > 2 * gaussian
    assert results[1].sigma == pytest.approx(results[0].sigma, rel=0.2)


def test_the_likelihood_of_few_modes_is_wisharts(powers, first):
    fitter, modes = first.fitter, 40.0
    data, noise = fitter.data(powers[0])
    counts = ModeCounts(np.full((3, 5), modes), np.eye(5))

    def covariance_at(signal, _):
        return Covariance(signal, noise, 1, counts)

    posterior = Posterior(data, fitter.model, fitter.priors, covariance_at, counts.modes[0])
    posterior.covariance = covariance_at(posterior.fitted, None)
    points = np.tile(posterior.best, (3, 1))
    points[:, 0] += [0, -0.02, 0.15]
    total = as_matrices(fitter.model(fitter.priors.values(points)) + noise)
    traces = np.trace(np.linalg.solve(total, as_matrices(data + noise)), axis1=-2, axis2=-1)
    exact = -modes / 2 * (traces + np.linalg.slogdet(total)[1]).sum(1)
    found = posterior.log_density(points)
    np.testing.assert_allclose((found - found[0])[1:], (exact - exact[0])[1:], rtol=0.03, atol=0.02)


def test_the_sampler_finds_a_skewed_law():
    def log_density(x):
        positive = x[:, 0].clip(1e-9)
        return np.where(x[:, 0] > 0, 4 * np.log(positive) - positive - x[:, 1] ** 2 / 2, -np.inf)

    rng = np.random.default_rng(0)
    points = sample(log_density, np.array([4.0, 0]), np.diag([4.0, 1]), 20000, rng).reshape(-1, 2)
    np.testing.assert_allclose(
        [*points.mean(0), *points.var(0)], [5, 0, 5, 1], rtol=0.07, atol=0.04
    )


def test_a_miscalibrated_band_is_reported(splits):
    gains = np.array([1, 1, 1.5, 1, 1])[:, None, None, None]
    wrong = [split[0].replace(data=split.data[:1] * gains) for split in splits]
    result = dustgen.constrain(dustgen.bandpowers(wrong, CUT, EDGES, **KNOWN), seed=0, draws=256)
    assert not result.describes_data[0] and "do not trust r" in result.summary()
    assert "does not describe the data" in repr(result)


def test_unknown_beams_and_pixel_windows_are_refused(splits):
    pair = [split[0] for split in splits]
    with pytest.raises(DustgenError, match="--beam"):
        dustgen.constrain(dustgen.bandpowers(pair, CUT, EDGES, pixel_window=False))
    sharp = [split.replace(beams=np.zeros((5, 2))) for split in pair]
    with pytest.raises(DustgenError, match=r"2\d% of the power.*--no-pixel-window"):
        dustgen.constrain(dustgen.bandpowers(sharp, CUT, EDGES))


def test_a_negligible_pixel_window_need_not_be_known():
    noise = np.random.default_rng(0).normal(size=(2, 5, 2, 256, 256))
    described = {"fields": "QU", "freqs": FREQS, "unit": "uK_CMB", "pixel_size": 3, "beam": 0}
    maps = [Maps(values, periodic=True, **described) for values in noise]
    result = dustgen.constrain(dustgen.bandpowers(maps, edges=[50, 130, 210, 290]), draws=256)
    assert np.isfinite(result.r).all()


def test_a_foreground_that_an_option_holds_at_zero_has_nothing_to_fit():
    parameters = LikelihoodSettings(fixed={"synchrotron": "0"}).parameters()
    assert not parameters["synchrotron.beta"].free and not parameters["correlation"].free


def test_sacc_holds_what_bbpower_reads(powers, first, tmp_path):
    sacc = pytest.importorskip("sacc")
    data, _, fiducial = (sacc.Sacc.load_fits(str(x)) for x in first.write_sacc(tmp_path / "a.fits"))
    names = sorted(data.tracers)
    rows = data.indices("cl_bb", (names[1], names[3]))
    ell, c_ell = data.get_ell_cl("cl_bb", names[1], names[3])
    np.testing.assert_allclose(c_ell * ell * (ell + 1) / (2 * np.pi), powers["BB"][0, 1, 3])

    window = data.get_bandpower_windows(rows)
    flat_d = 2 * np.pi / (window.values * (window.values + 1)).clip(1)
    np.testing.assert_allclose(flat_d @ window.weight, 2 * np.pi / (ell * (ell + 1)), rtol=1e-6)
    residuals, covariance = data.mean - fiducial.mean, data.covariance.covmat
    assert residuals @ np.linalg.solve(covariance, residuals) == pytest.approx(first.chi2[0], 1e-4)
    variances = first.fitter.posterior(powers[0]).covariance.variances()[:, 7]
    np.testing.assert_allclose(
        covariance.diagonal()[rows], variances * (c_ell / powers["BB"][0, 1, 3]) ** 2
    )

    tracer = data.tracers[names[3]]
    mean_square = np.average(tracer.nu**2, weights=tracer.bandpass * np.gradient(tracer.nu))
    assert mean_square == pytest.approx(220**2 + 66**2 / 12)


def test_the_commands_go_from_healpy_files_to_r(splits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = [[f"{half}_{freq:g}.fits" for freq in FREQS] for half in "ab"]
    header = {
        "column_names": ["Q", "U"],
        "fits_IDL": False,
        "coord": "G",
        "extra_header": [("POLCCONV", "COSMO")],
    }
    for split, files in zip(splits, names, strict=True):
        for maps, name in zip(split.data[0, :, :, 0], files, strict=True):
            nested = np.array(hp.reorder(1e-6 * maps, r2n=True))
            hp.write_map(name, nested, nest=True, column_units="K_CMB", **header)
    hp.write_map("mask.fits", 1.0 * CUT)
    bands = [f"{{ freq = {freq}, width = {0.3 * freq} }}" for freq in FREQS]
    (tmp_path / "bands.toml").write_text(f"band = [{', '.join(bands)}]")
    options = "--freqs 30,90,150,220,280 --instrument bands.toml --mask mask.fits --edges 10:60:10"
    options += " --no-pixel-window"
    assert not main(
        ["spectra", *names[0], "--split", ",".join(names[1]), *options.split(), "-o", "s.h5"]
    )
    fixed = [
        "--fix=lensing=1",
        "--fix=dust.alpha=-0.5",
        "--prior=dust.beta=1.6,0.1",
        "--no-moments",
    ]
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda _, path: path.write_text("drawn")
    )
    assert not main(["constrain", "s.h5", "-o", "r.h5", "--seed=0", "--draws=1000", *fixed])
    assert "r = " in capsys.readouterr().out and (tmp_path / "r_corner.png").exists()
    with h5py.File("r.h5") as file:
        assert abs(file["r"][0] - R) < 3 * file["sigma"][0]
        assert file["samples/r"].shape == (1, 32, 32) and "lensing" not in file["samples"]
    assert main(["constrain", "mask.fits", "-o", "other.h5"]) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free": "dust.colour"}, "no parameter"),
        ({"fixed": {"r": 0}}, "cannot be fixed"),
        ({"fixed": {"dust.beta": 9}}, "0.4 to 3"),
        ({"priors": {"lensing": 1}}, "mean and a width"),
        ({"lmin": 55}, "two or more"),
        ({"lmax": None}, "lmax"),
    ],
)
def test_bad_settings_are_named(powers, options, message):
    with pytest.raises(DustgenError, match=message):
        dustgen.constrain(powers[0], **options)


def test_unusable_spectra_are_refused(splits, powers):
    with pytest.raises(DustgenError, match="20 or more"):
        dustgen.constrain(powers[0], powers[:5])
    with pytest.raises(DustgenError, match="noise of unknown power"):
        dustgen.constrain(dustgen.bandpowers(splits[0][0], CUT, EDGES))
    one_band = [x[0].replace(data=x.data[:1, 2:3], freqs=(150.0,)) for x in splits]
    with pytest.raises(DustgenError, match="5 bandpowers are too few"):
        dustgen.constrain(dustgen.bandpowers(one_band, CUT, EDGES), lmin=0)
