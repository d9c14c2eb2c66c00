"""From a survey's maps to their bandpowers."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dustgen.errors import DustgenError
from dustgen.galaxy.masks import galactic_mask, is_mask_name
from dustgen.maps import Flat, Maps, Sphere, geometry_of
from dustgen.maps.noise import SIGMA_PER_FWHM
from dustgen.maps.pixel_window import pixel_window as healpix_window
from dustgen.maps.regrid import same_grid
from dustgen.maps.true_pixels import on_true_pixels
from dustgen.maps.units import one_number
from dustgen.runtime import Progress, computation
from dustgen.sky import instruments
from dustgen.sky.observation import Observation
from dustgen.sky.provenance import recorded
from dustgen.stats.bandpowers import Bandpowers, Workspace
from dustgen.stats.bandpowers.apodisation import apodised, is_apodised
from dustgen.stats.bandpowers.bins import checked_edges, default_edges
from dustgen.stats.bandpowers.weights import measured_depth, weights_on
from dustgen.stats.bandpowers.workspace import Estimator
from dustgen.version import __version__

DEFAULT_CUT = "gal060"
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

    What the weights need is kept until a call with other ones.

    Parameters
    ----------
    maps
        Flat or whole-sky maps of I, of Q and U, or of all three; a list of them, which are splits
        with independent noise; or an `Observation`. Spectra between splits have no noise bias.
    mask
        A binary mask, a map of hits or other weights, as an array, `Maps` or a file; or a Galactic
        cut by the percentage that it keeps, such as "gal060". A binary mask is multiplied by any
        hits that the maps state. By default, splits and observations on the sphere get "gal060",
        which "none" prevents. Invalid pixels never count.
    edges
        Of the bins, in ℓ. By default bins are 10 wide, or wider on a small field.
    pixel_window
        Whether the maps are averages over their pixels. By default only those of `observe` are.
    apodise
        The width in degrees of the taper at edges and holes. With 0 the weights are used as they
        are. By default weights that are already smooth are used as they are, and others get up to
        10°.
    purify
        Whether to keep E modes out of B.
    instrument
        Gives the bandpasses for `constrain`, and the beams of maps that state none.
    transfer
        Beam transfer functions b_ℓ from ℓ = 0, (ℓ,) or (band, ℓ), in place of Gaussian ones.
    progress
        Called with the number of realisations that are done, and the total.

    Returns
    -------
    Bandpowers
        `powers["BB"]` is D_ℓ with axes (realisation, band, band, bin), at `powers.ell`.
    """
    given, noise = _splits(maps)
    first = on_true_pixels(given[0][0])
    chosen = _fields(first)
    fields = [first.fields[index] for index in chosen]
    if not first.pixel_size:
        raise DustgenError("multipoles need the size of the pixels: give --pixel-size")
    record = recorded(first)
    channels = _instrument(instrument, record, first)
    if pixel_window is None:
        pixel_window = bool(record and first.healpix)

    notes = []
    if mask is None and first.healpix and (record or len(given) > 1):
        mask = DEFAULT_CUT if first.healpix.frame else None
        notes.append(_cut_note(first))
    stated = on_true_pixels(given[0][0].replace(noise=noise)).noise
    weights = _weights(mask, given, first, stated and stated.depth)
    geometry = geometry_of(first)
    edges_ = None if edges is None else checked_edges(edges, geometry)
    degrees = None if apodise is None else _degrees(apodise)
    settings = (geometry, weights, edges_, degrees, purify)
    workspace, taper = _reused("workspace", _workspace, *settings)

    beams = first.beams
    if beams is None and channels:
        beams = np.repeat(channels.beams[:, None], len(first.fields), 1)
    widths = np.zeros((first.sizes[1], len(chosen))) if beams is None else beams[:, chosen]
    table = None if transfer is None else _checked_transfer(transfer, first, workspace.edges)
    response = (fields, widths, table, pixel_window)
    estimator = _reused(
        "estimator", lambda *_: _estimator(workspace, *response), *settings, *response
    )

    results = []
    for index in range(len(given[0])):
        results.append(estimator([on_true_pixels(x[index]).data[0][:, chosen] for x in given]))
        if progress:
            progress(index + 1, len(given[0]))
    signal, noise_power = zip(*results, strict=True)

    depth = stated and stated.depth
    if stated is None and len(given) > 1:
        difference = (first.data - on_true_pixels(given[1][0]).data)[0][:, chosen]
        depth = measured_depth(difference, workspace.weights > 0, geometry)

    notes.append(f"the weights are tapered over {taper:.3g}°" if taper else "no taper is added")
    has_beams = widths.any() or table is not None
    notes.append("the beams are divided out" if has_beams else "the maps state no beam")
    notes.append(f"the pixel window is {'' if pixel_window else 'not '}divided out")
    return Bandpowers(
        workspace.ell.copy(),
        workspace.edges.copy(),
        names=tuple({"Q": "E", "U": "B", "E": "E", "B": "B"}.get(name, "T") for name in fields),
        signal=np.array(signal),
        noise_power=np.array(noise_power) if len(given) > 1 else None,
        splits=len(given),
        freqs=first.freqs and tuple(map(float, first.freqs)),
        units=tuple(first.units[index] for index in chosen),
        weights=workspace.weights,
        geometry=geometry,
        coupling=estimator.coupling,
        noise_model=stated and stated.selected(range(first.sizes[1]), chosen),
        depth=depth,
        instrument=channels and channels.to_record(),
        provenance={
            "version": __version__,
            "frame": first.healpix and first.healpix.frame,
            "purified": workspace.purify,
            "pixel_window": bool(pixel_window),
            "calibrated_units": [first.calibrated_unit(x, fields[-1]) for x in first.freqs or ()],
        },
        notes=tuple(notes),
    )


