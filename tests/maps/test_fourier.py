import torch

from dustgen.maps.fourier import to_modes, to_pixels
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
