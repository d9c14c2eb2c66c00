"""Where the pixels of a problem lie on their map, and how their noise is correlated there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dustgen.maps.noise_power import noise_shape
from dustgen.separation.channels import Channels
from dustgen.separation.model_settings import by_pixel
from dustgen.separation.parametric.region_modes import GridNoise, RegionModes
from dustgen.separation.parametric.region_scales import RegionScales, cell_keys
from dustgen.separation.problem import Problem
from dustgen.separation.smoothing_error import SmoothingError


@dataclass(frozen=True)
class Placement:
    """The map behind a list of pixels.

    Attributes
    ----------
    pixels
        The index of each in the flattened map.
    unmatched
        Those at which the beams could not be matched.
    smoothing_error
        That of matching them, with values (pixel, field, band); or None.
    """

    grid: GridNoise
    pixels: Tensor
    unmatched: Tensor
    smoothing_error: SmoothingError | None

    @classmethod
    def of(cls, data: Channels, fields: list[int]) -> "Placement":
        """The placement of all the pixels of a group of fields."""
        spectrum = data.spectrum.selected(range(len(data.bands)), fields)
        spin_two = [data.maps.fields[index] for index in fields] == ["Q", "U"]
        grid = GridNoise(spectrum, data.maps, spin_two, data.is_even)
        unmatched = data.unmatched[fields].any(0).flatten()
        pixels = torch.arange(len(unmatched), device=unmatched.device)
        error = data.smoothing_error
        error = error and replace(error, values=by_pixel(error.values, fields))
        return cls(grid, pixels, unmatched, error)

    def __getitem__(self, chosen: Tensor) -> "Placement":
        error = None if self.smoothing_error is None else self.smoothing_error[chosen]
        return Placement(self.grid, self.pixels[chosen], self.unmatched[chosen], error)

    def to_maps(self, x: Tensor) -> np.ndarray:
        """Values (pixel, ...) as maps, with their other axes reversed and then y and x.

        So (pixel, field, band) becomes (band, field, y, x). Other pixels of the map are 0.
        """
        values = x.cpu().numpy().T
        maps = np.zeros((*values.shape[:-1], np.prod(self.grid.maps.shape)), values.dtype)
        maps[..., self.pixels.cpu().numpy()] = values
        return maps.reshape(*values.shape[:-1], *self.grid.maps.shape)

    def from_maps(self, maps: np.ndarray) -> Tensor:
        """The inverse of `to_maps`."""
        values = maps.reshape(*maps.shape[:-2], -1)[..., self.pixels.cpu().numpy()]
        return torch.tensor(values.T, device=self.pixels.device)

    def region_modes(
        self, problem: Problem, labels: Tensor, usable: Tensor
    ) -> Sequence[RegionModes | RegionScales]:
        """The modes of each region, from those `usable` pixels, which have every band."""
        count = int(labels.max()) + 1
        if self.grid.spectrum.is_white:
            return self._region_scales(problem, labels.where(usable, count).cpu().numpy(), count)
        values, rms = self.to_maps(problem.data), self.to_maps(problem.noise)
        numbers = self.to_maps(torch.where(usable, labels + 1, 0))
        return [RegionModes(values, rms, numbers == n + 1, self.grid) for n in range(count)]

    def _region_scales(
        self, problem: Problem, labels: np.ndarray, count: int
    ) -> list[RegionScales]:
        keys = cell_keys(self.grid.maps)[self.pixels.cpu().numpy()]
        order = np.argsort(labels * (keys.max() + 1) + keys)
        values, rms = problem.data.cpu().contiguous().numpy(), problem.noise.cpu().numpy()
        regions = []
        for pixels in np.split(order, np.bincount(labels, minlength=count).cumsum())[:count]:
            own_rms = rms[:1] if problem.has_even_noise else rms[pixels]
            regions.append(RegionScales(values.take(pixels, 0), own_rms, keys[pixels]))
        return regions

    def correlated_over_white(self, weights: Tensor) -> Tensor:
        """The variance of Σ weights × noise over what white noise gives, (field, band).

        `weights` are (pixel, field).
        """
        modes = self.grid.modes
        maps = self.to_maps(weights)
        power = modes.count * np.abs(modes.to_modes(maps)) ** 2
        shares = np.stack([np.bincount(modes.shell, row) for row in power])
        shares[:, -1] += np.maximum((maps**2).sum((-2, -1)) - shares.sum(1), 0) + 1e-300
        shares = shares / shares.sum(1, keepdims=True)
        return weights.new_tensor((noise_shape(self.grid.spectrum, modes) * shares).sum(-1).T)
