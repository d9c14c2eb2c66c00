"""From a survey's maps to their bandpowers."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.inference.survey_maps import SurveyMaps
from dustgen.maps import Maps
from dustgen.maps.core import real_values
from dustgen.maps.noise import gaussian_beam
from dustgen.maps.units import one_number
from dustgen.runtime import Progress, computation
from dustgen.sky.gathering import Observation
from dustgen.stats.bandpowers import Bandpowers, Workspace, grids
from dustgen.stats.bandpowers.apodisation import apodised, is_apodised
from dustgen.stats.bandpowers.bins import checked_edges, default_edges
from dustgen.stats.bandpowers.result import NO_BEAM
from dustgen.stats.bandpowers.weights import has_loud_rim, measured_depth
from dustgen.stats.bandpowers.workspace import Estimator
from dustgen.version import __version__

NAMES = {"Q": "E", "U": "B", "E": "E", "B": "B"}
"""What each field is in a spectrum. Any other is T."""
FAINTEST = 1e-30
"""The least value of a beam's transfer function, so that it can be divided by."""

_last: dict[str, tuple[bytes, Any]] = {}
"""The latest workspace and estimator, each with the digest of what it was made from."""


@computation()
def bandpowers(
    maps: Maps | Observation | Sequence[Maps],
    mask: Any = None,
    edges: Sequence[float] | None = None,
    *,
    pixel_window: bool | None = None,
    apodise: float | None = None,
    purify: bool = True,
    instrument: Any = None,
    transfer: Any = None,
    progress: Progress | None = None,
) -> Bandpowers:
    """The auto and cross spectra of bands, by the pseudo-C_ℓ method with pure B modes.

    They are corrected for the weights (Hivon et al. 2002), the beams and any pixel window. Bins
    are added on both sides of those that are asked for, so that power from outside is solved for
    too. A mean that exceeds a map's rms is taken for a zero level, and removed. What the weights
    need is kept until a call with other ones.

    Parameters
    ----------
    maps
        Flat, HEALPix or CAR `Maps` of I, of Q and U, or of all three; a list of them, which are
        splits with independent noise; or an `Observation`. Spectra between splits have no noise
        bias, while those of one set of maps include the noise. Read bands with `keep_beams=True`.
        CAR maps are measured on their own pixels, unless their values were changed after reading.
        Flat maps count as open, unless they state or plainly show that they are periodic.
    mask
        A binary mask, a map of hits or other weights, which serves all bands. A file or `Maps` with
        a place on the sky may have any grid and frame. An array has the maps' shape, or is a
        HEALPix map in RING order. "gal005" to "gal099" keep that percentage of the sky, where
        Planck sees least dust. By default, splits and observations on the sphere get "gal060" if
        they state their frame, which "none" prevents, and other maps get no cut. A binary mask is
        multiplied by any hits that the maps state. Invalid pixels never count, and nor do zeros
        that stand for missing data.
    edges
        Of the bins, in ℓ. A bin holds its lower edge. By default bins are 10 wide, or wider on a
        small field and beyond the thirtieth, up to 2 nside or 2/3 of the Nyquist multipole.
    pixel_window
        Whether the maps are averages over their pixels, as those of real surveys are. If so, that
        smoothing is divided out. Maps from `observe` record the answer. Others are measured as
        they are until it is given, and `constrain` refuses their spectra if it would matter.
    apodise
        The width in degrees, up to 60, of the taper at edges and holes. With 0 the weights are used
        as they are. By default so are weights that are smooth from pixel to pixel. Others, and raw
        hits that the noise follows, get a taper of 10°: less for high multipoles and among many
        holes, and more on coarse pixels. Every hole costs a disc of that radius, so fill single
        missing pixels first.
    purify
        Whether to keep E modes out of B (Smith 2006). On HEALPix some leak beyond ℓ = 2 nside.
    instrument
        A name, a TOML file or an `Instrument`; by default that of an observation. It gives the
        bandpasses for `constrain`, and the beams of maps that state none.
    transfer
        Beam transfer functions b_ℓ from ℓ = 0, (ℓ,) or (band, ℓ), in place of Gaussian ones.
    progress
        Called with the number of realisations that are done, and the total.

    Returns
    -------
    Bandpowers
        `powers["BB"]` is D_ℓ in the square of the maps' unit, with axes (realisation, band, band,
        bin), at `powers.ell`. So are TT, TE, TB, EE and EB, with healpy's signs. `powers.weights`
        are those that were used, and `powers.notes` say what was done. `powers.write` makes an HDF5
        file with all that `constrain` needs.
    """
    survey = SurveyMaps.of(maps)
    first, fields, grid = survey.first, survey.fields, survey.grid
    channels = survey.instrument(instrument)
    pixel_window = survey.has_pixel_window if pixel_window is None else bool(pixel_window)
    bins = None if edges is None else checked_edges(edges, grid)
    degrees = None if apodise is None else _degrees(apodise)

    weights, notes = survey.weights(mask)
    variance = survey.variance(weights > 0)
    is_raw = variance is not None and has_loud_rim(weights, variance)
    settings = (grid, weights, bins, degrees, is_raw, bool(purify))
    key = _digest(*settings)
    workspace, taper = _reused("workspace", key, lambda: _workspace(*settings))
    table = None if transfer is None else _checked_transfer(transfer, first, workspace.edges)
    response = (fields, survey.beams(channels), table, bool(pixel_window))
    estimator = _reused(
        "estimator", _digest(key, *response), lambda: _estimator(workspace, *response)
    )

    results, count = [], len(survey.splits[0])
    for index in range(count):
        results.append(estimator(survey.values(index)))
        if progress:
            progress(index + 1, count)
    signal, noise_power = zip(*results, strict=True)
    if not np.isfinite(signal).all():
        raise DustgenError("some skies lack pixels that the first has: leave those out of the mask")

    depth = survey.noise.depth if survey.noise else None
    if depth is None and variance is not None:
        depth = measured_depth(variance, weights > 0, grid)
    notes.append(f"the weights are tapered over {taper:.3g}°" if taper else "no taper is added")
    has_beams = any(source is not None for source in (first.beams, channels, table))
    notes.append("the beams are divided out" if has_beams else NO_BEAM)
    notes.append(f"the pixel window is {'' if pixel_window else 'not '}divided out")
    return Bandpowers(
        workspace.ell.copy(),
        workspace.edges.copy(),
        names=tuple(NAMES.get(name, "T") for name in fields),
        signal=np.array(signal),
        noise_power=np.array(noise_power) if len(survey.splits) > 1 else None,
        splits=len(survey.splits),
        freqs=first.freqs and tuple(map(float, first.freqs)),
        units=tuple(first.units[place] for place in survey.places),
        weights=workspace.weights,
        geometry=grid,
        coupling=estimator.coupling,
        noise_model=survey.noise_model(),
        depth=depth,
        instrument=channels.to_record() if channels else None,
        provenance={
            "version": __version__,
            "frame": survey.frame,
            "purified": workspace.purify,
            "pixel_window": pixel_window,
            "calibrated_units": [first.calibrated_unit(x, fields[-1]) for x in first.freqs or ()],
        },
        notes=tuple(notes),
    )


