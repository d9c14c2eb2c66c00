"""The fields of a nominal survey, as an instrument file states them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dustgen.errors import DustgenError


@dataclass(frozen=True)
class SurveyField:
    """A rectangle in right ascension and declination, with soft edges. Angles are in degrees.

    Attributes
    ----------
    ra, dec
        Its centre.
    width, height
        Its extent in each, between the points where the hits have fallen to half.
    edge
        In each, the distance over which they fall from full to nothing.
    hits
        In its middle. With 1, the noise there has the instrument's stated depth.
    """

    ra: float
    dec: float
    width: float
    height: float
    edge: tuple[float, float] = (10.0, 10.0)
    hits: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "edge", tuple(np.broadcast_to(self.edge, 2).tolist()))
        sizes = np.array([self.width, self.height, *self.edge, self.hits])
        if not (np.isfinite([self.ra, *sizes]).all() and abs(self.dec) <= 90 and sizes.min() > 0):
            raise DustgenError(f"a survey has {self}: give degrees, with positive sizes and hits")

    def hits_at(self, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
        """Its hits at some positions."""
        along_ra = _profile((ra - self.ra + 180) % 360 - 180, self.width, self.edge[0])
        return self.hits * along_ra * _profile(dec - self.dec, self.height, self.edge[1])


def survey_fields(given: Any) -> tuple[SurveyField, ...]:
    """Fields from a list of them, or of their tables."""
    try:
        return tuple(one if isinstance(one, SurveyField) else SurveyField(**one) for one in given)
    except DustgenError:
        raise
    except (TypeError, ValueError):
        raise DustgenError(
            f"the survey is {given!r:.80}: give a list of tables with ra, dec, width and "
            "height, and optionally edge and hits"
        ) from None


def _profile(offset: np.ndarray, width: float, edge: float) -> np.ndarray:
    """1 in the middle and ½ at ± width / 2, where it falls as cos² over an `edge`."""
    return np.cos(np.pi / 2 * ((abs(offset) - width / 2) / edge + 0.5).clip(0, 1)) ** 2
