"""Wavelet phase harmonic statistics: tensors in, tensors out."""

from dustgen.wph.labelled import Coefficients, coefficients
from dustgen.wph.labels import Label

__all__ = ["Coefficients", "Label", "coefficients"]