def _degrees(apodise: Any) -> float:
    degrees = one_number(apodise, "apodise", "deg")
    if isinstance(apodise, bool) and apodise or not 0 <= degrees <= 60:
        raise DustgenError(f"apodise is {apodise!r}: give a width from 0 to 60 degrees")
    return degrees


def _digest(*arguments: Any) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for one in arguments:
        digest.update(one.tobytes() if isinstance(one, np.ndarray) else repr(one).encode())
    return digest.digest()


def _reused(name: str, key: bytes, make: Callable[[], Any]) -> Any:
    """What `make` gives, or gave last time if the key is the same."""
    last_key, made = _last.get(name, (b"", None))
    if key != last_key:
        made = make()
        _last[name] = key, made
    return made


def _workspace(
    geometry: grids.Grid,
    weights: np.ndarray,
    edges: np.ndarray | None,
    degrees: float | None,
    is_raw: bool,
    purify: bool,
) -> tuple[Workspace, float]:
    """The workspace, and the width of the taper that the weights were given."""
    taper = 0.0
    if degrees or (degrees is None and (is_raw or not is_apodised(weights, geometry))):
        lowest = default_edges(geometry, weights)[0] if edges is None else edges[0]
        weights, taper = apodised(weights, geometry, lowest, degrees)
    if edges is None:
        edges = checked_edges(default_edges(geometry, weights), geometry)
    weights.flags.writeable = False
    return Workspace(geometry, weights, edges, purify), taper


def _checked_transfer(transfer: Any, maps: Maps, edges: np.ndarray) -> np.ndarray:
    table = np.atleast_2d(real_values(transfer)).astype(float)
    fits = table.ndim == 2 and len(table) in (1, maps.sizes[1]) and table.shape[1] >= edges[-1]
    if not fits or not np.isfinite(table).all():
        raise DustgenError(
            f"the transfer functions have shape {table.shape}: give finite ones from ℓ = 0 to at "
            f"least {edges[-1]:g}, one for all {maps.sizes[1]} bands or one for each"
        )
    return table


def _estimator(
    workspace: Workspace,
    fields: list[str],
    widths: np.ndarray,
    table: np.ndarray | None,
    pixel_window: bool,
) -> Estimator:
    """That of Gaussian beams (band, field) in arcmin, or else of a table of b_ℓ."""
    geometry, ell = workspace.geometry, workspace.transform.multipoles
    spin = 2 * np.isin(fields, ["Q", "U"])[:, None]
    transfer = gaussian_beam(widths[..., None], ell, spin, geometry.on_sphere)
    if table is not None:
        transfer[:] = [[np.interp(ell, np.arange(len(row)), row)] for row in table]
    if pixel_window:
        transfer *= grids.pixel_window(geometry, workspace.weights, ell)
    return Estimator(workspace, fields, transfer.clip(FAINTEST))
