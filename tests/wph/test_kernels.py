"""Every kernel with a hand-written gradient, against a plain torch form that autograd follows."""

import pytest
import torch
from torch.autograd import Function
from torch.fft import fftfreq, ifft2, rfft2
from torch.nn.functional import conv2d, pad

from dustgen.wph import bands, harmonics, operation, responses, sums, transforms

CPU = torch.device("cpu")
STREAM = torch.Generator().manual_seed(0)


def real(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=STREAM)


def wavy(*shape):
    return torch.complex(real(*shape), real(*shape))


def resized(spectrum, box, half=False):
    """Each frequency of the result takes the mode of that frequency, by matrices of 0 and 1."""

    def matrix(new, old):
        cycles = [fftfreq(n, 1 / n).round() for n in (new, old)]
        return (cycles[0][:, None] == cycles[1]).to(spectrum.dtype)

    rows, columns = spectrum.shape[-2:]
    along_x = torch.eye(box[1] // 2 + 1, columns) if half else matrix(box[1], columns)
    return matrix(box[0], rows) @ spectrum @ along_x.T.to(spectrum.dtype)


def response_case(n, height, width):
    filters = real(4, 2, 3, 3)

    def plain(maps):
        a = conv2d(pad(maps, (1, 1, 1, 1), mode="circular"), filters).flatten(2)
        b = a / (a.square().mean(1, keepdim=True) + responses.QUIET).sqrt()
        return b.abs().mean(2), b.abs() @ torch.cat([b.abs(), b], 1).mT / (height * width)

    return lambda x: responses.response_moments(x, filters), plain, [real(n, 2, height, width)]


def resize_case(shape, box, half=False):
    return (
        lambda z: transforms.resize(z, box, half=half),
        lambda z: resized(z, box, half),
        [wavy(2, *shape)],
    )


def disc_case(shape):
    modes = bands.nested_discs(shape, range(1, 2), CPU)[0]
    return (
        bands.DiscTransform(modes, shape),
        lambda x: torch.view_as_real(rfft2(x)[:, modes.y, modes.x]).flatten(-2),
        [real(2, *shape)],
    )


def band_case(places):
    directions, band, sectors = real(3, places), real(2, 1, 6), real(6, 5)

    def plain(linear, moduli):
        padded = moduli * band @ torch.eye(6, places, dtype=moduli.dtype)
        rows = torch.cat([(linear * directions)[:, :, None], padded], 2)
        return rows, (moduli * band) ** 2 @ sectors

    return (
        lambda linear, moduli: bands.band_rows(linear, directions, moduli, band, sectors),
        plain,
        [real(2, 2, 1, places), real(2, 2, 2, 3, 6)],
    )


def convolution_case(spectra):
    filters = real(3, 6, 7) + 0j
    return (
        lambda z: transforms.convolve(z, filters),
        lambda z: ifft2(z * filters) * 42,
        [wavy(2, spectra, 6, 7)],
    )


def shifted_case(*inputs):
    along_y, along_x = real(3, 6), wavy(7, 4)
    return (
        lambda *z: sums.shifted_sums(z[0], z[-1], along_y, along_x),
        lambda *z: (along_y + 0j) @ (z[0] * z[-1].conj()) @ along_x,
        inputs,
    )


def plain_dot(a, b):
    return (a * b.conj()).sum((-2, -1))


def plain_norms(z):
    return z.abs(), torch.stack([z.abs().pow(p).mean((-2, -1)) for p in (1, 2, 4)], -1)


def plain_harmonics(z):
    return z.abs(), *(torch.polar(z.abs(), p * z.angle()) for p in (2, 4, 8, 16))


CASES = {
    "modulus": (harmonics.modulus, torch.abs, [wavy(2, 5, 6)]),
    "squared modulus": (harmonics.squared_modulus, lambda z: z.abs() ** 2, [wavy(2, 5, 6)]),
    "norms": (harmonics.modulus_norms, plain_norms, [wavy(2, 5, 6)]),
    "harmonics": (lambda z: tuple(harmonics.harmonics(z, 4)), plain_harmonics, [wavy(2, 5, 6)]),
    "half plane, even": (transforms.half_transform, rfft2, [real(2, 6, 8)]),
    "half plane, odd": (transforms.half_transform, rfft2, [real(2, 5, 7)]),
    "crop, even": resize_case((12, 9), (4, 6)),
    "crop, odd": resize_case((12, 9), (5, 3)),
    "pad and crop": resize_case((5, 8), (12, 6)),
    "crop a half plane": resize_case((12, 7), (6, 6), half=True),
    "convolve one spectrum": convolution_case(1),
    "convolve a spectrum each": convolution_case(3),
    "disc, even": disc_case((12, 12)),
    "disc, odd": disc_case((11, 15)),
    "band rows": band_case(6),
    "longer band rows": band_case(10),
    "shifts of one field": shifted_case(wavy(2, 6, 7)),
    "shifts of two fields": shifted_case(wavy(2, 6, 7), wavy(2, 6, 7)),
    "shifts of a stack, first": shifted_case(wavy(3, 2, 6, 7), wavy(1, 2, 6, 7)),
    "shifts of a stack, second": shifted_case(wavy(1, 2, 6, 7), wavy(3, 2, 6, 7)),
    "dot": (sums.dot, plain_dot, [wavy(2, 5, 6), wavy(2, 5, 6)]),
    "all dots": (
        sums.all_dots,
        lambda a, b: plain_dot(a[:, :, None], b[:, None]),
        [wavy(2, 3, 5, 6), wavy(2, 4, 5, 6)],
    ),
    "responses, in one strip": response_case(2, 7, 6),
    "responses, in three": response_case(1, 9, 2100),
    "gram": (sums.gram, lambda rows: rows @ rows.mT, [real(2, 3, 9)]),
    "fork": (
        lambda a, b: operation.with_all_derivatives(sums.dot, a, b),
        plain_dot,
        [wavy(2, 5, 6), wavy(2, 5, 6)],
    ),
}


def outputs(function, inputs):
    results = function(*inputs)
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("way", ["adjoint", "plain"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, way):
    kernel, formula, inputs = CASES[case]
    leaves = [x.clone().requires_grad_() for x in inputs]
    expected = outputs(formula, leaves)

    token = operation.PLAIN.set(way == "plain")
    try:
        without_gradients = outputs(kernel, inputs)
        found = outputs(kernel, leaves)
    finally:
        operation.PLAIN.reset(token)

    pushes = [wavy(*x.shape) if x.is_complex() else real(*x.shape) for x in expected]
    found_gradients = torch.autograd.grad(found, leaves, pushes)
    expected_gradients = torch.autograd.grad(expected, leaves, pushes)
    torch.testing.assert_close(
        [without_gradients, found, found_gradients],
        [expected, expected, expected_gradients],
        rtol=1e-10,
        atol=1e-10,
    )


def test_every_kernel_has_a_case():
    tested = set()
    for kernel, _, inputs in CASES.values():
        result = outputs(kernel, [x.clone().requires_grad_() for x in inputs])[0]
        tested.add(result.grad_fn.name().removesuffix("Backward"))
    kernels = {*Function.__subclasses__(), *operation.Operation.__subclasses__()}
    ours = {kind.__name__ for kind in kernels if kind.__module__.startswith("dustgen.wph")}
    assert ours - {"Operation"} == tested


def test_rough_gradients_have_two_digits_and_leave_values_exact(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    maps, filters = real(1, 2, 20, 24).float().requires_grad_(), real(6, 2, 3, 3).float()
    weights = real(6, 12).float()

    def value_and_gradient():
        products = responses.response_moments(maps, filters)[1]
        return products, torch.autograd.grad((products * weights).sum(), maps)[0]

    value, gradient = value_and_gradient()
    with operation.rough_gradients():
        rough_value, rough_gradient = value_and_gradient()
    assert rough_value.equal(value)
    assert 0 < (rough_gradient - gradient).norm() < 0.02 * gradient.norm()
