"""The base of the wavelet operations whose adjoints are written by hand."""

from typing import Any

from torch.autograd.function import Function, FunctionCtx


class Operation(Function):
    """Skips autograd when no argument needs a gradient: on a coarse grid, recording costs as much as the work."""

    @classmethod
    def apply(cls, *args: Any) -> Any:
        for value in args:
            if getattr(value, "requires_grad", False):
                return super().apply(*args)
        return cls.forward(FunctionCtx(), *args)
