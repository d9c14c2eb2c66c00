"""Maps without zero levels: an unknown offset in each band.

The fluctuations give a mixing matrix A that no offset changes. The offsets are then what the mean
of the maps holds beyond A ā. The mean amplitudes ā cannot be measured, so they are chosen: what the
maps' mean suggests, but 0 for the CMB if the offsets swamp that. Where each pixel has a spectrum of
its own, a foreground gets more if that is needed to keep it positive.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dustgen.separation.harmonic.unmixing import unmixing
from dustgen.separation.parametric.harmonic_fit import fit_cross_spectra
from dustgen.separation.parametric.placement import Placement
from dustgen.separation.problem import Problem, owner_of
from dustgen.sky.fitting import Fit

LEAST_PIXELS = 64
"""Fewer pixels than this cannot tell an offset from the sky."""
LEAST_EXCESS = 0.1
"""Offsets are sought if χ² is higher than its expectation by this fraction, and by five σ."""
MARGIN = 0.5
"""The faintest pixels of a positive component are put this many times its rms above zero."""


@dataclass(frozen=True)
class ZeroLevels:
    """The zero levels that were found for a group of fields.

    Attributes
    ----------
    offsets
        What is subtracted from each map, (field, band).
    means
        The mean amplitudes ā that were chosen, (field,) by component.
    spectral_errors
        The errors of the spectral parameters that the fluctuations gave, and ā was given.
    """

    offsets: Tensor
    means: dict[str, Tensor]
    spectral_errors: dict[str, float]

    def subtracted(self, problem: Problem) -> Problem:
        """The problem without the offsets, in which amplitudes may have either sign."""
        return replace(problem.unbounded(), data=problem.data - self.offsets, zero_levels=False)

    def errors(self, values: dict[str, Tensor], errors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The errors of a fit, with what the unknown zero levels add to its spectral parameters.

        A pixel's spectrum is a mixture of that of its fluctuation and that given to ā, in the
        proportion ā / a. The latter is uncertain by its own error and the scatter over the map.
        """
        errors = dict(errors)
        for name, error_of_mean in self.spectral_errors.items():
            owner, spectral = owner_of(name), values[name]
            if owner in self.means and (spectral != spectral[:1]).any():
                # The median absolute deviation of a Gaussian is 0.6745 σ.
                scatter = (spectral - spectral.median()).abs().median() / 0.6745
                true_variance = (scatter**2 - errors[name].median() ** 2).clamp(min=0)
                share = self.means[owner].norm() / values[owner].norm(dim=1, keepdim=True)
                share = share.nan_to_num().clamp(max=3)
                extra = (true_variance + error_of_mean**2) * share.square()
                errors[name] = (errors[name].square() + extra).sqrt()
            else:
                # The offsets were made for this value, and so cannot confirm it.
                errors[name] = errors[name].clamp(min=error_of_mean)
        return errors


def find_zero_levels(
    problem: Problem,
    placement: Placement,
    shared: list[str],
    pixels: Tensor,
    found: Fit,
    refit: Callable[[Problem], Fit],
) -> ZeroLevels | None:
    """The offsets, if the maps fit badly as they are and offsets remove most of the excess in χ².

    The test is made on some `pixels`. `found` is their fit, and `refit` fits them in another
    problem.
    """
    usable = problem.complete & ~placement.unmatched
    if not placement.grid.is_image or usable.sum() < LEAST_PIXELS:
        return None
    tested = problem if len(pixels) == len(problem) else problem[pixels]
    excess, degrees = _excess(tested, found, usable[pixels], shared)
    # Correlated noise leaves fewer independent pixels, unless those tested lie far apart.
    sampled_area = max(placement.grid.noise_area * len(pixels) / len(problem), 1.0)
    if not excess > max(LEAST_EXCESS, 5 * (2 * sampled_area / degrees) ** 0.5):
        return None

    usable[pixels] &= ~tested.outliers(found.chi2, factor=30)
    levels = _from_fluctuations(problem[usable], placement[usable], shared)
    # Spectra that vary leave a mean residual, which belongs to the offsets too.
    found = refit(levels.subtracted(problem))
    typical = usable[pixels] & ~tested.outliers(found.chi2)
    weights = tested.noise[typical] ** -2
    shift = (found.residual[typical] * weights).sum(0) / weights.sum(0)
    levels = replace(levels, offsets=levels.offsets + shift)
    chi2 = ((found.residual - shift) / tested.noise).square().sum((1, 2))
    found = replace(found, chi2=chi2)
    left, _ = _excess(tested.unbounded(), found, usable[pixels], shared)
    return levels if left < excess / 2 else None


