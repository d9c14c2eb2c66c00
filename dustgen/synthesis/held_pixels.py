"""The descent in which whole maps, or all but their holes, stay as they are."""

import math
from collections.abc import Sequence

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from dustgen.maps import Flat
from dustgen.maps.domain import Domain
from dustgen.maps.fourier import wavenumbers
from dustgen.synthesis.covariance import fit_amplitudes
from dustgen.synthesis.given import Given
from dustgen.synthesis.holding import Following, Held
from dustgen.synthesis.parametrisation import Preconditioner
from dustgen.synthesis.setup import ChannelMaps, Setup
from dustgen.synthesis.statistics import Named, Statistic
from dustgen.synthesis.target import measure
from dustgen.synthesis.weights import PixelWeights

TAPER = 3.0
"""The changes that the descent makes rise from 0 at a held pixel to full this many pixels away."""
BROADER = ((1.0, 7.0), (3.0, 20.0))
"""Their part that a Gaussian of the first σ keeps rises over the second number of pixels, so that a
broad change leaves no edge along the rim."""


class HeldPixels(Held):
    """Realisations that start as a `draw` of the channels, conditioned on the given pixels."""

    def __init__(
        self, given: Sequence[Given], setup: Setup, draw: Tensor, step: Preconditioner
    ) -> None:
        super().__init__(given, setup, step)
        transform = self.transform
        drawn = transform.inverse(draw)
        start = self._completed(drawn)
        self.following = Following(self.fixed, setup, self.given)
        if not self.present.all():
            change = self.following(transform.unmixed(start) - transform.unmixed(drawn))
            start = self._completed(transform.inverse(draw + change))
        self.start = self._under_ceiling(start, self.known)
        self.start_channels = transform.forward(self.start)
        self.unmixed = transform.mixing.inverse(self.start_channels)
        self.unmoved = self._maps_of(self.unmixed)
        distance = _distance(self.known)
        self.taper = _rise(distance / TAPER)
        self.broader = [
            (sigma, _rise(distance / width).where(self.fixed, 1)) for sigma, width in BROADER
        ]
        self.equaliser = None if self.given.holes else self._equaliser()

    def channels(self, u: Tensor) -> Tensor:
        channels = self.transform.forward(self._moved(u))
        if self.equaliser is None:
            return channels
        return Flat(self.given.grid).filter(channels, self.equaliser)

    def target(self, statistics: Sequence[Statistic], target: Named) -> Named:
        """f × the held pixels' own statistics + (1 − f) × the target, where f of them are held.

        The holes then need not make up for the way in which the held pixels miss the target.
        """
        if not self.present.all():
            return target
        held = self.known.flatten(1, 2).all(1).float()
        share = held.mean((1, 2))
        held = held.where(share[:, None, None] > 0, 1.0)
        everywhere = np.ones(self.given.grid, bool)
        domain = Domain.from_mask(everywhere, periodic=True, device=held.device)
        weights = PixelWeights(domain, held)
        own = measure(statistics, ChannelMaps(self.start_channels, self.setup, weights))
        return {
            name: x.lerp(own[name], share.view(-1, *[1] * (x.ndim - 1))) if name in own else x
            for name, x in target.items()
        }

    def _finished(self, u: Tensor) -> Tensor:
        return self._under_ceiling(self._moved(u), self.known)

    def _moved(self, u: Tensor) -> Tensor:
        """The maps after a step."""
        step, mixing = self.step(u), self.transform.mixing
        if self.given.holes:
            change = self._eased(mixing.inverse(step) - mixing.means)
        else:
            # Where whole maps are held, steps have the conditional covariance.
            change = mixing.inverse(step - self.following.part_of(step)) - mixing.means
        moved = self._maps_of(self.unmixed + change)
        return self.start + (moved - self.unmoved) * self.taper

    def _eased(self, change: Tensor) -> Tensor:
        """A change of the unmixed maps, whose larger scales keep further from the held pixels."""
        k = wavenumbers(self.given.grid, half=True, device=change.device).float()
        modes, narrower = rfft2(change), change.new_ones(())
        for sigma, taper in self.broader:
            broad = irfft2(modes * torch.exp(-0.5 * (sigma * k).square()), s=self.given.grid)
            change, narrower = change - broad * (narrower - taper), taper
        return change

    def _equaliser(self) -> Tensor | None:
        """A filter that gives a held map of the first band the example's spectrum.

        All channels are measured through it, so that they keep the example's correlations with a
        sky that has more or less power.
        """
        first_band = self.fixed[0].flatten().nonzero()[:, 0].tolist()
        held = [c for c, source in enumerate(self.transform.sources) if source in first_band]
        if not held:
            return None
        covariance, shape = self.setup.covariance, self.given.grid
        maps = self.start_channels[: len(self.known), held[0]]
        own = fit_amplitudes([maps], covariance.highest).amplitude(shape)
        ratio = (covariance.amplitude(shape)[held[0]] / own).clamp(1 / 3, 3)
        ratio[:, 0, 0] = 1
        return ratio[:, None].flatten(2)


def _distance(known: Tensor) -> Tensor:
    """How far each pixel of periodic maps (..., y, x) lies from a known one."""
    free, pad = ~known.cpu().numpy(), math.ceil(BROADER[-1][1])
    distance = np.full(free.shape, np.inf, np.float32)
    for index in map(tuple, np.argwhere(~free.all((-2, -1)))):
        padded = np.pad(free[index], pad, mode="wrap")
        distance[index] = scipy.ndimage.distance_transform_edt(padded)[pad:-pad, pad:-pad]
    return torch.tensor(distance, device=known.device)


def _rise(x: Tensor) -> Tensor:
    """From 0 at x = 0 to 1 at x = 1 and beyond."""
    return torch.sin(x.clamp_max(1) * math.pi / 2)
