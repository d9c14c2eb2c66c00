import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import dustgen
from dustgen import memory
from dustgen.maps.lazy import check_memory
from dustgen.runtime import computation, free_memory, pick_device
from dustgen.synthesis import generate_ensemble

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


HOSTS = {
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "device": lambda: torch.device("meta"),
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu"),
}


def host_state():
    return (
        torch.get_default_dtype(),
        torch.zeros(1).dtype,
        torch.zeros(1).device,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
    )


def results(folder):
    example = dustgen.simulate(16, seed=0, device="cpu")
    options = {"iterations": 2, "device": "cpu"}
    paper = dustgen.Model(example.replace(periodic=False), model="paper", J=2, **options)
    generate_ensemble(dustgen.Model(example, **options), 2, folder, seed=0, batch=8)
    moments = dustgen.wph.coefficients(example.data[0, 0, 0], dn=1).values
    return example.data, paper.sample(1, 0).data, dustgen.read(folder).data, moments.numpy()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return results(tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize("host", HOSTS)
def test_the_settings_of_the_host_change_nothing_and_are_kept(host, plain, tmp_path):
    with HOSTS[host]():
        before = host_state()
        found = results(tmp_path)
        assert host_state() == before
    for values, expected in zip(found, plain, strict=True):
        np.testing.assert_array_equal(values, expected, strict=True)


def test_every_way_to_a_default_dtype_gives_what_float32_does():
    def tensors():
        steps = torch.arange(1, 50)
        return [
            *(steps / 7, 0.1 * steps, steps.sqrt(), 0.3j * steps, (steps > 3) * 0.1, 1 / steps),
            *(steps * np.float64(0.1), steps.double(), steps.to(torch.float64), steps.to(float)),
            *(torch.tensor([0.1]), torch.tensor([np.float64(0.1)]), torch.as_tensor(np.ones(2))),
            *(torch.full((2,), np.float64(0.1)), torch.arange(0, 1, 0.1), torch.fft.fftfreq(7)),
            torch.where(steps > 3, 0.1, 0.2),
            torch.randn(20, generator=torch.Generator().manual_seed(0)),
        ]

    with default_dtype(torch.float64), computation():
        found = tensors()
    torch.testing.assert_close(found, tensors(), rtol=0, atol=0)


def test_other_threads_keep_their_default_dtype():
    with default_dtype(torch.float64), computation(), ThreadPoolExecutor(1) as pool:
        assert torch.zeros(1).dtype == torch.float32
        assert pool.submit(lambda: torch.zeros(1).dtype).result() == torch.float64


def test_coefficients_follow_no_grad():
    with torch.no_grad():
        x = torch.rand(16, 16, requires_grad=True)
        assert not dustgen.wph.coefficients(x).values.requires_grad


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    ],
)
def test_a_full_gpu_outside_the_descent_is_one_line(error, monkeypatch):
    def fail(*args, **options):
        raise error

    monkeypatch.setattr("dustgen.synthesis.fitting.outline_of", fail)
    with pytest.raises(dustgen.DustgenError, match="^the GPU is out of memory.*cpu$"):
        dustgen.Model(dustgen.simulate(16, seed=0))


def test_a_failed_allocation_is_a_users_error_and_other_failures_are_not():
    with pytest.raises(dustgen.DustgenError, match="^out of memory"), computation():
        torch.empty(2**55)
    with pytest.raises(RuntimeError, match="must match"), computation():
        torch.ones(2) + torch.ones(3)


@pytest.mark.parametrize(("capability", "kind"), [((6, 1), "cpu"), ((8, 9), "cuda")])
def test_a_gpu_too_old_for_torch_gives_way_to_the_cpu(capability, kind, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert pick_device("auto").type == kind
    if kind == "cpu":
        with pytest.raises(dustgen.DustgenError, match="too old"):
            pick_device("cuda")


CGROUPS = {
    "0::/slurm/job_7/step_0/task_0": {
        "slurm/job_7/step_0/task_0/memory.max": "max",
        "slurm/job_7/memory.max": "90000000",
        "slurm/job_7/memory.current": "70000000",
        "slurm/job_7/memory.stat": "anon 40000000\nactive_file 10000000\ninactive_file 20000000",
    },
    "5:cpu,cpuacct:/\n4:memory:/slurm/job_7/step_0": {
        "memory/slurm/job_7/step_0/memory.limit_in_bytes": "9223372036854771712",
        "memory/slurm/job_7/memory.limit_in_bytes": "90000000",
        "memory/slurm/job_7/memory.usage_in_bytes": "70000000",
        "memory/slurm/job_7/memory.stat": "inactive_file 0\ntotal_inactive_file 30000000",
    },
}


@pytest.mark.parametrize("own", CGROUPS, ids=["v2", "v1"])
def test_free_memory_is_what_the_cgroup_of_the_job_leaves(own, tmp_path, monkeypatch):
    for name, text in {"own": own, **CGROUPS[own]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert free_memory(torch.device("cpu")) == 50_000_000
    with pytest.raises(dustgen.DustgenError, match="0.05 GB is free"):
        check_memory((4000, 4000), 4, "crop them")


def printed_by(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    return float(done.stdout)


@linux_only
def test_free_memory_is_what_ulimit_leaves():
    script = """
import mmap, resource
from dustgen.memory import available_memory
resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
mapped = mmap.mmap(-1, 600 * 10**6)
print(available_memory())
"""
    assert 300e6 < printed_by(script) < 400e6


@linux_only
def test_freed_memory_goes_back_to_the_system():
    # The last block stays in use, so the heap cannot simply shrink.
    script = """
import psutil
from dustgen.memory import reused_memory
with reused_memory():
    blocks = [b"x" * 10**7 for _ in range(30)]
    del blocks[:-1]
print(psutil.Process().memory_info().rss)
"""
    assert printed_by(script) < 60e6
