"""The parts of the likelihood that every sky of one survey shares."""

from functools import partial

import numpy as np

from dustgen.errors import DustgenError
from dustgen.inference.likelihood import calibration
from dustgen.inference.likelihood.covariance import Corrections, Covariance
from dustgen.inference.likelihood.data import Selection
from dustgen.inference.likelihood.mode_counts import simulated_counts
from dustgen.inference.likelihood.model import SpectrumModel, Values
from dustgen.inference.likelihood.noise import expected_noise, noise_level
from dustgen.inference.likelihood.posterior import Posterior, Priors
from dustgen.inference.likelihood.settings import SCATTER, LikelihoodSettings
from dustgen.stats.bandpowers import Bandpowers, Workspace


class Fitter:
    """The model and the errors of some bandpowers, under any `simulations` of the same survey."""

    def __init__(
        self, powers: Bandpowers, simulations: Bandpowers | None, settings: LikelihoodSettings
    ) -> None:
        self.selection = Selection.of(powers, settings.lmin, settings.lmax)
        if powers.splits == 1 and powers.noise_model is None:
            raise DustgenError(
                "the spectra hold noise of unknown power: measure them on splits, with --split"
            )
        if simulations is not None:
            calibration.check_simulations(simulations, powers)
        if not np.isfinite(powers["BB"]).all():
            raise DustgenError("some of the bandpowers are not finite: check the maps")
        self.model, self.priors = SpectrumModel(self.selection), Priors(settings.parameters())
        if self.model.tensors.size <= len(self.priors.names):
            raise DustgenError(
                f"{self.model.tensors.size} bandpowers are too few for {len(self.priors.names)} "
                "parameters: give more bands or bins, or hold some parameters with --fix"
            )
        self.selection.check_smoothing()

        purify = powers.provenance["purified"]
        workspace = Workspace(powers.geometry, powers.weights, self.selection.edges, purify)
        self.counts = simulated_counts(self.selection, workspace)
        self.expected_noise = expected_noise(self.selection, workspace)
        self.scatter = (
            SCATTER * (simulations is None) if settings.scatter is None else settings.scatter
        )
        self.corrections = Corrections()
        if simulations is not None:
            self.corrections = self._calibrated(simulations)

    def data(self, powers: Bandpowers) -> tuple[np.ndarray, np.ndarray]:
        """The mean of some realisations without its noise bias, and that noise, (bin, pair)."""
        vectors = self.selection.vectors
        measured = vectors(powers.noise("BB").mean(0)) if powers.splits > 1 else None
        noise = noise_level(self.selection, self.expected_noise, measured)
        return vectors(powers["BB"].mean(0)) - noise * (powers.splits == 1), noise

    def posterior(self, powers: Bandpowers) -> Posterior:
        """That of the mean of some realisations, with the errors of one."""
        data, noise = self.data(powers)
        covariance_at = partial(self.covariance, noise)
        return Posterior(data, self.model, self.priors, covariance_at, self.counts.modes[1])

    def covariance(
        self, noise: np.ndarray, signal: np.ndarray, values: Values | None
    ) -> Covariance:
        """That about a `signal`. Its `values`, if they are known, say which part is foreground."""
        splits, excess = self.selection.powers.splits, self.corrections.excess
        covariance = Covariance(signal, noise, splits, self.counts, self.corrections.factors)
        if values is None:
            return covariance
        along = [covariance.along(part) for part in self._foregrounds(values)]
        changes = [self.scatter * one for one in along]
        if excess is not None:
            changes += [
                root @ calibration.orthonormal(x) for root, x in zip(excess, along, strict=True)
            ]
        covariance.widen(np.vstack(changes))
        return covariance

    def _foregrounds(self, values: Values) -> list[np.ndarray]:
        """The bandpowers of dust and of synchrotron, and between them were they half correlated."""
        return [part[0] for part in self.model.foregrounds(values, np.array([0.5]))]

    def _calibrated(self, simulations: Bandpowers) -> Corrections:
        signal, noise = self.data(simulations)
        values = self.priors.values(self.posterior(simulations).best[None])
        spectra = self.selection.vectors(simulations["BB"])
        residuals, ell = spectra - spectra.mean(0), self.selection.ell
        gaussian = partial(Covariance, signal, noise, simulations.splits, self.counts)
        factors = calibration.variance_factors(residuals, gaussian(), ell)
        foregrounds = self._foregrounds(values)
        return calibration.corrections(residuals, gaussian(factors), factors, foregrounds, ell)
