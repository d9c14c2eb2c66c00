"""Models of the count rate in each bin. They add with +."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps.base import check_memory
from dustgen.maps.core import real_values
from dustgen.maps.units import carried_conversion, carried_unit, one_number
from dustgen.separation.counts import integrals
from dustgen.separation.counts.integrals import Rates
from dustgen.sky.components import Parameter

POSITIVE = 1e-100
INDEX_RANGE = (-10.0, 10.0)
BYTES_PER_BIN = 400
MOST_PANELS = 256
"""A user's function is integrated over at most this many parts of a bin."""


@dataclass(frozen=True)
class RateModel:
    """A model of the count rate in each bin: a sum of named terms.

    Make one with `power_law`, `broken_power_law`, `gaussian_line`, `template` or `function`, and
    add them with +.

    Parameters
    ----------
    terms
        By name, functions of the bins' edges and the term's parameters, as in `integrals`.
    parameters
        Each is named after its term, as "power_law.index". Those called "norm" scale their term.
    pivots
        Fixed energies that the terms take besides their parameters, named in the same way.
    units
        Of the parameters and pivots that were given as Quantities.
    masks
        For each template, in its shape, which values are masked.
    """

    terms: dict[str, Callable[..., Rates]]
    parameters: dict[str, Parameter]
    pivots: dict[str, float] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    masks: tuple[np.ndarray, ...] = field(default=(), compare=False)

    def __add__(self, other: "RateModel") -> "RateModel":
        twice = self.terms.keys() & other.terms.keys()
        if twice:
            raise DustgenError(f"two terms are called {min(twice)}: give one of them another name=")
        return RateModel(
            self.terms | other.terms,
            self.parameters | other.parameters,
            self.pivots | other.pivots,
            self.units | other.units,
            self.masks + other.masks,
        )

    def with_parameter(self, name: str, **changes: Any) -> "RateModel":
        """Change how one parameter is fitted.

        Parameters
        ----------
        name
            Such as "line.energy".
        **changes
            Any of `value`, `lower`, `upper`, `free`, and a Gaussian `prior=(mean, sigma)`.

        Returns
        -------
        RateModel
            A changed copy.
        """
        self._check_name(name)
        for key in changes.keys() & {"value", "lower", "upper", "prior"}:
            changes[key] = _bare(changes[key], f"the {key} of {name}", self.units.get(name, ""))
        changed = self.parameters[name].changed(name, **changes)
        return replace(self, parameters=self.parameters | {name: changed})

    def in_unit(self, unit: str | None) -> "RateModel":
        """Convert the energies that were given as Quantities to bare numbers.

        Parameters
        ----------
        unit
            That of the bins' edges, or None if they have none.

        Returns
        -------
        RateModel
            A copy without units.
        """
        parameters, pivots = dict(self.parameters), dict(self.pivots)
        for name, own in self.units.items():
            if unit is None:
                raise DustgenError(
                    f"{name} is in {own}, but the edges have no unit: give them as a Quantity too"
                )
            factor = carried_conversion(own, unit)
            if name in pivots:
                pivots[name] *= factor
            else:
                parameters[name] = _scaled(parameters[name], factor)
        return replace(self, parameters=parameters, pivots=pivots, units={})

    def rates(self, edges: ArrayLike, values: Mapping[str, Any] | None = None) -> Tensor:
        """Integrate the model over bins.

        Parameters
        ----------
        edges
            The energies (bin + 1,) of the bins' edges.
        values
            Parameters by name, such as a fit's `values`. The others have the model's own.

        Returns
        -------
        Tensor
            The counts per unit exposure, (bin,).
        """
        if self.units:
            return self.in_unit(carried_unit(edges)).rates(edges, values)
        check_memory(np.shape(edges), BYTES_PER_BIN, "use fewer bins")
        bounds = np.array(edges, float)
        terms = [
            self.terms[term](bounds, **given)[0] for term, given in self.arguments(values).items()
        ]
        return torch.from_numpy(np.sum(terms, 0))

    def arguments(self, values: Mapping[str, Any] | None = None) -> dict[str, dict[str, float]]:
        """The parameters and pivots of each term.

        Parameters
        ----------
        values
            As in `rates`.

        Returns
        -------
        dict
            By term, and then by name.
        """
        settings = {name: p.value for name, p in self.parameters.items()} | self.pivots
        for name, value in (values or {}).items():
            # A fit's values may hold those of other terms too, which are passed over.
            if name in settings:
                settings[name] = value
            elif name.rpartition(".")[0] in ("", *self.terms):
                self._check_name(name)

        arguments: dict[str, dict[str, float]] = {term: {} for term in self.terms}
        for name, value in settings.items():
            term, _, key = name.rpartition(".")
            arguments[term][key] = float(value)
        return arguments

    def _check_name(self, name: str) -> None:
        if name not in self.parameters:
            raise DustgenError(
                f"the model has no parameter {name!r}: choose from {', '.join(self.parameters)}"
            )


