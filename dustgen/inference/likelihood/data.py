"""The BB bandpowers that are fitted: in µK_CMB², in the chosen bins, as vectors over band pairs."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps import units
from dustgen.sky.bands import Band, as_bands, conversion
from dustgen.sky.instruments import Instrument
from dustgen.stats.bandpowers import Bandpowers, grids
from dustgen.stats.bandpowers.result import NO_BEAM

GROUND_LMIN, SATELLITE_SKY = 30.0, 0.3
"""By default, a survey of less than this share of the sky is fitted from this multipole."""
NEGLIGIBLE = 0.01
"""A pixel window that takes less than this share of the power in every bin need not be known."""


@cache
def pairs(bands: int) -> tuple[np.ndarray, np.ndarray]:
    """The first and the second band of each spectrum."""
    first, second = np.triu_indices(bands)
    return first, second


def as_vectors(matrices: np.ndarray) -> np.ndarray:
    """(..., pair) from symmetric matrices (..., band, band)."""
    return matrices[..., *pairs(matrices.shape[-1])]


def as_matrices(vectors: np.ndarray) -> np.ndarray:
    """The inverse of `as_vectors`."""
    bands = int(np.sqrt(2 * vectors.shape[-1]))
    places = np.empty((bands, bands), int)
    places[pairs(bands)] = places[pairs(bands)[::-1]] = np.arange(vectors.shape[-1])
    return vectors[..., places]


@dataclass(frozen=True, eq=False)
class Selection:
    """Some bins of measured bandpowers, with what it takes to model them.

    Attributes
    ----------
    bins
        Consecutive ones.
    to_cmb
        The factor from the unit of the maps to µK_CMB, for each band.
    """

    powers: Bandpowers
    bins: slice
    bands: tuple[Band, ...]
    to_cmb: np.ndarray

    @classmethod
    def of(cls, powers: Bandpowers, lmin: float | None, lmax: float) -> "Selection":
        if "B" not in powers.names:
            raise DustgenError("the spectra have no BB: measure them on maps of Q and U")
        unit = powers.units[powers.names.index("B")]
        if not powers.freqs or not unit:
            raise DustgenError(
                "the maps stated no frequencies or no unit: measure them with --freqs and --unit"
            )
        bands = as_bands(
            powers.instrument and Instrument.from_record(powers.instrument) or powers.freqs
        )
        # A bandpass applies to the unit in which a map was calibrated.
        to_cmb = [
            units.conversion(unit, own, freq) * conversion([band], own, "uK_CMB")[0]
            for band, freq, own in zip(
                bands, powers.freqs, powers.provenance["calibrated_units"], strict=True
            )
        ]
        if lmin is None:
            lmin = GROUND_LMIN * (powers.sky_fraction < SATELLITE_SKY)
        chosen = np.flatnonzero((powers.edges[:-1] >= lmin) & (powers.edges[1:] <= lmax))
        if len(chosen) < 2:
            raise DustgenError(
                f"{len(chosen)} of the bins from ℓ = {powers.edges[0]:g} to {powers.edges[-1]:g} "
                f"lie within {lmin:g} to {lmax:g}, and r needs two or more: change --lmin or --lmax"
            )
        return cls(powers, slice(chosen[0], chosen[-1] + 1), bands, np.array(to_cmb, float))

    def check_smoothing(self) -> None:
        """Refuse unknown beams and pixel windows, which would bias r and leave χ² good."""
        powers = self.powers
        if NO_BEAM in powers.notes:
            raise DustgenError(
                f"{NO_BEAM}, and r depends on it: measure the spectra with --beam (0 for none) "
                "or --instrument"
            )
        if powers.provenance["pixel_window"] is not None:
            return
        ell = np.arange(int(self.ell[-1]) + 1)
        window = grids.pixel_window(powers.geometry, powers.weights, ell)
        loss = 1 - window[min(ell[-1], len(window) - 1)] ** 2
        if loss > NEGLIGIBLE:
            raise DustgenError(
                "the maps do not say whether they are averages over their pixels, which would take "
                f"{loss:.0%} of the power at ℓ = {ell[-1]}. Measure the spectra with "
                "--pixel-window for a survey's maps, or --no-pixel-window for those of healpy's "
                "synfast or PySM"
            )

    @property
    def ell(self) -> np.ndarray:
        return self.powers.ell[self.bins]

    @property
    def edges(self) -> np.ndarray:
        return self.powers.edges[self.bins.start : self.bins.stop + 1]

    @cached_property
    def windows(self) -> np.ndarray:
        """(bin, pair, multipole)."""
        windows = self.powers.windows("BB")[*pairs(len(self.bands))]
        return np.ascontiguousarray(windows[:, self.bins].swapaxes(0, 1))

    def vectors(self, spectra: np.ndarray) -> np.ndarray:
        """(..., bin, pair) in µK_CMB², from spectra (..., band, band, bin) in the maps' unit."""
        matrices = np.moveaxis(spectra[..., self.bins], -1, -3)
        return as_vectors(matrices * np.outer(self.to_cmb, self.to_cmb))
