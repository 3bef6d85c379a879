"""Plans attention for the `triton` backend. A call is up to three launches:

    span_kernel    masks.py     if there is a mask, finds the range of keys that each query sees
    query_kernel   queries.py   computes the result, or in the backward pass the queries' gradient
    key_kernel     keys.py      in the backward pass, computes the gradients of the keys and the values

A *tile* is the queries or keys that one Triton program (a thread block) holds. A `Program`, in contrast, is a
call's list of launches. No choice made here changes a bit of the result: the softmax always takes the same
blocks of keys, and skipping a block that the queries cannot see changes nothing.
"""

from __future__ import annotations

from typing import Any

import torch

from torch_reduce_ops._backends.gpu import DeviceInfo, has_pdl, uses_tma
from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._backends.triton.builder import TensorArgument, TritonBuilder, pointer
from torch_reduce_ops._backends.triton.launch import Tiled, float_bits, tma_layout
from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div
from torch_reduce_ops._core.program import Program

from ...tile_check import tiles_agree
from ..problem import BACKWARD_BUFFERS, KEYS_PER_BLOCK, Attention, AttentionProblem, Strides
from . import tuning
from .keys import key_kernel
from .masks import span_kernel
from .queries import query_kernel
from .tiles import fastest, key_tiles, padded_width, query_tiles


def _common_arguments(builder: TritonBuilder, problem: AttentionProblem) -> dict[str, Any]:
    """Returns the arguments that mean the same to every kernel. `query_kernel` explains each of them."""
    attention, element = problem.attention, problem.attention.element
    vector = VECTOR_BYTES // element.itemsize if problem.aligned else 1
    arguments: dict[str, Any] = {}
    for name in BACKWARD_BUFFERS:
        buffer = name if name in attention.buffers else None
        arguments[name] = pointer(buffer, element, vector * element.itemsize)
        arguments[f"{name}_strides"] = getattr(attention, name)
    for name in ("heads", "group_size", "queries", "keys", "causal_offset", "mask_column_stride"):
        arguments[name] = getattr(attention, name)
    # The backward pass keeps three numbers per query, which `query_kernel` writes and `key_kernel` reads.
    statistics_shape = attention.batch, attention.heads, 3, attention.queries
    statistics = builder.temporary(statistics_shape, torch.float32) if attention.backward else None
    return arguments | {
        "mask": pointer("mask", attention.mask_element),
        "spans": pointer(None, torch.int32),
        "spans_strides": Strides(),
        "statistics": pointer(statistics, torch.float32),
        "scale_bits": float_bits(attention.scale),
        "HEAD_SIZE": attention.head_size,
        "HEAD_WIDTH": padded_width(attention.head_size),
        "VALUE_SIZE": attention.value_size,
        "VALUE_WIDTH": padded_width(attention.value_size),
        "VECTOR": vector,
        "MASKED": problem.has_mask,
        "FAST": element in HALVES and builder.gpu.architecture > 0,  # 0 is Triton's interpreter.
        "PDL": has_pdl(builder.gpu.architecture),
    }


def _add_span_kernel(builder: TritonBuilder, attention: Attention, arguments: dict[str, Any]) -> None:
    """Adds the launch that finds each query's span, which is the range of keys that the mask lets it see.

    It also updates `arguments`, so that the later kernels are passed the spans.
    """
    # A mask that is broadcast over the batch or the heads is read only once.
    batch = attention.batch if attention.mask.batch else 1
    heads = attention.heads if attention.mask.head else 1
    spans = builder.temporary((batch, heads, attention.queries, 3), torch.int32)
    strides = Strides(spans.strides[0] if batch > 1 else 0, spans.strides[1] if heads > 1 else 0)
    arguments.update(spans=pointer(spans, torch.int32), spans_strides=strides)
    programs = batch * heads * ceil_div(attention.queries, tuning.SPAN_ROWS)
    builder.launch(span_kernel, programs, 4, stages=1, **arguments, mask_heads=heads, HEIGHT=tuning.SPAN_ROWS)


def _value_parts(attention: Attention, programs: int, gpu: DeviceInfo) -> int:
    """Returns how many blocks share each tile of queries, by taking a part of the values' columns each.

    That puts idle multiprocessors to work where few blocks walk the keys, as in decoding.
    """
    parts, leftover = divmod(attention.value_size, tuning.VALUE_PART_COLUMNS)
    return 1 if leftover or attention.backward or programs * parts > gpu.multiprocessors else parts