def power_law(
    norm: float = 1.0, index: float = -2.0, *, pivot: float = 1.0, name: str = "power_law"
) -> RateModel:
    """The spectrum dN/dE = norm × (E / pivot)^index.

    Parameters
    ----------
    norm
        The counts per unit exposure and unit energy at the pivot.
    index
        From −10 to 10.
    pivot
        A fixed energy: a Quantity, or a number in the unit of the bins' edges.
    name
        The term's name, with which those of its parameters begin.

    Returns
    -------
    RateModel
        Its values are where a fit starts.
    """
    return _term(name, integrals.power_law, pivot, norm=(norm, 0), index=(index, *INDEX_RANGE))


def broken_power_law(
    norm: float,
    energy: float,
    alpha: float = -1.0,
    beta: float = -2.5,
    *,
    pivot: float = 1.0,
    name: str = "broken",
) -> RateModel:
    """The spectrum dN/dE = norm × (E / pivot)^alpha up to a break, and ∝ E^beta from there.

    Parameters
    ----------
    norm
        The counts per unit exposure and unit energy of the lower branch at the pivot.
    energy, pivot
        The break, and a fixed energy: Quantities, or numbers in the unit of the bins' edges.
    alpha, beta
        The indices below and above the break, from −10 to 10.
    name
        The term's name, with which those of its parameters begin.

    Returns
    -------
    RateModel
        Its values are where a fit starts.
    """
    indices = {"alpha": (alpha, *INDEX_RANGE), "beta": (beta, *INDEX_RANGE)}
    return _term(
        name,
        integrals.broken_power_law,
        pivot,
        norm=(norm, 0),
        energy=(energy, POSITIVE),
        **indices,
    )


def gaussian_line(norm: float, energy: float, width: float, *, name: str = "line") -> RateModel:
    """A line: dN/dE = norm × exp(−(E − energy)² / 2 width²) / (√(2π) width).

    Parameters
    ----------
    norm
        The counts per unit exposure in the whole line.
    energy, width
        Its centre and standard deviation: Quantities, or numbers in the unit of the bins' edges.
    name
        The term's name, with which those of its parameters begin.

    Returns
    -------
    RateModel
        Its values are where a fit starts.
    """
    ranges = {"norm": (norm, 0), "energy": (energy,), "width": (width, POSITIVE)}
    return _term(name, integrals.gaussian_line, None, **ranges)


def template(rates: ArrayLike, norm: float = 1.0, *, name: str = "template") -> RateModel:
    """A multiple of given rates, such as a map of dust for the gamma rays from its gas.

    Parameters
    ----------
    rates
        One for each bin or pixel, in the shape of the counts. Masked ones are left out of a fit.
    norm
        The factor that turns them into counts per unit exposure.
    name
        The term's name, with which those of its parameters begin.

    Returns
    -------
    RateModel
        Its values are where a fit starts.
    """
    check_memory(getattr(rates, "shape", ()), BYTES_PER_BIN, "use fewer bins")
    values = real_values(rates).astype(float)
    mask = np.broadcast_to(np.ma.getmask(rates), values.shape)
    pattern = np.where(mask, 0.0, values).ravel()
    if not (np.isfinite(pattern) & (pattern >= 0)).all():
        raise DustgenError(
            f"the template {name} has negative or missing values: mask them, as "
            "np.ma.masked_invalid does"
        )

    def integral(edges: np.ndarray, norm: float) -> Rates:
        bins = len(edges) - 1
        if bins != len(pattern):
            raise DustgenError(f"the template {name} has {len(pattern)} values for {bins} bins")
        return norm * pattern, {"norm": pattern}

    return replace(_term(name, integral, None, norm=(norm, 0)), masks=(mask,))


