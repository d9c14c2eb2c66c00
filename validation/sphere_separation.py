"""Every method of separation on masked spheres with unequal beams, against healpy and fgbuster.

The skies are made with healpy from PySM's maps, and seen in 15 bands like LiteBIRD's. The rows that
need fgbuster are skipped without it.
"""

from importlib.util import find_spec

import healpy
import numpy as np
import pysm_skies as skies
import study

import dustgen

FIELDS = {"I": [0], "QU": [1, 2], "IQU": [0, 1, 2]}
HARMONIC_BINS = (4, 8, 16, 32, 64)
"""The harmonic ILC is given whichever of these widths in ℓ leaves it the least residual."""


def as_maps(sky, fields, mask):
    values = np.where(mask, sky.maps[:, FIELDS[fields], None], np.nan)
    return dustgen.Maps(
        values,
        axes="band,field",
        fields=fields,
        freqs=skies.FREQS,
        unit="uK_CMB",
        beam=sky.beams,
        noise=sky.rms[:, FIELDS[fields]],
        healpix=healpy.get_nside(mask),
    )


def shrunk(mask, pixels):
    """A mask that is 0 within about so many pixels of a hole, and rises smoothly beyond."""
    width = pixels * healpy.nside2resol(healpy.get_nside(mask))
    inner = healpy.smoothing(mask * 1.0, width) > 0.98
    return healpy.smoothing(inner * 1.0, width).clip(0, 1) * mask


def widened(maps, beam, target):
    """I, Q and U under the wider beam of Q and U. Noise beyond ℓ = 3 nside takes the last b_ℓ."""
    nside = healpy.get_nside(maps)
    window = healpy.gauss_beam(np.radians((target**2 - beam**2) ** 0.5 / 60), 3 * nside - 1, True)
    window = window[:, 1]
    alm = [healpy.almxfl(x, window - window[-1]) for x in healpy.map2alm(maps)]
    return healpy.alm2map(np.array(alm), nside) + window[-1] * maps


