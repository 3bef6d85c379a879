"""Plans csrc/cuda/rows/long_row.cuh, which holds a row in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cuda import tuning
from torch_reduce_ops._backends.cuda.launch import LaunchConfig, launch_config
from torch_reduce_ops._backends.gpu import WARP, DeviceInfo
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two, round_up
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import Rows
from .launch import MOST_THREADS, Launch, most_blocks, most_shared_bytes

# As the kernel is compiled.
_TILE, _MOST_CHUNKS = 1024, 32


@mirrors("cuda/rows/params.h")
class LongRowParams(NamedTuple):
    config: LaunchConfig
    rows: Rows
    piece: int
    rows_ahead: int


def _shared_bytes(rows: Rows, piece: int) -> int:
    return (piece * rows.element.itemsize + 2 * VECTOR_BYTES) * (1 + (rows.places.grad >= 0))


def plan_long_row(rows: Rows, gpu: DeviceInfo) -> Launch:
    tile_bytes = _TILE * rows.element.itemsize * (1 + (rows.places.grad >= 0))
    tiles, fitting = ceil_div(rows.length, _TILE), tuning.LONG_PIECE_BYTES // tile_bytes
    # Few rows are spread over more blocks, and over more warps in each.
    spread = min(gpu.multiprocessors // rows.count, tiles // tuning.FEWEST_PIECE_TILES)
    blocks = min(max(ceil_div(tiles, fitting), spread), most_blocks(gpu))
    piece = ceil_div(tiles, blocks) * _TILE
    blocks = ceil_div(rows.length, piece)
    streamed = rows.length > _MOST_CHUNKS * CHUNK or _shared_bytes(rows, piece) > most_shared_bytes(gpu)
    if streamed:
        blocks, piece = 1, round_up(fitting * _TILE // 2, CHUNK)
    few = rows.count * blocks <= 2 * gpu.multiprocessors
    per_warp = 1 if few else max(1, tuning.LONG_BYTES_PER_WARP // tile_bytes)
    # A power of two of warps loads a multiprocessor's four schedulers evenly.
    threads = min(next_power_of_two(ceil_div(piece // _TILE, per_warp)) * WARP, MOST_THREADS)
    ahead = 0 if streamed else ceil_div(tuning.LONG_PREFETCH_BYTES, tiles * tile_bytes)
    config = launch_config(gpu, rows.count * blocks, (threads,), _shared_bytes(rows, piece), cluster_blocks=blocks)
    return Launch("long_row", LongRowParams(config, rows, piece, ahead), streamed=streamed)
