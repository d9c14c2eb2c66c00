"""Counts on and off a source."""

import copy
import math
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps.base import check_memory
from dustgen.maps.core import real_values
from dustgen.maps.units import carried_unit
from dustgen.runtime import computation, pick_seed
from dustgen.separation.counts.goodness import merged_groups
from dustgen.separation.counts.models import RateModel

MOST_COUNTS = 2**53
"""Beyond this, a float cannot hold every whole number."""


class Spectrum:
    """Counts in bins, with or without a measurement of the background.

    Parameters
    ----------
    counts
        On the source. A map is taken pixel by pixel. A bin that is masked, here or in any other
        argument, is left out.
    edges
        Of the bins, in energy; by default the bins are only numbered. If they are a Quantity, its
        unit is that of every energy in a fit.
    background
        Counts off the source, or an estimate of them: one value, or one for each bin.
    background_error
        The Gaussian error of that estimate. Without it, `background` is whole counts.
    exposure, background_exposure
        What turns rates into counts on and off the source: one value, or one for each bin. By
        default they are equal. An empty bin with an exposure of 0 is left out.

    Attributes
    ----------
    shape
        That of the counts as they were given. All other attributes are flat.
    groups
        For each bin, the index of the merged bin that it is fitted in.
    used
        Whether each bin enters a fit.
    energy_unit
        That of the edges, or None.
    """

    def __init__(
        self,
        counts: ArrayLike,
        edges: ArrayLike | None = None,
        *,
        background: ArrayLike | None = None,
        background_error: ArrayLike | None = None,
        exposure: ArrayLike = 1.0,
        background_exposure: ArrayLike | None = None,
    ) -> None:
        self.counts = _column("counts", counts, None, "whole")
        self.shape = tuple(np.shape(counts))
        size = len(self.counts)
        self.edges = np.arange(size + 1.0) if edges is None else _column("edges", edges, size + 1)
        self.energy_unit = carried_unit(edges)
        if _mask(edges).any():
            raise DustgenError("some edges are masked: give them all, and mask the counts")
        if not (np.diff(self.edges) > 0).all():
            raise DustgenError(
                "the edges of the bins do not increase: give them in order, each once"
            )
        if background is None and background_error is not None:
            raise DustgenError("there is a background_error but no background: give both")
        if background_exposure is None:
            background_exposure = exposure

        self.used = np.ones(size, bool)
        self.groups = np.arange(size)
        self._leave_out(_mask(counts))
        kind = "whole" if background_error is None else "any"
        self.background = self._per_bin("background", background, kind)
        self.background_error = self._per_bin("background_error", background_error)
        self.exposure = self._per_bin("exposure", exposure)
        self.background_exposure = self._per_bin(
            "background_exposure", background_exposure, unit=carried_unit(exposure)
        )
        self._leave_out_unexposed("exposure", self.exposure, self.counts)
        if self.background is not None:
            self._leave_out_unexposed(
                "background_exposure", self.background_exposure, self.background
            )

    def without(self, *masks: np.ndarray) -> Self:
        """Leave out some bins.

        Parameters
        ----------
        *masks
            Each is True for the bins to leave out, and is flat or has the shape of the counts.

        Returns
        -------
        Spectrum
            A copy.
        """
        other = copy.copy(self)
        for mask in masks:
            self._check_shape("a template or mask", mask.shape)
            other._leave_out(mask.ravel())
        return other

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """A transposed map has the right number of values, in the wrong order."""
        given = [length for length in shape if length > 1]
        wanted = [length for length in self.shape if length > 1]
        are_maps = len(given) > 1 and len(wanted) > 1
        if math.prod(shape) != len(self.counts) or (are_maps and given != wanted):
            raise DustgenError(
                f"{name} has the shape {shape} and the counts {self.shape}: they must be equal"
            )

    def _per_bin(
        self, name: str, values: Any, kind: str = "not negative", unit: str | None = None
    ) -> Any:
        """One checked value for each bin, from one for all or one each. Masked ones drop out."""
        if values is None:
            return None
        column = _column(name, values, None, kind, unit)
        if np.ndim(values):
            self._check_shape(name, tuple(np.shape(values)))
        self._leave_out(_mask(values))
        return np.broadcast_to(column, len(self.counts)).copy()

    def _leave_out_unexposed(self, name: str, exposure: np.ndarray, counts: np.ndarray) -> None:
        impossible = self.used & (exposure == 0) & (counts != 0)
        if impossible.any():
            raise DustgenError(
                f"{name}[{impossible.argmax()}] is 0 where there are counts: give a positive "
                "one, or mask the bin"
            )
        self._leave_out(exposure == 0)

    def _leave_out(self, bins: np.ndarray) -> None:
        if not bins.any():
            return
        self.used = self.used & ~bins
        if not self.used.any():
            raise DustgenError("every bin is masked or has no exposure: there is nothing to fit")
        # A group that has lost all its bins joins the one before.
        remains = np.bincount(self.groups, self.used) > 0
        self.groups = (remains.cumsum() - 1).clip(min=0)[self.groups]

    @property
    def lacks_background(self) -> bool:
        """Whether some of the merged bins have counts off the source, and others none."""
        if self.background is None or self.background_error is not None:
            return False
        counts = self.summed(self.background)
        return bool(counts.any() and not counts.all())

    def merged(self, least: float = 1) -> Self:
        """Merge neighbouring bins until each has some background counts, as a profile needs.

        Parameters
        ----------
        least
            The fewest counts off the source in a merged bin.

        Returns
        -------
        Spectrum
            A copy with other `groups`. Models are still integrated over the fine bins.
        """
        counts = np.zeros(1) if self.background is None else self.background * self.used
        if not 0 < least <= counts.sum():
            raise DustgenError(
                f"cannot merge to {least} background counts a bin: {counts.sum():g} in all"
            )
        other = copy.copy(self)
        other.groups = merged_groups(counts, least)
        return other

    def off_source(self) -> "Spectrum":
        """The counts off the source, for a fit of the background alone.

        Returns
        -------
        Spectrum
            With those as its counts, and their exposure.
        """
        if self.background is None or self.background_error is not None:
            raise DustgenError(
                "the spectrum has no counts off the source: give it a background of counts"
            )
        counts = np.ma.array(self.background, mask=~self.used).reshape(self.shape)
        off = Spectrum(counts, self.edges, exposure=self.background_exposure)
        off.energy_unit = self.energy_unit
        return off

    def grouped(self, values: Any) -> Tensor:
        """Sum over the merged bins, leaving out those that are not used.

        Parameters
        ----------
        values
            An array or a tensor (..., bin).

        Returns
        -------
        Tensor
            (..., merged bin).
        """
        values = values.numpy(force=True) if isinstance(values, Tensor) else np.array(values)
        return torch.from_numpy(self.summed(values))

    def summed(self, values: np.ndarray) -> np.ndarray:
        """`grouped`, for NumPy arrays.

        Parameters
        ----------
        values
            (..., bin).

        Returns
        -------
        ndarray
            (..., merged bin).
        """
        if self.groups[-1] + 1 == len(self.groups) and self.used.all():
            return values
        starts = np.flatnonzero(np.diff(self.groups, prepend=-1))
        return np.add.reduceat(np.where(self.used, values, 0), starts, -1)


