"""A mock GPU: CPU tensors, with real values, that pose as CUDA ones.

A tensor is "on the GPU" if its storage bears a mark, so its views are too. `Calls` sees torch's
Python functions: it answers `.device`, and moves tensors. `Kernels` sees the operations beneath
them, backward ones included: it marks their results, and notes what CUDA would refuse.

The mock shows nothing of speed, memory, or the rounding of CUDA's kernels.
"""

import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
MEMORY = 10**9
"""The mock's free bytes. They are the host's, and batches grow to fill them."""

INDEXING = {"index", "index_put", "_index_put_impl"}
"""These take indices from the host."""
WAITING = {
    *("_local_scalar_dense", "equal", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"),
    *("nonzero", "masked_select", "bincount", "repeat_interleave", "_unique2", "unique_dim"),
}
"""These wait for the GPU, since the host needs their value, their size or their status."""
TAKING_HOST_SCALARS = {
    *("add", "sub", "rsub", "mul", "div", "pow", "remainder", "floor_divide", "where"),
    *("eq", "ne", "lt", "le", "gt", "ge", "minimum", "maximum", "bitwise_and", "bitwise_or"),
    *("fill", "masked_fill", "index_fill"),
}
"""These take a host tensor that has no axes."""
MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot"}


@pytest.fixture
def mock_gpu():
    """A `MockGpu`, to be entered by the test."""
    return MockGpu()


@pytest.fixture
def on_both():
    """Runs `work(device)` on the CPU and on a GPU, which is the mock unless there is a real one.

    The arrays or tensors that it returns must differ by at most `tolerance` of their rms.
    """

    def compare(work, tolerance=1e-3, *, uses_gpu=True):
        # Work that is told to use the CPU must not look for a GPU.
        with patch.object(torch.cuda, "is_available", side_effect=AssertionError("device is lost")):
            expected = arrays_of(work("cpu"), "cpu")
        with nullcontext() if torch.cuda.is_available() else MockGpu() as mock:
            found = arrays_of(work("cuda"), "cuda")
        assert mock is None or bool(mock.launches) == uses_gpu
        for one, other in zip(found, expected, strict=True):
            valid = np.isfinite(other)
            assert valid.any() and np.array_equal(np.isfinite(one), valid)
            assert np.linalg.norm((one - other)[valid]) <= tolerance * np.linalg.norm(other[valid])

    return compare


def arrays_of(results, device):
    """One result or a list, as arrays. Tensors must have stayed on the device."""
    results = results if isinstance(results, list) else [results]
    assert all(x.device.type == device for x in tensors_in(results))
    return [x.detach().cpu().numpy() if isinstance(x, Tensor) else np.asarray(x) for x in results]


class MockGpu:
    """A block within which torch has one GPU. Leaving it fails, if CUDA would have.

    Attributes
    ----------
    faults
        What CUDA would have refused, and where.
    launches
        The number of operations that ran on the GPU.
    graph
        The `Graph` that is being captured, or None.
    call_is_on_gpu
        Where the current call of a torch function makes any tensors from nothing.
    """

    def __init__(self):
        self.faults, self.launches = set(), 0
        self.graph, self.call_is_on_gpu = None, False

    def __enter__(self):
        calls, run_backward = Calls(self), torch.autograd._engine_run_backward

        def watched_backward(*args, **kwargs):
            # A mode is off within a call that it handles, and `backward` may be written in Python.
            with calls:
                return run_backward(*args, **kwargs)

        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_arch_list": list,
            "mem_get_info": lambda device: (MEMORY, MEMORY),
            "memory_reserved": lambda device: 0,
            "memory_allocated": lambda device: 0,
            "device": nullcontext,
            "Stream": object,
            "CUDAGraph": Graph,
            "graph": self._capturing,
        }
        self._patches = ExitStack()
        for block in (
            patch.multiple(torch.cuda, **cuda),
            patch.object(torch, "Generator", Generator),
            patch.object(torch.autograd, "_engine_run_backward", watched_backward),
            calls,
            Kernels(self),
        ):
            self._patches.enter_context(block)
        return self

    def __exit__(self, *error):
        self._patches.close()
        if self.faults:
            raise AssertionError("CUDA would refuse:\n" + "\n".join(sorted(self.faults)))

    def refuse(self, what):
        """Note a fault. An exception could be caught, and would hide the next fault."""
        frames = [
            f"{frame.filename}:{frame.lineno}"
            for frame in traceback.extract_stack()
            if "site-packages" not in frame.filename and frame.filename != __file__
        ]
        self.faults.add(f"{what}, at {frames[-1]}, from {frames[-2]}")

    def refuse_in_graph(self, what):
        if self.graph:
            self.refuse(f"{what} within a captured step")

    @contextmanager
    def _capturing(self, graph, **options):
        self.graph = graph
        try:
            yield
        finally:
            self.graph = None


