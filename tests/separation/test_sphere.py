"""Every method on masked spheres with unequal beams and uneven depth. healpy makes the skies."""

import numpy as np
import pytest

import dustgen
from dustgen import Maps
from dustgen.maps import Noise
from dustgen.maps.sphere_masks import HoleFiller, clearance
from dustgen.sky.model import SkyModel

healpy = pytest.importorskip("healpy")

NSIDE, FREQS = 16, [30, 44, 70, 100, 143, 217, 353]
BEAMS = np.array([480, 420, 360, 300, 260, 240, 240.0])
RMS = np.array([0.6, 0.6, 0.5, 0.2, 0.15, 0.2, 0.8])
MIXING = SkyModel(["cmb", "synchrotron", "dust"], FREQS, "uK_CMB").mixing().numpy()
POINTS = np.array(healpy.pix2vec(NSIDE, np.arange(12 * NSIDE**2)))
MASK = np.abs(POINTS[2] + 0.3 * POINTS[0]) > 0.15
DEPTH = np.exp(0.6 * POINTS[1])
MODEL = {"components": "cmb,synchrotron,dust"}
GIBBS = MODEL | {"chains": 2, "draws": 20, "thin": 1, "shifts": [], "varying": []}
OPTIONS = {
    "parametric": MODEL | {"shared": "dust.beta,dust.temperature,synchrotron.beta"},
    "gibbs": GIBBS | {"gains": []},
}


def seen(alm, beam):
    return healpy.alm2map(alm.copy(), NSIDE, fwhm=np.radians(beam / 60))


def sky(seed=0, mask=MASK, depth=DEPTH, level=1.0):
    """Maps of I, Q and U, and the CMB at the widest beam."""
    np.random.seed(seed)
    ell = np.arange(3 * NSIDE)
    shape = (ell > 1) / (ell + 3.0) ** 2
    cmb = healpy.synalm([shape * x for x in (10, 1, 0.1, 0)], new=True)
    radio, dust = (healpy.synalm([shape * x for x in (300, 300, 200, 0)], new=True) for _ in "sd")
    radio[0, 0] = dust[0, 0] = 400
    alm = np.einsum("bc,cfm->bfm", MIXING, [cmb, level * radio, level * dust / 3])
    clean = np.array([seen(*pair) for pair in zip(alm, BEAMS, strict=True)])
    values = np.where(mask, np.random.normal(clean, RMS[:, None, None] * depth), np.nan)
    noise = Noise(RMS, depth=depth[None] if np.ptp(depth) else None)
    about = {"freqs": FREQS, "unit": "uK_CMB", "beam": BEAMS, "noise": noise, "healpix": NSIDE}
    return Maps(values[:, :, None], axes="band,field", fields="IQU", **about), seen(
        cmb, BEAMS.max()
    )


def errors(result, truth):
    """The CMB's true and quoted errors, (field, pixel), where its input was good."""
    wrong = result["cmb"].data[0, 0, :, 0] - truth
    is_bad = result["flag"].data[0, 0, :, 0] == 1
    return np.where(is_bad, np.nan, wrong), result.errors["cmb"].data[0, 0, :, 0]


def rms(values):
    return np.sqrt(np.nanmean(np.square(values)))


@pytest.mark.parametrize("method", dustgen.separation.METHODS)
def test_every_method_finds_the_cmb_with_errors_that_follow_the_depth(method):
    maps, truth = sky()
    result = dustgen.separate(maps, method, seed=0, **OPTIONS.get(method, {}))
    wrong, quoted = errors(result, truth)
    assert result.describes_data and np.array_equal(np.isfinite(quoted[0]), MASK)
    assert rms(wrong[1:]) < 0.7 * rms(truth[1:]) and np.nanstd(wrong[0]) < 0.5 * rms(truth[0])
    deep, shallow = DEPTH < 0.75, DEPTH > 1.35
    for pixels in (deep, shallow):
        assert 0.6 < rms((wrong / quoted)[1:, pixels]) < 1.4
    assert rms(quoted[1:, shallow]) > 1.15 * rms(quoted[1:, deep])


