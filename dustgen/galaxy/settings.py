"""The physical parameters of the Galaxy."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from dustgen.errors import DustgenError, whole_number
from dustgen.maps import Maps
from dustgen.settings import Settings
from dustgen.synthesis.settings import MOST_ITERATIONS


class Parameter(NamedTuple):
    """One parameter of `Galaxy`.

    Attributes
    ----------
    default
        Planck's value, where it has measured one.
    plausible
        The range that suits a prior, and over which the parameter is validated.
    limits
        Values outside these are refused.
    meaning
        In one line.
    """

    default: float
    plausible: tuple[float, float]
    limits: tuple[float, float]
    meaning: str

    def checked(self, name: str, value: Any) -> float:
        """A `value` that is a number within the limits. A refusal calls it `name`."""
        low, high = self.limits
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not is_number or not low <= value <= high:
            raise DustgenError(
                f"{name} is {value!r:.60}: give a number from {low:g} to {high:g} "
                f"({self.meaning}; the default is {self.default:g})"
            )
        return float(value)


PARAMETERS = {
    "amplitude": Parameter(1.0, (0.7, 1.3), (1e-3, 1e3), "factor on I, Q and U; 1 is Planck's"),
    "slope": Parameter(-2.42, (-2.7, -2.2), (-3.0, -2.0), "d ln C_ℓ / d ln ℓ of EE and BB"),
    "bb_ee": Parameter(0.54, (0.4, 0.7), (0.3, 1.2), "BB / EE, at fixed EE"),
    "te": Parameter(0.36, (0.2, 0.5), (0.0, 0.6), "TE / √(TT EE)"),
    "tb": Parameter(0.05, (-0.05, 0.15), (-0.3, 0.3), "TB / √(TT BB)"),
    "beta": Parameter(1.53, (1.4, 1.7), (0.5, 3.0), "mean spectral index"),
    "temperature": Parameter(19.6, (16.0, 24.0), (8.0, 50.0), "mean temperature, in K"),
    "beta_variation": Parameter(0.04, (0.0, 0.1), (0.0, 0.3), "rms of β over the sky"),
    "temperature_variation": Parameter(1.5, (0.0, 3.0), (0.0, 4.0), "rms of T over the sky, in K"),
    "decorrelation": Parameter(
        0.002, (0.0, 0.009), (0.0, 0.03), "1 − the BB correlation of 217 and 353 GHz"
    ),
    "non_gaussianity": Parameter(
        1.0, (0.0, 2.0), (0.0, 3.0), "strength of filaments and clumps; 0 is the Gaussian twin"
    ),
}
"""They are defined on the cleanest 60% of the sky, and spectra over ℓ = 80 to 400."""
LARGE_SCALES = ("planck", "drawn")


@dataclass(frozen=True)
class GalaxySettings(Settings):
    """The settings of `Galaxy`, which describes them."""

    task = "the Galaxy"

    amplitude: float = PARAMETERS["amplitude"].default
    slope: float = PARAMETERS["slope"].default
    bb_ee: float = PARAMETERS["bb_ee"].default
    te: float = PARAMETERS["te"].default
    tb: float = PARAMETERS["tb"].default
    beta: float = PARAMETERS["beta"].default
    temperature: float = PARAMETERS["temperature"].default
    beta_variation: float = PARAMETERS["beta_variation"].default
    temperature_variation: float = PARAMETERS["temperature_variation"].default
    decorrelation: float = PARAMETERS["decorrelation"].default
    non_gaussianity: float = PARAMETERS["non_gaussianity"].default
    large_scales: str = "planck"
    template: Any = None
    iterations: int | None = None

    def __post_init__(self) -> None:
        for name, parameter in PARAMETERS.items():
            self._keep(name, parameter.checked(name, getattr(self, name)))
        if not isinstance(self.large_scales, str) or self.large_scales not in LARGE_SCALES:
            raise DustgenError(
                f"large_scales is {self.large_scales!r:.60}: give planck or drawn, or give a sky "
                "of your own as the template"
            )
        if self.iterations is not None:
            count = whole_number("iterations", self.iterations, 0, MOST_ITERATIONS)
            self._keep("iterations", count)

    def facts(self) -> list[tuple[str, str]]:
        """Each setting's name, and its value with what that means."""
        rows = []
        for name, value in self.to_record().items():
            if name in PARAMETERS:
                default, meaning = PARAMETERS[name].default, PARAMETERS[name].meaning
                changed = "" if value == default else f", in place of {default:g}"
                rows.append((name, f"{value:g}{changed}  ({meaning})"))
            elif value is not None:
                rows.append((name, str(value)))
        return rows

    def to_record(self) -> dict[str, Any]:
        """The settings as JSON holds them. A template in memory is named by its hash."""
        record = super().to_record()
        if isinstance(self.template, Maps):
            record["template"] = f"map {self.template.digest()[:16]}"
        elif self.template is not None:
            record["template"] = str(self.template)
        return record
