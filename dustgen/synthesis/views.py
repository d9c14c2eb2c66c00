"""Maps derived from the channels, whose spectra and histograms are matched too."""

import torch
from torch import Tensor

from dustgen.maps.polarisation import qu_to_eb
from dustgen.synthesis.channels import Channels
from dustgen.wph.kernels import modulus

WEAK = 0.05
"""A share of the mean square of Q or U."""


class Views:
    """What users look at but the channels hide, standardised on the example (1, channel, y, x).

    In the first band: Q/I and U/I, which keep the angle smooth across filaments. In later bands: the stretched
    maps, of which the channels hold only steps. In the first and the last: stretched fields in their own unit, and P/I.
    Between those two: what of the last band's E and B is not proportional to the first's, and the turning of the angle.
    """

    def __init__(self, channels: Channels, example: Tensor, valid: Tensor) -> None:
        self.channels = channels
        self.ends = sorted({0, channels.bands - 1})
        self.stretched = [(b, f) for b in self.ends for f, s in enumerate(channels.stretches[b]) if s.kind != "linear"]
        self.stepped = [f for f in range(len(channels.fields)) if f not in channels.pair and channels.bands > 1]
        self.decorrelates = bool(channels.pair) and channels.bands > 1
        self.any = bool(self.stretched or self.stepped) or self.decorrelates
        if self.decorrelates and (stokes := channels.decode(channels.unmix(example))[1]) is not None:
            first, last = (part[..., valid] for part in self._modes(stokes))
            first, last = first - first.mean(-1, keepdim=True), last - last.mean(-1, keepdim=True)
            self.slope = float((first * last).sum() / first.square().sum().clamp_min(1e-30))
        if self.any:
            self.spread, self.mean = (v[..., None, None] for v in torch.std_mean(self._raw(example)[..., valid], -1))
            self.gain = torch.where(self.spread > 1e-5, 1 / self.spread, 0)

    def __call__(self, x: Tensor) -> Tensor:
        """The channels followed by their views."""
        return torch.cat([x, (self._raw(x) - self.mean) * self.gain], 1) if self.any else x

    def _raw(self, x: Tensor) -> Tensor:
        values = self.channels.unmix(x)
        maps, stokes = self.channels.decode(values)
        images, count = maps.flatten(1, 2).unbind(1), maps.shape[2]
        views = [images[band * count + field] for band, field in self.stretched]
        for field in self.stepped:
            views += values[:, 1:, field].unbind(1)
        if stokes is not None and self.channels.intensity is not None:
            for band in self.ends:
                polarised = modulus(torch.complex(*stokes[:, band].unbind(1)))
                views.append(polarised / images[band * count + self.channels.intensity])
            views += (stokes[:, 0] / images[self.channels.intensity][:, None]).unbind(1)
        if stokes is not None and self.decorrelates:
            first, last = self._modes(stokes)
            views += [*last.unbind(1), *(last - self.slope * first).unbind(1), _turning(stokes)]
        return torch.stack(views, 1)

    def _modes(self, stokes: Tensor) -> tuple[Tensor, ...]:
        """E and B (n, 2, y, x) in the first and in the last band."""
        return torch.stack(qu_to_eb(*stokes[:, :: self.channels.bands - 1].unbind(2)), 2).unbind(1)


def _turning(stokes: Tensor) -> Tensor:
    """The sine of twice the turn between the first and last band, damped where polarisation is too weak to tell."""
    (q0, u0), (q1, u1) = (band.unbind(1) for band in stokes[:, :: stokes.shape[1] - 1].unbind(1))
    return (q0 * u1 - u0 * q1) / ((q0 * q0 + u0 * u0 + WEAK) * (q1 * q1 + u1 * u1 + WEAK)).sqrt()
