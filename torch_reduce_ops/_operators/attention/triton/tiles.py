"""Chooses the tiles of attention's Triton kernels, by fixed rules that do not depend on any length.

A *tile* is the queries, or the keys, that one thread block holds while it loops over the other of the two.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.geometry import next_power_of_two

from ..problem import AttentionProblem
from . import tuning
from .tuning import Tile


def padded_width(size: int) -> int:
    """Returns the width to which a kernel pads rows of this size. `tl.dot` takes no fewer than 16."""
    return next_power_of_two(max(size, 16))


def fitting_tiles(
    table: Mapping[int, Sequence[Tile]], problem: AttentionProblem, gpu: DeviceInfo
) -> list[Tile]:
    """Returns the tiles of a table whose accumulators fit the registers, and whose rows fit shared memory.

    Shared memory holds the tile's rows of one tensor, or of two in the backward pass. It also holds at least
    two pipeline stages of the two tensors that the loop reads. If no tile fits, the smallest is returned.
    """
    attention = problem.attention
    tiles, held_tensors = table[attention.element.itemsize], 2 if attention.backward else 1
    width = padded_width(max(attention.head_size, attention.value_size))
    # Misaligned loads are not pipelined, so Triton puts the keys and the values in the same shared memory. If
    # wgmma (sm_90's tensor core instruction) reads both, ptxas 12 may leave its second descriptor unset. So
    # misaligned 16-bit calls get only tiles that are too short for wgmma.
    is_wgmma_safe = problem.aligned or attention.element not in HALVES

    def shared_bytes(tile: Tile, stages: int) -> int:
        return (held_tensors * tile.height + 2 * stages * tile.step) * width * attention.element.itemsize

    fitted = []
    for tile in tiles:
        fits = width <= tile.widest_head and shared_bytes(tile, 2) <= gpu.shared_bytes
        fits &= tile.height >= min(attention.group_size, tuning.FEWEST_ROWS_FOR_A_LARGE_GROUP)
        if fits and (is_wgmma_safe or tile.height < tuning.WGMMA_ROWS):
            # Drop to two stages if that lets a second thread block fit the multiprocessor, which gains more.
            drops_a_stage = shared_bytes(tile, 2) <= gpu.shared_bytes // 2 < shared_bytes(tile, tile.stages)
            fitted.append(tile._replace(stages=2) if drops_a_stage else tile)
    return fitted or [tiles[-1]]
