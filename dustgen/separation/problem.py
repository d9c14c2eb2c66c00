"""What is to be fitted: pixels, a sky model, and the limit on the synchrotron spectrum."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from scipy.special import chdtri
from torch import Tensor

from dustgen.separation.goodness import FALSE_ALARM
from dustgen.sky import laws
from dustgen.sky.fitting import Fit
from dustgen.sky.model import SkyModel, Values

INDEX, CURVATURE = "synchrotron.beta", "synchrotron.curvature"
THIN_ABOVE = 5.0
"""GHz. At higher frequencies free-free emission is linear in the emission measure."""


@dataclass(frozen=True)
class IndexLimit:
    """Bounds on β + ½ C ln(500 GHz / ν₀), the mean synchrotron index up to 500 GHz.

    They keep a spectrum of curvature C from turning upwards (Jew et al. 2019).
    """

    lower: float
    upper: float
    nu0: float

    @property
    def lever(self) -> float:
        """½ ln(500 GHz / ν₀)."""
        return math.log(500 / self.nu0) / 2

    def nearest(self, beta: Tensor, curvature: Tensor) -> Tensor:
        """The allowed index nearest to β."""
        return beta.clamp(self.lower - self.lever * curvature, self.upper - self.lever * curvature)

    def broken(self, values: dict[str, Tensor]) -> Tensor:
        """Where the parameters are beyond the limit."""
        return (self.nearest(values[INDEX], values[CURVATURE]) - values[INDEX]).abs() > 0

    def imposed(self, model: SkyModel) -> SkyModel:
        """A copy of a model in which an index beyond the limit acts as the nearest allowed one.

        A fit of it slides along the limit.
        """
        other = copy.copy(model)
        other.components = tuple(
            replace(c, law=self._law) if c.name == "synchrotron" else c for c in model.components
        )
        return other

    def _law(self, nu: Tensor, beta: Tensor, curvature: Tensor, *, nu0: float) -> laws.Spectrum:
        nearest = self.nearest(beta, curvature)
        value, slopes = laws.synchrotron(nu, nearest, curvature, nu0=nu0)
        return value, {
            "beta": lambda: slopes["beta"]() * (nearest == beta),
            "curvature": lambda: (
                slopes["curvature"]() - self.lever * slopes["beta"]() * (nearest != beta)
            ),
        }


@dataclass(frozen=True)
class Problem:
    """Pixels whose fields, such as Q and U, have the same spectral parameters.

    Attributes
    ----------
    data, noise
        (pixel, field, band), in the model's unit. Missing data are NaN.
    fixed
        Parameters held at a map: (pixel, field) for amplitudes, and (pixel, 1) for the rest.
    zero_levels
        Whether the means of the maps are those of the sky.
    """

    model: SkyModel
    data: Tensor
    noise: Tensor
    fixed: dict[str, Tensor] = field(default_factory=dict)
    limit: IndexLimit | None = None
    zero_levels: bool = True

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, pixels: Tensor) -> "Problem":
        if pixels.dtype == torch.bool and pixels.all():
            return self
        data = self.data[pixels]
        noise = self.noise[:1].expand_as(data) if self.has_even_noise else self.noise[pixels]
        return replace(self, data=data, noise=noise, fixed=take(self.fixed, pixels))

    @property
    def has_even_noise(self) -> bool:
        """Whether the `noise` is that of one pixel, repeated without copies."""
        return self.noise.stride(0) == 0

    @property
    def linear(self) -> list[str]:
        """The free amplitudes."""
        return [name for name in self.model.free if name in self.model.amplitudes]

    @property
    def spectral(self) -> list[str]:
        """The free spectral parameters."""
        return [name for name in self.model.free if name not in self.model.amplitudes]

    @property
    def weight(self) -> Tensor:
        """1 / noise, and 0 for missing data."""
        return torch.where(self.data.isfinite(), 1 / self.noise, 0.0)

    @cached_property
    def data_count(self) -> Tensor:
        """The number of data in each pixel."""
        count = torch.full((len(self),), self.data.shape[1:].numel(), device=self.data.device)
        # A sum is the quickest way to find the few pixels that lack something.
        lacking = ~self.data.sum((1, 2)).isfinite()
        count[lacking] = self.data[lacking].isfinite().sum((1, 2))
        return count

    @property
    def complete(self) -> Tensor:
        """The pixels that have data in every field and band."""
        return self.data_count == self.data.shape[1:].numel()

    def holding(self, values: dict[str, Tensor]) -> "Problem":
        """The problem with more parameters fixed."""
        model = self.model
        for name in values:
            model = model.with_parameter(name, free=False)
        return replace(self, model=model, fixed=self.fixed | values)

    def bounds(self, names: list[str]) -> Tensor:
        """The lower and upper bounds of some parameters, (2, parameter)."""
        parameters = [self.model.parameters[name] for name in names]
        return self.data.new_tensor([[p.lower for p in parameters], [p.upper for p in parameters]])

    def priors(self, names: list[str]) -> Tensor:
        """The means and precisions, 1 / σ², of Gaussian priors: (2, parameter). 0 where none."""
        priors = [self.model.parameters[name].prior or (0.0, math.inf) for name in names]
        means = [mean for mean, _ in priors]
        return self.data.new_tensor([means, [sigma**-2 for _, sigma in priors]])

    def unbounded(self) -> "Problem":
        """The problem with amplitudes of either sign."""
        model = self.model
        for name in self.linear:
            model = model.with_parameter(name, lower=-torch.inf, upper=torch.inf)
        return replace(self, model=model)

    def has_enough_bands(self, shared: list[str]) -> Tensor:
        """The pixels with as many data as parameters of their own, not counting those with priors.

        If even a complete pixel has too few, it passes here so that the fit can say why.
        """
        own = [name for name in self.model.free if name not in shared]
        unknowns = sum(self.model.parameters[name].prior is None for name in self.rows(own))
        needed = min(max(unknowns, 1), self.data[0].numel())
        return self.data_count >= needed

    def is_linear_given(self, shared: list[str]) -> bool:
        """Whether some spectral parameters fix one mixing matrix, whose amplitudes are all free."""
        amplitudes = [self.model.parameters[name] for name in self.model.amplitudes]
        absorbs = any(part.absorbs for part in self.model.components)
        is_opaque = absorbs and min(band.freq for band in self.model.bands) < THIN_ABOVE
        is_free = all(amplitude.free and not amplitude.prior for amplitude in amplitudes)
        return is_free and not (is_opaque or self.fixed or set(self.spectral) - set(shared))

    def outliers(self, chi2: Tensor, factor: float = 1.0) -> Tensor:
        """The pixels whose χ² neither the noise nor a typical pixel comes near, as at a source."""
        count = self.data[0].numel()
        typical = (chi2.nanmedian() / count).clamp(min=1)
        return chi2 > factor * typical * float(chdtri(count, FALSE_ALARM))

    def freedom(self, found: Fit, shared: Sequence[str] = ()) -> Tensor:
        """The degrees of freedom of each pixel's χ²: its data, less the parameters fitted to them.

        A parameter does not count if it is at a bound, or belongs to an absent component. One with
        a Gaussian prior counts for 1 − σ² / σ_prior².
        """
        freedom = self.data_count.double()
        for name in self.model.free:
            if name in shared:
                continue
            parameter, value = self.model.parameters[name], found.values[name]
            counts = ((value > parameter.lower) & (value < parameter.upper)).double()
            if parameter.prior:
                from_prior = (found.errors[name] / parameter.prior[1]).square()
                counts *= 1 - from_prior.nan_to_num().clamp(max=1)
            owner = owner_of(name)
            if owner != name and owner in found.values:
                counts *= (found.values[owner] != 0).any(1, keepdim=True)
            freedom -= counts.sum(1)
        return freedom.clamp(min=0)

    def rows(self, names: list[str]) -> list[str]:
        """The name of each unknown of a pixel: an amplitude's is repeated for every field."""
        rows = []
        for name in names:
            rows += [name] * (self.data.shape[1] if name in self.model.amplitudes else 1)
        return rows

    def columns(self, values: Values, names: list[str]) -> Tensor:
        """∂(emission / noise) / ∂(each of the `rows` of `names`): (row, field × band, pixel)."""
        slopes = self.model.jacobian(values, names).permute(3, 1, 2, 0) * self.weight.movedim(0, -1)
        # The amplitude in one field changes that field alone.
        own_field = torch.eye(self.data.shape[1], device=slopes.device)[..., None, None]
        columns = []
        for name, slope in zip(names, slopes, strict=True):
            columns.append(slope * own_field if name in self.model.amplitudes else slope[None])
        return torch.cat(columns).flatten(1, 2)

    def penalty(self, values: Values) -> list[Tensor]:
        """((θ − mean) / σ)² for each free parameter among `values` that has a Gaussian prior."""
        terms = []
        for name in self.model.free:
            prior = self.model.parameters[name].prior
            if prior and name in values:
                terms.append(((torch.as_tensor(values[name]) - prior[0]) / prior[1]) ** 2)
        return terms


def owner_of(name: str) -> str:
    """The component that a parameter belongs to: "dust" for "dust.beta", and for "dust"."""
    return name.partition(".")[0]


def take(values: dict[str, Tensor], pixels: Tensor) -> dict[str, Tensor]:
    """The parameters of some of the pixels."""
    return {name: x[pixels] for name, x in values.items()}