def _excess(problem: Problem, found: Fit, usable: Tensor, shared: list[str]) -> tuple[float, float]:
    """⟨χ²⟩ / expected − 1, with the worst 5% of pixels capped; and the total degrees of freedom."""
    usable = usable & found.chi2.isfinite()
    if not usable.any():
        return 0.0, 1.0
    chi2, freedom = found.chi2[usable], problem.freedom(found, shared)[usable].mean()
    clipped = chi2.clamp(max=chi2.kthvalue(max(int(0.95 * len(chi2)), 1)).values)
    degrees = float(freedom.clamp(min=1))
    return float(clipped.mean() - freedom) / degrees, degrees * len(chi2)


def _from_fluctuations(problem: Problem, placement: Placement, shared: list[str]) -> ZeroLevels:
    """The offsets, from the spectra of the fluctuations and the choice of mean amplitudes."""
    model, names = problem.model, problem.spectral
    spectra, spectral_errors = {}, {}
    if names:
        modes = placement.region_modes(
            problem, torch.zeros_like(placement.pixels), problem.complete
        )
        found = fit_cross_spectra(replace(problem, zero_levels=False), modes, names)
        spectra = dict(zip(names, found.values[:, 0], strict=True))
        spectral_errors = dict(zip(names, found.covariance[0].diag().sqrt().tolist(), strict=True))
    mixing = model.mixing(spectra).to(problem.data)

    # Least squares for each field: (field, component, band).
    noise = problem.noise.contiguous().median(0).values
    estimator = unmixing(mixing / noise[..., None])
    mean = problem.data.mean(0)
    fluctuations = torch.einsum("fcb,pfb->cpf", estimator, (problem.data - mean) / noise)
    suggested = torch.einsum("fcb,fb->cf", estimator, mean / noise)

    # What the model cannot fit of the mean shows how far offsets may have moved what it can.
    spare_bands = max(len(model.bands) - len(model.amplitudes), 1)
    unfitted = ((mean - suggested.T @ mixing.T) / noise).norm(dim=1) / spare_bands**0.5
    is_measured = suggested.abs() > 10 * unfitted * estimator.norm(dim=2).T
    has_own_spectra = bool(set(names) - set(shared))

    means = {}
    for index, name in enumerate(model.amplitudes):
        parameter, amplitude = model.parameters[name], fluctuations[index]
        if not parameter.free:
            held = problem.fixed.get(name, torch.full_like(amplitude, parameter.value))
            means[name] = held.mean(0)
        elif name in ("cmb", "sz"):
            means[name] = suggested[index] * is_measured[index]
        elif parameter.lower == 0 and has_own_spectra:
            # Only the part of the fluctuations that is not noise must be lifted above zero.
            rms = amplitude.std(0)
            signal = (1 - estimator[:, index].square().sum(1) / rms**2).clamp(min=0).sqrt()
            faintest = amplitude.kthvalue(max(len(amplitude) // 1000, 1), 0).values
            means[name] = suggested[index].maximum(signal * (MARGIN * rms - faintest))
        else:
            means[name] = suggested[index]
    offsets = mean - torch.stack(list(means.values()), 1) @ mixing.T
    return ZeroLevels(offsets, means, spectral_errors)
