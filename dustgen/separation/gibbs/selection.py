"""Which of the possible models the data call for, and its best fit.

Models are compared on completed maps, and those take after the model that completed them. Maps
completed from a model with varying parameters vary, whatever the data do. So each model is tested
on maps that it completed itself: if it is true they are a periodic sky drawn from it, and what a
richer model gains on them comes from the data alone.
"""

from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from torch import Tensor

from dustgen.separation.gibbs.anchors import free_calibration
from dustgen.separation.gibbs.completion import Completion
from dustgen.separation.gibbs.model import MixingModel
from dustgen.separation.gibbs.settings import GibbsSettings
from dustgen.separation.harmonic.fitting import maximise_likelihood
from dustgen.separation.harmonic.likelihood import SpectralLikelihood

FIT_STEPS, MOST_ROUNDS = 25, 20


class BestFit(NamedTuple):
    """A model, its best coordinates, and the likelihood there."""

    model: MixingModel
    x: Tensor
    likelihood: SpectralLikelihood


def best_fit(completion: Completion, models: list[MixingModel], settings: GibbsSettings) -> BestFit:
    """The first of ever richer models that fits. The maps end as it completes them."""
    nominal = _fitted(models[0], None, completion)
    couplings = _couplings(nominal)
    for index, model in enumerate(models):
        nominal = _settled(replace(model, couplings=couplings), nominal, completion)
        fit = _calibrated(nominal, settings, completion)
        if not _is_too_simple(fit, models[index + 1 :], completion):
            break
    return fit


def _calibrated(fit: BestFit, settings: GibbsSettings, completion: Completion) -> BestFit:
    """With the varying parameters linearised, and the default gains and shifts free."""
    if fit.model.varying:
        fit = _settled(_linearised(fit), fit, completion)
    model = free_calibration(
        fit.model,
        fit.x,
        fit.likelihood,
        observed=1 - completion.patch.missing,
        gains=settings.gains is None,
        shifts=settings.shifts is None,
    )
    return fit if model is fit.model else _settled(model, fit, completion)


def _is_too_simple(fit: BestFit, richer: list[MixingModel], completion: Completion) -> bool:
    """Whether one of the richer models, with the same instrument, gains more than by chance."""
    if not richer:
        return False
    cost = float(_fitted(fit.model, fit, completion).likelihood.cost.sum())
    # By chance a further source lowers the cost by about a half for each ring.
    chance = fit.likelihood.cost.numel() + 10
    for model in richer:
        trial = _fitted(fit.model.with_varying(model.varying), fit, completion)
        further = len(model.varying) - len(fit.model.varying)
        if float(trial.likelihood.cost.sum()) + chance * further < cost:
            return True
    return False


def _fitted(model: MixingModel, near: BestFit | None, completion: Completion) -> BestFit:
    """The best fit to the completed maps as they are, starting from that of another model."""
    x = model.start(near.model, near.x) if near else model.start()
    bins = completion.patch.bins
    x, likelihood, _ = maximise_likelihood(bins, completion.scatter[0], model, x, FIT_STEPS)
    return BestFit(model, x, likelihood)


def _settled(model: MixingModel, near: BestFit, completion: Completion) -> BestFit:
    """Fit and complete the maps in turn, until the fit moves by no more than its errors."""
    patch = completion.patch
    completion.hold_gradients(model.anchors)
    fit = _fitted(model, near, completion)
    if not patch.missing and patch.fields != ("I",):
        return fit
    for rounds in range(1, MOST_ROUNDS + 1):
        likelihood = fit.likelihood
        completion.draw_gradients(likelihood.precision[None], model.offsets)
        completion.draw_missing(likelihood.response[None], likelihood.precision[None])
        mixing, _ = model(fit.x)
        before = SpectralLikelihood(patch.bins, mixing, likelihood.rms, completion.scatter[0])
        fit = _fitted(model, fit, completion)
        # A fresh draw of the maps alone lets the fit gain about 1 for each parameter.
        gain = float(before.cost.sum() - fit.likelihood.cost.sum())
        parameters = len(fit.x) + likelihood.rms.numel()
        if gain < 1.5 * parameters and (rounds > 1 or not patch.missing):
            break
    return fit


def _couplings(fit: BestFit) -> tuple[tuple[int, int], ...]:
    """Of each foreground to the brighter ones."""
    brightest_first = fit.likelihood.rms.log().mean((0, 1)).argsort(descending=True).tolist()
    components = fit.model.sky.amplitudes
    foregrounds = [i for i in brightest_first if i < len(components) and components[i] != "cmb"]
    return tuple((faint, bright) for bright, faint in combinations(foregrounds, 2))


def _linearised(fit: BestFit) -> MixingModel:
    """The model about the best values of the varying parameters. Couplings take their freedom."""
    model = fit.model
    sky = model.sky
    values = model.spectral_values(fit.x)
    couplings = list(model.couplings)
    for name in model.varying:
        sky = sky.with_parameter(name, value=float(values[name]), free=False)
        own, moment = model.own_and_moment(name)
        couplings.append((moment, own))
    return replace(model, sky=sky, couplings=tuple(couplings))
