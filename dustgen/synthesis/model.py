"""A generative model of some examples: plain data, and the realisations that are drawn from it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dustgen.display import card
from dustgen.errors import DustgenError, whole_number
from dustgen.io.manifest import MOST_REALISATIONS
from dustgen.io.output import PathLike
from dustgen.maps import Maps
from dustgen.maps.blanks import mask_blanks
from dustgen.maps.domain import Domain
from dustgen.maps.summary import facts
from dustgen.runtime import Progress, computation, pick_device, pick_seed
from dustgen.sky.continuation import continue_spectrum
from dustgen.stats.scales import Scales
from dustgen.synthesis import cost
from dustgen.synthesis.description import Description
from dustgen.synthesis.envelope import Envelope
from dustgen.synthesis.examples import each_example, example_sets, like_example, with_five_axes
from dustgen.synthesis.fitting import Bootstrap, Fit, FittedModel, fit
from dustgen.synthesis.flat import (
    FlatMaps,
    check_something_is_drawn,
    cost_on,
    first_given,
    shape_of,
)
from dustgen.synthesis.given import checked_given
from dustgen.synthesis.holding import held_values
from dustgen.synthesis.intake import Intake, flat_examples
from dustgen.synthesis.model_file import PackedModel, pack, read_model, unpack, write_model
from dustgen.synthesis.parametrisation import total_loss
from dustgen.synthesis.settings import FITTED, ModelSettings
from dustgen.synthesis.setup import ChannelMaps
from dustgen.synthesis.sphere.request import SkyRequest
from dustgen.synthesis.sphere.skies import Skies, check_room, flat_only, sky_settings
from dustgen.synthesis.statistics import MODELS, Named, is_measured
from dustgen.synthesis.statistics.base import LossWeights
from dustgen.synthesis.target import measure
from dustgen.synthesis.uneven import envelope_maps, envelope_of
from dustgen.wph.operation import uncompiled
from dustgen.wph.wavelets import Shape


class Model:
    """The statistics of one example or many, from which new realisations are drawn.

    A realisation is noise that gradient descent has brought to a draw of those statistics: a
    microcanonical model (Bruna & Mallat 2019).

    Parameters
    ----------
    example
        Flat `Maps` of one realisation or many, or a list of such. They have the same fields, bands,
        pixels and beams, and may differ in size, edges and masks. Of a whole sky, which may be
        masked, the model learns the texture from tiles, and keeps the large scales.
    model
        "default"; "paper" for that of Régaldo-Saint Blancard et al. (2023); "gaussian" for its
        baseline.
    scatter
        "natural" makes realisations differ as independent skies would, and "none" gives each the
        examples' mean statistics. The first is the default model's choice when nothing is given.
    iterations
        The most steps that a descent takes.
    size
        Of the realisations: one side or (height, width), in pixels. By default the first example's.
    out_freqs
        Bands to continue each pixel's spectrum to, in GHz.
    beta, temperature
        For `out_freqs`: the index and the temperature in K, which a one-band example needs.
    lmin, lmax
        The multipoles to model; by default all that the examples resolve.
    J, L
        The numbers of wavelet octaves and directions.
    given
        The default for `sample`. Its bands are modelled first, and the others from them.
    given_lmax
        Hold given maps, or the template of a whole sky, only up to this multipole.
    emphasis
        Weights of the default model's statistics, by the names in `LossWeights`.
    envelope
        The gradient, plane or bright cloud that realisations get: "example" for the example's, if
        it is uneven; "none" for the texture alone; or `Maps` or a file, for theirs.
    keep_noise
        Learn the example's noise with its dust. By default, noise that it states or plainly shows
        is left out.
    halves
        Two `Maps` of the example's sky with independent noise, such as half-mission maps, which
        describe its noise.
    device
        "auto", "cpu", "cuda" or "cuda:N".
    progress
        Called with the number of examples that have been measured, and their total.

    Attributes
    ----------
    fitted
        The plain data that `save` writes.
    settings
        The `ModelSettings`.
    """

    _last_skies: Skies | None

    @computation()
    def __init__(
        self,
        example: Maps | Sequence[Maps],
        *,
        model: str = "default",
        scatter: str | None = None,
        iterations: int | None = None,
        size: int | str | tuple[int, int] | None = None,
        out_freqs: Any = None,
        beta: float | None = None,
        temperature: float | None = None,
        lmin: float | None = None,
        lmax: float | None = None,
        J: int | None = None,
        L: int = 4,
        given: Maps | None = None,
        given_lmax: float | None = None,
        emphasis: Mapping[str, float] | None = None,
        envelope: Maps | PathLike = "example",
        keep_noise: bool = False,
        halves: Sequence[Maps] | None = None,
        device: str | torch.device = "auto",
        progress: Progress | None = None,
    ) -> None:
        keywords = locals()
        names = [field.name for field in dataclasses.fields(ModelSettings)]
        settings = ModelSettings(**{name: keywords[name] for name in names})
        device = pick_device(device)
        sets, of_the_sky = flat_examples(example, halves, device)
        first = next(each_example(sets))
        self._configure(first[:0], settings, given, device)

        # The largest example must fit in memory too.
        largest = max((maps.shape for maps in sets), key=math.prod)
        cost.check_room(cost_on(largest, self.template, settings, self.device))
        held = first_given(self.given, self.template, settings)
        grid = held.grid if held else settings.size
        bands = held.bands_given_first if held else None
        intake = Intake(sets, halves, settings, device)
        fitted, *bootstraps = fit(intake, settings, grid, bands, progress)
        fitted = dataclasses.replace(fitted, **of_the_sky)
        # Through its stored form, so that a saved model rounds as this one does.
        fitted = dataclasses.replace(unpack(pack(fitted), device), template=fitted.template)
        self._adopt(fitted, *bootstraps)

    @classmethod
    def load(cls, path: PathLike, *, device: str | torch.device = "auto", **settings: Any) -> Self:
        """A model that `save` or `dustgen fit` wrote. It draws the same realisations.

        Parameters
        ----------
        path
            An HDF5 file.
        device
            Where to compute.
        **settings
            Any keywords of `Model` but those that shape the fit: `model`, `J`, `L`, `lmin`, `lmax`,
            `keep_noise`, `halves`.
        """
        return cls.unpacked(read_model(path), device, **settings)

    @classmethod
    @computation()
    def unpacked(cls, packed: PackedModel, device: str | torch.device, **changes: Any) -> Self:
        """The inverse of `packed`, on a device, with some `changes` of settings as in `load`."""
        device, given = pick_device(device), changes.pop("given", None)
        fitted = unpack(packed, device)
        settings = ModelSettings.of(fitted.settings | changes)
        for name in FITTED:
            own = getattr(ModelSettings.of(fitted.settings), name)
            if getattr(settings, name) != own:
                how = f"no {name} given" if own is None else f"{name} = {own!r}"
                raise DustgenError(
                    f"{name} shapes the fit, which was made with {how}: fit the model again to "
                    "change it"
                )
        for kind in MODELS[settings.model]:
            if is_measured(kind.name, settings.emphasis) and kind.name not in fitted.parameters:
                raise DustgenError(
                    f"the model was fitted with an emphasis of 0 on {kind.name}, and so lacks that "
                    "statistic: keep the 0, or fit the model again"
                )
        model = cls.__new__(cls)
        model._configure(fitted.template, settings, given, device)
        model._adopt(fitted)
        return model

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the model and its settings, but neither its examples' pixels nor any given maps.

        Of a whole-sky example it keeps a coarse map.

        Parameters
        ----------
        path
            An HDF5 file, which ends in .h5 or .hdf5.
        overwrite
            Whether to replace a file that exists.
        """
        write_model(self.packed(), path, overwrite)

    @computation()
    def packed(self, *, with_scatter: bool = True) -> PackedModel:
        """The model as JSON and NumPy arrays, which is what files and workers get.

        Natural scatter needs bootstrap resamples of the examples, which are taken here. They are
        left out without `with_scatter`, and for a published model whose scatter is not "natural".
        """
        settings = self.settings
        is_wanted = with_scatter and (settings.model == "default" or settings.scatter == "natural")
        fitted = self.fitted
        if is_wanted:
            beneath = self._beneath.with_resamples() if self._beneath else None
            fitted = dataclasses.replace(self._whole.with_resamples(), beneath=beneath)
        return pack(dataclasses.replace(fitted, settings=settings.to_record()))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(self.unpacked, given=self.given), (self.packed(), str(self.device))

    def __repr__(self) -> str:
        maps = repr(self.template).removeprefix("<Maps 0 × ").removesuffix(">")
        return f"<Model ({self.settings.model}) of {self.fitted.target.examples} × {maps}>"

    def _repr_html_(self) -> str:
        return card("Model", [*facts(self.template), *self.describe()])

    @property
    def scales(self) -> Scales:
        """The wavenumbers that are modelled."""
        return self.fitted.setup.scales

    def describe(self) -> list[tuple[str, str]]:
        """What is modelled and how, as pairs of a heading and a line."""
        description, holds_maps = Description.of(self.fitted), self.given is not None
        return description.rows(self._own_settings(), self.shape, holds_maps=holds_maps)

    def settings_for(self, given: Maps | None) -> ModelSettings:
        """The settings, with their defaults filled in, of a call that holds some maps or none."""
        return self.settings.resolved(self.template.sizes[1], conditional=given is not None)

    def batch_size(self) -> int:
        """How many realisations are made at once."""
        return cost.batch_size(self.cost)

    def skies(self, request: SkyRequest | None, **flat: Any) -> Skies | None:
        """What draws the skies of a request, or None where realisations are flat.

        `flat` are a call's keywords for flat realisations. The last result is kept, since calls
        mostly repeat.
        """
        fitted, settings = self.fitted, self.settings
        named = [name for name, value in flat.items() if value is not None]
        named += ["given"] * (self.given is not None)
        if request is None:
            if not fitted.sphere or named or settings.size or settings.envelope != "example":
                return None
            request = SkyRequest()
        if named:
            raise flat_only(named[0])
        request = request.resolved(fitted.sphere, fitted.large_scales)
        settings = sky_settings(settings, self.template, request)
        last = self._last_skies
        if last is None or last.grid.nside != request.grid.nside:
            check_room(self.template, settings, request.grid)
        if request.record != (last and last.request.record):
            last = Skies(self._beneath or self._whole, settings, request, self.device)
            self._last_skies = last
        return last

    @computation()
    def sample(
        self,
        n: int | None = None,
        seed: int | None = None,
        *,
        start: int = 0,
        given: Maps | None = None,
        size: int | str | tuple[int, int] | None = None,
        envelope: Maps | PathLike | None = None,
        nside: int | None = None,
        like: Maps | PathLike | None = None,
        template: Maps | PathLike | None = None,
        footprint: Any = None,
        batch: int | None = None,
        progress: Progress | None = None,
    ) -> Maps:
        """Draw realisations.

        Each depends only on the model, the seed, its number and what it holds.

        Parameters
        ----------
        n
            How many. By default 1, or as many as `given` has.
        seed
            By default a fresh one, which the provenance records.
        start
            The number of the first.
        given
            Maps to keep, of any region: one realisation for all, or one for each. Fields and bands
            that they lack, and their invalid pixels, are drawn. If they have coarser pixels or a
            wider beam than the example, so are their small scales.
        size
            One side or (height, width), in place of the model's.
        envelope
            "example", "none", `Maps` or a file, in place of the model's.
        nside
            Draw whole skies in HEALPix, in the template's frame or else the Galactic one. A model
            of a whole-sky example draws them by default, on its grid.
        like
            Draw them on the pixels of some `Maps` or of a file: HEALPix, CAR or another projection.
        template
            A whole sky, as `Maps` or a file, whose large scales are kept. It sets the grid if
            nothing else does. "none" leaves out those of a whole-sky example.
        footprint
            A mask or a map of hits, as `Maps`, a file or a HEALPix array in RING order. Only where
            it is positive are skies drawn, and elsewhere they are NaN.
        batch
            How many flat ones are made at once. If a GPU runs out of memory, it is halved.
        progress
            Called with the work done and the total.

        Returns
        -------
        Maps
            (n, band, field, y, x), in the example's fields and units. They are periodic unless
            their envelope or given maps are not. Skies have Q and U in place of E and B. The
            provenance has the mean loss before and after the descent.
        """
        request = SkyRequest.of(nside, like, template, footprint)
        skies = self.skies(request, given=given, size=size, envelope=envelope)
        if skies:
            n = whole_number("n", 1 if n is None else n, 1, MOST_REALISATIONS)
            start, seed = whole_number("start", start, 0), pick_seed(seed)
            samples = skies.draw(seed, range(start, start + n), progress)
            samples.provenance["example_hash"] = self.fitted.example_hash
            return self._continued(samples)

        given = self.given if given is None else checked_given(given)
        changes: dict[str, Any] = {"size": size, "envelope": envelope}
        changes = {name: value for name, value in changes.items() if value is not None}
        settings = dataclasses.replace(self.settings, **changes)
        settings = settings.resolved(self.template.sizes[1], conditional=given is not None)
        settings, other = self._other_envelope(settings)
        envelopes = self._envelopes(settings, other) if given is None else ()
        if n is None:
            n = 1 if given is None else len(given)
        n = whole_number("n", n, 1, MOST_REALISATIONS)
        start, seed = whole_number("start", start, 0), pick_seed(seed)
        if given is not None and len(given) not in (1, n):
            raise DustgenError(
                f"the given maps hold {len(given)} realisations, and n is {n}: give one for all, "
                "or one for each"
            )
        # A model's own given maps are checked already, and an ensemble draws them part by part.
        if given is not None and self.given is None:
            check_something_is_drawn(given, self.template, settings)

        numbers = range(start, start + n)
        samples = self._flat.draw(settings, seed, numbers, given, envelopes, batch, progress)
        samples = self._continued(samples)
        # Noise that was learnt with the dust says nothing of other bands or pixels.
        is_like_example = given is None and samples.freqs == self.template.freqs
        return samples.replace(noise=self.template.noise if is_like_example else None)

    @uncompiled
    @computation(differentiable=True)
    def statistics(self, maps: Tensor | Maps, axes: str | None = None) -> Named:
        """The model's statistics of some maps, differentiably.

        Parameters
        ----------
        maps
            In the example's fields, bands and units, and of any size. A tensor is periodic, and has
            the axes (n, band, field, y, x), or those of the example's array with or without n.
            `Maps` may have open edges and holes.
        axes
            The order of a tensor's axes, "band,field" or "field,band". It is needed only where both
            would do, as for an example that was stored as three fields in three bands.

        Returns
        -------
        dict
            Tensors (n, ...) by name, such as "spectrum.rings" and "scattering.0.norms".
        """
        parts = [values for values, _ in self._measured(maps, axes)]
        # A realisation that is mostly masked may lack the coarsest octaves.
        names = [name for name in parts[0] if all(name in part for part in parts)]
        return {name: torch.cat([part[name] for part in parts]) for name in names}

    @uncompiled
    @computation(differentiable=True)
    def loss(self, maps: Tensor | Maps, axes: str | None = None) -> Tensor:
        """How far the statistics of some maps are from the examples' mean, differentiably.

        This is what the descent lowers: Σ weight × (relative error)², plus the squared Wasserstein
        distances between histograms. It has first derivatives only. Maps are compared with the
        examples as they are, with any envelope.

        Parameters
        ----------
        maps, axes
            As for `statistics`.

        Returns
        -------
        Tensor
            (n,), in float32 on the model's device. It is 0 for a model's one example.
        """
        mean, weights = self.fitted.target.mean, LossWeights(**self.settings.emphasis or {})
        losses = []
        for values, grid in self._measured(maps, axes):
            n = len(next(iter(values.values())))
            target = {name: x.expand(n, *x.shape[1:]) for name, x in mean.items()}
            losses.append(total_loss(self._whole.statistics, mean, grid, weights)(values, target))
        return torch.cat(losses)

    def _configure(
        self, template: Maps, settings: ModelSettings, given: Maps | None, device: torch.device
    ) -> None:
        """Take on and check all that needs no fit, so that a mistake is refused at once."""
        self.template, self.settings, self.device = template, settings, device
        self.given = None if given is None else checked_given(given)
        resolved = self._own_settings()
        if self.given is not None:
            check_something_is_drawn(self.given, self.template, settings)
        held = first_given(self.given, self.template, settings)
        self.shape: Shape = held.shape if held else shape_of(self.template, settings)
        self.cost = cost_on(held.grid if held else self.shape, self.template, resolved, self.device)
        cost.check_room(self.cost)
        # Continuing the spectra of a small made-up map checks out_freqs, beta and temperature.
        ramp = np.broadcast_to(np.linspace(1, 2, 64).reshape(8, 8), (1, *template.sizes[1:3], 8, 8))
        self._continued(template.replace(data=ramp.copy(), periodic=True))

    def _own_settings(self) -> ModelSettings:
        """The settings with their defaults filled in. With `given_lmax`, maps are to be given."""
        is_conditional = self.given is not None or self.settings.given_lmax is not None
        return self.settings.resolved(self.template.sizes[1], conditional=is_conditional)

    def _adopt(
        self,
        fitted: FittedModel,
        bootstrap: Bootstrap | None = None,
        bootstrap_beneath: Bootstrap | None = None,
    ) -> None:
        """Take on a fit, and refuse given maps that it cannot hold."""
        self.fitted = fitted
        self.template = self.template.replace(noise=fitted.template.noise)
        self.settings, other = self._other_envelope(self.settings)
        record = self.settings.to_record()
        self.fitted = dataclasses.replace(fitted, settings=record, other_envelope=other)
        self._whole = Fit(self.fitted, bootstrap)
        self._beneath = Fit(fitted.beneath, bootstrap_beneath) if fitted.beneath else None
        self._flat = FlatMaps(self.template, self._whole, self._beneath, self.device)
        self._last_skies = None
        held = first_given(self.given, self.template, self.settings)
        if held:
            held_values([held], fitted.setup.transform)

    def _other_envelope(self, settings: ModelSettings) -> tuple[ModelSettings, Envelope | None]:
        """The envelope of the map that some settings name, and settings that name it by hash."""
        if not settings.has_other_envelope:
            return settings, None
        if self.fitted.other_envelope and settings.envelope == self.fitted.settings["envelope"]:
            return settings, self.fitted.other_envelope
        maps = envelope_maps(settings.envelope, self.template)
        envelope = envelope_of(maps, self.template, self.fitted.setup.transform)
        return dataclasses.replace(settings, envelope=f"map {maps.digest()[:16]}"), envelope

    def _envelopes(self, settings: ModelSettings, other: Envelope | None) -> Sequence[Envelope]:
        """Those that realisations get in turn."""
        if other:
            return [other]
        return self.fitted.envelopes if settings.envelope == "example" else ()

    def _measured(self, maps: Tensor | Maps, axes: str | None) -> Iterator[tuple[Named, Shape]]:
        """The statistics of some maps, in parts that share a grid, and the shape of that grid."""
        setup, transform = self.fitted.setup, self.fitted.setup.transform
        if not isinstance(maps, Maps):
            values = with_five_axes(maps, self.template, axes)
            channels = ChannelMaps(transform.forward(transform.scaled(values)), setup)
            yield measure(self._whole.statistics, channels), channels.shape
            return
        maps = mask_blanks(like_example(example_sets(maps)[0], self.template))
        # Each realisation has its own holes, as each example has.
        parts = [maps] if maps.valid.all() else (maps[index] for index in range(len(maps)))
        for part in parts:
            domain = Domain.of(part, self.device)
            channels = setup.example(transform.channels_on(part.data, domain), domain)
            yield measure(self._whole.statistics, channels), channels.shape

    def _continued(self, maps: Maps) -> Maps:
        """The maps at `out_freqs`, if there are any."""
        settings = self.settings
        if settings.out_freqs is None:
            return maps
        spectrum = {"beta": settings.beta, "temperature": settings.temperature}
        return continue_spectrum(maps, settings.out_freqs, **spectrum, device=self.device)
