"""The two halves of a sharded sum or product: a rank's subtrees, and the rest of the tree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from torch_reduce_ops._backends import cpu
from torch_reduce_ops._core.recipe import CHUNK, Combine, Finish
from torch_reduce_ops._operators.reduce.cpu import fold
from torch_reduce_ops._operators.reductions import (
    PARTS_OF_A_NORM,
    REDUCTIONS,
    Options,
    Reduction,
    converts_first,
)

from .subtrees import Subtrees, join

_EVERY_REDUCTION = REDUCTIONS | PARTS_OF_A_NORM
_MOST_CHUNKS_FOLDED_IN_TORCH = 16


def _reduce(name: str, input: Tensor, dim: int, dtype: torch.dtype, ord: float = 2) -> Tensor:
    return _EVERY_REDUCTION[name](input, Options([dim], False, dtype, ord))


def _side_by_side(
    work: Callable[[int], None], large: list[int], small: list[int], device: torch.device
) -> None:
    """In one stream, the small launches would take as long again as the large."""
    if device.type != "cuda" or not large or not small:
        for each in large + small:
            work(each)
        return
    current, side = torch.cuda.current_stream(device), torch.cuda.Stream(device, priority=-1)
    side.wait_stream(current)
    try:
        for each in large:
            work(each)
        with torch.cuda.stream(side):
            for each in small:
                work(each)
    finally:
        current.wait_stream(side)


def _unfinished(reduction: Reduction, ord: float, length: int) -> str:
    """The reduction that stops before this one's last step."""
    if reduction.takes_ord:
        return "_sum_of_squares" if ord == 2 and length != 1 else "vector_norm"
    return "sum" if reduction.finish is Finish.DIVIDE_BY_LENGTH else reduction.name


def subtree_totals(
    reduction: Reduction, shard: Tensor, options: Options, start: int, parts: Sequence[Subtrees], length: int
) -> Tensor:
    """The unrounded total of each subtree, along a new dim 0."""
    dim, name = options.dim, _unfinished(reduction, options.ord, length)
    wide = torch.float64 if options.dtype == torch.float64 else torch.float32
    if converts_first(shard.dtype, options.dtype):
        assert options.dtype is not None
        shard = _reduce(name, shard.unsqueeze(-1), -1, options.dtype)
    kept = (*shard.shape[:dim], *shard.shape[dim + 1 :])
    totals = shard.new_empty((sum(part.count for part in parts), *kept), dtype=wide)
    ends = list(accumulate(part.count for part in parts))

    def compute(index: int) -> None:
        first, size, count = parts[index]
        piece = shard.narrow(dim, first - start, min(size * count, length - first))
        out = totals[ends[index] - count : ends[index]].movedim(0, dim)
        _EVERY_REDUCTION[name](piece.unflatten(dim, (count, -1)), Options([dim + 1], False, wide, 1), out)

    small = [index for index, part in enumerate(parts) if part.size < CHUNK]
    whole_chunks = [index for index, part in enumerate(parts) if part.size == CHUNK]
    _side_by_side(compute, whole_chunks, small, shard.device)
    return totals


def _fold(chunks: Tensor, combine: Combine) -> Tensor:
    if len(chunks) > _MOST_CHUNKS_FOLDED_IN_TORCH and cpu.why_unavailable() is None:
        return fold(chunks.cpu(), combine).to(chunks.device)
    total = chunks[0]
    for chunk in chunks[1:]:
        total = total * chunk if combine is Combine.MULTIPLY else total + chunk
    return total


def finish(
    reduction: Reduction, totals: Tensor, options: Options, parts: Sequence[Subtrees], length: int
) -> Tensor:
    """From the totals of every rank's subtrees to the result."""
    pair = torch.mul if reduction.combine is Combine.MULTIPLY else torch.add
    pieces = zip(parts, totals.split([part.count for part in parts]), strict=True)
    total = _fold(torch.cat(list(join(pieces, pair))), reduction.combine)
    if reduction.finish is Finish.DIVIDE_BY_LENGTH:
        total = total / torch.full_like(total, length)
    elif _unfinished(reduction, options.ord, length) == "_sum_of_squares":
        total = _reduce("_root_of_sum", total.unsqueeze(-1), -1, total.dtype)
    return total.to(options.dtype)
