"""Attention in Triton: chooses the tiles, by rule, and strings the launches together."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import DeviceInfo, has_pdl, uses_tma
from torch_reduce_ops._backends.triton import target_of, tuning
from torch_reduce_ops._backends.triton.launch import Launch, Pointer, Tiled, Variant, float_bits, tma_layout
from torch_reduce_ops._backends.triton.steps import Scratch, Step, kernel_of_steps
from torch_reduce_ops._backends.triton.tuning import AttentionTile
from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two

from ...tile_check import tiles_agree
from ..problem import BLOCK, Attention, AttentionProblem, Mask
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


def _fitting(
    tiles: Sequence[AttentionTile], problem: AttentionProblem, gpu: DeviceInfo, held: int
) -> list[AttentionTile]:
    """Those whose sums fit their registers, and whose rows fit shared memory: `held` tiles, and two steps."""
    a = problem.attention
    width, size = _width(max(a.head_size, a.value_size)), a.element.itemsize

    def shared_bytes(tile: AttentionTile, stages: int) -> int:
        return (held * tile.height + 2 * stages * tile.step) * width * size

    def paired(tile: AttentionTile) -> AttentionTile:
        """Two programs on a multiprocessor gain more than a third stage."""
        gains = shared_bytes(tile, 2) <= gpu.shared_bytes // 2 < shared_bytes(tile, tile.stages)
        return tile._replace(stages=2) if gains else tile

    # Misaligned blocks are not pipelined, so keys and values share a place. For wgmma, ptxas 12 may then
    # leave the second one's descriptor unset.
    safe = problem.aligned or a.element not in HALVES
    fitting = [
        paired(each)
        for each in tiles
        if each.height * width <= each.most_elements
        and shared_bytes(each, 2) <= gpu.shared_bytes
        and (safe or each.height < tuning.WARPGROUP_TILE[0])
    ]
    return fitting or [tiles[-1]._replace(stages=1)]


def query_tiles(problem: AttentionProblem, gpu: DeviceInfo) -> list[AttentionTile]:
    a = problem.attention
    return _fitting(tuning.QUERY_TILES[a.element.itemsize], problem, gpu, 1 + a.backward)


def key_tiles(problem: AttentionProblem, gpu: DeviceInfo) -> list[AttentionTile]:
    return _fitting(tuning.KEY_TILES[problem.attention.element.itemsize], problem, gpu, 2)


def _choose(tiles: Sequence[AttentionTile], matrices: int, rows: int, gpu: DeviceInfo) -> AttentionTile:
    """The tallest that is not half empty and leaves few multiprocessors idle."""
    for tile in tiles:
        # sm_90 takes a tile of this height with an instruction that is the faster even for one row.
        if gpu.architecture == 90 and (tile.height, tile.warps) == tuning.WARPGROUP_TILE:
            return tile
        if 2 * rows > tile.height and 2 * matrices * ceil_div(rows, tile.height) > gpu.multiprocessors:
            return tile
    return tiles[-1]


def _value_parts(a: Attention, programs: int, gpu: DeviceInfo) -> int:
    """Where few programs walk the keys, idle multiprocessors take some of the values' columns."""
    parts = a.value_size // tuning.VALUE_PART
    splits = a.value_size % tuning.VALUE_PART == 0 and not a.backward
    return parts if splits and programs * parts <= gpu.multiprocessors else 1


