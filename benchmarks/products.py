"""`linear` and its two gradients, against torch's: cuBLAS on a GPU, and float32 on the CPU."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import torch_reduce_ops

from .compare import Times, on_backends, time_case, with_ratios

_WEIGHTS = (4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336)
_ROWS = 1, 16, 64, 256, 1024, 8192
_ON_THE_CPU = ((576, 576), (1536, 576), (2048, 2048)), (1, 4, 16, 64, 256, 1024)
_WAYS = "linear", "input's gradient", "weight's gradient"


def _operands(way: str, rows: int, weight: tuple[int, int], like: Tensor) -> tuple[Tensor, Tensor]:
    def normal(*shape: int) -> Tensor:
        return like.new_empty(shape).normal_()

    if way == "linear":
        return normal(rows, weight[1]), normal(*weight).T
    if way == "input's gradient":
        return normal(rows, weight[0]), normal(*weight)
    return normal(rows, weight[0]).T, normal(rows, weight[1])


def _table(
    title: str,
    way: str,
    weights: Sequence[tuple[int, int]],
    rows: Sequence[int],
    like: Tensor,
    backends: Sequence[str],
) -> Times:
    times: Times = {}
    ours = on_backends(torch_reduce_ops.matmul, backends)
    for weight, count in itertools.product(weights, rows):
        case, shape = f"{title}, {count} rows by {weight[0]}x{weight[1]}", (way, count, weight)
        times |= time_case(case, partial(_operands, *shape, like), ours)
        torchs = like if like.is_cuda else like.float()
        times[case] |= time_case(case, partial(_operands, *shape, torchs), {"torch": torch.matmul})[case]
    return with_ratios(times, backends, title)


def product_times(backends: Sequence[str], device: torch.device) -> Times:
    narrow, wide = (torch.empty(0, dtype=dtype, device=device) for dtype in (torch.bfloat16, torch.float32))
    tables: list[tuple[str, str, Sequence[tuple[int, int]], Sequence[int], Tensor]]
    if device.type == "cpu":
        tables = [("float32", "linear", *_ON_THE_CPU, wide), ("bfloat16", "linear", *_ON_THE_CPU, narrow)]
    else:
        tables = [(way, way, _WEIGHTS, _ROWS, narrow) for way in _WAYS]
        tables += [(f"odd, {way}", way, ((50257, 768), (1000, 1001)), (1, 64, 1024), narrow) for way in _WAYS]
        tables += [("float32", "linear", _WEIGHTS[:2], _ROWS[:5], wide)]
    return {case: row for table in tables for case, row in _table(*table, backends).items()}
