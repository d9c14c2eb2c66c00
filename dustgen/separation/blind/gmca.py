"""Generalised morphological component analysis (Bobin et al. 2007): sources that are sparse."""

from dataclasses import dataclass

from dustgen.runtime import Progress
from dustgen.separation.blind.fields import separate_fields
from dustgen.separation.blind.mixture import FieldMixture, SourceEstimate
from dustgen.separation.blind.sources import SourceSettings
from dustgen.separation.blind.sparsity import sparsest_mixing
from dustgen.separation.channels import Channels
from dustgen.separation.result import Separation


@dataclass(frozen=True)
class GmcaSettings(SourceSettings):
    """The options of `gmca`, besides those that choose the sources.

    Parameters
    ----------
    scales
        The number of starlet scales.
    beam
        The FWHM of the sources, in arcmin or with a unit. By default it is the widest band's.
    """

    task = "gmca"

    scales: int | None = None
    beam: float | str | None = None


def gmca(
    data: Channels, settings: GmcaSettings, *, seed: int, progress: Progress | None
) -> Separation:
    """GMCA on starlets, with the known spectra held fixed."""

    def solve(mixture: FieldMixture) -> SourceEstimate:
        return mixture.least_squares(sparsest_mixing(mixture, mixture.scales(settings.scales)))

    wanted = settings.wanted(data)
    return separate_fields(data, wanted, solve, settings.beam, extras=settings.sources is None)
