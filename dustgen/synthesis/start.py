"""Where a descent starts: channels (stream, channel, y, x), one for each random stream."""

from collections.abc import Sequence
from functools import cached_property

from torch import Generator, Tensor
from torch.fft import rfft2

from dustgen.maps.fourier import irfft2
from dustgen.maps.rings import Rings
from dustgen.runtime import white_noise
from dustgen.stats.level_sets import bin_values, transport
from dustgen.synthesis.covariance import MatrixFilter, octave_edges
from dustgen.synthesis.setup import Setup
from dustgen.synthesis.texture import Modulator, Texture
from dustgen.wph.harmonics import squared_modulus
from dustgen.wph.wavelets import Shape


class ColouredStart:
    """The default model's start: white noise through `root`, the examples' C(k)^½.

    Texture and skewness are put into the white noise before it is coloured, so the channels keep
    to the resolved scales, and stay near the examples' covariance. `histograms` are each
    realisation's targets, (stream, channel, bin).
    """

    def __init__(self, setup: Setup, texture: Texture, shape: Shape) -> None:
        self.setup, self.texture, self.shape = setup, texture, shape
        self.device = setup.transform.device
        self.root = MatrixFilter(setup.covariance.root(shape, setup.count))
        edges = octave_edges(setup.binning.side, setup.binning.rings_per_octave)
        self.rings = Rings(shape, edges, self.device)

    def gaussian(self, streams: Sequence[Generator], histograms: Tensor) -> Tensor:
        """Gaussian channels with the means of the histograms."""
        return self._coloured(self._white(streams), histograms)

    def textured(self, streams: Sequence[Generator], histograms: Tensor) -> Tensor:
        """Channels with the examples' texture, and nearly the histograms."""
        white = self._levelled(self._modulator(self._white(streams), streams))
        # The change of each pixel that would give the histograms is whitened, and added.
        moves = transport(self._coloured(white, histograms), histograms)
        white = self._levelled(white + rfft2(moves, norm="ortho") * self._whitening)
        return self._coloured(white, histograms)

    @cached_property
    def _modulator(self) -> Modulator:
        return Modulator(self.texture, self.setup.scales, self.shape)

    @cached_property
    def _whitening(self) -> Tensor:
        return self.setup.covariance.whitening(self.shape, self.setup.count)

    def _white(self, streams: Sequence[Generator]) -> Tensor:
        noise = white_noise(streams, self.setup.count, self.shape, self.device)
        return self._levelled(rfft2(noise, norm="ortho"))

    def _levelled(self, white: Tensor) -> Tensor:
        """Modes with unit power in every ring, and no mean."""
        power = self.rings.mean(squared_modulus(white)).clamp_min(1e-12)
        return white * self.rings.spread(power.rsqrt() * (self.rings.k > 0))

    def _coloured(self, white: Tensor, histograms: Tensor) -> Tensor:
        means = histograms @ bin_values(self.device)
        return irfft2(self.root(white), s=self.shape, norm="ortho") + means[..., None, None]


def published_start(
    setup: Setup, periodogram: Tensor | None, shape: Shape, streams: Sequence[Generator]
) -> Tensor:
    """The paper's start: independent Gaussian channels, each with the example's Fourier amplitudes.

    Where those are missing or belong to another size, the smooth spectrum stands in.
    """
    amplitude = periodogram
    if amplitude is None or shape != setup.shape:
        covariance = setup.covariance
        amplitude = covariance.amplitude(shape)[: setup.count] * covariance.window(shape)
        amplitude[:, 0, 0] = 0
    noise = white_noise(streams, setup.count, shape, amplitude.device)
    return irfft2(rfft2(noise) * amplitude, s=shape)
