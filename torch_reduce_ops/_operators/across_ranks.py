"""Reduces a dim that is sharded across ranks, with a result bitwise equal to that of a single process.

Each rank holds a consecutive slice of the dim. Where the order cannot matter, as for a maximum, each rank
reduces its slice, and then every rank reduces the gathered results.

A float sum or product must keep the *fixed order* (docs/order.md): a binary tree within each *chunk* of 8192
elements, and then the chunks from left to right. A *subtree* is a range within a chunk whose length is a
power of two, and which starts at a multiple of that length. Each rank sends the unrounded totals of the
largest subtrees in its slice, and every rank then finishes the same tree. For 16 elements in slices of 5 and
11:

    rank 0 sends the totals of [0, 4) and [4, 5)
    rank 1 sends the totals of [5, 6), [6, 8) and [8, 16)

A *part* is a `Subtrees`: one subtree, or several consecutive whole chunks. `ranks` makes the collective
calls.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import cpu
from torch_reduce_ops._core.dims import kept_shape, wrap_dims
from torch_reduce_ops._core.dtypes import FLOATS, check_layout, dtype_name
from torch_reduce_ops._core.exchange import CollectiveCall
from torch_reduce_ops._core.recipe import CHUNK, Combine, Finish
from torch_reduce_ops._core.subtrees import Subtrees, join, split

from .reduce.cpu import fold
from .reductions import REDUCTIONS, ROOT_OF_SUM, SUM_OF_SQUARES, Options, Reduction, Result, converts_first

# Each chunk costs a torch call, so more than this are combined by one C++ loop.
_MOST_CHUNKS_FOLDED_IN_TORCH = 16


def is_ordered(reduction: Reduction, source: torch.dtype, options: Options) -> bool:
    """Returns whether the bits depend on the order, as those of float sums and products do."""
    _, combine, _ = reduction.steps(options.ord)
    is_arithmetic = combine in (Combine.ADD, Combine.MULTIPLY)
    return is_arithmetic and reduction.result_dtype(source, options.dtype) in FLOATS


def describe(reduction: Reduction, shard: Tensor, options: Options) -> dict[str, Any]:
    """Returns what all ranks must agree on, for `CollectiveCall.describe`. Raises where one process would."""
    check_layout(reduction.name, shard)
    reduction.steps(options.ord)  # It checks `ord`.
    dims = wrap_dims(reduction.name, shard.dim(), [options.dim])
    return {
        "operator": reduction.name,
        "dtype": dtype_name(shard.dtype),
        "result's dtype": dtype_name(reduction.result_dtype(shard.dtype, options.dtype)),
        "ord": float(options.ord),
        "kept shape": kept_shape(shard.shape, dims, False),
        "dim": dims,
        "keepdim": bool(options.keepdim),
    }


def reduce_slices(
    reduction: Reduction, shard: Tensor, options: Options, lengths: Sequence[int], ranks: CollectiveCall
) -> Tensor:
    """Reduces and drops `options.dim`, a non-negative int. Rank r holds `lengths[r]` elements along it."""
    shard, dim = shard.detach().resolve_neg(), options.dim
    whole_shape = *shard.shape[:dim], sum(lengths), *shard.shape[dim + 1 :]
    if not math.prod(whole_shape):
        dims = dim if reduction.result is Result.INDEX else [dim]
        return reduction(shard.new_empty(whole_shape), options._replace(dim=dims, keepdim=False))
    with torch.autocast(shard.device.type, enabled=False):
        if is_ordered(reduction, shard.dtype, options):
            return _reduce_in_order(reduction, shard, options, lengths, ranks)
        return _reduce_in_any_order(reduction, shard, options, lengths, ranks)


def _reduce_in_any_order(
    reduction: Reduction, shard: Tensor, options: Options, lengths: Sequence[int], ranks: CollectiveCall
) -> Tensor:
    dim = options.dim
    result_counts = [min(length, 1) for length in lengths]  # A rank whose slice is empty sends nothing.
    if not lengths[ranks.rank]:
        # A maximum of nothing would raise, so this rank reduces a placeholder.
        shard = shard.new_zeros(kept_shape(shard.shape, [dim], True))

    def gather(local_result: Tensor) -> Tensor:
        return ranks.gather(local_result.movedim(dim, 0)[: result_counts[ranks.rank]], result_counts)

    if reduction.result is not Result.INDEX:
        local_result = reduction(shard, options._replace(dim=[dim], keepdim=True))
        return reduction(gather(local_result), options._replace(dim=[0], keepdim=False))
    # For argmax and argmin, find the first rank that holds the extreme, and take that rank's global index.
    local_index = reduction(shard, Options(dim, keepdim=True))
    best_rank = reduction(gather(shard.gather(dim, local_index)), Options(0, keepdim=True))
    return gather(local_index + sum(lengths[: ranks.rank])).gather(0, best_rank)[0]


def _reduce_in_order(
    reduction: Reduction, shard: Tensor, options: Options, lengths: Sequence[int], ranks: CollectiveCall
) -> Tensor:
    bounds, length = [0, *accumulate(lengths)], sum(lengths)
    parts_by_rank = [list(split(start, stop, length)) for start, stop in pairwise(bounds)]
    options = options._replace(dtype=reduction.result_dtype(shard.dtype, options.dtype))
    totals = subtree_totals(reduction, shard, options, bounds[ranks.rank], parts_by_rank[ranks.rank], length)
    totals = ranks.gather(totals, [sum(part.count for part in parts) for parts in parts_by_rank])
    return finish(reduction, totals, options, [part for parts in parts_by_rank for part in parts], length)


def _without_finish(reduction: Reduction, ord: float, length: int) -> Reduction:
    """Returns the reduction that does all of this one's work except its final division or square root."""
    if reduction.takes_ord and ord == 2 and length != 1:  # The norm of one element is its absolute value.
        return SUM_OF_SQUARES
    return REDUCTIONS["sum"] if reduction.finish is Finish.DIVIDE_BY_LENGTH else reduction


