"""Overlapping flat tiles that cover the sphere.

A tile is a stereographic projection, which is conformal: shapes stay round, and Q + iU only takes a
phase. With x and y in radians and D = 1 + (x² + y²)/4, a pixel covers 1/D² of its flat area.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

BLEND, RAMP = 1 / 10, 1 / 8
"""As shares of a tile's side: the strip in which its edges are joined, and that in which its window
falls from 1 to 0."""
LEAST_TOTAL, COVERED = 0.3, 0.5
"""The windows of all tiles sum to more than the first everywhere. A tile is spared if those of the
others sum to the second wherever the sky is needed."""


@dataclass(frozen=True)
class TileShape:
    """The size of the tiles.

    Attributes
    ----------
    side
        Of the periodic map on which the descent works, in pixels.
    pixel
        At the centre, in radians.
    """

    side: int
    pixel: float

    @property
    def blend(self) -> int:
        """A tile is cut this many pixels wider than its side, and its two ends are cross-faded."""
        return round(BLEND * self.side)

    @property
    def reach(self) -> float:
        """How far from the centre the window ends, along x and y."""
        return (self.side - self.blend) / 2 * self.pixel

    @property
    def ramp(self) -> float:
        """The angle over which the window falls."""
        return RAMP * self.side * self.pixel

    @property
    def spacing(self) -> float:
        """The angle between tiles that meet halfway down their ramps."""
        return 4 * math.atan((self.reach - self.ramp / 2) / 2)

    @property
    def radius(self) -> float:
        """The angle from the centre to a corner of the window."""
        return 2 * math.atan(self.reach / math.sqrt(2))

    @property
    def inner(self) -> tuple[slice, slice]:
        """The pixels under the window, both in a tile as it is cut and once it is periodic."""
        return slice(self.blend, self.side), slice(self.blend, self.side)

    def coordinates(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """x and y of a tile as it is cut, each (y, x)."""
        count = self.side + self.blend
        steps = torch.arange(count, dtype=torch.float64, device=device) - (count - 1) / 2
        x, y = torch.meshgrid(steps * self.pixel, steps * self.pixel, indexing="xy")
        return x, y

    def periodic(self, tiles: Tensor) -> Tensor:
        """Tiles (..., y, x) with the far end of each axis faded into the near one.

        The two ends are independent, so weights whose squares sum to 1 keep the variance.
        """
        angles = (torch.arange(self.blend, device=tiles.device) + 0.5) / self.blend * math.pi / 2
        angles = angles.sin().square() * math.pi / 2
        for _ in "yx":
            near, middle, far = tiles.split([self.blend, self.side - self.blend, self.blend], -1)
            tiles = torch.cat([near * angles.sin() + far * angles.cos(), middle], -1).mT
        return tiles.contiguous()

    def window(self, points: Tensor, frame: Tensor) -> Tensor:
        """At unit vectors (..., 3): 1 in the middle of a tile, and falling smoothly to 0."""
        x, y, z = (points @ frame.mT.to(points.dtype)).unbind(-1)
        scale = 2 / (1 + z).clamp_min(1e-6)
        along_x, along_y = (
            ((self.reach - scale * t.abs()) / self.ramp).clamp(0, 1) for t in (x, y)
        )
        return (along_x * along_y).square() * (3 - 2 * along_x) * (3 - 2 * along_y)


class Tiling:
    """Some tiles on the sphere.

    Parameters
    ----------
    shape
        Of each tile.
    frames
        (tile, 3, 3): the unit vectors along x, along y and to the centre of each tile.
    device
        Where to compute.
    """

    def __init__(self, shape: TileShape, frames: np.ndarray, device: torch.device) -> None:
        self.shape, self.frames = shape, torch.tensor(frames, device=device)
        x, y = shape.coordinates(device)
        self.stretch = 1 + (x**2 + y**2) / 4
        """D, for a tile as it is cut."""
        self._points = torch.stack([x, y, 2 - self.stretch], -1) / self.stretch[..., None]
        # The direction on the sphere of a step along x.
        along_x = torch.stack([self.stretch - x * x / 2, -x * y / 2, -x], -1)
        self._along_x = along_x / self.stretch[..., None]

    def __len__(self) -> int:
        return len(self.frames)

    @cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """For each pixel of the tiles as they are cut, (tile, y, x): (θ, φ), and a phase.

        The phase takes Q + iU from the sphere's axes, along θ and φ, to the tile's.
        """
        sizes = (len(self), *self.stretch.shape)
        angles, phases = np.empty((*sizes, 2)), np.empty(sizes, np.complex64)
        for index, frame in enumerate(self.frames):
            x, y, z = (self._points @ frame).unbind(-1)
            colatitude, longitude = torch.atan2(torch.hypot(x, y), z), torch.atan2(y, x)
            angles[index] = torch.stack([colatitude, longitude % (2 * math.pi)], -1).cpu().numpy()
            # The parts of the tile's x axis along θ and φ, both times sin θ.
            dx, dy, dz = (self._along_x @ frame).unbind(-1)
            axis = torch.complex(-dz, x * dy - y * dx).sgn()
            phases[index] = axis.conj().square().cpu().numpy()
        return angles, phases

    def points(self, step: int) -> np.ndarray:
        """Unit vectors (point, 3) of one pixel in `step` along each axis, under every window."""
        lattice = self._points[self.shape.inner][::step, ::step]
        return (lattice.reshape(-1, 3) @ self.frames).reshape(-1, 3).cpu().numpy()

    def share(self, index: int) -> Tensor:
        """The window of a tile on its inner pixels. Those of all tiles sum to 1 where they lie."""
        shape, frame = self.shape, self.frames[index]
        points = (self._points[shape.inner] @ frame).float()
        is_near = self.frames[:, 2] @ frame[2] > math.cos(min(2 * shape.radius, math.pi))
        total = sum(shape.window(points, other) for other in self.frames[is_near])
        return shape.window(points, frame) / torch.as_tensor(total).clamp_min(LEAST_TOTAL)


def covering(shape: TileShape, frames: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A few of some `frames`, whose tiles cover unit vectors (point, 3)."""
    windows, total = {}, np.zeros(len(points))
    for index, frame in enumerate(frames):
        near = np.flatnonzero(points @ frame[2] > math.cos(shape.radius))
        if len(near):
            window = shape.window(torch.from_numpy(points[near]), torch.from_numpy(frame)).numpy()
            windows[index] = near[window > 0], window[window > 0]
            total[near] += window
    # The tiles that hold least are the first to go.
    for index in sorted(windows, key=lambda index: windows[index][1].sum()):
        under, window = windows[index]
        if (total[under] - window >= COVERED).all():
            total[under] -= window
            del windows[index]
    return frames[list(windows)]


def tile_frames(shape: TileShape) -> np.ndarray:
    """The `frames` of rows of tiles along the parallels, which cover the sphere."""
    spacing = shape.spacing
    gaps = math.ceil(math.pi / spacing)
    frames = []
    for colatitude in np.linspace(0, math.pi, gaps + 1):
        # A row must close around the longest parallel that it covers.
        from_pole = min(colatitude, math.pi - colatitude)
        longest = 2 * math.pi * math.sin(min(from_pole + math.pi / gaps / 2, math.pi / 2))
        count = 1 if from_pole < 1e-9 else math.ceil(longest / spacing)
        for longitude in 2 * math.pi * np.arange(count) / count:
            east = np.array([-math.sin(longitude), math.cos(longitude), 0])
            outward = np.array([math.cos(longitude), math.sin(longitude), 0])
            centre = math.sin(colatitude) * outward + math.cos(colatitude) * np.array([0, 0, 1])
            frames.append([np.cross(east, centre), east, centre])
    return np.array(frames)
