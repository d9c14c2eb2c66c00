"""What was understood of some maps, in words."""

from collections.abc import Sequence

import numpy as np

from dustgen.display import card
from dustgen.maps.core import Maps
from dustgen.maps.frames import is_polarised
from dustgen.maps.lazy import LazyMaps
from dustgen.maps.noise import Noise

_CONVENTIONS = {
    None: "in the pixel frame, with angles from x to y",
    "iau": "IAU, turned to the pixel frame",
    "cosmo": "COSMO, turned to the pixel frame",
    "unstated": "of no stated convention, and left as they are (--convention)",
    "plain": "errors, weights or labels, and so never turned",
}
_HANDEDNESS = {
    -1: "has healpy's sign for east to the left of north",
    1: "has healpy's sign for east to the right of north, as in a bare array",
}


def facts(maps: Maps) -> list[tuple[str, str]]:
    """The grid, fields, bands and so on, as pairs of a heading and a line. No pixel is read."""
    count = f"; {len(maps)} realisations" if len(maps) > 1 else ""
    hint = " (unnamed: --fields)" if maps.fields[0] == "X0" else ""
    freqs = ", ".join(f"{freq:.5g}" for freq in maps.freqs or ())
    units = [unit or "unknown" for unit in maps.units]
    rows = [
        ("maps", _grid(maps) + count),
        ("fields", ", ".join(maps.fields) + hint),
        ("bands", f"{freqs} GHz" if freqs else f"{maps.sizes[1]}, of unknown frequency"),
        ("unit", units[0] if len(set(units)) == 1 else ", ".join(units)),
        ("beam", _beams(maps)),
    ]
    if maps.noise:
        rows.append(("noise", _noise(maps.noise)))
    if is_polarised(maps):
        rows.append(("Q, U", _CONVENTIONS[maps.convention]))
    if "B" in maps.fields and not maps.healpix:
        rows.append(("B", _HANDEDNESS[maps.handedness]))
    return rows


def as_html(title: str, maps: Maps, others: Sequence[tuple[str, str]] = ()) -> str:
    """For Jupyter: some `others` facts, those of the maps, and a picture of one band."""
    rows = [*others, *facts(maps), *(("note", note) for note in maps.notes)]
    if isinstance(maps, LazyMaps):
        return card(title, [*rows, ("pixels", "not in memory: index them, or call .plot()")])
    if not len(maps):
        return card(title, rows)
    middle = maps.sizes[1] // 2
    if maps.freqs:
        return card(title, rows, maps.plot(maps.fields[:3], maps.freqs[middle]))
    return card(title, rows, maps.replace(data=maps.data[:1, :1]).plot(maps.fields[:3]))


def _grid(maps: Maps) -> str:
    if maps.healpix:
        return f"HEALPix, nside {maps.healpix.nside}, frame {maps.healpix.frame or 'unknown'}"
    text = "{}×{} pixels".format(*maps.shape)
    if maps.pixel_size:
        sides = "×".join(f"{pixels * maps.pixel_size / 60:.3g}°" for pixels in maps.shape)
        text += f" of {maps.pixel_size:.4g}′ ({sides})"
    return text if maps.wcs is None else f"{text}, {'/'.join(maps.wcs.wcs.ctype)}"


def _beams(maps: Maps) -> str:
    if maps.beams is None:
        return "unknown"
    if np.ptp(maps.beams) == 0:
        return f"{maps.beams[0, 0]:.4g}′"
    bands = []
    for widths in maps.beams:
        distinct = dict.fromkeys(f"{width:.4g}′" for width in widths)
        bands.append("/".join(distinct))
    return ", ".join(bands)


def _noise(noise: Noise) -> str:
    text = f"rms {_span(noise.rms)} in a pixel"
    if noise.depth is not None:
        text += f" times a depth of {_span(noise.depth[np.isfinite(noise.depth)])}"
    if noise.is_white:
        return f"{text}, white"
    if noise.knee.any():
        text += f", 1/f with a knee at ℓ = {_span(noise.knee[noise.knee > 0])}"
    if noise.smoothing.any():
        text += f", then smoothed by {_span(noise.smoothing)}′"
    return text


def _span(values: np.ndarray) -> str:
    """The lowest and highest of some values, or the one value that they share."""
    low, high = f"{values.min():.4g}", f"{values.max():.4g}"
    return low if low == high else f"{low} to {high}"
