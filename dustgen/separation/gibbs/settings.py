"""The options of the Gibbs sampler."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike

from dustgen.errors import DustgenError, whole_number
from dustgen.separation.model_settings import SkyModelSettings

THINNINGS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
"""Unless `thin` is given, the chains are run to each of these in turn, until they agree."""
MOST_CHAINS, MOST_DRAWS, MOST_THIN, MOST_SWEEPS = 256, 100_000, 1000, 1_000_000

Frequencies = Sequence[float] | str | None


@dataclass(frozen=True)
class GibbsSettings(SkyModelSettings):
    """The options besides the sky model's, in which only spectral parameters can be held.

    Parameters
    ----------
    varying
        The spectral parameters that vary across the patch. By default they are the dust's, if the
        data show it.
    gains, shifts, offsets
        The frequencies at which each is free. By default, as many as the data constrain.
    ell_edges
        The multipoles that bound the bins of the CMB's spectrum.
    pixel_window
        Whether HEALPix maps carry their pixels' window, which is then taken out of that spectrum.
    chains, draws, thin
        Each chain keeps `draws` of its sweeps, one in every `thin`. By default that rises from 1
        until the chains converge, up to 32.
    """

    task = "gibbs"
    is_random = True

    varying: Sequence[str] | str | None = None
    gains: Frequencies = None
    shifts: Frequencies = None
    offsets: Frequencies = None
    ell_edges: ArrayLike | None = None
    pixel_window: bool = True
    chains: int = 4
    draws: int = 200
    thin: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep("chains", whole_number("chains", self.chains, 1, MOST_CHAINS))
        self._keep("draws", whole_number("draws", self.draws, 20, MOST_DRAWS))
        if self.thin is not None:
            self._keep("thin", whole_number("thin", self.thin, 1, MOST_THIN))
        sweeps = self.draws * (self.thin or 1)
        if sweeps > MOST_SWEEPS:
            raise DustgenError(
                f"draws × thin is {sweeps} sweeps of each chain: give at most {MOST_SWEEPS}"
            )

    @property
    def lengths(self) -> list[int]:
        """The numbers of sweeps after which the chains are tested for convergence."""
        lengths = [self.draws * thin for thin in ([self.thin] if self.thin else THINNINGS)]
        return [sweeps for sweeps in lengths if sweeps <= MOST_SWEEPS]
