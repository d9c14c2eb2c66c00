import numpy as np
import pytest
from astropy.io import fits

import dustgen
from dustgen.cli import main
from dustgen.maps import Healpix

MODEL_ROWS = ("edges", "noise", "envelope", "scales", "transform", "channels", "model", "caution")


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cloud = dustgen.simulate(32, seed=0)
    values = cloud.data[0, 0]
    dustgen.write(cloud, "cloud.h5", extras={"truth": cloud})
    np.save("a.npy", values)
    np.save("tiny.npy", values[:, :3, :3])
    np.save("mask.npy", np.arange(1024).reshape(32, 32) >= 128)
    cards = {
        "CTYPE1": "RA---TAN",
        "CTYPE2": "DEC--TAN",
        "CDELT1": -0.1,
        "CDELT2": 0.1,
        "BUNIT": "[red]counts",
    }
    fits.writeto("a.fits", values, fits.Header(cards))
    dustgen.write(
        dustgen.Maps(np.random.default_rng(0).random(12 * 64**2), healpix=Healpix(64, "G")),
        "sky.fits",
    )

    def run(arguments):
        assert main(["inspect", *arguments.split()]) == 0
        return " ".join(capsys.readouterr().out.split())

    return run


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            "cloud.h5",
            [
                "32×32",
                "fields I, Q, U",
                "353 GHz",
                "MJy/sr",
                "edges periodic",
                "extras truth",
                "seed 0",
                "cost about",
            ],
        ),
        ("cloud.h5[truth] --fields Q,U", ["fields Q, U"]),
        ("a.npy --fields IQU --freqs 250um --unit Kcmb", ["1199.2 GHz", "unit K_CMB"]),
        (
            "a.npy --beam 3,4,4 --pixel-size 90arcsec",
            ["of 1.5′", "beam 4′", "smoothed to the widest"],
        ),
        ("a.npy --fields IQU --offset -1 --convention iau", ["-1 is added to I", "IAU"]),
        ("a.npy --axes band --open", ["bands 3", "edges open"]),
        ("a.npy --mask mask.npy --periodic", ["896 pixels, 87.5%", "edges periodic"]),
        ("a.npy --pixel-size 10 --lmin 100 --lmax 800", ["ℓ = 100", "ℓ = 800"]),
        ("a.fits --fields IQU", ["RA---TAN", "no stated convention", "unit [red]counts"]),
        ("sky.fits", ["nside 64", "--patch"]),
        ("sky.fits --patch 10,-20,30", ["33×33", "edges open"]),
        ("tiny.npy", ["cannot serve as an example"]),
    ],
)
def test_every_option_shows_in_what_is_printed(arguments, expected, inspect):
    printed = inspect(arguments)
    assert [text for text in expected if text not in printed] == []


@pytest.mark.parametrize("kind", ["uneven", "noisy", "bright"])
def test_it_says_what_a_fit_does(kind, tmp_path, capsys):
    values = dustgen.simulate(64, seed=0).data[0, 0, 0, :60]
    if kind == "uneven":
        values *= np.geomspace(1, 300, 64)
    elif kind == "noisy":
        values += np.random.default_rng(0).normal(0, values.std() / 2, values.shape)
    else:
        values[:5], values[20, 30] = np.nan, 100 * values.max()
    np.save(tmp_path / "a.npy", values)

    def about_the_model(*arguments):
        assert main([*arguments, str(tmp_path / "a.npy"), "--fields", "I"]) == 0
        lines = capsys.readouterr().out.splitlines()
        return [line for line in lines if line.startswith(MODEL_ROWS)]

    shown = about_the_model("inspect")
    assert shown == about_the_model("fit", "-o", str(tmp_path / "model.h5"))
    expected = {"uneven": "is uneven", "noisy": "white noise", "bright": "x = 30, y = 20"}
    assert expected[kind] in " ".join(shown)
