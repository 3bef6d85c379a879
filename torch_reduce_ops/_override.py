"""`override_torch`: sends torch's own sums to these operators, by replacing aten's kernels."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ._calls import Options, call
from ._dtypes import FLOATS
from ._reductions import REDUCTIONS, Reduction
from ._torch_private import (
    KeySet,
    Operator,
    compiler_cache_tag,
    forget_compiled_code,
    forward_mode_may_be_on,
    has_own_dispatch,
    has_tangent,
    scoped_library,
)

_OVERLOADS = {
    "sum": ("sum.default", "sum.dim_IntList", "sum.out", "sum.IntList_out"),
    "mean": ("mean.default", "mean.dim", "mean.dtype_out", "mean.out"),
    "nansum": ("nansum.default", "nansum.out"),
    "prod": ("prod.default", "prod.dim_int", "prod.out", "prod.int_out"),
    "vector_norm": ("linalg_vector_norm.default", "linalg_vector_norm.out"),
}
# The Autograd kernels put our operators in traced graphs; the others serve inference mode.
_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")


def _is_ordinary(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_nested
    named = hasattr(tensor, "has_names") and tensor.has_names()  # Newer versions have no names.
    return tensor.dtype in FLOATS and dense and not named and not has_own_dispatch(tensor)


def _refuses_out(input: torch.Tensor, out: torch.Tensor) -> bool:
    if torch.is_grad_enabled() and (input.requires_grad or out.requires_grad):
        return True
    return out.device != input.device or (forward_mode_may_be_on() and any(map(has_tangent, (input, out))))


def _kernel(reduction: Reduction, torch_kernel: Any) -> Callable[..., Any]:
    positional = ("ord", "dim", "keepdim") if reduction.takes_ord else ("dim", "keepdim")

    def kernel(keyset: KeySet, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        out, dtype = kwargs.get("out"), kwargs.get("dtype")
        if dtype is None and out is not None and not reduction.takes_ord:
            dtype = out.dtype
        options = Options(dtype=dtype, **dict(zip(positional, args, strict=False)))
        taken = _is_ordinary(input) and dtype in (None, *FLOATS) and options.ord in (1, 2, math.inf)
        if not taken or (out is not None and (not _is_ordinary(out) or _refuses_out(input, out))):
            return torch_kernel.call_boxed(keyset, input, *args, **kwargs)
        if isinstance(options.dim, int):
            options = options._replace(dim=[options.dim])
        result = call(reduction, input, options)
        if out is None:
            return result
        if (out.shape, out.dtype) != (result.shape, result.dtype):
            torch_kernel.call_boxed(keyset, input, *args, **kwargs)  # Resizes `out`, or refuses it.
        return out.copy_(result)

    return kernel


def _operator(overload: str) -> Operator:
    name, variant = overload.split(".")
    operator: Operator = getattr(getattr(torch.ops.aten, name), variant)
    return operator


def _replace_kernels() -> ExitStack:
    operators = [
        (REDUCTIONS[name], _operator(each)) for name, listed in _OVERLOADS.items() for each in listed
    ]
    with ExitStack() as undo:
        undo.callback(forget_compiled_code, [operator for _, operator in operators])
        undo.enter_context(compiler_cache_tag("torch_reduce_ops.override_torch"))
        library = undo.enter_context(scoped_library("aten", "IMPL"))
        kernels = [
            (operator, key, _kernel(reduction, torch.library.get_kernel(operator, key)))
            for reduction, operator in operators
            for key in _KEYS
            if torch.version.cuda or "CUDA" not in key
        ]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator, key, kernel in kernels:
                library.impl(operator, kernel, key, with_keyset=True, allow_override=True)
        forget_compiled_code([operator for _, operator in operators])
        return undo.pop_all()


class _Override:
    """Kernels are replaced from the first entry, on any thread, to the last exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries = 0
        self._undo = ExitStack()

    def enter(self) -> None:
        with self._lock:
            if not self._entries:
                self._undo = _replace_kernels()
            self._entries += 1

    def exit(self) -> None:
        with self._lock:
            self._entries -= 1
            if not self._entries:
                self._undo.close()


_OVERRIDE = _Override()


@contextmanager
def override_torch() -> Iterator[None]:
    """Sends torch's `sum`, `mean`, `nansum`, `prod` and `linalg.vector_norm` of floats to these operators.

    It holds for the whole process, and nests. Enter it outside compiled code: compiled functions are
    compiled again after each entry and exit. It does not reach operators that sum inside their own
    kernels, such as matrix products, attention and softmax.
    """
    _OVERRIDE.enter()
    try:
        yield
    finally:
        _OVERRIDE.exit()