def _splits(maps: Any) -> tuple[list[Maps], Any]:
    """The checked splits, and the noise that their mean states."""
    coadd = maps.data if isinstance(maps, Observation) else None
    if coadd is not None:
        maps = getattr(maps, "splits", None) or coadd
    splits = list(maps) if isinstance(maps, list | tuple) else [maps]
    if not splits or not all(isinstance(split, Maps) and len(split) for split in splits):
        raise DustgenError(
            "the maps are not Maps with one realisation or more, a list of such splits, or an "
            "observation: make them with dustgen.read or dustgen.Maps"
        )
    first = splits[0]
    for split in splits[1:]:
        traits = ("sizes", "fields", "freqs", "units", "beams")
        differing = [x for x in traits if not np.array_equal(getattr(split, x), getattr(first, x))]
        if differing or not same_grid(split, first):
            raise DustgenError(
                f"the splits {first!r} and {split!r} differ in their {(differing or ['grid'])[0]}: "
                "give splits of the same maps"
            )
        if np.array_equal(split[0].data, first[0].data, equal_nan=True) and coadd is None:
            raise DustgenError("two splits are the same maps: give splits with independent noise")
    if coadd is not None:
        return splits, coadd.noise
    return splits, first.noise and first.noise.scaled(1 / math.sqrt(len(splits)))


def _fields(maps: Maps) -> list[int]:
    """The places of the fields that stand for T, E and B, in that order."""
    names = maps.fields
    others = [name for name in names if name not in tuple("QUEB")]
    intensity = ["I"] if "I" in names else others
    polarised = ["Q", "U"] if {"Q", "U"} & set(names) else [x for x in "EB" if x in names]
    if len(intensity) > 1 or not set(polarised) <= set(names):
        raise DustgenError(
            f"the fields are {', '.join(names)}: bandpowers need I, or Q and U, or all three, "
            "so name them with --fields"
        )
    if "Q" in polarised and maps.convention == "unstated":
        raise DustgenError("E and B depend on the convention of Q and U: give --convention")
    return [names.index(name) for name in (*intensity, *polarised)]


def _instrument(source: Any, record: Any, maps: Maps) -> instruments.Instrument | None:
    """The channels of the maps' bands: those of the given instrument, or of an observation's."""
    if source is not None and not maps.freqs:
        raise DustgenError("the maps do not say which of the instrument's bands they are: --freqs")
    if source is not None:
        return instruments.instrument(source).select(maps.freqs)
    return record and record[0]


