"""FastICA (Hyvärinen 1999), by scikit-learn, on starlet details weighted by their noise."""

import warnings
from dataclasses import dataclass
from functools import partial

import torch

from dustgen.errors import DustgenError
from dustgen.runtime import Progress
from dustgen.separation.blind.fields import separate_fields
from dustgen.separation.blind.gmca import GmcaSettings
from dustgen.separation.blind.mixture import FieldMixture, SourceEstimate
from dustgen.separation.blind.sparsity import regressed
from dustgen.separation.channels import Channels
from dustgen.separation.result import Separation

ITERATIONS = 200


@dataclass(frozen=True)
class FasticaSettings(GmcaSettings):
    """The options of `fastica`, which are those of `gmca`."""

    task = "fastica"
    is_random = True


def fastica(
    data: Channels, settings: FasticaSettings, *, seed: int, progress: Progress | None
) -> Separation:
    """The most independent sources. Known spectra then replace the columns that are like them."""
    wanted = settings.wanted(data)
    solve = partial(_solve, scales=settings.scales, seed=seed)
    return separate_fields(data, wanted, solve, settings.beam, extras=settings.sources is None)


def _solve(mixture: FieldMixture, scales: int | None, seed: int) -> SourceEstimate:
    try:
        from sklearn.decomposition import FastICA
        from sklearn.exceptions import ConvergenceWarning
    except ImportError as error:
        raise DustgenError("fastica needs scikit-learn: pip install 'dustgen[ica]'") from error
    sample = mixture.starlet_sample(mixture.scales(scales))
    count = len(mixture.sources)
    rank = int(torch.linalg.matrix_rank(sample.values @ sample.values.T))
    if rank < count:
        raise DustgenError(
            f"the channels hold {rank} independent signals: fastica cannot find {count}"
        )
    ica = FastICA(count, max_iter=ITERATIONS, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        ica.fit(sample.values.T.cpu().numpy())
    mixing = mixture.named(sample.level * sample.values.new_tensor(ica.mixing_), sample)

    # Once known spectra have replaced columns, this makes the sources uncorrelated again.
    mixing = sample.level * regressed(sample.values, mixing / sample.level, mixture.free)
    mixing = mixture.named(mixture.refitted(mixing, mixture.free), sample)
    return mixture.least_squares(mixing)._replace(converged=ica.n_iter_ < ITERATIONS)
