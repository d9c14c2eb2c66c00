"""The dust of a user's own maps of the sphere, in HEALPix or in a wide image such as CAR."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree

from dustgen.errors import DustgenError
from dustgen.galaxy.realisation import whitened
from dustgen.io.masks import kept_by
from dustgen.maps import Healpix, Maps
from dustgen.maps.frames import to_sky_frame
from dustgen.maps.harmonics import rotated
from dustgen.maps.hits import mean_on, relative_areas
from dustgen.maps.projection import Projection
from dustgen.maps.regrid import same_grid
from dustgen.maps.sphere_sampling import neighbourhoods, pixel_centres
from dustgen.maps.units import rj_per_cmb
from dustgen.maps.whole_sky import image_to_sphere
from dustgen.runtime import Progress
from dustgen.sky.components import DUST_PIVOT
from dustgen.sky.continuation import brightness_factors
from dustgen.sky.dust_spectra import DustSpectra
from dustgen.sky.observable import own_beam
from dustgen.sky.restraint import restrained
from dustgen.sky.settings import ObservationSettings
from dustgen.survey.emission import Emission, Key, Numbers
from dustgen.survey.foregrounds import Dust
from dustgen.survey.pixels import ROWS, SurveyPixels
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.grids import SkyGrid, frame_of_grid, grid_of

MOST_REALISATIONS = 16
"""From which the amplitude of the dust is measured."""


class MapDust(Dust):
    """Realisations of dust `maps`. Sky number i has realisation i − `start`, or the only one."""

    def __init__(self, maps: Maps, start: int = 0) -> None:
        if maps.convention == "unstated":
            raise DustgenError(
                "the convention of Q and U is unknown: give --convention cosmo or iau"
            )
        if len({"Q", "U"} & set(maps.fields)) == 1 or {"Q", "E"} <= set(maps.fields):
            raise DustgenError(
                f"the dust has the fields {','.join(maps.fields)}: on the sphere give both Q and "
                "U, or else E and B"
            )
        self.maps, self._start = maps, start
        self.fields, self.beam = maps.fields, own_beam(maps)
        self._freqs, self._to_rj = brightness_factors(maps)
        self.notes = restrained(self._brightness(0), maps, self._to_rj)[1]
        self._is_restrained = bool(self.notes)
        if frame_of_grid(maps) is None:
            self.notes += ("the dust states no frame, and counts as Galactic beside any that does",)

    def add(
        self, sky: Emission, values: Numbers, number: int, key: Key, progress: Progress | None
    ) -> None:
        pixels, index = sky.pixels, (number - self._start) % len(self.maps)
        stokes = self._brightness(index)
        if self._is_restrained:
            stokes, _ = restrained(stokes, self.maps, self._to_rj)
        held = values.get("dust.beta"), values.get("dust.temperature")
        spectra = DustSpectra(stokes * values["dust"], self._freqs, self.fields, *held)
        valid = stokes.isfinite().all(1).all(1)[0].numpy()
        if not valid.any():
            raise DustgenError(f"realisation {index} of the dust has no valid pixel")
        if not valid.all():
            mask = self._on_own_grid(valid[None, None, None].astype(np.float32), ("mask",))
            sky.holes = ~kept_by(mask, pixels.grid.pixels, "the dust")

        (alm,) = self._coefficients(spectra.through([DUST_PIVOT]), valid, pixels)
        sky.texture = whitened(alm, pixels.harmonics)
        beta, temperature = spectra.beta[0].numpy(), spectra.temperature[0].numpy()
        if len(self._freqs) == 1:
            law = {"dust.beta": beta.flat[0] + values["dust.tilt"]}
            sky.add_uniform("dust", alm, law | {"dust.temperature": temperature.flat[0]})
        else:
            in_bands = spectra.through(sky.bands, sky.unit, torch.tensor([values["dust.tilt"]]))
            sky.amplitudes["dust"] = alm
            sky.add_varying(self._coefficients(in_bands, valid, pixels))
        if sky.wants_truth:
            sky.spectral["dust.beta"] = self._observed(beta, pixels) + values["dust.tilt"]
            sky.spectral["dust.temperature"] = self._observed(temperature, pixels)

    def scaled(self, sky: Emission, values: Numbers, settings: ObservationSettings) -> Numbers:
        """D_ℓ is the mean over about an octave, and over the footprint with weights of hits²."""
        pixels, row = sky.pixels, 0 if self.fields == ("I",) else settings.dust_row
        ell = np.arange(pixels.harmonics.lmax + 1).clip(1)
        if not 4 <= settings.dust_ell <= ell[-1] / 2:
            raise DustgenError(f"give --dust-ell between 4 and {ell[-1] // 2}, or a finer grid")
        shares = np.cos(math.pi / 2 * np.log2(ell / settings.dust_ell).clip(-1, 1)) ** 2 / ell
        # The variance of a map under this filter is Σ share × D_ℓ.
        gain = np.sqrt(shares / shares.sum() * 2 * ell * (ell + 1) / (2 * ell + 1))
        gain /= pixels.beam(self.beam)[row].clip(1e-3) * float(rj_per_cmb(DUST_PIVOT))

        weights = pixels.areas * (1.0 if pixels.hits is None else pixels.hits**2)
        powers = []
        for index in range(min(len(self.maps), MOST_REALISATIONS)):
            one = Emission(pixels, sky.bands[:1], sky.unit, wants_truth=False)
            self.add(one, {**values, "dust": 1.0}, self._start + index, (), None)
            squares = pixels.values(one.amplitudes["dust"], gain, ("IEB"[row],))[0] ** 2
            known = weights if one.holes is None else weights * ~one.holes
            powers.append(np.average(squares, weights=known[pixels.grid.kept]))
        if not np.mean(powers) > 0:
            raise DustgenError(f"the dust has no power in {'TEB'[row] * 2}, so it cannot be scaled")
        assert settings.dust_amplitude is not None
        return {"dust": values["dust"] * math.sqrt(settings.dust_amplitude / np.mean(powers))}

    def to_record(self) -> dict[str, Any]:
        return self.maps.provenance

    def _brightness(self, index: int) -> torch.Tensor:
        """One realisation in µK_RJ."""
        return torch.tensor(self.maps[index].data * self._to_rj[..., None, None]).float()

    def _on_own_grid(self, data: np.ndarray, fields: tuple[str, ...]) -> Maps:
        return grid_of(self.maps).replace(data=data, fields=fields, convention="cosmo")

    def _observed(self, values: np.ndarray, pixels: SurveyPixels) -> np.ndarray:
        """A smooth map on the dust's grid, at the observed pixels."""
        if not same_grid(self.maps, pixels.grid.pixels):
            values = mean_on(values, self.maps, pixels.grid.pixels)
        return values[pixels.grid.kept]

    def _coefficients(
        self, bands: torch.Tensor, valid: np.ndarray, pixels: SurveyPixels
    ) -> np.ndarray:
        """Those of T, E and B in the survey's frame, (band, 3, ℓm), from one realisation."""
        maps = self._on_own_grid(np.where(valid, bands.numpy(), np.nan), self.fields)
        lmax = min(pixels.harmonics.lmax, 3 * SkyGrid(grid_of(maps)).nside - 1)
        pairs = ((self.fields.index("Q"), self.fields.index("U")),) if "Q" in self.fields else ()
        own = ChannelHarmonics(lmax, len(self.fields), pairs)
        analysed = _of_healpix(maps, own) if maps.healpix else _of_image(maps, own)

        result = np.zeros((len(analysed), 3, len(pixels.harmonics.ell)), np.complex64)
        for band, alm in zip(result, analysed, strict=True):
            alm = rotated(alm, lmax, frame_of_grid(maps) or "G", pixels.frame)
            band[[ROWS[field] for field in self.fields]] = pixels.harmonics.resized(alm, own)
        return result


