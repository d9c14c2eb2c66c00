"""Statistics of flat maps.

They take tensors (..., y, x) on any device, or NumPy arrays. Masked and NaN pixels are left out;
the Fourier statistics, which cannot leave them out, refuse a masked array. Pixel `weights` and
bootstrap `draws` are described under `average`.
"""

from dustgen.stats.average import average
from dustgen.stats.bootstrap import bootstrap_weights
from dustgen.stats.classifier import classifier_test
from dustgen.stats.coupling import band_pass, bispectrum, correlation
from dustgen.stats.distributions import histogram, increments, joint_histogram, quantiles
from dustgen.stats.four_point import four_point_excess
from dustgen.stats.minkowski import minkowski_functionals
from dustgen.stats.polarised import (
    angle_between,
    angle_dispersion,
    polarisation_angle,
    polarisation_fraction,
)
from dustgen.stats.scales import resolved_scales
from dustgen.stats.spectra import power_spectra, ring_edges
from dustgen.stats.twins import gaussian_twins

__all__ = [
    "angle_between",
    "angle_dispersion",
    "average",
    "band_pass",
    "bispectrum",
    "bootstrap_weights",
    "classifier_test",
    "correlation",
    "four_point_excess",
    "gaussian_twins",
    "histogram",
    "increments",
    "joint_histogram",
    "minkowski_functionals",
    "polarisation_angle",
    "polarisation_fraction",
    "power_spectra",
    "quantiles",
    "resolved_scales",
    "ring_edges",
]
