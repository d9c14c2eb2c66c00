"""Mock observations of flat dust maps, with their truth."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from dustgen.errors import DustgenError
from dustgen.maps import Maps
from dustgen.maps.true_pixels import on_true_pixels
from dustgen.runtime import Progress, computation, pick_device, pick_seed
from dustgen.sky import instruments
from dustgen.sky.components import DUST_PIVOT
from dustgen.sky.draws import with_splits
from dustgen.sky.gathering import Observation, Skies, gathered, read_observation, record_of
from dustgen.sky.hits import hits_on, read_hits
from dustgen.sky.observer import Observer
from dustgen.sky.scaling import dust_power
from dustgen.sky.settings import ObservationSettings

__all__ = ["Observation", "check_cmb", "observe", "read_observation", "usable_dust"]


@computation()
def observe(
    dust: Maps,
    instrument: Any,
    *,
    seed: int | None = None,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
    **options: Any,
) -> Observation:
    """Observe flat dust maps. `dustgen.observe` takes these, and also the sphere.

    Parameters
    ----------
    dust, instrument, seed, device, progress, **options
        As for `dustgen.observe`.

    Returns
    -------
    Observation
    """
    settings = ObservationSettings.of(options)
    device = pick_device(device)
    seed = pick_seed(seed)
    if not isinstance(dust, Maps):
        raise DustgenError(
            f"the dust is a {type(dust).__name__}: give Maps, from dustgen.read or dustgen.Maps"
        )
    if settings.nside is not None or settings.like is not None:
        raise DustgenError("flat dust is observed on its own pixels: leave out nside and like")

    dust = usable_dust(on_true_pixels(dust) if len(dust) else dust, settings)
    count = settings.count(len(dust))
    if settings.pixel_size is not None and not dust.healpix:
        dust = _on_pixels(dust, settings.pixel_size)
    chosen, components = settings.adapted(instruments.instrument(instrument)), settings.components
    observer = Observer(
        dust, chosen, components or (), fields=settings.fields, unit=settings.unit, device=device
    )
    settings.check_bands(chosen, observer.instrument)

    values = dict(settings.parameters or {})
    check_cmb(observer.clips_cmb(values), values)
    if settings.dust_amplitude is not None:
        values["dust"] = values.get("dust", 1.0) * _dust_factor(dust, settings, device)
    given = read_hits(settings.hits, settings.hits_frame)
    hits = None if given is None else hits_on(given, chosen, observer.template)
    depth = None if hits is None else np.where(hits > 0, hits, np.nan) ** -0.5

    def make(indices: range, with_data: bool) -> Skies:
        values_at_once = 2**21 if device.type == "cpu" else 2**25
        size = max(1, values_at_once // math.prod(observer.template.sizes[1:]))
        for done in range(0, len(indices), size):
            batch = indices[done : done + size]
            keys = [(seed, settings.start + index) for index in batch]
            block = dust[[index % len(dust) for index in batch]]
            yield _skies(observer, block, values, keys, settings.splits, depth, with_data)
            if progress:
                progress(batch.stop, count)

    record = record_of(observer, observer.noise, values, settings, dust.provenance)
    return gathered(make, count, observer, record, seed, settings, hits, depth)


def usable_dust(dust: Maps, settings: ObservationSettings) -> Maps:
    """Dust maps, unless they are empty, with the units that they need under some settings."""
    if not len(dust):
        raise DustgenError("the dust has no realisations: give Maps with one or more")
    return dust if settings.dust_amplitude is None else _in_arbitrary_units(dust)


def check_cmb(is_clipped: bool, values: Mapping[str, float]) -> None:
    """Refuse an r under which the CMB's power would be clipped at zero."""
    if is_clipped:
        raise DustgenError(
            f"r = {values['r']:g} leaves the CMB with negative power: give a non-negative r"
        )


def _in_arbitrary_units(dust: Maps) -> Maps:
    """Dust that is to be rescaled needs no area for its unit, and in one band no unit at all."""
    if dust.sizes[1] == 1:
        named = tuple(unit or "uK_RJ" for unit in dust.units)
        dust = dust.replace(freqs=dust.freqs or (DUST_PIVOT,), units=named)
    if dust.beams is None and len(set(dust.units)) == 1:
        per_sr = tuple(unit and unit.replace("Jy/beam", "Jy/sr") for unit in dust.units)
        dust = dust.replace(units=per_sr)
    return dust


def _on_pixels(dust: Maps, pixel_size: float) -> Maps:
    """The dust on pixels of another size in arcmin, with its surface brightness kept."""
    zoom = pixel_size / (dust.pixel_size or pixel_size)
    if zoom != 1 and any(str(unit).endswith(("/beam", "/pixel")) for unit in dust.units):
        dust = dust.to_unit("MJy/sr")
    noise = dust.noise and dust.noise.zoomed(zoom)
    beams = None if dust.beams is None else dust.beams * zoom
    return dust.replace(pixel_size=pixel_size, beams=beams, noise=noise)


def _dust_factor(dust: Maps, settings: ObservationSettings, device: torch.device) -> float:
    """The factor on the dust that gives it the `dust_amplitude`."""
    spectrum = settings.dust_spectrum or ("TT" if dust.fields == ("I",) else "BB")
    values = settings.parameters or {}
    beta, temperature = values.get("dust.beta"), values.get("dust.temperature")
    power = dust_power(dust, spectrum, settings.dust_ell, beta, temperature, device=device)
    wanted = settings.dust_amplitude or 0.0
    if not (power > 0 and 0 <= wanted < math.inf):
        raise DustgenError(
            f"dust with D_ℓ of {spectrum} = {power:g} cannot be scaled to {wanted:g} µK_CMB²"
        )
    return math.sqrt(wanted / power)


@computation()
def _skies(
    observer: Observer,
    dust: Maps,
    values: Mapping[str, float],
    keys: list[tuple[int, int]],
    splits: int,
    depth: np.ndarray | None,
    with_data: bool,
) -> dict[str, np.ndarray]:
    """The truth of a batch of skies, and their "data" and splits, each with five axes."""
    is_plain = splits == 1 and depth is None
    sky = values if is_plain else {**values, "noise": 0.0}
    made = observer.with_truth(torch.tensor(dust.data), sky, keys, data=with_data)
    arrays = {name: maps.cpu().numpy() for name, maps in made.items()}
    if with_data and not is_plain:
        draw = partial(_noise, observer, keys, depth)
        arrays |= with_splits(arrays["data"], draw, values.get("noise", 1.0), splits)
    if depth is None:
        return arrays
    return {name: np.where(np.isnan(depth), np.nan, maps) for name, maps in arrays.items()}


def _noise(
    observer: Observer, keys: list[tuple[int, int]], depth: np.ndarray | None, number: int
) -> np.ndarray:
    noise = observer.noise_maps(keys, number).cpu().numpy()
    return noise if depth is None else noise * depth
