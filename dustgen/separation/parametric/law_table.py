"""A component's law, integrated over the bands, as a polynomial in its spectral parameters.

A sampler takes each law thousands of times in every pixel, at several frequencies in every band.
But between the bounds, ln(law) is nearly linear in the `BoxCoordinates`. So a few dozen terms give
it far more precisely than the data can tell, in one product of matrices.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Self

import torch
from torch import Tensor

from dustgen.separation.parametric.coordinates import BoxCoordinates
from dustgen.separation.problem import Problem, owner_of
from dustgen.sky.components import Component
from dustgen.sky.laws import Spectrum

NODES = 14
"""Chebyshev nodes along each parameter."""
MOST_PARAMETERS, MOST_TERMS = 2, 60
TOLERANCE = 0.003
"""The largest error of the emission in any datum, over its noise."""


@dataclass(frozen=True)
class LawTable:
    """ln(law) and its derivatives, as sums of products of powers of the coordinates.

    Attributes
    ----------
    powers
        Of each coordinate in each term, (parameter, term).
    coefficients
        (1 + parameter, band, term): for ln(law), and for its derivative by each parameter.
    """

    names: list[str]
    coordinates: BoxCoordinates
    powers: Tensor
    coefficients: Tensor

    @classmethod
    def of(cls, problem: Problem, part: Component) -> Self | None:
        """The table, or None if the law has no need of one or is not smooth enough for the data."""
        names = [name for name in problem.spectral if owner_of(name) == part.name]
        has_maps = any(owner_of(name) == part.name != name for name in problem.fixed)
        if not 0 < len(names) <= MOST_PARAMETERS or has_maps or part.absorbs:
            return None
        coordinates = BoxCoordinates(names, *problem.bounds(names))
        angles = (torch.arange(NODES).to(problem.data) + 0.5) * torch.pi / NODES
        grid = torch.tensor(list(product(range(NODES), repeat=len(names))), device=angles.device).T
        x = angles.cos()[grid]
        law, slopes = problem.model.spectrum(
            part, dict(zip(names, coordinates.parameters(x), strict=True))
        )
        exact = torch.stack(
            [law.log(), *(slopes[name.partition(".")[2]]() / law for name in names)]
        )
        if not exact.isfinite().all():
            return None

        # The Chebyshev series shows which terms matter.
        tolerance = TOLERANCE / (problem.data / problem.noise).nan_to_num().abs().max().clamp(
            min=10
        )
        chebyshev = (grid[..., None] * angles[grid][:, None]).cos().prod(0)
        sizes = (exact[0] @ chebyshev.T / chebyshev.square().sum(1)).abs().amax(0)
        matters = grid[:, sizes > tolerance / 4]
        powers = grid[:, (grid[..., None] <= matters[:, None]).all(0).any(1)]
        if not 0 < powers.shape[1] <= MOST_TERMS or powers.max() > NODES - 3:
            return None
        terms = _terms(x, powers)
        coefficients = exact @ torch.linalg.pinv(terms)
        is_precise = (coefficients[0] @ terms - exact[0]).abs().max() < tolerance
        return cls(names, coordinates, powers, coefficients) if is_precise else None

    def __call__(self, values: dict[str, Tensor]) -> Spectrum:
        """As `SkyModel.spectrum`, for parameters of one shape."""
        theta = torch.stack([values[name] for name in self.names])
        terms = _terms(self.coordinates.of(theta.flatten(1)), self.powers)
        shape = (-1, *theta.shape[1:])
        law = (self.coefficients[0] @ terms).exp_().view(shape)

        def slope(row: int) -> Tensor:
            return (self.coefficients[row] @ terms).view(shape).mul_(law)

        keys = [name.partition(".")[2] for name in self.names]
        return law, {key: partial(slope, row) for row, key in enumerate(keys, 1)}


def _terms(x: Tensor, powers: Tensor) -> Tensor:
    """Π x^power, (term, point), for coordinates (parameter, point).

    Each term is an earlier one times a coordinate.
    """
    rows = {tuple(power): row for row, power in enumerate(powers.T.tolist())}
    terms = x.new_empty(len(rows), x.shape[1])
    terms[0] = 1
    for power, row in list(rows.items())[1:]:
        axis = max(range(len(power)), key=power.__getitem__)
        earlier = tuple(n - (i == axis) for i, n in enumerate(power))
        torch.mul(terms[rows[earlier]], x[axis], out=terms[row])
    return terms
