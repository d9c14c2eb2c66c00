"""The base of the fast kernels, which have hand-written gradients, and the way round them.

A kernel's `backward` is its adjoint: it gives one gradient, quickly, often in place. For any other
derivative (second order, forward mode, `torch.func`), `with_all_derivatives` sets `PLAIN`, and
autograd then follows plain torch formulas.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import Function, FunctionCtx

PLAIN = ContextVar("plain", default=False)
"""Whether autograd follows every step, so that none may work in place or hide from it."""

_ROUGH = ContextVar("rough", default=False)

LinearMap = Callable[[Tensor], Tensor]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@contextmanager
def rough_gradients() -> Iterator[None]:
    """A block whose gradients need only two digits, as those of a descent do. Values stay exact."""
    token = _ROUGH.set(True)
    try:
        yield
    finally:
        _ROUGH.reset(token)


def gradient_dtype(x: Tensor) -> torch.dtype:
    """bfloat16 for rough gradients on a CPU that multiplies it quickly, and otherwise that of x."""
    is_quick = x.is_cpu and torch.backends.mkldnn.enabled and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if _ROUGH.get() and is_quick and x.dtype == torch.float32 else x.dtype


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Have `torch.compile` run a function as it is, and compile only the code around it.

    `torch.compiler.disable` as a decorator would load the compiler, which takes seconds, on import.
    """

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


class Operation(Function):
    """A kernel. It skips autograd, which costs as much as a small grid's work, if it can."""

    @classmethod
    @uncompiled
    def apply(cls, *args: Any) -> Any:
        for value in args:
            if getattr(value, "requires_grad", False) and not PLAIN.get():
                return super().apply(*args)
        return cls.forward(FunctionCtx(), *args)


def adjoint(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a `backward` that cannot itself be differentiated, and refuse to try.

    torch's `once_differentiable` would let `torch.autograd.grad` drop such terms in silence.
    """

    @wraps(backward)
    def checked(ctx: Any, *grads: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, *grads)
        if any(grad.requires_grad or grad.any() for grad in grads):
            raise RuntimeError("this operation has first derivatives only: leave out create_graph")
        # Nothing flows here, because `with_all_derivatives` took the plain way round.
        return (None,) * len(ctx.needs_input_grad)

    return checked


class _Linear(Operation):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: LinearMap, transpose: LinearMap) -> Tensor:
        ctx.transpose = transpose
        return function(x)

    @staticmethod
    @adjoint
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None


def apply_linear(x: Tensor, function: LinearMap, transpose: LinearMap) -> Tensor:
    """A linear `function` of x, whose gradient goes back through its adjoint, `transpose`."""
    return _Linear.apply(x, function, transpose)


@uncompiled
def with_all_derivatives(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, made of kernels, with derivatives of any order and in either mode."""
    if under_transform() or any(forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        return _plainly(function, *inputs)
    values = function(*inputs)
    return _Fork.apply(function, values, *inputs) if values.requires_grad else values


def under_transform() -> bool:
    """Whether a transform of `torch.func`, such as `grad` or `vmap`, is being applied."""
    return torch._C._are_functorch_transforms_active()


def _plainly(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    token = PLAIN.set(True)
    try:
        return function(*inputs)
    finally:
        PLAIN.reset(token)


class _Fork(Function):
    """Sends one gradient back through the adjoints, and any other through the plain formulas."""

    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., Tensor], values: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        create_graph = torch.is_grad_enabled()
        is_batch = under_transform() or torch._C._functorch.is_legacy_batchedtensor(grad)
        if not (create_graph or is_batch):
            return None, grad, *[None] * len(inputs)

        # Compute the values again, plainly, and send the gradient straight to the inputs.
        with torch.enable_grad():
            values = _plainly(ctx.function, *inputs)
        varied = [x for x in inputs if x.requires_grad]
        grads = iter(torch.autograd.grad(values, varied, grad, create_graph=create_graph))
        return None, None, *(next(grads) if x.requires_grad else None for x in inputs)
