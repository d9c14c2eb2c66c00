"""Are posteriors on r calibrated, when the network has seen only realisations of one dust example?

Each network is trained on one draw of the simulated cloud, through a dust model, and tested on
independent draws. The data are Q and U in LiteBIRD's 140 and 280 GHz bands, on a periodic patch.
The summaries are the BB spectra of the fitter's CMB and dust maps, and the dust amplitude is
marginalised. The quick form has two small examples, wider limits and no paper model.

    python validation/coverage.py [--quick] [--device cuda] [-o coverage.png]
"""

import contextlib
import io
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from study import Table, options

import dustgen
from dustgen.inference import Simulator, fitted_spectra
from dustgen.maps.style import GREY, panels
from dustgen.runtime import generator, pick_device
from dustgen.sky.instruments import instrument

FREQS = (140, 280)
PRIOR = {"r": (0.0, 0.2), "dust": (0.5, 2.0)}
ELLS = (20, 45, 70, 95, 125, 160, 200)
LEVELS = (0.68, 0.95)
MODELS = ("default", "gaussian", "paper")
POSTERIOR_DRAWS = 500


class Sizes(NamedTuple):
    size: int
    width: float
    examples: int
    realisations: int
    simulations: int
    tests: int


FULL = Sizes(size=64, width=32.0, examples=10, realisations=128, simulations=10000, tests=1000)
QUICK = Sizes(size=32, width=24.0, examples=2, realisations=32, simulations=4000, tests=300)


def clouds(scale, seed, device, **which):
    return dustgen.simulate(scale.size, FREQS, seed, width=scale.width, device=device, **which)


def simulator(dust, device, prior=PRIOR):
    return Simulator(
        dust,
        instrument("litebird").select(FREQS),
        prior,
        fixed={} if "dust" in prior else {"dust": 0.0},
        fields="QU",
        summary=partial(fitted_spectra, kinds=["BB"], ells=ELLS),
        device=device,
    )


def held_out(scale, device):
    """Parameters and data, each with a true draw of its own."""
    sky = clouds(scale, 2, device, n=scale.tests)
    made = simulator(sky, device)
    theta = made.sample(scale.tests, seed=2)[0]
    random, data = generator(3), []
    for dust, rows in zip(sky.blocks(100), theta.split(100), strict=True):
        values = dict(zip(made.names, rows.T, strict=True))
        maps = made.observer(torch.from_numpy(dust.data), values, random)
        data.append(made.summarise(made.observer.template.replace(data=maps.cpu().numpy())))
    return theta.numpy(), torch.cat(data).numpy()


def training_set(name, number, scale, device):
    if name in MODELS:
        example = clouds(scale, 0, device, start=number)
        # The paper's model costs most, and its realisations all share one spectrum.
        count = scale.realisations // (4 if name == "paper" else 1)
        dust = dustgen.Model(example, model=name, device=device).sample(count, seed=number)
    else:
        dust = clouds(scale, 1, device, n=scale.tests if name == "true draws" else 1)
    made = simulator(dust, device, {"r": PRIOR["r"]} if name == "no dust" else PRIOR)
    return made.prior, *(x.numpy() for x in made.sample(scale.simulations, seed=100 + number))


