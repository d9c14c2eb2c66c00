"""The public scattering covariances, against their formulas and against known fields."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from torch.fft import fft2, fftfreq, ifft2

from dustgen import DustgenError
from dustgen.wph import coefficients, scattering


def gaussian(*shape, slope=-3.0, seed=0):
    """Maps of unit variance whose power spectrum is k**slope."""
    k = np.hypot(np.fft.fftfreq(shape[-2])[:, None], np.fft.fftfreq(shape[-1]))
    k[0, 0] = np.inf
    white = np.fft.fft2(np.random.default_rng(seed).normal(size=shape))
    maps = np.fft.ifft2(white * k ** (slope / 2 - 1e-9)).real
    return torch.tensor(maps / maps.std())


def bump(k, j):
    u = k * 2**j / (0.85 * math.pi) - 1
    return torch.where(u.abs() < 1, torch.exp(-(u**2) / (1 - u**2)), 0)


def from_the_formulas(x, labels, L, w):
    """Each value as `ScatteringLabel` defines it, from maps (channel, y, x), and its size."""
    ky, kx = (2 * math.pi * fftfreq(n, dtype=x.dtype) for n in x.shape[1:])
    ky, kx = torch.meshgrid(ky, kx, indexing="ij")
    angle = torch.atan2(ky, kx)
    below_nyquist = torch.maximum(ky.abs(), kx.abs()) < math.pi - 1e-9
    gain = 2 ** (L - 1) * math.factorial(L - 1) / (1.29 * math.sqrt(L * math.factorial(2 * L - 2)))
    w = w / w.mean()

    @cache
    def modulus(c, j, t):
        psi = 0
        for y in (ky - 2 * math.pi, ky, ky + 2 * math.pi):
            for z in (kx - 2 * math.pi, kx, kx + 2 * math.pi):
                cosine = torch.cos(torch.atan2(y, z) - t * math.pi / L).clamp_min(0)
                psi = psi + gain * bump(torch.hypot(y, z), j) * cosine ** (L - 1)
        return ifft2(fft2(x[c]) * psi).abs()

    @cache
    def field(j, c, octave, t):
        phi = bump(torch.hypot(ky, kx), j) * below_nyquist
        if octave == j:
            phi = phi * torch.cos(angle - t * math.pi / L) ** (2 * L - 2)
            return ifft2(fft2(x[c]) * phi).real * w.sqrt()
        m = modulus(c, octave, t)
        return ifft2(fft2((m - (w * m).mean()) * w.sqrt()) * phi).real

    values, sizes = [], []
    for kind, j, c1, j1, t1, c2, j2, t2, sector in labels:
        a, b = field(j, c1, j1, t1), field(j, c2, j2, t2)
        size = (a.square().mean() * b.square().mean()).sqrt()
        if kind == "mean":
            value = size = (w * modulus(c1, j, t1)).mean()
        elif kind == "power":
            value = size = (w * modulus(c1, j, t1) ** 2).mean()
        elif kind == "fourth":
            value = size = (w * modulus(c1, j, t1) ** 4).mean().sqrt()
        elif kind == "sectors":
            window = torch.cos(angle - sector * math.pi / 8) ** 32
            value = (fft2(a, norm="forward").abs() ** 2 * window).sum()
        else:
            value = (a * b).mean()
        values.append(value)
        sizes.append(size)
    return torch.stack(values), torch.stack(sizes).detach()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("shape", "L", "slope"), [((32, 32), 4, 0), ((23, 37), 3, -3), ((40, 17), 2, -5)]
)
def test_values_and_gradients_are_those_of_the_formulas(shape, L, slope, weighted):
    x = gaussian(2, *shape, slope=slope).exp().requires_grad_()
    weights = gaussian(*shape, seed=1).clamp_min(0) if weighted else torch.ones(shape)
    options = {"L": L, "weights": weights if weighted else None, "channels": True}
    found = scattering(x, **options)
    expected, sizes = from_the_formulas(x, found.labels, L, weights)
    assert len(set(found.labels)) == len(found.labels)
    assert ((found.values - expected).abs() < 1e-4 * sizes).all()

    single = scattering(x.float(), **options).values
    assert single.dtype == torch.float32
    assert ((single - found.values).abs() < 1e-4 * sizes).all()

    push = torch.tensor(np.random.default_rng(2).normal(size=len(sizes))) / sizes
    fast, plain = (torch.autograd.grad(values, x, push)[0] for values in (found.values, expected))
    assert (fast - plain).norm() < 1e-3 * plain.norm()


@pytest.mark.parametrize("shape", [(32, 32), (33, 46)])
def test_shifts_and_offsets_change_nothing_and_units_scale(shape):
    x = gaussian(*shape).exp()
    found = scattering(x)
    torch.testing.assert_close(scattering(x.roll((3, 7), (0, 1)) + 100).values, found.values)
    torch.testing.assert_close(scattering(x, weights=np.full(shape, 1e50)).values, found.values)
    power = torch.tensor([1.0 if label.kind == "mean" else 2.0 for label in found.labels]).double()
    for unit in (1e-22, 1e-6, 1e21):
        scaled = scattering((x * unit).float()).values / unit**power
        torch.testing.assert_close(scaled, found.values, rtol=1e-3, atol=1e-6)


def test_a_quarter_turn_permutes_the_directions():
    x = gaussian(32, 32, slope=-1).exp()
    kinds = ["mean", "fourth", "linear", "skew", "moduli"]
    found, turned = (scattering(maps).select(kind=kinds) for maps in (x, x.rot90()))
    values = dict(zip(found.labels, found.values, strict=True))
    for label, value in zip(turned.labels, turned.values, strict=True):
        label = label._replace(t1=(label.t1 + 2) % 4, t2=(label.t2 + 2) % 4)
        if label not in values:
            label = label._replace(t1=label.t2, t2=label.t1)
        assert value.item() == pytest.approx(values[label].item(), rel=1e-6)


def test_batches_channels_and_pairs_agree():
    x = gaussian(3, 2, 20, 24).exp() * torch.tensor([1, 1e3])[:, None, None]
    batch, joint = scattering(x), scattering(x, channels=True)
    assert batch.values.shape == (3, 2, len(batch.labels))
    torch.testing.assert_close(batch.values[2, 1], scattering(x[2, 1].numpy()).values)
    torch.testing.assert_close(joint.select(c1=1, c2=1).values, batch.values[:, 1])
    torch.testing.assert_close(scattering(x[:, 0] + 1j * x[:, 1]).values, joint.values)

    cross = scattering(x[:, 0], x[:, 1])
    between = [label.c1 != label.c2 for label in joint.labels]
    torch.testing.assert_close(cross.values, joint.values[:, between])


def test_power_is_the_wph_moment():
    x = gaussian(32, 40).exp()
    expected = coefficients(x).select(kind="S11", n=0).values.real
    torch.testing.assert_close(
        scattering(x).select(kind="power").values, expected, rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("weights", [None, gaussian(9, 12).clamp_min(0)])
def test_gradcheck(weights):
    def measure(x):
        return scattering(x, J=3, L=2, weights=weights, channels=True).values

    x = gaussian(2, 9, 12).requires_grad_()
    assert torch.autograd.gradcheck(measure, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(measure, x, fast_mode=True)


def test_gaussian_and_lognormal_fields():
    def ratios(x):
        found = scattering(x, J=3)
        mean, power, fourth = (
            found.select(kind=kind).values.mean(0) for kind in ("mean", "power", "fourth")
        )
        skew = found.select(kind="skew").values
        return mean**2 / power, fourth**2 / power**2, skew.mean(0) / skew.std(0)

    # The modulus of a complex Gaussian has Rayleigh's distribution, and is blind to the sign.
    x = gaussian(48, 128, 128)
    sparsity, flatness, skew = ratios(x)
    assert np.allclose(sparsity[4:], math.pi / 4, rtol=0.01)
    assert np.allclose(flatness[4:], 2, rtol=0.03)
    assert skew.abs().max() < 0.4

    # A lognormal field is intermittent, and has more small-scale power where it is bright.
    sparsity, flatness, skew = ratios((x / 2).exp())
    assert sparsity.max() < 0.75 and flatness.min() > 2.4 and skew.min() > 0.8


def test_blank_maps_have_finite_gradients():
    x = torch.zeros(2, 16, 16)
    x[0, 4:6, 4:6] = 1
    x.requires_grad_()
    scattering(x, channels=True).values.sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: scattering(x, J=4), "largest J allowed is 3"),
        (lambda x: scattering(x, J=2.5), "whole number"),
        (lambda x: scattering(x, channels=True), "channel, y, x"),
        (lambda x: scattering(x.expand(500, 16, 16), channels=True), "fewer channels"),
        (lambda x: scattering(x.log()), "NaN"),
        (lambda x: scattering(x).select(octave=1), "use kind, j, c1"),
        (lambda x: scattering(x).select(kind="S1"), "kind can be .*'skew'"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(DustgenError, match=message):
        call(gaussian(16, 16))
