"""Schedules the CUDA kernel that reduces columns of one- or two-byte elements through shared memory.

The input is pictured as a batch of matrices, called *outers*, of `length` rows by `inner` contiguous columns.
Each column is reduced to one result. A block takes a *strip*: all the columns of one or more outers, or some
columns of one outer. It *stages* the strip, which means copying it to shared memory, one *tile* of rows at a
time. A thread then reduces a *subtree*: `depth` consecutive rows of one 32-bit *word* of columns.

A *split* is the range of rows that one block takes. An *ordered* reduction is a float sum or product, which
must be added as a binary tree, so its `depth` is a power of two. An *indexed* one is argmax or argmin.

A problem's *recipe* gives its dtypes and its arithmetic, and its *geometry* is its layout (../problem.py).

csrc/cuda/reduce/staged_columns.cuh is the kernel.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch

from torch_reduce_ops._backends.cuda.launch import small_divisor
from torch_reduce_ops._backends.gpu import MAX_SHARED_BYTES, WARP, DeviceInfo, accumulator_bytes, divisor
from torch_reduce_ops._core.geometry import (
    VECTOR_BYTES,
    ceil_div,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)
from torch_reduce_ops._core.recipe import Finish

from ..problem import ReduceProblem
from ..splits import shortest_split
from . import tuning
from .columns import BATCH_ROWS, MOST_ORDERED_BATCHES, SHORT_COLUMN, Loads, loads_for
from .narrow_columns import NARROW_DEPTH, is_narrow
from .params import ReduceKernel, StagedColumnsParams, Staging
from .schedule import Schedule, enough_blocks, even_share, max_merged_stride, staged_ranges, writes_densely

# These must match the kernel as it is compiled.
_WORD_BYTES = 4
_MOST_ROWS_TO_A_THREAD = 1 << 16


class _Tile(NamedTuple):
    """What a block stages at a time: `words` words of each of `outers` outers, `subtrees` subtrees high."""

    outers: int
    words: int
    subtrees: int
    depth: int  # The rows of the matrix in a subtree.
    range_per_outer: bool = False  # Whether each outer is copied as its own range, even if they are adjacent.


def _words_across(problem: ReduceProblem) -> int:
    return ceil_div(problem.geometry.inner * problem.element_size, _WORD_BYTES)


def _rows_are_close(problem: ReduceProblem) -> bool:
    """Returns whether the rows of the matrix may as well be copied as one range, with their gaps."""
    inner, stride = problem.geometry.inner, problem.geometry.reduce_stride
    return inner <= stride <= max_merged_stride(inner) + VECTOR_BYTES // problem.element_size


def _schedule(problem: ReduceProblem, tile: _Tile, split_length: int, threads: int) -> Schedule:
    """Lays out shared memory for a tile, and returns its schedule, which may need more than a block has."""
    geometry, element_bytes, recipe = problem.geometry, problem.element_size, problem.recipe
    outers, outer_stride_bytes = tile.outers, geometry.outer_stride * element_bytes
    strip_columns = tile.words * _WORD_BYTES // element_bytes
    columns, rows = min(strip_columns, geometry.inner), min(split_length, tile.subtrees * tile.depth)
    outer_bytes = ((rows - 1) * geometry.reduce_stride + columns) * element_bytes
    if columns < geometry.inner or not _rows_are_close(problem):
        staging = staged_ranges(
            rows, columns * element_bytes, geometry.reduce_stride * element_bytes, threads
        )
    elif outers > 1 and (
        tile.range_per_outer or outer_stride_bytes > max_merged_stride(outer_bytes) + VECTOR_BYTES
    ):
        staging = staged_ranges(outers, outer_bytes, outer_stride_bytes, threads)
    else:
        range_bytes = (outers - 1) * outer_stride_bytes + outer_bytes
        staging = Staging(round_up(range_bytes, VECTOR_BYTES) + 2 * VECTOR_BYTES)

    stages_results = tile.subtrees == 1 and split_length == geometry.length and writes_densely(problem)
    if stages_results:
        totals_bytes = outers * columns * recipe.result.itemsize + VECTOR_BYTES
    else:
        # `| 1` makes the pitch of the accumulators odd, which avoids bank conflicts.
        totals_bytes = (outers * columns | 1) * tile.subtrees * accumulator_bytes(recipe)
    # A split of several tiles is double-buffered.
    shared_bytes = staging.bytes * (2 if split_length > rows else 1) + totals_bytes
    strips = ceil_div(geometry.inner, strip_columns)
    divisors = small_divisor(outers), small_divisor(tile.words), divisor(strips)
    params = StagedColumnsParams(*divisors, tile.subtrees, tile.depth, stages_results, staging)
    groups = ceil_div(geometry.outer, outers) * strips
    return Schedule(ReduceKernel.STAGED_COLUMNS, (threads,), shared_bytes, split_length, groups, params)


def _bank_conflicts(problem: ReduceProblem, params: StagedColumnsParams) -> int:
    """Returns the most words that the block's first warp reads from one bank of shared memory at once."""
    geometry, pitch = problem.geometry, params.staging.pitch
    outers, across = params.outers_per_block.value, params.words_per_strip.value
    outer_pitch = pitch if pitch and outers > 1 else geometry.outer_stride * problem.element_size
    row_pitch = pitch if pitch and outers == 1 else geometry.reduce_stride * problem.element_size
    words = set()
    # A slot is one thread's work. Slots are numbered by word first, then by outer, and then by subtree.
    for slot in range(min(WARP, outers * params.subtrees_per_tile * across)):
        line, word = divmod(slot, across)
        subtree, outer = divmod(line, outers)
        words.add((outer * outer_pitch + subtree * params.subtree_length * row_pitch) // _WORD_BYTES + word)
    return max(Counter(word % WARP for word in words).values())


def _in_one_tile(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    """Stages whole columns at once. Returns None if they are too long, or would leave threads idle."""
    geometry, recipe, words = problem.geometry, problem.recipe, _words_across(problem)
    length = geometry.length
    # The shared memory that one word of columns takes, and one whole outer, each with its results.
    result_bytes = recipe.result.itemsize if writes_densely(problem) else accumulator_bytes(recipe)
    word_bytes = length * _WORD_BYTES + _WORD_BYTES // problem.element_size * result_bytes
    outer_bytes = length * geometry.reduce_stride * problem.element_size + geometry.inner * result_bytes
    outers, across, threads = 1, words, tuning.SMALL_BLOCK_THREADS
    if _rows_are_close(problem) and outer_bytes <= tuning.WHOLE_OUTER_BYTES:
        outers = max(1, min(geometry.outer, round(tuning.TILE_BYTES / outer_bytes)))
        many_blocks = geometry.outer // outers > tuning.TINY_BLOCK_WAVES * enough_blocks(gpu)
        if many_blocks and outer_bytes <= tuning.TILE_BYTES and outers * words >= threads:
            threads = tuning.TINY_BLOCK_THREADS
    elif word_bytes * threads <= 2 * tuning.TILE_BYTES:
        rounds = min(tuning.STRIP_ROUNDS, previous_power_of_two(tuning.STRIP_BYTES // (word_bytes * threads)))
        widest = rounds * threads - VECTOR_BYTES // _WORD_BYTES  # A misaligned strip spans one more vector.
        across = even_share(words, widest)
        if across < WARP:
            return None
    else:
        return None

    # Threads go down the columns only where too few would be busy across them.
    down = max(1, min(threads // (outers * across), length // tuning.ROWS_PER_THREAD))
    least_depth = ceil_div(length, down)
    if recipe.ordered:
        least_depth = min(BATCH_ROWS * MOST_ORDERED_BATCHES, max(BATCH_ROWS, next_power_of_two(least_depth)))
        if length > 2 * least_depth:  # Subtrees that lie a power of two apart would share banks.
            return None

    # Try a few depths and both ways to stage. Take the first candidate whose bank conflicts are harmless, or
    # else the one with the fewest conflicts.
    depths = range(least_depth, least_depth + (tuning.DEPTHS_TRIED if down > 1 and not recipe.ordered else 1))
    candidates = []
    for range_per_outer in (False, True) if outers > 1 else (False,):
        for depth in depths:
            tile = _Tile(outers, across, ceil_div(length, depth), depth, range_per_outer)
            slots = outers * across * tile.subtrees
            even_threads = round_up(ceil_div(slots, max(1, round(slots / threads))), WARP)
            candidates.append(_schedule(problem, tile, length, even_threads))
    return min(
        (candidate for candidate in candidates if candidate.shared_bytes <= MAX_SHARED_BYTES),
        key=lambda candidate: max(tuning.HARMLESS_CONFLICTS, _bank_conflicts(problem, candidate.params)),
        default=None,
    )


def _in_many_tiles(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    """Streams long columns through two alternating tiles. The reduction must not be ordered.

    Returns None if there would be too few blocks, or too little work in each.
    """
    geometry, words, multiprocessors = problem.geometry, _words_across(problem), gpu.multiprocessors
    for widest, is_split in tuning.STRIP_WORDS:
        strips = geometry.outer * ceil_div(words, widest)
        splits_in_one_wave = tuning.SPLITS_PER_MULTIPROCESSOR * multiprocessors // strips
        splits = min(splits_in_one_wave, geometry.length // shortest_split(problem)) if is_split else 1
        if strips * splits >= tuning.STRIPS_PER_MULTIPROCESSOR * multiprocessors:
            break
    else:
        return None
    across = even_share(words, widest)
    down = max(1, tuning.SMALL_BLOCK_THREADS // across)
    few_blocks = strips * splits < tuning.FEW_BLOCKS_PER_MULTIPROCESSOR * multiprocessors
    tile_bytes = tuning.DEEP_TILE_BYTES if few_blocks else tuning.PIPELINED_TILE_BYTES
    tile_rows = max(2 * BATCH_ROWS, tile_bytes // (across * _WORD_BYTES + VECTOR_BYTES))
    tile_rows = min(tile_rows, geometry.length // splits // 2)  # Double buffering needs two tiles.
    depth = tile_rows // down // BATCH_ROWS * BATCH_ROWS
    if depth == 0 or across < tuning.NARROWEST_STRIP_WORDS:
        return None
    split_length = min(ceil_div(geometry.length, splits), down * _MOST_ROWS_TO_A_THREAD // 2)
    schedule = _schedule(problem, _Tile(1, across, down, depth), split_length, round_up(across * down, WARP))
    return schedule if schedule.shared_bytes <= MAX_SHARED_BYTES else None


def staged_columns(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    """Schedules the columns, if staging them is faster than both `narrow_columns` and `columns`."""
    geometry, recipe, element_bytes = problem.geometry, problem.recipe, problem.element_size
    is_small = problem.input_bytes < tuning.STAGED_BYTES_PER_MULTIPROCESSOR * gpu.multiprocessors
    if element_bytes > 2 or geometry.inner_stride != 1 or geometry.inner == 1 or is_small:
        return None
    length, loads = geometry.length, loads_for(problem)
    is_short = length <= SHORT_COLUMN
    if loads is Loads.ALIGNED:
        # The aligned vector loads of `columns` are slower than staging only if each thread must store many
        # vectors of int64 results, or if the matrix is so narrow that a warp's loads are scattered.
        many_vectors = recipe.result == torch.int64 and (
            is_short or (element_bytes == 1 and recipe.arithmetic)
        )
        one_sector = geometry.inner * element_bytes <= tuning.SCATTERED_ROW_BYTES
        is_scattered = one_sector and SHORT_COLUMN < length <= tuning.SCATTERED_LENGTH
        return _in_one_tile(problem, gpu) if many_vectors or is_scattered else None
    if is_narrow(problem):
        # `narrow_columns` is faster where all its subtrees are full and carry no index.
        return _in_one_tile(problem, gpu) if recipe.indexed or length % NARROW_DEPTH else None
    few_batches = is_short or (element_bytes == 2 and length <= tuning.ONE_BATCH_LENGTH)
    if loads is Loads.SHIFTED and geometry.outer == 1 and few_batches and recipe.finish is Finish.NONE:
        return None
    if element_bytes == 2 or recipe.indexed:
        return _in_one_tile(problem, gpu)
    return _in_one_tile(problem, gpu) or _in_many_tiles(problem, gpu)
