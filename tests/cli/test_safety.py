"""Commands refuse at once what cannot work, spare their inputs, and end without a traceback."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

import dustgen
from dustgen.cli import main
from dustgen.cli.app import COMMANDS


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dustgen.write(dustgen.simulate(32, seed=0), "sky.fits")
    return lambda line: main(line.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-n 1000000000000 -o out.h5", "from 1 to 100000000"),
        ("-n 1000000000000 -o out/", "from 1 to 100000000"),
        ("-n 5000000 -o out.h5", "write them to a folder"),
        ("--batch 20000 -o out/", "from 1 to 8192"),
        ("--batch 8000 -o out/", "smaller batch"),
        ("--batch 8000 -n 8000 -o out.h5", "smaller batch"),
        ("--size 100000 -o out/", "from 8 to 16384"),
        ("--size 16384 -o out/", "smaller --size"),
        ("--iterations 1000000000 -o out/", "from 0 to 100000"),
        ("--workers 1000000 -o out/", "from 1 to 1024"),
        ("--workers 1000 -n 1000000 -o out/", "fewer workers"),
        ("--shard 1/1000000000000 -o out/", "from 1 to 1000000"),
    ],
)
def test_an_oversize_request_is_refused_in_one_line(run, capsys, monkeypatch, options, message):
    if "workers" in options:
        pytest.importorskip("distributed")
    monkeypatch.setattr("dustgen.memory._room_in_cgroups", lambda: [4 * 10**9])
    assert run(f"generate sky.fits --device cpu {options}") == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error and not list(Path().glob("*out*"))


@pytest.mark.parametrize(
    "line",
    [
        "generate sky.fits -o ./sky.fits",
        "generate sky.fits[0] -o link.fits",
        "generate other.fits --given sky.fits -o sky.fits",
        "denoise other.fits --noise other.fits,sky.fits -o sky.fits",
        "observe sky.fits --instrument planck -o sky.fits",
        "observe --instrument planck --hits sky.fits -o sky.fits",
        "observe --instrument planck --bandpasses other.txt,sky.fits -o sky.fits",
        "separate other.fits --fix dust.beta=sky.fits -o sky.fits",
        "validate sky.fits --samples set --json set/manifest.json",
        "generate set/block-00000000.h5 -o set/",
    ],
)
def test_an_output_is_never_an_input(run, capsys, line):
    Path("link.fits").symlink_to("sky.fits")
    Path("set").mkdir()
    for name in ("manifest.json", "block-00000000.h5"):
        Path("set", name).touch()
    before = Path("sky.fits").read_bytes()
    assert run(f"{line} --overwrite") == 2
    assert "would destroy the input" in capsys.readouterr().err
    assert Path("sky.fits").read_bytes() == before


def test_overwrite_replaces_a_set_beside_its_example(run):
    for seed in (1, 2):
        assert (
            run(f"generate sky.fits --iterations 1 --batch 8 --seed {seed} -o ./ --overwrite") == 0
        )
    assert dustgen.read(".").provenance["seed"] == 2 and Path("sky.fits").exists()


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_output_in_a_small_character_set(run, monkeypatch, encoding):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", stdout)
    for line in ("inspect sky.fits", *(f"{command} --help" for command in COMMANDS)):
        assert run(line) == 0
    assert b"37.5" in stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("ending", "status", "lines"),
    [(KeyboardInterrupt, 130, 0), (typer.Exit(1), 1, 0), (MemoryError, 2, 1)],
)
def test_the_exit_status_tells_how_a_command_ended(run, capsys, monkeypatch, ending, status, lines):
    def end(*args, **options):
        raise ending

    monkeypatch.setattr("dustgen.cli.options.Inputs.read", end)
    assert run("separate sky.fits -o out.fits") == status
    assert len(capsys.readouterr().err.strip().splitlines()) == lines


def test_a_flat_example_fills_a_patch_of_a_sphere(run):
    healpy = pytest.importorskip("healpy")
    longitude, latitude = healpy.pix2ang(64, np.arange(12 * 64**2), lonlat=True)

    def brightness(longitude, latitude):
        return 0.1 + 0.03 * np.sin(np.radians(12 * longitude)) * np.cos(np.radians(9 * latitude))

    sphere = brightness(longitude, latitude)
    healpy.write_map("sphere.fits", sphere, coord="G", column_names=["I"], column_units="MJy/sr")
    line = (
        "generate sky.fits --given sphere.fits --patch 40,30,32 --iterations 2 --seed 0 -o out.h5"
    )
    assert run(line) == 0
    made = dustgen.read("out.h5")
    assert made.fields == ("I", "Q", "U") and made.pixel_size == pytest.approx(37.5)
    expected = brightness(*made.wcs.pixel_to_world_values(*np.indices(made.shape)[::-1]))
    # Structure within a given pixel, which is narrower than two of these, is drawn.
    found, expected = (
        image[:50, :50].reshape(25, 2, 25, 2).mean((1, 3))
        for image in (made.field("I")[0, 0], expected)
    )
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.95
