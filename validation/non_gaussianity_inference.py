"""The amplitude of the CMB's B modes from one band, under dust (after Jeffrey et al. 2022).

One band cannot tell dust from the CMB by its colour, only by its spectrum and its shapes. A small
moment network learns the mean and the width of the posterior from summaries of the B map. It is
trained on one kind of dust, and always tested on true clouds.
"""

import copy
import itertools
import math

import numpy as np
import study
import torch
from non_gaussianity_skies import CLOUDS, MODEL, TWINS, Measured, on_the_sky, polarisation, twins
from torch import Tensor, nn

import dustgen
from dustgen.inference import Simulator, cross_spectra
from dustgen.maps import Flat
from dustgen.sky import Instrument, Observer
from dustgen.sky.instruments import Channel
from dustgen.wph import scattering

PIXEL = 10.0
TELESCOPE = Instrument("one band", (Channel(150, beam=10.0, depth_p=1.15),))
"""Its depth is in µK_RJ arcmin, and is 2 µK_CMB arcmin."""
PRIORS = {"lensing": (0.0, 2.0), "dust": (0.5, 2.0)}
"""The first is inferred: a factor on the power of the CMB's B modes, which are Gaussian here."""
OCTAVES = 4
FOLDS, STEPS = 4, 400
SKIES_PER_MAP = 12
"""Each dust map of a training set is seen about this often, with another CMB and noise."""
SPECTRA, SCATTERING = "spectra", "scattering"

Pairs = tuple[Tensor, Tensor]
"""The true amplitudes (n,) and their summaries (n, feature)."""


def log_power(data: Tensor, observer: Observer) -> Tensor:
    return cross_spectra(data, observer, kinds=["BB"]).log().float()


def shapes(data: Tensor, observer: Observer) -> Tensor:
    """Scattering covariances of B, averaged over directions and divided by the power."""
    b = Flat(data.shape[-2:]).to_eb(data[:, 0])[:, 1]
    found = scattering(b, J=OCTAVES)

    def mean(**label: object) -> Tensor:
        return found.select(**label).values.mean(-1)

    power = [mean(kind="power", j=j) for j in range(OCTAVES)]
    columns = []
    for j in range(OCTAVES):
        columns.append((mean(kind="mean", j=j) ** 2 / power[j]).log())
        columns.append((mean(kind="fourth", j=j) / power[j]).log())
        for j1, j2 in itertools.combinations_with_replacement(range(j), 2):
            columns.append(mean(kind="moduli", j=j, j1=j1, j2=j2) / (power[j1] * power[j2]).sqrt())
    return torch.stack(columns, 1)


def simulated(dust: dustgen.Maps, count: int, seed: int) -> dict[str, Pairs]:
    """Observations of some dust, with spectra alone and with the shapes as well."""
    simulator = Simulator(polarisation(dust), TELESCOPE, PRIORS, summary="maps", device="cpu")
    theta, maps = simulator.sample(count, seed=seed)
    power, shape = (
        torch.cat([summary(batch, simulator.observer) for batch in maps.split(16)])
        for summary in (log_power, shapes)
    )
    return {SPECTRA: (theta[:, 0], power), SCATTERING: (theta[:, 0], torch.cat([power, shape], 1))}


def predictions(training: list[Pairs], check: Pairs, observed: Tensor) -> Tensor:
    """The posterior mean and log variance, (n, 2), from the network that is best on `check`."""
    truth, x = (torch.cat(part) for part in zip(*training, strict=True))
    spread, centre = torch.std_mean(x, 0)
    network = nn.Sequential(
        nn.Linear(x.shape[1], 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 2)
    )
    optimiser = torch.optim.AdamW(network.parameters(), lr=0.01, weight_decay=0.1)

    def loss(truth: Tensor, x: Tensor) -> Tensor:
        """−2 ln of a Gaussian posterior at the truth."""
        mean, log_variance = network((x - centre) / spread).T
        return ((mean - truth) ** 2 / log_variance.exp() + log_variance).mean()

    least, best = math.inf, network
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss(truth, x).backward()
        optimiser.step()
        if (value := loss(*check).item()) < least:
            least, best = value, copy.deepcopy(network)
    return best((observed - centre) / spread).detach()


def scores(folds: list[Pairs], test: Pairs) -> dict[str, Measured]:
    """Of the mean of several networks, each of which leaves out one fold of the dust."""
    torch.manual_seed(0)
    each = [predictions(folds[:k] + folds[k + 1 :], folds[k], test[1]) for k in range(len(folds))]
    mean, log_variance = torch.stack(each).mean(0).T.numpy()
    miss = mean.clip(*PRIORS["lensing"]) - test[0].numpy()
    width = np.exp(log_variance / 2)
    square = Measured.mean(miss**2)
    return {
        "rms error": Measured(square.value**0.5, square.error / 2 / square.value**0.5),
        "bias": Measured.mean(miss),
        "68% cover": Measured.mean(abs(miss) < width),
    }


def run(table: study.Table, skies: dict[str, dustgen.Maps]) -> dict[tuple[str, str], dict]:
    """Print the rows, and return the scores for each kind of training and summary."""
    dust = on_the_sky(skies, PIXEL)
    # Every training has as many dust maps as there are realisations. The other clouds are the test.
    count = len(dust[MODEL])
    unseen = dust[CLOUDS][count:]
    test = simulated(unseen, len(unseen), seed=FOLDS)
    dust[CLOUDS] = dust[CLOUDS][:count]
    dust[TWINS] = twins(dust[CLOUDS], seed=2)

    found = {}
    for name, maps in dust.items():
        parts = enumerate(maps.blocks(count // FOLDS))
        folds = [simulated(part, SKIES_PER_MAP * len(part), seed) for seed, part in parts]
        for summary in (SPECTRA, SCATTERING):
            found[name, summary] = scores([fold[summary] for fold in folds], test[summary])
            for score, value in found[name, summary].items():
                table.show(f"{score}: {summary}, trained on {name}", f"{value:.3f}")

    true = found[CLOUDS, SCATTERING]
    # Unless the shapes matter by more than 25%, any dust model would pass the rows after this.
    gain = found[CLOUDS, SPECTRA]["rms error"].over(true["rms error"])
    text = f"rms error, {SPECTRA} over {SCATTERING}, trained on {CLOUDS}"
    table.check(text, "≥ 1.25", f"{gain:.2f}", gain.value >= 1.25)
    for score in ("rms error", "68% cover"):
        ratio = found[MODEL, SCATTERING][score].over(true[score])
        text = f"{score}, trained on {MODEL} over {CLOUDS}"
        table.check(text, "0.75 to 1.25", f"{ratio:.2f}", abs(ratio.value - 1) <= 0.25)
    return found
