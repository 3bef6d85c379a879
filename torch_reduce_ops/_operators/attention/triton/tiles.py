"""Chooses the tiles of attention's Triton kernels, by fixed rules and without timing them.

A *tile* is the queries, or the keys, that one thread block holds while it loops over the other of the two.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.geometry import ceil_div, next_power_of_two

from ..problem import AttentionProblem
from . import tuning
from .tuning import Tile


def padded_width(size: int) -> int:
    """Returns the width to which a kernel pads rows of this size. `tl.dot` takes no fewer than 16."""
    return max(next_power_of_two(size), 16)


def _fitting(
    tiles: Sequence[Tile], problem: AttentionProblem, gpu: DeviceInfo, held_tensors: int
) -> list[Tile]:
    """Returns the tiles whose accumulators fit the registers, and whose rows fit shared memory.

    Shared memory holds the tile's rows of `held_tensors` tensors. It also holds at least two pipeline stages
    of the two tensors that the loop reads. If no tile fits, the smallest is returned with a single stage.
    """
    attention = problem.attention
    width = padded_width(max(attention.head_size, attention.value_size))
    # Misaligned loads are not pipelined, so Triton puts the keys and the values in the same shared memory. If
    # wgmma (sm_90's tensor core instruction) reads both, ptxas 12 may leave its second descriptor unset. So
    # misaligned 16-bit calls get only tiles that are too short for wgmma.
    is_wgmma_safe = problem.aligned or attention.element not in HALVES

    def shared_bytes(tile: Tile, stages: int) -> int:
        return (held_tensors * tile.height + 2 * stages * tile.step) * width * attention.element.itemsize

    fitted = []
    for tile in tiles:
        fits = tile.height * width <= tile.most_elements and shared_bytes(tile, 2) <= gpu.shared_bytes
        if fits and (is_wgmma_safe or tile.height < tuning.WGMMA_ROWS):
            # Drop to two stages if that lets a second thread block fit the multiprocessor, which gains more.
            drops_a_stage = shared_bytes(tile, 2) <= gpu.shared_bytes // 2 < shared_bytes(tile, tile.stages)
            fitted.append(tile._replace(stages=2) if drops_a_stage else tile)
    return fitted or [tiles[-1]._replace(stages=1)]


def query_tiles(problem: AttentionProblem, gpu: DeviceInfo) -> list[Tile]:
    held_tensors = 2 if problem.attention.backward else 1  # The queries, and perhaps `grad`.
    return _fitting(tuning.QUERY_TILES[problem.attention.element.itemsize], problem, gpu, held_tensors)


def key_tiles(problem: AttentionProblem, gpu: DeviceInfo) -> list[Tile]:
    return _fitting(tuning.KEY_TILES[problem.attention.element.itemsize], problem, gpu, held_tensors=2)


def fastest(tiles: Sequence[Tile], matrices: int, rows: int, gpu: DeviceInfo) -> Tile:
    """Returns the tallest tile that is over half full, and keeps over half the multiprocessors busy.

    `tiles` is sorted tallest first. The tiles must cover `rows` rows in each of `matrices` matrices.
    """
    for tile in tiles:
        # sm_90 takes such a tile with wgmma, which is faster than a shorter tile even for one row.
        if gpu.architecture == 90 and (tile.height, tile.warps) == (tuning.WGMMA_ROWS, tuning.WGMMA_WARPS):
            return tile
        if 2 * rows > tile.height and 2 * matrices * ceil_div(rows, tile.height) > gpu.multiprocessors:
            return tile
    return tiles[-1]
