"""The modified blackbody of every pixel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps.units import unit_name
from dustgen.sky.bands import Band, as_bands
from dustgen.sky.components import COMPONENTS, component
from dustgen.sky.fitting import fit
from dustgen.sky.model import SkyModel

RANGES = {"beta": (-1.0, 5.0), "temperature": (3.0, 200.0)}
"""Wider than any real dust, so that they shape no histogram."""


@dataclass(frozen=True)
class MBBFit:
    """Modified blackbodies, in float64, with the leading axes of the data. Pixels that could not be fitted are NaN.

    Attributes
    ----------
    amplitude
        The model's value in the reference band, at `nu0` GHz, in the data's unit.
    residual
        Data minus model, with the bands last.
    held
        Which of "beta" and "temperature" were not fitted.
    """

    amplitude: Tensor
    beta: Tensor
    temperature: Tensor
    residual: Tensor
    converged: Tensor
    nu0: float
    held: tuple[str, ...]


def fit_mbb(
    data: Tensor,
    bands: Sequence[Band | float],
    unit: str,
    *,
    noise: Tensor | float | None = None,
    beta: float | None = None,
    temperature: float | None = None,
    nu0: float | None = None,
) -> MBBFit:
    """Fit an amplitude, β and T to data (..., band), in a unit such as MJy/sr, K_RJ or K_CMB.

    A `beta` or `temperature` that is given is held. With too few bands T is held at 20 K, and then β at 1.54. Without
    `noise`, each band is weighted by the pixel's own brightness in it, so that the fit is the same in every unit and
    depends on no other pixel. The reference band is the one nearest to `nu0`, by default the first.
    """
    bands = as_bands(bands)
    if data.shape[-1] != len(bands):
        raise DustgenError(f"the data have {data.shape[-1]} bands on their last axis, but {len(bands)} were named")
    reference = min(range(len(bands)), key=lambda i: abs(bands[i].freq - (nu0 or bands[0].freq)))
    held = {key: value for key, value in (("temperature", temperature), ("beta", beta)) if value is not None}
    for key in ("temperature", "beta"):
        if 3 - len(held) > len(set(bands)):
            held.setdefault(key, COMPONENTS["dust"].parameters[key].value)
    if not held.get("temperature", 1) > 0:
        raise DustgenError(f"the dust temperature is {temperature} K: give a positive one")
    # All flux units give the same fit, Jy/pixel and Jy/beam included.
    unit = "MJy/sr" if "Jy/" in str(unit_name(unit)) else unit
    model = SkyModel([component("dust", nu0=bands[reference].freq)], bands, unit, device=data.device)
    for key, (lower, upper) in RANGES.items():
        model = model.with_parameter(f"dust.{key}", lower=lower, upper=upper, free=key not in held)
    flat = data.reshape(-1, len(bands)).double()
    rms = (
        flat.abs() if noise is None else torch.as_tensor(noise, device=data.device).expand_as(data).reshape(flat.shape)
    )
    result = fit(model, flat, rms, {f"dust.{key}": value for key, value in held.items()})
    amplitude = model.mixing(result.values)[..., reference, 0] * result.values["dust"]
    maps = [amplitude, *(result.values[f"dust.{key}"].where(amplitude.isfinite(), torch.nan) for key in RANGES)]
    amplitude, betas, temperatures, converged = (x.reshape(data.shape[:-1]) for x in (*maps, result.converged))
    residual = result.residual.reshape(data.shape)
    return MBBFit(amplitude, betas, temperatures, residual, converged, bands[reference].freq, tuple(sorted(held)))
