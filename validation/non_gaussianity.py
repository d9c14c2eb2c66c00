"""What non-Gaussian dust changes: CMB lensing, the covariance of BB, and inference from one band.

Each part compares true clouds, which are independent draws of `dustgen.simulate`, with Gaussian
twins of equal spectra and random phases. A default model is fitted to other clouds, and its
realisations must give the true clouds' answer.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import non_gaussianity_covariance as covariance
import non_gaussianity_inference as inference
import non_gaussianity_lensing as lensing
import numpy as np
import study
from non_gaussianity_skies import CLOUDS, MODEL, TWINS

import dustgen
from dustgen.maps import style


class Sizes(NamedTuple):
    side: int
    clouds: int
    examples: int
    realisations: int
    fitted: int


FULL, QUICK = Sizes(128, 2048, 1024, 512, 800), Sizes(64, 1024, 512, 256, 200)
COLOURS = {CLOUDS: style.BLACK, MODEL: style.BLUE, TWINS: style.ORANGE}


def draw_skies(sizes: Sizes, device: str, store: Path | None) -> dict[str, dustgen.Maps]:
    """I, Q and U at 353 GHz: true clouds, and the realisations of a model of other clouds."""

    def clouds() -> dustgen.Maps:
        return dustgen.simulate(sizes.side, seed=0, n=sizes.clouds, device=device)

    def realisations() -> dustgen.Maps:
        examples = dustgen.simulate(sizes.side, seed=1, n=sizes.examples, device=device)
        return dustgen.Model(examples, device=device).sample(sizes.realisations, seed=2)

    def kept(draw: Callable[[], dustgen.Maps]) -> dustgen.Maps:
        if store is None:
            return draw()
        path = store / f"{draw.__name__}-{sizes.side}.h5"
        if not path.exists():
            store.mkdir(parents=True, exist_ok=True)
            dustgen.write(draw(), path)
        return dustgen.read(path)

    return {CLOUDS: kept(clouds), MODEL: kept(realisations)}


def draw_figure(path: Path, bias: dict, excess: dict, scores: dict) -> None:
    def points(axes, edges, name, value, error):
        """In the middle of each bin, with each kind of dust a little to one side."""
        x = np.convolve(edges, [0.5, 0.5], "valid") + list(COLOURS).index(name) * edges[-1] / 70
        axes.errorbar(x, value, error, fmt="o", ms=3, color=COLOURS[name], label=name)

    with style.panels(1, 4, size=(2.6, 2.5)) as (figure, ((tt, eb, scatter, network),)):
        for index, (axes, pair) in enumerate(((tt, "TT"), (eb, "EB"))):
            for name, (value, error) in bias.items():
                points(axes, lensing.EDGES, name, value[index, :-1], error[index, :-1])
            axes.set(title=f"Lensing from {pair}", xlabel="L", ylabel="Bias of $C_L^{κκ}$, %")
        eb.legend()

        for name, ratio in excess.items():
            points(scatter, covariance.EDGES, name, *ratio)
        scatter.axhline(1, color=COLOURS[TWINS])
        scatter.set(title="Dust BB bandpowers", xlabel="ℓ", ylabel="Variance over the twins'")

        summaries = (inference.SPECTRA, inference.SCATTERING)
        for index, (name, colour) in enumerate(COLOURS.items()):
            value, error = np.transpose([scores[name, one]["rms error"] for one in summaries])
            network.bar(np.arange(2) + (index - 1) / 4, value, 1 / 4, yerr=error, color=colour)
        network.set_xticks([0, 1], ["spectra", "with scattering"])
        network.set(title="CMB BB amplitude from one band", ylabel="Rms error")
        figure.savefig(path)


def main() -> None:
    parser = study.options(__doc__)
    parser.add_argument("--store", type=Path, help="a folder that keeps the skies between runs")
    parser.add_argument("--figure", type=Path, help="a PNG file for the picture")
    arguments = parser.parse_args()
    sizes = QUICK if arguments.quick else FULL
    skies = draw_skies(sizes, arguments.device, arguments.store)
    with study.Table() as table:
        print("\nThe bias of lensing estimators")
        bias = lensing.run(table, skies, sizes.examples)
        print("\nThe covariance of BB")
        excess = covariance.run(table, skies, sizes.fitted)
        print("\nThe CMB's BB amplitude from one band")
        scores = inference.run(table, skies)
        if arguments.figure:
            draw_figure(arguments.figure, bias, excess, scores)


if __name__ == "__main__":
    main()
