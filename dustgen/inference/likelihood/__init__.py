"""The likelihood of r from BB bandpowers in several bands.

Pure pseudo-C_ℓ spectra are far from optimal for the reionisation peak, at ℓ < 10. Beside a SACC
file `bb.fits`, which holds C_ℓ, lie `bb_noise.fits` and `bb_fiducial.fits`: BBPower's other inputs.
"""

from dustgen.inference.likelihood.entry import constrain
from dustgen.inference.likelihood.result import Constraint
from dustgen.inference.likelihood.settings import PARAMETERS, LikelihoodSettings

__all__ = ["PARAMETERS", "Constraint", "LikelihoodSettings", "constrain"]
