"""The Gibbs sweep, for several chains at once.

Drawn given the amplitudes, a gain or a spectral index would move by one part in the total
signal-to-noise ratio for each sweep. So every other step has the amplitudes integrated out, and
they are drawn last.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dustgen.separation.gibbs.completion import Completion
from dustgen.separation.gibbs.coordinates import FisherCoordinates
from dustgen.separation.gibbs.model import MixingModel
from dustgen.separation.gibbs.overrelaxation import reflection_for
from dustgen.separation.gibbs.spectra import SpectrumStep
from dustgen.separation.harmonic.fitting import Expansion, expand
from dustgen.separation.harmonic.likelihood import SpectralLikelihood
from dustgen.separation.harmonic.unmixing import unmixing
from dustgen.separation.metropolis import accept, normal

SHORTEST_STRIDE, LONGEST_STRIDE, MOST_STRIDES = 0.01, 1.7, 12
"""Of a Hamiltonian trajectory. Lengths are in radians of the orbit in a unit Gaussian."""
ACCEPTANCE, JITTER = 0.9, 0.05
"""The rate to which the stride is tuned, and the stride's relative scatter."""
START_SCATTER = 1.5
"""The chains start about this many standard deviations from the best fit."""
DIFFERENCE = 0.01
"""The step of the finite differences that give the Hamiltonian force, in standard deviations."""


class Draw(NamedTuple):
    """One sweep's values, with a chain axis first.

    Amplitudes are in the model's units, and the rest in the noise's. With the amplitudes comes the
    covariance, (band, band), of the `residual` that the mean fit leaves in a pixel, over the noise.
    """

    x: Tensor
    rms: Tensor
    monopoles: Tensor
    gradients: Tensor
    amplitudes: Tensor | None = None
    residual: Tensor | None = None


