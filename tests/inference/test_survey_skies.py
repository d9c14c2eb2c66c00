import pickle
from functools import partial

import numpy as np
import pytest
import torch

import dustgen
from dustgen import DustgenError
from dustgen.inference import Simulator, SurveySkies, cross_spectra, fitted_spectra
from dustgen.maps import Healpix

EDGES = [20, 40, 60]


def test_spectra_on_a_footprint_are_those_of_the_parameters():
    simulator = Simulator(
        SurveySkies("gaussian", nside=32),
        dustgen.sky.instrument("so_sat").select([280]),
        {"dust.power": (10, 100)},
        fixed={"noise": 0, "dust.slope": 0},
        components=(),
        fields="QU",
        summary=partial(cross_spectra, ells=EDGES),
    )
    theta, x = simulator.sample(24, seed=0)
    law = dustgen.sky.SkyModel(["dust"], [353, *simulator.observer.instrument.bands], "uK_CMB")
    pivot, band = law.mixing()[:, 0]
    ratios = (x / theta).mean(0) / (band / pivot) ** 2
    assert ratios.tolist() == pytest.approx([2, 2, 1, 1], rel=0.12)
    assert torch.equal(pickle.loads(pickle.dumps(simulator))(theta[:2], 1), simulator(theta[:2], 1))


def test_the_galaxys_index_comes_back_from_simulations_and_from_observe():
    galaxy = dustgen.Galaxy(non_gaussianity=0, beta_variation=0, decorrelation=0, temperature=20)
    instrument = dustgen.sky.instrument("so_sat").select([93, 145, 280])
    summary = partial(fitted_spectra, free=["dust.beta"], ells=EDGES)
    skies = SurveySkies(galaxy, nside=32, n=2)
    priors = {"beta": (1.3, 1.8)}
    simulator = Simulator(skies, instrument, priors, fixed={"noise": 0}, summary=summary)
    assert simulator([[1.4], [1.7]], seed=0)[:, -1].tolist() == pytest.approx([1.4, 1.7], abs=0.03)

    options = {"nside": 32, "beta": 1.6, "noise": 0, "components": "cmb", "seed": 0}
    observed = dustgen.observe(galaxy, instrument, **options).data
    assert float(simulator.summarise(observed)[0, -1]) == pytest.approx(1.6, abs=0.03)
    with pytest.raises(DustgenError, match="frame"):
        simulator.summarise(observed.replace(healpix=Healpix(32, "G")))
    with pytest.raises(DustgenError, match="te is 0.9"):
        Simulator(skies, instrument, {"te": (0.1, 0.9)})


def test_healpix_realisations_are_drawn_from():
    levels = np.array([1.0, 2.0])[:, None] * np.ones(768)
    dust = dustgen.Maps(levels, healpix=8, axes="realisation", fields="I", freqs=353, unit="uK_CMB")
    options = {"components": (), "summary": "maps"}
    theta, x = Simulator(dust, [353], {"dust": (1, 3)}, **options).sample(12, seed=0)
    assert {round(value, 2) for value in (x.flatten(1).mean(1) / theta[:, 0]).tolist()} == {1, 2}
    with pytest.raises(DustgenError, match="need flat maps"):
        Simulator(dust, [353], {"dust": (1, 3)}, summary="scattering")