class Graph:
    """Repeats the captured operations on the same memory, and none of the Python around them."""

    def __init__(self):
        self._operations = []
        # CUDA runs nothing as it captures. The mock must, and counts that as the first replay.
        self._is_ahead = True

    def record(self, operation, args, kwargs, outputs):
        """Keep an operation, with the shapes that its arguments have now, and its new tensors."""
        writes = operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags
        if writes or outputs:
            args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
            storages = [output.untyped_storage() for output in outputs]
            self._operations.append((operation, args, kwargs, storages))

    def replay(self):
        if self._is_ahead:
            self._is_ahead = False
            return
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for operation, args, kwargs, storages in self._operations:
                results = tensors_in([operation(*args, **kwargs)])
                for storage, result in zip(storages, results, strict=False):
                    storage.copy_(result.untyped_storage())


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    """A generator of the host, which claims to be on any device."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


class Calls(TorchFunctionMode):
    """Gives torch's Python functions the host wherever they are asked for the GPU."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function, args[0])
        if function is torch.device:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._converted(name, args[0], args[1:], kwargs)

        if kwargs.get("device") is not None:
            is_on_gpu, kwargs["device"] = names_gpu(kwargs["device"]), HOST
        else:
            is_on_gpu = any(map(on_gpu, tensors_in([*args, *kwargs.values()])))
        if is_on_gpu and name in ("numpy", "__array__") and not kwargs.get("force"):
            self.gpu.refuse("NumPy reading a GPU tensor")
        if is_on_gpu and name in ("numpy", "tolist"):
            self.gpu.refuse_in_graph(f"{name}() waiting for the GPU")
        if kwargs.get("generator") and names_gpu(kwargs["generator"].device) != is_on_gpu:
            self.gpu.refuse(f"a generator of the wrong device in {name}")

        outer, self.gpu.call_is_on_gpu = self.gpu.call_is_on_gpu, is_on_gpu
        try:
            result = function(*args, **kwargs)
        finally:
            self.gpu.call_is_on_gpu = outer
        if name in ("as_tensor", "asarray"):
            return self._moved(result, is_on_gpu)
        if name in ("tensor", "new_tensor") and on_gpu(result) != is_on_gpu:
            self.gpu.refuse_in_graph("a transfer")
        if name == "tensor" or name.endswith("_like") or name.startswith("new_"):
            place(result, is_on_gpu)
        return result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name not in ("device", "is_cuda", "is_cpu"):
            return getter(tensor)
        device = GPU if on_gpu(tensor) else HOST
        return {"device": device, "is_cuda": device == GPU, "is_cpu": device == HOST}[name]

    def _converted(self, name, tensor, args, kwargs):
        """`tensor.to(...)`, `.cpu()` or `.cuda()`."""
        if name != "to":
            return self._moved(tensor, name == "cuda")
        device, rest = kwargs.pop("device", None), []
        for value in args:
            if isinstance(value, Tensor):
                device, rest = (GPU if on_gpu(value) else HOST), [value.dtype]
            elif isinstance(value, str | torch.device):
                device = value
            else:
                rest.append(value)
        tensor = tensor.to(*rest, **kwargs)
        return tensor if device is None else self._moved(tensor, names_gpu(device))

    def _moved(self, tensor, to_gpu):
        if on_gpu(tensor) == to_gpu:
            return tensor
        self.gpu.refuse_in_graph("a transfer")
        return _Transfer.apply(tensor, to_gpu)


