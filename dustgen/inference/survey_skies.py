"""The skies of a simulator on the sphere."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dustgen.errors import DustgenError, whole_number
from dustgen.galaxy import PARAMETERS, Galaxy
from dustgen.io.output import PathLike
from dustgen.maps import Maps
from dustgen.runtime import Progress, pick_seed
from dustgen.sky.settings import ObservationSettings
from dustgen.survey import SphereObserver
from dustgen.survey.entry import GALAXY_NAMES, sphere_observer
from dustgen.survey.foregrounds import GalaxyDust

DEFAULT_NSIDE = 128
DEFAULT_POOL = 16


class SurveySkies:
    """Skies on a survey's footprint, as the dust of a simulator.

    Parameters
    ----------
    dust
        A `Galaxy`, whose realisations are drawn once and serve any of its parameters; "gaussian",
        for new Gaussian foregrounds in every simulation; or realisations as HEALPix `Maps`.
    nside, like, hits, hits_frame, bandpasses, pixel_window
        As for `dustgen.observe`, but that the default nside is 128.
    n, seed, start, store, progress
        Which realisations of the Galaxy are drawn, as for `GalaxyPatches`.
    """

    def __init__(
        self,
        dust: Galaxy | Maps | str,
        *,
        nside: int | None = None,
        like: Any = None,
        hits: Any = None,
        hits_frame: str | None = None,
        bandpasses: Any = None,
        pixel_window: bool = True,
        n: int = DEFAULT_POOL,
        seed: int = 0,
        start: int = 0,
        store: PathLike | None = None,
        progress: Progress | None = None,
    ) -> None:
        if nside is None and like is None and not isinstance(dust, Maps):
            nside = DEFAULT_NSIDE
        self.dust, self._seed, self._progress = dust, pick_seed(seed), progress
        self._count = len(dust) if isinstance(dust, Maps) else whole_number("n", n, 1)
        self._start = whole_number("start", start, 0)
        self._options = {"nside": nside, "like": like, "hits": hits, "hits_frame": hits_frame}
        self._options |= {"bandpasses": bandpasses, "pixel_window": pixel_window, "store": store}

    def __len__(self) -> int:
        return self._count

    def observer(
        self,
        instrument: Any,
        components: Sequence[str],
        fields: Sequence[str] | None,
        extremes: Sequence[Mapping[str, float]],
    ) -> SphereObserver:
        """That of a simulator, with realisations drawn, if the `extremes` of its priors suit."""
        options = self._options | {"components": components, "fields": fields, "start": self._start}
        refined = any(self._named(row).get("galaxy.non_gaussianity") for row in extremes)
        settings = ObservationSettings.of(options)
        observer = sphere_observer(self.dust, instrument, settings, self._seed, refined)
        if not observer.template.healpix:
            raise DustgenError("a simulator on the sphere needs HEALPix maps: give nside")
        for row in extremes:
            observer.checked(self._named(row))
        if isinstance(observer.dust, GalaxyDust):
            numbers = range(self._start, self._start + len(self))
            observer.dust.keep(observer.pixels, numbers, self._progress)
        return observer

    def observed(
        self,
        observer: SphereObserver,
        indices: Iterable[int],
        rows: Iterable[Mapping[str, float]],
        key: tuple[int, ...],
    ) -> Tensor:
        """The data, (n, band, field, 1, pixel), of some realisations under their own parameters."""
        skies = [
            observer(self._named(row), self._start + index, (*key, place), truth=False)["data"]
            for place, (index, row) in enumerate(zip(indices, rows, strict=True))
        ]
        return torch.from_numpy(np.stack(skies))

    def _named(self, values: Mapping[str, float]) -> dict[str, float]:
        """Parameters by the observer's names. The Galaxy's may come without "galaxy."."""
        if not isinstance(self.dust, Galaxy):
            return dict(values)
        names = GALAXY_NAMES | {name: f"galaxy.{name}" for name in PARAMETERS}
        named = {names.get(name, name): value for name, value in values.items()}
        if len(named) < len(values):
            raise DustgenError(f"two of {', '.join(values)} are one parameter: keep one of them")
        return named

    def __getstate__(self) -> dict[str, Any]:
        """The callback is not sent to workers."""
        return vars(self) | {"_progress": None}
