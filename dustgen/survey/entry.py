"""`dustgen.observe`, for flat maps and for the sphere."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dustgen.errors import DustgenError
from dustgen.galaxy import Galaxy
from dustgen.maps import Maps
from dustgen.maps.true_pixels import is_wide
from dustgen.runtime import Progress, computation, part_of, pick_device, pick_seed
from dustgen.sky import instruments, observation
from dustgen.sky.gathering import Skies, gathered, record_of
from dustgen.sky.observation import Observation
from dustgen.sky.settings import ObservationSettings
from dustgen.survey.dust_maps import MapDust
from dustgen.survey.foregrounds import Dust, GalaxyDust, GaussianDust
from dustgen.survey.observer import SphereObserver
from dustgen.survey.pixels import SurveyPixels

GAUSSIAN = "gaussian"
GALAXY_NAMES = {"dust.beta": "galaxy.beta", "dust.temperature": "galaxy.temperature"}
"""With the Galaxy, these are the means of its own maps."""


@computation()
def observe(
    dust: Maps | Galaxy | str | None,
    instrument: Any,
    *,
    seed: int | None = None,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
    **options: Any,
) -> Observation:
    """Add other components to dust, and pass them through an instrument's bands, beams and noise.

    The data in band b are beam_b ∗ (dust_b + Σ_c a_c ⟨S_c⟩_b) + noise_b, where a_c is the map of
    another component and ⟨S_c⟩_b its law over the bandpass. HEALPix maps also have their pixel
    window, and no signal beyond ℓ = 3 nside − 1. The footprint is cut after the beam, and is NaN
    outside. Noise has no beam and no window.

    Each pixel's own spectrum of dust is continued to the bands. Dust with no stated beam takes the
    whole of the instrument's, and a beam that is finer than the dust's is refused. With Q and U
    among the fields, bands that measure only intensity are left out.

    Parameters
    ----------
    dust
        Flat, HEALPix or CAR maps, with their frequencies and unit: each realisation gives one sky.
        Or a `Galaxy`, with its own synchrotron, and None for the default one. Or "gaussian", for
        Gaussian foregrounds that have one spectrum over the whole sky.
    instrument
        One of planck, wmap, haslam, cbass, litebird, litebird_early, so_sat and so_lat, or a TOML
        file, as for `dustgen.sky.instrument`; several joined by "+"; or frequencies or `Band`s,
        for no beam and no noise.
    seed
        The sky of a realisation depends only on the seed and its index. So does the noise of a
        channel, which is independent of that of every other. By default a seed is drawn.
    device
        Where flat maps are observed and the Galaxy is drawn: "auto", "cpu" or a GPU. The sphere
        itself is always observed on the CPU.
    progress
        Called with the number of skies that are done, and the total.
    **options
        Any of the keywords below.
    n
        How many skies: by default one for each realisation of the dust. A lone one serves all.
    nside, like
        On the sphere, the resolution, or `Maps` or a file on the pixels to observe. By default they
        are the dust's; or else nside 256, in the frame of the hits.
    hits, hits_frame
        A hit map on any grid, as `Maps`, a file or an array; and G, C or E if it states no frame.
        By default the instrument's nominal survey is used on the sphere. "none" is even coverage.
        The noise goes as 1 / √hits, and has the instrument's depth in the deepest pixel, or for the
        satellites at the mean hits. On an image, hits are counts in a pixel, whatever its area.
    splits
        Into how many parts with independent noise the data are divided (1), up to 64. The data are
        their mean, and do not depend on their number.
    bandpasses
        Measured ones for the instrument's bands: a folder, a pattern with *, or some files.
        Each is a text, IPAC, ECSV or FITS table of frequency and response, and goes to the band
        that it is centred on. By default bandpasses are the instrument's nominal top hats.
    components
        Besides dust: any of cmb, synchrotron (the default two), freefree, ame, sz and co.
    r, lensing
        The CMB's tensor-to-scalar ratio (0) and lensing amplitude (1).
    dust_amplitude, dust_spectrum, dust_ell
        Scale the dust so that D_ℓ at 353 GHz has this value in µK_CMB², in this spectrum (BB, or TT
        if there is no polarisation) and at this multipole (80). One factor serves all the
        realisations, so they keep their scatter.
    beta, temperature
        Of the dust, where its bands do not tell them: by default 1.54 and 20 K.
    parameters
        Other numbers of the sky by name: spectral parameters, as in {"synchrotron.beta": -3}; the
        Galaxy's settings, as in "galaxy.non_gaussianity"; and these, with their defaults.

        - `dust` (1), a factor on the dust; `dust.tilt` (0), a change of every pixel's β.
        - Of Gaussian dust: `dust.power` (28), its D_80 of BB at 353 GHz in µK_CMB²; `dust.slope`
          (−0.42), of D_ℓ; and `dust.bb_ee` (0.5).
        - `synchrotron` (1.6), D_80 of BB at 23 GHz in µK_CMB²; `synchrotron.correlation` (0.2),
          with the dust; `synchrotron.scatter` (0), the standard deviation of its β; and on the
          sphere `synchrotron.slope` (−0.6). The Galaxy's has only `.amplitude`, `.beta` and
          `.correlation`.
        - `freefree` (2), the mean emission measure; `ame` (0.9), K_RJ at 22.8 GHz over the dust's
          at 353 GHz; `sz` (1), a factor; `co` (1), K km/s where the dust is twice its mean.
    noise
        A factor on the noise (1). With 0 none is added, and the instrument's levels are recorded.
    bands, fields
        Observe only these frequencies in GHz, or these fields, such as "QU".
    beam
        One FWHM in arcmin, in place of the instrument's beams.
    pixel_size
        Lay flat dust on pixels of this size in arcmin. Its beam stays as many pixels wide.
    unit
        Of the data: "uK_CMB" by default.
    pixel_window
        Whether HEALPix maps are averaged over their pixels, as real ones are (true).
    truth
        Whether to keep the maps that went into the data (true).
    store
        A folder for the Galaxy's realisations. Those that are there are used, and new ones kept.
    start
        The index of the first sky (0), to observe a set in parts with one seed.

    Returns
    -------
    Observation
        Its `data` have axes (realisation, band, field, y, x), in float32, and state their noise.
        It has `splits`, `hits` and the `truth` too. `write` puts all in one FITS or HDF5 file,
        whose parts are read as "data.h5[split_1]", "data.h5[hits]" or "data.h5[truth_cmb]".
        `dustgen.sky.read_observation` reads the whole, with the last split, which is not stored.
    """
    if isinstance(dust, Maps) and not is_wide(dust):
        return observation.observe(
            dust, instrument, seed=seed, device=device, progress=progress, **options
        )
    seed, device = pick_seed(seed), pick_device(device)
    if dust is None or isinstance(dust, Galaxy):
        dust, options = _galaxy(dust or Galaxy(device=device), options)
    settings = ObservationSettings.of(options)
    if settings.pixel_size is not None and not isinstance(dust, Maps):
        raise DustgenError("on the sphere the grid is set by nside or like: leave out pixel_size")

    observer = sphere_observer(dust, instrument, settings, seed)
    values = dict(settings.parameters or {})
    if "dust.power" in values and settings.dust_amplitude is not None:
        raise DustgenError("dust.power and --dust-amplitude each set the level: give one of them")
    if isinstance(dust, Galaxy):
        values = {GALAXY_NAMES.get(name, name): value for name, value in values.items()}
    if settings.dust_amplitude is not None:
        values |= observer.dust.scaled(observer.empty_sky(), observer.checked(values), settings)
    observation.check_cmb(observer.clips_cmb(values), values)
    count = settings.count(len(dust) if isinstance(dust, Maps) else 1)

    def make(indices: range, with_data: bool) -> Skies:
        for index in indices:
            number, report = settings.start + index, part_of(progress, index, count, 0.9)
            made = observer(
                values,
                number,
                (seed, number),
                splits=settings.splits,
                truth=settings.truth,
                progress=report,
            )
            if progress:
                progress(index + 1, count)
            yield {name: maps[None] for name, maps in made.items()}

    pixels = observer.pixels
    record = record_of(observer, observer.noise.rms, values, settings, observer.dust.to_record())
    record["transfer"] = {"pixel_window": observer.with_window, "lmax": pixels.harmonics.lmax}
    hits = (
        None if pixels.hits is None else np.where(pixels.grid.kept, pixels.hits * pixels.areas, 0)
    )
    return gathered(make, count, observer, record, seed, settings, hits, pixels.depth)


def sphere_observer(
    dust: Any, instrument: Any, settings: ObservationSettings, seed: int, refined: bool = False
) -> SphereObserver:
    """The observer of some settings. `seed` and `refined` are those of a `GalaxyDust`."""
    source: Dust
    if isinstance(dust, Galaxy):
        source = GalaxyDust(dust, seed, settings.store, refined)
    elif isinstance(dust, Maps):
        dust = observation.usable_dust(dust, settings)
        source = MapDust(dust, settings.start)
    elif isinstance(dust, str) and dust.lower() == GAUSSIAN:
        source = GaussianDust()
    else:
        raise DustgenError(
            f"the dust is a {type(dust).__name__}: give Maps, from dustgen.read or dustgen.Maps; a "
            f'Galaxy, or None for the default one; or "{GAUSSIAN}"'
        )
    chosen = settings.adapted(instruments.instrument(instrument))
    observer = SphereObserver(
        source,
        SurveyPixels.of(chosen, settings, dust),
        chosen,
        settings.components or (),
        fields=settings.fields,
        unit=settings.unit,
        with_window=settings.pixel_window,
    )
    settings.check_bands(chosen, observer.instrument)
    return observer


def _galaxy(galaxy: Galaxy, options: Mapping[str, Any]) -> tuple[Galaxy, dict[str, Any]]:
    """A Galaxy with the parameters called "galaxy.NAME", and the options without those."""
    given = options.get("parameters")
    if not isinstance(given, Mapping):
        return galaxy, dict(options)
    own = {name for name in given if str(name).startswith("galaxy.")}
    for name, mean in GALAXY_NAMES.items():
        if mean in own and (name in given or options.get(name.removeprefix("dust.")) is not None):
            raise DustgenError(f"{mean} is also given as {name}: give it once")
    changed = galaxy.replace(**{name.removeprefix("galaxy."): given[name] for name in own})
    return changed, {**options, "parameters": {k: x for k, x in given.items() if k not in own}}
