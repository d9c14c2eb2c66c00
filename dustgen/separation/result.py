"""What every method of separation returns."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dustgen.errors import DustgenError
from dustgen.maps import Maps
from dustgen.maps.summary import as_html
from dustgen.separation.channels import Channels
from dustgen.separation.goodness import judge
from dustgen.sky.components import SPECTRAL_UNITS

GOOD, BAD_INPUT, NOT_CONVERGED, MISFIT = range(4)
"""The values of the "flag" map."""
FORMAT = 1
REDUCED_CHI2, DESCRIBES = "reduced chi2", "describes the data"
"""The diagnostics that hold the verdict on a fit."""

Tensors = Mapping[str, Tensor]
Arrays = Mapping[str, ArrayLike | Tensor]


@dataclass(frozen=True, repr=False)
class Separation:
    """Separated maps. `result["dust"]` and `result["dust.beta"]` look one up by name.

    With several realisations of the sky, `parameters`, `samples` and `spectra` gain a leading
    axis, and each of the `diagnostics` is a list.

    Attributes
    ----------
    components, spectral
        Maps of the amplitudes, and of the spectral parameters.
    errors
        Their standard deviations, where the method gives them.
    quality
        "flag", and for a posterior "rhat" and "ess". The flag is 0 for a good pixel, 1 where some
        input is bad or too near an edge to match the beams, 2 where the fit did not converge, and
        3 where the noise cannot explain the residual.
    data, noise, residual
        The maps that were fitted, after any matching of beams; their rms; and data minus model.
    chi2
        The sum over bands of (residual / noise)².
    parameters
        Results that are not maps.
    samples
        Posterior draws, (chain, draw, ...).
    spectra
        The rms over the map, (band, field) in µK_RJ, of each component and of "data", "noise" and
        "residual".
    diagnostics
        Figures that describe the whole fit, by name.
    provenance
        The version, the method and its settings, the seed, and a hash of the data.
    """

    components: dict[str, Maps]
    spectral: dict[str, Maps]
    errors: dict[str, Maps]
    quality: dict[str, Maps]
    data: Maps
    noise: Maps
    residual: Maps
    chi2: Maps
    parameters: dict[str, np.ndarray]
    samples: dict[str, np.ndarray]
    spectra: dict[str, np.ndarray]
    diagnostics: dict[str, Any]
    provenance: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Maps:
        maps = self.named_maps()
        if name not in maps:
            raise DustgenError(f"the result has no map {name!r}: choose from {', '.join(maps)}")
        return maps[name]

    def __repr__(self) -> str:
        return f"<Separation of {self.data} into {', '.join(self.components)}>"

    def _repr_html_(self) -> str:
        name, first = next(iter(self.components.items()))
        rows = [("results", ", ".join(self.named_maps()))]
        rows += [(key, _brief(value)) for key, value in self.diagnostics.items()]
        method = self.provenance.get("method")
        return as_html(f"Separation ({method}), with its map of {name}", first, rows)

    @property
    def describes_data(self) -> bool:
        """Whether the residuals of every sky are as small as the noise. The ILC fits no model."""
        return bool(np.all(self.diagnostics.get(DESCRIBES, True)))

    def named_maps(self) -> dict[str, Maps]:
        """All the maps.

        Returns
        -------
        dict
            `Maps` by the names that they have in a file, such as "cmb", "cmb.error" and "flag".
        """
        errors = {f"{name}.error": maps for name, maps in self.errors.items()}
        misfit = {"residual": self.residual, "chi2": self.chi2}
        return self.components | self.spectral | errors | misfit | self.quality

    def summary(self) -> str:
        """Describe the result.

        Returns
        -------
        str
            A table of each map's median, spread and median error; then the flags and diagnostics.
        """
        lines = [f"{'':24}{'field':>6}{'median':>12}{'spread':>12}{'error':>12}  unit"]
        for name, maps in (self.components | self.spectral | {"chi2": self.chi2}).items():
            lines += _table_rows(name, maps, self.errors.get(name))
        flag = self.quality["flag"].data
        count = [int((flag == value).any((1, 2)).sum()) for value in range(MISFIT + 1)]
        lines.append(
            f"{flag[:, 0, 0].size} pixels: {count[BAD_INPUT]} with bad or missing input, "
            f"{count[NOT_CONVERGED]} not converged, {count[MISFIT]} misfits"
        )
        for name, value in self.diagnostics.items():
            if name != DESCRIBES:
                lines.append(f"{name}: {_brief(value)}")
        if not self.describes_data:
            lines.append(
                "The fit does not describe the data, and its errors are too small where it is "
                "flagged as a misfit. The model may lack a component, or hold a spectrum fixed "
                "that varies; or the noise, units or beams may be wrong."
            )
        return "\n".join(lines)

    def write(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write every map as an extension, which is read as "FILE[name]".

        The file's main map is the first component.

        Parameters
        ----------
        path
            A FITS or HDF5 file.
        overwrite
            Whether to replace a file that exists.
        """
        from dustgen.io import RICH_SUFFIXES, check_output, write

        check_output(path, overwrite, RICH_SUFFIXES)
        extras: dict[str, Any] = self.named_maps()
        extras |= {f"parameters.{name}": x for name, x in self.parameters.items()}
        extras |= {f"samples.{name}": x for name, x in self.samples.items()}
        name, first = next(iter(self.components.items()))
        about = {"separation_format": FORMAT, "component": name, "diagnostics": self.diagnostics}
        write(first.replace(provenance=self.provenance | about), path, overwrite, extras=extras)


