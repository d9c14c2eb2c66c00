"""How binned pseudo-spectra respond to the sky's spectra, and the inverse of that."""

from dataclasses import dataclass
from itertools import product

import numpy as np

Pair = tuple[int, int]
"""The places of two fields."""


def matrix_name(first: str, second: str) -> str:
    """The coupling of two kinds of field, each "scalar", "spin" or "pure".

    Pure B is a weighted scalar, Σ N_ℓ B_ℓm Y_ℓm, whose modes are then divided by N_ℓ. So it couples
    as a scalar does, times N_ℓ′ / N_ℓ. The name ends with the power of that factor.
    """
    spins = [first, second].count("spin")
    return ("00", "02", "++")[spins] + str([first, second].count("pure"))


def matrix_names(kinds: tuple[str, ...]) -> list[str]:
    """Those that some kinds of field need. "--0" takes E to B and B to E."""
    names = {matrix_name(*pair) for pair in product(kinds, kinds)}
    return sorted(names | ({"--0"} if "spin" in kinds else set()))


@dataclass(frozen=True, eq=False)
class Coupling:
    """The response of each bin to each multipole of the sky.

    Attributes
    ----------
    kinds
        Of each field. E and B are the last two, if they come from Q and U.
    multipoles
        The ℓ of each shell of the sky.
    bins
        The bin of each shell in the model of the sky, whose D_ℓ is constant in a bin; −1 for none.
    wanted
        The bins that were asked for. The others are guards.
    matrices
        By name, the binned pseudo-D_ℓ per unit of true D_ℓ, (bin, shell).
    transfer
        The beams times the pixel window, (band, field, shell).
    """

    kinds: tuple[str, ...]
    multipoles: np.ndarray
    bins: np.ndarray
    wanted: np.ndarray
    matrices: dict[str, np.ndarray]
    transfer: np.ndarray

    def group(self, pair: Pair) -> list[Pair]:
        """A spectrum, and any other that the weights mix into it: EE and BB, or EB and BE."""
        if {self.kinds[field] for field in pair} != {"spin"}:
            return [pair]
        e_plus_b = 2 * len(self.kinds) - 3
        return [pair, (e_plus_b - pair[0], e_plus_b - pair[1])]

    def inverse(self, pair: Pair) -> np.ndarray:
        """From the pseudo-spectra of a pair's `group` to its bandpowers.

        It has axes (band, band, wanted bin, spectrum × bin).
        """
        group = self.group(pair)
        steps = np.equal.outer(self.bins, np.arange(self.bins.max() + 1)).astype(float)
        rows = []
        for band in range(len(self.transfer)):
            blocks = [[self._response(a, b, band) @ steps for b in group] for a in group]
            rows.append(np.linalg.inv(np.block(blocks))[:, self.wanted])
        return np.array(rows)

    def windows(self, pair: Pair) -> np.ndarray:
        """The response of a pair's bandpowers to its own D_ℓ, (band, band, wanted bin, shell)."""
        rows = []
        for band, inverse in enumerate(self.inverse(pair)):
            responses = [self._response(seen, pair, band) for seen in self.group(pair)]
            rows.append(inverse @ np.concatenate(responses, 1))
        return np.array(rows)

    def of_noise(self, field: int, spectra: np.ndarray) -> np.ndarray:
        """The auto bandpowers (band, wanted bin) of even noise, which no beam has smoothed.

        `spectra` is its D_ℓ, (band, shell), in E as in B.
        """
        kind = self.kinds[field]
        matrix = self.matrices[matrix_name(kind, kind)]
        if kind == "spin":
            matrix = matrix + self.matrices["--0"]
        pseudo = np.tile(spectra @ matrix.T, len(self.group((field, field))))
        return np.einsum("iibc,ic->ib", self.inverse((field, field)), pseudo)

    def _response(self, seen: Pair, true: Pair, band: int) -> np.ndarray:
        """Of one pseudo-spectrum to one true spectrum of a band with each, (band, bin, shell)."""
        first, second = (self.kinds[field] for field in seen)
        if seen == true:
            matrix = self.matrices[matrix_name(first, second)]
        elif first == second == "spin":
            matrix = self.matrices["--0"] * (1 if seen[0] == seen[1] else -1)
        else:
            matrix = np.zeros_like(self.matrices["--0"])
        return matrix * (self.transfer[band, true[0]] * self.transfer[:, true[1]])[:, None]
