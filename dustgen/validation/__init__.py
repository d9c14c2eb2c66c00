"""Realisations against their example: the comparisons, the verdict and the report.

Notes
-----
Rows
    Spectra are TT, EE, BB and log I in half octaves, with their slopes, and TE, TB and EB as
    correlation coefficients. Histograms are quantiles from 1% to 99%. Increments δ are judged by
    ⟨|δ|⟩ / ⟨√|δ|⟩², since their flatness hangs on a few pixels. Minkowski functionals lie between
    the 5th and 95th percentiles. The bispectrum has equilateral and squeezed triangles. P/I needs
    a positive I, or a stand-in named like NH, logNH, EBV or tau. The refit of a modified blackbody
    holds T at 20 K if there are two bands. Shapes are measured in the first and the last band.

The classifier
    A network of two convolutions is trained on half of the example and half of the first eight
    realisations, and scored on the other halves. It sees patches of 24² pixels of log I, Q/I and
    U/I, without their larger scales and at unit rms. Its limit comes to an AUC of about 0.85 at
    128², 0.72 at 256² and 0.66 at 512². `stats.classifier_test` with more `steps` is sharper.

The four-point test
    Two legs with wavelengths of 3.6 to 18 pixels are multiplied, as in a quadratic estimator of
    lensing, and the power of the product is measured at 27 to 135 pixels. The excess is that power
    over its mean for random phases. It is judged for log I, and for the E and B of Q/I and U/I.
    In I, Q and U themselves one bright core can raise it tenfold, so that figure is only printed.

Errors
    The bootstrap's weights have three cycles per side. They miss longer correlations, so σ is
    raised by a quarter, the shortfall found on the simulated cloud. For spectra, σ is at least that
    of a Gaussian field. Limits come from an F distribution that allows for correlated bins.
    Wavelengths over a quarter of the map are not judged. The caution on uneven maps is waived if
    the realisations are uneven too, and the classifier has judged them.

Edges, holes and scales
    These rules hold for synthesis too. A map is periodic if the step across each pair of opposite
    edges is under twice the steps just inside. Holes are filled smoothly so that filters do not
    ring, and each octave has weights that are 0 within a fifth of its wavelength from an edge or a
    hole. Resolved scales end at a wavelength of one beam, where the spectrum plunges onto a floor,
    or at the Nyquist limit of a coarser grid that the map was raised from.

Whole skies
    There are 14 stereographic tiles of 54°, or smaller ones on a small footprint, and those under
    30% valid are left out. Against a whole-sky example, σ is the larger of the tiles' bootstrap and
    a jackknife over tiles, in which a shared envelope cancels. Against a flat example, up to 64
    tiles have its pixel size and σ includes their scatter. The classifier and the curves of Q and
    U are then left out, since the example may have a direction. No noise is added to skies. The
    four-point test needs nside 128, and so does the classifier on a masked sky.
"""

from dustgen.validation.entry import validate
from dustgen.validation.report import Report
from dustgen.validation.verdict import Comparison, Row

__all__ = ["Comparison", "Report", "Row", "validate"]