def _table_rows(name: str, maps: Maps, errors: Maps | None) -> list[str]:
    """A row of the summary for each field in which a map is not empty."""
    rows = []
    for index, label in enumerate(maps.fields):
        values = maps.data[:, 0, index]
        values = values[~np.isnan(values)].astype(float)
        if values.any():
            error = "" if errors is None else f"{np.nanmedian(errors.data[:, 0, index]):.3g}"
            numbers = f"{np.median(values):12.4g}{values.std():12.3g}{error:>12}"
            rows.append(f"{name:24}{label:>6}{numbers}  {maps.units[index] or ''}".rstrip())
    return rows


def place(maps: dict[str, Tensor], group: Tensors, fields: list[int], data: Channels) -> None:
    """Write the maps of a group of fields, (..., field, y, x), into those of all the fields.

    In a field that lacks it, a component is 0, and a spectral parameter, whose name has a dot, NaN.
    """
    for name, values in group.items():
        shape = (*values.shape[:-3], *data.values.shape[1:])
        if fields == list(range(shape[-3])) and values.shape == shape:
            maps[name] = values
            continue
        if name not in maps:
            maps[name] = values.new_full(shape, torch.nan if "." in name else 0.0)
        maps[name][..., fields, :, :] = values


def make_result(
    data: Channels,
    components: Tensors,
    emission: Tensors,
    *,
    units: Mapping[str, str | None],
    spectral: Tensors | None = None,
    errors: Tensors | None = None,
    quality: Tensors | None = None,
    parameters: Arrays | None = None,
    samples: Arrays | None = None,
    diagnostics: Mapping[str, Any] | None = None,
    beam: float | None = None,
    pivots: Mapping[str, float | None] | None = None,
    freedom: Tensor | float | None = None,
) -> Separation:
    """The result for one sky. Every method returns through this.

    Parameters
    ----------
    data
        What was fitted.
    components, spectral, errors, quality
        Maps by name, which broadcast to (field, y, x).
    emission
        What each part of the model adds to `data.values`.
    units, pivots
        The unit of each map, and the frequency in GHz at which an amplitude is the brightness.
        Spectral parameters have their usual units by default.
    parameters, samples, diagnostics
        As in `Separation`.
    beam
        The FWHM of the components in arcmin. By default it is that of the data, if they have one.
    freedom
        The degrees of freedom of χ² in each pixel and field. If they are given, misfits are
        flagged, the diagnostics say whether the fit describes the data, and a hopeless fit is
        refused.
    """
    sky = data.maps.replace(provenance={}, notes=(), noise=None, calibrations=())
    count = len(sky.fields)
    if beam is None and sky.beams is not None and np.allclose(sky.beams, sky.beams.max()):
        beam = float(sky.beams.max())
    one_band = sky.replace(
        beams=None if beam is None else np.full((1, count), beam),
        layout=tuple(axis for axis in sky.layout if axis != "band"),
    )

    def as_maps(named: Tensors | None, convention: Any = "plain") -> dict[str, Maps]:
        maps = {}
        for name, values in (named or {}).items():
            pivot = (pivots or {}).get(name)
            unit = units.get(name, SPECTRAL_UNITS.get(name.partition(".")[2]))
            maps[name] = one_band.replace(
                data=_array(values.expand(count, *sky.shape)).astype(sky.data.dtype)[None, None],
                units=(unit,) * count,
                freqs=(pivot,) if pivot else None,
                convention=convention,
            )
        return maps

    def in_data_unit(values: Tensor) -> np.ndarray:
        converted = _array(values / data.scale[..., None, None]).astype(sky.data.dtype)
        return np.broadcast_to(converted, sky.sizes)

    residual = data.values.clone()
    for part in emission.values():
        residual -= part
    fitted = ~residual.isnan()
    chi2 = (residual / data.noise).square().nansum(0).where(fitted.any(0), torch.nan)
    flag = torch.where(data.valid & ~data.unmatched, GOOD, BAD_INPUT)
    quality = {"flag": flag, **(quality or {})}
    diagnostics = dict(diagnostics or {})
    if freedom is not None:
        misfits, reduced_chi2, describes_data = judge(data, residual, chi2, freedom)
        quality["flag"] = quality["flag"].expand_as(chi2).masked_fill(misfits, MISFIT)
        diagnostics |= {REDUCED_CHI2: reduced_chi2, DESCRIBES: describes_data}

    spectra, chosen = {}, None if fitted.all() else fitted
    curves = {**emission, "data": data.values, "noise": data.noise, "residual": residual}
    for name, values in curves.items():
        spectra[name] = _array(_rms(values, chosen))
    return Separation(
        components=as_maps(components, sky.convention),
        spectral=as_maps(spectral),
        errors=as_maps(errors),
        quality=as_maps(quality),
        data=data.maps,
        noise=sky.replace(data=in_data_unit(data.noise), convention="plain"),
        residual=sky.replace(data=in_data_unit(residual).copy()),
        chi2=as_maps({"chi2": chi2})["chi2"],
        parameters={name: _array(x) for name, x in (parameters or {}).items()},
        samples={name: _array(x) for name, x in (samples or {}).items()},
        spectra=spectra,
        diagnostics=diagnostics,
    )


