"""Component separation: parametric, Gibbs and blind methods, and likelihoods for counts.

The options below are keywords of `dustgen.separate` and keys of a recipe. On the command line, give
them as `--set NAME=VALUE`.

Notes
-----
Options of the parametric fit
    - `components`: by default the CMB if a band is below 300 GHz, synchrotron if one is below
      80 GHz, and dust if one is above. In I, free-free and spinning dust join if six bands are
      below 80 GHz, and CO if a band sees its first line.
    - `fixed` holds a parameter at a number or a map, and `free` frees one.
    - `shared` gives spectral parameters one value in each of the `regions`: tiles of a side in
      pixels (on HEALPix, a power of 2), or a map of labels. Maps of labels and of spectral
      parameters may be on any grid. `by_scale=False` fits them by the plain χ² of pixels.
    - `bounds`: by default −4.5 to −1.5 for `synchrotron.beta`, ±0.5 for its curvature, 10 to
      70 GHz for `ame.peak`, 0.4 to 3 for `dust.beta` and 8 to 50 K for `dust.temperature`.
    - `priors` are Gaussian, as a mean and a width. `nu0` is the frequency of an amplitude.
    - `positive` (true) keeps foregrounds other than SZ positive in I.
    - `index_limit` is the range of β + ½ C ln(500 GHz / ν₀) if the curvature is free.
    - `posterior` samples each pixel's posterior, with the `prior` "jeffreys" or "flat".
    - `chains` (up to 64) each keep `draws` (up to 100,000, and 10⁶ in all). `keep_samples` returns
      those, and is the default for up to 256 pixels.

Options of the Gibbs sampler
    - `components`, `nu0`, `free`, `fixed`, `bounds` and `priors`, for spectral parameters only.
    - `varying`: spectral parameters that vary over the map, to first order. By default the dust's,
      if the data show that they vary and they have no prior.
    - `gains`, `shifts`, `offsets`: the frequencies at which each is free. [] holds them all.
    - `ell_edges`: the bins of the CMB's spectrum, by default 15% wide.
    - `pixel_window` (true): whether HEALPix maps carry their pixels' window.
    - `chains` (4) each keep `draws` (200), one for every `thin` sweeps. By default `thin` is
      raised until the chains agree, with every Gelman-Rubin R-hat below 1.01.

Options of the blind methods
    - `components`: the named sources. `ilc` keeps the CMB, and nulls any others at their laws.
    - `sources`: their number. By default there is one more for each further signal above the
      noise, as long as there are more bands than sources. The added ones are not returned.
    - `known`: the components whose spectra are held, by default those with no free parameter.
    - `spectra`: further known sources, as {name: one number per band} in the unit of the data.
    - `scales`: the number of starlet scales or needlets. For a flat `ilc` it is 0 by default.
    - `beam`: the FWHM of the sources, by default the widest band's. Not for `ilc` and `lgmca`.

Noise and beams
    `noise` changes the level alone, unless it is a map or a `Noise`. Maps whose beam is over 1.15
    times their instrument's count as smoothed, noise included, unless they are still as rough as
    white noise. Pixels are flagged up to 1.3 beams from an edge or a hole, where the widest beam
    saw sky that the other bands lack. On HEALPix, a bright map cannot be smoothed exactly by a
    kernel under two pixels wide. That error is measured on a mock sky, and added to those quoted.

Misfits
    A pixel whose χ² has a chance under 10⁻⁷ is flagged, and left out of the fit of shared
    parameters. `describes_data` is false if over 10% are, or if the median χ² is significantly
    over 1.5 times its expectation. A fit that is a hundred times worse is refused. The summary's
    `reduced chi2` is that median: well under 1, it means that the noise is overstated.

Best fits
    Errors come from the curvature, with no parameter counted as less certain than a uniform draw
    between its bounds. Shared parameters are fitted, in bins of scale, to the covariance
    C = A S Aᵀ + 1 of the bands over their noise, where A is the mixing matrix and the amplitudes'
    covariance S is fitted too. The plain χ² takes its place if there are over 256 regions, if they
    have under 100 pixels, if a parameter is fixed at a map, or if pixels have spectral parameters
    of their own. Sharing one parameter, while each pixel fits another that it cannot constrain,
    biases the shared one. Its error then includes that bias. Fitted offsets are in
    `parameters["offset"]`. A pixel with a bad band is fitted from the others, if there are enough.

Posteriors
    Each pixel learns a mixture of Student's t distributions for its spectral parameters, and its
    amplitudes are drawn from their truncated Gaussian. It has converged when every width is known
    to 2% and R-hat is below 1.01. The maps `rhat` and `ess` show that, and `samples` has the
    draws. Regions of up to 256 pixels with white noise are sampled together with their shared
    parameters. Elsewhere those are drawn from the Gaussian of their best fit.

The Gibbs sampler's anchors and priors
    The band most sensitive to the CMB keeps a gain of 1. Gains, then shifts, are freed while all
    stay measured to 1% and no spectral parameter's error doubles. One band for each amplitude map
    keeps zero offsets. ln g has a prior of 0.05 and a shift one of 2% of the frequency. Each
    foreground has a Gaussian prior whose spectrum is sampled too. The maps need no zero levels,
    but without them a varying parameter is fitted and not mapped. A model that the bands cannot
    constrain is refused before any sampling.

The Gibbs sampler's results
    Maps are posterior means at the finest beam. `samples` and `parameters` hold the spectral
    parameters, `gain`, `shift` (GHz), `monopole`, `gradient` (per degree) or `dipole`, and
    `cmb.TT`, `cmb.EE` and `cmb.BB` in µK_CMB². Beside I, the polarised names end as `gain.QU`.
    TE, TB and EB are not sampled. A hole of over about 3000 values makes a sweep far dearer.

The Gibbs sampler's approximations
    On a patch it is exact for white noise of any depth, and for even noise of any spectrum. Uneven
    1/f or smoothed noise is given its mean variance. On the sphere the bands are smoothed to the
    widest beam, and multiplied by a window that goes as 1 / rms. That is exact only on a whole sky
    of even depth, and a cut sky has no `cmb.BB`: give the CMB map to `bandpowers`.

What the blind methods return
    A fitted source takes the name of the component that it most resembles. The leak of other
    emission is measured by regression on the combinations of bands that lack the source, so
    emission with its very spectrum cannot be seen. Means that do not have the spectra of the
    fluctuations are removed as offsets. A pixel that is bad in any band is NaN. The residual of
    `ilc` is the foregrounds, and is not judged. On a flat map `smica` also uses the scales that
    only the sharper bands resolve, so under a wide beam it is several times more accurate.

The needlet ILC
    It starts from the weights of least noise at each multipole, and regresses the result on the
    combinations of bands that lack the CMB: over all multipoles, in bands 20% wide, and in cells
    of each needlet. Each step keeps only what is beyond chance correlation.
"""

from dustgen.separation.accuracy import error_volume, improvement, total_errors
from dustgen.separation.entry import METHODS, separate
from dustgen.separation.result import Separation

__all__ = ["METHODS", "Separation", "error_volume", "improvement", "separate", "total_errors"]
