"""Build the data of `dustgen.Galaxy`, in dustgen/galaxy/data. Needs healpy.

    python scripts/build_galaxy.py --data DIR

DIR holds these public files:

    mhd/ieb_256.npy                  PyWPH's simulated I, E and B, on 256² pixels
    healpix/check1therm_*_64.fits    PySM's model d1 at 30, 100 and 353 GHz (galsci/pysm-data)
    sky/galactic_masks_64.npz        Planck's Galactic masks
    sky/bandpowers.json              the figures of arXiv:2502.20452

The spectra are those on the masks GAL020 and GAL060. The local strengths are calibrated on the
even-numbered discs and on the BICEP/Keck field. The odd discs and GAL040 are not used.
"""

import argparse
import json
import math
from dataclasses import replace
from pathlib import Path

import healpy as hp
import numpy as np
import torch
from ducc0.sht import rotate_alm
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

import dustgen
from dustgen.galaxy import GalaxySettings, Realisation
from dustgen.galaxy.anchor import Anchor, local_maps, stokes_maps
from dustgen.galaxy.layers import CLOUDS, FADE, clouds, layers_of, scalars, spin_two
from dustgen.galaxy.realisation import DATA, draw_texture, harmonics_at, whitened
from dustgen.galaxy.stokes import PIVOTS, STEEPER, local_sky
from dustgen.maps.polarisation import eb_to_qu
from dustgen.maps.units import conversion
from dustgen.sky.laws import modified_blackbody
from dustgen.synthesis.sphere.channel_harmonics import ChannelHarmonics
from dustgen.synthesis.sphere.resolution import FWHM, falling, gaussian, pixel_beam

ZONES = ("GAL060", "GAL020")
JOINS = (140, 50, 64)
"""The multipoles at which d1's I, its Q and U, and its β and T cease to be Planck's own."""
GRID = ChannelHarmonics(160, 3, ((1, 2),), 192)
SCALAR, ELL = scalars(GRID, 1), np.arange(GRID.lmax + 1)
STRENGTH_LMAX = 96
ONE_CLOUD = 600
"""µK_RJ, which is an E(B−V) of about 1."""
FLUX_BEAM, FLUX_PASSES = 2.2, 5
"""Fluxes are put right under a beam of so many degrees."""
IONISED = np.array([[27 * conversion("uK_CMB", "uK_RJ", 353.0)], [0], [0]])
"""The dust of the warm ionised gas, which d1's zero level lacks (Planck 2018 XII, section 2.2)."""
TO_RJ = conversion("uK_CMB", "uK_RJ", 353.0) ** 2
"""For the published powers."""
TAPER, DISC_RADIUS = math.radians(6), math.radians(11.3)
GAINS = (0.6,) * 7 + (0.4, 0.3, 0.2)
"""For each pass of the calibration: the change of ln strength for a misfit of 1 in ln power."""
SKIES, NSIDE = 4, 64
"""The textures of the calibration, which each pass turns anew."""
MOST_CHANGE = 1.2
"""Of ln strength."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--keep-texture", action="store_true", help="do not fit the model again")
    arguments = parser.parse_args()
    if not arguments.keep_texture:
        fit_texture(arguments.data)
    table = json.loads((arguments.data / "sky/bandpowers.json").read_text())
    masks = np.load(arguments.data / "sky/galactic_masks_64.npz")
    windows = np.stack([tapered(masks[name]) for name in ZONES])
    d1 = {freq: read_d1(arguments.data, freq) for freq in (30, 100, 353)}
    tables = [table["masks"][name] for name in ZONES]
    factors = [window_factor(d1[353], *zone) for zone in zip(windows, tables, strict=True)]
    print("power under these windows over that under the published ones:", np.round(factors, 3))
    anchor = first_anchor(d1, windows, *measured_spectra(tables, factors))
    with torch.no_grad():
        calibrated(anchor, table, factors[0]).save(DATA / "planck.npz")


def fit_texture(data: Path) -> None:
    intensity, e, b = torch.from_numpy(np.load(data / "mhd/ieb_256.npy"))
    example = dustgen.Maps(torch.stack([intensity, *eb_to_qu(e, b)]), fields="IQU", periodic=True)
    dustgen.Model(example, device="cpu").save(DATA / "texture.h5", overwrite=True)


def read_d1(data: Path, freq: int) -> np.ndarray:
    return hp.read_map(data / f"healpix/check1therm_{freq}p0_64.fits", (0, 1, 2), dtype=float)


def directions() -> np.ndarray:
    """The unit vectors (ring, longitude, 3) of the grid."""
    colatitude, longitude = np.broadcast_arrays(*GRID.angles)
    return hp.ang2vec(colatitude.ravel(), longitude.ravel()).reshape(*GRID.grid, 3)


def tapered(mask: np.ndarray) -> np.ndarray:
    """A HEALPix mask on the grid, rising from its edge inwards."""
    nside = hp.get_nside(mask.astype(float))
    masked = cKDTree(np.transpose(hp.pix2vec(nside, np.flatnonzero(~mask))))
    depth = (
        masked.query(directions(), distance_upper_bound=2 * TAPER)[0] - hp.nside2resol(nside) / 2
    )
    return ((1 - np.cos(math.pi * (depth / TAPER).clip(0, 1))) / 2).astype(np.float32)


def smoothed(values: np.ndarray, degrees: float) -> np.ndarray:
    beam = gaussian(ELL, math.radians(degrees) / FWHM)
    return SCALAR.to_grid(SCALAR.filtered(SCALAR.from_grid(values[None].astype("f4")), beam))[0]


def polarised_power(stokes: np.ndarray, window: np.ndarray, edges: list[int]) -> np.ndarray:
    """The mean D_ℓ of EE and BB over some bins."""
    harmonics = replace(spin_two(GRID), lmax=edges[-1])
    ell = np.arange(edges[-1] + 1)
    alm = harmonics.from_grid(stokes[1:] * window)
    power = np.array([harmonics.spectrum(x, x) for x in alm]) * ell * (ell + 1) / (2 * math.pi)
    bins = np.add.reduceat(power[:, :-1], edges[:-1], 1) / np.diff(edges)
    return bins.mean(1) / GRID.mean(window**2)


def published(table: dict, who: str, name: str, low: float, high: float) -> np.ndarray:
    """The multipoles and the D_ℓ in µK_RJ² of a mask's bandpowers within a range."""
    pairs = zip(table["ell"], table[who][name], strict=False)
    return np.array([(ell, power * TO_RJ) for ell, power in pairs if low < ell < high]).T


