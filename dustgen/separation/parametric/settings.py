"""The options of the parametric method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dustgen.errors import DustgenError, whole_number
from dustgen.maps import Maps
from dustgen.maps.core import real_values
from dustgen.maps.units import listed
from dustgen.separation.channels import Channels
from dustgen.separation.model_settings import SkyModelSettings, pair
from dustgen.separation.other_grids import nearest_values
from dustgen.separation.parametric.posterior import Prior
from dustgen.separation.problem import CURVATURE, INDEX, IndexLimit, Problem

MOST_CHAINS, MOST_DRAWS = 64, 100_000
MOST_KEPT = 1_000_000
"""The most chains times draws."""


@dataclass(frozen=True)
class ParametricSettings(SkyModelSettings):
    """The options of the parametric method, besides those of the sky model.

    Parameters
    ----------
    shared
        Spectral parameters with one value in each region.
    regions
        The side of square tiles in pixels, or a map of labels. By default the map is one region.
    by_scale
        Whether each scale is weighted by its own noise. If not, the fit is the plain χ² of pixels.
    positive
        Whether foregrounds are positive in intensity.
    index_limit
        The range of the mean synchrotron index from its pivot to 500 GHz, if its curvature is free.
    posterior
        Whether to give the posterior's mean and standard deviation in place of the best fit.
    prior
        "jeffreys" or "flat": the prior on spectral parameters, for the posterior.
    chains, draws
        The number of Markov chains, and of the draws kept from each.
    keep_samples
        Whether to return the draws. By default they are returned for small maps.
    """

    task = "parametric"

    shared: Sequence[str] = ()
    regions: Any = None
    by_scale: bool = True
    positive: bool = True
    index_limit: Sequence[float] | None = (-4.0, -2.0)
    posterior: bool = False
    prior: Prior = "jeffreys"
    chains: int = 4
    draws: int = 500
    keep_samples: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep("shared", listed(self.shared))
        if self.regions is not None and not self.shared:
            raise DustgenError(
                "regions were given but nothing to share in them: "
                "name spectral parameters with --shared"
            )
        self._check_sampling()

    @property
    def is_random(self) -> bool:
        """Whether the result depends on the seed."""
        return self.posterior

    def _check_sampling(self) -> None:
        if self.prior not in ("jeffreys", "flat"):
            raise DustgenError(
                f"unknown prior {self.prior!r}: use jeffreys or flat, "
                "and `priors` for Gaussian ones"
            )
        whole_number("the number of chains", self.chains, 1, MOST_CHAINS)
        whole_number("the number of draws", self.draws, 1, MOST_DRAWS)
        whole_number("chains × draws", self.chains * self.draws, 1, MOST_KEPT)
        if self.posterior and (self.chains < 2 or self.draws < 100):
            raise DustgenError(
                f"{self.chains} chains of {self.draws} draws cannot show convergence: "
                "use at least 2 of 100"
            )

    def limited_problems(self, data: Channels) -> list[tuple[list[int], Problem]]:
        """Each group of fields and its problem, with the limit on the synchrotron spectrum."""
        groups = self.problems(data, self.shared, self.positive)
        return [(fields, self._limited(problem)) for fields, problem in groups]

    def _limited(self, problem: Problem) -> Problem:
        """The problem with the joint limit on index and curvature, if the curvature is free."""
        model = problem.model
        if not self.index_limit or CURVATURE not in model.free:
            return problem
        nu0 = next(part.nu0 for part in model.components if part.name == "synchrotron")
        limit = IndexLimit(*pair(self.index_limit, "index_limit", "lower, upper"), nu0 or 0.0)
        only_index_is_shared = INDEX in self.shared and CURVATURE not in self.shared
        if INDEX in problem.fixed or only_index_is_shared or limit.lever <= 0:
            raise DustgenError(
                "the limit on index and curvature needs a pivot below 500 GHz, and an index that "
                "is one number or varies wherever the curvature does: change those, or set "
                "index_limit=[]"
            )
        beta, curvature = model.parameters[INDEX], model.parameters[CURVATURE]
        if beta.free:
            # An index that no curvature allows is out of bounds.
            lower = max(beta.lower, limit.lower - limit.lever * curvature.upper)
            upper = min(beta.upper, limit.upper - limit.lever * curvature.lower)
            model = model.with_parameter(INDEX, lower=lower, upper=upper)
            return replace(problem, model=model, limit=limit)
        # At a fixed index, the limit is a pair of bounds on the curvature.
        lower = max(curvature.lower, (limit.lower - beta.value) / limit.lever)
        upper = min(curvature.upper, (limit.upper - beta.value) / limit.lever)
        return replace(problem, model=model.with_parameter(CURVATURE, lower=lower, upper=upper))


def region_labels(regions: Any, maps: Maps) -> np.ndarray:
    """A label for each pixel, flattened; NaN where a map of labels has none."""
    if regions is None:
        return np.zeros(maps.shape).ravel()
    if isinstance(regions, int | np.integer):
        return _tiles(int(regions), maps)
    if isinstance(regions, str):
        raise DustgenError(
            f"regions is {regions!r}: give a tile's side, or a file of labels with --regions FILE"
        )
    labels = nearest_values(regions, maps) if isinstance(regions, Maps) else real_values(regions)
    if labels.squeeze().shape != np.empty(maps.shape, bool).squeeze().shape:
        raise DustgenError(
            f"the regions have shape {labels.shape}: "
            f"give a map of labels of {maps.shape}, or a tile's side"
        )
    return labels.ravel()


def _tiles(side: int, maps: Maps) -> np.ndarray:
    """Labels for squares of `side` pixels, or for the HEALPix pixels that are so much wider."""
    if side < 1 or (maps.healpix and (side & (side - 1) or side > maps.healpix.nside)):
        raise DustgenError(
            f"regions is {side}: give a side of 1 pixel or more; "
            "on HEALPix, a power of 2 up to nside"
        )
    if maps.healpix:
        from astropy_healpix import HEALPix

        return HEALPix(maps.healpix.nside).ring_to_nested(np.arange(maps.healpix.pixels)) // side**2
    y, x = np.indices(maps.shape) // side
    return (y * maps.shape[1] + x).ravel()
