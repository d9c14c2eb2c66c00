"""Whether a fit describes the data: its χ² against what the noise would give."""

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps.geometry import geometry_of
from dustgen.maps.noise_power import correlation_area
from dustgen.separation.channels import Channels

FALSE_ALARM = 1e-7
"""The chance that noise alone makes a pixel, or a whole map, a misfit."""
MOST_EXCESS = 1.5
"""A typical χ² beyond this many times its expectation would put errors out by over 20%."""
MOST_MISFITS = 0.1
"""A fit with a larger fraction of misfit pixels does not describe the data."""
HOPELESS_EXCESS, HOPELESS_MISS = 100.0, 0.3
"""A fit is hopeless if its typical χ² is this many times too high, and it misses this fraction of
the structure in some band."""
STEPS_PER_DEGREE = 20
MOCK_MARGIN = 6.0
"""An error of matching the beams may be this many times the rms of its mock."""


def judge(
    data: Channels, residual: Tensor, chi2: Tensor, freedom: Tensor | float
) -> tuple[Tensor, float, bool]:
    """Judge χ², (field, y, x), given its degrees of freedom in each pixel, or refuse the fit.

    Pixels at which the beams could not be matched are flagged already, and are not judged.

    Returns
    -------
    misfits
        The pixels, (field, y, x), whose χ² the noise cannot explain. Where the typical χ² is too
        high, these are all the pixels, since none of their errors can be trusted.
    reduced_chi2
        The median over pixels of χ² / its expected median, in the worst field.
    describes_data
        Whether that median is as the noise gives it, and misfits are few.
    """
    freedom = torch.as_tensor(freedom).to(chi2).expand_as(chi2)
    judged = chi2.isfinite() & ~data.unmatched
    unfitted = _from_smoothing(data, residual, freedom.where(judged, torch.nan))
    limit = _quantile(freedom.clamp(min=1), FALSE_ALARM).sqrt() + MOCK_MARGIN * unfitted.sqrt()
    misfits = judged & (chi2 > limit.square())
    describes = bool(misfits.sum() <= MOST_MISFITS * judged.sum())
    ratios = [0.0]
    areas = correlation_area(data.spectrum, geometry_of(data.maps)).max(0)
    for field, area in enumerate(areas):
        telling = judged[field] & (freedom[field] > 0)
        if not telling.any():
            continue
        degrees = freedom[field][telling]
        expected = _quantile(degrees, 0.5) + unfitted[field][telling]
        ratio = float((chi2[field][telling] / expected).median())
        ratios.append(ratio)
        # A median is as noisy as the mean of about half as many values.
        independent = max(float(degrees.sum()) / area / 2, 1.0)
        if ratio > max(MOST_EXCESS, chdtri(independent, FALSE_ALARM) / independent):
            misfits[field] = judged[field]
            describes = False
        if ratio > HOPELESS_EXCESS:
            _refuse_if_hopeless(data, residual[:, field], field, telling, ratio)
    return misfits, max(ratios), describes


def _from_smoothing(data: Channels, residual: Tensor, freedom: Tensor) -> Tensor:
    """What the error of matching the beams adds to χ², (field, y, x).

    That is the part of its mock which lies off the principal axes of the model.
    """
    added = torch.zeros_like(freedom)
    if data.smoothing_error is None:
        return added
    rms = data.noise.expand_as(data.values)
    for field, degrees in enumerate(freedom):
        spare = round(float(degrees.nanmedian().nan_to_num()))
        noise = rms[:, field, 0]
        model = ((data.values[:, field, 0] - residual[:, field, 0]) / noise).nan_to_num()
        unfitted_axes = torch.linalg.eigh(model @ model.T).eigenvectors[:, :spare]
        unfitted = unfitted_axes.T @ (data.smoothing_error.values[:, field, 0] / noise)
        added[field, 0] = data.smoothing_error.zone_mean(unfitted.square().sum(0))
    return added


def _quantile(freedom: Tensor, chance: float) -> Tensor:
    """The χ² that is exceeded with a given chance, from a table over the degrees of freedom."""
    steps = (STEPS_PER_DEGREE * freedom.nan_to_num()).round().long().clamp(min=1)
    table = chdtri(np.arange(1, int(steps.max()) + 1) / STEPS_PER_DEGREE, chance)
    return freedom.new_tensor(table)[steps - 1]


def _refuse_if_hopeless(
    data: Channels, residual: Tensor, field: int, pixels: Tensor, ratio: float
) -> None:
    """Refuse a fit whose residual, (band, y, x), is in some band as large as the map itself."""
    values = data.values[:, field][:, pixels]
    noise = data.noise.expand_as(data.values)[:, field][:, pixels]
    missed = residual[:, pixels].abs().nanmedian(1).values
    # Fitted offsets may have made the maps far larger than they came.
    as_given = values.new_tensor(data.maps.data[0, :, field]) * data.scale[:, field, None, None]
    size = values.abs().nanmedian(1).values.minimum(as_given[:, pixels].abs().nanmedian(1).values)
    hopeless = (missed > HOPELESS_MISS * size) & (missed > 5 * noise.nanmedian(1).values)
    if hopeless.any():
        worst = int((missed / size).where(hopeless, 0.0).argmax())
        raise DustgenError(
            f"the model cannot describe {data.maps.fields[field]}: χ² is {ratio:.3g} times what "
            f"the noise gives, and the fit misses {min(missed[worst] / size[worst], 1):.0%} of the "
            f"map at {data.bands[worst].freq:g} GHz. Check that --freqs is in the order of the "
            "files, that each file's unit and beam are right, and that --components has all that "
            "the bands see"
        )
