"""Plans csrc/cuda/rows/long_row.cuh, which holds a long row in the shared memory of a block or a cluster.

Each block of the cluster holds one contiguous piece of the row, and each warp takes a tile of 1024 elements
of it at a time. A row that is too long even for a cluster is streamed: one block copies its pieces to shared
memory in turn, again for each pass. A streamed piece is whole chunks, which are the 8192 elements that a sum
adds as one binary tree.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cuda.launch import LaunchConfig, launch_config
from torch_reduce_ops._backends.gpu import WARP, DeviceInfo
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.geometry import VECTOR_BYTES, ceil_div, next_power_of_two
from torch_reduce_ops._core.recipe import CHUNK

from ..problem import Rows
from . import tuning
from .launch import MAX_THREADS, RowLaunch, max_cluster_blocks, max_shared_bytes

# These two must agree with the kernel.
_TILE_ELEMENTS = 1024
_MAX_RESIDENT_ELEMENTS = 32 * CHUNK  # The longest row that one reduction across a cluster takes.

_WARP_SCHEDULERS = 4  # Per multiprocessor.


@mirrors("cuda/rows/params.h")
class LongRowParams(NamedTuple):
    config: LaunchConfig
    rows: Rows
    piece: int
    prefetch_rows: int


def _shared_bytes(rows: Rows, piece: int) -> int:
    """Returns the room for a piece of each tensor that is read. Two more vectors allow for misalignment."""
    return (piece * rows.element.itemsize + 2 * VECTOR_BYTES) * rows.operands


def _blocks_per_row(rows: Rows, gpu: DeviceInfo, tiles: int, tile_bytes: int) -> int:
    """Returns how many blocks should share a row of `tiles` tiles, to give each a piece of a good size."""
    fewest = ceil_div(tiles, tuning.MAX_PIECE_BYTES // tile_bytes)
    most = ceil_div(tiles, tuning.MIN_PIECE_BYTES // tile_bytes)
    # Within that range, this number of blocks leaves the fewest warps idle.
    least_idle = min(
        range(fewest, most + 1), key=lambda blocks: blocks * ceil_div(tiles, blocks * _WARP_SCHEDULERS)
    )
    to_fill_the_gpu = min(gpu.multiprocessors // rows.count, tiles // tuning.MIN_PIECE_TILES)
    return min(max(least_idle, to_fill_the_gpu), max_cluster_blocks(gpu))


def plan_long_row(rows: Rows, gpu: DeviceInfo) -> RowLaunch:
    tiles = ceil_div(rows.length, _TILE_ELEMENTS)
    tile_bytes = _TILE_ELEMENTS * rows.element.itemsize * rows.operands
    piece = ceil_div(tiles, _blocks_per_row(rows, gpu, tiles, tile_bytes)) * _TILE_ELEMENTS
    blocks, prefetch_rows = ceil_div(rows.length, piece), ceil_div(tuning.PREFETCH_BYTES, tiles * tile_bytes)
    streamed = rows.length > _MAX_RESIDENT_ELEMENTS or _shared_bytes(rows, piece) > max_shared_bytes(gpu)
    if streamed:
        chunks_per_piece = max(tuning.MIN_PIECE_BYTES // tile_bytes * _TILE_ELEMENTS // CHUNK, 1)
        blocks, piece, prefetch_rows = 1, chunks_per_piece * CHUNK, 0

    bytes_per_warp = tuning.EXP_BYTES_PER_WARP if rows.takes_max else tuning.BYTES_PER_WARP
    if rows.count * blocks <= 2 * gpu.multiprocessors:  # The GPU has room for one warp per tile.
        bytes_per_warp = tile_bytes
    # A power of two of warps spreads evenly over a multiprocessor's schedulers.
    warps = next_power_of_two(ceil_div(piece // _TILE_ELEMENTS * tile_bytes, max(bytes_per_warp, tile_bytes)))
    block = (min(warps * WARP, MAX_THREADS),)
    config = launch_config(gpu, rows.count * blocks, block, _shared_bytes(rows, piece), cluster_blocks=blocks)
    return RowLaunch("long_row", LongRowParams(config, rows, piece, prefetch_rows), streamed=streamed)
