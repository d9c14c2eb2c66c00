"""Minkowski functionals of excursion sets, the sets of pixels above a threshold.

Everything is counted in windows of 2×2 pixels. A pair of pixels, or a whole window, lies in an
excursion set exactly when its lowest pixel does. So each functional is a sum, over the pixels above
the threshold, of a share that depends only on which neighbours are higher, and one pass over the
map serves every threshold. `level_sets` uses the same shares under soft thresholds.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dustgen.stats.arguments import with_weights
from dustgen.stats.average import bin_shares, pair_weights

CORNERS = ((1, 1), (1, -1), (-1, 1), (-1, -1))
"""The directions (dy, dx) from a pixel into the four windows of which it is a corner."""


def minkowski_functionals(
    x: Tensor,
    thresholds: Sequence[float],
    *,
    periodic: bool = False,
    weights: Tensor | None = None,
    draws: Tensor | None = None,
) -> Tensor:
    """The area, perimeter and Euler characteristic of the pixels above each threshold.

    They are means over the windows of 2×2 pixels. Multiplied by the number of windows, which is
    (y − 1)(x − 1) unless `periodic`, they are the values of QuantImPy (Boelens and Tchelepi 2021).
    That is not a dependency, since it has no pixel weights, no GPU code and no build for NumPy 2.

    Parameters
    ----------
    x
        Maps (..., y, x), in any unit.
    thresholds
        In that unit.
    periodic
        Whether windows wrap around the edges.
    weights, draws
        Pixel weights and bootstrap weights, as for `average`. A window has the least weight of its
        pixels.

    Returns
    -------
    Tensor
        ([draw,] ..., 3, threshold) in float64: the share of the area, the perimeter / 2π in pixels
        per window, and the Euler characteristic (islands less lakes) / π per window.
    """
    x, weights = with_weights(x, weights)
    counts = excursion_counts(x, thresholds, periodic, weights, draws)
    area, _, crossings, euler = counts.unbind(-2)
    # Crofton's formula: a line of unit length, at a random angle, makes 4 (1 + √2) / π crossings.
    perimeter = crossings * math.pi / (4 * (1 + math.sqrt(2)))
    return torch.stack([area, perimeter / (2 * math.pi), euler / math.pi], -2)


def excursion_counts(
    x: Tensor,
    thresholds: Sequence[float],
    periodic: bool,
    weights: Tensor | None = None,
    draws: Tensor | None = None,
) -> Tensor:
    """Four counts per window for each threshold, ([draw,] ..., 4, threshold), in float64.

    They are the pixels in the excursion set; the pixel edges on its outline; its outline's
    crossings of pairs of neighbours, along the axes and the diagonals; and its Euler
    characteristic. Edges make a staircase, which is longer than a slanted outline. Crossings
    measure the true length.
    """
    levels, order = torch.as_tensor(thresholds, dtype=x.dtype, device=x.device).sort()
    # A pixel's state holds the number of thresholds below it, and three bits for its neighbours.
    state = 8 * torch.bucketize(x.contiguous(), levels).int()
    states = 8 * (len(levels) + 1)
    is_lower = lower_than_neighbours(x)
    windows = (..., slice(None), slice(None)) if periodic else (..., slice(-1), slice(-1))
    weights = pair_weights(pair_weights(weights, (-1, 0)), (0, -1))
    weights = None if weights is None else weights[windows]

    per_corner = []
    for dy, dx in CORNERS:
        bits = is_lower[dy, 0] + 2 * is_lower[0, dx] + 4 * is_lower[dy, dx]
        # A window has the place, the weight and the bootstrap cell of its first pixel.
        by_window = (state + bits).roll((min(dy, 0), min(dx, 0)), (-2, -1))[windows]
        shares = bin_shares(by_window, states, weights, draws).unflatten(-1, (-1, 8))
        per_corner.append(shares @ _counts_by_neighbours(dy, dx).to(shares))
    between_thresholds = torch.stack(per_corner).sum(0).mT
    above = between_thresholds[..., 1:].flip(-1).cumsum(-1).flip(-1)
    return above[..., order.argsort()]


def lower_than_neighbours(x: Tensor) -> dict[tuple[int, int], Tensor]:
    """For each of eight steps (dy, dx), 1 at the pixels that are lower than that neighbour.

    Of two equal pixels, exactly one counts as the lower. The maps are periodic.
    """
    is_lower = {}
    for dy, dx in ((0, 1), (1, 0), (1, 1), (1, -1)):
        is_lower[dy, dx] = (x < x.roll((-dy, -dx), (-2, -1))).view(torch.int8)
        is_lower[-dy, -dx] = 1 - is_lower[dy, dx].roll((dy, dx), (-2, -1))
    return is_lower


def corner_shares(along_y: Tensor, along_x: Tensor, diagonal: Tensor) -> tuple[Tensor, Tensor]:
    """What a corner adds to its window's pixel edges, and to 4 times its Euler characteristic.

    The arguments are 1 where the corner is lower than that neighbour in the window. With V pixels,
    E pairs of adjacent pixels and F whole windows in the set, the outline has 4V − 2E edges, and
    χ = V − E + F. A pixel is shared between four windows, and a pair between two.
    """
    pairs = along_y + along_x
    whole_window = along_y & along_x & diagonal
    return 1 - pairs, 1 - 2 * pairs + 4 * whole_window


def _counts_by_neighbours(dy: int, dx: int) -> Tensor:
    """What one corner adds to the four counts, for each setting of its three bits, (8, 4)."""
    bits = torch.arange(8)
    along_y, along_x, diagonal = bits % 2, bits // 2 % 2, bits // 4
    edges, four_euler = corner_shares(along_y, along_x, diagonal)
    # The outline crosses a pair (a, b) if a + b − 2ab = 1. A window owns its first pixel, its
    # first column, its first row and both diagonals.
    area = torch.full_like(bits, dy > 0 and dx > 0)
    crossings = (dx > 0) * (1 - 2 * along_y) + (dy > 0) * (1 - 2 * along_x) + 1 - 2 * diagonal
    return torch.stack([area, edges, crossings, four_euler / 4], 1)
