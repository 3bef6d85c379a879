"""The functions that compete on a case."""

from __future__ import annotations

import functools
from typing import Any

import torch

import torch_reduce_ops

from . import rows
from .cases import ROW_OPS, Case
from .rows import LIBRARIES, Function

PEERS = ("eager", "compiled", "tl.reduce", "unrolled", "numpy", *LIBRARIES)
_BITWISE = {f"bitwise_{name}_reduce": f"bitwise_{name}" for name in ("or", "and", "xor")}


def _with_dims(case: Case, function: Function) -> Function:
    if case.op == "add":
        return function
    if case.op in ROW_OPS:
        return rows.with_arguments(case, function)
    return functools.partial(function, dim=case.dims[0] if len(case.dims) == 1 else case.dims)


def ours(case: Case, backend: str) -> Function:
    function = _with_dims(case, getattr(torch_reduce_ops, case.op))

    def call(*inputs: torch.Tensor) -> Any:
        with torch_reduce_ops.use_backend(backend):
            return function(*inputs)

    return call


def selected(case: Case, inputs: tuple[torch.Tensor, ...]) -> str:
    explanation = _with_dims(case, functools.partial(torch_reduce_ops.explain, case.op))(*inputs)
    return f"{explanation.backend}: {explanation.kernel}"


def _eager(case: Case) -> Function | None:
    if case.op in ROW_OPS:
        return rows.eager(case)
    if case.op not in _BITWISE:
        return _with_dims(
            case, torch.linalg.vector_norm if case.op == "vector_norm" else getattr(torch, case.op)
        )
    dim, length = case.dims[0], case.shape[case.dims[0]]
    if len(case.dims) > 1 or length & (length - 1):
        return None

    def by_halves(input: torch.Tensor) -> torch.Tensor:
        while input.shape[dim] > 1:
            input = getattr(torch, _BITWISE[case.op])(*input.chunk(2, dim))
        return input.squeeze(dim)

    return by_halves


def _compiled(case: Case) -> Function | None:
    function = _eager(case)
    if case.op in _BITWISE:
        if len(case.dims) > 1 or case.shape[case.dims[0]] > 16:
            return None
        combine = getattr(torch, _BITWISE[case.op])
        function = lambda input: functools.reduce(combine, input.unbind(case.dims[0]))  # noqa: E731
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def _naive(case: Case, name: str) -> Function | None:
    if case.op != "bitwise_or_reduce" or case.dims != (2,) or case.shape[2:] not in ((2,), (4,), (8,), (16,)):
        return None
    from .naive_kernels import KERNELS, naive_or

    return None if case.layout else functools.partial(naive_or, KERNELS[name])


def _numpy(case: Case) -> Function | None:
    import numpy

    ufunc = {"sum": "add", "amax": "maximum", "amin": "minimum", **_BITWISE}.get(case.op)
    if ufunc is None or case.dtype == torch.bfloat16:
        return None
    return lambda input: torch.as_tensor(getattr(numpy, ufunc).reduce(input.numpy(), case.dims))


def peer(case: Case, name: str, device: torch.device) -> Function | None:
    """None if it has no way to run the case."""
    if name in ("eager", "compiled"):
        return _eager(case) if name == "eager" else _compiled(case)
    if name in LIBRARIES:
        return rows.library(case, name) if case.op in ROW_OPS and device.type == "cuda" else None
    if name == "numpy":
        return _numpy(case) if device.type == "cpu" else None
    return _naive(case, name) if device.type == "cuda" else None
