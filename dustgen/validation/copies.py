"""Whether one map is another, shifted, flipped or turned."""

import math

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.fft import irfft2, rfft2

from dustgen import stats
from dustgen.validation.curves import CONSTANT
from dustgen.validation.plan import Plan
from dustgen.validation.planes import Planes

SUSPECTS = 4
"""How many pairs of realisations are compared map to map: those whose statistics are most alike."""


def pattern(plan: Plan, planes: Planes) -> Tensor:
    """The signs of one octave of fine structure in the first band, (field, y, x), and 0 where there is none.

    Signs weigh all parts of a map alike, so that two maps do not match merely because each has a bright core.
    """
    step = max(1, min(plan.side // 256, int(plan.coarsest / 8)))
    scale = max(4.0 if step == 1 else 8.0 * step, 1.5 * plan.finest)
    octave = stats.band_pass(torch.stack(list(planes.stretched[0].values())), [scale])[:, 0]
    signs = octave.sign() * (octave.abs() > CONSTANT / 10) * planes.domain.valid
    return signs[(..., *planes.domain.box)][..., ::step, ::step]


def likeness(first: Tensor, second: Tensor) -> tuple[float, float]:
    """The peak correlation of two patterns over shifts, flips, quarter turns and sign, and the most that chance gives.

    Both are for the field that comes nearest to its limit.
    """
    shape = (max(first.shape[1], second.shape[1]), max(first.shape[2], second.shape[2]))
    count = torch.minimum(first.abs().sum((1, 2)), second.abs().sum((1, 2))).clamp_min(1)
    versions = [second, second.flip(1), second.flip(2), second.flip(1, 2)]
    if second.shape[1] == second.shape[2] or shape[0] == shape[1]:
        versions += [version.mT for version in versions]
    transform = rfft2(first, s=shape).conj()
    overlaps = [irfft2(transform * rfft2(version, s=shape), s=shape).abs_() for version in versions]
    peak = torch.stack([overlap.amax((1, 2)) for overlap in overlaps]).amax(0) / count
    noise = overlaps[0].square().mean((1, 2)).sqrt() / count
    limit = (2 * math.sqrt(2 * math.log(8 * math.prod(shape))) * noise).clamp(0.2, 0.9)
    worst = (peak / limit).argmax()
    return float(peak[worst]), float(limit[worst])


def suspects(summaries: np.ndarray) -> list[tuple[int, int]]:
    """The closest pairs among realisations described by (realisation, statistic), in units of σ."""
    points = np.nan_to_num(summaries, nan=0, posinf=0, neginf=0)
    distances, neighbours = KDTree(points).query(points, 2)
    pairs = (tuple(sorted(neighbours[i].tolist())) for i in np.argsort(distances[:, 1]))
    return list(dict.fromkeys(pairs))[:SUSPECTS]
