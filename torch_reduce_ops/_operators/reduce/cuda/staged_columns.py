"""Schedules neighbouring columns of narrow elements, which a block stages a tile at a time."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from torch_reduce_ops._backends.cuda import tuning
from torch_reduce_ops._backends.cuda.launch import small_divisor
from torch_reduce_ops._backends.gpu import MAX_SHARED_BYTES, WARP, DeviceInfo, accumulator_bytes, divisor
from torch_reduce_ops._core.geometry import (
    VECTOR_BYTES,
    ceil_div,
    next_power_of_two,
    previous_power_of_two,
    round_up,
)

from ..problem import ReduceProblem
from ..splits import shortest_split
from .params import ReduceKernel, StagedColumnsParams, Staging
from .schedule import Schedule, enough_blocks, staged_ranges, with_gaps, writes_densely

# As the kernel is compiled.
_WORD_BYTES = 4
_BATCH = 8
_DEEPEST_ORDERED = 64
_MOST_ROWS_TO_A_THREAD = 1 << 16


class _Tile(NamedTuple):
    """`outers` strips of `words` words, each `subtrees` subtrees of `depth` rows high."""

    outers: int
    words: int
    subtrees: int
    depth: int


def _words(problem: ReduceProblem) -> int:
    return ceil_div(problem.geometry.inner * problem.element_size, _WORD_BYTES)


def _rows_are_close(problem: ReduceProblem) -> bool:
    g = problem.geometry
    return g.inner <= g.reduce_stride <= with_gaps(g.inner) + VECTOR_BYTES // problem.element_size


def _schedule(problem: ReduceProblem, tile: _Tile, split: int, threads: int, apart: bool = False) -> Schedule:
    """With `apart`, each outer is staged as a range of its own even if they lie together."""
    g, size, recipe, outers = problem.geometry, problem.element_size, problem.recipe, tile.outers
    width = tile.words * _WORD_BYTES // size
    columns, rows = min(width, g.inner), min(split, tile.subtrees * tile.depth)
    outer_bytes, stride = ((rows - 1) * g.reduce_stride + columns) * size, g.outer_stride * size
    if columns < g.inner or not _rows_are_close(problem):
        staging = staged_ranges(rows, columns * size, g.reduce_stride * size, threads)
    elif outers > 1 and (apart or stride > with_gaps(outer_bytes) + VECTOR_BYTES):
        staging = staged_ranges(outers, outer_bytes, stride, threads)
    else:
        staging = Staging(round_up((outers - 1) * stride + outer_bytes, VECTOR_BYTES) + 2 * VECTOR_BYTES)
    stages_results = tile.subtrees == 1 and split == g.length and writes_densely(problem)
    if stages_results:
        kept_bytes = outers * columns * recipe.result.itemsize + VECTOR_BYTES
    else:
        kept_bytes = (outers * columns | 1) * tile.subtrees * accumulator_bytes(recipe)
    strips = ceil_div(g.inner, width)
    params = StagedColumnsParams(
        small_divisor(outers),
        small_divisor(tile.words),
        divisor(strips),
        tile.subtrees,
        tile.depth,
        stages_results,
        staging,
    )
    shared_bytes = staging.bytes * (2 if split > rows else 1) + kept_bytes
    return Schedule(
        ReduceKernel.STAGED_COLUMNS,
        (threads,),
        shared_bytes,
        split,
        ceil_div(g.outer, outers) * strips,
        params,
    )


def _bank_conflicts(problem: ReduceProblem, p: StagedColumnsParams) -> int:
    """The most words that the first warp wants from one bank at once."""
    g, size, pitch = problem.geometry, problem.element_size, p.staging.pitch
    outers, across = p.outers_per_block.value, p.words_per_strip.value
    outer_pitch = pitch if pitch and outers > 1 else g.outer_stride * size
    row_pitch = pitch if pitch and outers == 1 else g.reduce_stride * size
    words = set()
    for slot in range(min(WARP, outers * p.subtrees_per_tile * across)):
        line, x = divmod(slot, across)
        y, outer = divmod(line, outers)
        words.add((outer * outer_pitch + y * p.subtree_length * row_pitch) // _WORD_BYTES + x)
    return max(Counter(word % WARP for word in words).values())


def in_one_tile(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    """None if the columns are too long, or would leave threads idle."""
    g, size, recipe, words = problem.geometry, problem.element_size, problem.recipe, _words(problem)
    result_bytes = recipe.result.itemsize if writes_densely(problem) else accumulator_bytes(recipe)
    word_bytes = g.length * _WORD_BYTES + _WORD_BYTES // size * result_bytes
    outer_bytes = g.length * g.reduce_stride * size + g.inner * result_bytes
    outers, across, threads = 1, words, tuning.SMALL_BLOCK
    if _rows_are_close(problem) and outer_bytes <= tuning.WHOLE_OUTER_BYTES:
        outers = max(1, min(g.outer, round(tuning.TILE_BYTES / outer_bytes)))
        many_blocks = g.outer // outers > tuning.TINY_BLOCK_WAVES * enough_blocks(gpu)
        if many_blocks and outer_bytes <= tuning.TILE_BYTES and outers * words >= threads:
            threads = tuning.TINY_BLOCK
    elif word_bytes * threads <= 2 * tuning.TILE_BYTES:
        rounds = min(tuning.STRIP_ROUNDS, previous_power_of_two(tuning.STRIP_BYTES // (word_bytes * threads)))
        widest = rounds * threads - VECTOR_BYTES // _WORD_BYTES  # A misaligned strip spans one more vector.
        across = ceil_div(words, ceil_div(words, widest))
        if across < WARP:
            return None
    else:
        return None

    # Threads go down the columns only where too few would be busy across them.
    down = max(1, min(threads // (outers * across), g.length // tuning.ROWS_PER_THREAD))
    depth = ceil_div(g.length, down)
    if recipe.ordered:
        depth = min(_DEEPEST_ORDERED, max(_BATCH, next_power_of_two(depth)))
        if g.length > 2 * depth:  # Subtrees a power of two apart would share banks.
            return None

    def with_depth(depth: int, apart: bool) -> Schedule:
        tile = _Tile(outers, across, ceil_div(g.length, depth), depth)
        slots = outers * across * tile.subtrees
        evenly = round_up(ceil_div(slots, max(1, round(slots / threads))), WARP)
        return _schedule(problem, tile, g.length, evenly, apart)

    depths = range(depth, depth + (tuning.DEPTHS_TRIED if down > 1 and not recipe.ordered else 1))
    tried = (
        with_depth(each, apart) for apart in ((False, True) if outers > 1 else (False,)) for each in depths
    )
    fitting = (each for each in tried if each.shared_bytes <= MAX_SHARED_BYTES)
    return min(
        fitting,
        key=lambda each: max(tuning.HARMLESS_CONFLICTS, _bank_conflicts(problem, each.params)),
        default=None,
    )


def in_many_tiles(problem: ReduceProblem, gpu: DeviceInfo) -> Schedule | None:
    """For a reduction with no order to keep. None if there would be too few blocks, or too little in each."""
    g, words, multiprocessors = problem.geometry, _words(problem), gpu.multiprocessors
    # The widest strips that fill the GPU whole, or else in splits.
    widths = [(each, False) for each in tuning.STRIP_WORDS] + [
        (each, True) for each in tuning.SPLIT_STRIP_WORDS
    ]
    for widest, is_split in widths:
        strips = g.outer * ceil_div(words, widest)
        one_wave = tuning.SPLITS_PER_MULTIPROCESSOR * multiprocessors // strips
        splits = min(one_wave, g.length // shortest_split(problem)) if is_split else 1
        if strips * splits >= tuning.STRIPS_PER_MULTIPROCESSOR * multiprocessors:
            break
    else:
        return None
    across = ceil_div(words, ceil_div(words, widest))
    down = max(1, tuning.SMALL_BLOCK // across)
    few = strips * splits < tuning.FEW_BLOCKS_PER_MULTIPROCESSOR * multiprocessors
    tile_bytes = tuning.DEEP_TILE_BYTES if few else tuning.PIPELINED_TILE_BYTES
    rows = max(2 * _BATCH, tile_bytes // (across * _WORD_BYTES + VECTOR_BYTES))
    rows = min(rows, g.length // splits // 2)  # Double buffering needs two tiles.
    depth = rows // down // _BATCH * _BATCH
    if depth == 0 or across < tuning.NARROWEST_STRIP_WORDS:
        return None
    split = min(ceil_div(g.length, splits), down * _MOST_ROWS_TO_A_THREAD // 2)
    found = _schedule(problem, _Tile(1, across, down, depth), split, round_up(across * down, WARP))
    return found if found.shared_bytes <= MAX_SHARED_BYTES else None
