"""The posterior when regions share spectral parameters: Metropolis steps, by turns, of the pixels and of the regions.

When a region's parameters move, the amplitudes keep their uniform numbers and the pixels' own spectral parameters keep
their offsets from the line along which their best fits follow. So each step sees nearly the marginal posterior.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Generator, Tensor

from dustgen.maps.lazy import check_memory
from dustgen.runtime import Progress
from dustgen.separation.metropolis import accept, normal, tuned
from dustgen.separation.parametric.mixture import Mixture
from dustgen.separation.parametric.posterior import Posterior
from dustgen.separation.parametric.regions import RegionalFit, Regions
from dustgen.separation.parametric.sampler import Chains

THINNING = (2, 6, 18)
"""The sweeps per draw kept. The chains go on to the next while any pixel has not converged."""
ROUNDS, SWEEPS = 4, 40
"""The rounds of warm-up, after each of which the proposals are refitted, and the sweeps in each."""


def sample_regions(
    posterior: Posterior,
    regions: Regions,
    fit: RegionalFit,
    chains: int,
    draws: int,
    generator: Generator,
    progress: Progress | None = None,
) -> Iterator[Chains]:
    """The chains of all pixels."""
    shape = (chains, draws, sum(posterior.rows.values()), len(posterior))
    check_memory(shape, 16, "sample fewer pixels or draws, or ask for best fits")
    state = _State(posterior, regions, fit, chains, generator)
    state.warm_up()
    kept, pixels = posterior.data.new_empty(shape), torch.arange(len(posterior), device=regions.labels.device)
    for thin in THINNING:
        for draw in range(draws):
            for _ in range(thin):
                state.sweep()
            kept[:, draw] = state.parameters.movedim(-1, 0)
            if progress:
                progress(draw + 1, draws)
        found = [Chains.diagnosed(batch, kept[..., batch]) for batch in pixels.split(512)]
        if all(part.converged.all() for part in found):
            break
    yield from found


class _State:
    """The chains: `shared` (region, d, chain), the pixels' `offset` (pixel, d, chain), and the amplitudes' uniforms."""

    def __init__(
        self, posterior: Posterior, regions: Regions, fit: RegionalFit, chains: int, generator: Generator
    ) -> None:
        self.posterior, self.regions, self.chains, self.generator = posterior, regions, chains, generator
        local = [name for name in posterior.spectral if name not in regions.shared]
        self.rows = [(local + regions.shared).index(name) for name in posterior.spectral]
        pixels, first = torch.arange(len(posterior), device=regions.labels.device), fit.covariance.shape[1] - len(local)
        member = pixels.new_zeros(regions.count).scatter_reduce_(0, regions.labels, pixels, "amax")
        mean, scale, _ = posterior[member].laplace(regions.shared, fit.shared_covariance)
        self.centre, self.shared_proposal = mean[..., None], Mixture.single(mean, scale)
        per_x = (posterior.problem.table(regions.shared)[:2].diff(dim=0) * torch.exp(-mean.square() / 2))[:, None]
        mean, scale, follow = posterior.laplace(local, fit.covariance[:, first:, first:])
        self.offset_proposal = Mixture.single(mean, scale)
        self.shear = follow @ fit.response[:, first:] * per_x[regions.labels] / (2 * torch.pi) ** 0.5
        self.shared = self.centre + self.shared_proposal.scale[:, 0] @ normal(
            self.centre.repeat(1, 1, chains), generator
        )
        self.offset, self.uniforms = mean[..., None].repeat(1, 1, chains), posterior.uniforms(chains, generator)
        self.log_p, self.parameters = self._weigh(self.shared, self.offset, self.uniforms)
        self.step = torch.ones_like(self.centre[:, 0])

    def warm_up(self) -> None:
        for _ in range(ROUNDS):
            history = []
            for sweep in range(SWEEPS):
                self.step = tuned(self.step, self.sweep().double().mean(1), sweep, target=0.3)
                history.append((self.shared, self.offset))
            shared, offset = (torch.cat(x[SWEEPS // 4 :], -1) for x in zip(*history, strict=True))
            self.shared_proposal = self.shared_proposal.refit(shared, shared.new_zeros(shared.shape[::2]))
            self.offset_proposal = self.offset_proposal.refit(offset, offset.new_zeros(offset.shape[::2]))

    def sweep(self) -> Tensor:
        """Update everything once. Returns which of the regions' random-walk steps were taken."""
        offset = self.offset_proposal.draw(self.chains, self.generator)
        uniforms = self.posterior.uniforms(self.chains, self.generator)
        log_p, parameters = self._weigh(self.shared, offset, uniforms)
        density = self.offset_proposal.log_density
        taken = accept(log_p - self.log_p + density(self.offset) - density(offset), self.generator)
        self.offset, self.uniforms = offset.where(taken[:, None], self.offset), uniforms.where(taken, self.uniforms)
        self.log_p, self.parameters = log_p.where(taken, self.log_p), parameters.where(taken, self.parameters)
        shared, density = self.shared_proposal.draw(self.chains, self.generator), self.shared_proposal.log_density
        self._move_regions(shared, density(self.shared) - density(shared))
        walk = self.step[..., None] * self.shared_proposal.scale[:, 0] @ normal(self.shared, self.generator)
        return self._move_regions(self.shared + walk, 0.0)

    def _move_regions(self, shared: Tensor, hastings: Tensor | float) -> Tensor:
        log_p, parameters = self._weigh(shared, self.offset, self.uniforms)
        # Each pixel's density holds the prior of the shared parameters, which must count once for the region.
        total = partial(self.regions.total, axis=0)
        repeats = total(torch.ones_like(log_p)) - 1
        gain = total(log_p - self.log_p) - repeats * (self._log_prior(shared) - self._log_prior(self.shared))
        taken = accept(gain + hastings, self.generator)
        self.shared, moved = shared.where(taken[:, None], self.shared), taken[self.regions.labels]
        self.log_p, self.parameters = log_p.where(moved, self.log_p), parameters.where(moved, self.parameters)
        return taken

    def _log_prior(self, x: Tensor) -> Tensor:
        lower, upper, mean, precision = self.posterior.problem.table(self.regions.shared)[..., None]
        return -(x.square() + precision * (lower + (upper - lower) * torch.special.ndtr(x) - mean).square()).sum(1) / 2

    def _weigh(self, shared: Tensor, offset: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        labels = self.regions.labels
        x = torch.cat([offset + self.shear @ (shared - self.centre)[labels], shared[labels]], 1)
        return self.posterior.weigh(x.movedim(1, 0)[self.rows], uniforms)