def unpixelated(maps: np.ndarray, harmonics: ChannelHarmonics) -> np.ndarray:
    """The coefficients of maps at nside 64, without the smoothing of their pixels."""
    pixel = gaussian(ELL, math.radians(pixel_beam(64) / 60) / FWHM)
    return harmonics.filtered(harmonics.from_healpix(maps), 1 / pixel)


def window_factor(d1: np.ndarray, window: np.ndarray, table: dict) -> float:
    """The published masks are not public. d1, whose powers under them are, relates them to ours."""
    found = polarised_power(GRID.to_grid(unpixelated(d1, GRID)), window, list(range(40, 101, 10)))
    return found.sum() / sum(published(table, "d1", x, 40, 100)[1].mean() for x in ("EE", "BB"))


def solved_indices(d1: dict[int, np.ndarray]) -> np.ndarray:
    """β and ln T of each pixel, by Newton's method on its two colours."""
    nu = torch.tensor([[30.0], [100.0]], dtype=torch.float64)
    colours = torch.tensor(np.log([d1[30][0] / d1[353][0], d1[100][0] / d1[353][0]]))
    beta, temperature = torch.full_like(colours[0], 1.5), torch.full_like(colours[0], 18.0)
    for _ in range(12):
        value, slopes = modified_blackbody(nu, beta, temperature, nu0=353.0)
        jacobian = torch.stack([slopes["beta"](), slopes["temperature"]()]) / value
        step = torch.linalg.solve(jacobian.permute(2, 1, 0), (colours - value.log()).T)
        beta, temperature = beta + step[:, 0], (temperature + step[:, 1]).clamp(10, 40)
    return torch.stack([beta, temperature.log()]).numpy()


def band(low: float, high: float) -> np.ndarray:
    return (1 - falling(ELL, 0.7 * low, 1.3 * low)) * falling(ELL, 0.8 * high, 1.2 * high)


def log_rms(squares: np.ndarray, degrees: float) -> np.ndarray:
    """ln of the local rms, over its typical value."""
    local = smoothed(squares, degrees)
    return np.log((local / np.median(local)).clip(0.05)) / 2


def truncated(maps: np.ndarray) -> np.ndarray:
    """The coefficients of smooth maps."""
    harmonics = replace(scalars(GRID, len(maps)), lmax=STRENGTH_LMAX)
    fade = falling(np.arange(STRENGTH_LMAX + 1), STRENGTH_LMAX / 2, STRENGTH_LMAX)
    return harmonics.filtered(harmonics.from_grid(maps.astype(np.float32)), fade)


