"""Summaries of observed maps, each from data (n, band, field, y, x) to features (n, feature).

Every map first loses its mean, is set to 0 in holes, and is tapered at open edges. On the
sphere, spectra are those of `dustgen.bandpowers`. To change an option, pass the Simulator
`functools.partial(cross_spectra, ells=...)`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dustgen import wph
from dustgen.errors import DustgenError
from dustgen.inference.sphere_summaries import (
    as_features,
    band_matrices,
    checked_kinds,
    fitted_on_sphere,
)
from dustgen.inference.unmixing import spectral_parameters, unmixing_matrices
from dustgen.maps.beams import extra_width
from dustgen.maps.core import real_values
from dustgen.maps.geometry import Flat, eb_names
from dustgen.runtime import computation
from dustgen.sky.model import SkyModel
from dustgen.sky.observer import Observer
from dustgen.stats.spectra import power_spectra, ring_edges
from dustgen.survey import SphereObserver

Summary = Callable[[Tensor, Any], Tensor]


@computation(differentiable=True)
def cross_spectra(
    data: Tensor,
    observer: Observer | SphereObserver,
    *,
    kinds: Sequence[str] | None = None,
    ells: Sequence[float] | None = None,
    mask: Any = None,
) -> Tensor:
    """D_ℓ = ℓ(ℓ + 1) C_ℓ / 2π for every pair of bands, with noise, and flat maps' beams, left in.

    Parameters
    ----------
    data
        Maps (n, band, field, y, x) in µK_CMB.
    observer
        That which made them.
    kinds
        Such as ["BB", "TE"]. By default EE and BB, or TT without polarisation.
    ells
        The edges of the bins. By default, half octaves from two cycles per side to Nyquist; on
        the sphere, from ℓ = 30 to 2 nside.
    mask
        On the sphere, as for `dustgen.bandpowers`. By default it is "gal060", times the hits.

    Returns
    -------
    Tensor
        (n, kind × pair × bin) in µK_CMB². The pairs of bands run (0, 0), (0, 1), ..., (1, 1), ...
        For a kind of two different fields, they run over both orders.
    """
    kinds = checked_kinds(kinds, observer.fields)
    if isinstance(observer, SphereObserver):
        return as_features(band_matrices(data, observer, kinds, ells, mask)[0], kinds)
    return _spectra(_tapered(data, observer, mask), observer, kinds, ells)


@computation(differentiable=True)
def fitted_spectra(
    data: Tensor,
    observer: Observer | SphereObserver,
    *,
    free: Sequence[str] = (),
    kinds: Sequence[str] | None = None,
    ells: Sequence[float] | None = None,
    mask: Any = None,
) -> Tensor:
    """The spectra of the component maps that a parametric fit separates, at the widest beam.

    Parameters
    ----------
    data
        Maps (n, band, field, y, x) in µK_CMB.
    observer
        That which made them. Its components are fitted, and then dust.
    free
        Spectral parameters to fit, such as "dust.beta". Each has one value per sky, which comes
        from polarisation where there is any. The others keep their usual values.
    kinds, ells, mask
        As for `cross_spectra`.

    Returns
    -------
    Tensor
        (n, feature): `cross_spectra` with components in place of bands, and then the `free` values.
    """
    components = [*observer.components, "dust"]
    model = SkyModel(components, observer.instrument.bands, observer.unit, device=data.device)
    free = list(free)
    model.check_names(free)
    for name in model.parameters.keys() - set(model.amplitudes):
        model = model.with_parameter(name, free=name in free)

    kinds, beams = checked_kinds(kinds, observer.fields), observer.template.beams
    assert beams is not None
    if isinstance(observer, SphereObserver):
        spectra, found = fitted_on_sphere(data, observer, model, kinds, ells, mask)
        return torch.column_stack([spectra, *(found[name] for name in free)])
    # The maps are tapered, so they can be smoothed as if they were periodic.
    widths = extra_width(beams[:, :1], beams.max())
    maps = _geometry(observer).smooth(_tapered(data, observer, mask), widths)

    fitted_fields = [i for i, name in enumerate(observer.fields) if name != "I"] or [0]
    # The noise before smoothing is what weights the large scales.
    noise = maps.new_tensor(observer.noise)[:, fitted_fields[0]]
    noise = noise.where(noise > 0, 1.0)
    found = {}
    if free:
        pixels = maps[:, :, fitted_fields].flatten(2).double()
        found = spectral_parameters(model, pixels @ pixels.mT, noise)

    unmixing = unmixing_matrices(model, found, noise).to(maps)
    separated = (unmixing @ maps.flatten(2)).unflatten(2, maps.shape[2:])
    spectra = _spectra(separated, observer, kinds, ells)
    return torch.column_stack([spectra, *(found[name] for name in free)])


@computation(differentiable=True)
def wph_statistics(
    data: Tensor, observer: Observer, *, J: int | None = None, L: int = 4, dn: int = 0
) -> Tensor:
    """The wavelet phase harmonic moments of each band and field, with Q and U as E and B.

    Parameters
    ----------
    data
        Maps (n, band, field, y, x) in µK_CMB.
    observer
        That which made them.
    J, L, dn
        The numbers of octaves, directions and shifts, as for `dustgen.wph.coefficients`.

    Returns
    -------
    Tensor
        (n, band × field × moment): for each map the real parts of its moments, and then the
        imaginary parts of those that are complex.
    """
    maps = _tapered_eb(data, observer)
    # One map of white noise shows which moments are complex.
    probe = torch.randn(1, *maps.shape[-2:], generator=torch.Generator().manual_seed(0)).to(maps)
    batches = _batches(torch.cat([probe, maps.flatten(0, 2)]))
    moments = torch.cat([wph.coefficients(batch, J=J, L=L, dn=dn).values for batch in batches])
    of_probe, of_maps = moments[0], moments[1:]
    is_complex = of_probe.imag.abs() > 1e-4 * of_probe.abs()
    return torch.cat([of_maps.real, of_maps[:, is_complex].imag], 1).view(len(data), -1)


@computation(differentiable=True)
def scattering_statistics(
    data: Tensor, observer: Observer, *, J: int | None = None, L: int = 4
) -> Tensor:
    """The scattering covariances of each band and field, with Q and U as E and B.

    Parameters
    ----------
    data
        Maps (n, band, field, y, x) in µK_CMB.
    observer
        That which made them.
    J, L
        The numbers of octaves and directions, as for `dustgen.wph.scattering`.

    Returns
    -------
    Tensor
        (n, band × field × coefficient), with the coefficients in the order and the units of
        `dustgen.wph.scattering`.
    """
    batches = _batches(_tapered_eb(data, observer).flatten(0, 2))
    values = torch.cat([wph.scattering(batch, J=J, L=L).values for batch in batches])
    return values.view(len(data), -1)


SUMMARIES: dict[str, Summary] = {
    "spectra": cross_spectra,
    "fit": fitted_spectra,
    "wph": wph_statistics,
    "scattering": scattering_statistics,
}


def _geometry(observer: Observer) -> Flat:
    template = observer.template
    return Flat(template.shape, template.pixel_size, template.handedness)


def _tapered(data: Tensor, observer: Observer, mask: Any = None) -> Tensor:
    """Maps without their mean, 0 in holes, and under a Tukey window if their edges are open."""
    if observer.template.healpix:
        raise DustgenError("wavelet summaries need flat maps: on the sphere use spectra or fit")
    if mask is not None:
        raise DustgenError("only summaries on the sphere take a mask: mask flat dust as it is read")
    maps = (data - data.nanmean((-2, -1), keepdim=True)).nan_to_num(0.0)
    if observer.template.periodic:
        return maps
    from scipy.signal.windows import tukey

    rows, columns = (maps.new_tensor(tukey(size, 0.5)) for size in maps.shape[-2:])
    window = rows[:, None] * columns
    return maps * (window / window.square().mean().sqrt())


def _tapered_eb(data: Tensor, observer: Observer) -> Tensor:
    return _geometry(observer).to_eb(_tapered(data, observer), observer.fields)


def _batches(maps: Tensor) -> tuple[Tensor, ...]:
    """Maps (n, y, x) in batches whose wavelet transforms fit a CPU's cache or a GPU's memory."""
    pixels = 2**17 if maps.is_cpu else 2**21
    return maps.split(max(1, pixels // maps[0].numel()))


def _spectra(
    maps: Tensor, observer: Observer, kinds: Sequence[str], ells: Sequence[float] | None
) -> Tensor:
    """`cross_spectra` of tapered maps (n, band or component, field, y, x)."""
    geometry = _geometry(observer)
    names = ["T" if name == "I" else name for name in eb_names(observer.fields)]

    # The channels are every band of the first field that is used, then of the second, and so on.
    used = sorted(set("".join(kinds)))
    by_field = geometry.to_eb(maps, observer.fields).unbind(2)
    channels = torch.cat([by_field[names.index(name)] for name in used], 1)
    bands = maps.shape[1]
    pairs = []
    for kind in kinds:
        first, second = used.index(kind[0]), used.index(kind[1])
        for i, j in itertools.product(range(bands), repeat=2):
            if i <= j or first != second:
                pairs.append((first * bands + i, second * bands + j))

    k, modes, power = power_spectra(channels, _ring_edges(ells, geometry), pairs)
    if not modes.all():
        lowest = 2 * math.pi / max(geometry.shape) * geometry.ell_per_k
        raise DustgenError(
            f"a bin of {ells} holds no modes of this patch, which has ℓ from {lowest:.0f} to "
            f"{math.pi * geometry.ell_per_k:.0f}: widen the bins"
        )
    ell = k * geometry.ell_per_k
    c_ell = power / geometry.ell_per_k**2
    return (ell * (ell + 1) / (2 * math.pi) * c_ell).flatten(1)


def _ring_edges(ells: Sequence[float] | None, geometry: Flat) -> Tensor:
    """The edges of the bins, in radians per pixel."""
    if ells is None:
        # Just under two cycles per side, so that those modes are in the first bin.
        return ring_edges(2 * math.pi * 1.9 / min(geometry.shape), math.pi, per_octave=2)
    edges = torch.tensor(real_values(ells, ""), dtype=torch.float64) / geometry.ell_per_k
    if edges.ndim != 1 or len(edges) < 2 or not (edges.diff() > 0).all():
        raise DustgenError(f"the edges of the bins are {ells}: give two or more, rising")
    if len(edges) > math.prod(geometry.shape):
        raise DustgenError(f"{len(edges) - 1} bins are more than the patch has modes: widen them")
    return edges
