"""The harmonic modes of one region of the sky, and the noise that they hold.

All bands are multiplied by the same window before they are transformed. So wherever one spectrum
holds, the modes obey the sky model exactly, whatever the window's shape. Only their noise needs
care. Arrays are NumPy's, with axes (band, field, ...).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.fft import irfft2, next_fast_len, rfft2

from dustgen.maps import Maps, Noise
from dustgen.maps.geometry import Flat, Sphere, geometry_of
from dustgen.maps.noise_power import correlation_area, noise_shape

LEAST_TRANSFER = 0.1
"""Modes that smoothing has damped below this hold mostly leakage and rounding, and are left out."""
LMAX_PER_NSIDE = 1.5
"""Beyond this, the errors of the HEALPix transform can exceed the noise of bright maps."""
MOST_PADDING = 64
"""The pixels of zeros around a flat region, so that its noise does not wrap around its edges."""
BIN_WIDTH, LEAST_MODES = 1.3, 20
"""A bin spans at least this ratio of multipoles, and holds at least this many independent modes."""


@dataclass(frozen=True)
class GridNoise:
    """The noise of some fields on a whole grid, scaled to unit variance in a pixel.

    Attributes
    ----------
    spectrum
        The knee, slope and smoothing of the noise in these fields.
    maps
        The data, of which only the grid matters.
    spin_two
        Whether the fields are Q and U.
    is_even
        Whether the noise was observed with one level in all pixels.
    """

    spectrum: Noise
    maps: Maps
    spin_two: bool
    is_even: bool

    @property
    def is_image(self) -> bool:
        """Whether the pixels are neighbours on the sky, and not a list."""
        return self.maps.healpix is not None or min(self.maps.shape) > 1

    @cached_property
    def modes(self) -> Flat | Sphere:
        return geometry_of(self.maps, spin_two=self.spin_two)

    @property
    def periodic(self) -> bool:
        """Whether the grid has no edges, as a sphere has none."""
        return self.modes.sky is self.modes

    @cached_property
    def noise_area(self) -> float:
        """About how many pixels have the noise of one independent pixel, in the worst band."""
        return float(correlation_area(self.spectrum, self.modes).max())

    @cached_property
    def highest_ell(self) -> float:
        """The multipole up to which no band has been smoothed too much."""
        transfer = self.spectrum.transfer(self.modes.ell, self.modes.on_sphere).min((0, 1))
        return float(self.modes.ell[transfer >= LEAST_TRANSFER].max())

    @cached_property
    def correlation(self) -> np.ndarray:
        """Of a flat map: the correlation of two pixels, (band, field, Δy, Δx), in FFT order."""
        modes = self.modes.sky
        power = noise_shape(self.spectrum, self.modes, modes.ell).astype(np.float32)
        planes = [modes.to_pixels(band[:, modes.shell]) for band in power]
        return np.stack(planes) / np.sqrt(np.prod(modes.shape), dtype=np.float32)


class RegionModes:
    """The modes of the pixels `inside` a region, in bins of multipole.

    Parameters
    ----------
    values, rms
        The maps and their noise per pixel, (band, field, y, x).

    Attributes
    ----------
    whole
        Whether the region is all of a grid without edges, so that its outline couples no modes.
    rms
        The noise per pixel once it is multiplied by the `window`.
    used
        Which modes smoothing has left enough of.
    coefficients
        Of the windowed maps in the modes that are used, (band, field, mode).
    bin, independent
        The bin of each of those modes, and the number of independent modes that it stands for.
    noise_power
        The mean power of the windowed noise in each bin, (band, field, bin).
    """

    has_independent_modes = False

    def __init__(
        self,
        values: np.ndarray,
        rms: np.ndarray,
        inside: np.ndarray,
        noise: GridNoise,
    ) -> None:
        self.noise = noise
        self.has_mean = not (noise.spin_two and noise.modes.on_sphere)
        self.whole = bool(inside.all()) and noise.periodic
        self.modes, box = _modes_around(inside, noise)
        self.inside = inside[box]
        self.values = np.where(self.inside, values[(..., *box)], 0)
        rms = np.where(self.inside, np.broadcast_to(rms, values.shape)[(..., *box)], np.inf)

        # The window weights each pixel by the inverse of its noise, averaged over the bands.
        self.window = np.exp(-np.log(rms).mean((0, 1)))
        self.window /= self.window.max()
        self.rms = np.where(self.inside, rms, 0) * self.window
        self.sky_fraction = self.inside.sum() / np.prod(self.modes.shape)

        self.used = self.modes.ell[self.modes.shell] <= max(noise.highest_ell, self.modes.ell[1])
        self.independent = self.modes.count[self.used] * self.sky_fraction
        self.bin = _bins(self.modes.ell, self.modes.shell[self.used], self.independent)
        self.mean_subtracted = False
        self.coefficients = self._transform(self.values * self.window)
        self.noise_power = self._noise_power()

    @property
    def mean(self) -> np.ndarray:
        """The weighted mean of each map, (band, field)."""
        return np.average(self.values, (-2, -1), np.broadcast_to(self.window**2, self.values.shape))

    @cached_property
    def mean_variance(self) -> np.ndarray:
        """The variance that the noise gives to `mean`, (band, field)."""
        weights = np.broadcast_to(self.window / (self.window**2).sum(), (1, *self.values.shape[1:]))
        return np.stack([self._noise_products(weights, b)[0, 0] for b in range(len(self.values))])

    def subtract_mean(self) -> None:
        """Leave out the mean of each map, as its zero level is unknown."""
        window_modes = self._transform(np.broadcast_to(self.window, self.values.shape[1:])[None])
        self.coefficients = self.coefficients - self.mean[..., None] * window_modes
        # The noise of the mean leaves with it. That is exact for white noise.
        lost = self.binned(np.abs(window_modes) ** 2) * self.mean_variance[..., None]
        self.noise_power = np.maximum(self.noise_power - lost, 0.1 * self.noise_power)
        self.mean_subtracted = True

    def binned(self, power: np.ndarray) -> np.ndarray:
        """The mean over each bin, (..., bin), of a quantity (..., mode)."""
        rows = power.reshape(-1, power.shape[-1])
        sums = np.stack([np.bincount(self.bin, row * self.independent) for row in rows])
        return (sums / self.modes_in_bin).reshape(*power.shape[:-1], -1)

    @cached_property
    def modes_in_bin(self) -> np.ndarray:
        return np.bincount(self.bin, self.independent)

    def cross_spectra(self) -> np.ndarray:
        """The mean product of each pair of bands, (field, bin, band, band)."""
        weighted = np.moveaxis(self.coefficients * np.sqrt(self.independent), 0, 1)
        spectra = []
        for index, count in enumerate(self.modes_in_bin):
            members = weighted[..., self.bin == index]
            spectra.append((members @ members.conj().swapaxes(-1, -2)).real / count)
        return np.stack(spectra, 1)

    def score_covariance(self, filters: np.ndarray) -> np.ndarray:
        """The covariance under the noise of the scores Σ over modes of noise · (filter × data).

        `filters` are (score, field, bin, band, band). The result allows for the correlation that
        the window brings between modes.
        """
        templates = np.empty((len(filters), *self.coefficients.shape), complex)
        for index in range(len(self.modes_in_bin)):
            members = self.bin == index
            data = np.moveaxis(self.coefficients[..., members], 0, 1)
            templates[..., members] = np.moveaxis(filters[:, :, index] @ data, 1, 2)
        templates *= self.sky_fraction

        # Even noise on a whole grid leaves the modes independent. Else the sum is over pixels.
        if self.whole and not np.ptp(self.rms, axis=(-2, -1)).any():
            level = self.rms[..., 0, :1] ** 2
            shape = self._unit_power[..., self.modes.shell[self.used]]
            power = level * shape * self.modes.count[self.used]
            rows = (templates * np.sqrt(power)).reshape(len(filters), -1)
            return (rows @ rows.conj().T).real

        covariance = np.zeros((len(filters), len(filters)))
        every_mode = np.zeros((len(filters), self.values.shape[1], len(self.used)), complex)
        height, width = self.inside.shape
        for band in range(len(self.values)):
            every_mode[..., self.used] = templates[:, band]
            maps = self.modes.to_pixels(every_mode)[..., :height, :width]
            if self.mean_subtracted:
                overlap = (maps * self.window).sum((-2, -1), keepdims=True)
                maps = maps - overlap * self.window / (self.window**2).sum()
            covariance += self._noise_products(maps, band).sum(-1)
        return covariance

    def _noise_products(self, maps: np.ndarray, band: int) -> np.ndarray:
        """xᵀ C y for each pair of maps (map, field, y, x), with C the covariance of the windowed
        noise of a band: (map, map, field)."""
        maps = maps * self.rms[band]
        in_pixels = np.einsum("afyx,bfyx->abf", maps, maps)
        if self.noise.spectrum.is_white:
            return in_pixels
        # The level of the finest mode is taken over the pixels, since on a sphere it also stands
        # for the modes beyond lmax.
        power = self._unwindowed_power(band)
        finest = power[:, self.modes.shell.argmax()]
        modes = self.modes.to_modes(maps)
        weighted = modes * (power - finest[:, None]) * self.modes.count
        return finest * in_pixels + np.einsum("afm,bfm->abf", weighted, modes.conj()).real

    def _unwindowed_power(self, band: int) -> np.ndarray:
        """The power of unit noise in each of the region's modes, (field, mode)."""
        if self.modes.on_sphere or self.whole:
            return self._unit_power[band][:, self.modes.shell]
        return rfft2(self._correlation(band)).real.reshape(self.values.shape[1], -1)

    @cached_property
    def _unit_power(self) -> np.ndarray:
        """The spectrum of noise that has unit variance in a pixel, (band, field, shell)."""
        return noise_shape(self.noise.spectrum, self.noise.modes, self.modes.ell)

    def _correlation(self, band: int) -> np.ndarray:
        """The correlation of a flat map's noise at the lags that the region's grid holds."""
        rows, columns = (
            np.fft.fftfreq(side, 1 / side).round().astype(int) for side in self.modes.shape
        )
        whole = self.noise.correlation[band]
        return whole[:, rows[:, None] % whole.shape[1], columns % whole.shape[2]].astype(float)

    def _noise_power(self) -> np.ndarray:
        """The mean power of the windowed noise in each bin, (band, field, bin).

        A window multiplies the noise's correlation function by its own.
        """
        level = (self.rms**2).sum((-2, -1)) / np.prod(self.modes.shape)
        bands = range(len(level))
        if self.noise.spectrum.is_white:
            power = np.ones((*level.shape, len(self.modes_in_bin)))
        elif self.whole:
            power = self.binned(self._unit_power[..., self.modes.shell[self.used]])
        elif isinstance(self.modes, Sphere):
            sphere = Sphere(self.modes.nside)
            shape = sphere.coupled(noise_shape(self.noise.spectrum, sphere), self.inside * 1.0)
            power = self.binned(shape[..., self.modes.shell[self.used]])
        else:
            size = self.modes.shape
            overlap = irfft2(np.abs(rfft2(self.inside * 1.0, size)) ** 2, size) / self.inside.sum()
            planes = (rfft2(self._correlation(band) * overlap).real for band in bands)
            power = np.stack([self.binned(x.reshape(len(x), -1)[:, self.used]) for x in planes])
        if isinstance(self.modes, Sphere) and self.modes.spin_two:
            # E and B each hold the noise of both Q and U.
            level = np.broadcast_to(level.mean(1, keepdims=True), level.shape)
        return level[..., None] * power

    def _transform(self, maps: np.ndarray) -> np.ndarray:
        return np.stack([self.modes.to_modes(band)[:, self.used] for band in maps])


