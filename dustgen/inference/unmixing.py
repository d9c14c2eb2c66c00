"""The parametric fit within a summary: one set of spectral parameters for each sky."""

import torch
from torch import Tensor

from dustgen.sky.fitting import fit
from dustgen.sky.model import SkyModel


def spectral_parameters(model: SkyModel, covariance: Tensor, noise: Tensor) -> dict[str, Tensor]:
    """The model's free spectral parameters by name, each (n,), from one fit to each sky.

    χ² depends on the pixels only through their band-by-band covariance. So the columns of its
    square root, one for each band, stand in for all of them.
    """
    variances, axes = torch.linalg.eigh(covariance)
    root = axes * variances.clamp_min(0).sqrt()[:, None]
    values = fit(model, root.mT, noise).values
    return {name: values[name][:, 0] for name in model.free if name not in model.amplitudes}


def unmixing_matrices(model: SkyModel, spectral: dict[str, Tensor], noise: Tensor) -> Tensor:
    """The weights (n or 1, component, band) that give the amplitudes, at known spectral parameters.

    The fit is then linear, so the fits to a unit signal in each band give the weights.
    """
    bands = len(model.bands)
    skies = max(map(len, spectral.values()), default=1)
    for name in spectral:
        model = model.with_parameter(name, free=False)
    unit_signals = torch.eye(bands, device=noise.device).repeat(skies, 1)
    held = {name: values.repeat_interleave(bands) for name, values in spectral.items()}
    response = fit(model, unit_signals, noise, held).values
    return torch.stack([response[name].view(skies, bands) for name in model.amplitudes], 1)