def subtree_totals(
    reduction: Reduction, shard: Tensor, options: Options, start: int, parts: Sequence[Subtrees], length: int
) -> Tensor:
    """Returns the unrounded total of each of this rank's subtrees, along a new dim 0.

    The whole dim has `length` elements, and `shard` holds those from `start` on. `parts` are the subtrees
    that cover the shard, as `_core.subtrees.split` yields them.
    """
    dim, unfinished = options.dim, _without_finish(reduction, options.ord, length)
    accumulator = torch.float64 if options.dtype == torch.float64 else torch.float32
    if converts_first(shard.dtype, options.dtype):
        # Reducing rows of one element converts each exactly as the whole reduction would.
        shard = unfinished(shard.unsqueeze(-1), Options([-1], dtype=options.dtype))
    counts = [part.count for part in parts]
    totals = shard.new_empty((sum(counts), *kept_shape(shard.shape, [dim], False)), dtype=accumulator)
    totals_by_part = dict(zip(parts, totals.split(counts), strict=True))

    def reduce_part(part: Subtrees) -> None:
        elements = shard.narrow(dim, part.start - start, min(part.size * part.count, length - part.start))
        subtrees, out = elements.unflatten(dim, (part.count, -1)), totals_by_part[part].movedim(0, dim)
        # Only a norm reads `ord`, and here it sums absolute values.
        unfinished(subtrees, Options([dim + 1], dtype=accumulator, ord=1), out)

    _run_for_all_parts(reduce_part, parts, shard.device)
    return totals


def _run_for_all_parts(
    work: Callable[[Subtrees], None], parts: Sequence[Subtrees], device: torch.device
) -> None:
    """Calls `work` for each part. On a GPU, the parts that are smaller than a chunk get a second stream.

    In a single stream, their many small launches would double the time that the whole chunks take.
    """
    whole_chunks = [part for part in parts if part.size == CHUNK]
    small_parts = [part for part in parts if part.size < CHUNK]
    if device.type != "cuda" or not whole_chunks or not small_parts:
        for part in whole_chunks + small_parts:
            work(part)
        return
    main_stream, side_stream = torch.cuda.current_stream(device), torch.cuda.Stream(device, priority=-1)
    side_stream.wait_stream(main_stream)
    try:
        for part in whole_chunks:
            work(part)
        with torch.cuda.stream(side_stream):
            for part in small_parts:
                work(part)
    finally:
        main_stream.wait_stream(side_stream)


def finish(
    reduction: Reduction, totals: Tensor, options: Options, parts: Sequence[Subtrees], length: int
) -> Tensor:
    """Returns the result, given the totals of every rank's subtrees along dim 0."""
    combine = torch.mul if reduction.combine is Combine.MULTIPLY else torch.add
    parts_and_totals = zip(parts, totals.split([part.count for part in parts]), strict=True)
    chunk_totals = torch.cat(list(join(parts_and_totals, combine)))
    # Chunks are combined from left to right.
    if len(chunk_totals) > _MOST_CHUNKS_FOLDED_IN_TORCH and cpu.why_unavailable() is None:
        total = fold(chunk_totals.cpu(), reduction.combine).to(totals.device)
    else:
        total = functools.reduce(combine, chunk_totals.unbind())
    if reduction.finish is Finish.DIVIDE_BY_LENGTH:
        # Given a Python number, torch would multiply by its reciprocal on a GPU.
        total = total / torch.full_like(total, length)
    elif _without_finish(reduction, options.ord, length) is SUM_OF_SQUARES:
        total = ROOT_OF_SUM(total.unsqueeze(-1), Options([-1], dtype=total.dtype))
    return total.to(options.dtype)
