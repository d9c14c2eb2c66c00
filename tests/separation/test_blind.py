import numpy as np
import pytest
import torch
from scipy.ndimage import convolve1d

import dustgen
from dustgen import DustgenError, Maps
from dustgen.maps import Noise
from dustgen.maps.core import Healpix
from dustgen.maps.geometry import Flat
from dustgen.separation.blind.starlet import starlet
from dustgen.separation.harmonic.likelihood import SpectralLikelihood, SpectrumBins
from dustgen.separation.harmonic.shells import Shells
from dustgen.sky.model import SkyModel

FREQS, BEAMS, PIXEL = [100, 143, 217, 353, 545, 857], np.array([10, 7, 5, 5, 5, 5]), 2.5
NOISE = np.array([77.4, 33, 46.8, 154, 820, 30080]) / PIXEL
MIXING = SkyModel(["cmb", "dust", "sz"], FREQS, "uK_CMB").mixing().numpy()
NAMES = ("cmb", "dust", "sz")
METHODS = ("fastica", "gmca", "lgmca", "smica")


def wavenumbers(shape):
    return 2 * np.pi * np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.fftfreq(shape[1]))


def beam(shape, fwhm):
    return np.exp(
        -((wavenumbers(shape) * np.reshape(fwhm, (-1, 1, 1)) / PIXEL) ** 2) / (16 * np.log(2))
    )


def smoothed(maps, fwhm):
    return np.fft.ifft2(np.fft.fft2(maps) * beam(maps.shape[-2:], fwhm)).real


def sky(shape=(96, 96), seed=0, index_scatter=0.0, beams=BEAMS):
    """The data, and the sources at the widest beam."""
    rng, k = np.random.default_rng(seed), wavenumbers(shape)

    def field(slope):
        x = np.fft.ifft2(
            np.fft.fft2(rng.normal(size=shape)) * np.where(k > 0, k, np.inf) ** slope
        ).real
        return x / x.std()

    sz = (rng.uniform(size=shape) < 0.005) * 6e-5 * rng.uniform(size=shape) ** -0.5
    sources = np.stack([100 * field(-1.2), 200 * np.exp(0.6 * field(-1.4)), sz])
    tilt = (np.reshape(FREQS, (-1, 1, 1)) / 353) ** (index_scatter * field(-4))
    bands = np.einsum("bi,iyx->byx", MIXING, sources) + MIXING[:, 1, None, None] * sources[1] * (
        tilt - 1
    )
    data = smoothed(bands, beams) + NOISE[:, None, None] * rng.normal(size=bands.shape)
    maps = Maps(
        data, fields="I", freqs=FREQS, unit="uK_CMB", beam=beams, pixel_size=PIXEL, periodic=True
    )
    return maps, dict(zip(NAMES, smoothed(sources, beams.max()), strict=True))


def separate(maps, method, **options):
    return dustgen.separate(maps, method, **{"noise": NOISE, "seed": 0, "device": "cpu"} | options)


def error(result, truth, name):
    return np.nanstd(result[name].data[0, 0, 0] - truth[name])


def least_squares(maps):
    """With the true mixing matrix, mode by mode."""
    design = np.moveaxis(beam(maps.shape, BEAMS) / NOISE[:, None, None], 0, -1)[..., None] * MIXING
    modes = np.moveaxis(np.fft.fft2(maps.data[0, :, 0]) / NOISE[:, None, None], 0, -1)[..., None]
    lengths = np.linalg.norm(design, axis=-2, keepdims=True)
    sources = (np.linalg.pinv(design / lengths) @ modes)[..., 0] / lengths[..., 0, :]
    return dict(
        zip(
            NAMES,
            smoothed(np.fft.ifft2(np.moveaxis(sources, -1, 0)).real, BEAMS.max()),
            strict=True,
        )
    )


@pytest.fixture(scope="module")
def problem():
    maps, truth = sky()
    return maps, truth, {name: np.std(x - truth[name]) for name, x in least_squares(maps).items()}


