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
    monopoles: Tensor
    gradients: Tensor
    amplitudes: Tensor | None


class Chains:
    """Chains that start scattered around a best fit `x` and `rms`, from completed `maps`."""

    def __init__(
        self, patch: Patch, model: Model, x: Tensor, rms: Tensor, maps: Tensor, count: int, random: Generator
    ) -> None:
        self.patch, self.model, self.random, self.sweeps = patch, model, random, 0
        self.x, self.rms, self.maps = (start.repeat(count, *[1] * start.ndim) for start in (x, rms, maps))
        self.gradients = x.new_zeros(count, len(patch.noise), 2)
        self.stride, self.spectrum_step = x.new_full((count, 1), 0.5), torch.full_like(self.rms, 0.2)
        self.scatter = patch.scatter(self.maps)
        # The sky in the holes is dear to draw, and the smaller they are, the less it holds back the rest.
        self.holes_every = round(1 / min(max(3 * float((~patch.observed).double().mean()), 1 / 8), 1))
        self.measure()
        self.x = self.x + 2 * normal(self.x, random) @ self.metric.T

    def measure(self) -> None:
        """Shape the Hamiltonian steps by the Fisher matrix where the first chain stands."""
        here = expand(self.model, self.x[0])
        match = Match(self.patch.rings, here.mixing, self.rms[0], self.scatter[0])
        fisher = match.fisher(here.slopes) + (here.penalty_curvature / 2).clamp(min=0.5).diag()
        scale = fisher.diag().rsqrt()
        values, vectors = torch.linalg.eigh(fisher * scale * scale[:, None])
        self.metric = scale[:, None] * vectors * values.clamp(min=1e-14).rsqrt()

    def sweep(self, tuning: int | None = None, *, keep_maps: bool = False) -> Draw:
        """Draw everything once, but amplitudes that nothing needs. While warming up, `tuning` counts the sweeps."""
        patch, model = self.patch, self.model
        response, precision = self._move_spectra(self._move_parameters(tuning), tuning)
        precision[..., 0, :, :] = 0
        if patch.fields == ("I",) and model.offsets:
            self.gradients = torch.stack([self._draw_gradient(precision, axis) for axis in (0, 1)], -1)
        if self.sweeps % self.holes_every == 0:
            self.maps = patch.redraw_holes(self.maps, response, precision, self.random)
        self.sweeps += 1

        laws, means = model.laws(self.x), self.maps.mean((-2, -1))
        means = means + normal(means, self.random) / patch.domain.valid.numel() ** 0.5
        levels = means[..., model.anchors] @ unmixing(laws[:, model.anchors]).mT
        monopoles = means - levels @ laws.mT
        monopoles[..., model.anchors] = 0
        if not (keep_maps or patch.excess.any()):
            return Draw(self.x, self.rms, monopoles, self.gradients, None)
        amplitudes = self._draw_amplitudes(response, precision)
        if patch.excess.any():
            signal = patch.smoothed(torch.einsum("cbi,cfiyx->cfbyx", laws, amplitudes)) + means[..., None, None]
            gradients = torch.einsum("cba,ayx->cbyx", self.gradients, patch.ramps)[:, None]
            self.maps = patch.redraw_noise(signal, gradients, self.random)
            self.scatter = patch.scatter(self.maps)
        kept = amplitudes + levels[..., None, None] if keep_maps else None
        return Draw(self.x, self.rms, monopoles, self.gradients, kept)

    def _move_parameters(self, tuning: int | None) -> Match:
        """One Hamiltonian step for the spectral parameters, gains, shifts and couplings together."""

        def evaluate(x: Tensor) -> tuple[Match, Tensor, Tensor]:
            here = expand(self.model, x)
            match = Match(self.patch.rings, here.mixing, self.rms, self.scatter)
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
            slope, floor = (2, 0 * self.rms[..., i]) if name == "cmb" else (-2, FLOOR / self.rms[..., i] ** 2)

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

    def _draw_gradient(self, precision: Tensor, axis: int) -> Tensor:
        """The dipoles along x (axis 0) or y, which on a patch are gradients. They touch one line of Fourier modes."""
        free, shells, ramp = list(self.model.offsets), self.patch.rings.shells, self.patch.ramps[axis]
        count = ramp.shape[1 - axis]
        index = (shells.index[0], shells.index[:, 0])[axis][: count // 2 + 1]
        copies = (2 - (2 * torch.arange(len(index), device=index.device) % count == 0).to(ramp)) / ramp.numel()

        def line(maps: Tensor) -> Tensor:
            return torch.fft.rfft(maps.sum(axis - 2)) * copies.sqrt()

        template, before, rows = line(ramp), line(self.maps[:, 0]).mT, precision[:, 0, index][..., free, :]
        matrix = (template.abs().square()[:, None, None] * rows[..., free]).sum(1)
        vector = (rows @ (template.conj()[:, None] * before).real[..., None]).sum(1)
        factor, move = torch.linalg.cholesky(matrix), torch.zeros_like(self.gradients[..., 0])
        move[:, free] = torch.cholesky_solve(vector + factor @ normal(vector, self.random), factor)[..., 0]
        self.maps[:, 0] -= move[..., None, None] * ramp
        for sign, x in ((-1, before), (1, before - template[:, None] * move[:, None])):
            self.scatter[:, 0].index_add_(1, index, (x[..., None] * x[..., None, :].conj()).real, alpha=sign)
        return self.gradients[..., axis] + move

    def _draw_amplitudes(self, response: Tensor, precision: Tensor) -> Tensor:
        """The Wiener filter plus a fluctuation, mode by mode, but for the mean."""
        patch, model, shells = self.patch, self.model, self.patch.rings.shells
        identity = torch.eye(response.shape[-1], dtype=response.dtype, device=response.device)
        factor = torch.linalg.cholesky(response.mT @ response + identity)
        scatter = torch.linalg.solve_triangular(factor.mT, identity, upper=True)
        draw = torch.cat([response.mT @ precision, scatter], -1)
        draw[..., 0, :, :] = 0
        shape = patch.rings.gain[:, patch.beams.argmin(), None] * self.rms[..., patch.rings.ring, :]
        draw = model.coupling(self.x)[:, None, None] @ (shape[..., None] * draw)
        white = normal(self.maps[..., :1, :, :].expand(-1, -1, len(identity), -1, -1), self.random)
        return patch.apply(shells.spread(draw), torch.cat([self.maps, white], -3))
