"""Checks that tensor cores give the same bits with every tile shape, which NVIDIA does not promise.

A *tile* is the part of a result that one thread block computes. The Triton planners of matrix products and of
attention choose its shape from a call's sizes, the batch size included. The tests show that this changes no
bit on sm_90. On any other GPU the check runs before the first 16-bit call, and its answer is kept on disk.
Where tile shapes disagree, every call takes one fixed shape.

A *program* here is one way to run a call: a list of launches, with their tile shapes chosen. It never means a
thread block, as it does in Triton's documentation.
"""

from __future__ import annotations

import importlib
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import disk_cache
from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._core.dtypes import HALVES, dtype_name
from torch_reduce_ops._runtime.execute import execute
from torch_reduce_ops._runtime.plans import find_plan
from torch_reduce_ops._runtime.preference import use_backend
from torch_reduce_ops._runtime.rules import OPERATORS
from torch_reduce_ops._runtime.run import allocate

TESTED_ARCHITECTURES = (0, 90)  # 0 is Triton's interpreter.
KINDS = "products", "attention"

_lock = threading.RLock()
_answers: dict[str, bool] = {}  # Whether the tiles agree, by the key that the answer has on disk.


def _disagreeing(kind: str, op_name: str, arguments: Sequence[Any], **inputs: Tensor | None) -> list[str]:
    """Runs a call with every program that the `triton` backend has, and names those unlike the first.

    `arguments` are in the schema's order. `inputs` has the same tensors, under the names that the programs
    use.
    """
    op = OPERATORS[op_name]
    plan = find_plan(op, op.complete_arguments(arguments, {}))
    backend = importlib.import_module(f"torch_reduce_ops._operators.{kind}.triton")
    names, expected = [], None
    # The call hands the backend a single *problem*, its sizes and layouts, which the plan has recorded.
    for program in backend.every_program(plan.selector.choices[0].problem):
        # Starting from NaN shows up an element that is not written.
        results = {result.buffer: allocate(result).fill_(torch.nan) for result in plan.results}
        execute(program, plan.selector.device, {**inputs, **results})
        bits = torch.cat([result.flatten().view(torch.uint8) for result in results.values()])
        if expected is None:
            expected = bits
        elif not torch.equal(bits, expected):
            names.append(f"{op_name}, {program.name}")
    return names


def _disagreeing_products(randn: Callable[..., Tensor], size: int) -> list[str]:
    # Along the shared dim, the later terms negate the earlier ones, so a result is only rounding errors.
    left, right = randn(size, size).repeat(1, 2), randn(size, size)
    right = torch.cat([right, -right], 1)
    matrices = _disagreeing("products", "matmul", (left, right.T), left=left, right=right)
    dots = _disagreeing("products", "matmul", (left[:, None], right[..., None]), left=left, right=right)
    return matrices + dots


def _disagreeing_attention(randn: Callable[..., Tensor], size: int) -> list[str]:
    # Each of the four is (batch, heads, length, head size). A small `size` gets one head, and 272 gets five.
    query, key, value, grad = randn(4, 1, 1 + size // 64, size, 64)
    forward, backward = OPERATORS["_scaled_dot_product_attention"], OPERATORS["_attention_gradients"]
    options = {"sinks": None, "scale": None, "enable_gqa": False, "left": -1, "right": -1, "softcap": None}
    causal = forward.call_type(query, key, value, is_causal=True, **options)
    # A single query has tiles of its own, which must agree with those of a prefill.
    decoded = causal._replace(query=query[:, :, -1:], is_causal=False)
    out, statistics = forward(causal)
    names = [] if torch.equal(forward(decoded)[0], out[:, :, -1:]) else [f"{forward.name}, one query"]
    with_grad = causal._replace(out=out, statistics=statistics, grad=grad)
    for op, call in ((forward, causal), (forward, decoded), (backward, with_grad)):
        names += _disagreeing("attention", op.name, op.arguments(call), **op.tensors(call))
    return names


@use_backend("triton")
def disagreeing_tiles(kind: str, device: torch.device, dtype: torch.dtype, size: int = 272) -> list[str]:
    """Returns the programs of one of KINDS whose bits differ from its first one's, on inputs of this size.

    The default size is 256 + 16, so that large tiles are tried both whole and cut short by the edge.
    """
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    check = _disagreeing_products if kind == "products" else _disagreeing_attention
    with torch.autocast(device.type, enabled=False):
        return check(randn, size)


def _read_or_check(kind: str, device: torch.device, dtype: torch.dtype, key: str) -> bool:
    """Returns whether the tiles agree, and warns if they do not. An answer on disk saves the check."""
    stored = disk_cache.read("tiles", key)
    if stored is None:
        # Planning the check's own calls reaches `tiles_agree` again, which must not start another check.
        _answers[key] = False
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
    """Returns whether a planner may choose among the tiles. Taking one fixed tile is right in either case."""
    # HALVES are float16 and bfloat16.
    if dtype not in HALVES or target_of(device).architecture in TESTED_ARCHITECTURES:
        return True
    versions = [importlib.import_module(package).__version__ for package in ("triton", "torch_reduce_ops")]
    key = repr((kind, dtype, target_of(device), *versions))
    with _lock:
        if key not in _answers:
            # The check waits for the device, which the capture of a CUDA graph forbids.
            is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if is_capturing and disk_cache.read("tiles", key) is None:
                return False
            _answers[key] = _read_or_check(kind, device, dtype, key)
        return _answers[key]