def with_fluxes(local: np.ndarray, intensity: np.ndarray) -> np.ndarray:
    """Smoothing ln I dims compact clouds and the Galactic plane. This gives their flux back."""
    local, kept = local.copy(), falling(ELL, FADE * JOINS[0], JOINS[0])
    beam = gaussian(ELL, math.radians(FLUX_BEAM) / FWHM)
    wanted = SCALAR.to_grid(SCALAR.filtered(unpixelated(intensity[None], SCALAR), beam))
    for _ in range(FLUX_PASSES):
        found = smoothed(np.exp(SCALAR.to_grid(SCALAR.filtered(local[:1], kept))[0]), FLUX_BEAM)
        local[:1] += SCALAR.from_grid(np.log((wanted / found).clip(0.7, 1.5)))
    return local


def measured_spectra(tables: list[dict], factors: list[float]) -> tuple[np.ndarray, ...]:
    """The `power`, `bins` and `departures` of the anchor, from each zone's bandpowers."""
    defaults = GalaxySettings()
    power, departures = np.empty((len(tables), 3)), []
    for zone, (table, factor) in enumerate(zip(tables, factors, strict=True)):
        for row, (name, pivot) in enumerate(zip(("TT", "EE", "BB"), PIVOTS, strict=True)):
            tilt = defaults.slope + 2 + STEEPER * (name == "TT")
            # Planck's own TT is lost in the CMB on the cleanest sky, but d1's I is Planck's too.
            source = "d1" if name == "TT" and zone else "planck"
            ell, measured = published(table, source, name, 70, 300)
            power[zone, row] = factor * np.exp(np.mean(np.log(measured / (ell / pivot) ** tilt)))
            if name == "BB" and not zone:
                print(f"Planck's BB / EE is {power[0, 2] / power[0, 1]:.3f}")
                power[0, 2] = defaults.bb_ee * power[0, 1]
            if name != "TT":
                bins, measured = published(table, source, name, 40, 130)
                departures.append(factor * measured / power[zone, row] / (bins / pivot) ** tilt)
                departures[-1][-1] = 1
    return power, bins, np.reshape(departures, (len(tables), 2, -1))


def first_anchor(
    d1: dict, windows: np.ndarray, power: np.ndarray, bins: np.ndarray, departures: np.ndarray
) -> Anchor:
    """Small scales are as strong as the finest that Planck's maps have in each place."""
    local = unpixelated(local_maps(d1[353] + IONISED), GRID)
    fine = GRID.to_grid(GRID.filtered(local, np.array([band(70, 128), band(20, 45), band(20, 45)])))
    intensity, polarised = log_rms(fine[0] ** 2, 5), log_rms((fine[1:] ** 2).sum(0), 14)

    def mean(values: np.ndarray) -> float:
        return GRID.mean(values * windows[0] ** 2) / GRID.mean(windows[0] ** 2)

    # The roughness of the finest octave on the clouds of the three before it.
    real = SCALAR.to_grid(SCALAR.filtered(local[:1], 1 - falling(ELL, 4, CLOUDS[0] / 2)))
    white = whitened(SCALAR.from_grid(real / np.exp(intensity).astype("f4")), SCALAR)
    height = clouds(white, SCALAR, CLOUDS[0] / 2, CLOUDS[1] / 2)
    squares = (fine[0] / np.exp(intensity)) ** 2
    # For a Gaussian height h, ⟨h exp(2κh)⟩ / ⟨exp(2κh)⟩ = 2κ ⟨h²⟩.
    roughness = (mean(height * squares) / mean(squares) - mean(height)) / (2 * mean(height**2))

    values = solved_indices(d1)
    indices = unpixelated(values - values.mean(1, keepdims=True), scalars(GRID, 2))
    transfer = band(30, JOINS[2]) * (ELL / JOINS[2]) ** 1.3
    rows = scalars(GRID, 3).to_grid(GRID.filtered(np.concatenate([local[:1], indices]), transfer))
    unit_variance = (2 * ELL + 1) @ band(30, JOINS[2]) ** 2 / (4 * math.pi)
    index_power = mean(rows[1:] ** 2) / unit_variance
    ties = mean(rows[0] * rows[1:]) / np.sqrt(mean(rows[0] ** 2) * mean(rows[1:] ** 2))

    # The relative fluctuations of N clouds along a line of sight go as 1 / √N.
    averaging = -np.log1p(np.exp(smoothed(GRID.to_grid(local)[0], 3)) / ONE_CLOUD) / 2
    cleanest = (2 * smoothed((windows[1] > 0).astype("f4"), 6)).clip(0, 1)
    zones = [smoothed(windows[0], 1.5), smoothed(windows[1], 1.5), smoothed(cleanest, 5)]
    print(f"roughness {roughness:.3f}, ties of β and T {ties}, their rms {values.std(1)}")
    return Anchor(
        local=with_fluxes(local, d1[353][0] + IONISED[0]),
        joins=np.array(JOINS),
        indices=indices,
        index_power=index_power,
        index_ties=ties,
        strengths=truncated(np.stack([intensity, polarised, polarised]) + averaging),
        roughness=np.array(roughness),
        windows=scalars(GRID, 3).from_grid(np.stack(zones)),
        power=power,
        bins=bins,
        departures=departures,
    )


