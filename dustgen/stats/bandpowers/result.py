"""Measured bandpowers, and their file."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations_with_replacement
from typing import Any, Self

import h5py
import numpy as np

from dustgen.display import card
from dustgen.errors import DustgenError
from dustgen.io import atomic_output, check_output
from dustgen.io.output import HDF5_SUFFIXES, PathLike
from dustgen.maps import Flat, Noise, Sphere
from dustgen.maps.core import realisation_numbers
from dustgen.maps.cylinder import Cylinder
from dustgen.stats.bandpowers.coupling import Coupling
from dustgen.stats.bandpowers.grids import Grid, effective_area

FORMAT, FORMAT_VERSION = "dustgen bandpowers", 1
NO_BEAM = "the maps state no beam"
_RECORDED = ("names", "splits", "freqs", "units", "instrument", "provenance", "notes")


@dataclass(frozen=True, eq=False, repr=False)
class Bandpowers:
    """D_ℓ = ℓ(ℓ + 1) C_ℓ / 2π in bins, corrected for the weights, beams and pixel window.

    `powers["BB"]` has axes (realisation, band, band, bin), in the square of the maps' unit. In
    `powers["TE"]`, T is of the first band and E of the second. A number, a slice or a list picks
    realisations.

    Attributes
    ----------
    ell, edges
        The mean multipole of each bin, and the edges. A bin holds its lower edge.
    names
        Those of T, E and B that were measured.
    signal, noise_power
        All the spectra, (realisation, pair of fields, band, band, bin): see `noise`.
    splits
        How many splits were crossed. With 1, the spectra include the noise.
    freqs, units
        The bands in GHz or None, and the unit of each of `names`.
    weights, geometry
        The weights as they were used, (y, x), and their grid.
    coupling
        What `windows` are made of.
    noise_model, depth
        The `Noise` that the maps stated, or None; and the relative rms (y, x) of the noise, as they
        stated it or as their splits show it, or None.
    instrument
        The record of an `Instrument`, or None.
    provenance, notes
        How the spectra were measured, as plain data and in words.
    """

    ell: np.ndarray
    edges: np.ndarray
    names: tuple[str, ...]
    signal: np.ndarray
    noise_power: np.ndarray | None
    splits: int
    freqs: tuple[float, ...] | None
    units: tuple[str | None, ...]
    weights: np.ndarray
    geometry: Grid
    coupling: Coupling
    noise_model: Noise | None = None
    depth: np.ndarray | None = None
    instrument: dict[str, Any] | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.signal)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self._spectrum(self.signal, index)
        if not isinstance(index, slice):
            index = realisation_numbers(index, len(self))
        noise = None if self.noise_power is None else self.noise_power[index]
        return replace(self, signal=self.signal[index], noise_power=noise)

    def __repr__(self) -> str:
        return (
            f"<Bandpowers {len(self)} × {', '.join(self.spectra)}; bands {self.signal.shape[2]}, "
            f"splits {self.splits}, {len(self.ell)} bins from ℓ = {self.edges[0]:g} to "
            f"{self.edges[-1]:g}>"
        )

    def _repr_html_(self) -> str:
        rows = [("spectra", repr(self).removeprefix("<Bandpowers ").removesuffix(">"))]
        rows += [("sky fraction", f"{self.sky_fraction:.3g}"), *(("note", x) for x in self.notes)]
        return card("Bandpowers", rows, self.plot() if len(self) else None)

    def plot(self, *names: str) -> Any:
        """Draw the spectra of each band with itself, in the first realisation.

        Parameters
        ----------
        *names
            Of spectra, such as "BB". By default TT, EE and BB, if they were measured.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from dustgen.stats.bandpowers.figure import plot

        return plot(self, names or [2 * name for name in self.names])

    @property
    def spectra(self) -> tuple[str, ...]:
        """The names of the spectra, such as "TE"."""
        return tuple(a + b for a, b in combinations_with_replacement(self.names, 2))

    @property
    def multipoles(self) -> np.ndarray:
        """Those at which `windows` are given: every ℓ from 0, or on a flat map fine shells."""
        return self.coupling.multipoles

    @property
    def sky_fraction(self) -> float:
        """The share of the sphere that would give the same variance, ⟨W²⟩² / ⟨W⁴⟩."""
        return effective_area(self.geometry, self.weights) / (4 * np.pi)

    def noise(self, name: str) -> np.ndarray:
        """The noise in the mean of the splits: its spectrum less that between different splits.

        Parameters
        ----------
        name
            Of a spectrum, such as "BB".

        Returns
        -------
        ndarray
            With the axes of `powers[name]`, and like it divided by the beams.
        """
        if self.noise_power is None:
            raise DustgenError("these spectra are of one set of maps: give splits to find noise")
        return self._spectrum(self.noise_power, name)

    def windows(self, name: str) -> np.ndarray:
        """The bandpower windows. The bandpowers of a theory are `windows @ D_ℓ(multipoles)`.

        Parameters
        ----------
        name
            Of a spectrum, such as "BB".

        Returns
        -------
        ndarray
            With axes (band, band, bin, multipole).
        """
        self._place(name)
        first, second = map(self.names.index, name)
        return self.coupling.windows((first, second))

    def summary(self) -> str:
        """What was measured and how, in a few lines."""
        count = len(self)
        between = f"between {self.splits} splits" if self.splits > 1 else "with any noise bias"
        return "\n".join(
            [
                f"Spectra: {', '.join(self.spectra)} of {count} realisation{'s' * (count > 1)}, "
                f"{between}",
                f"Bins: {len(self.ell)}, from ℓ = {self.edges[0]:g} to {self.edges[-1]:g}",
                f"Weights: worth {100 * self.sky_fraction:.3g}% of the sky",
                *(f"Note: {note}" for note in self.notes),
            ]
        )

    def write(self, path: PathLike, overwrite: bool = False) -> None:
        """Write all of it to one file, which `Bandpowers.read` reads.

        Parameters
        ----------
        path
            An HDF5 file. The group "spectra", and for splits "noise", has a dataset for each
            spectrum, such as "spectra/BB", with axes (realisation, band, band, bin). Beside them
            are "ell", "edges" and "weights"; "record", which is JSON with the frequencies, units,
            grid, instrument and notes; and what the windows are made of.
        overwrite
            Whether to replace a file that exists.
        """
        check_output(path, overwrite, HDF5_SUFFIXES)
        record = {name: getattr(self, name) for name in _RECORDED}
        record["geometry"] = asdict(self.geometry)
        record["kinds"] = self.coupling.kinds
        record["noise_model"] = self.noise_model and self.noise_model.to_record()
        arrays = {"ell": self.ell, "edges": self.edges, "weights": self.weights}
        arrays |= {f"spectra/{name}": self[name] for name in self.spectra}
        if self.noise_power is not None:
            arrays |= {f"noise/{name}": self.noise(name) for name in self.spectra}
        if self.depth is not None:
            arrays["depth"] = self.depth
        for name in ("multipoles", "bins", "wanted", "transfer"):
            arrays[f"coupling/{name}"] = getattr(self.coupling, name)
        arrays |= {f"matrices/{name}": array for name, array in self.coupling.matrices.items()}

        with atomic_output(path, overwrite) as temporary, h5py.File(temporary, "w") as file:
            file.attrs.update(format=FORMAT, format_version=FORMAT_VERSION)
            file["record"] = json.dumps(record)
            for name, array in arrays.items():
                file.create_dataset(name, data=array, compression="gzip", fletcher32=True)

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read bandpowers.

        Parameters
        ----------
        path
            A file that `dustgen spectra` or `write` wrote.

        Returns
        -------
        Bandpowers
        """
        try:
            with h5py.File(os.path.expanduser(path), "r") as file:
                if str(file.attrs.get("format")) != FORMAT:
                    raise ValueError("it holds something else")
                if file.attrs["format_version"] > FORMAT_VERSION:
                    raise ValueError("a later dustgen wrote it, so upgrade")
                return cls._from_file(file)
        except (OSError, KeyError, TypeError, ValueError) as error:
            reason = "there is no such file" if isinstance(error, FileNotFoundError) else error
            raise DustgenError(
                f"cannot read bandpowers from {path} ({reason}): give a file from dustgen spectra"
            ) from None

    @classmethod
    def _from_file(cls, file: h5py.File) -> Self:
        def group(name: str) -> dict[str, Any]:
            return {key: dataset[()] for key, dataset in file[name].items()}

        record = json.loads(file["record"][()])
        record = {key: tuple(x) if isinstance(x, list) else x for key, x in record.items()}
        spectra = [a + b for a, b in combinations_with_replacement(record["names"], 2)]
        signal, noise = (
            np.stack([file[kind][name][()] for name in spectra], 1) if kind in file else None
            for kind in ("spectra", "noise")
        )
        assert signal is not None
        grid, model = record["geometry"], record["noise_model"]
        if "shape" in grid:
            grid["shape"] = tuple(grid["shape"])
        if model:
            model = Noise(**{name: np.array(table) for name, table in model.items()})
        return cls(
            **{name: record[name] for name in _RECORDED},
            **{name: file[name][()] for name in ("ell", "edges", "weights")},
            signal=signal,
            noise_power=noise,
            geometry=(Sphere if "nside" in grid else Cylinder if "ring" in grid else Flat)(**grid),
            coupling=Coupling(record["kinds"], matrices=group("matrices"), **group("coupling")),
            noise_model=model,
            depth=file["depth"][()] if "depth" in file else None,
        )

    def _place(self, name: str) -> tuple[int, bool]:
        """Where a spectrum is stored, and whether with its fields in the other order."""
        for stored, swapped in ((name, False), (name[::-1], True)):
            if stored in self.spectra:
                return self.spectra.index(stored), swapped
        raise DustgenError(f"there is no spectrum {name!r}: choose from {', '.join(self.spectra)}")

    def _spectrum(self, values: np.ndarray, name: str) -> np.ndarray:
        place, swapped = self._place(name)
        return values[:, place].swapaxes(1, 2) if swapped else values[:, place]