def harmonic_ilc(sky, mask):
    """I, Q and U of the CMB from harmonic ILCs of T, E and B, for each width of bin.

    The bands are brought to one beam before they are masked, so the mask cannot spoil that. The
    weights are learnt under an apodised mask.
    """
    nside = healpy.get_nside(mask)
    extra = np.radians(np.sqrt(sky.beams.max() ** 2 - sky.beams**2) / 60)
    whole = [healpy.smoothing(*band) for band in zip(sky.maps, extra, strict=True)]
    applied, learnt = (
        np.array([healpy.map2alm(x * window) for x in whole])
        for window in (shrunk(mask, 1.5), shrunk(mask, 4))
    )
    ell, m = healpy.Alm.getlm(3 * nside - 1)
    for width in HARMONIC_BINS:
        cmb = np.zeros_like(applied[0])
        for field, first in np.ndindex(3, ell.max() // width + 1):
            inside = (ell // width == first) & (ell > 1)
            modes = learnt[:, field, inside] * np.sqrt(1 + (m[inside] > 0))
            weights = np.linalg.pinv((modes @ modes.conj().T).real, hermitian=True).sum(0)
            cmb[field, ell // width == first] = (
                weights @ applied[:, field, ell // width == first] / weights.sum()
            )
        yield healpy.alm2map(cmb, nside)


def residual_power(found, truth, window):
    """The variance of the residual's T, E and B under a window, in three ranges of ℓ: (3, 3)."""
    spectra = healpy.anafast(np.nan_to_num(found - truth) * window)[:3]
    ell = np.arange(spectra.shape[1])
    ranges = np.split((2 * ell + 1) * spectra, [2, len(ell) // 6, len(ell) // 2], 1)[1:]
    return np.stack([part.sum(1) for part in ranges], 1)


def against_harmonic_ilc(table, folder, nside, seeds, device):
    mask = skies.galactic_mask(folder, nside)
    window = shrunk(mask, 5)
    ours, theirs = 0, 0
    for seed in seeds:
        sky = skies.sky(folder, nside, seed)
        truth = skies.seen(sky.cmb, nside, sky.beams.max())
        found = dustgen.separate(as_maps(sky, "IQU", mask), "ilc", device=device)
        ours += residual_power(found["cmb"].data[0, 0, :, 0], truth, window)
        theirs += np.array([residual_power(x, truth, window) for x in harmonic_ilc(sky, mask)])
    theirs = theirs.min(0)
    for name, own, best in zip("TEB", ours, theirs, strict=True):
        table.within(
            f"needlet over harmonic ILC: residual {name}{name}", own.sum() / best.sum(), high=1
        )
        table.show("  at low, middle and high ℓ", " ".join(f"{x:.2f}" for x in own / best))


def every_method(table, folder, nside, seeds, device):
    """The rms of the CMB's errors over the quoted ones, on a masked sky of uneven depth.

    In I, a blind method's error is chance correlation with a few foregrounds, so it scatters much.
    """
    mask = skies.galactic_mask(folder, nside)
    # The poles of the ecliptic are seen three times as deeply as its plane.
    pole = healpy.ang2vec(96.4, 29.8, lonlat=True)
    depth = 1.5 - np.abs(pole @ np.array(healpy.pix2vec(nside, np.arange(len(mask)))))
    model = {"components": "cmb,synchrotron,dust"}
    options = {
        "parametric": model | {"shared": list(skies.TRUTH)},
        "gibbs": model | {"gains": [], "shifts": [], "chains": 2, "draws": 30, "thin": 1},
    }
    for method in dustgen.separation.METHODS:
        wrong, pulls, good = [], [], []
        for seed in seeds:
            sky = skies.sky(folder, nside, seed, varying=False, depth=depth)
            given = options.get(method, {}) | {"noise": (sky.rms[..., None] * depth)[:, :, None]}
            result = dustgen.separate(
                as_maps(sky, "IQU", mask), method, seed=0, device=device, **given
            )
            truth = skies.seen(sky.cmb, nside, sky.beams.max())
            # Chains as short as these are flagged as not converged.
            good.append(np.isin(result["flag"].data[0, 0, :, 0], (0, 2)))
            wrong.append(np.where(good[-1], result["cmb"].data[0, 0, :, 0] - truth, np.nan))
            pulls.append(wrong[-1] / result.errors["cmb"].data[0, 0, :, 0])
        for name in ("I", "QU"):
            rms, pull = (np.nanmean(np.square(x)[:, FIELDS[name]]) ** 0.5 for x in (wrong, pulls))
            table.within(f"{method}, {name}: error of {rms:.3f} µK over quoted", pull, 0.5, 1.3)
        table.within(
            f"{method}: share of the pixels that are good", np.mean(good) / mask.mean(), 0.8
        )


def against_fgbuster(table, folder, nside, device):
    """Shared indices in Q and U on a masked sphere, and the CMB that goes with them."""
    if not find_spec("fgbuster"):
        table.show("the parametric fit against fgbuster's", "skipped")
        return
    import fgbuster

    laws = [fgbuster.CMB(), fgbuster.Dust(353.0), fgbuster.Synchrotron(30.0)]
    mask = skies.galactic_mask(folder, nside)
    options = {"components": "cmb,dust,synchrotron", "shared": list(skies.TRUTH), "device": device}

    def fit(values, rms):
        """fgbuster's fit of maps (band, field, pixel), with NaN where they are masked."""
        values, variance = np.nan_to_num(values, nan=healpy.UNSEEN), rms[:, :1, :1] ** 2
        return fgbuster.weighted_comp_sep(laws, {"frequency": skies.FREQS}, values, variance)

    def apart(found, indices, pixels):
        """The largest difference of the indices, in σ."""
        ours, errors = (
            np.array([maps[name].data[0, 0, 0, 0, pixels] for name in skies.TRUTH])
            for maps in (found, found.errors)
        )
        return np.abs((ours - indices) / errors).max()

    def cmb_apart(found, peer):
        difference = found["cmb"].data[0, 0, :, 0] - peer.s[0]
        return (
            np.mean((difference / found.errors["cmb"].data[0, 0, :, 0])[:, peer.mask_good] ** 2)
            ** 0.5
        )

    # With one beam the noise is white, and both maximise the same likelihood.
    sky = skies.sky(folder, nside, 0, varying=False, beams=np.full(15, 70.0))
    maps = as_maps(sky, "QU", mask)
    found = dustgen.separate(maps, **options)
    peer = fit(maps.data[0, :, :, 0], sky.rms[:, 1:, None])
    table.within(
        "one beam: indices from fgbuster's, σ", apart(found, peer.x, mask.argmax()), high=0.1
    )
    table.within("one beam: CMB from fgbuster's, rms σ", cmb_apart(found, peer), high=0.1)

    # fgbuster knows no beams. It is given the maps as healpy smooths them before they are masked,
    # with the noise that is then left in a pixel.
    sky = skies.sky(folder, nside, 0, varying=False)
    maps = as_maps(sky, "QU", mask)
    smoothed = np.array(
        [widened(*band, sky.beams.max()) for band in zip(sky.maps, sky.beams, strict=True)]
    )[:, 1:]
    found = dustgen.separate(maps, by_scale=False, **options)
    good = (found["flag"].data[0, 0, :, 0] == 0).all(0)
    rms = found.noise.data[0, :, :, 0][..., good]
    peer = fit(np.where(good, smoothed, np.nan), rms)
    name = "unequal beams, by_scale=False"
    table.within(f"{name}: indices, σ", apart(found, peer.x, good.argmax()), high=0.1)
    table.show(f"{name}: CMB, rms σ", cmb_apart(found, peer))
    alike = fit(np.where(good, found.data.data[0, :, :, 0], np.nan), rms)
    table.within("  with the same smoothed maps for both", cmb_apart(found, alike), high=0.1)

    # By default dustgen weights the smoothed noise by multipole, which fgbuster's pixels cannot.
    default = dustgen.separate(maps, **options)
    table.show("unequal beams, default: indices, σ", apart(default, peer.x, good.argmax()))
    truth = skies.seen(sky.cmb, nside, sky.beams.max())[1:]
    ours, theirs = (
        (cmb - truth)[:, good].std() for cmb in (default["cmb"].data[0, 0, :, 0], peer.s[0])
    )
    table.within("unequal beams, default: the CMB's error over fgbuster's", ours / theirs, high=1)


def main():
    parser = study.options(__doc__)
    parser.add_argument("pysm", help="the folder of PySM's check*_64.fits, from galsci/pysm-data")
    arguments = parser.parse_args()
    nside = 32 if arguments.quick else 64
    with study.Table() as table:
        against_harmonic_ilc(table, arguments.pysm, nside, range(8), arguments.device)
        against_fgbuster(table, arguments.pysm, nside, arguments.device)
        every_method(table, arguments.pysm, nside, range(4), arguments.device)


if __name__ == "__main__":
    main()
