"""The skies of one model on one grid: what they are and cost, and how they become `Maps`."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dustgen.errors import DustgenError
from dustgen.maps import Healpix, Maps
from dustgen.maps.base import check_memory
from dustgen.maps.whole_sky import to_frame
from dustgen.memory import available_memory
from dustgen.runtime import Progress, part_of
from dustgen.synthesis import cost
from dustgen.synthesis.fitting import Fit
from dustgen.synthesis.settings import ModelSettings
from dustgen.synthesis.sphere.continued import OUTER_MULTIPOLE
from dustgen.synthesis.sphere.grids import SkyGrid, frame_of_grid
from dustgen.synthesis.sphere.request import SkyRequest
from dustgen.synthesis.sphere.sky import LEAST_NSIDE, SkySampler
from dustgen.synthesis.sphere.sweeps import tile_side
from dustgen.synthesis.sphere.template import TemplateSampler
from dustgen.synthesis.sphere.tile_model import HIGHEST, stokes_names
from dustgen.synthesis.sphere.tiling import TileShape
from dustgen.version import __version__

RIM = 1.1
"""An area of n² tiles needs about (n + RIM)² of them."""
SWEEPING_STEPS = 2.2
"""The iterations that take as long as starting a tile, and cutting and joining it in each sweep."""
TRANSFORM_SECONDS = (5e-7, 3e-10)
"""For each pixel of each channel, the harmonic transforms take the first + nside × the second."""
BYTES_PER_PIXEL = (70, 40)
"""The peak memory for each pixel of the sphere: that of the tiling, and that of each channel."""
BYTES_PER_IMAGE_PIXEL = 120
"""The coordinates of an image."""


class Skies:
    """Draws the skies of a request.

    Parameters
    ----------
    flat
        The flat model, without any envelope.
    settings
        From `sky_settings`.
    request
        A resolved one.
    device
        Where the tiles are descended on.
    """

    def __init__(
        self, flat: Fit, settings: ModelSettings, request: SkyRequest, device: torch.device
    ) -> None:
        self.flat, self.settings, self.request, self.device = flat, settings, request, device
        self.example, self.grid = flat.fitted.template, request.grid
        self.template = request.template if isinstance(request.template, Maps) else None

    @cached_property
    def cost(self) -> cost.Cost:
        """Of one sky."""
        region = self.grid.region
        fraction = 1.0 if region is None else float(region.inside.mean())
        return sky_cost(self.example, self.settings, self.grid, self.device, fraction)

    @cached_property
    def sampler(self) -> SkySampler:
        """It takes seconds to set up."""
        arguments = self.flat, self.settings, self.grid.nside, self.grid.region
        if self.template is None:
            return SkySampler(*arguments)
        template, frame = self.template, frame_of_grid(self.grid.pixels)
        if frame and frame != frame_of_grid(template):
            template = to_frame(template, frame)
        return TemplateSampler(*arguments, template)

    @torch.no_grad()
    def draw(self, seed: int, numbers: range, progress: Progress | None) -> Maps:
        """Some skies, with NaN outside the footprint."""
        grid, (bands, fields) = self.grid, self.example.sizes[1:3]
        dtype, out_bands = self.example.data.dtype, len(self.settings.out_freqs or ())
        remedy = "write them to a folder, or draw them in parts with start="
        copies = 1 if grid.pixels.healpix else 2
        sizes = (len(numbers), bands + out_bands, fields, *grid.pixels.shape)
        check_memory(sizes, copies * dtype.itemsize, remedy)

        sampler, losses = self.sampler, []
        data = np.empty((len(numbers), bands, fields, *grid.pixels.shape), dtype)
        for done, (number, sky) in enumerate(zip(numbers, data, strict=True)):
            alm, loss = sampler.draw(seed, number, part_of(progress, done, len(numbers)))
            sky.fill(np.nan)
            sky[..., grid.kept] = sampler.maps_of(grid.channels(sampler.harmonics, alm))
            losses.append(loss)

        provenance: dict[str, Any] = {
            "version": __version__,
            "seed": seed,
            "start": numbers.start,
            "settings": self.settings.to_record(),
            "sky": self.request.record,
            "loss": np.mean(losses, 0).tolist(),
        }
        description = self.example.replace(fields=stokes_names(self.example.fields))
        if isinstance(sampler, TemplateSampler):
            description = sampler.description
        return grid.placed(data, description.replace(provenance=provenance))

    @torch.no_grad()
    def describe(self) -> list[tuple[str, str]]:
        """What the skies will be, as pairs of a heading and a line."""
        settings, fields = self.settings, self.example.fields
        descent = f"scatter {settings.scatter}, {settings.iterations} iterations"
        is_turned = stokes_names(fields) != fields
        template = ""
        if self.template is not None and isinstance(self.sampler, TemplateSampler):
            template = str(self.sampler.scales)
        rows = [
            ("model", f"{settings.model}, {descent}"),
            ("sky", str(self.grid)),
            ("footprint", self._about_footprint()),
            ("template", template),
            ("octaves", self._about_octaves()),
            ("fields", "E and B come as Q and U, in the COSMO convention" * is_turned),
            ("cost", str(self.cost).replace("realisation", "sky")),
        ]
        return [(heading, line) for heading, line in rows if line]

    def _about_footprint(self) -> str:
        region, footprint = self.grid.region, self.request.footprint
        if region is None:
            return ""
        text = f"about {100 * region.inside.mean():.2g}% of the sphere"
        if footprint is not None and footprint.healpix and not footprint.healpix.frame:
            text += "; it states no frame, and is taken to be in that of the skies"
        return text

    def _about_octaves(self) -> str:
        """The multipoles that the model spans, and the octaves that are continued beyond them."""
        nside, scales = self.grid.nside, self.flat.fitted.setup.scales
        pixel = math.radians((self.example.pixel_size or Healpix(nside).pixel_size) / 60)
        lowest = max(scales.low, 2 * math.pi / min(self.example.shape)) / pixel
        highest = min(scales.high, math.pi) / pixel
        premise = "" if self.example.pixel_size else "has no pixel size, takes the sphere's, and "
        text = f"the model {premise}spans ℓ = {lowest:.0f} to {highest:.0f}"
        outer = OUTER_MULTIPOLE
        if self.template is not None and isinstance(self.sampler, TemplateSampler):
            joins = [one.join for one in self.sampler.scales.resolutions.values()]
            outer = min(joins) if len(joins) == len(self.example.fields) else outer
        continued = []
        finer, coarser = math.log2(2 * nside / highest), math.log2(lowest / outer)
        if finer >= 0.05:
            continued.append(f"{finer:.1f} beyond its finest, up to ℓ = {2 * nside}")
        if coarser >= 0.05:
            continued.append(f"{coarser:.1f} beyond its coarsest, down to ℓ = {outer}")
        if not continued:
            return text
        return f"{text}; octaves continued self-similarly: {', and '.join(continued)}"


def sky_settings(settings: ModelSettings, example: Maps, request: SkyRequest) -> ModelSettings:
    """A model's settings for a resolved request, with their defaults filled in."""
    if settings.has_other_envelope:
        raise flat_only("envelope")
    if settings.given_lmax is not None and request.template is None:
        raise DustgenError(
            "given_lmax limits what is kept of a template, and there is none: add --template FILE"
        )
    flat = replace(settings, size=None, envelope="example", given_lmax=None)
    resolved = flat.resolved(example.sizes[1], conditional=False)
    return replace(resolved, given_lmax=settings.given_lmax)


