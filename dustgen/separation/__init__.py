"""Component separation: parametric, Gibbs and blind methods, and likelihoods for counts."""

from dustgen.separation.accuracy import error_volume, improvement, total_errors
from dustgen.separation.entry import METHODS, separate
from dustgen.separation.result import Separation

__all__ = ["METHODS", "Separation", "error_volume", "improvement", "separate", "total_errors"]
