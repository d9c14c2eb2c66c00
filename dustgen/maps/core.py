"""The Maps type."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dustgen.errors import DustgenError
from dustgen.maps.axes import AXES, default_fields, field_names, name_axes
from dustgen.maps.base import Gridded
from dustgen.maps.containers import (
    carried_convention,
    carried_wcs,
    sky_wcs,
    values_and_units,
)
from dustgen.maps.frames import is_polarised, to_pixel_frame
from dustgen.maps.grid import Healpix, checked_pixel_size, wcs_pixel_size
from dustgen.maps.noise import Noise
from dustgen.maps.units import (
    angle,
    carried_conversion,
    conversion,
    frequencies,
    is_intensity,
    listed,
    mjy_per_unit,
    same_frequencies,
    unit_name,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Calibration = tuple[float, str, str]
"""The frequency in GHz and the field of a map that was converted, and its former unit."""


class Maps(Gridded):
    """Maps of the sky with what is known about them.

    `len(maps)` counts the realisations, and `maps[i]`, `maps[a:b]` or `maps[[0, 2]]` picks some of
    them, as `Maps`. Treat an instance as immutable, and use `replace`.

    Parameters
    ----------
    array
        An array or tensor with y and x last. Its leading axes are matched to `fields` and `freqs`
        by length, or named by `axes`, as in "field,band". NaN, infinite, masked and UNSEEN pixels
        are invalid. A Quantity, an NDData or a pixell enmap brings its unit, mask and WCS, also in
        a list. Q and U of an enmap are in the COSMO convention, and are turned to the pixel frame.
        Such an array's pixels are made equal squares, as a file's are, unless `pixel_size` is
        given.
    fields
        "IEB", "I,Q,U", "logNH,Q,U" or a sequence of names.
    freqs
        GHz, or text with a unit, such as "250um".
    unit
        One for all fields, or one per field. An array with another unit is converted to it.
    beam
        FWHM in arcmin or with a unit: one for all, one per band, one per field, or an array (band,
        field).
    noise
        A `Noise`, or the rms of white noise in a pixel: one value, one per band, or (band, field).
    pixel_size
        In arcmin or with a unit. By default it is that of `wcs` or `healpix`.
    periodic
        Whether opposite edges join. By default that is judged from the data when it matters.
    axes
        The names of the array's leading axes, among "realisation", "band" and "field".
    wcs
        An astropy WCS or a FITS header. The array keeps its pixels, whatever their shape.
    healpix
        A `Healpix` or an nside, for whole skies whose last axis is the pixel, in RING order.
    provenance
        A record of how the maps were made, which JSON can hold.

    Attributes
    ----------
    data
        float32 or float64, with axes (realisation, band, field, y, x). Invalid pixels are NaN. Q
        and U are in the pixel frame, with angles from x to y; on the HEALPix sphere that is the
        COSMO convention.
    fields
        One name per field. I, Q, U, E and B have their physical meaning; other names have none.
    freqs
        GHz, one per band, or None.
    units
        One per field, each a name or None.
    calibrations
        The frequency, field and former unit of each map that was converted, oldest first. A
        bandpass applies to the unit that a map was calibrated in: see `calibrated_unit`.
    beams
        FWHM in arcmin, with axes (band, field), or None.
    noise
        The `Noise` in the maps, or None if it is unknown or there is none.
    pixel_size
        arcmin, or None.
    periodic
        Whether opposite edges join; None leaves it to be found from the data.
    wcs
        A celestial astropy WCS, or None.
    healpix
        The grid of whole-sky maps, whose shape is (1, pixels), or None.
    convention
        "iau" or "cosmo": what Q and U were in their file, and go back to in FITS. None for the
        pixel frame. "unstated" where the file did not say, so that Q and U are still as it had
        them. "plain" for maps of errors, flags and the like, which are never turned.
    layout
        The leading axes of the array that the maps came from, for `to_array`.
    provenance
        JSON-able record of how the maps were made.
    notes
        What was done or assumed in reading them.
    original
        If these maps were resampled from CAR as they came in, the maps on those pixels, which
        `bandpowers` measures. Otherwise None, as after any change to the values or the noise.
    """

    def __init__(
        self,
        array: ArrayLike,
        *,
        fields: str | Sequence[str] | None = None,
        freqs: Any = None,
        unit: str | Sequence[str | None] | None = None,
        beam: Any = None,
        noise: Any = None,
        pixel_size: float | str | None = None,
        periodic: bool | None = None,
        axes: str | Sequence[str] | None = None,
        wcs: Any = None,
        healpix: Healpix | int | None = None,
        provenance: dict[str, Any] | None = None,
    ) -> None:
        values, own_units = values_and_units(array)
        names = None if fields is None else _distinct(field_names(fields))
        self.freqs = None if freqs is None else frequencies(freqs)
        if healpix is not None:
            healpix = healpix if isinstance(healpix, Healpix) else Healpix(healpix)
            is_one_channel = axes is None and len(names or ()) == len(self.freqs or [0]) == 1
            values = _on_sphere(values, healpix, is_one_channel)
            if own_units.ndim < values.ndim:
                own_units = own_units[..., None, :]
        own_grid = None if wcs is not None or healpix else carried_wcs(array)
        field_count = len(names) if names else None
        band_count = len(self.freqs) if self.freqs else None
        self.layout = name_axes(values.shape, field_count, band_count, axes)
        self.data = np.ascontiguousarray(to_five_axes(values, self.layout))
        bands, count = self.data.shape[1:3]
        own_units = to_five_axes(own_units, self.layout)
        self.units = _units(unit, own_units, count)
        self.fields = names or default_fields(count, self.units[0], self.freqs is not None)
        self.beams = None if beam is None else beam_table(beam, bands, count)
        self.wcs = own_grid or sky_wcs(wcs)
        self.healpix = healpix
        self.pixel_size = _pixel_size(pixel_size, self.wcs, healpix)
        self.periodic = periodic
        self.provenance = provenance or {}
        self.notes = ()
        self.calibrations = tuple(self.convert_values(self.data, own_units))
        self.noise = None if noise is None else self._checked_noise(noise)

        self.convention = carried_convention(array) if is_polarised(self) else None
        if self.convention:
            self.data = to_pixel_frame(self).data
            self.notes = (f"Q and U are turned from {self.convention.upper()} to the pixel frame",)
        if own_grid is not None and pixel_size is None:
            from dustgen.maps.true_pixels import on_true_pixels, with_original

            vars(self).update(vars(with_original(on_true_pixels(self), self.replace())))

    def convert_values(self, values: np.ndarray, own_units: np.ndarray) -> list[Calibration]:
        """Convert values (..., band, field, y, x) to the units of these maps, in place.

        Parameters
        ----------
        values, own_units
            The array and the names of its units, as `values_and_units` gives them.

        Returns
        -------
        list
            The `calibrations` of the maps that were converted from a known scale of brightness.
        """
        record: list[Calibration] = []
        if not any(own_units.flat):
            return record
        own_units = np.broadcast_to(own_units, (*values.shape[:-2], *own_units.shape[-2:]))
        for band, field in np.ndindex(self.sizes[1:3]):
            wanted, names = self.units[field], own_units[..., band, field, :, :]
            if wanted is None:
                continue
            freq = self.freqs[band] if self.freqs else None
            beam = None if self.beams is None else self.beams[band, field]
            for own in set(names.flat) - {None, wanted}:
                factor = carried_conversion(
                    own, wanted, freq, pixel_size=self.pixel_size, beam=beam
                )
                values[..., band, field, :, :] *= np.where(names == own, factor, 1.0)
                if freq and is_intensity(own) and not own.endswith("K"):
                    record.append((freq, self.fields[field], own))
        return record

    def _checked_noise(self, given: Any) -> Noise:
        """The noise of each band and field, with its rms in the unit of the maps."""
        noise = given if isinstance(given, Noise) else Noise(given)
        bands, count = self.sizes[1:3]
        rms, own_units = values_and_units(noise.rms)
        smoothing = noise.smoothing
        if any(values_and_units(smoothing)[1].flat):
            smoothing = real_values(smoothing, "arcmin")
        noise = dataclasses.replace(noise, rms=rms, smoothing=smoothing).for_channels(bands, count)
        if own_units.shape == (bands,):
            own_units = own_units[:, None]
        self.convert_values(noise.rms[..., None, None], own_units[..., None, None])
        if noise.depth is None:
            return noise
        depth = np.atleast_2d(real_values(noise.depth))
        if depth.shape != self.shape or (depth <= 0).any():
            raise DustgenError(
                f"the noise's depth has shape {depth.shape} and a least value of "
                f"{np.nanmin(depth):g}: give a positive map of shape {self.shape}"
            )
        return dataclasses.replace(noise, depth=depth)

    def __len__(self) -> int:
        return self.sizes[0]

    def __getitem__(self, index: Any) -> "Maps":
        """Some of the realisations, by a number, a slice, a list of numbers, or booleans."""
        if not isinstance(index, slice):
            index = realisation_numbers(index, len(self))
        chosen = self.replace(data=self.data[index])
        if self._original is not None:
            chosen._original, chosen._checksums = self._original[index], self._checksums[index]
        return chosen

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        values = np.asarray(self.to_array(), dtype)
        return values.copy() if copy else values

    def __repr__(self) -> str:
        size = f"nside {self.healpix.nside}" if self.healpix else "{}×{}".format(*self.shape)
        parts = [f"{len(self)} × {','.join(self.fields)}", size]
        if self.freqs:
            parts.append(",".join(f"{freq:.5g}" for freq in self.freqs) + " GHz")
        elif self.sizes[1] > 1:
            parts.append(f"{self.sizes[1]} bands")
        parts += dict.fromkeys(filter(None, self.units))
        if self.pixel_size:
            parts.append(f"{self.pixel_size:.4g}′ pixels")
        return f"<Maps {', '.join(parts)}>"

    def _repr_html_(self) -> str:
        from dustgen.maps.summary import as_html

        return as_html("Maps", self)

    def plot(
        self,
        fields: str | Sequence[str] | None = None,
        freqs: Any = None,
        *,
        stretch: str = "auto",
        limits: tuple[float, float] | None = None,
        cmap: str | None = None,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """Draw the first realisation, with invalid pixels in grey. `maps[i].plot()` draws another.

        Whole skies, on HEALPix or an image such as CAR, get Mollweide views in their own frame,
        with Q and U in the COSMO convention. Flat maps are drawn as they are in `data`, with y
        upwards. A map of over 1000 pixels across is sampled, not averaged.

        Parameters
        ----------
        fields
            Such as "I" or "QU". By default all.
        freqs
            The bands to draw, in GHz or with a unit. By default up to four, from first to last.
        stretch
            Of the colours: "linear", "log" or "asinh". By default the one that suits each map.
        limits
            The values at the ends of the colour bars. By default they hold 99.6% of the pixels.
        cmap
            The name of a matplotlib colour map.
        ax
            Axes of your own to draw in, for one field in one band.

        Returns
        -------
        matplotlib.figure.Figure
            Jupyter shows it, and its `savefig` writes it. It needs no screen.
        """
        from dustgen.maps.plotting import plot

        return plot(self, fields, freqs, ax, stretch=stretch, limits=limits, cmap=cmap)

    def blocks(self, size: int = 16) -> Iterator["Maps"]:
        """Go through the realisations a few at a time.

        Parameters
        ----------
        size
            The most realisations in a block.

        Returns
        -------
        iterator of Maps
        """
        return (self[start : start + size] for start in range(0, len(self), size))

    @property
    def valid(self) -> np.ndarray:
        """The pixels, (y, x), that are valid in every map."""
        in_blocks = [np.isfinite(block.data).all((0, 1, 2)) for block in self.blocks(64)]
        return np.logical_and.reduce(in_blocks)

    def to_unit(self, unit: str) -> "Maps":
        """The maps in another unit of brightness.

        Each band counts as its nominal frequency. Bandpasses still apply later, to the
        `calibrated_unit`. Fields such as column density or dust temperature are left as they are.

        Parameters
        ----------
        unit
            Such as "MJy/sr", "uK_CMB", "K_RJ" or "Jy/beam", as text or an astropy unit.

        Returns
        -------
        Maps
            With their noise converted too, and their former units added to `calibrations`.
        """
        units, calibrations = list(self.units), list(self.calibrations)
        factors = np.ones(self.sizes[1:3])
        for index in self._brightness_fields():
            old = self.units[index]
            in_mjy = mjy_per_unit(old) if is_intensity(unit_name(unit)) else None
            if in_mjy:
                factors[:, index], old = in_mjy, "MJy/sr"
            beam = None if self.beams is None else self.beams[:, index]
            factors[:, index] *= conversion(
                old, unit, self.freqs, pixel_size=self.pixel_size, beam=beam
            )
            units[index] = unit_name(unit)
            if old and old != units[index]:
                calibrations += [(freq, self.fields[index], old) for freq in self.freqs or ()]
        converted = self.replace(
            data=(self.data * factors[..., None, None]).astype(self.data.dtype),
            units=tuple(units),
            noise=self.noise and self.noise.scaled(factors),
            calibrations=tuple(calibrations),
        )
        original = self.original
        if original is None or str(unit_name(unit)).endswith("/pixel"):
            return converted
        described = original.replace(freqs=self.freqs, units=self.units, beams=self.beams)
        return converted.replace(original=described.to_unit(unit))

    def _brightness_fields(self) -> list[int]:
        """The fields that `to_unit` converts: all of them, if none is plainly a brightness."""
        indices = []
        for index, (name, unit) in enumerate(zip(self.fields, self.units, strict=True)):
            # Plain kelvin may be a dust temperature.
            if name in tuple("IQUEB") or (is_intensity(unit) and unit != "K"):
                indices.append(index)
        if not indices:
            indices = [index for index, unit in enumerate(self.units) if unit == "K"]
        return indices or list(range(len(self.fields)))

    def calibrated_unit(self, freq: float, field: str) -> str | None:
        """The unit that one map had before any conversion, to which its bandpass applies.

        Parameters
        ----------
        freq, field
            The map's frequency in GHz, and the name of its field.

        Returns
        -------
        str or None
            None if the map has no unit.
        """
        for own_freq, own_field, unit in self.calibrations:
            if own_field == field and same_frequencies([own_freq], [freq]):
                return unit
        return self.units[self.fields.index(field)]

    def digest(self) -> str:
        """A hash of the values and of what gives them meaning."""
        beams = None if self.beams is None else np.asarray(self.beams, float).tolist()
        freqs = self.freqs and [float(freq) for freq in self.freqs]
        grid = (self.sizes, self.pixel_size and float(self.pixel_size), self.periodic, self.healpix)
        meaning = (grid, list(self.fields), freqs, list(self.units), beams)
        digest = hashlib.sha256(repr(meaning).encode())
        for block in self.blocks():
            # Every NaN is given the same bits.
            digest.update(np.where(np.isnan(block.data), np.nan, block.data).tobytes())
        return digest.hexdigest()

    @property
    def array_axes(self) -> tuple[str, ...]:
        """The leading axes of `to_array`."""
        kept = [axis for axis in self.layout if axis != "realisation"]
        lengths = dict(zip(AXES, self.sizes, strict=False))
        grown = [axis for axis in AXES[1:] if axis not in kept and lengths[axis] > 1]
        return ("realisation", *grown, *kept)

    def to_array(self) -> np.ndarray:
        """The values with axes (realisation, *axes of the input array)."""
        kept = [AXES.index(axis) for axis in self.array_axes]
        dropped = [axis for axis in range(3) if axis not in kept]
        lengths = [self.sizes[axis] for axis in kept]
        return self.data.transpose(*kept, *dropped, 3, 4).reshape(*lengths, *self.shape)


def real_values(array: Any, unit: str | None = None) -> np.ndarray:
    """A native float32 or float64 copy of an array or tensor, with NaN for every invalid pixel.

    Values that carry a unit are converted to `unit`, or else to that of the first of them.
    """
    values, own_units = values_and_units(array)
    names = list(dict.fromkeys(filter(None, own_units.flat)))
    for own in names:
        factor = carried_conversion(own, names[0] if unit is None else unit)
        if factor != 1:
            values *= np.where(own_units == own, factor, 1.0)
    return values


def realisation_numbers(index: Any, count: int) -> np.ndarray:
    """Which of `count` realisations a number, some numbers or a boolean for each one pick."""
    picks = np.atleast_1d(index.cpu() if hasattr(index, "detach") else index)
    if picks.dtype == bool and picks.shape == (count,):
        return np.flatnonzero(picks)
    is_numbers = picks.ndim == 1 and (picks.dtype.kind in "iu" or picks.size == 0)
    if isinstance(index, tuple) or not is_numbers:
        raise DustgenError(
            "the index does not choose realisations: give a number, a slice, a list of numbers or "
            f"{count} booleans; for bands, fields or pixels, index .data"
        )
    numbers = picks.astype(np.int64)
    outside = numbers[(numbers < -count) | (numbers >= count)]
    if outside.size:
        raise IndexError(f"there is no realisation {outside[0]} among {count}")
    return numbers % count


def to_five_axes(values: np.ndarray, layout: Sequence[str]) -> np.ndarray:
    """A view (realisation, band, field, y, x) of an array whose leading axes are `layout`."""
    missing = [axis for axis in AXES if axis not in layout]
    order = [[*missing, *layout].index(axis) for axis in AXES]
    return values[(None,) * len(missing)].transpose(*order, 3, 4)


def beam_table(beam: Any, bands: int, fields: int) -> np.ndarray:
    """FWHM in arcmin, (band, field), from one value, one per band or field, or such a table."""
    rows = []
    for row in listed(beam):
        rows.append([angle(width, "beam") for width in listed(row)])
    lengths = {len(row) for row in rows}
    if len(rows) in (1, bands) and lengths in ({1}, {fields}):
        return np.broadcast_to(rows, (bands, fields)).copy()
    if len(rows) == fields and lengths == {1}:
        return np.broadcast_to(np.transpose(rows), (bands, fields)).copy()
    raise DustgenError(
        f"{len(rows)} beams for {bands} bands of {fields} fields: "
        "give one, or one per band or field"
    )


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise DustgenError(f"the fields {','.join(names)} repeat a name: give each field its own")
    return names


def _pixel_size(given: float | str | None, wcs: Any, healpix: Healpix | None) -> float | None:
    if given is not None:
        return checked_pixel_size(given)
    if healpix:
        return healpix.pixel_size
    return None if wcs is None else wcs_pixel_size(wcs)


def _units(unit: Any, own_units: np.ndarray, count: int) -> tuple[str | None, ...]:
    """The unit of each field: the one that is given, or else the first that its values carry."""
    given = [unit_name(name) for name in unit_list(unit)]
    if len(given) not in (1, count):
        raise DustgenError(f"{len(given)} units for {count} fields: give one, or one per field")
    carried = [next(filter(None, names.flat), None) for names in np.moveaxis(own_units, 2, 0)]
    return tuple(
        given[field % len(given)] or carried[field % len(carried)] for field in range(count)
    )


def unit_list(unit: Any) -> list[Any]:
    """The units in a sequence or in text with commas, where "mK,thermodynamic" is one."""
    return [unit] if isinstance(unit, str) and is_intensity(unit_name(unit)) else listed(unit)


def _on_sphere(values: np.ndarray, healpix: Healpix, is_one_channel: bool) -> np.ndarray:
    """The values with a y axis. Of one channel, (n, 1, pixel) is n realisations of its field."""
    if values.shape[-1:] != (healpix.pixels,):
        raise DustgenError(
            f"the array has shape {values.shape}, "
            f"but nside {healpix.nside} has {healpix.pixels} pixels"
        )
    is_set = is_one_channel and values.ndim == 3 and len(values) > 1
    return values if values.shape[-2:-1] == (1,) and not is_set else values[..., None, :]
