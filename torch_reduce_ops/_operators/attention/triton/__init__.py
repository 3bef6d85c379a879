"""Attention in Triton: chooses the tiles, by rule, and strings the launches together."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._backends.triton import target_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Variant, float_bits
from torch_reduce_ops._backends.triton.tuning import AttentionTile
from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two

from ..problem import Attention, AttentionProblem, Mask
from .keys import key_kernel
from .queries import query_kernel
from .tiles import span_kernel

_SHALLOWEST_DOT = 16
_SPANS, _STATISTICS = Pointer(torch.int32, 4), Pointer(torch.float32, 4)
_Choose = Callable[[Sequence[AttentionTile], int, int, DeviceInfo], AttentionTile]


class Launches(NamedTuple):
    spans: Launch | None
    queries: Launch
    keys: Launch | None


def _width(size: int) -> int:
    return max(next_power_of_two(size), _SHALLOWEST_DOT)


def _fitting(tiles: Sequence[AttentionTile], a: Attention, gpu: DeviceInfo, held: int) -> list[AttentionTile]:
    """Those whose sums fit their registers, and whose rows fit shared memory: `held` tiles, and two steps."""
    width, size = _width(max(a.head_size, a.value_size)), a.element.itemsize
    fitting = [
        each
        for each in tiles
        if each.height * width <= each.most_elements
        and (held * each.height + 4 * each.step) * width * size <= gpu.shared_bytes
    ]
    return fitting or [tiles[-1]._replace(stages=1)]


def query_tiles(a: Attention, gpu: DeviceInfo) -> list[AttentionTile]:
    return _fitting(tuning.QUERY_TILES[a.element.itemsize], a, gpu, 1 + a.backward)


def key_tiles(a: Attention, gpu: DeviceInfo) -> list[AttentionTile]:
    return _fitting(tuning.KEY_TILES[a.element.itemsize], a, gpu, 2)


def _choose(tiles: Sequence[AttentionTile], matrices: int, rows: int, gpu: DeviceInfo) -> AttentionTile:
    """The tallest that is not half empty and leaves few multiprocessors idle."""
    for tile in tiles:
        if 2 * rows > tile.height and 2 * matrices * ceil_div(rows, tile.height) > gpu.multiprocessors:
            return tile
    return tiles[-1]


def _plan_spans(a: Attention, mask: Pointer, gpu: DeviceInfo) -> Launch:
    height = tuning.SPAN_ROWS
    variant = Variant(span_kernel, (mask, _SPANS), (("HEIGHT", height),), warps=4, stages=1)
    integers = a.masks[1], a.queries, a.keys, a.reach, *a.mask, a.mask_column
    return Launch(variant, math.prod(a.masks) * ceil_div(a.queries, height), integers, gpu.architecture)


def plan_launches(problem: AttentionProblem, gpu: DeviceInfo, choose: _Choose = _choose) -> Launches:
    a, masked = problem.attention, problem.attention.masking is not Mask.NONE
    vector = VECTOR_BYTES // a.element.itemsize if problem.aligned else 1
    rows, mask = (
        Pointer(a.element, vector * a.element.itemsize),
        Pointer(a.mask_element, a.mask_element.itemsize),
    )
    pointers = rows, rows, rows, mask, _SPANS, rows, rows, rows, _STATISTICS
    spans_strides = 3 * a.queries * a.masks[1] * (a.masks[0] > 1), 3 * a.queries * (a.masks[1] > 1)
    sizes = a.heads, a.group, a.queries, a.keys, a.reach, float_bits(a.scale)
    integers = *sizes, *spans_strides, *a.mask, a.mask_column, *a.query, *a.key, *a.value, *a.grad

    def launch(kernel: Any, tile: AttentionTile, programs: int, own: Sequence[int], last: Any) -> Launch:
        constants = (
            ("HEIGHT", tile.height),
            ("HEAD_SIZE", a.head_size),
            ("HEAD_WIDTH", _width(a.head_size)),
            ("VALUE_SIZE", a.value_size),
            ("VALUE_WIDTH", _width(a.value_size)),
            ("VECTOR", vector),
            ("MASKED", masked),
            ("FAST", a.element in HALVES and gpu.architecture > 0),
            last,
        )
        variant = Variant(kernel, pointers, constants, tile.warps, stages=tile.stages)
        return Launch(variant, programs, (*integers, *own), gpu.architecture)

    matrices, height = a.batch * a.heads // a.packed, a.queries * a.packed
    tile = choose(query_tiles(a, gpu), matrices, height, gpu)
    own = *a.out, *a.query_grad, a.packed
    queries = launch(
        query_kernel, tile, matrices * ceil_div(height, tile.height), own, ("BACKWARD", a.backward)
    )
    keys = None
    if a.backward:
        matrices = a.batch * a.heads // a.group
        tile = choose(key_tiles(a, gpu), matrices, a.keys, gpu)
        programs = matrices * ceil_div(a.keys, tile.height)
        keys = launch(key_kernel, tile, programs, (*a.key_grad, *a.value_grad), ("STEP", tile.step))
    return Launches(_plan_spans(a, mask, gpu) if masked else None, queries, keys)


def plan(problem: AttentionProblem, choose: _Choose = _choose) -> Kernel:
    a, launches = problem.attention, plan_launches(problem, target_of(problem.device), choose)
    spans_size, statistics_size = 3 * math.prod(a.masks) * a.queries, 3 * a.batch * a.heads * a.queries

    def run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, out: Tensor, *grads: Tensor) -> None:
        spans = None
        if launches.spans:
            launches.spans(mask, spans := query.new_empty(spans_size, dtype=torch.int32))
        if launches.keys is None:
            return launches.queries(query, key, value, mask, spans, out, None, None, None)
        grad, query_grad, key_grad, value_grad = grads
        statistics = query.new_empty(statistics_size, dtype=torch.float32)
        launches.queries(query, key, value, mask, spans, out, grad, query_grad, statistics)
        launches.keys(query, key, value, mask, spans, grad, key_grad, value_grad, statistics)

    return Kernel(f"fused, in tiles of {dict(launches.queries.variant.constants)['HEIGHT']} queries", run)


def every_kernel(problem: AttentionProblem) -> list[Kernel]:
    """With each tile. All must give the same bits."""
    a, gpu = problem.attention, target_of(problem.device)
    count = max(len(query_tiles(a, gpu)), len(key_tiles(a, gpu)))
    return [plan(problem, lambda tiles, *_, at=at: tiles[at % len(tiles)]) for at in range(count)]  # type: ignore[misc]
