"""Values that stand for missing data without a header's saying so."""

from typing import Any

import numpy as np

from dustgen.maps.core import Maps

_NINES = (99, 999, 999.9, 999.99, 9999, 99999, 999999)
_LARGE = (32767, 32768, 2**31, 1e10, 1e32)
_HUGE = (1e20, 1e30, 1e38, 9.96921e36, float(np.finfo(np.float32).max))
SENTINELS = np.concatenate([np.negative([*_NINES, *_LARGE, *_HUGE]), _HUGE])
"""Customary marks of missing pixels. Only the huge ones are also used with a positive sign."""
DOUBTFUL = (-1, -9, -10, 999, 9999, 99999, 999999)
"""These are marks only if they recur, and the other values of the map keep clear of them."""
FEWEST_ZEROS = 8
"""Fewer zeros than this may be chance, or a minimum that was subtracted."""


def mask_blanks(maps: Maps) -> Maps:
    """The maps with NaN for sentinels, such as −32768, and for zeros that stand for missing data.

    Their notes say what was masked.
    """
    data = maps.data.copy()
    notes = []
    for index in np.ndindex(data.shape[:2]):
        notes += _mask_fields(data[index])
    return maps.replace(data=data, notes=(*maps.notes, *dict.fromkeys(notes)))


def mask_healpix_blanks(values: np.ndarray) -> tuple[str, ...]:
    """Set the blanks of HEALPix maps to NaN, in place, and return notes that say so.

    `values` are floats with axes (pixel,) or (..., field, pixel), in RING or NESTED order: in
    either, pixels that follow one another are close on the sky.
    """
    fields = np.atleast_2d(values)[..., None, :]
    notes = []
    for index in np.ndindex(fields.shape[:-3]):
        notes += _mask_fields(fields[index])
    return tuple(dict.fromkeys(notes))


def _mask_fields(planes: np.ndarray) -> list[str]:
    """Mask the blanks of the fields of one band, (field, y, x), in place, and return notes."""
    notes = []
    for plane in planes:
        for value in _sentinels(plane):
            plane[plane == value] = np.nan
            notes.append(f"pixels of {value:g} are masked as missing")

    # A field that is zero everywhere is a constant, such as Q of an unpolarised source.
    with_zeros = [plane for plane in planes if (plane == 0).any() and (np.abs(plane) > 0).any()]
    # Zeros are easiest to judge in a field of one sign, and Q and U then follow I.
    with_zeros.sort(key=_is_signed)
    judged: list[tuple[np.ndarray, np.ndarray | None]] = []
    for plane in with_zeros:
        zero = plane == 0
        alike = [missing for other, missing in judged if np.array_equal(other, zero)]
        missing = alike[0] if alike else _zero_border(plane)
        if not alike and missing is not None:
            notes.append("a border of exact zeros is masked")
        elif not alike and _zeros_are_gaps(plane):
            missing = zero
            notes.append("exact zeros that break off from the map are masked as missing")
        judged.append((zero, missing))
        if missing is not None:
            plane[missing] = np.nan
    return notes


def _is_signed(plane: np.ndarray) -> bool:
    return bool((plane < 0).any() and (plane > 0).any())


