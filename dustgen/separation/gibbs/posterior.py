"""From the draws of a group of fields to its maps and named samples."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from dustgen.maps.geometry import eb_names
from dustgen.separation.gibbs.chains import Draw
from dustgen.separation.gibbs.model import MixingModel
from dustgen.separation.gibbs.patch import ObservedPatch
from dustgen.separation.harmonic.unmixing import unmixing
from dustgen.separation.problem import owner_of

MOST_NEGATIVE = 0.02
"""An intensity that is clearly negative in a larger share of the pixels has lost its zero level."""


@dataclass
class PatchPosterior:
    """Running sums over draws. Maps are on the working grid, with a field axis before (y, x).

    Attributes
    ----------
    unit
        The data's unit per noise, (band, field).
    traces
        The draws of everything but the amplitudes.
    sums, count
        Over the draws that have amplitudes. Those are summed about an `origin`, to keep precision.
    """

    patch: ObservedPatch
    model: MixingModel
    unit: Tensor
    traces: list[Draw] = field(default_factory=list)
    sums: dict[str, Tensor] = field(default_factory=dict)
    origin: Tensor | None = None
    count: int = 0

    def add(self, draw: Draw) -> None:
        """Count in one sweep of all the chains."""
        self.traces.append(draw._replace(amplitudes=None, residual=None))
        if draw.amplitudes is None or draw.residual is None:
            return
        model = self.model
        amplitudes = (draw.amplitudes / model.lengths[:, None, None]).movedim(2, 0)
        if self.origin is None:
            self.origin = amplitudes.mean(1)
        change = amplitudes - self.origin[:, None]
        terms = {
            "emission": torch.einsum("cbi,cfiyx->ifbyx", model.laws(draw.x), draw.amplitudes),
            "change": change.sum(1),
            "square": change.square().sum(1),
            "monopoles": draw.monopoles.sum(0),
            "gradients": draw.gradients.sum(0),
            "residual": draw.residual * len(draw.x),
        }
        for name in model.varying:
            own, moment = amplitudes[list(model.own_and_moment(name))]
            terms[name] = torch.stack([own * own, own * moment, moment * moment]).sum((1, 2))
        for name, term in terms.items():
            self.sums[name] = self.sums.get(name, 0) + term
        self.count += len(draw.x)

    def maps(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The means and standard deviations of the amplitudes and the spectral parameters."""
        amplitudes, spreads = self._amplitudes()
        names = self.model.sky.amplitudes
        found = {name: (amplitudes[i], spreads[i]) for i, name in enumerate(names)}
        for name, draws in self.model.spectral_values(self._trace("x")).items():
            found[name] = draws.mean(), draws.std()
        for name in self.model.varying:
            found[name] = self._ratio(name) if self.has_zero_levels(name) else self._typical(name)
        means = {name: mean.expand_as(amplitudes[0]) for name, (mean, _) in found.items()}
        errors = {name: error.expand_as(amplitudes[0]) for name, (_, error) in found.items()}
        return means, errors

    def _amplitudes(self) -> tuple[Tensor, Tensor]:
        """The means and standard deviations of all columns, (column, field, y, x)."""
        assert self.origin is not None
        change = self._mean("change")
        variance = self._mean("square") - change**2
        return self.origin + change, variance.clamp(min=0).sqrt()

    def _ratio(self, name: str) -> tuple[Tensor, Tensor]:
        """A varying parameter and its error: moment / amplitude, fitted over draws and fields."""
        own_squared, product, moment_squared = self._mean(name)
        departure = product / own_squared
        variance = moment_squared / own_squared - departure**2
        parameter = self.model.sky.parameters[name]
        mean = (parameter.value + departure).clamp(parameter.lower, parameter.upper)
        return mean, variance.clamp(min=0).sqrt()

    def _typical(self, name: str) -> tuple[Tensor, Tensor]:
        """The one value that describes the fluctuations, and how far pixels may depart from it."""
        draws = self._typical_draws(name)
        own, rest = self._own_and_rest(name)
        variation = rest.var(-1).sum() / own.var(-1).sum()
        return draws.mean(), (draws.var() + variation).sqrt()

    def has_zero_levels(self, name: str) -> bool:
        """Whether the zero levels can be those of the sky, as the map of a varying parameter needs.

        They cannot if an intensity is negative, or if the mean of the maps has another spectrum
        than any of their fluctuations.
        """
        own, rest = self._own_and_rest(name)
        column, _ = self.model.own_and_moment(name)
        _, errors = self._amplitudes()
        is_negative = own < -3 * errors[column][:, self.patch.domain.valid]
        if self.patch.fields == ("I",) and is_negative.double().mean() > MOST_NEGATIVE:
            return False
        departure = rest.mean(-1).norm() / own.square().mean(-1).sum().sqrt()
        return bool(departure < self._typical(name)[1])

    def _own_and_rest(self, name: str) -> tuple[Tensor, Tensor]:
        """An amplitude, and what one value of its parameter leaves of the moment, by pixel."""
        amplitudes = self._amplitudes()[0][..., self.patch.domain.valid]
        own, moment = amplitudes[list(self.model.own_and_moment(name))]
        slope = self._typical_draws(name).mean() - self.model.sky.parameters[name].value
        return own, moment - slope * own

    def degrees_of_freedom(self) -> Tensor:
        """The degrees of freedom, (field, y, x), of a χ² with the median of the residual's.

        The fit takes the share s of the noise along each axis in the space of bands, and less where
        there is an excess e. With λ = 1 − s, the median of χ² is about Σλ − (2/3) Σλ³ / Σλ².
        """
        taken = 1 - torch.linalg.eigvalsh(self._mean("residual")).clamp(1e-9, 1)
        excess = self.patch.excess.mean(1)[..., None]
        left = (1 - taken) / (1 - taken * excess)
        return left.sum(-1) + 2 / 3 * (1 - left.pow(3).sum(-1) / left.square().sum(-1))

    def band_weights(self) -> Tensor:
        """The weights, (component, band), that take the bands in µK_RJ to the amplitudes."""
        model = self.model
        weights = unmixing(model.laws(self._trace("x").mean((0, 1)))) / self.patch.noise
        return (weights / model.lengths[:, None])[: len(model.sky.amplitudes)]

    def emission(self) -> dict[str, Tensor]:
        """What the components and offsets add to the data: (band, field, y, x) in µK_RJ."""
        patch = self.patch
        parts: dict[str, Tensor] = {}
        columns = patch.smoothed(self._mean("emission"))
        for name, maps in zip(self.model.columns, columns, strict=True):
            component = owner_of(name)
            parts[component] = parts.get(component, 0) + maps
        gradients = torch.einsum("ba,ayx->byx", self._mean("gradients"), patch.ramps)
        parts["offsets"] = self._mean("monopoles")[..., None, None] + gradients
        noise = patch.noise[:, None, None, None]
        return {name: maps.transpose(0, 1) * noise for name, maps in parts.items()}

    def samples(self) -> dict[str, Tensor]:
        """The draws, (chain, draw, ...), of spectral parameters, instrument and CMB band powers."""
        model, patch = self.model, self.patch
        x = self._trace("x")
        samples = model.spectral_values(x)
        for name in model.varying:
            samples[name] = self._typical_draws(name)
        samples["gain"], samples["shift"] = model.calibration(x)
        on_sphere = patch.shells.geometry.on_sphere
        if patch.templates.any():
            samples["monopole"] = (self._trace("monopoles").mT * self.unit).squeeze(-1)
        if patch.fields == ("I",):
            samples["dipole" if on_sphere else "gradient"] = self._trace("gradients") * self.unit
        if "cmb" in model.columns:
            cmb = model.columns.index("cmb")
            power = (self._trace("rms")[..., cmb] / model.lengths[cmb]) ** 2 * patch.band_power
            for index, name in enumerate(eb_names(patch.fields)):
                spectrum = "TT" if name == "I" else name + name
                if name != "B" or patch.measures_b:
                    samples[f"cmb.{spectrum}"] = power[:, :, index, : patch.reported_bins]
        return samples

    def _typical_draws(self, name: str) -> Tensor:
        """Of the one value of a varying parameter that best describes the fluctuations.

        Its departure from the model's is the regression of the moment on the component's amplitude.
        """
        model = self.model
        x = self._trace("x")
        coupling = model.coupling(x, model.laws(x)) / model.lengths[:, None]
        own, moment = model.own_and_moment(name)
        departure = coupling[..., moment, own] / coupling[..., own, own]
        return model.sky.parameters[name].value + departure

    def _mean(self, name: str) -> Tensor:
        return self.sums[name] / self.count

    def _trace(self, name: str) -> Tensor:
        return torch.stack([getattr(draw, name) for draw in self.traces], 1)