def _tma_layouts(problem: AttentionProblem, gpu: DeviceInfo) -> list[Any]:
    """Of the keys and the values, or none."""
    a = problem.attention
    layouts = [
        tma_layout((a.batch, a.heads // a.group, a.keys, size), (*strides, 1), a.element)
        for size, strides in ((a.head_size, a.key), (a.value_size, a.value))
    ]
    suits = uses_tma(gpu.architecture) and problem.aligned and a.element in HALVES
    return layouts if suits and all(layouts) and a.queries >= tuning.FEWEST_TMA_QUERIES else []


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
    spans_strides = 3 * a.queries * a.masks[1] * (a.masks[0] > 1), 3 * a.queries * (a.masks[1] > 1)
    sizes = a.heads, a.group, a.queries, a.keys, a.reach, float_bits(a.scale)
    integers = *sizes, *spans_strides, *a.mask, a.mask_column, *a.query, *a.key, *a.value, *a.grad

    def variant(kernel: Any, tile: AttentionTile, value_size: int, tma: bool, /, **own: Any) -> Variant:
        widths = _width(a.head_size), _width(value_size)
        cache = [Tiled(a.element, (1, 1, BLOCK, width)) if tma else rows for width in widths]
        constants = (
            ("HEIGHT", tile.height),
            ("HEAD_SIZE", a.head_size),
            ("HEAD_WIDTH", widths[0]),
            ("VALUE_SIZE", value_size),
            ("VALUE_WIDTH", widths[1]),
            ("VECTOR", vector),
            ("MASKED", masked),
            ("FAST", a.element in HALVES and gpu.architecture > 0),
            ("PDL", has_pdl(gpu.architecture)),
            *own.items(),
        )
        pointers = *cache, rows, mask, _SPANS, rows, rows, rows, _STATISTICS
        return Variant(kernel, pointers, constants, tile.warps, stages=tile.stages)

    matrices, height = a.batch * a.heads // a.packed, a.queries * a.packed
    tile, layouts = choose(query_tiles(problem, gpu), matrices, height, gpu), _tma_layouts(problem, gpu)
    programs = matrices * ceil_div(height, tile.height)
    parts, tma = _value_parts(a, programs, gpu), bool(layouts)
    own = {"PACKED": a.packed, "PARTS": parts, "TMA": tma, "BACKWARD": a.backward}
    over_queries = variant(query_kernel, tile, a.value_size // parts, tma, **own)
    queries = Launch(
        over_queries, programs * parts, (*integers, *a.out, *a.query_grad), gpu.architecture, layouts
    )
    keys = None
    if a.backward:
        matrices = a.batch * a.heads // a.group
        tile = choose(key_tiles(problem, gpu), matrices, a.keys, gpu)
        over_keys = variant(key_kernel, tile, a.value_size, False, STEP=tile.step)
        programs = matrices * ceil_div(a.keys, tile.height)
        keys = Launch(over_keys, programs, (*integers, *a.key_grad, *a.value_grad), gpu.architecture)
    return Launches(_plan_spans(a, mask, gpu) if masked else None, queries, keys)


def _kernel(problem: AttentionProblem, launches: Launches) -> Kernel:
    a = problem.attention
    query, key, value, mask, out, grad, query_grad, key_grad, value_grad = range(9)
    tensors = 9 if a.backward else 5
    spans, statistics = tensors, tensors + 1
    scratch = [
        Scratch(torch.int32, 3 * math.prod(a.masks) * a.queries * (launches.spans is not None)),
        Scratch(torch.float32, 3 * a.batch * a.heads * a.queries * a.backward),
    ]
    steps, inputs = [Step(launches.spans, (mask, spans))] if launches.spans else [], (key, value, query, mask)
    if launches.keys:
        steps.append(Step(launches.queries, (*inputs, spans, out, grad, query_grad, statistics)))
        steps.append(Step(launches.keys, (*inputs, spans, grad, key_grad, value_grad, statistics)))
    else:
        steps.append(Step(launches.queries, (*inputs, spans, out, -1, -1, -1)))
    name = f"fused, in tiles of {dict(launches.queries.variant.constants)['HEIGHT']} queries"
    return kernel_of_steps(name, problem.device, tensors, steps, scratch)


def plan(problem: AttentionProblem) -> Kernel:
    gpu = target_of(problem.device)
    if tiles_agree("attention", problem.device, problem.attention.element):
        return _kernel(problem, plan_launches(problem, gpu))
    # The smallest tile fits every call. With no multiprocessor to spare, the values stay whole.
    return _kernel(
        problem, plan_launches(problem, gpu._replace(multiprocessors=1), lambda tiles, *_: tiles[-1])
    )


def every_kernel(problem: AttentionProblem) -> list[Kernel]:
    """With each tile, and the values' columns whole or in parts. All must give the same bits."""
    a, gpu = problem.attention, target_of(problem.device)

    def nth(at: int) -> _Choose:
        return lambda tiles, *_: tiles[at % len(tiles)]

    return [
        _kernel(problem, plan_launches(problem, gpu._replace(multiprocessors=count), nth(at)))
        for at in range(max(len(query_tiles(problem, gpu)), len(key_tiles(problem, gpu))))
        for count in (1, 1 << 30)[: 2 - a.backward]
    ]