def _cut_note(maps: Maps) -> str:
    assert maps.healpix
    if maps.healpix.frame is None:
        return "the maps state no frame, so the Galactic plane is not cut"
    return f"the Galactic plane is cut by {DEFAULT_CUT}, as no mask was given"


def _weights(mask: Any, given: list[Maps], grid: Maps, depth: np.ndarray | None) -> np.ndarray:
    """The mask times the hits, at the pixels that are valid in every map, with a peak of 1."""
    weights = np.ones(grid.shape)
    if is_mask_name(mask):
        if not (grid.healpix.frame if grid.healpix else grid.wcs):
            raise DustgenError(f"{mask} needs the frame of the maps, which they do not state")
        mask = galactic_mask(mask)
    if mask is not None and not (isinstance(mask, str) and mask.lower() == "none"):
        weights = weights_on(mask, grid, given[0])
    if depth is not None and np.isin(weights, (0, weights.max())).all():
        weights = weights * np.nan_to_num(depth**-2.0)
    for split in given:
        for block in split.blocks(1):
            weights = weights * on_true_pixels(block).valid
    if not weights.any():
        raise DustgenError("the mask keeps no pixel that is valid in every map: check its frame")
    return weights / weights.max()


def _degrees(apodise: Any) -> float:
    degrees = one_number(apodise, "apodise", "deg")
    if isinstance(apodise, bool) and apodise or not 0 <= degrees <= 60:
        raise DustgenError(f"apodise is {apodise!r}: give a width from 0 to 60 degrees")
    return degrees


def _reused(name: str, make: Any, *arguments: Any) -> Any:
    """`make(*arguments)`, or what it gave last time if they are the same."""
    digest = hashlib.sha1(usedforsecurity=False)
    for one in arguments:
        digest.update(one.tobytes() if isinstance(one, np.ndarray) else repr(one).encode())
    key, made = _last.get(name, (b"", None))
    if key != digest.digest():
        made = make(*arguments)
        _last[name] = digest.digest(), made
    return made


def _workspace(
    geometry: Flat | Sphere,
    weights: np.ndarray,
    edges: np.ndarray | None,
    degrees: float | None,
    purify: bool,
) -> tuple[Workspace, float]:
    """The workspace, and the width of the taper that the weights were given."""
    taper = 0.0
    if degrees or (degrees is None and not is_apodised(weights, geometry)):
        lowest = default_edges(geometry, weights)[0] if edges is None else edges[0]
        weights, taper = apodised(weights, geometry, lowest, degrees)
    if edges is None:
        edges = checked_edges(default_edges(geometry, weights), geometry)
    weights.flags.writeable = False
    return Workspace(geometry, weights, edges, purify), taper


def _checked_transfer(transfer: Any, maps: Maps, edges: np.ndarray) -> np.ndarray:
    table = np.atleast_2d(np.asarray(transfer, float))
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
    laplacian = np.tile(ell * (ell + geometry.on_sphere), (len(fields), 1))
    laplacian[np.isin(fields, ["Q", "U"])] -= 4 * geometry.on_sphere
    sigma = np.radians(np.nan_to_num(widths) / 60)[..., None] * SIGMA_PER_FWHM
    transfer = np.exp(-0.5 * laplacian.clip(0) * sigma**2)
    if table is not None:
        transfer[:] = [[np.interp(ell, np.arange(len(row)), row)] for row in table]
    if pixel_window and isinstance(geometry, Sphere):
        transfer *= healpix_window(geometry.nside, geometry.lmax)
    elif pixel_window:
        transfer *= _square_window(ell / geometry.ell_per_k)
    return Estimator(workspace, fields, transfer.clip(FAINTEST))


def _square_window(k: np.ndarray) -> np.ndarray:
    """The rms over directions of a square pixel's sinc(kx / 2) sinc(ky / 2)."""
    angles = (np.arange(8)[:, None] + 0.5) * math.pi / 32
    cycles = k / (2 * math.pi)
    window = np.sinc(cycles * np.cos(angles)) * np.sinc(cycles * np.sin(angles))
    return np.sqrt((window**2).mean(0))