def flat_only(name: str) -> DustgenError:
    """The refusal of a setting that only flat realisations have."""
    remedy = "leave it out" if name == "size" else "give a whole sky as the template"
    return DustgenError(
        f"{name} is for flat realisations, and nside, like, template and footprint for whole "
        f"skies: {remedy}"
    )


def sky_cost(
    example: Maps,
    settings: ModelSettings,
    grid: SkyGrid,
    device: torch.device,
    fraction: float = 1.0,
) -> cost.Cost:
    """The time and the host's memory for one sky, of which some fraction is wanted."""
    channels, nside = math.prod(example.sizes[1:3]), max(grid.nside, LEAST_NSIDE)
    pixel = HIGHEST / (2 * nside)
    shape, pixels = TileShape(tile_side(pixel), pixel), 12 * nside**2
    tile = cost.estimate(settings.model, channels, (shape.side, shape.side), 0, device)
    tiles = (math.sqrt(4 * math.pi * fraction) / shape.spacing + RIM) ** 2
    # The estimate for no iterations is that of two steps.
    seconds = tiles * tile.seconds / 2 * (SWEEPING_STEPS + (settings.iterations or 0))
    seconds += channels * pixels * (TRANSFORM_SECONDS[0] + nside * TRANSFORM_SECONDS[1])

    memory = pixels * (BYTES_PER_PIXEL[0] + channels * BYTES_PER_PIXEL[1])
    if not grid.pixels.healpix:
        memory += math.prod(grid.pixels.shape) * (BYTES_PER_IMAGE_PIXEL + 16 * channels)
    if device.type == "cpu":
        memory += tile.memory * cost.batch_size(tile)
    return cost.Cost(seconds, memory, channels * pixels, device)


def check_room(example: Maps, settings: ModelSettings, grid: SkyGrid) -> None:
    """Refuse a sky that cannot fit in the host's memory. This touches none of its pixels."""
    needed, free = sky_cost(example, settings, grid, torch.device("cpu")).memory, available_memory()
    if needed > free:
        raise DustgenError(
            f"one sky at nside {grid.nside} needs about {needed / 1e9:.3g} GB of memory, and "
            f"{free / 1e9:.3g} GB is free: give a smaller nside, wider pixels or fewer bands, or "
            "make a small field as a flat map with --size"
        )
