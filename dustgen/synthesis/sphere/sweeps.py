"""An isotropic texture on the sphere, by flat descents on its tiles.

Each sweep turns the tiles at random, cuts them from the sky's coefficients, takes a few steps on
each, and adds the changes back under windows that sum to 1. Overlapping tiles start from the same
sky and make nearly the same changes, and the next sweep has its seams elsewhere.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from dustgen.runtime import Progress, generator, part_of
from dustgen.synthesis import cost
from dustgen.synthesis.sampler import Sampler
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.grids import Region
from dustgen.synthesis.sphere.resolution import falling
from dustgen.synthesis.sphere.tile_model import HIGHEST, TileModel
from dustgen.synthesis.sphere.tiling import TileShape, Tiling, covering, tile_frames
from dustgen.synthesis.statistics import Named
from dustgen.synthesis.target import GAIN, displaced, stacked

SHARES = (0.42, 0.38, 0.2)
"""Each sweep's share of the iterations. The last changes least, since nothing mends its seams."""
SWEEPS = len(SHARES)
OVERLAP = 0.9
"""Changes are added under their windows to this power. They agree only in part where they overlap,
and their plain mean would have too little power there."""
ROUGHNESS = 0.5
"""Structure grows as this power of its size, so a tile is multiplied by D to this power where the
projection magnifies it."""
RESAMPLES, PATCH = 12, 0.7
"""The bootstrap resamples that natural scatter mixes, and the side of the patches over which the
mixture changes, as a share of the tile model's."""
SMALLEST_SPHERE = 64
"""A coarser level of tiles is drawn if it has at least this many pixels in a radian, over π."""
TRIALS = 16
"""Under a footprint, a sweep takes the one of so many turns that needs the fewest tiles."""
TEXTURE, TURNS, STARTS, WAVES, GAUSSIAN, ELSEWHERE = 2, 0, 1, 2, 3, 4
"""The random stream of a sky's texture, and its parts."""