def _of_healpix(maps: Maps, harmonics: ChannelHarmonics) -> list[np.ndarray]:
    """The coefficients of each band. Holes take the value of the nearest valid pixel."""
    assert maps.healpix
    values, valid = maps.data[0, :, :, 0], maps.valid[0]
    if not valid.all():
        values = values[..., _nearest_valid(valid, maps.healpix)]
    # The grid resolves ℓ ≤ 2 nside well. Fitted first, those bright modes leak into no others.
    nside, bands = maps.healpix.nside, []
    resolved = replace(harmonics, lmax=min(harmonics.lmax, 2 * nside))
    for band in values:
        alm = resolved.from_healpix(band, iterations=2)
        rest = harmonics.from_healpix(band - resolved.to_healpix(alm, nside), iterations=1)
        bands.append(harmonics.resized(alm, resolved) + rest)
    return bands


def _nearest_valid(valid: np.ndarray, sphere: Healpix) -> np.ndarray:
    """For each pixel, the nearest that is valid."""
    nearest, holes = np.arange(sphere.pixels), np.flatnonzero(~valid)
    around = neighbourhoods(sphere, holes)
    rim = np.unique(around[valid[around]])
    _, found = KDTree(pixel_centres(sphere, rim).T).query(pixel_centres(sphere, holes).T)
    nearest[holes] = rim[found]
    return nearest


def _of_image(maps: Maps, harmonics: ChannelHarmonics) -> list[np.ndarray]:
    """The coefficients of each band, fitted to an image's own pixels.

    The fit starts from the image on HEALPix, which carries it on past its edges.
    """
    projection = Projection.of(maps.wcs, maps.shape)
    assert projection and maps.pixel_size
    coarse = image_to_sphere(maps, projection)
    assert coarse.healpix
    lmax = min(harmonics.lmax, 2 * coarse.healpix.nside)
    first = replace(harmonics, lmax=lmax)

    grid = SkyGrid(grid_of(maps))
    areas = np.nan_to_num(relative_areas(maps)[grid.kept]) * math.radians(maps.pixel_size / 60) ** 2
    bands = []
    for start, band in zip(_of_healpix(coarse, first), to_sky_frame(maps).data[0], strict=True):
        alm = harmonics.resized(start, first)
        for _ in range(3):
            residual = np.nan_to_num(band[:, grid.kept] - grid.channels(harmonics, alm))
            alm += grid.summed(harmonics, (residual * areas).astype(np.float32))
        bands.append(alm)
    return bands