class _Transfer(torch.autograd.Function):
    """A copy on the other device, whose gradient comes back."""

    @staticmethod
    def forward(ctx, tensor, to_gpu):
        ctx.to_gpu = to_gpu
        return place(tensor.clone(), to_gpu)

    @staticmethod
    def backward(ctx, gradient):
        return _Transfer.apply(gradient, not ctx.to_gpu), None


class Kernels(TorchDispatchMode):
    """Puts results where their operands are, and checks the operands."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        """Otherwise torch imports its compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            operands = tensors_in([*args, *kwargs.values()])
            on_host = [tensor for tensor in operands if not on_gpu(tensor)]
            is_on_gpu = len(on_host) < len(operands) if operands else self.gpu.call_is_on_gpu
            if not is_on_gpu:
                return operation(*args, **kwargs)

            name = operation.overloadpacket.__name__.removesuffix("_")
            self._check_devices(name, args, on_host, operation._schema.is_mutable)
            self._check_values(name, args)
            self._check_capture(name, args, on_host)
            result = operation(*args, **kwargs)

            old = [tensor.untyped_storage() for tensor in operands]
            new = [x for x in tensors_in([result]) if x.untyped_storage() not in old]
            for tensor in new:
                place(tensor, True)
            if self.gpu.graph:
                self.gpu.graph.record(operation, args, kwargs, new)
            self.gpu.launches += 1
            return result

    def _check_devices(self, name, args, on_host, writes):
        if not on_host or name == "copy":
            return
        if name in INDEXING:
            values = tensors_in(args[2:3])
            is_allowed = on_gpu(args[0]) and all(on_gpu(x) or not x.ndim for x in values)
        else:
            is_allowed = name in TAKING_HOST_SCALARS and not any(x.ndim for x in on_host)
            is_allowed = is_allowed and (on_gpu(args[0]) or not writes)
        if not is_allowed:
            self.gpu.refuse(f"mixed devices in {name}")

    def _check_values(self, name, args):
        if name in MATRIX_PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
            self.gpu.refuse("a product of integer matrices")
        if name == "_fft_c2r" and not is_hermitian(args[0], axes=args[1], length=args[3]):
            self.gpu.refuse("an inverse real FFT of modes that no real map has")

    def _check_capture(self, name, args, on_host):
        is_masking = name in INDEXING and any(x.dtype == torch.bool for x in tensors_in(args[1]))
        if name in WAITING or is_masking:
            self.gpu.refuse_in_graph(f"{name} waiting for the GPU")
        if on_host and (name == "copy" or name in INDEXING):
            self.gpu.refuse_in_graph(f"a transfer in {name}")


def is_hermitian(modes, axes, length):
    """Whether the columns that are their own mirror image are those of a real map.

    A CPU drops the rest, while cuFFT's result is undefined.
    """
    *others, last = axes
    has_nyquist = length % 2 == 0 and modes.shape[last] > length // 2
    columns = modes.index_select(last, torch.tensor([0, length // 2] if has_nyquist else [0]))
    pixels = torch.fft.ifftn(columns, dim=others, norm="ortho") if others else columns
    return not pixels.imag.norm() > 1e-3 * modes.abs().norm()


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_mock_gpu", False)


def place(tensor, is_on_gpu):
    tensor.untyped_storage().is_on_mock_gpu = is_on_gpu
    return tensor


def names_gpu(device):
    return str(device).startswith("cuda")


def tensors_in(values):
    """The tensors among some values, and within their lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