class GibbsChains:
    """Chains that start scattered around a best fit `x` and `rms`, from completed maps."""

    def __init__(
        self, model: MixingModel, x: Tensor, rms: Tensor, completion: Completion, count: int
    ) -> None:
        self.model = model
        self.completion = completion
        self.patch = completion.patch
        self.random = completion.random
        self.x = x.repeat(count, 1)
        self.rms = rms.repeat(count, 1, 1, 1)
        self.spectra = SpectrumStep(self.patch, model.columns, rms, self.random)
        self.sweeps = 0
        self.stride = 1.0
        missing = self.patch.missing
        self.reflection = float(reflection_for(torch.tensor(missing)))
        # What is missing is dear to draw, and the less it is, the less it holds back the rest.
        self.complete_every = round(1 / min(max(3 * missing, 1 / 8), 1))
        completion.repeat(count)
        self.fit_coordinates()
        self._stand_at(START_SCATTER * normal(self.x, self.random))

    def fit_coordinates(self) -> None:
        """Fit the coordinates of the Hamiltonian steps to where the first chain stands."""
        mixing, _ = self.model(self.x[0])
        scatter = self.completion.scatter[0]
        likelihood = SpectralLikelihood(self.patch.bins, mixing, self.rms[0], scatter)
        self.coordinates = FisherCoordinates(self.model, self.x[0], likelihood)
        self._stand_at(self.coordinates.locate(self.x))

    def _stand_at(self, z: Tensor) -> None:
        self.z = z
        self.here = expand(self.coordinates, z, DIFFERENCE)

    def sweep(self, tuning: int | None = None, *, keep_maps: bool = False) -> Draw:
        """Draw everything once, and amplitudes if asked. In warm-up, `tuning` counts the sweeps."""
        completion = self.completion
        likelihood = self._move_parameters(tuning)
        if tuning is not None:
            self.spectra.tune(likelihood)
        self.rms, response, precision = self.spectra(likelihood)
        completion.draw_gradients(precision, self.model.offsets, self.reflection)
        if self.sweeps % self.complete_every == 0:
            completion.draw_missing(response, precision)
        self.sweeps += 1

        laws = self.model.laws(self.x)
        levels, left = self._draw_levels(laws)
        draw = Draw(self.x, self.rms, *completion.offsets(left))
        if not keep_maps:
            return draw
        rms = self.patch.profile[:, None] * self.rms[..., self.patch.bins.ring, :]
        to_amplitudes = self.model.coupling(self.x, laws)[:, None, None] * rms[..., None, :]
        amplitudes = completion.draw_amplitudes(to_amplitudes, response, precision)
        amplitudes += torch.tensordot(levels.mT, self.patch.templates, 1)
        return draw._replace(amplitudes=amplitudes, residual=self._residual_covariance(precision))

    def _draw_levels(self, laws: Tensor) -> tuple[Tensor, Tensor]:
        """The amplitudes' level of each template, from the anchors; and what the bands keep."""
        anchors = self.model.anchors
        measured, error = self.completion.draw_levels()
        weights = unmixing((laws / error[:, None])[:, anchors])
        levels = (measured / error)[..., anchors] @ weights.mT[:, None]
        left = measured - levels @ laws.mT[:, None]
        left[..., anchors] = 0
        return levels, left

    def _move_parameters(self, tuning: int | None) -> SpectralLikelihood:
        """One Hamiltonian step for the spectral parameters, gains, shifts and couplings together.

        A quarter of an orbit gives an independent draw, and going on to the angle arccos(−α)
        overrelaxes it. Kicks of tan(h/2) and drifts of sin h follow a unit Gaussian exactly.
        """
        z = self.z
        momentum = normal(z, self.random)
        likelihood, energy, force = self._evaluate(self.here)
        if not z.numel():
            return likelihood
        energy_before = energy + momentum.square().sum(-1) / 2
        angle = math.acos(-self.reflection)
        strides = min(math.ceil(angle / self.stride), MOST_STRIDES)
        h = min(angle / strides, self.stride) * (1 + JITTER * normal(z[:, :1], self.random))
        for _ in range(strides):
            momentum = momentum + (h / 2).tan() * force
            z = z + h.sin() * momentum
            there = expand(self.coordinates, z, DIFFERENCE)
            moved, energy, force = self._evaluate(there)
            momentum = momentum + (h / 2).tan() * force
        log_ratio = energy_before - energy - momentum.square().sum(-1) / 2
        accepted = accept(log_ratio, self.random)

        if tuning is not None:
            acceptance = float(log_ratio.clamp(max=0).exp().nan_to_num(0).mean())
            change = math.exp((acceptance - ACCEPTANCE) * 2 / (tuning + 8) ** 0.6)
            self.stride = min(max(self.stride * change, SHORTEST_STRIDE), LONGEST_STRIDE)

        self.z[accepted] = z[accepted]
        for kept, proposed in zip(self.here, there, strict=True):
            kept[accepted] = proposed[accepted]
        likelihood.response[accepted] = moved.response[accepted]
        likelihood.precision[accepted] = moved.precision[accepted]
        self.x = self.coordinates.position(self.z)
        return likelihood

    def _evaluate(self, point: Expansion) -> tuple[SpectralLikelihood, Tensor, Tensor]:
        """The likelihood, −ln posterior, and the force on the coordinates."""
        scatter = self.completion.scatter
        likelihood = SpectralLikelihood(self.patch.bins, point.mixing, self.rms, scatter)
        energy = (likelihood.cost.sum((1, 2)) + point.penalty) / 2
        return likelihood, energy, -point.gradient(likelihood) / 2

    def _residual_covariance(self, precision: Tensor) -> Tensor:
        """The Wiener filter leaves the residual N C⁻¹ d, whose covariance is N C⁻¹ N."""
        noise = (self.patch.shells.share[:, None].sqrt() * self.patch.colour)[1:]
        noise = noise / noise.norm(dim=0)
        return torch.einsum("sa,sab,sb->ab", noise, precision.mean((0, 1))[1:], noise)
