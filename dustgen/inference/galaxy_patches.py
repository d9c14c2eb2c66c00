"""Stored realisations of the Galaxy on a flat patch, as the dust of a simulator."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dustgen.errors import DustgenError, whole_number
from dustgen.galaxy import PARAMETERS, Galaxy
from dustgen.galaxy.dust_sky import PIVOT
from dustgen.galaxy.foregrounds import StoredGalaxy, dust_on_grid
from dustgen.galaxy.galaxy import sky_grid
from dustgen.io.output import PathLike
from dustgen.maps import Maps
from dustgen.maps.base import check_memory
from dustgen.runtime import Progress, computation, part_of, pick_seed

BICEP_FIELD = (316.0, -58.0, 20.0)
"""Galactic longitude, latitude and size in degrees."""
MOST_CACHED = 2**28
"""Bytes of patches that are kept."""


class GalaxyPatches:
    """Realisations of a `Galaxy`, drawn once, and laid on a flat patch under any parameters.

    Parameters
    ----------
    galaxy
        Its parameters hold wherever the simulator sets no others.
    patch
        LON,LAT,SIZE in degrees, and optionally G, C or E. By default 20° of BICEP/Keck's field.
    nside
        The resolution.
    n, seed, start
        They are skies `start` to `start + n` of the seed, as `Galaxy.sample` draws them.
    store
        A folder. Realisations that are there are used, and new ones are kept there.
    progress
        Called with the work done and the total.

    Attributes
    ----------
    realisations
        Each a `dustgen.galaxy.Realisation`.
    maps
        The first one's I, Q and U in µK_RJ at 353 GHz.
    """

    @computation()
    def __init__(
        self,
        galaxy: Galaxy,
        patch: Any = BICEP_FIELD,
        *,
        nside: int = 128,
        n: int = 16,
        seed: int = 0,
        start: int = 0,
        store: PathLike | None = None,
        progress: Progress | None = None,
    ) -> None:
        n, start = whole_number("n", n, 1), whole_number("start", start, 0)
        self.galaxy, self._grid = galaxy, sky_grid(nside, None, None, patch or BICEP_FIELD)
        check_memory((n, 3, 4 * nside**2), 8, "give a smaller n or nside")
        stored, seed = StoredGalaxy(galaxy, store), pick_seed(seed)
        self.realisations = [
            stored.realisation_on(self._grid, (seed, start + done), part_of(progress, done, n))
            for done in range(n)
        ]
        self._cache: dict[tuple[Any, ...], np.ndarray] = {}
        self._description = Maps(np.ones((3, 1, 1)), fields="IQU", freqs=PIVOT, unit="uK_RJ")
        # `placed` turns Q and U to the pixel frame, which these are in already.
        stokes = self.at([0], [{}])[0].numpy()
        self.maps = self._grid.placed(stokes.copy(), self._description).replace(data=stokes)

    def __len__(self) -> int:
        return len(self.realisations)

    def check(self, values: Mapping[str, float]) -> None:
        """Refuse parameters of a simulator that the Galaxy does not allow."""
        for name in ("beta", "temperature"):
            if f"dust.{name}" in values:
                raise DustgenError(f"the Galaxy has its own dust.{name}: call it {name}")
        self.galaxy.replace(**{name: values[name] for name in values.keys() & PARAMETERS})

    def at(
        self, indices: Iterable[int], changes: Iterable[Mapping[str, float]]
    ) -> tuple[Tensor, Tensor]:
        """Some realisations, each under its own changes to the Galaxy's parameters.

        Returns
        -------
        dust : Tensor
            (n, 1, IQU, y, x) in µK_RJ at 353 GHz.
        spectral : Tensor
            β, T and the β of polarisation, (n, 3, y, x).
        """
        skies = []
        for index, changed in zip(indices, changes, strict=True):
            # These two act on the finished maps, so that they cost no transform.
            settings = self.galaxy.replace(**changed).settings
            sky = self._sky(index, {**changed, "amplitude": 1.0, "beta": self.galaxy.settings.beta})
            sky[:3] *= settings.amplitude
            sky[[3, 5]] += settings.beta - self.galaxy.settings.beta
            skies.append(torch.from_numpy(sky))
        stack = torch.stack(skies)
        return stack[:, None, :3], stack[:, 3:]

    def _sky(self, index: int, changes: dict[str, float]) -> np.ndarray:
        """A copy of I, Q, U, β, T and the polarised β, (6, y, x)."""
        galaxy, grid = self.galaxy.replace(**changes), self._grid
        key = (index, *(getattr(galaxy.settings, name) for name in PARAMETERS))
        if key not in self._cache:
            dust = dust_on_grid(galaxy, self.realisations[index], grid)
            stokes = grid.placed(dust.stokes.reshape(1, 1, 3, *grid.kept.shape), self._description)
            polarised = dust.beta if dust.beta_polarised is None else dust.beta_polarised
            spectral = np.stack([dust.beta, dust.temperature, polarised])
            sky = np.concatenate([stokes.data[0, 0], spectral.reshape(3, *grid.kept.shape)])
            if len(self._cache) * sky.nbytes > MOST_CACHED:
                self._cache.clear()
            self._cache[key] = sky.astype(np.float32)
        return self._cache[key].copy()

    def __getstate__(self) -> dict[str, Any]:
        """The cache is not sent to workers."""
        return vars(self) | {"_cache": {}}
