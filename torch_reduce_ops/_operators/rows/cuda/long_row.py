"""Plans csrc/cuda/rows/long_row.cuh, which holds a row in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cuda import tuning
from torch_reduce_ops._backends.cuda.launch import LaunchConfig, launch_config
from torch_reduce_ops._backends.gpu import WARP, DeviceInfo
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import Rows
from .launch import MOST_THREADS, Launch, most_blocks, most_shared_bytes

# As the kernel is compiled.
_TILE, _MOST_CHUNKS = 1024, 32
_SCHEDULERS = 4


@mirrors("cuda/rows/params.h")
class LongRowParams(NamedTuple):
    config: LaunchConfig
    rows: Rows
    piece: int
    rows_ahead: int


def _shared_bytes(rows: Rows, piece: int) -> int:
    return (piece * rows.element.itemsize + 2 * VECTOR_BYTES) * rows.operands


def _cluster_blocks(rows: Rows, gpu: DeviceInfo, tiles: int, tile_bytes: int) -> int:
    fewest, most = (ceil_div(tiles, each // tile_bytes) for each in tuning.LONG_PIECE_BYTES)
    # Of those, the number whose pieces leave the fewest warps idle.
    even = min(range(fewest, most + 1), key=lambda blocks: blocks * ceil_div(tiles, blocks * _SCHEDULERS))
    spread = min(gpu.multiprocessors // rows.count, tiles // tuning.FEWEST_PIECE_TILES)
    return min(max(even, spread), most_blocks(gpu))


def plan_long_row(rows: Rows, gpu: DeviceInfo) -> Launch:
    tiles, tile_bytes = ceil_div(rows.length, _TILE), _TILE * rows.element.itemsize * rows.operands
    piece = ceil_div(tiles, _cluster_blocks(rows, gpu, tiles, tile_bytes)) * _TILE
    blocks, ahead = ceil_div(rows.length, piece), ceil_div(tuning.PREFETCH_BYTES, tiles * tile_bytes)
    streamed = rows.length > _MOST_CHUNKS * CHUNK or _shared_bytes(rows, piece) > most_shared_bytes(gpu)
    if streamed:
        chunks = min(tuning.LONG_PIECE_BYTES) // tile_bytes * _TILE // CHUNK
        blocks, piece, ahead = 1, max(chunks, 1) * CHUNK, 0
    per_warp = tuning.EXP_BYTES_PER_WARP if rows.takes_max else tuning.LONG_BYTES_PER_WARP
    if rows.count * blocks <= 2 * gpu.multiprocessors:
        per_warp = tile_bytes
    # A power of two loads a multiprocessor's schedulers evenly.
    warps = next_power_of_two(ceil_div(piece // _TILE * tile_bytes, max(per_warp, tile_bytes)))
    block, shared_bytes = (min(warps * WARP, MOST_THREADS),), _shared_bytes(rows, piece)
    config = launch_config(gpu, rows.count * blocks, block, shared_bytes, cluster_blocks=blocks)
    return Launch("long_row", LongRowParams(config, rows, piece, ahead), streamed=streamed)