def function(
    density: Callable[..., Tensor], *, name: str = "function", **parameters: float
) -> RateModel:
    """Any spectrum dN/dE, which is integrated over each bin numerically.

    Parameters
    ----------
    density
        `density(energy, **parameters)`, written in torch and acting element by element. It gives
        counts per unit exposure and unit energy.
    name
        The term's name, with which those of its parameters begin.
    **parameters
        Their starting values.

    Returns
    -------
    RateModel
        Its values are where a fit starts.
    """
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(8))

    def quadrature(low: Tensor, high: Tensor, panels: int, values: dict[str, Tensor]) -> Tensor:
        """Gauss-Legendre in each of some parts of a bin, equal in ln E if energies are positive."""
        steps = torch.linspace(0, 1, panels + 1, dtype=low.dtype, device=low.device)[:, None]
        ends = low * (high / low) ** steps if low[0] > 0 else low + (high - low) * steps
        half = ends.diff(dim=0) / 2
        energy = ends[:-1] + half * (1 + nodes[:, None, None])
        return (weights[:, None, None] * half * density(energy, **values)).sum((0, 1))

    @torch.enable_grad()
    def integral(edges: np.ndarray, **given: float) -> Rates:
        low, high = torch.from_numpy(edges[:-1]), torch.from_numpy(edges[1:])
        # With a copy of the parameters in each bin, one backward pass gives a whole Jacobian.
        values = {key: torch.full_like(low, x).requires_grad_() for key, x in given.items()}
        # Halve the panels until that changes nothing, for wide bins and narrow features.
        panels = 2
        rates = quadrature(low, high, panels, values)
        while panels < MOST_PANELS and panels * len(low) < 2**18:
            panels *= 2
            coarser = rates
            rates = quadrature(low, high, panels, values)
            if torch.allclose(coarser, rates, rtol=1e-7, atol=1e-14 * rates.abs().max().item()):
                break
        if rates.requires_grad:
            rates.sum().backward(inputs=list(values.values()))
        slopes = {
            key: 0 * edges[1:] if x.grad is None else x.grad.numpy() for key, x in values.items()
        }
        return rates.detach().numpy(), slopes

    return _term(name, integral, None, **{key: (value,) for key, value in parameters.items()})


def _term(
    name: str, integral: Callable[..., Rates], pivot: Any, /, **ranges: tuple[Any, ...]
) -> RateModel:
    """A model of one term. Each parameter comes as its value and then any bounds."""
    parameters, pivots, units = {}, {}, {}
    for key, (given, *bounds) in ranges.items():
        label = f"{name}.{key}"
        unit = None if key == "norm" else carried_unit(given)
        p = Parameter(one_number(given, label, unit or ""), *bounds)
        if not p.lower <= p.value <= p.upper:
            raise DustgenError(
                f"{label} is {p.value}: give a value from {round(p.lower, 9):g} to {p.upper:g}"
            )
        parameters[label], units[label] = p, unit
    if pivot is not None:
        label = f"{name}.pivot"
        units[label] = carried_unit(pivot)
        pivots[label] = one_number(pivot, label, units[label] or "")
        if not pivots[label] > 0:
            raise DustgenError(f"{label} is {pivot}: give a positive energy")
    quantities = {label: unit for label, unit in units.items() if unit}
    return RateModel({name: integral}, parameters, pivots, quantities)


def _bare(given: Any, what: str, unit: str) -> Any:
    """A setting of a parameter, or a pair of them, with any Quantity as a number in `unit`."""
    if np.iterable(given) and not isinstance(given, str):
        return tuple(_bare(item, what, unit) for item in given)
    return one_number(given, what, unit) if carried_unit(given) else given


def _scaled(p: Parameter, factor: float) -> Parameter:
    prior = p.prior and (p.prior[0] * factor, p.prior[1] * factor)
    return replace(
        p, value=p.value * factor, lower=p.lower * factor, upper=p.upper * factor, prior=prior
    )
