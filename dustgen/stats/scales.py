"""The scales that a map really resolves."""

import math
from dataclasses import dataclass

import numpy as np

from dustgen.errors import DustgenError
from dustgen.maps.core import Maps
from dustgen.maps.domain import Domain
from dustgen.maps.fourier import multipoles_per_wavenumber
from dustgen.maps.patch import sphere_of_patch
from dustgen.maps.projection import Projection
from dustgen.runtime import computation
from dustgen.stats.spectra import power_spectra, ring_edges
from dustgen.stats.standard import standard_maps
from dustgen.stats.upsampling import Limit, coarser_grids

CORNER = math.pi * math.sqrt(2)
"""The highest wavenumber of a grid."""
RINGS_PER_OCTAVE = 6
WORST_DISTORTION = 0.1
"""The median logarithmic departure of pixels from equal squares that still counts as flat."""


@dataclass(frozen=True)
class Scales:
    """A range of wavenumbers.

    Attributes
    ----------
    low, high
        Its ends, in radians per pixel. Uncut, it runs from 0 to `CORNER`.
    reason
        Why it ends at `high`, in words.
    pixel_size
        In arcmin, or None.
    """

    low: float
    high: float
    reason: str
    pixel_size: float | None = None

    @property
    def cut(self) -> bool:
        """Whether the smallest scales of the grid are left out."""
        return self.high < CORNER

    @property
    def first_level(self) -> int:
        """How often the pixels can be doubled in width before any of these scales is lost."""
        return max(0, math.floor(math.log2(math.pi / self.high)))

    def elements(self, pixels: int) -> float:
        """The number of independent values in so many pixels."""
        return pixels * min(1, self.high / math.pi) ** 2

    def __str__(self) -> str:
        start = self._wavelength(self.low) if self.low else "the whole map"
        end = f"{self._wavelength(self.high)}: {self.reason}" if self.cut else "the pixel"
        return f"from {start} down to {end}"

    def _wavelength(self, k: float) -> str:
        text = f"{2 * math.pi / k:.1f} pixels"
        if self.pixel_size:
            text += f" (ℓ = {k * multipoles_per_wavenumber(self.pixel_size):.0f})"
        return text


@computation(differentiable=True)
def resolved_scales(
    maps: Maps,
    lmin: float | None = None,
    lmax: float | None = None,
    *,
    domain: Domain | None = None,
) -> Scales:
    """The wavenumbers at which every channel of a map holds real structure.

    The range ends at a wavelength of one FWHM, where the beam passes a thousandth of the power. It
    ends sooner if a spectrum plunges onto a floor or to nothing, or if the map was raised from a
    coarser grid. A spectrum that only steepens is not cut.

    Parameters
    ----------
    maps
        Flat maps. The first realisation is examined.
    lmin, lmax
        Multipoles that override the two ends. They need the pixel size.
    domain
        That of the maps, which saves time if it is at hand.

    Returns
    -------
    Scales
        With `low` and `high` in radians per pixel, and the `reason` for `high`.
    """
    if not isinstance(maps, Maps) or (lmax is None and not len(maps)):
        raise DustgenError("scales are found from a realisation: give dustgen.Maps that hold one")
    _check_flat(maps)
    low = 0.0 if lmin is None else _wavenumber(lmin, "lmin", maps.pixel_size)
    if lmax is not None:
        high = min(_wavenumber(lmax, "lmax", maps.pixel_size), CORNER)
        reason = "set by lmax"
    else:
        limits = [(CORNER, ""), *_beam_limit(maps), *coarser_grids(maps)]
        limits += _spectral_limits(maps, domain or Domain.of(maps))
        high, reason = min(limits)

    scales = Scales(low, high, reason, maps.pixel_size)
    fundamental = 2 * math.pi / min(maps.shape)
    if min(high, math.pi) < 2 * max(low, fundamental):
        raise DustgenError(
            f"less than an octave of scales is left in a map of {maps.shape[0]}×{maps.shape[1]} "
            f"pixels, {scales}: use a larger map, a lower lmin or a higher lmax"
        )
    return scales


def _check_flat(maps: Maps) -> None:
    """Refuse maps on which a wavenumber has no one meaning."""
    # Realisations of a patch were made on a flat grid, however much larger than it they are.
    projection = None if sphere_of_patch(maps) else Projection.of(maps.wcs, maps.shape)
    if maps.healpix or (projection and projection.is_sphere):
        raise DustgenError(
            "the maps cover too much of the sphere to be flat: "
            "cut a patch of this whole sky with --patch LON,LAT,SIZE"
        )
    if projection is None or projection.is_flat:
        return
    distortion = np.median(projection.distortion)
    if distortion > WORST_DISTORTION:
        raise DustgenError(
            f"the {projection.name} pixels are {np.expm1(distortion):.0%} from square on the sky: "
            "resample the maps with dustgen.maps.true_pixels.on_true_pixels"
        )


def _wavenumber(multipole: float, name: str, pixel_size: float | None) -> float:
    if not pixel_size:
        raise DustgenError(
            f"{name} is a multipole, but the pixel size is unknown: give --pixel-size"
        )
    if not (multipole > 0 or (multipole == 0 and name == "lmin")):
        raise DustgenError(f"{name} is {multipole}: give a positive multipole")
    return multipole / multipoles_per_wavenumber(pixel_size)


def _beam_limit(maps: Maps) -> list[Limit]:
    """A wavelength of one FWHM of the widest beam, if that is over two pixels."""
    widest = 0.0 if maps.beams is None else float(np.nan_to_num(maps.beams).max())
    if not maps.pixel_size or widest <= 2 * maps.pixel_size:
        return []
    return [(2 * math.pi * maps.pixel_size / widest, f"the beam is {widest:.3g}′")]


def _spectral_limits(maps: Maps, domain: Domain) -> list[Limit]:
    """Where the spectrum of each channel plunges, beyond five cycles per side."""
    lowest = 2 * math.pi * 5 / min(domain.extent)
    if lowest > math.pi / 2:
        return []
    edges = ring_edges(lowest, math.pi, RINGS_PER_OCTAVE)
    spectra = power_spectra(standard_maps(maps, domain).tapered, edges)
    filled = spectra.modes > 0
    k = spectra.k[filled].cpu().numpy()
    limits = []
    for power in spectra.power[:, filled].cpu().numpy():
        if (power > 0).all():
            limits += _plunge(k, power)
    return limits


def _plunge(k: np.ndarray, power: np.ndarray) -> list[Limit]:
    """Where one spectrum lands on a floor after a steep fall, or else falls away to nothing."""
    half_octave = RINGS_PER_OCTAVE // 2
    # slope[i] is d log P / d log k over the half octave that starts at ring i.
    log_ratio = np.log(power[half_octave:] / power[:-half_octave])
    slope = log_ratio / np.log(k[half_octave:] / k[:-half_octave])
    # How many times the power lies below a k⁻³ law through any larger scale.
    compensated = power * k**3
    deficit = np.maximum.accumulate(compensated) / compensated

    for ring in range(half_octave, len(k)):
        recent_slopes = slope[max(0, ring - 2 * half_octave) : ring - half_octave + 1]
        has_fallen = recent_slopes.min() < -4.8 and deficit[ring] > 5
        stays_level = len(k) - ring > half_octave and power[ring] < 3 * power[ring:].min()
        if has_fallen and stays_level:
            reason = "below that there is only a floor of resampling error or noise"
            return [(float(k[ring - 1]), reason)]
        if recent_slopes[-1] < -9 and deficit[ring] > 300:
            return [(float(k[ring]), "below that there is no power")]
    return []
