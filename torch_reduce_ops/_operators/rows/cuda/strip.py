"""Plans csrc/cuda/rows/strip.cuh, which holds many columns, or short misaligned rows, in shared memory.

The tensor is (outer, length, inner), and each formula runs down a column of `length` elements. Short rows are
the case of an `inner` of 1. These terms are the kernel's too:

- An outer is one (length, inner) matrix, and a section is one row of that matrix.
- A block takes several whole outers, or else a strip: some neighbouring columns of one outer.
- To stage is to copy to shared memory. A piece is the sections that a block stages at a time.
- Long columns are resident if the blocks of a cluster hold them whole, one piece per block. Otherwise they
  are streamed: staged again for each pass, in rounds in which each block takes several pieces in turn.
- A chunk is 8192 sections, which a sum adds as one binary tree (docs/order.md).
- A run is 32 sections of one column, which one thread reduces, in batches of 8.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch_reduce_ops._backends.cuda.launch import (
    LaunchConfig,
    SmallDivisor,
    launch_config,
    small_divisor,
    staging_pitch,
)
from torch_reduce_ops._backends.gpu import WARP, DeviceInfo, Divisor, divisor
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.geometry import (
    VECTOR_BYTES,
    ceil_div,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import NORMS, Formula, Rows
from . import tuning
from .launch import MAX_THREADS, SECTOR_BYTES, RowLaunch, max_cluster_blocks, max_shared_bytes

# These must agree with the kernel.
_BATCH_SECTIONS, _RUN_SECTIONS, _MAX_PIECES_PER_ROUND = 8, 32, 16
_FLOAT_BYTES = 4


class StripMemory(NamedTuple):
    input_pitch: int
    grad_pitch: int
    grad: int
    out: int
    parameters: int
    parameter_grads: int
    run_totals: int
    piece_totals: int
    inbox: int


@mirrors("cuda/rows/params.h")
class StripParams(NamedTuple):
    """csrc/cuda/rows/params.h says what each field means, here and in StripMemory."""

    config: LaunchConfig
    rows: Rows
    strips: Divisor
    all_outers: int
    outers: int
    across: SmallDivisor
    width: SmallDivisor
    down: SmallDivisor
    steps: int
    piece: int
    pieces: int
    visits: int
    run_sections: int
    rotation_per_outer: int
    rotation_mask: int
    threads_per_range: SmallDivisor
    parameter_grad_floats: SmallDivisor
    memory: StripMemory


class _Tile(NamedTuple):
    """The (outers, piece, across) that a block stages at a time, and how a cluster covers the length."""

    outers: int
    piece: int  # In sections.
    across: int  # The columns that the block takes in each outer.
    cluster_blocks: int = 1
    pieces: int = 1  # How many a block stages per round, before the cluster combines its blocks' totals.


def _pitch(stride_bytes: int, range_bytes: int) -> int:
    """Returns the step in shared memory between contiguous ranges that lie `stride_bytes` apart."""
    return range_bytes if stride_bytes == range_bytes else staging_pitch(range_bytes, stride_bytes)


def _lay_out(rows: Rows, tile: _Tile) -> tuple[StripMemory, int]:
    """Returns the layout of a block's shared memory, and its size in bytes."""
    itemsize, is_strip, width = rows.element.itemsize, tile.across < rows.inner, tile.outers * tile.across
    outer_bytes = tile.piece * rows.inner * itemsize
    if is_strip:
        input_pitch = grad_pitch = _pitch(rows.inner * itemsize, tile.across * itemsize)
    elif rows.inner > 1:
        input_pitch = grad_pitch = outer_bytes
    else:
        input_pitch = _pitch(rows.input_stride * itemsize, outer_bytes)
        grad_pitch = _pitch(rows.grad_stride * itemsize, outer_bytes)
    ranges, runs = tile.piece if is_strip else tile.outers, ceil_div(tile.piece, _RUN_SECTIONS)
    stages_out, has_several_pieces = rows.writes_rows and not is_strip, tile.piece < rows.length
    parameters = int(rows.formula in NORMS) + int(rows.formula is Formula.LAYER_NORM and not rows.backward)
    # The input, and then the arrays in StripMemory's order. A spare vector allows for misalignment.
    sizes = [
        ranges * input_pitch + VECTOR_BYTES,
        ranges * grad_pitch + VECTOR_BYTES if rows.reads_grad else 0,
        width * tile.piece * rows.result.itemsize + VECTOR_BYTES if stages_out else 0,
        _FLOAT_BYTES * parameters * rows.length,
        _FLOAT_BYTES * rows.parameter_grads * width * rows.length,
        _FLOAT_BYTES * 2 * runs * width if runs > 1 else 0,
        _FLOAT_BYTES * tile.pieces * width if has_several_pieces else 0,
        _FLOAT_BYTES * 2 * tile.cluster_blocks * width if has_several_pieces else 0,
    ]
    *offsets, total = itertools.accumulate(round_up(size, VECTOR_BYTES) for size in sizes)
    return StripMemory(input_pitch, grad_pitch, *offsets), total


