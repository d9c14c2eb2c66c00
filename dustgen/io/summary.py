"""What was understood of some maps, in words."""

import numpy as np

from dustgen.io.parsing import printable
from dustgen.maps import Maps, Noise
from dustgen.maps.frames import is_polarised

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


def describe(maps: Maps) -> str:
    """Say what some maps are, as the commands do after they read them.

    Parameters
    ----------
    maps
        Any maps. Only their first realisation is loaded.

    Returns
    -------
    str
        Lines on the grid, fields, bands, units, beams, noise, mask, and what reading did.
    """
    count = f"; {len(maps)} realisations" if len(maps) > 1 else ""
    hint = " (unnamed: --fields)" if maps.fields[0] == "X0" else ""
    freqs = ", ".join(f"{freq:.5g}" for freq in maps.freqs or ())
    units = [unit or "unknown" for unit in maps.units]
    rows = [
        row("maps", _grid(maps) + count),
        row("fields", ", ".join(maps.fields) + hint),
        row("bands", f"{freqs} GHz" if freqs else f"{maps.sizes[1]}, of unknown frequency"),
        row("unit", units[0] if len(set(units)) == 1 else ", ".join(units)),
        row("beam", _beams(maps)),
    ]
    if maps.noise:
        rows.append(row("noise", _noise(maps.noise)))
    if is_polarised(maps):
        rows.append(row("Q, U", _CONVENTIONS[maps.convention]))
    if "B" in maps.fields and not maps.healpix:
        rows.append(row("B", _HANDEDNESS[maps.handedness]))
    rows.append(row("valid", _valid(maps[0].valid)))
    rows += [row("note", note) for note in maps.notes]
    return "\n".join(rows)


def row(name: str, text: str) -> str:
    """One line of a description."""
    return f"{name:<10}{printable(text)}"


def _grid(maps: Maps) -> str:
    if maps.healpix:
        return f"HEALPix, nside {maps.healpix.nside}, frame {maps.healpix.frame or 'unknown'}"
    text = "{}×{} pixels".format(*maps.shape)
    if maps.pixel_size:
        sides = "×".join(f"{pixels * maps.pixel_size / 60:.3g}°" for pixels in maps.shape)
        text += f" of {maps.pixel_size:.4g}′ ({sides})"
    return text if maps.wcs is None else f"{text}, {'/'.join(maps.wcs.wcs.ctype)}"


def _valid(valid: np.ndarray) -> str:
    if valid.all():
        return "all pixels"
    # Rounded down, so that maps with a hole never show 100%.
    percent = np.floor(1000 * valid.mean()) / 10
    return f"{valid.sum()} pixels, {percent:g}%"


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