class SkyTexture:
    """Channels with no mean and no direction, with the flat model's spectra on all scales.

    Parameters
    ----------
    model, settings
        The model of a tile, and the flat model's settings with their defaults filled in.
    shape
        Of the tiles.
    flat_pixel
        The width of the flat model's pixels, in radians.
    footprint
        Only this part is refined. Far from it, the texture is Gaussian.
    """

    def __init__(
        self,
        model: TileModel,
        settings: ModelSettings,
        shape: TileShape,
        flat_pixel: float,
        footprint: Region | None = None,
    ) -> None:
        self.model, self.settings, self.shape = model, settings, shape
        self.flat_pixel, self.footprint, self.device = flat_pixel, footprint, model.transform.device
        fit, grid = model.fit, (shape.side, shape.side)
        self.sampler = Sampler(fit.fitted, fit.statistics, fit.resample, settings, grid, False)
        count = fit.fitted.setup.count
        self.harmonics = ChannelHarmonics(int(math.pi / shape.pixel), count, model.coupling.pairs)

        # The scales that are wider than a tile come from coarser tiles, if the sphere holds enough.
        wider = shape.pixel * HIGHEST / (2.5 * model.lowest)
        self.coarser = None
        if math.pi / wider >= SMALLEST_SPHERE and wider > 1.5 * shape.pixel:
            coarse = TileShape(min(shape.side, tile_side(wider)), wider)
            self.coarser = SkyTexture(model, settings, coarse, flat_pixel, footprint)

    def draw(
        self, seed: int, number: int, progress: Progress | None = None
    ) -> tuple[np.ndarray, list[float]]:
        """The coefficients of one texture, and the mean loss of its tiles before and after."""
        harmonics, key = self.harmonics, (seed, number, TEXTURE, self.harmonics.lmax)
        fine, losses = self._swept(key, progress)
        # Where the tiles' model stands in for other scales, the spectrum is put right.
        ell, spectra = np.arange(harmonics.lmax + 1), self.model.spectra
        wanted = spectra.at(ell, self.flat_pixel)
        shaping = wanted / spectra.at(ell, self.shape.pixel / self.model.zoom)
        if self.coarser:
            large = harmonics.resized(self.coarser.draw(seed, number)[0], self.coarser.harmonics)
        else:
            large = self._gaussian(wanted, generator(*key, GAUSSIAN))
        rest = np.sqrt(1 - self.model.high_pass(ell * self.shape.pixel) ** 2)
        alm = harmonics.filtered(fine, shaping * (ell > 0))
        alm += harmonics.filtered(large, rest * (ell > 0))
        return alm, losses

    def tilings(self, key: tuple[int, ...]) -> Iterator[Tiling]:
        """The tiles of the start, and those of each sweep."""
        shape, stream = self.shape, generator(*key, TURNS)

        def turned(count: int) -> np.ndarray:
            quaternions = torch.randn(count, 4, generator=stream).double().numpy()
            return tile_frames(shape) @ Rotation.from_quat(quaternions).inv().as_matrix()[:, None]

        start, *sweeps = turned(1 + SWEEPS)
        if self.footprint is not None:
            needed = self.footprint.points(shape.ramp / 3)
            sweeps = [
                min((covering(shape, frames, needed) for frames in turned(TRIALS)), key=len)
                for _ in sweeps
            ]
            swept = Tiling(shape, np.concatenate(sweeps), self.device)
            start = covering(shape, start, swept.points(shape.side // 8))
        return (Tiling(shape, frames, self.device) for frames in (start, *sweeps))

    def _gaussian(self, amplitudes: np.ndarray, stream: torch.Generator) -> np.ndarray:
        return self.harmonics.filtered(
            self.model.mixture @ self.harmonics.white(stream), amplitudes
        )

    def _swept(
        self, key: tuple[int, ...], progress: Progress | None
    ) -> tuple[np.ndarray, list[float]]:
        """The scales that tiles hold."""
        targets, tilings = self._targets(key), self.tilings(key)
        alm = self._started(next(tilings), targets, key)
        if not self.settings.iterations:
            return alm, [math.nan, math.nan]
        losses: list[list[list[float]]] = [[] for _ in SHARES]
        for sweep, tiling in enumerate(tilings):
            iterations = max(1, round(self.settings.iterations * SHARES[sweep]))
            report = part_of(progress, sweep, SWEEPS)
            changes = self._changes(alm, tiling, targets, iterations, losses[sweep], report)
            alm += self._gathered(tiling, changes, share_power=OVERLAP)
        return alm, [float(np.mean(losses[0], 0)[0]), float(np.mean(losses[-1], 0)[1])]

    def _started(
        self, tiling: Tiling, targets: Callable[[Tensor], Named], key: tuple[int, ...]
    ) -> np.ndarray:
        """Independent flat starts, cross-faded, and a Gaussian field where there are no tiles."""

        def starts() -> Iterator[Tensor]:
            for batch in self._batches(tiling):
                streams = [generator(*key, STARTS, index) for index in batch]
                yield from self.sampler.start_of(streams, targets(tiling.frames[batch]))

        alm = self._gathered(tiling, starts(), share_power=0.5)
        if len(tiling) == len(tile_frames(self.shape)):
            return alm
        ell, pixel = np.arange(self.harmonics.lmax + 1), self.shape.pixel
        window = self.model.high_pass(ell * pixel) * falling(ell * pixel, HIGHEST, math.pi)
        amplitudes = window * self.model.spectra.at(ell, pixel / self.model.zoom)
        elsewhere = self._gaussian(amplitudes, generator(*key, ELSEWHERE))
        under_tiles = self._gathered(tiling, self._cut(elsewhere, tiling), share_power=1)
        return alm + elsewhere - under_tiles

    def _changes(
        self,
        alm: np.ndarray,
        tiling: Tiling,
        targets: Callable[[Tensor], Named],
        iterations: int,
        losses: list[list[float]],
        progress: Progress | None,
    ) -> Iterator[Tensor]:
        """What some steps add to each tile. Its loss before and after them is put in `losses`."""
        tiles = self._cut(alm, tiling)
        for batch in self._batches(tiling):
            start = torch.stack([next(tiles) for _ in batch])
            report = part_of(progress, batch[0], len(tiling), len(batch))
            target = targets(tiling.frames[batch])
            changes, loss = self.sampler.change(start, target, iterations, report)
            losses += loss.tolist()
            yield from changes

    def _cut(self, alm: np.ndarray, tiling: Tiling) -> Iterator[Tensor]:
        """The periodic tiles (channel, y, x) of some coefficients."""
        angles, phases = tiling.places
        magnified = (tiling.stretch**ROUGHNESS).float()
        tiles = self.harmonics.to_points(alm, angles).swapaxes(0, 1)
        for tile, phase in zip(tiles, phases, strict=True):
            self.harmonics.turn(tile, phase)
            yield self.shape.periodic(torch.from_numpy(tile).to(self.device) * magnified)

    def _gathered(self, tiling: Tiling, tiles: Iterator[Tensor], share_power: float) -> np.ndarray:
        """The coefficients of Σ share^power × tile, over periodic tiles (channel, y, x)."""
        inner = (..., *self.shape.inner)
        angles, phases = tiling.places
        areas = (self.shape.pixel**2 * tiling.stretch[inner] ** -(2 + ROUGHNESS)).float()
        values = np.empty((self.harmonics.count, *phases[inner].shape), np.float32)
        for index, tile in enumerate(tiles):
            weights = tiling.share(index) ** share_power * areas
            values[:, index] = (tile[inner] * weights).cpu().numpy()
            self.harmonics.turn(values[:, index], phases[index][inner].conj())
        return self.harmonics.from_points(values, angles[(*inner, slice(None))])

    def _batches(self, tiling: Tiling) -> list[list[int]]:
        size = cost.batch_size(self.sampler.cost)
        return [list(range(len(tiling))[i : i + size]) for i in range(0, len(tiling), size)]

    def _targets(self, key: tuple[int, ...]) -> Callable[[Tensor], Named]:
        """The targets of tiles, from their frames. With natural scatter they vary over the sky.

        Each resample is weighted by a plane wave through the sphere. The wavevectors are Gaussian,
        so the correlation of two targets is exp(−π θ² / side²), which covers an area of side².
        """
        fit, mean = self.model.fit, self.model.fit.fitted.target.mean
        if self.settings.scatter == "none":
            return lambda frames: {n: x.expand(len(frames), *x.shape[1:]) for n, x in mean.items()}
        side = PATCH * max(self.model.side, self.shape.side)
        amplitude = GAIN * self.model.side / side * math.sqrt(2 / RESAMPLES)
        stream = generator(*key, WAVES)
        waves = torch.randn(3, RESAMPLES, generator=stream).to(self.device)
        waves *= math.sqrt(2 * math.pi) / (side * self.shape.pixel)
        phases = 2 * math.pi * torch.rand(RESAMPLES, generator=stream).to(self.device)
        # The even resamples are of the copies that hold the realisation once.
        rows = stacked([fit.resample(2 * number) for number in range(RESAMPLES)])

        def targets(frames: Tensor) -> Named:
            weights = amplitude * torch.cos(frames[:, 2].float() @ waves + phases)
            deviation = {name: torch.tensordot(weights, x.float(), 1) for name, x in rows.items()}
            return displaced(fit.statistics, mean, deviation)

        return targets


def tile_side(pixel: float) -> int:
    """The side in pixels of tiles that are under about 55° wide, and quick to transform."""
    return min(max(32 * int(math.radians(55) / pixel / 32), 64), 256)
