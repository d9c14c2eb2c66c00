"""What makes a map a poor example: too few pixels, inhomogeneity, or a few very bright pixels."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from dustgen.maps.core import Maps
from dustgen.maps.domain import Domain
from dustgen.stats.coupling import band_pass
from dustgen.stats.scales import Scales, resolved_scales
from dustgen.stats.standard import standard_maps

FEWEST_ELEMENTS = 60**2
"""Independent pixels, below which a map is too small."""
TILES = 12
"""Along each side, in the test of homogeneity."""
HIGHEST_CONTRAST = 9.0
"""The 90th percentile of the tiles' fine structure over the 10th. Turbulent clouds reach 3 to 6."""


@dataclass(frozen=True)
class Caution:
    """A reason to distrust what is learnt from a map, in a sentence for the user."""

    kind: Literal["small", "inhomogeneous", "bright"]
    text: str

    def __str__(self) -> str:
        return self.text


def cautions(
    maps: Maps, domain: Domain | None = None, scales: Scales | None = None
) -> list[Caution]:
    """The cautions for the first realisation. Its domain and scales save time if at hand."""
    example = maps[0]
    domain = domain or Domain.of(example)
    scales = scales or resolved_scales(example, domain=domain)
    standard = standard_maps(example, domain)
    # Constant channels are left out.
    channels = standard.values[np.flatnonzero(standard.sizes > 0).tolist()]
    found = too_small("The map is", domain.area, scales)
    if len(channels):
        found += _bright(channels, domain)
    if len(channels) and min(domain.extent) >= 4 * TILES:
        found += _inhomogeneous(channels, domain, scales)
    return found


def too_small(subject: str, pixels: int, scales: Scales) -> list[Caution]:
    """A caution that starts with `subject`, if so many pixels hold too few resolved elements."""
    elements = scales.elements(pixels)
    if elements >= FEWEST_ELEMENTS:
        return []
    text = (
        f"{subject} too small, at about {elements:.0f} independent pixels. It takes "
        f"{FEWEST_ELEMENTS} to pin down statistics or to judge realisations: use more pixels."
    )
    return [Caution("small", text)]


def _bright(channels: Tensor, domain: Domain) -> list[Caution]:
    """A caution if 0.1% of the pixels hold over half of the variance of any channel."""
    squares = domain.pixels(channels).square().cpu().numpy()
    count = math.ceil(squares.shape[1] / 1000)
    largest = np.partition(squares, -count)[:, -count:]
    shares = largest.sum(1) / squares.sum(1, dtype=float)
    if shares.max() <= 0.5:
        return []
    worst_pixel = squares[shares.argmax()].argmax()
    corner = [along.start for along in domain.source]
    y, x = np.argwhere(domain.valid[domain.box].cpu().numpy())[worst_pixel] + corner
    text = (
        f"A few pixels dominate the map: 0.1% of them hold {shares.max():.0%} of the variance, the "
        f"most extreme at x = {x}, y = {y}. Realisations will fit poorly. Leave such sources out "
        "with --mask FILE (0 on the sources), or set them to NaN."
    )
    return [Caution("bright", text)]


def _inhomogeneous(channels: Tensor, domain: Domain, scales: Scales) -> list[Caution]:
    """A caution if the amplitude of one fine octave differs too much between tiles of the map."""
    wavelength = max(4, min(domain.extent) / 32, 4 * math.pi / scales.high)
    taper = domain.weights(wavelength)
    weights = domain.valid * (1.0 if taper is None else taper)
    amplitude = band_pass(channels, [wavelength])[:, 0].abs()

    # The weighted mean amplitude in each tile that is not mostly masked, (channel, tile).
    box = (..., *domain.box)
    cover = adaptive_avg_pool2d(weights[None][box], TILES)
    total = adaptive_avg_pool2d((amplitude * weights)[box], TILES)
    tiles = (total / cover)[:, cover[0] > 0.3 * cover.max()]
    quiet, busy = tiles.quantile(tiles.new_tensor([0.1, 0.9]), dim=1)
    contrast = float((busy / quiet.clamp_min(1e-6 * busy)).nan_to_num(1).max())
    if contrast <= HIGHEST_CONTRAST:
        return []
    text = (
        f"The map is far from homogeneous: fine structure is {contrast:.0f} times stronger in its "
        "busiest tenth than in its quietest. A smooth envelope accounts for only part of that, so "
        "realisations may not look like it. Crop or mask it to one kind of sky."
    )
    return [Caution("inhomogeneous", text)]
