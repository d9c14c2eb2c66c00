"""From the posterior of each group of fields to the result of the Gibbs sampler."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dustgen.separation.channels import Channels
from dustgen.separation.diagnostics import RHAT_LIMIT, convergence
from dustgen.separation.gibbs.posterior import PatchPosterior
from dustgen.separation.harmonic.grid import cropped
from dustgen.separation.result import BAD_INPUT, GOOD, NOT_CONVERGED, Separation, make_result, place
from dustgen.sky.components import Component


def worst_convergence(samples: dict[str, Tensor]) -> tuple[float, str, float]:
    """Among the samples that vary: the largest R-hat, whose it is, and the least effective size."""
    rhats, sizes = {}, []
    for name, draws in samples.items():
        columns = draws.reshape(*draws.shape[:2], -1)
        varies = (columns != columns[:1, :1]).flatten(0, 1).any(0)
        if varies.any():
            rhat, size = convergence(columns[..., varies])
            rhats[name] = float(rhat.nan_to_num(math.inf).max())
            sizes.append(float(size.min()))
    slowest = max(rhats, key=rhats.__getitem__, default="")
    return rhats.get(slowest, 1.0), slowest, min(sizes, default=0.0)


def assemble(data: Channels, posteriors: list[PatchPosterior], draws: int) -> Separation:
    """The result. Beside intensity, names from the polarised fields end in them, as "gain.QU"."""
    means: dict[str, Tensor] = {}
    errors: dict[str, Tensor] = {}
    emission: dict[str, Tensor] = {}
    samples: dict[str, Tensor] = {}
    parameters: dict[str, Tensor] = {}
    diagnostics: dict[str, Any] = {}
    components: dict[str, Component] = {}
    unmatched = torch.zeros_like(data.unmatched)
    flag = torch.full_like(unmatched, GOOD, dtype=torch.long)
    freedom = data.values.new_zeros(flag.shape)

    for index, posterior in enumerate(posteriors):
        patch = posterior.patch
        fields = [data.maps.fields.index(name) for name in patch.fields]
        components |= {part.name: part for part in posterior.model.sky.components}
        found = (*posterior.maps(), posterior.emission())
        for maps, on_grid in zip((means, errors, emission), found, strict=True):
            on_map = {name: cropped(x, patch.domain, data.valid) for name, x in on_grid.items()}
            place(maps, on_map, fields, data)
        _add_smoothing_error(errors, data, fields, posterior)
        freedom[fields] = cropped(posterior.degrees_of_freedom(), patch.domain, data.valid)
        unmatched[fields] = patch.left_out

        suffix = "." + "".join(patch.fields) if index else ""
        drawn = posterior.samples()
        thin = len(posterior.traces) // draws
        for name, values in drawn.items():
            # The CMB's spectra are told apart by their own names.
            label = name if name.startswith("cmb.") else name + suffix
            samples[label] = values[:, thin - 1 :: thin]
            parameters[label] = values.mean((0, 1))
            parameters[f"{label}.error"] = values.std((0, 1))
        parameters["ell_edges"] = patch.ell_edges[: patch.reported_bins + 1]

        rhat, slowest, least_size = worst_convergence(drawn)
        if not rhat < RHAT_LIMIT:
            flag[fields] = NOT_CONVERGED
        report = {"largest R-hat": rhat, "slowest": slowest, "least ESS": least_size}
        for name, value in (report | _what_was_fitted(posterior)).items():
            diagnostics[name + suffix] = value

    # A component that a field lacks is 0 there, but only in the good pixels.
    for x in (*means.values(), *errors.values(), *emission.values()):
        x.masked_fill_(~data.valid, math.nan)
    spectral = {name: maps for name, maps in means.items() if name not in components}
    return make_result(
        replace(data, unmatched=unmatched),
        {name: means[name] for name in components},
        emission,
        units={name: part.unit for name, part in components.items()},
        pivots={name: part.nu0 for name, part in components.items()},
        spectral=spectral,
        errors=errors,
        quality={"flag": flag.masked_fill(unmatched | ~data.valid, BAD_INPUT)},
        parameters=parameters,
        samples=samples,
        diagnostics=diagnostics,
        beam=float(data.beams().min()),
        freedom=freedom,
    )


def _add_smoothing_error(
    errors: dict[str, Tensor], data: Channels, fields: list[int], posterior: PatchPosterior
) -> None:
    """Widen the amplitudes' errors by what matching the beams on a coarse sphere leaves in them."""
    mock = data.smoothing_error
    if mock is None:
        return
    changes = torch.tensordot(posterior.band_weights(), mock.values[:, fields], 1)
    for name, change in zip(posterior.model.sky.amplitudes, changes, strict=True):
        errors[name][fields] = (errors[name][fields] ** 2 + mock.zone_mean(change**2)).sqrt()


def _what_was_fitted(posterior: PatchPosterior) -> dict[str, Any]:
    model = posterior.model
    freqs = [band.freq for band in model.sky.bands]
    return {
        "sweeps": len(posterior.traces),
        "varying": list(model.varying),
        "mapped": [name for name in model.varying if posterior.has_zero_levels(name)],
        "free gains": [freqs[band] for band in model.gains],
        "free shifts": [freqs[band] for band in model.shifts],
        "free offsets": [freqs[band] for band in model.offsets],
    }