def _modes_around(
    inside: np.ndarray, noise: GridNoise
) -> tuple[Flat | Sphere, tuple[slice, slice]]:
    """Modes that hold a region, and the part of the map that they cover."""
    if isinstance(noise.modes, Sphere):
        lmax = int(max(min(LMAX_PER_NSIDE * noise.modes.nside, noise.highest_ell), 2))
        return Sphere(noise.modes.nside, lmax, noise.spin_two), (slice(None), slice(None))
    rows, columns = (np.flatnonzero(inside.any(axis)) for axis in (1, 0))
    box = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
    padded = (side + min(side, MOST_PADDING) for side in inside[box].shape)
    height, width = (next_fast_len(side, real=True) for side in padded)
    height, width = min(height, noise.modes.sky.shape[0]), min(width, noise.modes.sky.shape[1])
    return Flat((height, width), noise.modes.pixel_size), box


def _bins(ell: np.ndarray, shell: np.ndarray, independent: np.ndarray) -> np.ndarray:
    """The bin of each mode, from the multipole of each shell."""
    in_shell = np.bincount(shell, independent)
    left = np.cumsum(in_shell[::-1])[::-1]
    bin_of_shell = np.zeros(len(in_shell), int)
    index, first = 0, 0
    for this in range(1, len(in_shell)):
        is_wide = ell[this] >= BIN_WIDTH * ell[first]
        if is_wide and min(left[first] - left[this], left[this]) >= LEAST_MODES:
            index, first = index + 1, this
        bin_of_shell[this] = index
    return bin_of_shell[shell]
