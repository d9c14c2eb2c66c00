"""Whole skies are judged rightly. The skies are Gaussian and log-normal ones from healpy."""

import json
import math

import healpy as hp
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import dustgen
from dustgen.cli.app import app
from dustgen.errors import DustgenError
from dustgen.maps import Healpix
from dustgen.maps.polarisation import qu_to_eb
from dustgen.validation import kinds
from dustgen.validation.tiles import SkyTiles

NSIDE = 64
COLATITUDE, LONGITUDE = hp.pix2ang(NSIDE, np.arange(12 * NSIDE**2))
ENVELOPE = 0.2 / (abs(np.cos(COLATITUDE)) + 0.05)
NORTH = np.where(np.degrees(COLATITUDE) < 70, 1, np.nan)


def spectrum(ell, slope=-2.6):
    return 1.5e-4 * np.maximum(ell / 40, 0.2) ** slope * (ell > 1) * (ell < 2.5 * NSIDE)


def gaussian(seed, slope=-2.6, ee=1.0, bb=0.3):
    np.random.seed(seed)
    cl = spectrum(np.arange(3 * NSIDE), slope)
    return hp.synfast([cl, ee * cl, bb * cl, 0 * cl], NSIDE, new=True)


def log_normal(seed, slope=-2.6):
    return np.exp(gaussian(seed, slope)[:1])


def skies(*maps, frame="G"):
    values = np.array(maps)[:, None, :, None]
    return dustgen.Maps(values, fields="IQU"[: len(maps[0])], healpix=Healpix(NSIDE, frame))


def flat(seed, side, pixel_size):
    pixel = math.radians(pixel_size / 60)
    k = 2 * math.pi * np.fft.fftfreq(side, pixel)
    white = np.fft.fft2(np.random.default_rng(seed).normal(size=(side, side)))
    x = np.fft.ifft2(white * np.sqrt(spectrum(np.hypot(k, k[:, None]))) / pixel).real
    return dustgen.Maps(np.exp(x), fields="I", pixel_size=pixel_size)


def test_gaussian_skies_pass_with_the_spectrum_that_they_were_drawn_from():
    report = dustgen.validate(skies(gaussian(0)[:1]), gaussian(1)[None, :1])
    assert report.passed
    assert "classifier" in [row.name for row in report.rows]
    tt = next(c for c in report.comparisons if c.kind == kinds.SPECTRUM and c.label == "TT")
    expected = spectrum(tt.x / hp.nside2resol(NSIDE))
    np.testing.assert_allclose(np.exp(tt.example)[tt.judged], expected[tt.judged], rtol=0.15)


def test_the_command_judges_skies_that_share_an_envelope_on_a_mask(tmp_path):
    files = {name: str(tmp_path / f"{name}.fits") for name in ("example", "mask", "skies")}
    hp.write_map(files["example"], (log_normal(2) * ENVELOPE)[0], coord="G", column_names=["I"])
    hp.write_map(files["mask"], np.nan_to_num(NORTH), coord="G")
    dustgen.write(skies(log_normal(3) * ENVELOPE, log_normal(4) * ENVELOPE), files["skies"])
    options = ["--mask", files["mask"], "--samples", files["skies"]]
    outputs = ["--json", str(tmp_path / "report.json"), "-o", str(tmp_path / "report.html")]
    result = CliRunner().invoke(app, ["validate", files["example"], *options, *outputs])
    assert result.exit_code == 0, result.output
    assert (
        "33.1% of the sky" in json.loads((tmp_path / "report.json").read_text())["facts"]["tiles"]
    )
    assert "Whole skies" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("wrong", "row"),
    [
        (lambda: log_normal(6, slope=-3.3), "power spectra"),
        (lambda: 1.6 * log_normal(6), "histograms"),
        (lambda: hp.synfast(hp.anafast(log_normal(5)[0] - 1.1), NSIDE)[None] + 1.1, "increments"),
        (lambda: log_normal(5), "copies of the example"),
    ],
    ids=["slope", "amplitude", "Gaussian twin", "copy"],
)
def test_wrong_skies_fail(wrong, row):
    assert row in dustgen.validate(skies(log_normal(5)), skies(wrong() * NORTH)).failed


def test_swapped_e_and_b_fail():
    report = dustgen.validate(skies(gaussian(7)), skies(gaussian(8, ee=0.3, bb=1) * NORTH))
    assert report.rows[0].name in report.failed
    assert report.rows[0].worst in ("spectrum of EE", "spectrum of BB")


def test_a_flat_example_with_coarser_pixels_tells_right_from_wrong():
    example = flat(0, 96, 80)
    assert dustgen.validate(example, skies(log_normal(9) * NORTH)).failed == []
    assert "power spectra" in dustgen.validate(example, skies(2.5 * log_normal(9) * NORTH)).failed


def test_tiles_keep_e_and_b_apart_and_lie_on_the_same_sky_in_any_frame():
    sky = gaussian(10, bb=0)
    alm = hp.Rotator(coord="GC").rotate_alm(hp.map2alm(sky))
    tiles = SkyTiles.covering(COLATITUDE < 0.9, Healpix(NSIDE, "G"), hp.nside2resol(NSIDE), 64)
    cut = tiles.cut(skies(sky))
    turned = tiles.cut(skies(hp.alm2map(alm, NSIDE), frame="C"))
    assert (cut - turned).std() < 0.05 * cut.std()
    taper = np.outer(*[np.hanning(tiles.side)] * 2)
    e, b = qu_to_eb(*torch.tensor(cut[0, 0, 1:] * taper))
    assert b.diff(2).var() < 0.02 * e.diff(2).var()  # The taper mixes them by 1%.


def test_flat_samples_of_a_sky_and_a_tiny_footprint_are_refused():
    with pytest.raises(DustgenError, match="--patch"):
        dustgen.validate(skies(log_normal(0)), flat(0, 64, 55))
    with pytest.raises(DustgenError, match="no room"):
        dustgen.validate(
            skies(log_normal(0)), skies(log_normal(1) * np.where(COLATITUDE < 0.05, 1, np.nan))
        )
