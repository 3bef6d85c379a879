"""Reduces across ranks: each sends the totals of what it holds, and each finishes alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import FLOATS, check_layout, dtype_name
from torch_reduce_ops._core.recipe import Combine
from torch_reduce_ops._operators.reduce.shapes import reduced_dims
from torch_reduce_ops._operators.reductions import Options, Reduction, Result

from . import ordered
from .exchange import Ranks
from .subtrees import split


def is_ordered(reduction: Reduction, source: torch.dtype, options: Options) -> bool:
    arithmetic = reduction.steps(options.ord)[1] in (Combine.ADD, Combine.MULTIPLY)
    return arithmetic and reduction.result_dtype(source, options.dtype) in FLOATS


def describe(reduction: Reduction, tensor: Tensor, options: Options) -> dict[str, Any]:
    """What all ranks must agree on. Raises for a call that one process would refuse."""
    check_layout(reduction.name, tensor)
    reduction.steps(options.ord)
    dims = reduced_dims(reduction, tensor.dim(), options.dim)
    return {
        "operator": reduction.name,
        "dtype": dtype_name(tensor.dtype),
        "result's dtype": dtype_name(reduction.result_dtype(tensor.dtype, options.dtype)),
        "ord": float(options.ord),
        "kept shape": [size for dim, size in enumerate(tensor.shape) if dim not in dims],
        "dim": list(dims),
        "keepdim": bool(options.keepdim),
    }


def _in_order(
    reduction: Reduction, shard: Tensor, options: Options, lengths: Sequence[int], ranks: Ranks
) -> Tensor:
    cuts = [0, *accumulate(lengths)]
    parts = [list(split(start, stop, cuts[-1])) for start, stop in pairwise(cuts)]
    options = options._replace(dtype=reduction.result_dtype(shard.dtype, options.dtype))
    mine = ordered.subtree_totals(reduction, shard, options, cuts[ranks.rank], parts[ranks.rank], cuts[-1])
    totals = ranks.gather(mine, [sum(part.count for part in each) for each in parts])
    return ordered.finish(reduction, totals, options, [part for each in parts for part in each], cuts[-1])


def _in_any_order(
    reduction: Reduction, shard: Tensor, options: Options, lengths: Sequence[int], ranks: Ranks
) -> Tensor:
    dim, counts, indexed = (
        options.dim,
        [int(length > 0) for length in lengths],
        reduction.result is Result.INDEX,
    )
    if not counts[ranks.rank]:
        # Something of the right shape to reduce, of which nothing is sent.
        shard = shard.new_zeros((*shard.shape[:dim], 1, *shard.shape[dim + 1 :]))

    def gathered(mine: Tensor) -> Tensor:
        return ranks.gather(mine.movedim(dim, 0)[: counts[ranks.rank]], counts)

    mine = reduction(shard, options._replace(dim=dim if indexed else [dim], keepdim=True))
    if not indexed:
        return reduction(gathered(mine), options._replace(dim=[0], keepdim=False))
    winner = reduction(gathered(shard.gather(dim, mine)), Options(0, True))
    return gathered(mine + sum(lengths[: ranks.rank])).gather(0, winner)[0]


def reduce_slices(
    reduction: Reduction, shard: Tensor, options: Options, lengths: Sequence[int], ranks: Ranks
) -> Tensor:
    """Over the one dim `options.dim`, along which rank r holds `lengths[r]`. The dim is dropped."""
    shard = shard.detach().resolve_neg()
    kept = math.prod(size for dim, size in enumerate(shard.shape) if dim != options.dim)
    if not sum(lengths) or not kept:
        whole = shard.new_empty(
            [sum(lengths) if dim == options.dim else n for dim, n in enumerate(shard.shape)]
        )
        dim = options.dim if reduction.result is Result.INDEX else [options.dim]
        return reduction(whole, options._replace(dim=dim, keepdim=False))
    in_order = is_ordered(reduction, shard.dtype, options)
    with torch.autocast(shard.device.type, enabled=False):
        return (_in_order if in_order else _in_any_order)(reduction, shard, options, lengths, ranks)
