"""The likelihood of r from BB bandpowers in several bands."""

from dustgen.inference.likelihood.entry import constrain
from dustgen.inference.likelihood.result import Constraint
from dustgen.inference.likelihood.settings import PARAMETERS, LikelihoodSettings

__all__ = ["PARAMETERS", "Constraint", "LikelihoodSettings", "constrain"]
