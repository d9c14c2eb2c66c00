"""`separate(method="gibbs")`: from options to a model, its best fit, the chains and the result."""

from torch import Generator

from dustgen.maps.base import check_memory
from dustgen.maps.units import listed
from dustgen.runtime import Progress, generator, part_of
from dustgen.separation.channels import Channels
from dustgen.separation.diagnostics import RHAT_LIMIT
from dustgen.separation.gibbs.assembly import assemble, worst_convergence
from dustgen.separation.gibbs.candidates import candidate_models
from dustgen.separation.gibbs.chains import GibbsChains
from dustgen.separation.gibbs.completion import Completion
from dustgen.separation.gibbs.patch import ObservedPatch
from dustgen.separation.gibbs.posterior import PatchPosterior
from dustgen.separation.gibbs.selection import best_fit
from dustgen.separation.gibbs.settings import GibbsSettings
from dustgen.separation.gibbs.sphere import ObservedSphere, WindowedSphere
from dustgen.separation.harmonic.footprint import Footprint
from dustgen.separation.result import Separation

LEAST_WARM_UP = 50
MAP_SWEEPS = 60
"""The maps are averaged over at least this many sweeps of each chain, if there are so many."""
BYTES_PER_VALUE, BYTES_PER_BAND_PAIR = 200, 16
"""What each chain needs for a value of the data, and further for each band."""
BYTES_PER_SPHERE_VALUE = 150
"""Less on a sphere, whose maps the chains share."""
BYTES_PER_DRAW, BYTES_PER_SWEEP = 4000, 3000
"""What is kept of each chain's sweep, and further of each sweep."""


def gibbs(
    data: Channels, settings: GibbsSettings, *, seed: int, progress: Progress | None
) -> Separation:
    """Sample the sky and the instrument together. I is fitted alone, Q with U, and E with B."""
    _check_memory(data, settings)
    groups = settings.problems(data)
    skies = [problem.model for _, problem in groups]
    richest = max(skies, key=lambda sky: len(sky.parameters))
    richest.check_names(listed(settings.varying or ()))

    # Every group is checked before any is sampled.
    random = generator(seed, device=data.values.device)
    footprint = None
    if data.maps.healpix:
        data = data.matched()
        footprint = Footprint.of(data)
    tasks = []
    for fields, problem in groups:
        patch = _observed(data, fields, footprint, settings, random)
        tasks.append((fields, patch, candidate_models(data, settings, problem, patch)))

    posteriors = []
    for index, (fields, patch, models) in enumerate(tasks):
        completion: Completion
        if isinstance(patch, ObservedSphere):
            completion = WindowedSphere(patch, random)
        else:
            completion = Completion(patch, random)
        fit = best_fit(completion, models, settings)
        chains = GibbsChains(fit.model, fit.x, fit.likelihood.rms, completion, settings.chains)
        posterior = PatchPosterior(patch, fit.model, patch.noise[:, None] / data.scale[:, fields])
        _run(chains, posterior, settings.lengths, part_of(progress, index, len(tasks)))
        posteriors.append(posterior)
    return assemble(data, posteriors, settings.draws)


def _observed(
    data: Channels,
    fields: list[int],
    footprint: Footprint | None,
    settings: GibbsSettings,
    random: Generator,
) -> ObservedPatch:
    """Some fields of a flat map, or of a sphere with a `footprint`."""
    if footprint is None:
        return ObservedPatch.of(data, fields, settings.ell_edges, random)
    return ObservedSphere.under(footprint, data, fields, settings.ell_edges, settings.pixel_window)


def _check_memory(data: Channels, settings: GibbsSettings) -> None:
    per_value = BYTES_PER_VALUE + BYTES_PER_BAND_PAIR * len(data.bands)
    if data.maps.healpix:
        per_value = BYTES_PER_SPHERE_VALUE
    per_chain = settings.lengths[0] * (BYTES_PER_DRAW + BYTES_PER_SWEEP / settings.chains)
    check_memory(
        (settings.chains, *data.values.shape),
        per_value + per_chain / data.values.numel(),
        "ask for fewer chains or draws, or separate a smaller patch",
    )


def _run(
    chains: GibbsChains, posterior: PatchPosterior, lengths: list[int], progress: Progress | None
) -> None:
    """Warm up, then sweep on to each of the `lengths` until the chains agree."""
    warm_up = max(LEAST_WARM_UP, lengths[0] // 4)
    for sweep in range(warm_up):
        if sweep == warm_up // 2:
            chains.fit_coordinates()
        chains.sweep(tuning=sweep)
        if progress:
            progress(sweep, warm_up + lengths[0])
    for length in lengths:
        maps_every = max(1, length // MAP_SWEEPS)
        for sweep in range(len(posterior.traces), length):
            posterior.add(chains.sweep(keep_maps=sweep % maps_every == 0))
            if progress:
                progress(warm_up + sweep + 1, warm_up + length)
        rhat, _, _ = worst_convergence(posterior.samples())
        if rhat < RHAT_LIMIT:
            break
