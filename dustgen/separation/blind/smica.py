"""SMICA (Delabrouille, Cardoso & Patanchon 2003): the mixing that best fits the cross spectra."""

from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn.functional import pad

from dustgen.runtime import Progress
from dustgen.separation.blind.cross_spectra import spliced
from dustgen.separation.blind.fields import separate_fields
from dustgen.separation.blind.mixture import FieldMixture, SourceEstimate
from dustgen.separation.blind.sources import SourceSettings
from dustgen.separation.blind.sparsity import principal_mixing
from dustgen.separation.channels import Channels
from dustgen.separation.harmonic.fitting import maximise_likelihood
from dustgen.separation.harmonic.likelihood import SpectrumBins
from dustgen.separation.result import Separation

RING_MODES, RING_RATIO = 40, 1.15
"""A bin of the spectra has at least so many modes, and spans at least this ratio of wavenumbers."""


@dataclass(frozen=True)
class SmicaSettings(SourceSettings):
    """The options of `smica`, besides those that choose the sources.

    Parameters
    ----------
    beam
        The FWHM of the sources, in arcmin or with a unit. By default it is the widest band's.
    """

    task = "smica"

    beam: float | str | None = None


def smica(
    data: Channels, settings: SmicaSettings, *, seed: int, progress: Progress | None
) -> Separation:
    """SMICA, with the beam and each band's noise spectrum in the model and known spectra fixed."""
    wanted = settings.wanted(data)
    return separate_fields(data, wanted, _solve, settings.beam, extras=settings.sources is None)


def _solve(mixture: FieldMixture) -> SourceEstimate:
    sample = mixture.starlet_sample(mixture.scales(None))
    start = sample.level * principal_mixing(mixture, sample)
    start = start / start.norm(dim=0)
    known = mixture.known.shape[1]
    free_columns = start[:, known:]

    def law(x: Tensor) -> tuple[Tensor, Tensor]:
        """The parameters are changes of the free columns, under a unit Gaussian prior."""
        change = x.unflatten(-1, free_columns.shape)
        return start + pad(change, (known, 0)), x.square().sum(-1)

    mixing, converged = start, True
    if free_columns.numel():
        bins, scatter = _whitened_spectra(mixture)
        x = start.new_zeros(free_columns.numel())
        x, _, converged = maximise_likelihood(bins, scatter, law, x)
        mixing, _ = law(x)
    return mixture.least_squares(mixture.named(mixing, sample))._replace(converged=converged)


def _whitened_spectra(mixture: FieldMixture) -> tuple[SpectrumBins, Tensor]:
    """The bins, and the scatter of the bands once each is divided by the rms of its noise."""
    shells = mixture.shells
    edges = shells.ring_edges(RING_MODES, RING_RATIO)
    spectra, ring = spliced(mixture.resolutions, shells, edges)
    whitening = spectra.noise.rsqrt()
    transfer = spectra.beam.sqrt()[:, None] * whitening
    # Only the modes that stay independent under the window count.
    bins = SpectrumBins(replace(shells, modes=shells.modes * spectra.share), ring, transfer)
    scatter = spectra.scatter * whitening[:, None] * whitening[..., None]
    scatter = scatter * spectra.share[:, None, None]
    return bins, scatter[None]