def posterior_draws(prior, theta, x, observed):
    """Draws of r, (draw, observation), from a network trained on pairs of theta and x."""
    from sbi.inference import NPE
    from sbi.neural_nets import posterior_nn

    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    network = posterior_nn(
        "mdn", z_score_theta="transform_to_unconstrained", x_dist=prior, num_components=4
    )
    # sbi prints, and writes logs where it runs.
    with (
        tempfile.TemporaryDirectory() as logs,
        contextlib.chdir(logs),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        trainer = NPE(prior, network, show_progress_bars=False)
        trainer.append_simulations(torch.from_numpy(theta), torch.from_numpy(x))
        estimator = trainer.train(
            training_batch_size=250, learning_rate=1e-3, stop_after_epochs=10, max_num_epochs=100
        )
    with torch.no_grad():
        return estimator.sample((POSTERIOR_DRAWS,), torch.from_numpy(observed))[..., 0].numpy()


def pool(processes):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(processes, context, initializer=torch.set_num_threads, initargs=(1,))


def run(scale, device, models):
    """The true r of each test, and each kind of training's draws of r, (example, draw, test)."""
    jobs = [(name, 0) for name in ("true draws", "no dust")]
    jobs += [(name, number) for number in range(scale.examples) for name in models]
    cores, begun = len(os.sched_getaffinity(0)), time.monotonic()
    makers = min(4, cores) if device.startswith("cuda") else cores
    with pool(makers) as making, pool(max(1, cores - makers)) as training:
        tests = making.submit(held_out, scale, device)
        sets = {making.submit(training_set, *job, scale, device): job for job in jobs}
        truth, observed = tests.result()
        draws = {}
        for done in as_completed(sets):
            draws[sets[done]] = training.submit(posterior_draws, *done.result(), observed)
            print(
                f"{time.monotonic() - begun:4.0f} s: simulated {sets[done]}",
                file=sys.stderr,
                flush=True,
            )
        names = [*models, "true draws", "no dust"]
        return truth[:, 0], {
            name: np.stack([draws[job].result() for job in jobs if job[0] == name])
            for name in names
        }


def covered(ranks, level):
    """The percentage of true values inside the central interval, for each example."""
    return 100 * (abs(ranks - 0.5) < level / 2).mean(-1)


def plot(ranks, path):
    grid = np.linspace(0, 1, 101)
    with panels(1, len(ranks), size=(2.4, 2.5), sharey=True) as (figure, axes):
        for ax, (name, each) in zip(axes[0], ranks.items(), strict=True):
            excess = (each[..., None] <= grid).mean(1) - grid
            band = 1.96 * np.sqrt(grid * (1 - grid) / each.shape[1])
            ax.fill_between(
                grid, -band, band, color=GREY, alpha=0.3, linewidth=0, label="95% if calibrated"
            )
            ax.plot(grid, excess.T, color="C0", linewidth=0.5, alpha=0.6)
            ax.plot(grid, excess.mean(0), color="C1", linewidth=1.8, label="pooled")
            ax.set(
                title=f"trained on: {name}",
                xlabel="rank of the true r",
                ylim=(-0.25, 0.25),
                xlim=(0, 1),
            )
        axes[0, 0].set_ylabel("cumulative share minus uniform")
        axes[0, 0].legend()
        figure.savefig(path)


def main():
    parser = options(__doc__)
    parser.add_argument(
        "-o", "--output", default="coverage.png", help="the plot of simulation-based calibration"
    )
    args = parser.parse_args()
    scale, points, widest = (QUICK, 10, 0.5) if args.quick else (FULL, 5, 1 / 3)
    truth, draws = run(scale, str(pick_device(args.device)), MODELS[:2] if args.quick else MODELS)
    ranks = {name: ((x < truth).sum(1) + 0.5) / (POSTERIOR_DRAWS + 1) for name, x in draws.items()}
    plot({name: each for name, each in ranks.items() if name != "no dust"}, args.output)
    print(*(f"{name} {value:g}" for name, value in scale._asdict().items()), sep=", ")
    with Table() as table:
        without_dust = covered(ranks.pop("no dust"), 0.95)[0]
        table.within(
            "no dust: coverage of the 95% intervals, so dust matters", without_dust, high=50
        )
        for name, each in ranks.items():
            # Only the default model is judged. The others are for comparison.
            for level in LEVELS:
                label = f"{name}: coverage of the {level:.0%} intervals"
                by_example = covered(each, level)
                if name == "default":
                    low, high = 100 * level - points, min(100, 100 * level + points)
                    table.within(label, by_example.mean(), low, high)
                else:
                    table.show(label, by_example.mean())
                if len(by_example) > 1:
                    table.show("    each example", " ".join(f"{x:.0f}" for x in by_example))

            label = f"{name}: σ(r) over the prior's"
            prior_sigma = np.ptp(PRIOR["r"]) / 12**0.5
            width = draws[name].std(1).mean() / prior_sigma
            if name == "default":
                table.within(label, width, high=widest)
            else:
                table.show(label, width)
            table.show(f"{name}: mean error of r", (draws[name].mean(1) - truth).mean())


if __name__ == "__main__":
    main()
