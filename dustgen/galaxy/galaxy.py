"""Seeded skies of our Galaxy's dust, at any frequency and on any grid."""

import dataclasses
from typing import Any, Self

import numpy as np
import torch

from dustgen.display import card
from dustgen.errors import DustgenError, whole_number
from dustgen.galaxy.anchor import Anchor, check_template, planck, stokes_maps
from dustgen.galaxy.dust_sky import PIVOT, DustSky
from dustgen.galaxy.indices import index_maps
from dustgen.galaxy.layers import layers_of
from dustgen.galaxy.realisation import Realisation, draw_texture, full_power, harmonics_at
from dustgen.galaxy.settings import GalaxySettings
from dustgen.galaxy.stokes import local_sky
from dustgen.io.manifest import MOST_REALISATIONS
from dustgen.io.output import PathLike
from dustgen.maps import Healpix, Maps
from dustgen.maps.base import check_memory
from dustgen.maps.frames import frame_rotation
from dustgen.maps.harmonics import rotated
from dustgen.maps.patch import patch_grid
from dustgen.runtime import Progress, computation, part_of, pick_device, pick_seed
from dustgen.sky.bands import as_bands, quadrature
from dustgen.sky.instruments import instrument
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.grids import SkyGrid, empty_maps, frame_of_grid
from dustgen.synthesis.sphere.request import SkyRequest
from dustgen.version import __version__

DEFAULT_NSIDE = 256
BYTES_PER_PIXEL = 260
"""The peak memory for each pixel of the sphere."""


