from contextlib import suppress

import healpy as hp
import numpy as np
import pytest

import dustgen
from dustgen.cli import main
from dustgen.sky import gathering, read_observation
from dustgen.survey import SphereObserver

SMALL = "observe --instrument so_sat --nside 8 --seed 0 --out-freqs 93,145"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", ["dustgen", *f"{SMALL} {options}".split()])
        with suppress(SystemExit):
            main()
        return "".join(capsys.readouterr())

    return run


def test_no_input_is_the_galaxy_under_any_hit_map(run, tmp_path):
    hits = np.arange(192.0).clip(100) - 100
    saved = hp.reorder(np.where(hits > 0, 7 * hits, hp.UNSEEN), r2n=True)
    hp.write_map(tmp_path / "hits.fits", saved, nest=True, coord="E", dtype=np.float32)
    assert "frame E" in run("--set galaxy.non_gaussianity=0 --hits hits.fits --splits 2 -o a.h5")

    options = {"nside": 8, "seed": 0, "bands": [93, 145], "splits": 2, "hits_frame": "E"}
    expected = dustgen.observe(dustgen.Galaxy(non_gaussianity=0), "so_sat", hits=hits, **options)
    written = read_observation(tmp_path / "a.h5")
    np.testing.assert_allclose(written.splits[0].data, expected.splits[0].data, atol=1e-3)


def test_one_split_is_not_taken_for_the_mean_of_all(run, capsys):
    run("--dust gaussian --hits none --splits 3 -o a.h5")
    assert not main(["spectra", "a.h5[split_1]", "--mask", "none", "--edges", "4,9", "-o", "s.h5"])
    assert "with any noise bias" in capsys.readouterr().out
    with pytest.raises(dustgen.DustgenError, match="a part of a file"):
        read_observation("a.h5[split_1]")


def test_a_streamed_set_is_made_once(run, monkeypatch):
    numbers, observed = [], SphereObserver.__call__

    def counted(self, values, number, *arguments, **options):
        numbers.append(number)
        return observed(self, values, number, *arguments, **options)

    monkeypatch.setattr(SphereObserver, "__call__", counted)
    monkeypatch.setattr(gathering, "MOST_VALUES", 1)
    monkeypatch.setattr("dustgen.io.writer.BLOCK_VALUES", 1)
    run("--dust gaussian -n 3 --splits 2 -o a.h5")
    assert numbers == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-n 200 -o a.fits", "write HDF5"),
        ("--unit K_RJ -o a.h5", "--out-unit"),
        ("--beta 1.6 --set galaxy.beta=1.5 -o a.h5", "give it once"),
        ("--dust gaussian --dust-amplitude 1 --set dust.power=2 -o a.h5", "give one of them"),
    ],
)
def test_mistakes_are_refused_before_any_work(run, options, message):
    assert message in run(options)