def _rms(maps: Tensor, chosen: Tensor | None) -> Tensor:
    """Over the `chosen` pixels of maps (..., y, x), or over all of them."""
    if chosen is None:
        return maps.norm(dim=(-2, -1)) / math.sqrt(maps.shape[-2:].numel())
    return maps.where(chosen, 0).norm(dim=(-2, -1)) / chosen.sum((-2, -1)).double().sqrt()


def stack(results: Sequence[Separation]) -> Separation:
    """The results for several skies as one."""
    if len(results) == 1:
        return results[0]
    return Separation(**_stacked([vars(result) for result in results]))


def _stacked(items: list[Any]) -> Any:
    """Maps and arrays joined along the realisations, within any dictionaries. Others stay lists."""
    first = items[0]
    if isinstance(first, dict):
        return {name: _stacked([item[name] for item in items]) for name in first}
    if isinstance(first, Maps):
        return first.replace(data=np.concatenate([item.data for item in items]))
    return np.stack(items) if isinstance(first, np.ndarray) else items


def _array(x: ArrayLike | Tensor) -> np.ndarray:
    return x.detach().cpu().numpy() if isinstance(x, Tensor) else np.asarray(x)


def _brief(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_brief, value[:12])) + (", ..." if len(value) > 12 else "")
    if isinstance(value, dict):
        return ", ".join(f"{key} {_brief(item)}" for key, item in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value)
