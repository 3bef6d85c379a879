"""Plans attention for the `triton` backend. A call is some of these launches, in this order:

    schedule.py        for packed sequences, checks the offsets and lists the tiles
    masks.py           for a mask, finds the keys that each query sees
    transposed_keys.py for a float32 prefill, copies the keys into columns
    forward.py         computes the result, or decode.py does if each sequence has one query
    spread.py          if there are few queries, merges the splits that were spread over the GPU
    query_gradient.py  in the backward pass, computes the gradient of the queries
    key_gradient.py    and then those of the keys and the values

The large kernels share the files that say where a sequence lies (sequences.py), which keys a query sees
(spans.py), and how a product becomes a weight (arithmetic.py).

A *tile* is the queries or keys that one Triton program (a thread block) holds. A `Program`, in contrast, is a
call's list of launches. No choice made here changes a bit of the result. No length changes which kernels are
compiled either, except that a single query has its own. A launch that only longer sequences need is therefore
planned with no programs, which compiles it and runs nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch_reduce_ops._backends.gpu import DeviceInfo
from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._core.program import Program

from ...tile_check import tiles_agree
from ..problem import AttentionProblem
from . import tuning
from .launches import Launches
from .tiles import fitting_tiles
from .tuning import Tile


def _tables(problem: AttentionProblem) -> list[Mapping[int, Sequence[Tile]]]:
    """Returns the table of tiles for each large kernel of the call."""
    if problem.attention.backward:
        return [tuning.QUERY_GRADIENT_TILES, tuning.KEY_GRADIENT_TILES]
    return [tuning.ONE_QUERY_TILES if problem.attention.sequences.most_queries <= 1 else tuning.FORWARD_TILES]


def program_of(problem: AttentionProblem, gpu: DeviceInfo, tile_index: int = 0) -> Program:
    """Returns the launches. Each large kernel gets the tile at `tile_index` among those that fit."""
    choices = [fitting_tiles(table, problem, gpu) for table in _tables(problem)]
    tiles, builder = [fitting[tile_index % len(fitting)] for fitting in choices], Launches(problem, gpu)
    if problem.attention.backward:
        builder.add_backward(*tiles)
    else:
        builder.add_forward(*tiles)
    spread = ", with its splits spread" if builder.sizes.spread_queries else ""
    return builder.build(f"fused, in tiles of {tiles[0].height} queries{spread}")


def plan(problem: AttentionProblem) -> Program:
    # If this GPU's bits depend on the tile, every call takes the last one, which always fits.
    tile_index = 0 if tiles_agree("attention", problem.device, problem.attention.element) else -1
    return program_of(problem, target_of(problem.device), tile_index)


def every_program(problem: AttentionProblem) -> list[Program]:
    """Returns a Program for each tile that fits, for `tile_check.py`."""
    gpu = target_of(problem.device)
    tile_count = max(len(fitting_tiles(table, problem, gpu)) for table in _tables(problem))
    return [program_of(problem, gpu, index) for index in range(tile_count)]
