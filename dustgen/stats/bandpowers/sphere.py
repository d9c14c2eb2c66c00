"""The harmonics of weighted HEALPix or CAR maps, and how the weights couple multipoles."""

import math
from typing import Any

import ducc0
import numpy as np
import torch

from dustgen.maps import Sphere, harmonics
from dustgen.maps.cylinder import Cylinder
from dustgen.stats.bandpowers.grids import pixel_areas

COUPLINGS = {"00": 0, "02": 1, "++": 2, "--": 3}
"""ducc0's number for each kind of coupling matrix."""
NEGLIGIBLE = 1e-9
"""The share of the power of ∇²W that may be left out."""
ALIASED_SHARE, ALIAS_MARGIN = 0.05, 10
"""The transform is refined if rings with this share of W² alias to within this Δℓ of a bin."""


class WeightedSphere:
    """Transforms of maps times weights W, up to ℓ = `lmax`. They must be accurate up to `wanted`.

    Attributes
    ----------
    multipoles
        Of the shells of the sky, which are every ℓ that the grid holds.
    shell, count
        The shell of each mode that is returned, and how many real numbers it stands for.
    """

    def __init__(
        self, grid: Sphere | Cylinder, weights: np.ndarray, lmax: float, wanted: float
    ) -> None:
        self.grid, self.lmax = grid, min(math.ceil(lmax), grid.lmax)
        self.multipoles = ell = np.arange(grid.lmax + 1.0)
        self.shell, self.count = harmonics.multipoles(self.lmax), Sphere(1, self.lmax).count
        if isinstance(grid, Cylinder):
            sphere, self._all_rings, alm = grid.tables, grid.rings, grid.to_modes(weights)[None]
        else:
            sphere, self._all_rings = grid, harmonics.rings(grid.nside)
            alm = harmonics.analysis(weights, grid.nside, grid.lmax)

        power = np.bincount(sphere.shell, sphere.count * np.abs(alm[0]) ** 2)
        beyond = np.cumsum((power * (ell + 1) ** 4)[::-1])[::-1]
        self._spectrum = (power / (2 * ell + 1))[beyond > NEGLIGIBLE * beyond[0]]

        # W, and the conjugates of ðW and ð²W, each times the solid angle of a pixel.
        area = self._on_rings(pixel_areas(grid) * (weights > 0))
        self._weights = area * self._on_rings(weights)
        self._slope = area * self._raised(alm * -np.sqrt(ell * (ell + 1))[sphere.shell], 1).conj()
        self._curvature = area * self._raised(alm * self.raising(ell)[sphere.shell], 2).conj()

        # Rings without weight are left out of every transform.
        used = np.add.reduceat(area, self._all_rings["ringstart"].astype(int)) > 0
        self._rings = {name: values[used] for name, values in self._all_rings.items()}

        # A ring of n pixels confuses ℓ and ℓ′ if their sum exceeds n / sin θ. Near HEALPix's poles
        # that is 4.9 nside, so from ℓ = 1.9 nside the finest E modes would leak into B.
        rings = self._all_rings
        squares = np.add.reduceat(self._weights**2, rings["ringstart"].astype(int))
        aliased = rings["nphi"] < np.sin(rings["theta"]) * (wanted + grid.lmax + ALIAS_MARGIN)
        self._refines = (
            isinstance(grid, Sphere) and squares @ aliased > ALIASED_SHARE * squares.sum()
        )
        self._kept_modes = sphere.shell <= self.lmax

    @staticmethod
    def raising(ell: np.ndarray) -> np.ndarray:
        """N_ℓ = √((ℓ + 2)! / (ℓ − 2)!), by which two derivatives multiply a harmonic."""
        return np.sqrt(((ell - 1) * ell * (ell + 1) * (ell + 2)).clip(0))

    def shares(self) -> np.ndarray:
        """The weight of each shell within a bin. Multipoles count equally, as in NaMaster."""
        return np.ones(len(self.multipoles))

    def derivative_squares(self) -> np.ndarray:
        """W², |ðW|² and |ð²W|², (3, pixel), each times the square of the pixel's area."""
        squares = np.abs([self._weights, self._slope, self._curvature]) ** 2
        if isinstance(self.grid, Cylinder):
            return self.grid.on_image(squares).reshape(3, -1)
        return squares

    def scalar(self, values: np.ndarray) -> np.ndarray:
        """The modes of a map (y, x)."""
        weighted = np.multiply(self._on_rings(values), self._weights, dtype=values.dtype)
        return self._adjoint(weighted[None], spin=0)[0]

    def polarised(self, q: np.ndarray, u: np.ndarray, purify: bool) -> np.ndarray:
        """The modes of E and B, (2, mode). With P = Q + iU, pure B (Smith 2006) is

        B[W P] + 2 B[ðW* P] / √((ℓ − 1)(ℓ + 2)) + B[ð²W* P] / N_ℓ,   of spins 2, 1 and 0.
        """
        p = np.empty(self._weights.size, np.result_type(q, np.complex64))
        p.real, p.imag = self._on_rings(q), self._on_rings(u)
        if isinstance(self.grid, Cylinder):
            p.real *= -1

        def parts(factor: np.ndarray) -> np.ndarray:
            product = np.multiply(p, factor, dtype=p.dtype)
            return product.view(q.dtype).reshape(-1, 2).T

        weighted = parts(self._weights)
        modes = self._refined(weighted) if self._refines else self._adjoint(weighted, spin=2)
        if purify:
            ell = np.arange(self.lmax + 1.0).clip(2)
            # The B of a field is the E of −i times it, which is quicker to find alone.
            first = self._adjoint(parts(-1j * self._slope), spin=1, mode="GRAD_ONLY")[0]
            second = self._adjoint(parts(self._curvature)[1:], spin=0)[0]
            modes[1] += first * (2 / np.sqrt((ell - 1) * (ell + 2)))[self.shell]
            modes[1] += second / self.raising(ell)[self.shell]
        if isinstance(self.grid, Cylinder):
            modes[1] *= -self.grid.handedness
        return modes

    def coupled(self, rows: np.ndarray, kind: str) -> np.ndarray:
        """Σ_ℓ rows_ℓ M_ℓℓ′, (row, ℓ′), for a coupling matrix of Hivon et al. (2002)."""
        matrix = np.empty((1, self.lmax + 1, len(self.multipoles)))
        ducc0.misc.experimental.coupling_matrix_rect(
            self._spectrum[None], [COUPLINGS[kind]], matrix, torch.get_num_threads()
        )
        return rows[:, : self.lmax + 1] @ matrix[0] * (2 * self.multipoles + 1)

    def _refined(self, weighted: np.ndarray) -> np.ndarray:
        """E and B of weighted Q and U, after one Jacobi step over all the grid's multipoles."""
        assert isinstance(self.grid, Sphere)
        nside, highest = self.grid.nside, self.grid.lmax
        first = harmonics.adjoint_synthesis(weighted, nside, highest)
        fitted = harmonics.synthesis(first, nside, highest) * (4 * math.pi / weighted.shape[1])
        correction = harmonics.adjoint_synthesis(weighted - fitted, nside, self.lmax)
        return first[:, self._kept_modes] + correction

    def _on_rings(self, values: np.ndarray) -> np.ndarray:
        return self.grid.on_rings(values) if isinstance(self.grid, Cylinder) else values[0]

    def _raised(self, alm: np.ndarray, spin: int) -> np.ndarray:
        """The complex map of some spin whose E coefficients are `alm`."""
        real, imaginary = ducc0.sht.synthesis(
            alm=alm,
            spin=spin,
            mode="GRAD_ONLY",
            lmax=len(self.multipoles) - 1,
            nthreads=torch.get_num_threads(),
            **self._all_rings,
        )
        return real + 1j * imaginary

    def _adjoint(self, components: np.ndarray, **options: Any) -> np.ndarray:
        threads = torch.get_num_threads()
        return ducc0.sht.adjoint_synthesis(
            map=components, lmax=self.lmax, nthreads=threads, **options, **self._rings
        )
