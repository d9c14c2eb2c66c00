"""The power spectrum of the noise in maps."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dustgen.errors import DustgenError

SIGMA_PER_FWHM = 1 / math.sqrt(8 * math.log(2))


def gaussian_beam(fwhm: Any, ell: np.ndarray, spin: Any = 0, on_sphere: bool = True) -> np.ndarray:
    """b_ℓ = exp(−(ℓ(ℓ + 1) − spin²) σ² / 2), or exp(−ℓ² σ² / 2) on a plane.

    The FWHM is in arcmin. It broadcasts with the multipoles and the spin.
    """
    sigma = np.radians(fwhm / 60) * SIGMA_PER_FWHM
    laplacian = np.maximum(ell * (ell + 1) - spin**2, 0) if on_sphere else ell**2
    return np.exp(-0.5 * laplacian * sigma**2)


@dataclass(frozen=True, eq=False)
class Noise:
    """Gaussian noise that is independent between bands and fields, with the spectrum

        N_ℓ = rms² Ω (1 + (ℓ / knee)^slope) exp(−ℓ(ℓ + 1) smoothing² / (8 ln 2)),

    where Ω is the solid angle of a pixel, and a flat map has ℓ² for ℓ(ℓ + 1). On the sphere the 1/f
    part starts at ℓ = 2. Each parameter is a number, one per band, or an array (band, field).
    In `Maps.noise` all four have axes (band, field). The noise of an uneven survey is `depth`
    times noise with this spectrum.

    Parameters
    ----------
    rms
        Of the white part in one pixel, before any smoothing, in the unit of the maps.
    knee, slope
        Of the 1/f part. With a knee of 0 there is none.
    smoothing
        The FWHM in arcmin of the Gaussian by which the maps were smoothed after they were observed.
    depth
        The rms in each pixel over `rms`, (y, x), which goes as 1 / √hits and is NaN where nothing
        was observed; or None for even noise. It is taken to vary little across any smoothing.
    """

    rms: Any
    knee: Any = 0.0
    slope: Any = -2.0
    smoothing: Any = 0.0
    depth: np.ndarray | None = None

    def for_channels(self, bands: int, count: int) -> Self:
        """The same noise, checked, with each parameter as an array (band, field).

        Parameters
        ----------
        bands, count
            The numbers of bands and of fields.

        Returns
        -------
        Noise
        """
        tables = {}
        for name, given in self._parameters().items():
            try:
                values = np.asarray(given, float)
                if values.ndim == 1 and len(values) == bands:
                    values = values[:, None]
                elif values.ndim == 1 and bands > 1 and len(values) > 1:
                    raise ValueError
                tables[name] = np.broadcast_to(values, (bands, count)).copy()
            except (TypeError, ValueError):
                shown = f"of shape {given.shape}" if getattr(given, "ndim", 0) else repr(given)
                raise DustgenError(
                    f"the noise's {name} is {shown}, for {bands} bands of {count} fields: "
                    "give one number, one per band, or one per band and field"
                ) from None
        noise = replace(self, **tables)
        finite = all(np.isfinite(table).all() for table in tables.values())
        signs = (noise.rms > 0) & (noise.knee >= 0) & (noise.slope <= 0) & (noise.smoothing >= 0)
        if not (finite and signs.all()):
            raise DustgenError(
                "the noise needs a positive rms, a knee and a smoothing of 0 or more, "
                "and a slope of 0 or less"
            )
        return noise

    @property
    def is_white(self) -> bool:
        """Whether the noise is independent between pixels."""
        return not (np.any(self.knee) or np.any(self.smoothing))

    def one_over_f(self, ell: ArrayLike) -> np.ndarray:
        """The excess over white noise, 1 + (ℓ / knee)^slope. It is 1 at ℓ = 0.

        Parameters
        ----------
        ell
            Multipoles, of any shape.

        Returns
        -------
        ndarray
            With axes (band, field, *ell.shape).
        """
        ell = np.asarray(ell, float)
        knee, slope = (_beside(values, ell) for values in (self.knee, self.slope))
        has_excess = (ell > 0) & (knee > 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            return 1 + np.where(has_excess, (ell / knee) ** slope, 0)

    def transfer(self, ell: ArrayLike, on_sphere: bool = False) -> np.ndarray:
        """The transfer function b_ℓ of the smoothing.

        Parameters
        ----------
        ell
            Multipoles, of any shape.
        on_sphere
            Whether the beam has ℓ(ℓ + 1), as on the sphere, or ℓ².

        Returns
        -------
        ndarray
            With axes (band, field, *ell.shape).
        """
        ell = np.asarray(ell, float)
        return gaussian_beam(_beside(self.smoothing, ell), ell, on_sphere=on_sphere)

    def relative_power(self, ell: ArrayLike, on_sphere: bool = False) -> np.ndarray:
        """N_ℓ / (rms² Ω), which is 1 for white noise.

        Parameters
        ----------
        ell
            Multipoles, of any shape.
        on_sphere
            Whether the beam has ℓ(ℓ + 1), as on the sphere, or ℓ².

        Returns
        -------
        ndarray
            With axes (band, field, *ell.shape).
        """
        ell = np.asarray(ell, float)
        # Q and U have no dipole, whose 1/f noise would be most of their variance.
        excess = self.one_over_f(ell * (ell >= 2) if on_sphere else ell)
        return excess * self.transfer(ell, on_sphere) ** 2

    def scaled(self, factors: ArrayLike) -> Self:
        """The noise of the maps once they are multiplied by some factors.

        Parameters
        ----------
        factors
            Broadcast to (band, field).

        Returns
        -------
        Noise
        """
        return replace(self, rms=self.rms * np.abs(factors))

    def smoothed(self, fwhm: ArrayLike) -> Self:
        """The noise of the maps once they are smoothed further.

        Parameters
        ----------
        fwhm
            Of the Gaussians, in arcmin, broadcast to (band, field).

        Returns
        -------
        Noise
        """
        return replace(self, smoothing=np.hypot(self.smoothing, fwhm))

    def zoomed(self, factor: float) -> Self:
        """The noise of the same maps once their pixels are said to have another size.

        It is as correlated between pixels as it was, so its angular scales follow theirs.

        Parameters
        ----------
        factor
            The new side of a pixel over the old.

        Returns
        -------
        Noise
        """
        return replace(self, knee=self.knee / factor, smoothing=self.smoothing * factor)

    def selected(self, bands: ArrayLike, chosen_fields: ArrayLike) -> Self:
        """The noise of some of the maps.

        Parameters
        ----------
        bands, chosen_fields
            Their indices.

        Returns
        -------
        Noise
        """
        index = np.ix_(np.asarray(bands), np.asarray(chosen_fields))
        return replace(self, **{name: table[index] for name, table in self._parameters().items()})

    def to_record(self) -> dict[str, Any]:
        """All but the `depth` as plain data, for JSON. `Noise(**record)` is its inverse."""
        return {name: np.asarray(table).tolist() for name, table in self._parameters().items()}

    def _parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("rms", "knee", "slope", "smoothing")}


def _beside(table: ArrayLike, ell: np.ndarray) -> np.ndarray:
    """A parameter, with axes added to broadcast against `ell`."""
    return np.asarray(table, float)[(..., *[None] * ell.ndim)]
