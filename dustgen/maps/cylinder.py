"""A CAR image as rings of the sphere, whose harmonics need no resampling."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import ducc0
import numpy as np
import torch

from dustgen.maps.base import Gridded
from dustgen.maps.frames import unit_vectors
from dustgen.maps.geometry import Sphere

TOLERANCE = 1e-3
"""In pixels."""


@dataclass(frozen=True)
class Cylinder:
    """The part of `Sphere`'s interface that bandpowers need, on NumPy arrays.

    θ rises with y and φ with x, whichever way the image runs. That turns or mirrors the sky, which
    changes no spectrum but for the sign of B.

    Parameters
    ----------
    shape
        Of the image, (y, x).
    first, step
        θ of the first row, and the step between rows, in radians.
    ring
        How many pixels would go around the sphere.
    handedness
        As `Maps.handedness`.
    spin_two
        Whether maps are Q and U in the pixel frame, (2, y, x).
    """

    shape: tuple[int, int]
    first: float
    step: float
    ring: int
    handedness: int
    spin_two: bool = False
    on_sphere = True

    @classmethod
    def of(cls, maps: Gridded) -> Self | None:
        """That of an image whose rows are evenly spaced parallels of latitude, and else None."""
        if maps.wcs is None or maps.wcs.wcs.lng != 0:
            return None
        wcs, scale = maps.wcs.wcs, np.radians(maps.wcs.pixel_scale_matrix)
        if wcs.ctype[0][4:8] != "-CAR" or wcs.ctype[0] == "XLON-CAR" or wcs.crval[1] != 0:
            return None
        ring, step = 2 * math.pi / abs(scale[0, 0] or math.inf), abs(scale[1, 1])
        if scale[0, 1] or scale[1, 0] or abs(ring - round(ring)) > 100 * TOLERANCE:
            return None
        first = math.pi / 2 + (1 - wcs.crpix[1]) * step
        beyond = max(-first, first + (maps.shape[0] - 1) * step - math.pi)
        if beyond > TOLERANCE * step or maps.shape[1] > round(ring) + 1:
            return None
        return cls(maps.shape, float(first), float(step), round(ring), maps.handedness)

    @property
    def lmax(self) -> int:
        """Just under the Nyquist multipole."""
        return min(round(math.pi / self.step), self.ring // 2) - 1

    @property
    def ell_per_k(self) -> float:
        """The inverse of the side of a pixel on the equator, in radians."""
        return 1 / math.sqrt(self.step * 2 * math.pi / self.ring)

    @property
    def is_whole(self) -> bool:
        """Whether the image has no edge."""
        return self.shape[1] >= self.ring and not self.beside_rows().size

    @cached_property
    def tables(self) -> Sphere:
        """A sphere with the same modes."""
        return Sphere(1, self.lmax)

    @property
    def count(self) -> np.ndarray:
        return self.tables.count

    def multipoles(self) -> torch.Tensor:
        return self.tables.multipoles()

    @cached_property
    def theta(self) -> np.ndarray:
        """Of each row."""
        return (self.first + self.step * np.arange(self.shape[0])).clip(0, math.pi)

    @cached_property
    def areas(self) -> np.ndarray:
        """The weight of a pixel of each row in an integral, (y, 1), in steradians.

        Where the rows are among those of Clenshaw and Curtis's rule or Fejér's, it is that rule's,
        which is also right at the poles.
        """
        intervals = math.pi / self.step
        for rule, extra, offset in (("CC", 1, 0.0), ("F1", 0, 0.5)):
            places = np.array([intervals, *(self.theta / self.step - offset)])
            if np.abs(places - places.round()).max() < 10 * TOLERANCE:
                weights = ducc0.sht.get_gridweights(rule, round(intervals) + extra)
                return weights[places[1:].round().astype(int), None] / self.ring
        return np.sin(self.theta)[:, None] / self.ell_per_k**2

    @cached_property
    def rings(self) -> dict[str, Any]:
        """The keywords of ducc0's transforms of `on_rings`."""
        rows = self.shape[0]
        return {
            "theta": self.theta,
            "nphi": np.full(rows, self.ring, np.uint64),
            "phi0": np.zeros(rows),
            "ringstart": np.arange(rows, dtype=np.uint64) * np.uint64(self.ring),
        }

    def beside_rows(self) -> np.ndarray:
        """θ of the rows just beyond the first and the last, where those are not past a pole."""
        beside = self.theta[[0, -1]] + [-self.step, self.step]
        return beside[
            (beside > -TOLERANCE * self.step) & (beside < math.pi + TOLERANCE * self.step)
        ]

    def points(self, theta: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Unit vectors (..., 3)."""
        return np.moveaxis(
            unit_vectors(columns * 2 * math.pi / self.ring, math.pi / 2 - theta), 0, -1
        )

    def on_rings(self, maps: np.ndarray) -> np.ndarray:
        """Maps (..., y, x) as (..., pixel of whole rings), which are 0 beyond the image."""
        rings = np.zeros((*maps.shape[:-1], self.ring), maps.dtype)
        rings[..., : self.shape[1]] = maps[..., : self.ring]
        return rings.reshape(*maps.shape[:-2], -1)

    def on_image(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `on_rings`. A last column that repeats the first is filled too."""
        rings = values.reshape(*values.shape[:-1], -1, self.ring)
        return rings[..., np.arange(self.shape[1]) % self.ring]

    def to_modes(self, maps: np.ndarray) -> np.ndarray:
        """The harmonics of one map, or of Q and U."""
        values = self.on_rings(self._from_pixel_frame(maps) * self.areas)
        alm = ducc0.sht.adjoint_synthesis(map=np.atleast_2d(values), **self._settings())
        return alm if self.spin_two else alm[0]

    def to_pixels(self, modes: np.ndarray) -> np.ndarray:
        """The inverse of `to_modes`."""
        maps = self.on_image(ducc0.sht.synthesis(alm=np.atleast_2d(modes), **self._settings()))
        return self._from_pixel_frame(maps if self.spin_two else maps[0])

    def _from_pixel_frame(self, maps: np.ndarray) -> np.ndarray:
        """Angles run from θ to φ, which is from y to x. So Q changes sign, both ways."""
        return np.array([-maps[0], maps[1]]) if self.spin_two else maps

    def _settings(self) -> dict[str, Any]:
        threads = torch.get_num_threads()
        return {"spin": 2 * self.spin_two, "lmax": self.lmax, "nthreads": threads, **self.rings}
