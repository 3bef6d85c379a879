"""Plans csrc/cuda/rows/strip.cuh, which holds many columns, or short rows, in shared memory."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch_reduce_ops._backends.cuda import tuning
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
from .launch import MOST_THREADS, SECTOR_BYTES, Launch, most_blocks, most_shared_bytes

# As the kernel is compiled.
MOST_INNER = (1 << 30) - 1
_BATCH, _RUN, _MOST_PIECES = 8, 32, 16


class StripMemory(NamedTuple):
    input_pitch: int
    grad_pitch: int
    grad: int
    out: int
    parameters: int
    terms: int
    subtrees: int
    pieces: int
    inbox: int


@mirrors("cuda/rows/params.h")
class StripParams(NamedTuple):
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
    run_lines: int
    rotation_per_outer: int
    rotation_mask: int
    threads_per_range: SmallDivisor
    terms: SmallDivisor
    memory: StripMemory


class _Tile(NamedTuple):
    """What a block stages at a time, and how its cluster covers the length."""

    outers: int
    piece: int
    across: int
    blocks: int = 1
    pieces: int = 1


def _pitch(stride: int, length: int) -> int:
    """In bytes, between staged ranges that lie `stride` apart."""
    return length if stride == length else staging_pitch(length, stride)


def _lay_out(rows: Rows, tile: _Tile) -> tuple[StripMemory, int]:
    """And its size."""
    size, is_strip, width = rows.element.itemsize, tile.across < rows.inner, tile.outers * tile.across
    if is_strip:
        ranges, pitches = tile.piece, [_pitch(rows.inner * size, tile.across * size)] * 2
    else:
        each = tile.piece * rows.inner * size
        strides = [each] * 2 if rows.inner > 1 else [rows.input_stride * size, rows.grad_stride * size]
        ranges, pitches = tile.outers, [_pitch(stride, each) for stride in strides]
    runs, shared = ceil_div(tile.piece, _RUN), tile.piece < rows.length
    parameters = (rows.formula in NORMS) + (rows.formula is Formula.LAYER_NORM and not rows.backward)
    sizes = [
        ranges * pitches[0] + VECTOR_BYTES,
        (ranges * pitches[1] + VECTOR_BYTES) * (rows.places.grad >= 0),
        (width * tile.piece * rows.result.itemsize + VECTOR_BYTES)
        * (not is_strip and not rows.one_result_each),
        4 * parameters * rows.length,
        4 * rows.parameter_grads * width * rows.length,
        4 * 2 * runs * width * (runs > 1),
        4 * tile.pieces * width * shared,
        4 * 2 * tile.blocks * width * shared,
    ]
    *offsets, total = itertools.accumulate(round_up(each, VECTOR_BYTES) for each in sizes)
    return StripMemory(*pitches, *offsets), total


def _evenly(rows: Rows, most: int) -> int:
    """The columns in each of the fewest strips of up to `most`, in whole sectors where it can."""
    step = min(previous_power_of_two(most), SECTOR_BYTES // rows.element.itemsize)
    return min(round_up(ceil_div(rows.inner, ceil_div(rows.inner, most // step * step)), step), rows.inner)


def _bytes(rows: Rows, tile: _Tile) -> int:
    return _lay_out(rows, tile)[1]


def _whole_columns(rows: Rows, gpu: DeviceInfo, room: int) -> _Tile:
    """As many as fit the room, and leave blocks for the whole GPU. One, if none fits."""

    def tile_of(width: int) -> _Tile:
        if width < rows.inner:
            return _Tile(1, rows.length, _evenly(rows, width))
        outers = width // rows.inner
        step = previous_power_of_two(outers if rows.parameter_grads else min(outers, WARP))
        return _Tile(outers // step * step, rows.length, rows.inner)

    most = MOST_THREADS if rows.length > _RUN else MOST_THREADS * tuning.MOST_STRIP_STEPS
    most = min(most, rows.count, max(rows.count // gpu.multiprocessors, WARP))
    fitting = bisect.bisect(range(1, most + 1), room, key=lambda width: _bytes(rows, tile_of(width)))
    return tile_of(max(fitting, 1))


def _across(rows: Rows, line_bytes: int) -> int:
    """Lines a little longer than that are not cut."""
    most = line_bytes // rows.element.itemsize
    return rows.inner if 2 * rows.inner <= 3 * most else _evenly(rows, most)


def _best(rows: Rows, gpu: DeviceInfo, tiles: Iterable[_Tile]) -> _Tile | None:
    """Of tiles that grow: the last that is as small as we like them, else the first if it fits at all."""
    best, most = None, min(tuning.LARGEST_STRIP_BYTES, most_shared_bytes(gpu))
    for tile in tiles:
        if _bytes(rows, tile) > (tuning.STRIP_PIECE_BYTES if best else most):
            break
        best = tile
    return best


def _held(rows: Rows, gpu: DeviceInfo, across: int) -> Iterator[_Tile]:
    """Those whose cluster holds the whole length at once."""
    piece = max(next_power_of_two(ceil_div(rows.length, most_blocks(gpu))), tuning.SHORTEST_STRIP_PIECE)
    while piece <= CHUNK:
        yield _Tile(1, min(piece, rows.length), across, ceil_div(rows.length, piece))
        piece *= 2


def _streamed(rows: Rows, gpu: DeviceInfo, across: int) -> Iterator[_Tile]:
    """In each round, a block's pieces make a chunk, or its whole share of the length."""
    piece = CHUNK // _MOST_PIECES
    span = min(max(next_power_of_two(ceil_div(rows.length, most_blocks(gpu))), piece), CHUNK)
    while piece <= span:
        yield _Tile(1, piece, across, min(most_blocks(gpu), ceil_div(rows.length, span)), span // piece)
        piece *= 2


def _choose_tile(rows: Rows, gpu: DeviceInfo) -> _Tile:
    whole = _whole_columns(rows, gpu, tuning.STRIP_TILE_BYTES)
    if rows.inner == 1 or whole.across >= _across(rows, tuning.HELD_LINE_BYTES[0]):
        return whole
    ways = [(_held, line) for line in tuning.HELD_LINE_BYTES]
    ways += [(_streamed, line) for line in (tuning.STREAMED_LINE_BYTES, VECTOR_BYTES)]
    return next(filter(None, (_best(rows, gpu, way(rows, gpu, _across(rows, line))) for way, line in ways)))


def _threads_down(lines: int, most: int) -> int:
    """From half of `most` on, the number that leaves the fewest lanes idle."""

    def cost(down: int) -> int:
        each = round_up(lines, _BATCH) if down == 1 else ceil_div(lines, down * _RUN) * _RUN
        return down * (each + tuning.STRIP_THREAD_COST)

    return min(range(ceil_div(most, 2), most + 1), key=cost)


def plan_strip(rows: Rows, gpu: DeviceInfo) -> Launch:
    tile, size = _choose_tile(rows, gpu), rows.element.itemsize
    memory, shared_bytes = _lay_out(rows, tile)
    width, runs = tile.outers * tile.across, ceil_div(tile.piece, _RUN)
    strips, all_outers = ceil_div(rows.inner, tile.across), rows.count // rows.inner
    blocks = ceil_div(all_outers, tile.outers) * strips * tile.blocks
    wanted = MOST_THREADS if blocks <= gpu.multiprocessors else shared_bytes // tuning.STRIP_BYTES_PER_THREAD
    wanted = min(max(wanted, WARP), MOST_THREADS)
    down = _threads_down(tile.piece, max(1, min(ceil_div(wanted, width), MOST_THREADS // width, runs)))
    steps = ceil_div(width, round_up(wanted, WARP)) if runs == 1 else 1
    threads = round_up(ceil_div(width * down, steps), WARP)
    # Outers that are whole vectors apart would start in the same banks.
    outer_rotates = strips == 1 and memory.input_pitch % VECTOR_BYTES == 0
    rotations = min(previous_power_of_two(tile.piece), _RUN) if outer_rotates or down > 1 else 1
    range_bytes = (tile.across if strips > 1 else tile.piece * rows.inner) * size
    visits = ceil_div(rows.length, tile.piece * tile.pieces * tile.blocks) * tile.pieces
    params = StripParams(
        launch_config(gpu, blocks, (threads,), shared_bytes, cluster_blocks=tile.blocks),
        rows,
        divisor(strips),
        all_outers,
        tile.outers,
        small_divisor(tile.across),
        small_divisor(width),
        small_divisor(down),
        steps,
        tile.piece,
        tile.pieces,
        visits,
        min(round_up(tile.piece, max(rotations, _BATCH)), _RUN),
        down * outer_rotates,
        rotations - 1,
        small_divisor(min(ceil_div(range_bytes + VECTOR_BYTES - 1, VECTOR_BYTES), threads)),
        small_divisor(max(1, rows.parameter_grads * rows.length)),
        memory,
    )
    return Launch("strip", params, tile.outers, visits > 1)