def _zeros_are_gaps(plane: np.ndarray) -> bool:
    """Whether the zeros of a map were put in place of its values, as by a mask.

    They are true zeros among counts, between sparse sources, and where the map fades to zero or
    was clipped there.
    """
    zeros = np.count_nonzero(plane == 0)
    sizes = np.sort(np.abs(plane[np.abs(plane) > 0]))
    shore, steps, joined = _beside_zeros(plane)
    if not shore.size or steps.size < shore.size:  # The sources are sparse.
        return False
    if plane.shape[0] > 1 and _is_blob(sizes.size, plane.size):
        return False

    # Counts and rounded values take whole steps from zero, so that zero is one of the steps.
    signed, least = _is_signed(plane), sizes[0]
    at_least = np.searchsorted(sizes, least, "right")
    if at_least == sizes.size:
        return False
    if at_least > 1 and sizes[at_least] > 1.5 * least:
        return bool(signed and zeros > 10 * at_least)

    # A mask cuts the map off at a height that is many of its usual steps.
    height = np.median(shore)
    step = np.median(steps) if np.median(steps) > 0 else steps.mean()
    if zeros < FEWEST_ZEROS:
        apart = least > 2 * (sizes[:16].max() - least)
        return bool(not signed and apart and height > 3 * step)
    fades = height < sizes[sizes.size // 4] and height - least < 1.5 * step
    if fades:
        return False
    if signed or height > 3 * step:
        return True

    # The map is rough. Had it been clipped, its least values would run evenly down to zero.
    rank = max(4, sizes.size // 400)
    keeps_clear = sizes.size > 16 * rank and sizes[rank] > 0.25 * sizes[16 * rank]
    return bool(keeps_clear and joined > 0.4)


def _beside_zeros(plane: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """How a map meets its zeros, from pairs of adjacent pixels.

    Returns the sizes of the values beside a zero, the differences between other adjacent values,
    and the share of the zeros' neighbours that are zero too.
    """
    shores, steps, both_zero = [], [], 0
    for first, second in ((plane[:, :-1], plane[:, 1:]), (plane[:-1], plane[1:])):
        difference = np.abs(first - second)
        valid = np.isfinite(difference)
        first_zero, second_zero = first == 0, second == 0
        shores.append(difference[valid & (first_zero != second_zero)])
        steps.append(difference[valid & ~first_zero & ~second_zero])
        both_zero += int(np.count_nonzero(first_zero & second_zero))
    shore = np.concatenate(shores)
    return shore, np.concatenate(steps), 2 * both_zero / max(2 * both_zero + shore.size, 1)


def _is_blob(filled: int, pixels: int) -> bool:
    """Whether so few pixels of a flat map are filled that they are a blob on a ground of zeros."""
    return filled < min(pixels / 8, 64**2)


def _sentinels(plane: np.ndarray) -> list[float]:
    """The extremes of a map that mark missing pixels."""
    extremes = (np.fmin.reduce(plane, None), np.fmax.reduce(plane, None))
    return [value for value in extremes if _is_sentinel(value, plane)]


def _is_sentinel(value: Any, plane: np.ndarray) -> bool:
    is_customary = (np.abs(float(value) / SENTINELS - 1) <= 1e-7).any()
    is_doubtful = value in DOUBTFUL and np.count_nonzero(plane == value) >= FEWEST_ZEROS
    if not (is_customary or is_doubtful or value < -1e20):
        return False
    rest = plane[np.isfinite(plane) & (plane != value)].astype(float)
    if not rest.size:
        return bool(is_customary)
    gap = np.abs(rest - value).min()
    stands_apart = gap > np.ptp(np.percentile(rest, [1, 99])) / 2
    if is_customary:
        return bool(stands_apart)
    if is_doubtful:
        # Among whole numbers they are ordinary values.
        is_clear = rest.min() >= 0 if value < 0 else stands_apart
        return bool(is_clear and (rest % 1 != 0).mean() > 0.5)
    # A sentinel that was converted to another unit along with the map.
    return bool(gap > 1e12 * np.abs(rest).max())


def _zero_border(plane: np.ndarray) -> np.ndarray | None:
    """The zeros of a map that has a border of them, unless zero is one of its ordinary values."""
    zero = plane == 0
    if min(plane.shape) < 8 or zero.sum() < FEWEST_ZEROS:
        return None
    from scipy import ndimage

    # The border is the connected groups of zeros, other than small ones, that touch an edge.
    labels, _ = ndimage.label(zero | np.isnan(plane), np.ones((3, 3)))
    at_edge = np.unique(np.concatenate([labels[[0, -1]].ravel(), labels[:, [0, -1]].ravel()]))
    zeros_in = np.bincount(labels[zero], minlength=labels.max() + 1)
    border = zero & np.isin(labels, at_edge[zeros_in[at_edge] >= FEWEST_ZEROS])
    inside = np.isfinite(plane) & ~border
    # A small blob on a ground of zeros is a map, as are sparse counts or values clipped at zero.
    blob = _is_blob(inside.sum(), plane.size)
    common = (zero & inside).sum() > min(0.05 * inside.sum(), border.sum())
    sparse = ndimage.label(inside)[1] > max(8, inside.sum() / 100)
    if blob or common or sparse or not border.any():
        return None
    # Where zero marks the border, it marks the gaps between scans too, except among counts.
    return border if (plane[inside] % 1 == 0).all() else zero
