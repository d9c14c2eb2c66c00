"""The posterior of each pixel, in a form that takes out most of what makes it hard to sample.

The amplitudes are a function of the spectral parameters and of uniform numbers, on which the
posterior then hardly depends: that removes the funnels and curved ridges between amplitudes and
spectra. Tensors end in the axes (pixel, draw).
"""

import copy
import math
from itertools import combinations_with_replacement
from typing import Literal

import torch
from torch import Generator, Tensor

from dustgen.errors import DustgenError
from dustgen.separation.parametric.amplitudes import draw_amplitudes, half_log_det
from dustgen.separation.parametric.coordinates import BoxCoordinates
from dustgen.separation.parametric.law_table import LawTable
from dustgen.separation.problem import Problem
from dustgen.sky.components import Component
from dustgen.sky.laws import Spectrum

Prior = Literal["jeffreys", "flat", "volume"]
""""jeffreys" is the independence rule at unit amplitude.

"volume" is √det of the amplitudes' Fisher matrix.
"""


class Posterior:
    """A problem's posterior, given its best fit `values`, each (pixel, field) or (pixel, 1)."""

    def __init__(self, problem: Problem, values: dict[str, Tensor], prior: Prior) -> None:
        self.problem, self.prior, self.spectral = problem, prior, problem.spectral
        if not problem.linear or not problem.bounds(self.spectral).isfinite().all():
            raise DustgenError(
                "a posterior needs a free amplitude, "
                "and finite bounds on each free spectral parameter"
            )
        self.coordinates = BoxCoordinates(self.spectral, *problem.bounds(self.spectral))
        self.tables = {part.name: LawTable.of(problem, part) for part in problem.model.components}

        # `draw_amplitudes` wants the amplitudes that have bounds last.
        bounded = [name for name in problem.linear if problem.bounds([name]).isfinite().any()]
        self.linear = [name for name in problem.linear if name not in bounded] + bounded
        self.bounded = len(bounded)
        self.amplitude_bounds = problem.bounds(self.linear)[..., None, None, None]
        self.amplitude_priors = problem.priors(self.linear)[..., None, None, None]

        # The data over their noise, and 1 / noise: (band, field, pixel, 1).
        weight = problem.weight.permute(2, 1, 0)[..., None].contiguous()
        self.data = problem.data.nan_to_num().permute(2, 1, 0)[..., None].contiguous() * weight
        self.weight = weight[:, :1] if (weight == weight[:, :1]).all() else weight
        values = problem.fixed | values
        self.best = {name: x.T[..., None].contiguous() for name, x in values.items()}

    def __len__(self) -> int:
        return self.data.shape[-2]

    def __getitem__(self, pixels: Tensor | slice) -> "Posterior":
        other = copy.copy(self)
        other.data, other.weight = self.data[..., pixels, :], self.weight[..., pixels, :]
        other.best = {name: x[..., pixels, :] for name, x in self.best.items()}
        return other

    @property
    def rows(self) -> dict[str, int]:
        """How many rows of the parameters that `density` returns belong to each name."""
        return dict.fromkeys(self.linear, self.data.shape[1]) | dict.fromkeys(self.spectral, 1)

    @property
    def batch(self) -> int:
        """The pixels times draws to weigh at once: to fill a GPU, or to stay in a CPU's cache."""
        nodes = sum(len(band.nodes) for band in self.problem.model.bands)
        return max((2**20 if self.data.device.type == "cpu" else 2**25) // nodes, 1)

    def best_of(self, names: list[str]) -> Tensor:
        """The best fit of some spectral parameters, (pixel, parameter)."""
        none = self.data.new_empty(len(self), 0)
        return torch.cat([none, *(self.best[name][0] for name in names)], 1)

    def uniforms(self, draws: int, generator: Generator) -> Tensor:
        """Fresh numbers for the amplitudes, (amplitude, field, pixel, draw)."""
        shape = (len(self.linear), *self.data.shape[1:3], draws)
        return self.data.new_empty(shape).uniform_(2**-53, 1, generator=generator)

    def evaluate(self, theta: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        """`density` with fresh uniforms, in batches. Here axes are (pixel, ..., draw)."""
        count, batch = theta.shape[-1], self.batch
        log_p = theta.new_empty(len(self), count)
        parameters = theta.new_empty(len(self), sum(self.rows.values()), count)
        pixel_step = max(batch // count, 1)
        draw_step = math.ceil(count / math.ceil(count / batch))
        for first in range(0, len(self), pixel_step):
            pixels = slice(first, first + pixel_step)
            target = self[pixels]
            for begin in range(0, count, draw_step):
                draws = slice(begin, begin + draw_step)
                spectral = theta[pixels, :, draws].movedim(1, 0)
                uniforms = target.uniforms(spectral.shape[-1], generator)
                log_p[pixels, draws], rows = target.density(spectral, uniforms)
                parameters[pixels, :, draws] = rows.movedim(0, 1)
        # A draw that is not finite has no weight, but would still spoil a weighted sum.
        return log_p, parameters.nan_to_num_(0, 0, 0)

    def density(self, theta: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """The log posterior of spectral parameters (spectral, pixel, draw) and of the uniforms.

        Also returns all the parameters that they stand for, (row, pixel, draw).
        """
        model = self.problem.model
        values = self.best | dict(zip(self.spectral, theta[:, None], strict=True))
        spectra = {part.name: self._spectrum(part, values) for part in model.components}
        start = torch.stack([self.best[name] for name in self.linear])
        chi2, matrix, vector = self._equations(values, spectra)
        amplitudes, log_q = self._draw(start, matrix, vector, uniforms)
        values |= dict(zip(self.linear, amplitudes, strict=True))
        absorbing = [part for part in model.components if part.absorbs]
        if absorbing:
            # Their emission is not linear in their amplitudes, so χ² is not a parabola.
            spectra |= {part.name: model.spectrum(part, values) for part in absorbing}
            chi2 = self._residual(values, spectra).square_().sum(0)
        else:
            step = amplitudes - start
            chi2 = chi2 + (step * ((matrix * step).sum(1) - 2 * vector)).sum(0)
        log_p = (-chi2 / 2 - log_q).sum(0)
        for term in self.problem.penalty(values):
            log_p -= term.sum(0) / 2
        if self.prior == "jeffreys":
            log_p += self._jeffreys(values, spectra)
        if self.problem.limit:
            log_p.masked_fill_(self.problem.limit.broken(values)[0], -torch.inf)
        parameters = torch.cat([amplitudes.flatten(0, 1), theta])
        return log_p.nan_to_num(-torch.inf, -torch.inf, -torch.inf), parameters

    def _spectrum(self, part: Component, values: dict[str, Tensor]) -> Spectrum:
        table = self.tables[part.name]
        return table(values) if table else self.problem.model.spectrum(part, values)

    def _residual(self, values: dict[str, Tensor], spectra: dict[str, Spectrum]) -> Tensor:
        """(data − emission) / noise, (band, field, pixel, draw)."""
        terms = []
        for name, (law, _) in spectra.items():
            amplitude = values.get(name, self.problem.model.parameters[name].value)
            terms.append((law * self.weight, amplitude))
        residual = self.data
        # Laws that are the same in every draw come first, while the sum is still small.
        for law, amplitude in sorted(terms, key=lambda term: term[0].shape[-1]):
            amplitude = torch.as_tensor(amplitude, dtype=law.dtype, device=law.device)
            residual = torch.addcmul(residual, law, amplitude, value=-1)
        return residual

    def _equations(
        self, values: dict[str, Tensor], spectra: dict[str, Spectrum]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """χ² at the amplitudes' best fit, and H and b in its change for a step s: sᵀHs − 2 bᵀs."""
        residual = self._residual(values, spectra)
        model, size = self.problem.model, len(self.linear)
        columns = [model.derivative(name, spectra, values) * self.weight for name in self.linear]
        matrix = residual.new_empty(size, size, self.weight.shape[1], *residual.shape[2:])
        for i, j in combinations_with_replacement(range(size), 2):
            matrix[i, j] = matrix[j, i] = _over_bands(columns[i], columns[j])
        vector = torch.stack([_over_bands(column, residual) for column in columns])
        return _over_bands(residual, residual), matrix, vector

    def _draw(
        self, start: Tensor, matrix: Tensor, vector: Tensor, uniforms: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Amplitudes, and the log of the density they were drawn from over their prior's volume."""
        mean, precision = self.amplitude_priors
        matrix = matrix.clone()
        matrix.diagonal(0, 0, 1).movedim(-1, 0).add_(precision)
        vector = vector + precision * (mean - start)
        lower, upper = (self.amplitude_bounds - start)[:, len(start) - self.bounded :]
        step, log_q = draw_amplitudes(matrix, vector, lower, upper, uniforms)
        if self.prior == "volume":
            log_q -= half_log_det(matrix)
        return (start + step).clamp(*self.amplitude_bounds), log_q

    def _jeffreys(self, values: dict[str, Tensor], spectra: dict[str, Spectrum]) -> Tensor | float:
        """Σ ½ ln F_θθ, at unit amplitude, over the parameters with no Gaussian prior.

        For an amplitude in which the emission is linear, that is a constant.
        """
        model = self.problem.model
        absorbing = [part.name for part in model.components if part.absorbs]
        precision = self.weight.square().sum(1, keepdim=True)
        terms = []
        for name in model.free:
            if model.parameters[name].prior:
                continue
            owner, _, key = name.partition(".")
            if key:
                _, slopes = spectra[owner]
                terms.append(_over_bands(slopes[key]().square(), precision).log().mean(0) / 2)
            elif name in absorbing:
                slope = model.derivative(name, spectra, values)
                terms.append((slope * self.weight).square().sum(0).log().sum(0) / 2)
        return sum(terms, 0.0)


def _over_bands(first: Tensor, second: Tensor) -> Tensor:
    """The sum of the products over the first axis, without a tensor of them all."""
    total = first[0] * second[0]
    for one, other in zip(first[1:], second[1:], strict=True):
        total.addcmul_(one, other)
    return total
