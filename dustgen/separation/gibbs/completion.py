"""Completed maps: the sky plus the noise that every pixel has, on all of a periodic grid.

Their likelihood is diagonal in Fourier modes. The data are those maps, plus gradients and the
excess noise, wherever they were observed. So masks, open edges and uneven noise are exact, and cost
one more thing to draw.
"""

from functools import partial

import torch
from torch import Generator, Tensor

from dustgen.separation.gibbs.overrelaxation import overrelaxed
from dustgen.separation.gibbs.patch import ObservedPatch
from dustgen.separation.gibbs.preconditioner import BlockInverse, hole_groups
from dustgen.separation.metropolis import normal
from dustgen.solvers import Iterate, Operator, conjugate_gradients

TOLERANCE, LAST_STEPS = 2e-4, 3
"""Conjugate gradients stop when the last steps change χ² by less than this for each unknown."""
MOST_STEPS = 100_000


class Completion:
    """The `maps` (chain, field, band, y, x), their `scatter`, and their `gradients`.

    The gradients, (chain, band, 2), have been taken out of the maps. Methods take the response R
    and the precision C⁻¹ of the likelihood, which are for whitened maps. Each band's mean is free.
    """

    def __init__(self, patch: ObservedPatch, random: Generator) -> None:
        self.patch = patch
        self.random = random
        self.maps = patch.values[None].clone()
        self.gradients = patch.values.new_zeros(1, len(patch.noise), 2)
        self.scatter = patch.scatter(self.maps)
        self.groups = hole_groups(patch)
        self.blocks: BlockInverse | None = None
        self.first_steps = 0

    def repeat(self, chains: int) -> None:
        """Give each of some chains its own copy."""
        self.maps = self.maps.repeat_interleave(chains, 0)
        self.gradients = self.gradients.repeat_interleave(chains, 0)
        self.scatter = self.scatter.repeat_interleave(chains, 0)

    def hold_gradients(self, bands: list[int]) -> None:
        """Give some bands back the gradients that were taken out of them."""
        self.maps[:, 0, bands] += torch.tensordot(self.gradients[:, bands], self.patch.ramps, 1)
        self.gradients[:, bands] = 0
        self.scatter = self.patch.scatter(self.maps)

    def draw_gradients(
        self, precision: Tensor, bands: tuple[int, ...], reflection: float = 0.0
    ) -> None:
        """The dipoles of some bands, which on a patch are gradients. Only intensity has them."""
        if self.patch.fields != ("I",) or not bands:
            return
        precision = self.patch.whitened(precision)
        moves = [self._tilt(precision, list(bands), axis, reflection) for axis in (0, 1)]
        self.gradients = self.gradients + torch.stack(moves, -1)

    def _tilt(self, precision: Tensor, free: list[int], axis: int, reflection: float) -> Tensor:
        """Draw and remove a further gradient along one axis. It touches one line of modes."""
        ramp = self.patch.ramps[axis]
        count = ramp.shape[1 - axis]
        plane = self.patch.shells.index.view(ramp.shape[0], -1)
        index = plane[0] if axis == 0 else plane[: count // 2 + 1, 0]
        is_real = 2 * torch.arange(len(index), device=index.device) % count == 0
        copies = (2 - is_real.to(ramp)) / ramp.numel()

        def line(maps: Tensor) -> Tensor:
            """The modes along the axis, scaled as in the scatter."""
            return torch.fft.rfft(maps.sum(axis - 2)) * copies.sqrt()

        # The move m has the precision Tᵀ C⁻¹ T = L Lᵀ, and the mean (L Lᵀ)⁻¹ Tᵀ C⁻¹ y.
        template = line(ramp)
        template[0] = 0
        before = line(self.maps[:, 0]).mT
        rows = precision[:, 0, index][..., free, :]
        matrix = (template.abs().square()[:, None, None] * rows[..., free]).sum(1)
        vector = (rows @ (template.conj()[:, None] * before).real[..., None]).sum(1)
        factor = torch.linalg.cholesky(matrix)
        # In coordinates where the posterior is a unit Gaussian, m = 0 lies at −L⁻¹ Tᵀ C⁻¹ y.
        now = -torch.linalg.solve_triangular(factor, vector, upper=False)
        change = overrelaxed(now, reflection, self.random) - now
        move = torch.zeros_like(self.gradients[..., 0])
        move[:, free] = torch.linalg.solve_triangular(factor.mT, change, upper=True)[..., 0]

        # The scatter loses the old modes of that line, and gains the new.
        self.maps[:, 0] -= move[..., None, None] * ramp
        after = before - template[:, None] * move[:, None]
        for sign, modes in ((-1, before), (1, after)):
            modes = modes / self.patch.colour[index]
            products = (modes[..., None] * modes[..., None, :].conj()).real
            self.scatter[:, 0].index_add_(1, index, products, alpha=sign)
        return move

    def draw_missing(self, response: Tensor, precision: Tensor) -> None:
        """The unobserved pixels and the excess noise, given the data, with the sky integrated out.

        With the excess e, the maps are y = d + √e v. Then v is Gaussian, with the precision
        √e C⁻¹ √e + 1 − e. It is drawn by conjugate gradients, from where it stands.
        """
        patch = self.patch
        if not patch.missing:
            return
        root = patch.excess.sqrt()
        rest = 1 - patch.excess
        sky = patch.colour[..., None] * response
        precision = patch.whitened(precision)
        precision[..., 0, :, :] = 0
        within_holes = self._preconditioner(sky, precision)
        precision = patch.shells.spread(precision)
        hole = ~patch.observed
        enough = TOLERANCE * float(patch.excess.sum())

        def times_precision(v: Tensor) -> Tensor:
            return patch.apply(precision, root * v).mul_(root).addcmul_(rest, v)

        def precondition(residual: Tensor) -> Tensor:
            return within_holes(residual * hole).where(hole, residual)

        def converged(state: Iterate) -> bool:
            last = [float(gain.max()) for gain in state.gains[-LAST_STEPS:]]
            return len(last) == LAST_STEPS and not sum(last) > enough

        # Mock maps and fresh noise on the right-hand side make the solution a draw, not the mean.
        data = patch.values - torch.tensordot(self.gradients, patch.ramps, 1)[:, None]
        v = ((self.maps - data) / root).where(root > 0, 0)
        residual = root * patch.apply(precision, self._mock(sky) - self.maps)
        residual += (rest.sqrt() * normal(v, self.random) - rest * v) * (root > 0)
        solution = conjugate_gradients(
            times_precision,
            v,
            residual,
            axes=4,
            steps=MOST_STEPS,
            precondition=precondition,
            converged=converged,
        )
        self.maps = data + root * solution.x
        self.scatter = patch.scatter(self.maps)

        # The blocks are made again once the model has moved so far that they slow the solution.
        steps = len(solution.gains)
        self.first_steps = self.first_steps or steps
        if steps > 1.3 * self.first_steps + 2:
            self.blocks = None

    def _preconditioner(self, sky: Tensor, precision: Tensor) -> Operator:
        """Exact blocks, which serve for many draws. For holes too large for that, C itself."""
        patch = self.patch
        if self.groups is None:
            covariance = sky @ sky.mT + patch.colour.square().diag_embed()
            covariance[..., 0, :, :] = covariance[..., 1, :, :]
            return partial(patch.apply, patch.shells.spread(covariance))
        if self.blocks is None:
            self.blocks = BlockInverse(patch, self.groups, precision[0].mean(0))
            self.first_steps = 0
        return self.blocks

    def draw_levels(self) -> tuple[Tensor, Tensor]:
        """The level of each template, (chain, field, template, band), and its relative error."""
        error = self.patch.colour[0] / self.patch.domain.valid.numel() ** 0.5
        means = self.maps.mean((-2, -1))
        return (means + error * normal(means, self.random))[:, :, None], error

    def offsets(self, left: Tensor) -> tuple[Tensor, Tensor]:
        """The monopoles and the gradients, given what the sky leaves of the levels."""
        return left[:, :, 0], self.gradients

    def draw_amplitudes(self, to_amplitudes: Tensor, response: Tensor, precision: Tensor) -> Tensor:
        """Every mode but the mean, from the Wiener filter plus a fluctuation.

        Sources of unit variance are RᵀC⁻¹d + L⁻ᵀω, where L Lᵀ = RᵀR + 1 and ω is white. The
        matrices `to_amplitudes` of each shell take those to the amplitudes.
        """
        patch = self.patch
        count = response.shape[-1]
        identity = torch.eye(count, dtype=response.dtype, device=response.device)
        root = torch.linalg.cholesky(response.mT @ response + identity)
        fluctuation = torch.linalg.solve_triangular(root.mT, identity, upper=True)
        wiener = response.mT @ precision / patch.colour[:, None, :]
        to_sources = torch.cat([wiener, fluctuation], -1)
        to_sources[..., 0, :, :] = 0
        inputs = torch.cat([self.maps, self.white(count)], -3)
        return patch.apply(patch.shells.spread(to_amplitudes @ to_sources), inputs)

    def white(self, count: int) -> Tensor:
        """Unit white noise for `count` sources."""
        return normal(self.maps[..., :1, :, :].expand(-1, -1, count, -1, -1), self.random)

    def _mock(self, sky: Tensor) -> Tensor:
        """Other maps with the covariance C, given the response of the bands to the sources."""
        patch = self.patch
        noise = normal(self.maps, self.random)
        if (patch.colour > 1).any():
            noise = patch.filtered(patch.colour, noise)
        return patch.apply(patch.shells.spread(sky), self.white(sky.shape[-1])) + noise
