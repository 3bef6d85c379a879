"""Checks that tensor cores give the same bits with every tile, which NVIDIA does not promise.

A call's tile depends on its batch. The tests show that this is safe on sm_90. On any other GPU the check runs
before the first 16-bit call, and its answer is kept on disk. Where tiles disagree, every call takes one tile.
"""

from __future__ import annotations

import importlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import disk_cache
from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._core.dtypes import HALVES, dtype_name
from torch_reduce_ops._runtime.plans import find_plan
from torch_reduce_ops._runtime.preference import use_backend
from torch_reduce_ops._runtime.rules import OPERATORS
from torch_reduce_ops._runtime.run import allocate

TESTED_ARCHITECTURES = (0, 90)  # 0 is Triton's interpreter.
KINDS = "products", "attention"

_lock = threading.RLock()
_answers: dict[str, bool] = {}


def _disagreeing(kind: str, name: str, *args: Any) -> Iterator[str]:
    op = OPERATORS[name]
    plan, inputs = find_plan(op, op.complete_arguments(args, {})), op.inputs(op.bind(*args))
    kernels = importlib.import_module(f"torch_reduce_ops._operators.{kind}.triton").every_kernel(
        plan.selector.choices[0].problem
    )
    first = None
    for kernel in kernels:
        results = [allocate(result).fill_(torch.nan) for result in plan.results]
        kernel.run(*inputs, *results)
        bits = torch.cat([each.flatten().view(torch.uint8) for each in results])
        first = bits if first is None else first
        if not torch.equal(bits, first):
            yield f"{name}, {kernel.name}"


def _of_products(normal: Callable[..., Tensor], size: int) -> Iterator[str]:
    # The two halves cancel, so a result is only the accumulator's rounding errors, and shows them all.
    left, right = normal(size, size).repeat(1, 2), normal(size, size)
    right = torch.cat([right, -right], 1)
    yield from _disagreeing("products", "matmul", left, right.T)
    yield from _disagreeing("products", "matmul", left[:, None], right[..., None])


def _of_attention(normal: Callable[..., Tensor], size: int) -> Iterator[str]:
    query, key, value, grad = normal(4, 1, 1 + size // 64, size, 64)
    yield from _disagreeing("attention", "scaled_dot_product_attention", query, key, value, None, True)
    out = torch.ops.redux.scaled_dot_product_attention(query, key, value, is_causal=True)
    yield from _disagreeing(
        "attention", "_attention_backward", query, key, value, None, out, grad, True, None
    )


@use_backend("triton")
def disagreeing_tiles(kind: str, device: torch.device, dtype: torch.dtype, size: int = 272) -> list[str]:
    """Each kernel of the products, or of attention, whose result differs from the first one's."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    with torch.autocast(device.type, enabled=False):
        return list((_of_products if kind == "products" else _of_attention)(normal, size))


def _check_once(kind: str, device: torch.device, dtype: torch.dtype, key: str) -> bool:
    stored = disk_cache.read("tiles", key)
    if stored is None:
        _answers[key] = False  # The check's own calls come back here.
        try:
            stored = b"disagree" if disagreeing_tiles(kind, device, dtype) else b"agree"
        finally:
            del _answers[key]
        disk_cache.write("tiles", key, stored)
    if stored != b"agree":
        warnings.warn(
            f"torch_reduce_ops: on this GPU the tiles of {dtype_name(dtype)} {kind} give different bits, so "
            "every call takes the same tile. That keeps its bits in any batch, and is slower",
            RuntimeWarning,
            stacklevel=2,
        )
    return stored == b"agree"


def tiles_agree(kind: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a planner may choose among the tiles. Taking one fixed tile is right in either case."""
    if dtype not in HALVES or target_of(device).architecture in TESTED_ARCHITECTURES:
        return True
    versions = (
        importlib.import_module("triton").__version__,
        importlib.import_module("torch_reduce_ops").__version__,
    )
    key = repr((kind, dtype, target_of(device), *versions))
    with _lock:
        if key not in _answers:
            # The check waits for the device, which the capture of a CUDA graph forbids.
            is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if is_capturing and disk_cache.read("tiles", key) is None:
                return False
            _answers[key] = _check_once(kind, device, dtype, key)
        return _answers[key]
