"""The statistics that a model can match. Each is a subclass of `Statistic` in a file of its own."""

from collections.abc import Mapping

from dustgen.synthesis.statistics.base import Named, Statistic
from dustgen.synthesis.statistics.coherence import Coherence
from dustgen.synthesis.statistics.histogram import Histograms
from dustgen.synthesis.statistics.local_power import LocalPower
from dustgen.synthesis.statistics.minkowski import MinkowskiFunctionals
from dustgen.synthesis.statistics.patterns import Patterns
from dustgen.synthesis.statistics.phase_harmonics import PhaseHarmonics, WaveletPower
from dustgen.synthesis.statistics.scattering import ScatteringCovariances
from dustgen.synthesis.statistics.spectrum import PowerSpectra

MODELS: dict[str, tuple[type[Statistic], ...]] = {
    # The wavelets come last, so that no other work needs memory while their fields are held.
    "default": (
        MinkowskiFunctionals,
        Histograms,
        PowerSpectra,
        LocalPower,
        Coherence,
        Patterns,
        ScatteringCovariances,
    ),
    "paper": (PhaseHarmonics,),
    "gaussian": (WaveletPower,),
}
"""The statistics of each model."""
OPTIONAL = ("patterns", "coherence", "local_power")
"""Statistics that are neither fitted nor measured if their `emphasis` is 0."""


def is_measured(name: str, emphasis: Mapping[str, float] | None) -> bool:
    """Whether a statistic has a part in a model with some `emphasis`."""
    return name not in OPTIONAL or (emphasis or {}).get(name) != 0


__all__ = ["MODELS", "OPTIONAL", "Named", "Statistic", "is_measured"]
