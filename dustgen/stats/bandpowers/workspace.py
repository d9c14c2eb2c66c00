"""All that one set of weights and bins needs, which then serves any number of maps."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps import Flat
from dustgen.stats.bandpowers.bins import LOWEST, resolution, with_guards
from dustgen.stats.bandpowers.coupling import Coupling, Pair, matrix_names
from dustgen.stats.bandpowers.flat import WeightedPlane
from dustgen.stats.bandpowers.grids import Grid, pixel_areas
from dustgen.stats.bandpowers.sphere import WeightedSphere


class Workspace:
    """The transforms, bins and coupling matrices of some weights.

    Parameters
    ----------
    geometry, weights
        The grid, and the weights (y, x) as they are to be used.
    edges
        Of the bins that are wanted.
    purify
        Whether B is to be pure. Uniform weights mix nothing, and need no purifying.

    Attributes
    ----------
    ell
        The mean multipole of each wanted bin.
    """

    def __init__(
        self, geometry: Grid, weights: np.ndarray, edges: np.ndarray, purify: bool = True
    ) -> None:
        self.geometry, self.weights, self.edges = geometry, weights, edges
        self.purify = bool(purify and np.ptp(weights) > 0)
        self._kept = weights > 0
        self._matrices: dict[str, np.ndarray] = {}

        guarded = with_guards(edges, geometry, resolution(geometry, weights))
        self.transform: WeightedSphere | WeightedPlane
        if isinstance(geometry, Flat):
            self.transform = WeightedPlane(geometry, weights, guarded)
        else:
            self.transform = WeightedSphere(geometry, weights, guarded[-1] - 1, edges[-1])
        ell = self.transform.multipoles
        bins = np.where(ell < LOWEST, -1, np.searchsorted(guarded, ell, "right") - 1)
        self._shares = np.equal.outer(np.arange(len(guarded) - 1), bins) * self.transform.shares()
        self._wanted = np.searchsorted(guarded, edges[:-1])
        for bin_ in np.flatnonzero(~self._shares.any(1)):
            raise DustgenError(
                f"no mode of these maps lies from ℓ = {guarded[bin_]:g} to {guarded[bin_ + 1]:g}: "
                f"give bins at least {resolution(geometry, weights):.0f} wide, from ℓ = 2 or more"
            )
        self._shares /= self._shares.sum(1, keepdims=True)
        self.ell = (self._shares @ ell)[self._wanted]
        # The first and the last bin stand for all the larger and the finer scales of the sky too.
        self._bins = np.where(ell < LOWEST, -1, bins.clip(0, len(guarded) - 2))
        self._per_c_ell = ell * (ell + 1) / (2 * math.pi)

        # The modes in order of their bins, and the square roots of their weights there.
        shell, count = self.transform.shell, self.transform.count
        self._order = np.argsort(bins[shell], kind="stable")
        self._starts = np.searchsorted(bins[shell][self._order], np.arange(len(guarded)))
        share_of_shell = count / np.bincount(shell, count)[shell]
        weight = (self._shares.sum(0) * self._per_c_ell)[shell] * share_of_shell
        self._scale = np.sqrt(weight)[self._order]

    def coupling(self, fields: Sequence[str], transfer: np.ndarray) -> Coupling:
        """That of some fields, with any Q and U last, under beams (band, field, shell)."""
        names = {"Q": "spin", "U": "pure" if self.purify else "spin"}
        kinds = tuple(names.get(field, "scalar") for field in fields)
        matrices = {name: self._matrix(name) for name in matrix_names(kinds)}
        ell = self.transform.multipoles
        return Coupling(kinds, ell, self._bins, self._wanted, matrices, transfer)

    def modes(self, values: np.ndarray, fields: Sequence[str]) -> np.ndarray:
        """The weighted modes (band, field, number) of maps (band, field, y, x), as real numbers."""
        modes = np.empty((*values.shape[:2], len(self._order)), complex)
        scalars = len(fields) - 2 * ("Q" in fields)
        for band, maps in enumerate(values):
            maps = np.where(self._kept, maps, 0)
            # On the sphere Q and U have no mean.
            for one in maps[: scalars if self.geometry.on_sphere else None]:
                self._remove_zero_level(one)
            found = [self.transform.scalar(one) for one in maps[:scalars]]
            if "Q" in fields:
                found.extend(self.transform.polarised(maps[-2], maps[-1], self.purify))
            for field, one in enumerate(found):
                modes[band, field] = one[self._order] * self._scale
        return modes.view(float)

    def pseudo_spectra(self, modes: np.ndarray) -> np.ndarray:
        """The binned pseudo-D_ℓ of some `modes`, (band, field, band, field, bin)."""
        rows = modes.reshape(-1, modes.shape[-1])
        parts = np.split(rows, 2 * self._starts, axis=1)[1:-1]
        products = np.stack([part @ part.T for part in parts], -1)
        return products.reshape(*modes.shape[:2], *modes.shape[:2], -1)

    @cached_property
    def _squares(self) -> np.ndarray:
        squares = self.weights**2 * pixel_areas(self.geometry)
        return squares.ravel() / squares.sum()

    def _remove_zero_level(self, values: np.ndarray) -> None:
        """A mean that exceeds the rms about it is no fluctuation, and would leak into every bin."""
        flat = values.ravel().astype(float)
        mean = self._squares @ flat
        if 2 * mean**2 > self._squares @ flat**2:
            values[self._kept] -= mean

    def _matrix(self, name: str) -> np.ndarray:
        if name not in self._matrices:
            ell = self.transform.multipoles
            factor = self.transform.raising(ell.clip(LOWEST)) ** int(name[2])
            coupled = self.transform.coupled(self._shares * self._per_c_ell / factor, name[:2])
            per_d_ell = (ell >= LOWEST) / self._per_c_ell.clip(1e-30)
            self._matrices[name] = coupled * factor * per_d_ell
        return self._matrices[name]


class Estimator:
    """Bandpowers of maps with some fields and beams, under the weights of a workspace.

    Parameters
    ----------
    workspace
        The weights and the bins.
    fields
        Their names, with any Q and U last.
    transfer
        The beams times the pixel window, (band, field, shell).
    """

    def __init__(self, workspace: Workspace, fields: Sequence[str], transfer: np.ndarray) -> None:
        self.workspace, self.fields = workspace, fields
        self.coupling = workspace.coupling(fields, transfer)
        self._inverses: dict[Pair, np.ndarray] = {}
        for first, second in combinations_with_replacement(range(len(fields)), 2):
            self._inverses[first, second] = self.coupling.inverse((first, second))

    def __call__(self, splits: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
        """The signal and the noise, each (pair of fields, band, band, bin), of one realisation.

        Each split has axes (band, field, y, x). The signal is the mean over pairs of different
        splits, and the noise is the power of their mean less that. One split has no noise apart.
        """
        count, workspace = len(splits), self.workspace
        total, own = np.zeros(()), np.zeros(())
        for split in splits:
            modes = workspace.modes(split, self.fields)
            total = total + modes
            own = own + workspace.pseudo_spectra(modes)
        if count == 1:
            return self.decoupled(own), None
        together = workspace.pseudo_spectra(total)
        signal = (together - own) / (count * (count - 1))
        return self.decoupled(signal), self.decoupled(together / count**2 - signal)

    def decoupled(self, pseudo: np.ndarray) -> np.ndarray:
        """Bandpowers (pair of fields, band, band, bin), from a workspace's `pseudo_spectra`."""
        spectra = []
        for pair, inverse in self._inverses.items():
            seen = [pseudo[:, first, :, second] for first, second in self.coupling.group(pair)]
            spectra.append((inverse @ np.concatenate(seen, -1)[..., None])[..., 0])
        return np.array(spectra)