def _shared_bytes(rows: Rows, tile: _Tile) -> int:
    return _lay_out(rows, tile)[1]


def _even_strip_columns(rows: Rows, max_columns: int) -> int:
    """Returns the width that cuts an outer evenly into the fewest strips, in whole sectors if it can."""
    step = min(previous_power_of_two(max_columns), SECTOR_BYTES // rows.element.itemsize)
    strips = ceil_div(rows.inner, max_columns // step * step)
    return min(round_up(ceil_div(rows.inner, strips), step), rows.inner)


def _strip_columns(rows: Rows, section_bytes: int) -> int:
    """Returns the width of strips of about `section_bytes`. A section of up to 1.5 times that is not cut."""
    max_columns = section_bytes // rows.element.itemsize
    return rows.inner if 2 * rows.inner <= 3 * max_columns else _even_strip_columns(rows, max_columns)


def _whole_columns_tile(rows: Rows, gpu: DeviceInfo) -> _Tile:
    """Returns the widest tile of whole columns that fits a block, and still leaves blocks for the whole GPU.

    If none fits, it returns a tile of one column.
    """

    def tile_of(width: int) -> _Tile:
        if width < rows.inner:
            return _Tile(1, rows.length, _even_strip_columns(rows, width))
        outers = width // rows.inner
        # A block that sums parameter gradients needs a power of two of rows, to match a node of the tree.
        step = previous_power_of_two(outers if rows.parameter_grads else min(outers, WARP))
        return _Tile(outers // step * step, rows.length, rows.inner)

    max_width = MAX_THREADS if rows.length > _RUN_SECTIONS else MAX_THREADS * tuning.MAX_STRIP_STEPS
    max_width = min(max_width, rows.count, max(rows.count // gpu.multiprocessors, WARP))
    best_width = bisect.bisect(
        range(1, max_width + 1),
        tuning.STRIP_TILE_BYTES,
        key=lambda width: _shared_bytes(rows, tile_of(width)),
    )
    return tile_of(max(best_width, 1))


def _resident_tiles(rows: Rows, gpu: DeviceInfo, section_bytes: int) -> Iterator[_Tile]:
    """Yields ever larger tiles with which a cluster holds the whole length at once."""
    shortest = next_power_of_two(ceil_div(rows.length, max_cluster_blocks(gpu)))
    piece, across = max(shortest, tuning.MIN_STRIP_PIECE_SECTIONS), _strip_columns(rows, section_bytes)
    while piece <= CHUNK:
        yield _Tile(1, min(piece, rows.length), across, ceil_div(rows.length, piece))
        piece *= 2


def _streamed_tiles(rows: Rows, gpu: DeviceInfo, section_bytes: int) -> Iterator[_Tile]:
    """Yields ever larger tiles that are staged again for each pass.

    In each round, a block's pieces together make a chunk, or else its whole share of the length.
    """
    piece, across = CHUNK // _MAX_PIECES_PER_ROUND, _strip_columns(rows, section_bytes)
    round_sections = min(max(next_power_of_two(ceil_div(rows.length, max_cluster_blocks(gpu))), piece), CHUNK)
    cluster_blocks = min(max_cluster_blocks(gpu), ceil_div(rows.length, round_sections))
    while piece <= round_sections:
        yield _Tile(1, piece, across, cluster_blocks, round_sections // piece)
        piece *= 2


def _best_tile(rows: Rows, gpu: DeviceInfo, growing_tiles: Iterable[_Tile]) -> _Tile | None:
    """Returns the largest tile within the preferred size, or else the smallest if it fits, or else None."""
    best, max_bytes = None, min(tuning.MAX_STRIP_BYTES, max_shared_bytes(gpu))
    for tile in growing_tiles:
        if _shared_bytes(rows, tile) > max_bytes:
            break
        best, max_bytes = tile, tuning.STRIP_PIECE_BYTES
    return best


def _choose_tile(rows: Rows, gpu: DeviceInfo) -> _Tile:
    """Prefers whole columns in one block, then columns that a cluster holds, and last streamed ones."""
    tile = _whole_columns_tile(rows, gpu)
    if rows.inner == 1 or tile.across >= _strip_columns(rows, tuning.RESIDENT_SECTION_BYTES[0]):
        return tile
    candidates = [_resident_tiles(rows, gpu, width) for width in tuning.RESIDENT_SECTION_BYTES]
    candidates += [
        _streamed_tiles(rows, gpu, width) for width in (tuning.STREAMED_SECTION_BYTES, VECTOR_BYTES)
    ]
    return next(filter(None, (_best_tile(rows, gpu, tiles) for tiles in candidates)))


def _threads_down(sections: int, max_threads: int) -> int:
    """Returns how many threads share a column: the least wasteful number from half `max_threads` up to it."""

    def cost(threads: int) -> int:
        if threads == 1:
            return round_up(sections, _BATCH_SECTIONS) + tuning.STRIP_THREAD_COST_ELEMENTS
        return round_up(sections, threads * _RUN_SECTIONS) + threads * tuning.STRIP_THREAD_COST_ELEMENTS

    return min(range(ceil_div(max_threads, 2), max_threads + 1), key=cost)


def plan_strip(rows: Rows, gpu: DeviceInfo) -> RowLaunch:
    tile = _choose_tile(rows, gpu)
    memory, shared_bytes = _lay_out(rows, tile)
    width, runs = tile.outers * tile.across, ceil_div(tile.piece, _RUN_SECTIONS)
    strips, all_outers = ceil_div(rows.inner, tile.across), rows.count // rows.inner
    blocks = ceil_div(all_outers, tile.outers) * strips * tile.cluster_blocks

    ideal_threads = MAX_THREADS
    if blocks > gpu.multiprocessors:
        ideal_threads = min(max(shared_bytes // tuning.STRIP_BYTES_PER_THREAD, WARP), MAX_THREADS)
    down = _threads_down(tile.piece, max(1, min(ceil_div(ideal_threads, width), MAX_THREADS // width, runs)))
    steps = ceil_div(width, round_up(ideal_threads, WARP)) if runs == 1 else 1
    threads = round_up(ceil_div(width * down, steps), WARP)

    # Outers that lie a multiple of 16 bytes apart would start in the same banks of shared memory, and so
    # would the runs of a column. Their threads therefore start at different sections, which is called a
    # rotation.
    outers_rotate = strips == 1 and memory.input_pitch % VECTOR_BYTES == 0
    rotations = min(previous_power_of_two(tile.piece), _RUN_SECTIONS) if outers_rotate or down > 1 else 1

    range_bytes = (tile.across if strips > 1 else tile.piece * rows.inner) * rows.element.itemsize
    visits = ceil_div(rows.length, tile.piece * tile.pieces * tile.cluster_blocks) * tile.pieces
    params = StripParams(
        config=launch_config(gpu, blocks, (threads,), shared_bytes, cluster_blocks=tile.cluster_blocks),
        rows=rows,
        strips=divisor(strips),
        all_outers=all_outers,
        outers=tile.outers,
        across=small_divisor(tile.across),
        width=small_divisor(width),
        down=small_divisor(down),
        steps=steps,
        piece=tile.piece,
        pieces=tile.pieces,
        visits=visits,
        run_sections=min(round_up(tile.piece, max(rotations, _BATCH_SECTIONS)), _RUN_SECTIONS),
        rotation_per_outer=down if outers_rotate else 0,
        rotation_mask=rotations - 1,
        threads_per_range=small_divisor(min(ceil_div(range_bytes + VECTOR_BYTES - 1, VECTOR_BYTES), threads)),
        parameter_grad_floats=small_divisor(max(1, rows.parameter_grads * rows.length)),
        memory=memory,
    )
    return RowLaunch("strip", params, group=tile.outers, streamed=visits > 1)