class Galaxy:
    """The polarised dust of our Galaxy: Planck's large scales, with drawn filaments and clumps.

    Parameters
    ----------
    amplitude, slope, bb_ee, te, tb, beta, temperature, beta_variation, temperature_variation
        Physical parameters, with Planck's values as defaults. `dustgen.galaxy.PARAMETERS` has the
        meaning, plausible range and limits of each.
    decorrelation, non_gaussianity
        Two more of those.
    large_scales
        "planck", or "drawn" for new ones under the same envelope.
    template
        A whole sky of I, Q and U at 353 GHz, as `Maps` or a file, in place of Planck's.
    iterations
        The steps of the descent; 20 by default.
    device
        Where the descent runs: "auto", "cpu", "cuda" or "cuda:N".

    Attributes
    ----------
    settings
        The `GalaxySettings`.
    """

    def __init__(self, *, device: str | torch.device = "auto", **settings: Any) -> None:
        self.settings = GalaxySettings.of(settings)
        self.device = pick_device(device)
        self._template: Maps | None = None
        self._anchors: dict[int, Anchor] = {}
        request = SkyRequest.of(template=self.settings.template)
        if request and isinstance(request.template, Maps):
            check_template(request.template)
            self._template = request.template

    def __repr__(self) -> str:
        defaults = GalaxySettings().to_record()
        changed = [
            item for item in self.settings.to_record().items() if item not in defaults.items()
        ]
        return f"Galaxy({', '.join(f'{name}={value!r}' for name, value in changed)})"

    def _repr_html_(self) -> str:
        return card("Galaxy", self.settings.facts())

    def replace(self, **changes: Any) -> Self:
        """A Galaxy with some other settings.

        Parameters
        ----------
        **changes
            Any keywords of `Galaxy`.

        Returns
        -------
        Galaxy
        """
        keywords: dict[str, Any] = {"device": self.device, **vars(self.settings), **changes}
        if "template" in changes:
            return type(self)(**keywords)
        # The template is read and analysed only once.
        keywords["template"] = None
        other = type(self)(**keywords)
        other.settings = dataclasses.replace(other.settings, template=self.settings.template)
        other._template, other._anchors = self._template, self._anchors
        return other

    @computation()
    def realisation(
        self,
        seed: int,
        number: int = 0,
        *,
        nside: int,
        footprint: Any = None,
        progress: Progress | None = None,
    ) -> Realisation:
        """Draw the texture of one sky. This is the dear part, and no parameter changes it.

        Parameters
        ----------
        seed, number
            Which sky.
        nside
            A power of two.
        footprint, progress
            As for `sample`.

        Returns
        -------
        Realisation
        """
        key = pick_seed(seed), whole_number("number", number, 0)
        return self.realisation_on(sky_grid(nside, None, footprint, None), key, progress)

    @computation()
    def dust(self, realisation: Realisation) -> DustSky:
        """The dust of a realisation under these parameters. It takes no descent.

        Parameters
        ----------
        realisation
            From any Galaxy.

        Returns
        -------
        DustSky
        """
        if not isinstance(realisation, Realisation):
            raise DustgenError(
                f"the realisation is {realisation!r:.60}: give one from Galaxy.realisation or "
                "Realisation.load"
            )
        harmonics, alm = self.coefficients(realisation)
        values = harmonics.to_healpix(alm, realisation.nside)
        if realisation.kept is not None:
            values[:, ~realisation.kept] = np.nan
        return self.dust_of(values)

    @computation()
    def sample(
        self,
        n: int = 1,
        seed: int | None = None,
        *,
        start: int = 0,
        nside: int | None = None,
        like: Maps | PathLike | None = None,
        footprint: Any = None,
        patch: Any = None,
        freqs: Any = PIVOT,
        unit: str = "uK_RJ",
        progress: Progress | None = None,
    ) -> Maps:
        """Draw skies. Sky i of a seed is `dust(realisation(seed, i))`.

        Parameters
        ----------
        n, seed, start
            How many, their seed, and the number of the first. The provenance records a fresh seed.
        nside
            Of HEALPix maps in the Galactic frame, or of a patch's pixels; 256 by default.
        like
            Draw them on the pixels of some `Maps` or of a file, in any projection and frame.
        footprint
            A mask or a map of hits, as `Maps`, a file or a HEALPix array in RING order. Skies are
            NaN where it is not positive.
        patch
            LON,LAT,SIZE in degrees, and optionally G, C or E, for a flat map.
        freqs
            GHz, `Band`s, or an instrument or its name. Its beams and noise are not applied.
        unit
            Such as "uK_RJ", "uK_CMB" or "MJy/sr".
        progress
            Called with the work done and the total.

        Returns
        -------
        Maps
            I, Q and U, (n, band, field, y, x).
        """
        n, start = whole_number("n", n, 1, MOST_REALISATIONS), whole_number("start", start, 0)
        seed, grid = pick_seed(seed), sky_grid(nside, like, footprint, patch)
        bands = as_bands(instrument(freqs))
        quadrature(bands, unit)
        description = Maps(
            np.ones((1, len(bands), 3, 1, 1), np.float32),
            axes="realisation,band,field",
            fields="IQU",
            freqs=[band.freq for band in bands],
            unit=unit,
        )
        sizes = (n, len(bands), 3, *grid.pixels.shape)
        check_memory(sizes, 4 if grid.pixels.healpix else 8, "draw them in parts with start=")

        data = np.full(sizes, np.nan, np.float32)
        for done, sky in enumerate(data):
            key, report = (seed, start + done), part_of(progress, done, n, 0.95)
            realisation = self.realisation_on(grid, key, report, self.settings.non_gaussianity > 0)
            harmonics, alm = self.coefficients(realisation)
            alm = rotated(alm, harmonics.lmax, "G", frame_of_grid(grid.pixels))
            sky[..., grid.kept] = self.dust_of(grid.channels(harmonics, alm)).emission(bands, unit)
            if progress:
                progress(done + 1, n)
        provenance = {
            "version": __version__,
            "seed": seed,
            "start": start,
            "galaxy": self.settings.to_record(),
            "sky": SkyRequest(like=grid.pixels, footprint=grid.footprint).record,
        }
        maps = grid.placed(data, description.replace(provenance=provenance))
        return maps.replace(layout=("band",) * (len(bands) > 1) + maps.layout)

    @torch.no_grad()
    def realisation_on(
        self,
        grid: SkyGrid,
        key: tuple[int, int],
        progress: Progress | None = None,
        needs_texture: bool = True,
    ) -> Realisation:
        """That of a seed and a number, refined only where a `SkyGrid` needs it, or else blank."""
        if not needs_texture:
            blank = np.zeros((3, len(harmonics_at(grid.nside).ell)), np.complex64)
            return Realisation(*key, grid.nside, blank)
        region, rotation = grid.region, frame_rotation("G", frame_of_grid(grid.pixels) or "G")
        galactic = region and dataclasses.replace(region, rotation=rotation)
        iterations = self.settings.iterations
        texture = draw_texture(key, grid.nside, galactic, iterations, self.device, progress)
        kept = grid.kept[0] if grid.pixels.healpix and grid.footprint is not None else None
        return Realisation(*key, grid.nside, texture, kept)

    def coefficients(self, realisation: Realisation) -> tuple[ChannelHarmonics, np.ndarray]:
        """The transforms, and the a_ℓm of a realisation's ln I, ξ, β, ln T and the polarised β."""
        anchor, highest = planck(), full_power(realisation.nside)
        if self._template is not None:
            if highest not in self._anchors:
                self._anchors[highest] = anchor.with_template(self._template, highest)
            anchor = self._anchors[highest]
        layers = layers_of(anchor, realisation, self.settings)
        local = local_sky(layers, anchor, self.settings)
        indices = index_maps(layers, anchor, self.settings, stokes_maps(local)[1:])
        # Without their means, the indices lose no precision in the transforms.
        indices -= self._means()[..., None]
        harmonics = dataclasses.replace(layers.harmonics, count=6)
        return harmonics, harmonics.from_grid(np.concatenate([local, indices]))

    def _means(self) -> np.ndarray:
        beta, temperature = self.settings.beta, self.settings.temperature
        return np.array([[beta], [np.log(temperature)], [beta]], np.float32)

    def dust_of(self, values: np.ndarray) -> DustSky:
        """The dust that has the values (6, pixel) of those `coefficients`."""
        stokes = self.settings.amplitude * stokes_maps(values[:3])
        beta, log_temperature, beta_polarised = values[3:] + self._means()
        return DustSky(stokes, beta, np.exp(log_temperature), beta_polarised)


@dataclasses.dataclass(frozen=True, eq=False)
class _Patch(SkyGrid):
    """It states its nside, so that it shows a part of the same sky as HEALPix maps do."""

    nside: int = DEFAULT_NSIDE


def sky_grid(nside: int | None, like: Any, footprint: Any, patch: Any) -> SkyGrid:
    """The pixels that some keywords ask for, if a sky on them fits in memory."""
    if patch is not None and like is not None:
        raise DustgenError("patch and like each set the grid: give only one of them")
    if nside is None and like is None:
        nside = DEFAULT_NSIDE
    request = SkyRequest.of(nside, like, None, footprint)
    assert request
    grid = request.resolved(None).grid
    check_memory((12 * grid.nside**2,), BYTES_PER_PIXEL, "give a smaller nside, or wider pixels")
    if patch is None:
        return grid
    pixels = empty_maps(None, *patch_grid(patch, Healpix(grid.nside, "G")))
    return _Patch(pixels, grid.footprint, grid.nside)
