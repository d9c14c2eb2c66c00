"""The maps that bandpowers are measured on: their splits, fields, instrument and weights."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dustgen.errors import DustgenError
from dustgen.galaxy.masks import galactic_mask, is_mask_name
from dustgen.maps import Maps, Noise
from dustgen.maps.regrid import same_grid
from dustgen.sky import instruments
from dustgen.sky.gathering import Observation
from dustgen.sky.provenance import recorded
from dustgen.stats.bandpowers import weights as weighting
from dustgen.stats.bandpowers.grids import Grid, grid_of, measurable
from dustgen.synthesis.sphere.grids import frame_of_grid

DEFAULT_CUT = "gal060"


@dataclass(frozen=True, eq=False)
class SurveyMaps:
    """One or more splits of the same maps.

    Attributes
    ----------
    first
        The first realisation of the first split, on the pixels that are measured.
    noise
        What the mean of the splits states of its noise, on those pixels.
    """

    splits: list[Maps]
    first: Maps
    noise: Noise | None

    @classmethod
    def of(cls, maps: Any) -> Self:
        coadd = maps.data if isinstance(maps, Observation) else None
        if coadd is not None:
            maps = maps.splits or coadd
        splits = list(maps) if isinstance(maps, list | tuple) else [maps]
        if not splits or not all(isinstance(split, Maps) and len(split) for split in splits):
            raise DustgenError(
                "the maps are not Maps with one realisation or more, a list of such splits, or an "
                "observation: make them with dustgen.read or dustgen.Maps"
            )
        if any(split.original is None for split in splits):
            splits = [split.replace(original=None) for split in splits]
        sky = splits[0][0]
        for split in splits[1:]:
            _check_alike(splits[0], split)
            if coadd is None and np.array_equal(split[0].data, sky.data, equal_nan=True):
                raise DustgenError("two splits are the same maps: give ones with independent noise")
        if coadd is not None:
            sky = sky.replace(noise=coadd.noise, provenance=coadd.provenance)
        first = measurable(sky)
        if not first.pixel_size:
            raise DustgenError("multipoles need the size of the pixels: give --pixel-size")
        share = 1 if coadd is not None else 1 / math.sqrt(len(splits))
        return cls(splits, first, first.noise and first.noise.scaled(share))

    @cached_property
    def grid(self) -> Grid:
        return grid_of(self.first)

    @property
    def frame(self) -> str | None:
        """G, C or E, or None where it is not stated."""
        return frame_of_grid(self.first) if self.first.healpix or self.first.wcs else None

    @property
    def record(self) -> dict[str, Any]:
        """What `observe` recorded, if it made the maps."""
        return dict(self.first.provenance.get("observation", {}))

    @property
    def has_pixel_window(self) -> bool | None:
        """Whether the maps are averages over their pixels, or None if nothing records that."""
        if not self.record:
            return None
        return bool(self.record.get("transfer", {}).get("pixel_window"))

    @cached_property
    def places(self) -> list[int]:
        """Those of the fields that stand for T, E and B, in that order."""
        names = self.first.fields
        intensity = ["I"] if "I" in names else [x for x in names if x not in tuple("QUEB")]
        polarised = ["Q", "U"] if {"Q", "U"} & set(names) else [x for x in "EB" if x in names]
        if len(intensity) > 1 or not set(polarised) <= set(names):
            raise DustgenError(
                f"the fields are {', '.join(names)}: bandpowers need I, or Q and U, or all three, "
                "so name them with --fields"
            )
        if "Q" in polarised and self.first.convention == "unstated":
            raise DustgenError("E and B depend on the convention of Q and U: give --convention")
        return [names.index(name) for name in (*intensity, *polarised)]

    @property
    def fields(self) -> list[str]:
        return [self.first.fields[place] for place in self.places]

    def values(self, index: int) -> list[np.ndarray]:
        """One realisation of each split, (band, field, y, x)."""
        return [measurable(split[index]).data[0][:, self.places] for split in self.splits]

    def instrument(self, source: Any) -> instruments.Instrument | None:
        """The channels of the bands: those of some instrument, or else of an observation's."""
        if source is None:
            return (recorded(self.first) or (None,))[0]
        if not self.first.freqs:
            raise DustgenError("the maps do not say which of the bands they are: give --freqs")
        return instruments.instrument(source).select(self.first.freqs)

    def beams(self, channels: instruments.Instrument | None) -> np.ndarray:
        """FWHM (band, measured field): that of the maps, or else of the channels, or else 0."""
        if self.first.beams is not None:
            return self.first.beams[:, self.places]
        widths = channels.beams if channels else np.zeros(self.first.sizes[1])
        return np.repeat(widths[:, None], len(self.places), axis=1)

    def weights(self, mask: Any) -> tuple[np.ndarray, list[str]]:
        """The mask times any hits, at valid pixels, with a peak of 1; and notes on that."""
        notes, weights = [], np.ones(self.first.shape)
        if mask is None and self.grid.on_sphere and (self.record or len(self.splits) > 1):
            mask = self.frame and DEFAULT_CUT
            notes.append(
                f"the Galactic plane is cut by {mask}, as no mask was given"
                if mask
                else "the maps state no frame, so the Galactic plane is not cut"
            )
        if is_mask_name(mask):
            if not self.frame:
                raise DustgenError(f"{mask} needs the frame of the maps, which they do not state")
            mask = galactic_mask(mask)
        if mask is not None and not (isinstance(mask, str) and mask.lower() == "none"):
            weights = weighting.weights_on(mask, self.first, self.splits[0])
        if self.noise and self.noise.depth is not None and weighting.is_binary(weights):
            weights = weighting.with_hits(weights, self.noise.depth, self.grid)
            notes.append("the weights follow the hits")

        # The skies of an observation, which may be dear to make, all have the same pixels.
        splits = [self.first] if self.record else self.splits
        weights = weights * weighting.valid_pixels(splits)
        if not weights.any():
            raise DustgenError(
                "the mask keeps no pixel that is valid in every map: check its frame"
            )
        return weights / weights.max(), notes

    def variance(self, kept: np.ndarray) -> np.ndarray | None:
        """The relative variance (y, x) of the noise: as stated, or as two splits show it."""
        if self.noise and self.noise.depth is not None:
            return np.nan_to_num(self.noise.depth) ** 2
        if self.noise or len(self.splits) == 1:
            return None
        first, second = self.values(0)[:2]
        return weighting.split_variance(first - second, kept)

    def noise_model(self) -> Noise | None:
        """The stated spectrum of the noise in the measured fields."""
        bands = range(self.first.sizes[1])
        return self.noise and replace(self.noise.selected(bands, self.places), depth=None)


def _check_alike(first: Maps, other: Maps) -> None:
    traits = ("sizes", "fields", "freqs", "units", "beams")
    differing = [x for x in traits if not np.array_equal(getattr(other, x), getattr(first, x))]
    if differing or not same_grid(other, first):
        raise DustgenError(
            f"the splits {first!r} and {other!r} differ in their {(differing or ['grid'])[0]}: "
            "give splits of the same maps"
        )
