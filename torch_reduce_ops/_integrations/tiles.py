"""Checks that tensor cores give the same bits with every tile. NVIDIA does not promise it."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import torch

from torch_reduce_ops._runtime.plans import checked_plan
from torch_reduce_ops._runtime.preference import use_backend
from torch_reduce_ops._runtime.registration import OPERATORS


def _disagreeing(kind: str, name: str, *args: Any) -> Iterator[str]:
    op = OPERATORS[name]
    plan, inputs = checked_plan(op, op.bind(*args))
    kernels = importlib.import_module(f"torch_reduce_ops._operators.{kind}.triton").every_kernel(plan.problem)
    first = None
    for kernel in kernels:
        results = [allocate().fill_(torch.nan) for allocate in plan.allocators]
        kernel.run(*inputs, *results)
        bits = torch.cat([each.flatten().view(torch.uint8) for each in results])
        first = bits if first is None else first
        if not torch.equal(bits, first):
            yield f"{name}, {kernel.name}"


@use_backend("triton")
def disagreeing_tiles(device: torch.device, dtype: torch.dtype, size: int = 272) -> list[str]:
    """Each kernel whose result differs from the first one's."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    # The two halves cancel, so a result is only the accumulator's rounding errors, and shows them all.
    left, right = normal(size, size), normal(size, size)
    found = [*_disagreeing("products", "matmul", left.repeat(1, 2), torch.cat([right, -right], 1).T)]
    query, key, value, grad = normal(4, 1, 1 + size // 64, size, 64)
    found += _disagreeing("attention", "scaled_dot_product_attention", query, key, value, None, True)
    out = torch.ops.redux.scaled_dot_product_attention(query, key, value, is_causal=True)
    return [
        *found,
        *_disagreeing("attention", "_attention_backward", query, key, value, None, out, grad, True, None),
    ]