def _tma_arguments(problem: AttentionProblem, gpu: DeviceInfo, value_parts: int) -> dict[str, TensorArgument]:
    """Returns the key's and the value's descriptors for TMA (sm_90's copy engine), or {} to do without."""
    attention, arguments = problem.attention, {}
    is_worthwhile = attention.element in HALVES and attention.queries >= tuning.FEWEST_TMA_QUERIES
    if not (uses_tma(gpu.architecture) and problem.aligned and is_worthwhile):
        return {}
    for name, size in (("key", attention.head_size), ("value", attention.value_size)):
        shape = attention.batch, attention.key_heads, attention.keys, size
        layout = tma_layout(shape, (*getattr(attention, name), 1), attention.element)
        if not layout:
            return {}
        block = 1, 1, KEYS_PER_BLOCK, padded_width(size // value_parts if name == "value" else size)
        arguments[name] = TensorArgument(name, Tiled(attention.element, block), layout)
    return arguments


def program_of(problem: AttentionProblem, gpu: DeviceInfo, tile_index: int | None = None) -> Program:
    """Returns the launches. Each kernel gets its fastest tile, or the one at `tile_index` in its list."""
    attention, builder = problem.attention, TritonBuilder(problem.device, gpu)
    arguments = _common_arguments(builder, problem)
    if problem.has_mask:
        _add_span_kernel(builder, attention, arguments)

    # Query heads that share a key head are packed into the same tiles. A mask that differs between heads
    # rules that out, since their blocks of keys may then start at different keys.
    packed_heads = 1 if attention.mask.head else attention.group_size
    matrices, rows = attention.batch * attention.heads // packed_heads, attention.queries * packed_heads
    tiles = query_tiles(problem, gpu)
    tile = fastest(tiles, matrices, rows, gpu) if tile_index is None else tiles[tile_index % len(tiles)]
    name, programs = f"fused, in tiles of {tile.height} queries", matrices * ceil_div(rows, tile.height)
    parts = _value_parts(attention, programs, gpu)
    part_size = attention.value_size // parts
    by_tma = _tma_arguments(problem, gpu, parts)
    builder.launch(
        query_kernel,
        programs * parts,
        tile.warps,
        tile.stages,
        **{**arguments, **by_tma, "VALUE_SIZE": part_size, "VALUE_WIDTH": padded_width(part_size)},
        HEIGHT=tile.height,
        PACKED_HEADS=packed_heads,
        VALUE_PARTS=parts,
        TMA=bool(by_tma),
        BACKWARD=attention.backward,
    )
    if attention.backward:
        tiles, matrices, rows = key_tiles(problem, gpu), attention.batch * attention.key_heads, attention.keys
        tile = fastest(tiles, matrices, rows, gpu) if tile_index is None else tiles[tile_index % len(tiles)]
        programs = matrices * ceil_div(rows, tile.height)
        builder.launch(
            key_kernel, programs, tile.warps, tile.stages, **arguments, HEIGHT=tile.height, STEP=tile.step
        )
    return builder.build(name)


def plan(problem: AttentionProblem) -> Program:
    gpu = target_of(problem.device)
    if tiles_agree("attention", problem.device, problem.attention.element):
        return program_of(problem, gpu)
    # This GPU's bits depend on the tile, so every call takes the smallest one, which always fits. Claiming a
    # single multiprocessor keeps `_value_parts` from splitting the values' columns.
    return program_of(problem, gpu._replace(multiprocessors=1), tile_index=-1)


def every_program(problem: AttentionProblem) -> list[Program]:
    """Returns a Program for each tile, with the values' columns whole and in parts, for `tile_check.py`."""
    gpu = target_of(problem.device)
    gpus = [gpu._replace(multiprocessors=1)]
    if not problem.attention.backward:  # With multiprocessors to spare, the values are taken in parts.
        gpus.append(gpu._replace(multiprocessors=1 << 30))
    tile_count = max(len(query_tiles(problem, gpu)), len(key_tiles(problem, gpu)))
    return [program_of(problem, resized, index) for index in range(tile_count) for resized in gpus]
