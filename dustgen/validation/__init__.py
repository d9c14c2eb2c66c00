"""Realisations against their example: comparisons, the modified-blackbody refit, the verdict and the report."""

from dustgen.validation.entry import validate
from dustgen.validation.report import Report
from dustgen.validation.verdict import Comparison, Row

__all__ = ["Comparison", "Report", "Row", "validate"]
