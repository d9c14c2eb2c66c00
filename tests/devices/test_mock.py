"""The mock GPU refuses what CUDA does, allows what it allows, and leaves torch as it was."""

import numpy as np
import pytest
import torch

from dustgen.runtime import pick_device


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


class ForgetsItsDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.ones(4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(4), "mixed devices in add"),
        (lambda x: x[1:].double().exp() * x.cpu()[1:], "mixed devices in mul"),
        (lambda x: torch.stack([x.sum(), torch.tensor(1.0)]), "mixed devices in stack"),
        (lambda x: torch.zeros(()).add_(x.sum()), "mixed devices in add"),
        (lambda x: torch.ones(4)[x > 1], "mixed devices in index"),
        (lambda x: ForgetsItsDevice.apply(x.requires_grad_()).sum().backward(), "mixed devices"),
        (lambda x: x.numpy(), "NumPy"),
        (lambda x: np.mean([x, x]), "NumPy"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
        (lambda x: torch.randn(4, generator=torch.Generator("cuda")), "generator"),
        (lambda x: x.long() @ x.long(), "integer matrices"),
        (lambda x: torch.fft.irfft(1j * x), "no real map"),
        (lambda x: captured(lambda: float(x.sum())), "waiting"),
        (lambda x: captured(lambda: x.tolist()), "waiting"),
        (lambda x: captured(lambda: x[x > 1]), "waiting"),
        (lambda x: captured(lambda: x.cpu()), "transfer"),
        (lambda x: captured(lambda: x[[0, 2]]), "transfer"),
        (lambda x: captured(lambda: x.new_tensor([1, 2])), "transfer"),
        (lambda x: captured(lambda: torch.ones(4).to(x)), "transfer"),
    ],
)
def test_a_fault_is_caught(fault, message, mock_gpu):
    with pytest.raises(AssertionError, match=f"{message}.*test_mock.py"), mock_gpu:
        fault(torch.arange(4.0, device="cuda"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the mock")
@pytest.mark.parametrize(
    "work",
    [
        lambda device: np.ones(2),
        lambda device: torch.ones(2, device=device).cpu(),
        lambda device: torch.ones(2, device=device) * len(device),
        lambda device: torch.ones(2, device=device) + 0 * len(pick_device("auto").type),
    ],
    ids=["no work on the GPU", "a result on the host", "another result", "a forgotten device"],
)
def test_a_comparison_fails(work, on_both):
    with pytest.raises(AssertionError):
        on_both(work)


def test_sound_code_passes(mock_gpu):
    with mock_gpu:
        leaf = torch.arange(4.0, requires_grad=True)
        x = leaf.to("cuda")
        noise = torch.randn(2, device=x.device, generator=torch.Generator(x.device))
        y = torch.where(x > 0, x, 0)[[1, 3]] * torch.tensor(2.0) + 0 * noise
        y.square().sum().backward()
        assert y.is_cuda and y.device == torch.device("cuda:0") and leaf.grad.is_cpu
        assert y.detach().cpu().numpy().tolist() == [2, 6] and leaf.grad.tolist() == [0, 8, 0, 24]


def test_a_replay_repeats_the_operations_and_not_the_python(mock_gpu):
    with mock_gpu:
        x, factors = torch.ones(2, device="cuda"), iter([2, 5, 7])
        graph = captured(lambda: x.copy_(x * next(factors) + 1))
        for _ in range(3):
            graph.replay()
        assert x.tolist() == [15, 15]


def test_torch_is_restored_after_an_error(mock_gpu):
    def patched():
        return dict(vars(torch.cuda)), torch.Generator, torch.autograd._engine_run_backward

    before = patched()
    with pytest.raises(ZeroDivisionError), mock_gpu:
        x = torch.ones(4, device="cuda")
        captured(lambda: 1 / 0)
    assert patched() == before and x.is_cpu
    assert not torch._C._len_torch_function_stack() and not torch._C._len_torch_dispatch_stack()
