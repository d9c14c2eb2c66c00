"""The cross spectra of the bands, with each scale taken at the finest beam that serves it.

Under a window, the bands keep their mixing only if they have one beam. At the widest, the small
scales are lost, and with them most of the modes that tell the CMB from dust. So those scales are
taken from the sharper bands alone, brought to the widest beam among them.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dustgen.maps.flat_smoothing import beam_transfer
from dustgen.maps.noise import SIGMA_PER_FWHM
from dustgen.separation.harmonic.footprint import Footprint
from dustgen.separation.harmonic.shells import Shells

ROUNDING = 1e-14
"""The power of single precision's rounding errors, over the mean square of a map."""
EDGE_FLOOR = 1e-3
"""Edges, holes and a sphere's pixels leave power at all scales: this share of a band's noise."""
BEAM_RATIO, LEAST_BANDS = 2.1, 3
"""Each resolution is at least this many times finer than the last, and has so many bands."""
LAST_RATIO, FEW_PIXELS = 1.3, 256**2
"""The floor of edges and holes hides more scales. With those, and so few pixels that every mode is
needed, the finest resolution is worth its cost at this ratio too."""
HANDOVER = 2.0
"""A resolution takes over at the wavenumber where kσ of the Gaussian that it saves is this."""


class CrossSpectra(NamedTuple):
    """Of the bands less their means, under a window. Each has a shell axis first.

    Attributes
    ----------
    scatter
        Σ x x† over the modes of a shell, (shell, band, band).
    noise
        The variance of the noise in a mode, (shell, band). It is infinite for a band left out.
    beam
        The square of the transfer function, relative to that of the finest band.
    share
        The share of the modes that stay independent under the window.
    """

    scatter: Tensor
    noise: Tensor
    beam: Tensor
    share: Tensor


def noise_floor(maps: Tensor, noise: Tensor, footprint: Footprint) -> Tensor:
    """The least power that each band is taken to have, where smoothing has left it no noise."""
    floor = ROUNDING * (1 + maps.square().mean((1, 2)))
    if footprint.is_plain and not footprint.shells.geometry.on_sphere:
        return floor
    return floor + EDGE_FLOOR * footprint.shells.over_modes(noise)


def cross_spectra(maps: Tensor, noise: Tensor, fwhm: float, footprint: Footprint) -> CrossSpectra:
    """Of maps (band, y, x) with one beam, `fwhm` pixels over the finest, and a `noise` spectrum."""
    shells = footprint.shells
    return CrossSpectra(
        scatter=shells.scatter(footprint.windowed(maps)),
        noise=footprint.tapered(noise.T).T + noise_floor(maps, noise, footprint),
        beam=footprint.tapered(beam_transfer(shells.k, fwhm) ** 2).clamp(min=ROUNDING),
        share=footprint.shares,
    )


def finer_beams(beams: Tensor, footprint: Footprint) -> list[float]:
    """The falling FWHM among `beams`, after the widest, to which the sharper bands are brought."""
    if footprint.shells.geometry.on_sphere or len(beams) <= LEAST_BANDS:
        return []
    falling = beams.sort().values[LEAST_BANDS - 1 :].flip(0).tolist()
    chosen = [falling[0]]
    for fwhm in falling:
        if fwhm * BEAM_RATIO < chosen[-1]:
            chosen.append(fwhm)
    needs_modes = not footprint.domain.whole and footprint.domain.area < FEW_PIXELS
    if needs_modes and falling[-1] * LAST_RATIO < chosen[-1]:
        chosen.append(falling[-1])
    return chosen[1:]


def of_sharper_bands(
    maps: Tensor, noise: Tensor, beams: Tensor, fwhm: float, footprint: Footprint
) -> CrossSpectra:
    """Of those maps (band, y, x) whose `beams` are no wider than `fwhm`, brought to it."""
    shells = footprint.shells
    is_kept = beams <= fwhm
    widths = (fwhm**2 - beams**2).clamp(min=0).sqrt()
    matched = shells.geometry.smooth(maps * is_kept[:, None, None], widths)
    noise = noise * beam_transfer(shells.k[:, None], widths) ** 2
    widest = float(widths.max())
    spectra = cross_spectra(matched, noise, widest, replace(footprint, smoothing=widest))
    return spectra._replace(noise=spectra.noise.where(is_kept, torch.inf))


def spliced(
    resolutions: dict[float, CrossSpectra], shells: Shells, edges: Tensor
) -> tuple[CrossSpectra, Tensor]:
    """One set of spectra from several, by falling FWHM; and the ring that each shell lies in.

    The rings have the given `edges` in k, and also end where the resolution changes.
    """
    k = shells.k.clamp(min=shells.k[1])
    beams = k.new_tensor(list(resolutions))
    saved = (beams[:-1] ** 2 - beams[1:] ** 2).sqrt() * SIGMA_PER_FWHM
    chosen = (k[:, None] * saved > HANDOVER).sum(1)
    _, ring = (shells.ring_index(edges) + chosen).unique(return_inverse=True)
    shell = torch.arange(len(k), device=k.device)
    parts = zip(*resolutions.values(), strict=True)
    return CrossSpectra(*(torch.stack(part)[chosen, shell] for part in parts)), ring
