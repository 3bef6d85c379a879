"""Reads in place a row whose dims do not merge, as in a whole sum of a channels-last tensor.

If a power of two divides the last of those dims, each subtree of that size lies along that dim alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import pad

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.geometry import Dim, collapse, round_up
from torch_reduce_ops._core.recipe import CHUNK

from .stages import SCRATCH_BYTES, Stages

_SMALLEST_SUBTREE = 8
"""The partials of smaller ones cost about as much as a copy of the input."""


def by_subtrees(
    stages: Stages, kept: Sequence[Dim], reduced: Sequence[Dim], misalignment: int, out_misalignment: int
) -> Kernel | None:
    """For a contiguous result. None if the layout does not allow it."""
    recipe, reduced = stages.recipe, collapse(reduced)
    if recipe.indexed or len(reduced) < 2:
        return None
    *slower, (size, stride) = reduced if recipe.ordered else sorted(reduced)
    subtree = min(size & -size, CHUNK) if recipe.ordered else size
    rows, per_row = math.prod(size for size, _ in kept), stages.length // subtree
    per_chunk = min(CHUNK // subtree, per_row) if recipe.ordered else 1
    padded = round_up(per_row, per_chunk)
    # Two of these are alive at a time: the partials as they come, in the row's order, and padded.
    if subtree < _SMALLEST_SUBTREE or 2 * rows * padded * stages.first.result.itemsize > SCRATCH_BYTES:
        return None
    dims = [*kept, *slower, (size // subtree, stride * subtree)]
    in_memory = sorted(range(len(dims)), key=lambda each: -dims[each][1])
    subtrees = stages.stage(stages.first, [dims[each] for each in in_memory], (subtree, stride), misalignment)
    if subtrees is None:
        return None
    in_order = [in_memory.index(each) for each in range(len(dims))]
    chunks = stages.over_rows(stages.later, [rows, padded // per_chunk], per_chunk) if per_chunk > 1 else None
    last = stages.last([rows], padded // per_chunk, out_misalignment)

    def run(input: Tensor, out: Tensor) -> None:
        partials = subtrees(input).permute(in_order).contiguous().view(rows, per_row)
        if padded > per_row:
            partials = pad(partials, (0, padded - per_row), value=recipe.identity)
        last(chunks(partials) if chunks else partials, out)

    return Kernel(f"subtrees of {subtree}, in place", run)