@computation()
def simulate(
    edges: ArrayLike,
    source: RateModel,
    background: RateModel | None = None,
    *,
    exposure: ArrayLike = 1.0,
    background_exposure: ArrayLike | None = None,
    seed: int | None = None,
) -> Spectrum:
    """Draw Poisson counts on a source and, if there is a background, off it.

    Parameters
    ----------
    edges
        The energies (bin + 1,) of the bins' edges.
    source, background
        Their models, at their present values.
    exposure, background_exposure
        On and off the source: one value, or one for each bin. By default they are equal.
    seed
        By default a fresh one.

    Returns
    -------
    Spectrum
        The counts, with those off the source as its `background`.
    """
    rate = source.rates(edges).numpy()
    sky = np.zeros_like(rate) if background is None else background.rates(edges).numpy()
    spectrum = Spectrum(
        np.zeros_like(rate), edges, exposure=exposure, background_exposure=background_exposure
    )
    expected = np.array([(rate + sky) * spectrum.exposure, sky * spectrum.background_exposure])
    if not ((expected >= 0) & (expected < MOST_COUNTS)).all():
        raise DustgenError(
            f"the models expect {expected.min():.3g} to {expected.max():.3g} counts in a bin: give "
            f"rates and exposures that make 0 to {MOST_COUNTS:.1g}"
        )
    on, off = np.random.default_rng(pick_seed(seed)).poisson(expected).astype(float)
    spectrum.counts = on
    if background is not None:
        spectrum.background = off
        spectrum = spectrum.without(*background.masks, spectrum.background_exposure == 0)
    return spectrum.without(*source.masks)


def _mask(values: Any) -> np.ndarray:
    """Which values are masked, or one False."""
    return np.ma.getmask(values).ravel()


def _column(
    name: str, values: Any, size: int | None, kind: str = "any", unit: str | None = None
) -> np.ndarray:
    """Checked values. A Quantity is converted to `unit`, and a masked value becomes 1."""
    check_memory(getattr(values, "shape", ()), 32, "fit fewer bins")
    try:
        x = real_values(values, unit).astype(float).ravel()
    except DustgenError as error:
        raise DustgenError(f"{name} must be an array of numbers: {error}") from None
    x = np.where(_mask(values), 1.0, x)
    if not len(x) or len(x) != (size or len(x)):
        raise DustgenError(f"{name} has {len(x)} values: expected {size or 'one or more'}")
    good = np.isfinite(x)
    expected = "finite numbers"
    if kind == "not negative":
        good &= x >= 0
        expected = "numbers of 0 or more"
    elif kind == "whole":
        good &= (x >= 0) & (x == x.round())
        expected = "whole counts, 0 or more, not rates or background-subtracted counts"
    if not good.all():
        raise DustgenError(f"{name}[{good.argmin()}] is {x[good.argmin()]:g}: expected {expected}")
    return x