def test_starlet_is_the_a_trous_transform():
    image = np.random.default_rng(0).normal(size=(45, 64))
    parts, rest = starlet(torch.tensor(image), 3).numpy(), image
    for j in range(3):
        taps = np.kron([1, 4, 6, 4, 1], np.eye(2**j)[0])[: 4 * 2**j + 1] / 16
        smooth = convolve1d(convolve1d(rest, taps, 0, mode="wrap"), taps, 1, mode="wrap")
        np.testing.assert_allclose(parts[j], rest - smooth, atol=1e-12)
        rest = smooth
    np.testing.assert_allclose(parts[3], rest, atol=1e-12)


@pytest.mark.parametrize("shape", [(6, 8), (7, 5)])
def test_the_spectral_likelihood_is_that_of_the_pixels(shape):
    random, shells = torch.Generator().manual_seed(0), Shells.of(Flat(shape), torch.device("cpu"))
    maps, mixing = (
        torch.randn(size, generator=random, dtype=torch.float64) for size in ((3, *shape), (3, 2))
    )
    maps, rms = (
        maps - maps.mean((1, 2), keepdim=True),
        torch.tensor([[[2.0, 0.5]]], dtype=torch.float64),
    )
    bins = SpectrumBins(
        shells,
        torch.zeros(len(shells.k), dtype=int),
        (-shells.k[:, None] * torch.arange(3) / 3).exp(),
    )
    mixing.requires_grad_()
    likelihood = SpectralLikelihood(bins, mixing, rms, shells.scatter(maps)[None])
    basis = torch.eye(2 * maps[0].numel(), dtype=torch.float64).view(-1, 2, *shape)
    response = shells.apply(
        shells.spread(likelihood.response[0]), basis - basis.mean((2, 3), keepdim=True)
    ).flatten(1)
    covariance = response.T @ response + torch.eye(maps.numel())
    cost = covariance.logdet() + maps.flatten() @ torch.linalg.solve(covariance, maps.flatten())
    torch.testing.assert_close(likelihood.cost.sum(), cost)
    torch.testing.assert_close(likelihood.gradient(), torch.autograd.grad(cost, mixing)[0])


