"""The Gibbs sweep, for several chains at once.

Drawn given the amplitudes, a gain or a spectral index would move by one part in the total signal-to-noise ratio for
each sweep. So every other step has the amplitudes integrated out, and they are drawn last.
"""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from dustgen.separation.blind.matching import FLOOR, Match, expand
from dustgen.separation.blind.sources import unmixing
from dustgen.separation.gibbs.model import Model
from dustgen.separation.gibbs.patch import Patch
from dustgen.separation.metropolis import accept, normal, random_walk, tuned

TRAJECTORY = 1.5
"""The length of a Hamiltonian trajectory, in standard deviations. A quarter of an orbit makes draws independent."""
SPECTRUM_STEPS = 6


class Draw(NamedTuple):
    """One sweep's values, with a chain axis first. Amplitudes are in the model's units, and the rest in the noise's."""

    x: Tensor
    rms: Tensor
    amplitudes: Tensor
    monopoles: Tensor
    gradients: Tensor


class Chains:
    """Chains that start scattered around a best fit `x` and `rms`, from completed `maps`."""

    def __init__(
        self, patch: Patch, model: Model, x: Tensor, rms: Tensor, maps: Tensor, count: int, random: Generator
    ) -> None:
        self.patch, self.model, self.random = patch, model, random
        self.x, self.rms, self.maps = (start.repeat(count, *[1] * start.ndim) for start in (x, rms, maps))
        self.gradients = x.new_zeros(count, len(patch.noise), 2)
        self.stride, self.spectrum_step = x.new_full((count, 1), 0.5), torch.full_like(self.rms, 0.2)
        self.measure()
        self.x = self.x + 2 * normal(self.x, random) @ self.metric.T

    def measure(self) -> None:
        """Shape the Hamiltonian steps by the Fisher matrix where the first chain stands."""
        here = expand(self.model, self.x[0])
        match = Match(self.patch.rings, here.mixing, self.rms[0], self.patch.scatter(self.maps[0]))
        fisher = match.fisher(here.slopes) + (here.penalty_curvature / 2).clamp(min=0.5).diag()
        scale = fisher.diag().rsqrt()
        values, vectors = torch.linalg.eigh(fisher * scale * scale[:, None])
        self.metric = scale[:, None] * vectors * values.clamp(min=1e-14).rsqrt()

    def sweep(self, tuning: int | None = None) -> Draw:
        """Draw everything once. While warming up, `tuning` counts the sweeps."""
        patch = self.patch
        scatter = patch.scatter(self.maps)
        match = self._move_parameters(scatter, tuning)
        response, precision = self._move_spectra(match, tuning)
        precision[..., 0, :, :] = 0
        self._draw_gradients(precision)
        self.maps = patch.redraw_holes(self.maps, response, precision, self.random)
        return self._draw_amplitudes(response, precision)

    def _move_parameters(self, scatter: Tensor, tuning: int | None) -> Match:
        """One Hamiltonian step for the spectral parameters, gains, shifts and couplings together."""

        def evaluate(x: Tensor) -> tuple[Match, Tensor, Tensor]:
            here = expand(self.model, x)
            match = Match(self.patch.rings, here.mixing, self.rms, scatter)
            slope = (here.slopes * match.gradient()[:, None]).sum((-2, -1)) + here.penalty_slope
            return match, (match.cost.sum((1, 2)) + here.penalty) / 2, -slope @ self.metric / 2

        x, momentum = self.x, normal(self.x, self.random)
        match, energy, force = evaluate(x)
        before = energy + momentum.square().sum(-1) / 2
        stride = self.stride * (0.1 * normal(self.stride, self.random)).exp()
        for _ in range(min(round(TRAJECTORY / float(self.stride.mean())), 12) if x.numel() else 0):
            momentum = momentum + stride * force / 2
            x = x + stride * momentum @ self.metric.T
            moved, energy, force = evaluate(x)
            momentum = momentum + stride * force / 2
        accepted = accept(before - energy - momentum.square().sum(-1) / 2, self.random)
        self.x = x.where(accepted[:, None], self.x)
        if tuning is not None:
            self.stride = tuned(self.stride, accepted, tuning + 8, 0.8).clamp(0.01, 0.75)
        if x.numel():
            match.response[accepted], match.precision[accepted] = moved.response[accepted], moved.precision[accepted]
        return match

    def _move_spectra(self, match: Match, tuning: int | None) -> tuple[Tensor, Tensor]:
        """Metropolis steps for the ln rms of each source in turn, in all rings at once. Returns R and C⁻¹ after them.

        Each changes C by a matrix of rank one, so the likelihood follows from two numbers for each shell. The prior is
        flat in the power of the CMB. For the others it is inverse gamma, so that one that is not seen stays faint.
        """
        rings, response, precision = self.patch.rings, match.response, match.precision
        self.rms = self.rms.clone()
        for i, name in enumerate(self.model.columns):
            weighted = (precision * response[..., None, :, i]).sum(-1)
            expected = (weighted * response[..., i]).sum(-1)
            found = ((match.scatter * weighted[..., None, :]).sum(-1) * weighted).sum(-1)
            slope, floor = (2, 0 * self.rms[..., i]) if name == "cmb" else (-1, FLOOR / self.rms[..., i] ** 2)

            def log_density(move: Tensor, terms: tuple = (expected, found, slope, floor)) -> Tensor:
                expected, found, slope, floor = terms
                change = (2 * move[..., rings.ring, 0]).expm1()
                cost = rings.shells.modes * (change * expected).log1p() - change * found / (1 + change * expected)
                return slope * move[..., 0] - (rings.total(cost, -1) + floor * (-2 * move[..., 0]).exp()) / 2

            move, log_p, step = torch.zeros_like(floor[..., None]), -floor / 2, self.spectrum_step[..., i, None]
            for _ in range(SPECTRUM_STEPS):
                move, log_p, accepted = random_walk(move, log_p, log_density, step, self.random)
                if tuning is not None:
                    step.copy_(tuned(step, accepted, SPECTRUM_STEPS * tuning + 4))
            change = (2 * move[..., rings.ring, :]).expm1()
            shrink = change / (1 + change * expected[..., None]) * weighted
            precision = precision - shrink[..., None] * weighted[..., None, :]
            response[..., i] *= move[..., rings.ring, :].exp()
            self.rms[..., i] *= move[..., 0].exp()
        return response, precision

    def _draw_gradients(self, precision: Tensor) -> None:
        """The dipoles, which on a patch are gradients along x and y. Only intensity has them."""
        free, patch, shells = list(self.model.offsets), self.patch, self.patch.rings.shells
        if patch.fields != ("I",) or not free:
            return
        ramps = patch.ramps[:, None]
        precision = precision[:, 0, :, free]
        matrix = torch.einsum("as,csij->caij", shells.scatter(ramps)[..., 0, 0], precision[..., free])
        weighted = shells.apply(shells.spread(precision), self.maps[:, 0])
        vector = torch.einsum("ciyx,ayx->cai", weighted, patch.ramps)[..., None]
        factor = torch.linalg.cholesky(matrix)
        move = torch.cholesky_solve(vector + factor @ normal(vector, self.random), factor)[..., 0].mT
        self.gradients = self.gradients.index_add(1, torch.tensor(free, device=move.device), move)
        self.maps[:, 0, free] -= torch.einsum("cia,ayx->ciyx", move, patch.ramps)

    def _draw_amplitudes(self, response: Tensor, precision: Tensor) -> Draw:
        """The amplitudes mode by mode, the monopoles from the means of the bands, and then the excess of the noise."""
        patch, model, shells = self.patch, self.model, self.patch.rings.shells
        identity = torch.eye(response.shape[-1], dtype=response.dtype, device=response.device)
        factor = torch.linalg.cholesky(response.mT @ response + identity)
        scatter = torch.linalg.solve_triangular(factor.mT, identity, upper=True)
        draw = torch.cat([response.mT @ precision, scatter], -1)
        draw[..., 0, :, :] = 0
        shape = patch.rings.gain[:, patch.beams.argmin(), None] * self.rms[..., patch.rings.ring, :]
        draw = model.coupling(self.x)[:, None, None] @ (shape[..., None] * draw)
        white = normal(self.maps[..., :1, :, :].expand(-1, -1, len(identity), -1, -1), self.random)
        amplitudes = patch.apply(shells.spread(draw), torch.cat([self.maps, white], -3))

        laws, means = model.laws(self.x), self.maps.mean((-2, -1))
        means = means + normal(means, self.random) / shells.modes.sum().sqrt()
        levels = means[..., model.anchors] @ unmixing(laws[:, model.anchors]).mT
        monopoles = means - levels @ laws.mT
        monopoles[..., model.anchors] = 0
        if patch.excess.any():
            signal = patch.smoothed(torch.einsum("cbi,cfiyx->cfbyx", laws, amplitudes)) + means[..., None, None]
            gradients = torch.einsum("cba,ayx->cbyx", self.gradients, patch.ramps)[:, None]
            self.maps = patch.redraw_noise(self.maps, signal, gradients, self.random)
        return Draw(self.x, self.rms, amplitudes + levels[..., None, None], monopoles, self.gradients)