def bicep_window() -> np.ndarray:
    """|RA| < 40° and declination −57.5° ± 7°, smoothed."""
    colatitude, longitude = (x.ravel() for x in np.broadcast_arrays(*GRID.angles))
    colatitude, longitude = hp.Rotator(coord="GC")(colatitude, longitude)
    inside = (np.cos(longitude) > math.cos(math.radians(40))) & (
        abs(np.degrees(colatitude) - 147.5) < 7
    )
    return smoothed(inside.reshape(GRID.grid), 6).clip(0, 1)


def calibrated(anchor: Anchor, table: dict, factor: float) -> Anchor:
    """With the strengths of E and B changed until skies have the measured local powers."""
    settings, cpu = GalaxySettings(), torch.device("cpu")
    textures = [draw_texture((1000, k), NSIDE, None, None, cpu, None) for k in range(SKIES)]
    lmax, random = harmonics_at(NSIDE).lmax, np.random.default_rng(0)

    even = np.arange(0, 768, 2)
    is_high = abs(hp.pix2ang(8, even, lonlat=True)[1]) > 30.1
    angles = np.arccos((directions() @ np.array(hp.pix2vec(8, even))).clip(-1, 1)).astype("f4")
    angles = np.moveaxis(angles, -1, 0)
    discs = 1 / (1 + np.exp(((angles - DISC_RADIUS) / math.radians(0.5)).clip(-30, 30)))
    reach = np.exp(-((angles / math.radians(6)) ** 2) / 2)
    measured = np.array(table["discs"]["planck"]["BB"])[even].mean(1) * TO_RJ
    noise = np.hypot(*np.array(table["discs"]["planck"]["sigma_BB"])[even].T) / 2 * TO_RJ
    edges = table["discs"]["edges"]

    field, field_edges = bicep_window(), [55, 90, 125]
    field_ell = np.array([72, 107])
    in_field = table["bicep"]["A_BB"] * TO_RJ * np.mean((field_ell / 80) ** table["bicep"]["slope"])
    in_field *= factor
    around_field = smoothed(field, 12)
    around_field = (2 * around_field / around_field.max()).clip(0, 1)

    first, change = anchor.strengths, np.zeros((3, *GRID.grid))
    for gain in GAINS:
        local, field_power = 0.0, 0.0
        for texture in textures:
            turn = Rotation.random(random_state=random).as_euler("zyz")
            turned = np.stack([rotate_alm(row, lmax, *turn) for row in texture])
            layers = layers_of(anchor, Realisation(0, 0, NSIDE, turned), settings)
            stokes = stokes_maps(local_sky(layers, anchor, settings))
            local += np.array([polarised_power(stokes, x, edges)[1] for x in discs]) / SKIES
            field_power += polarised_power(stokes, field, field_edges)[1] / SKIES

        # Each disc pulls on the sky around it, by the inverse of its variance in the logarithm.
        misfit = np.log(np.maximum(measured, noise / 2) / local)
        weights = 1 / (0.2**2 + (noise / np.sqrt(local * np.maximum(measured, noise))) ** 2)
        offset = np.average(misfit, weights=weights * is_high)
        # The masks fix the total, and the low latitudes take up what the discs leave of it.
        step = np.tensordot(weights * (misfit - offset * ~is_high), reach, 1)
        step /= np.tensordot(weights, reach, 1) + 1 / 0.3**2
        field_misfit = math.log(in_field / field_power)
        step += 0.7 * field_misfit * around_field
        scatter = math.sqrt(np.average((misfit - offset) ** 2, weights=weights * is_high))
        print(f"ln(measured / sky): discs {offset:.2f} ± {scatter:.2f},", end=" ")
        print(f"BICEP/Keck {field_misfit:.2f}", flush=True)
        change[1:] = (change[1:] + gain * step).clip(-MOST_CHANGE, MOST_CHANGE)
        anchor = replace(anchor, strengths=first + truncated(change))
    return anchor


if __name__ == "__main__":
    main()