def test_known_spectra_give_the_least_squares_solution_and_its_error(problem):
    maps, _, bound = problem
    result = separate(maps, "gmca", known=NAMES)
    for name, expected in least_squares(maps).items():
        assert error(result, {name: expected}, name) < 0.01 * bound[name]
        assert result.errors[name].data.mean() == pytest.approx(bound[name], rel=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_sources_come_back_named_and_near_the_bound(problem, method):
    maps, truth, bound = problem
    result = separate(maps, method)
    assert [x.units[0] for x in result.components.values()] == ["uK_CMB", "uK_RJ", "y"]
    assert result["dust"].freqs == (353,) and result["cmb"].beams == 10
    assert error(result, truth, "sz") < 1.1 * bound["sz"]
    assert error(result, truth, "cmb") < 0.06 * truth["cmb"].std()
    assert error(result, truth, "dust") < 0.01 * truth["dust"].std()
    assert result.chi2.data.mean() < 4


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("known", [[], ["cmb"]])
def test_gmca_does_not_copy_the_dust(seed, known):
    maps, truth = sky(seed=seed)
    result = separate(maps, "gmca", known=known)
    for name, least in zip(NAMES, (0.99, 0.99, 0.6), strict=True):
        assert np.corrcoef(result[name].data.ravel(), truth[name].ravel())[0, 1] > least


def test_sources_can_have_the_finest_beam(problem):
    maps, truth, bound = problem
    result = separate(maps, "smica", beam=5)
    assert result["cmb"].beams == 5 and result.errors["cmb"].data.mean() > 2 * bound["cmb"]
    wider = smoothed(result["cmb"].data[0, 0], 75**0.5)
    assert np.std(wider - truth["cmb"]) < 1.3 * bound["cmb"]


def test_local_gmca_follows_a_varying_spectrum():
    maps, truth = sky((128, 128), index_scatter=0.1)
    whole, local = (separate(maps, method, sources=3) for method in ("gmca", "lgmca"))
    assert all(error(local, truth, name) < 0.6 * error(whole, truth, name) for name in NAMES)


def test_ilc_is_the_textbook_formula_and_nulls_what_it_is_told():
    maps, _ = sky((32, 48), beams=np.full(6, 5))
    x = maps.data[0, :, 0].reshape(6, -1) / NOISE[:, None]
    for names, columns in (("cmb", [0]), ("cmb,sz", [0, 2])):
        spectra = MIXING[:, columns] / NOISE[:, None]
        weighted = np.linalg.solve(np.cov(x), spectra)
        expected = np.linalg.solve(spectra.T @ weighted, weighted.T)[0] @ x
        np.testing.assert_allclose(
            separate(maps, "ilc", components=names)["cmb"].data.ravel(), expected, atol=1e-2
        )
    own = separate(maps, "ilc", spectra={"mine": 2 * MIXING[:, 0]})
    np.testing.assert_allclose(2 * own["mine"].data, separate(maps, "ilc")["cmb"].data, atol=1e-6)


def test_ilc_per_scale_beats_one_set_of_weights(problem):
    maps, truth, _ = problem
    assert error(separate(maps, "ilc", scales=2), truth, "cmb") < 0.7 * error(
        separate(maps, "ilc"), truth, "cmb"
    )


def test_ilc_per_scale_fits_no_chance_correlation_in_a_band_of_multipoles():
    """On this sky the CMB happens to resemble the dust on the largest scales."""
    maps, truth = sky((64, 64), seed=8)
    found = separate(maps, "ilc", scales=2, components="cmb,sz")
    assert error(found, truth, "cmb") < 1.5 * error(separate(maps, "smica"), truth, "cmb")


def test_plain_ilc_takes_healpix_maps():
    maps, _ = sky((32, 24), beams=np.full(6, 5))
    data = maps.data.copy()
    data[..., 3, 3] = np.nan
    sphere = Maps(
        data.reshape(1, 6, 1, 1, -1),
        fields="I",
        freqs=FREQS,
        unit="uK_CMB",
        beam=5,
        healpix=Healpix(8),
    )
    flat = separate(maps.replace(data=data), "ilc")["cmb"].data
    np.testing.assert_allclose(separate(sphere, "ilc", scales=0)["cmb"].data.ravel(), flat.ravel())


@pytest.mark.parametrize("method", METHODS)
def test_open_edges_and_holes_spoil_nothing_beyond_a_beam(problem, method):
    maps, truth, bound = problem
    data = maps.data[..., :75, :83].copy()
    data[0, 2, 0, 30:38, 40:50] = np.nan
    result = separate(maps.replace(data=data, periodic=False), method)
    assert (np.isnan(result["cmb"].data[0, 0, 0]) == np.isnan(data[0, 2, 0])).all()
    wrong = {name: result[name].data[0, 0, 0] - truth[name][:75, :83] for name in NAMES}
    assert np.nanstd(wrong["sz"][4:-4, 4:-4]) < 1.15 * bound["sz"]
    assert np.nanstd(wrong["cmb"][4:-4, 4:-4]) < 0.08 * truth["cmb"].std()


@pytest.mark.parametrize("method", ["ilc", "gmca", "smica"])
def test_the_unit_does_not_matter(method):
    maps, _ = sky((48, 48))
    scaled = separate(maps.replace(data=maps.data * 1e22), method, noise=NOISE * 1e22)
    np.testing.assert_allclose(
        scaled["cmb"].data / 1e22, separate(maps, method)["cmb"].data, atol=0.02
    )


def test_polarisation_is_separated_without_sz():
    dust = dustgen.simulate(48, seed=0, width=4, brightness=1)
    seen = dustgen.observe(
        dust, "litebird", components="cmb,sz", beam=10, bands=[100, 140, 195, 280, 402], seed=0
    )
    result, free = dustgen.separate(seen, "gmca", known=NAMES), dustgen.separate(seen, "smica")
    truth = np.fft.ifft2(
        np.fft.fft2(seen.truth["cmb"].data[0, 0]) * beam(dust.shape, 10 * PIXEL / 5)
    ).real
    z = (result["cmb"].data[0, 0] - truth) / result.errors["cmb"].data[0, 0]
    assert z[1:].std() == pytest.approx(1, abs=0.15)
    assert (free["cmb"].data[0, 0] - truth)[1:].std() < 1.2 * (result["cmb"].data[0, 0] - truth)[
        1:
    ].std()
    assert not free["sz"].data[0, 0, 1:].any()


@pytest.mark.parametrize(
    ("method", "changes", "options", "message"),
    [
        ("gmca", {}, {"sources": 7}, "7 sources cannot be separated from 6 channels"),
        ("smica", {}, {"sources": 1, "components": "cmb,dust"}, "at least 2"),
        *((method, {"beams": None}, {}, "beams are unknown") for method in ("ilc", *METHODS)),
        ("gmca", {"pixel_size": None}, {}, "size of a pixel"),
        ("ilc", {"freqs": (143,) * 6}, {}, "two or more different bands"),
        ("smica", {}, {"beam": 3}, "finer than"),
        ("gmca", {}, {"known": "ame"}, "not a component"),
        ("gmca", {}, {"scales": 9}, "from 1 to 3"),
        ("ilc", {}, {"spectra": {"mine": [1, 2]}}, "one number for each of 6 bands"),
        ("ilc", {}, {"components": "cmb", "spectra": {"twin": [3] * 6}}, "cmb, twin apart"),
        ("lgmca", {}, {"known": []}, "known spectrum"),
    ],
)
def test_mistakes_are_named(method, changes, options, message):
    with pytest.raises(DustgenError, match=message):
        separate(sky((32, 32))[0].replace(**changes), method, **options)


def honesty(cases, method, name="cmb", **options):
    """The rms of the errors, and of the errors over the quoted ones, in the pixels not flagged."""
    errors, ratios = [], []
    for maps, truth in cases:
        result = separate(maps, method, **options)
        good = result.quality["flag"].data[0, 0, 0] != 1
        errors.append((result[name].data[0, 0, 0] - truth[name])[good])
        ratios.append(errors[-1] / result.errors[name].data[0, 0, 0][good])
    return (np.sqrt(np.mean(np.concatenate(x) ** 2)) for x in (errors, ratios))


@pytest.mark.parametrize(
    ("method", "options"),
    [("ilc", {}), ("ilc", {"scales": 2}), ("gmca", {}), ("gmca", {"sources": 3}), ("fastica", {})],
)
def test_errors_hold_the_leakage(method, options):
    cases = [sky((64, 64), seed, index_scatter=0.1) for seed in range(8)]
    _, ratio = honesty(cases, method, **options)
    assert 0.75 < ratio < 1.3


def test_a_varying_spectrum_gets_an_extra_source_or_else_a_flag():
    maps, truth = sky(index_scatter=0.1)
    default, three = separate(maps, "gmca"), separate(maps, "gmca", sources=3)
    assert tuple(default.components) == NAMES and default.diagnostics["extra sources"] == [1]
    assert all(error(default, truth, name) < 0.3 * error(three, truth, name) for name in NAMES)
    assert default.describes_data and not three.describes_data


@pytest.mark.parametrize("method", ["ilc", "gmca", "smica"])
def test_offsets_spoil_nothing(problem, method):
    maps, truth, _ = problem
    offsets = NOISE * [30, -20, 5, 40, -10, 25]
    shifted = separate(maps.replace(data=maps.data + offsets[:, None, None, None]), method)
    plain = separate(maps, method)
    assert shifted.describes_data and shifted.diagnostics["offsets removed"] == [True]
    assert plain.diagnostics["offsets removed"] == [False]
    wrong = shifted["cmb"].data[0, 0, 0] - truth["cmb"]
    assert np.sqrt(np.mean(wrong**2)) < 1.02 * error(plain, truth, "cmb")


def test_one_over_f_noise_is_weighted_and_counted():
    knees = np.array([0, 3000, 0, 0, 0, 0])
    ell = wavenumbers((64, 64)).clip(1e-9) / np.radians(PIXEL / 60)
    cases = []
    for seed in range(6):
        maps, truth = sky((64, 64), seed)
        white = np.fft.fft2(np.random.default_rng(100 + seed).normal(size=(64, 64)))
        data = maps.data.copy()
        data[0, 1, 0] += NOISE[1] * np.fft.ifft2(white * (ell > 1) * knees[1] / ell).real
        cases.append((maps.replace(data=data, noise=Noise(NOISE, knees).for_channels(6, 1)), truth))
    weighted, ratio = honesty(cases, "gmca", known=NAMES, noise=None)
    excess = (ell > 1) * (knees[:, None, None] / ell) ** 2
    information = beam((64, 64), BEAMS) ** 2 / (NOISE[:, None, None] ** 2 * (1 + excess))
    covariance = np.linalg.inv(np.einsum("byx,bi,bj->yxij", information, MIXING, MIXING))
    least = np.sqrt(np.mean(covariance[..., 0, 0] * beam((64, 64), BEAMS.max()) ** 2))
    assert weighted == pytest.approx(least, rel=0.05) and ratio == pytest.approx(1, abs=0.05)


def test_smoothed_noise_is_counted(problem):
    maps, truth, _ = problem
    smooth = maps.replace(
        data=smoothed(maps.data[0, :, 0], np.sqrt(15**2 - BEAMS**2))[None, :, None],
        beams=np.full((6, 1), 15.0),
        noise=Noise(NOISE, smoothing=np.sqrt(15**2 - BEAMS**2)).for_channels(6, 1),
    )
    truth = {"cmb": smoothed(truth["cmb"], 125**0.5)[0]}
    assert list(honesty([(smooth, truth)], "gmca", known=NAMES, noise=None))[1] == pytest.approx(
        1, abs=0.1
    )
    assert separate(smooth, "smica", noise=None).describes_data


def test_smica_does_as_well_on_open_patches_with_wide_beams():
    periodic = [sky((80, 80), seed, beams=1.5 * BEAMS) for seed in range(6)]
    wider = [sky((112, 112), seed, beams=1.5 * BEAMS) for seed in range(6)]
    crops = [
        (maps.replace(data=maps.data[..., :96, :96], periodic=False), {"cmb": x["cmb"][:96, :96]})
        for maps, x in wider
    ]
    (closed, _), (opened, ratio) = honesty(periodic, "smica"), honesty(crops, "smica")
    assert opened < 1.5 * closed and ratio < 1.3


def test_ilc_takes_a_sphere_with_unequal_beams():
    import healpy as hp

    nside, beams, ratios = 32, 30 * BEAMS, []
    ell, m = hp.Alm.getlm(2 * nside)
    for seed in range(6):
        random = np.random.default_rng(seed)
        modes = random.normal(size=(2, len(ell), 2)) @ [1, 1j] * (ell > 1) / (ell + 5)
        alm = np.where(m > 0, modes, modes.real) * [[100], [300]]
        seen = [
            hp.alm2map(spectra @ alm, nside, fwhm=np.radians(fwhm / 60))
            for spectra, fwhm in zip(MIXING[:, :2], beams, strict=True)
        ]
        data = seen + NOISE[:, None] * random.normal(size=np.shape(seen))
        maps = Maps(data, fields="I", freqs=FREQS, unit="uK_CMB", beam=beams, healpix=Healpix(32))
        truth = hp.alm2map(alm[0], nside, fwhm=np.radians(beams.max() / 60))
        wrong, ratio = honesty([(maps, {"cmb": truth[None]})], "ilc")
        assert wrong < 0.15 * truth.std()
        ratios.append(ratio)
    assert np.sqrt(np.mean(np.square(ratios))) == pytest.approx(1, abs=0.25)


def with_low_bands(seed, synchrotron=0.0):
    """An open patch of 48² pixels of 5′, in nine bands with beams of 32′ to 5′; and its CMB.

    The CMB is damped on small scales, where the dust is not.
    """
    freqs = [30, 44, 70, *FREQS]
    beams = np.array([32, 28, 13, 10, 7, 5, 5, 5, 5])
    noise = np.array([30, 32, 42, *NOISE / 2])
    rng, k = np.random.default_rng(seed), wavenumbers((96, 96))
    k_or_inf = np.where(k > 0, k, np.inf)
    spectra = np.stack([np.exp(-((k / 1.8) ** 2)) / k_or_inf, k_or_inf**-1.3, k_or_inf**-1.5])
    cmb, cloud, radio = np.fft.ifft2(np.fft.fft2(rng.normal(size=spectra.shape)) * spectra).real
    cmb = 100 * cmb / cmb.std()
    sources = [cmb, 250 * np.exp(0.4 * cloud / cloud.std()), synchrotron * radio / radio.std()]
    mixing = SkyModel(["cmb", "dust", "synchrotron"], freqs, "uK_CMB").mixing().numpy()
    # Here pixels are twice PIXEL wide, which halves the beams.
    bands = smoothed(np.einsum("bi,iyx->byx", mixing, sources), beams / 2)
    data = (bands + noise[:, None, None] * rng.normal(size=bands.shape))[:, :48, :48]
    maps = Maps(
        data, fields="I", freqs=freqs, unit="uK_CMB", beam=beams, pixel_size=5, periodic=False
    )
    maps = maps.replace(noise=Noise(noise).for_channels(9, 1))
    return maps, {"cmb": smoothed(cmb, 16)[0, :48, :48]}


def test_small_scales_of_the_sharp_bands_keep_the_dust_out_of_the_cmb():
    """Synchrotron is looked for, and is absent: it must not take over the CMB either."""
    cases = [with_low_bands(seed) for seed in range(5)]
    wrong, ratio = honesty(cases, "smica", noise=None)
    assert wrong < 12 and 0.5 < ratio < 1.4
    _, ratio = honesty(cases, "gmca", noise=None)
    assert 0.7 < ratio < 1.3


@pytest.mark.parametrize("method", ["gmca", "fastica"])
def test_a_source_that_only_wide_beams_see_is_no_misfit(method):
    result = separate(with_low_bands(0, synchrotron=100)[0], method, noise=None)
    assert result.describes_data and result.diagnostics["reduced chi2"] < 1.5


def test_ilc_errors_hold_those_of_matching_beams_on_a_coarse_sphere():
    import healpy as hp

    nside, beams, mixing = 16, np.array([450.0, 225.0]), MIXING[[0, 3], :2]
    noise = np.full(2, 1e-3)
    ell, m = hp.Alm.getlm(3 * nside - 1)
    random = np.random.default_rng(0)
    modes = random.normal(size=(2, len(ell), 2)) @ [1, 1j] * (ell > 1) / (ell + 5)
    alm = 100 * np.where(m > 0, modes, modes.real)
    seen = [
        hp.alm2map(spectra @ alm, nside, fwhm=np.radians(fwhm / 60))
        for spectra, fwhm in zip(mixing, beams, strict=True)
    ]
    data = seen + noise[:, None] * random.normal(size=np.shape(seen))
    maps = Maps(data, fields="I", freqs=[100, 353], unit="uK_CMB", beam=beams, healpix=Healpix(16))
    truth = hp.alm2map(alm[0], nside, fwhm=np.radians(beams.max() / 60))
    cases = [(maps, {"cmb": truth[None]})]
    wrong, ratio = honesty(cases, "ilc", components="cmb,dust", noise=noise)
    assert wrong > 5 * noise[0] and 0.6 < ratio < 1.4
