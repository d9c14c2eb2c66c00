"""Microcanonical gradient descent: models, their realisations and ensembles.

fit:     examples → Transform → channels → Statistics → Target
sample:  noise → Parametrisation → channels → Statistics → loss against the Target

The words that these modules share:

maps
    (n, band, field, y, x). *Scaled* maps are divided by the examples' rms, so are of order 1.
channels
    (n, channel, y, x): what the descent shapes, such as log I, E, B and their changes from band to
    band, each with zero mean and unit variance over the examples.
derived maps
    Functions of the channels, such as I itself and P/I, whose spectra and histograms count too.
envelope
    The smooth level and strength of an uneven example, *beneath* which a second fit is made.
template
    `Maps` with no realisations, which give the example's fields, bands, units and pixels.
grid
    The periodic array on which work is done: the maps, with padding if their edges are open.
given, held
    Observed maps that are *given* are *held* fixed, while the rest is drawn.
stream
    The random generator of one realisation.

Notes
-----
Saved models
    The HDF5 file has the attributes `format` ("dustgen model"), `format_version` (1),
    `dustgen_version` and `sha256`, a checksum of the rest. `record` is JSON, with the settings,
    what the example was, and the path of each array. `model/setup` has the transform and the
    spectral covariance; `model/target` the mean statistics and 48 deviations in float16;
    `model/parameters` and `model/texture` what the statistics and the start take from the examples;
    `model/envelopes` and `model/beneath` the envelopes of uneven examples and the model of their
    texture. It holds no pickle. The published models keep the Fourier amplitudes of a single
    example, and natural scatter only if it is among their settings.

Loading
    `model`, `J`, `L`, `lmin`, `lmax` and `keep_noise` shape the fit. The other settings can be
    changed on loading. A damaged file, or one of a later format, is refused.

Many examples
    `dustgen fit A B ...` takes each file for an example if the first two hold the same fields and
    bands, and otherwise for a part of one example. The target is their mean: geometric for powers,
    and quantile by quantile for histograms. The transform and the start come from the first 16.
    Realisations have the size of the first, and the largest scale is that of the smallest.

Envelopes
    All examples are split if the median one is uneven, and realisations get the envelopes of the
    first 16 in turn. An envelope is stretched over the realisation as it is stored, whatever the
    two sizes. The texture alone has little power at wavelengths over a third of the map's side.
    Given maps, `Model.loss` and `Model.statistics` go by the example as it is, so the model of an
    uneven example holds two fits. The published models have no envelope.

Noise
    Maps are left as they are if their noise has under 5% of the power in every resolved octave. A
    stated level gives way to one that the maps plainly show, since an error of 1% can outweigh the
    dust in the finest octave. Errors that both halves share stay in. A floor of point sources or
    of resampling error is not noise, but the aliasing of a shallow spectrum can pass for it.

Given maps
    Give both of Q and U, or neither, and only bands that the example has. A given pixel that is a
    whole number of the example's wide stays the mean of its fine ones. Other coarse maps are held
    up to 0.8 of the highest multipole that they resolve, with their pixel window divided out. Under
    a wider beam, the multipoles where its transfer function is over 0.5 are held. Finer maps are
    averaged first. Polarisation follows the level of a given I, and I that of a given Q and U. A
    model that is fitted already can hold polarisation in a later band only with that in its first.
    The reported loss includes that of the held maps, which cannot fall. Where large scales are
    held, the histograms' weight drops to 0.3 and the Minkowski functionals are not matched.

Whole skies
    `size`, `given` and `envelope` are for flat maps. Of an uneven flat example, skies get the
    texture alone, and a model of E and B gives Q and U. A model with no pixel size takes the
    sphere's, so its skies at two nsides differ in their spectra. A footprint that states no frame
    is taken to be in that of the skies. A sky takes about 70 bytes a pixel, and 40 more for each
    field of each band.

Templates
    I has one join, and Q and U another. With no stated beam, a join goes by the beam that the
    spectrum shows. Bands that a template lacks have the example's ratios to those that it has. P/I
    stays under 1.25 times the template's highest, and under 1.

The folder of an ensemble
    `manifest.json` (format 2) has the version, the example's hash, the settings, the seed, the
    grid, the sizes of the set and its blocks, and the batch size, thread count and kind of device.
    Later runs take those last from it, since they set the rounding. `block-00000016.h5` is an
    ordinary file of maps, which starts at realisation 16. A block is a whole number of batches and
    at least 8 realisations, or one sky. `.lock` and `.part-*` are the lock and unfinished files.

Running an ensemble again
    Blocks that are missing or damaged are made again, and two runs may share a folder. A set never
    shrinks below a size at which it was complete. Another version of dustgen goes on only if it
    repeats a stored batch to 15% of the maps' rms. With `overwrite` and the set's own seed and
    settings, its blocks are kept, so that shards do not replace each other's work. `dustgen.read`
    refuses a set that was never complete: `io.ensemble.read_ensemble(folder, partial=True)` reads
    up to its first gap.

Clusters
    A Dask worker computes one block on each of its threads, so give a GPU worker one thread. A
    script that passes `workers=` needs the guard `if __name__ == "__main__":`. With dask-jobqueue,
    give workers a `--lifetime` just under their walltime and longer than a block takes, call
    `cluster.adapt`, and pass `scheduler=cluster.scheduler_address`.

Limits
    10⁸ realisations, batches of 8192, 16,384 pixels a side, 100,000 iterations, 1024 workers and
    10⁶ shards.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dustgen.synthesis.cost import estimate_cost
    from dustgen.synthesis.denoising import denoise
    from dustgen.synthesis.ensemble import generate_ensemble
    from dustgen.synthesis.model import Model
    from dustgen.synthesis.settings import read_recipe

_HOMES = {
    "Model": "model",
    "denoise": "denoising",
    "estimate_cost": "cost",
    "generate_ensemble": "ensemble",
    "read_recipe": "settings",
}

__all__ = ["Model", "denoise", "estimate_cost", "generate_ensemble", "read_recipe"]


def __getattr__(name: str) -> Any:
    """Names load on first use, so that what needs one module does not import them all."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