def test_very_shallow_pixels_do_not_spoil_the_deep_ones():
    depth = np.where(np.abs(POINTS[2] + 0.3 * POINTS[0]) < 0.25, 30.0, 1.0)
    found = []
    for maps, truth in (sky(depth=depth), sky(mask=depth == 1, depth=np.ones(1))):
        wrong, _ = errors(dustgen.separate(maps, "smica"), truth)
        found.append(rms(wrong[1:, clearance(depth == 1) > 4]))
    assert found[0] < 1.3 * found[1]


def test_the_needlet_ilc_beats_a_harmonic_ilc_by_healpy():
    ours = theirs = 0
    ell, m = healpy.Alm.getlm(3 * NSIDE - 1)
    for seed in range(2):
        maps, truth = sky(seed, mask=True, depth=np.ones(1))
        extra = np.radians(np.sqrt(BEAMS.max() ** 2 - BEAMS**2) / 60)
        pairs = zip(maps.data[0, :, :, 0], extra, strict=True)
        alm = np.array([healpy.smoothalm(healpy.map2alm(x), fwhm) for x, fwhm in pairs])
        cmb = np.zeros_like(alm[0])
        for field, first in np.ndindex(3, 4):
            inside = (ell // 12 == first) & (ell > 1)
            modes = alm[:, field, inside] * np.sqrt(1 + (m[inside] > 0))
            weights = np.linalg.inv((modes @ modes.conj().T).real).sum(0)
            cmb[field, inside] = weights @ alm[:, field, inside] / weights.sum()
        theirs += np.var(healpy.alm2map(cmb, NSIDE) - truth, 1)
        ours += np.var(errors(dustgen.separate(maps, "ilc"), truth)[0], 1)
    assert (ours < theirs).all()


def test_gibbs_finds_monopoles_dipoles_and_a_gain_on_a_cut_sky():
    maps, _ = sky()
    data = maps.data[:, :, :1].copy()
    data[0, 2, 0, 0] += 12 + np.dot([3, -2, 5], POINTS)
    data[0, 5] *= 1.03
    maps = maps.replace(data=data, fields=("I",), units=("uK_CMB",), beams=maps.beams[:, :1])
    options = GIBBS | {"gains": [217], "offsets": [44, 70, 100, 217]}
    noise = (RMS[:, None] * DEPTH)[:, None, None]
    found = dustgen.separate(maps, "gibbs", noise=noise, seed=0, **options).parameters
    planted = {"monopole": (2, 12), "dipole": (2, [3, -2, 5]), "gain": (5, 1.03)}
    for name, (band, truth) in planted.items():
        error = found[f"{name}.error"][band]
        assert (np.abs(found[name][band] - truth) < 4 * error).all()
        assert (error < 0.2 * np.abs(np.subtract(truth, name == "gain"))).all()


def test_errors_hold_beside_the_mask_of_a_bright_coarse_sphere():
    maps, truth = sky(depth=np.full(len(MASK), 1e-3) * (1 + 1e-3 * POINTS[0]))
    result = dustgen.separate(maps, **OPTIONS["parametric"])
    wrong, quoted = errors(result, truth)
    for pixels in (clearance(MASK) < 5, clearance(MASK) >= 5):
        assert 0.4 < rms((wrong / quoted)[:, pixels]) < 1.3


def test_holes_are_filled_linearly_and_distances_are_healpys():
    fill = HoleFiller(MASK)
    maps = np.where(MASK, np.stack([POINTS[0], 1 + 0 * POINTS[0], 2 * POINTS[0] + 3]), np.nan)
    filled = fill(maps)
    np.testing.assert_allclose(filled[2], 2 * filled[0] + 3)
    assert np.abs(filled[0] - POINTS[0]).max() < 0.1
    angles = np.arccos((POINTS.T @ POINTS[:, ~MASK]).max(1).clip(max=1))
    np.testing.assert_allclose(clearance(MASK), angles / healpy.nside2resol(NSIDE), 0.05, 1e-5)


def test_a_bright_plane_under_wide_beams_leaks_no_more_than_is_quoted():
    """Where the beams have left no sky, the errors of the transform must not pass for it."""
    np.random.seed(1)
    ell = np.arange(2 * NSIDE + 1)
    cmb = healpy.synalm(300 * (ell > 1) / (ell + 3.0) ** 2)
    plane = 3000 * np.exp(-((POINTS[2] / 0.15) ** 2)) + 30
    clouds = (np.exp(healpy.synfast((ell + 3.0) ** -2.5, NSIDE)) for _ in "sd")
    alm = MIXING @ [cmb, *(healpy.map2alm(plane * cloud, ell[-1]) for cloud in clouds)]
    values = np.random.normal([seen(x, 900) for x in alm], 0.1 * RMS[:, None])
    maps = Maps(values, freqs=FREQS, unit="uK_CMB", beam=900, noise=0.1 * RMS, healpix=NSIDE)
    wrong, quoted = errors(dustgen.separate(maps, "smica"), seen(cmb, 900))
    assert rms(wrong) < 0.5 * rms(seen(cmb, 900)) and rms(wrong / quoted) < 2.5


def test_a_mask_across_a_bright_plane_does_not_ring_in_the_needlet_ilc():
    """Its edge has foregrounds at multipoles where the beam has left none to learn from."""
    np.random.seed(0)
    ell = np.arange(2 * NSIDE + 1)
    cmb = healpy.synalm(0.01 * (ell > 1) / (ell + 3.0) ** 2)
    plane = 3000 * np.exp(-((POINTS[2] / 0.2) ** 2))
    clouds = (np.exp(healpy.synfast((ell + 3.0) ** -2.5, NSIDE)) for _ in "sd")
    alm = MIXING @ [cmb, *(healpy.map2alm(plane * cloud, ell[-1]) for cloud in clouds)]
    values = np.random.normal([seen(x, 900) for x in alm], RMS[:, None])
    values[:, POINTS[0] < -0.2] = np.nan
    maps = Maps(values, freqs=FREQS, unit="uK_CMB", beam=900, noise=RMS, healpix=NSIDE)
    wrong, quoted = errors(dustgen.separate(maps, "ilc"), seen(cmb, 900))
    assert rms(wrong) < 0.17 and rms(wrong / quoted) < 1.3


def white_sky():
    """Q and U with one beam and white noise, from NumPy's stable stream."""
    random = np.random.RandomState(0)
    parts = random.normal(size=(3, 2, len(MASK))) * np.reshape([1, 30, 20], (3, 1, 1))
    values = random.normal(np.tensordot(MIXING, parts, 1), RMS[:, None, None] * DEPTH)
    return np.where(MASK, values, np.nan)


FGBUSTER = (1.5371735, 20.113009, -3.098191, 1.6261512, 0.30496103)
"""What fgbuster's `weighted_comp_sep` gives for `white_sky`: β_d, T, β_s, and Q of the CMB in the
first two pixels."""


@pytest.mark.parametrize("by_scale", [True, False])
def test_shared_indices_are_fgbusters(by_scale):
    maps = Maps(white_sky()[:, :, None], fields="QU", freqs=FREQS, unit="uK_CMB", healpix=NSIDE)
    noise = (RMS[:, None] * DEPTH)[:, None, None]
    found = dustgen.separate(maps, noise=noise, by_scale=by_scale, **OPTIONS["parametric"])
    places = [
        ("dust.beta", 0),
        ("dust.temperature", 0),
        ("synchrotron.beta", 0),
        ("cmb", 0),
        ("cmb", 1),
    ]
    for (name, pixel), expected in zip(places, FGBUSTER, strict=True):
        value, error = (x[name].data[0, 0, 0, 0, pixel] for x in (found, found.errors))
        assert value == pytest.approx(expected, abs=0.03 * error)
