"""Mock observations of the whole sky, or of a survey's footprint.

1. `foregrounds` gives the dust: the Galaxy's, a Gaussian field, or that of some maps.
2. `components` adds the CMB and the rest. Together they make an `emission.Emission`, of a_ℓm.
3. `observer` applies the beams and the pixel window, and lays the bands on the `pixels`.
4. `noise` is added there.

`entry.observe` sends flat dust maps to `dustgen.sky`, and everything else here.
"""

from dustgen.survey.entry import observe
from dustgen.survey.observer import SphereObserver

__all__ = ["SphereObserver", "observe"]
