"""Skies of the Galaxy with their synchrotron, and from realisations that are kept on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dustgen.errors import DustgenError, whole_number
from dustgen.galaxy.dust_sky import PIVOT, DustSky
from dustgen.galaxy.galaxy import BYTES_PER_PIXEL, Galaxy, sky_grid
from dustgen.galaxy.realisation import Realisation
from dustgen.galaxy.synchrotron import Synchrotron
from dustgen.io import check_output
from dustgen.io.manifest import MOST_REALISATIONS
from dustgen.io.output import PathLike
from dustgen.maps import Maps
from dustgen.maps.harmonics import rotated
from dustgen.runtime import Progress, computation
from dustgen.sky.instruments import instrument
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.grids import SkyGrid, frame_of_grid
from dustgen.synthesis.sphere.request import SkyRequest
from dustgen.synthesis.sphere.skies import sky_cost

SETUP_SECONDS = 8.0
"""To prepare the descent, once."""
SECONDS_PER_PIXEL = 2.5e-6
"""To make dust of a realisation, for each pixel of the sphere, on two cores."""


class StoredGalaxy(Galaxy):
    """A `galaxy` that keeps its realisations in a `folder`, and draws only those that it lacks.

    `on_realisation` is called with each one that is used, and its grid.
    """

    def __init__(
        self,
        galaxy: Galaxy,
        folder: PathLike | None,
        on_realisation: Callable[[Realisation, SkyGrid], None] | None = None,
    ) -> None:
        vars(self).update(vars(galaxy))
        self.galaxy, self.folder, self.on_realisation = galaxy, folder, on_realisation

    def replace(self, **changes: Any) -> Any:
        return StoredGalaxy(self.galaxy.replace(**changes), self.folder, self.on_realisation)

    def path(self, key: tuple[int, int], grid: SkyGrid) -> Path | None:
        """The file of a seed and a number. Its name tells apart all that changes a realisation."""
        if self.folder is None:
            return None
        name = f"seed{key[0]}-sky{key[1]}-nside{grid.nside}"
        if grid.region is not None or grid.footprint is not None:
            record = SkyRequest(like=grid.pixels, footprint=grid.footprint).record
            name += "-" + hashlib.sha256(repr(record).encode()).hexdigest()[:12]
        if self.settings.iterations is not None:
            name += f"-iterations{self.settings.iterations}"
        return Path(self.folder).expanduser() / f"{name}.h5"

    def realisation_on(
        self,
        grid: SkyGrid,
        key: tuple[int, int],
        progress: Progress | None = None,
        needs_texture: bool = True,
    ) -> Realisation:
        path = self.path(key, grid) if needs_texture else None
        if path is None:
            realisation = super().realisation_on(grid, key, progress, needs_texture)
        elif path.exists():
            realisation = Realisation.load(path)
        else:
            check_output(path)
            realisation = super().realisation_on(grid, key, progress)
            # Another process may have stored the same one meanwhile.
            realisation.save(path, overwrite=True)
        if self.on_realisation:
            self.on_realisation(realisation, grid)
        return realisation


@computation()
def sample_foregrounds(
    galaxy: Galaxy,
    n: int = 1,
    seed: int | None = None,
    *,
    dust: bool = True,
    synchrotron: Synchrotron | None = None,
    store: PathLike | None = None,
    freqs: Any = PIVOT,
    unit: str = "uK_RJ",
    **options: Any,
) -> Maps:
    """Draw skies as `Galaxy.sample` does, with synchrotron or from stored realisations.

    Parameters
    ----------
    galaxy, n, seed, freqs, unit, **options
        As for `Galaxy.sample`.
    dust
        If false, the skies hold the synchrotron alone.
    synchrotron
        The `Synchrotron` to add.
    store
        A folder. Realisations that are there are used, and new ones are kept there.

    Returns
    -------
    Maps
        I, Q and U, (n, band, field, y, x).
    """
    check_components(dust, synchrotron)
    added: list[tuple[SkyGrid, np.ndarray]] = []

    def add_synchrotron(realisation: Realisation, grid: SkyGrid) -> None:
        assert synchrotron
        sky = synchrotron.sky_of(_on_grid(*synchrotron.coefficients(galaxy, realisation), grid))
        added.append((grid, sky.emission(instrument(freqs).bands, unit)))

    stored = StoredGalaxy(galaxy, store, add_synchrotron if synchrotron else None)
    maps = stored.sample(n, seed, freqs=freqs, unit=unit, **options)
    if synchrotron is None:
        return maps

    for total, (grid, values) in zip(maps.data, added, strict=True):
        sky = np.full_like(total[None], np.nan)
        sky[..., grid.kept] = values
        total[...] = dust * total + grid.placed(sky, maps).data[0]
    components = ["dust"] * dust + ["synchrotron"]
    record = {"components": components, "synchrotron": synchrotron.to_record()}
    return maps.replace(provenance=maps.provenance | record)


def check_components(dust: bool, synchrotron: Any) -> None:
    """Refuse a sky that would be empty, and a synchrotron that is not one."""
    if not isinstance(synchrotron, Synchrotron | None):
        raise DustgenError(f"synchrotron is {synchrotron!r:.60}: give Synchrotron(), or None")
    if not dust and synchrotron is None:
        raise DustgenError("the sky would be empty: keep the dust, or give a synchrotron")


def dust_on_grid(galaxy: Galaxy, realisation: Realisation, grid: SkyGrid) -> DustSky:
    """The dust at the kept pixels of a grid, with Q and U in its frame and in COSMO."""
    return galaxy.dust_of(_on_grid(*galaxy.coefficients(realisation), grid))


def plan(
    galaxy: Galaxy, seed: int, n: int, start: int, store: PathLike | None, *where: Any
) -> tuple[SkyGrid, list[tuple[str, str]]]:
    """The grid of nside, like, footprint and patch, and lines on what its skies are and cost."""
    n, start = whole_number("n", n, 1, MOST_REALISATIONS), whole_number("start", start, 0)
    grid, settings = sky_grid(*where), galaxy.settings
    paths = (StoredGalaxy(galaxy, store).path((seed, start + i), grid) for i in range(n))
    stored = sum(bool(path and path.exists()) for path in paths) if store else 0
    descents = (n - stored) * (settings.non_gaussianity > 0)

    example = Maps(np.ones((3, 1, 1)), fields="IQU")
    descent = ModelSettings(iterations=settings.iterations).resolved(1, conditional=False)
    fraction = 1.0 if grid.region is None else float(grid.region.inside.mean())
    cost, pixels = sky_cost(example, descent, grid, galaxy.device, fraction), 12 * grid.nside**2
    seconds = n * (0.3 + pixels * SECONDS_PER_PIXEL)
    seconds += descents * cost.seconds + SETUP_SECONDS * (descents > 0)
    memory = max(cost.memory * (descents > 0), pixels * BYTES_PER_PIXEL)
    device = "a data-centre GPU" if galaxy.device.type == "cuda" else "two CPU cores"
    lines = [
        ("galaxy", repr(galaxy)),
        ("sky", str(grid) + f"; about {100 * fraction:.2g}% of the sphere" * (fraction < 1)),
        ("store", f"{stored} of {n} realisations are in {store}" * bool(store)),
        ("cost", f"about {seconds:.0f} s on {device}, and {memory / 1e9:.2g} GB besides the maps"),
    ]
    return grid, [(heading, line) for heading, line in lines if line]


def _on_grid(harmonics: ChannelHarmonics, alm: np.ndarray, grid: SkyGrid) -> np.ndarray:
    """The values of Galactic coefficients at the kept pixels of a grid in any frame."""
    return grid.channels(harmonics, rotated(alm, harmonics.lmax, "G", frame_of_grid(grid.pixels)))
