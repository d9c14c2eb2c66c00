"""Fits to photon counts, in which the background is profiled or modelled and never subtracted.

Models add with `+`, and their values are where a fit starts. A background that is given in counts
is Poisson, and one with `background_error` is Gaussian. A profiled background is never negative,
though 3ML lets the Gaussian one be. Bins with no background counts would bias a Poisson profile, so
`fit` merges them with their neighbours. As in 3ML, the AIC has the correction for small samples,
and it and the BIC count the bins before merging: compare them only between fits to the same bins.
"""

from dustgen.separation.counts.fitting import CountFit, fit, information_criteria
from dustgen.separation.counts.likelihood import poisson, profile_gaussian, profile_poisson
from dustgen.separation.counts.models import (
    RateModel,
    broken_power_law,
    function,
    gaussian_line,
    power_law,
    template,
)
from dustgen.separation.counts.spectrum import Spectrum, simulate

__all__ = [
    "CountFit",
    "RateModel",
    "Spectrum",
    "broken_power_law",
    "fit",
    "function",
    "gaussian_line",
    "information_criteria",
    "poisson",
    "power_law",
    "profile_gaussian",
    "profile_poisson",
    "simulate",
    "template",
]
