"""What samples are held against: the example under bootstrap weights, and its Gaussian twin."""

import math

import numpy as np
import torch
from torch import Tensor

from dustgen.maps.domain import Domain
from dustgen.runtime import generator
from dustgen.stats import bootstrap_weights, gaussian_twins
from dustgen.stats.weighted import weighted_field
from dustgen.validation.compared import ComparedMaps, compared_maps
from dustgen.validation.plan import ComparisonPlan

BOOTSTRAP_DRAWS = 200
BOOTSTRAP_CYCLES = 3.0
"""Across the valid area."""
BOOTSTRAP_CELLS = 24
"""Along each side of the valid area. A draw has one weight per cell."""
STREAM = 0x7A11D
"""The key of the random streams of the bootstrap and of the Gaussian field."""


def bootstrap(domain: Domain, *key: int) -> Tensor:
    """Equal weights, and then the bootstrap's draws, (1 + draw, row, column)."""
    # The patches shrink until as many lie on the valid pixels as a full map would have.
    pixels = math.prod(domain.shape)
    zoom = min(math.sqrt(pixels / domain.area), 4)
    cells = (round(BOOTSTRAP_CELLS * zoom * side / math.sqrt(pixels)) for side in domain.shape)
    rows, columns = np.clip(list(cells), 1, domain.shape).tolist()
    draws = bootstrap_weights(
        (rows, columns), generator(STREAM, *key), BOOTSTRAP_DRAWS, cycles=BOOTSTRAP_CYCLES * zoom
    )
    return torch.cat([torch.ones(1, rows, columns), draws]).to(domain.valid.device)


def gaussian_field(
    plan: ComparisonPlan, example: np.ndarray, domain: Domain, *key: int
) -> ComparedMaps:
    """A Gaussian field with the auto and cross spectra of an example's stretched channels."""
    device = domain.valid.device
    stretches = [stretch for band in plan.stretches for stretch in band.values()]
    channels = torch.tensor(example, dtype=torch.float64, device=device).flatten(0, 1)
    x = torch.stack([s.forward(image) for s, image in zip(stretches, channels, strict=True)])
    x = weighted_field(domain.embed(x), domain)
    x = gaussian_twins(x[None], generator(STREAM, 1, *key))[0]

    channels = torch.stack([s.inverse(image) for s, image in zip(stretches, x, strict=True)])
    values = channels.unflatten(0, plan.example.sizes[1:3]).cpu().numpy()
    whole = Domain.from_mask(np.ones(domain.shape, bool), periodic=True, device=device)
    return compared_maps(plan, values, whole)
