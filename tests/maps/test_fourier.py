import pytest
import torch

from dustgen.maps.fourier import irfft2, to_modes, to_pixels
from dustgen.maps.polarisation import qu_to_eb


def test_large_transforms_are_scaled_once_with_several_threads():
    q, u = torch.randn(2, 2048, 2048, generator=torch.Generator().manual_seed(0))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        (e, b), modes = qu_to_eb(q, u), to_modes(q + 1)
        back = to_pixels(modes).real
    finally:
        torch.set_num_threads(before)
    assert abs((e**2 + b**2).mean() / (q**2 + u**2).mean() - 1) < 1e-4
    assert abs(modes[0, 0] - 1) < 0.01 and (back - q - 1).abs().max() < 1e-4


@pytest.mark.parametrize("shape", [(6, 8), (5, 7), (3, 2)])
def test_the_inverse_real_transform_is_that_of_a_cpu_for_any_modes(shape):
    random = torch.Generator().manual_seed(0)
    modes = torch.randn(shape[0], shape[1] // 2 + 1, dtype=torch.complex128, generator=random)
    torch.testing.assert_close(irfft2(modes, shape), torch.fft.irfft2(modes, shape))
    assert torch.autograd.gradcheck(lambda x: irfft2(x, shape), modes.requires_grad_())
