"""Reduces rows without copying them although their dims do not merge, as in a channels-last tensor's sum.

A *row* is the elements that are reduced to one result. A float sum is *ordered*: it adds each *chunk* of 8192
elements as a binary tree, and then the chunks from left to right (docs/order.md). A *subtree* is a range
within a chunk whose length is a power of two, and which starts at a multiple of that length. It can be summed
by itself.

If that power of two divides the last reduced dim, each subtree lies along that dim alone. So a first stage
can reduce the subtrees as if they were rows. Their totals, the *partials*, are then put in the row's order,
and reduced in turn.

For example, in the whole sum of a channels-last (N, C, 56, 56) tensor, the last two dims merge into one of
3136 = 49 * 64 elements. The subtrees have 64 elements, and 128 of their totals make a chunk.
"""

from __future__ import annotations

import math

from torch_reduce_ops._core.geometry import collapse, contiguous_strides, dense_strides, round_up
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.recipe import CHUNK
from torch_reduce_ops._runtime.planner import Planner

from . import stages
from .problem import ReduceProblem, kept_and_reduced

_SMALLEST_SUBTREE = 8
"""The partials of smaller subtrees cost about as much as a copy of the input."""


def plan_by_subtrees(planner: Planner, task: stages.Task) -> bool:
    """Adds the reduction's steps and returns True, or adds nothing and returns False if this way is unfit."""
    recipe, input, rows = task.recipe, task.input, math.prod(task.out.shape)
    kept, reduced = kept_and_reduced(input, task.dims, task.out)
    reduced = collapse(reduced)
    if recipe.indexed or len(reduced) < 2:
        return False
    # Without an order to keep, the longest dim serves as one whole subtree.
    *other_reduced, (size, stride) = reduced if recipe.ordered else sorted(reduced)
    subtree = math.gcd(size, CHUNK) if recipe.ordered else size
    per_row = task.length // subtree
    per_chunk = min(CHUNK // subtree, per_row) if recipe.ordered else 1
    padded_per_row, first_stage = round_up(per_row, per_chunk), stages.first_stage(recipe)
    partials_bytes = rows * padded_per_row * first_stage.result.itemsize
    if subtree < _SMALLEST_SUBTREE or 2 * partials_bytes > stages.SCRATCH_BYTES:
        return False

    # The first stage writes its totals in the order in which the subtrees lie in memory.
    subtree_dims = [*(dim[:2] for dim in kept), *other_reduced, (size // subtree, stride * subtree)]
    shape, strides = zip(*subtree_dims, strict=True)
    slowest_first = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    totals = Operand(shape, dense_strides(shape, reversed(slowest_first)), first_stage.result, input.device)
    subtrees = input.as_strided((*shape, subtree), (*strides, stride))
    problem = ReduceProblem.of(first_stage, subtrees, [len(shape)], totals)
    if problem is None:
        return False
    totals = planner.temporary(shape, totals.dtype, totals.strides)
    planner.solve(problem, input=input, out=totals)

    # A copy puts them in the rows' order, and pads each row to whole chunks.
    partials = totals.view(rows, per_row)
    needs_copy = padded_per_row > per_row or not totals.dense_in(range(len(shape))[::-1])
    if needs_copy:
        partials = planner.temporary((rows, padded_per_row), totals.dtype)
        kept_strides = [step * padded_per_row for step in contiguous_strides(shape[: len(kept)])]
        unpadded = partials.as_strided(shape, [*kept_strides, *contiguous_strides(shape[len(kept) :])])
        planner.copy(unpadded, totals)
        planner.fill(partials.narrow(1, per_row, padded_per_row - per_row), recipe.identity)

    # The second stage makes the tree of each chunk. After a copy, it can reuse the memory of `totals`.
    if per_chunk > 1:
        chunks = rows, padded_per_row // per_chunk
        by_chunk = partials.view(*chunks, per_chunk)
        partials = totals.view(*chunks) if needs_copy else planner.temporary(chunks, totals.dtype)
        stages.reduce_last_dim(planner, stages.later_stage(recipe), by_chunk, partials)
    with stages.contiguous_results(planner, task) as results:
        stages.finish_partials(planner, task, partials, results.view(rows))
    return True
