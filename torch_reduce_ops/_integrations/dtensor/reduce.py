"""Reductions of DTensors. No result is `Partial`, which would lose the order."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from torch_reduce_ops._core.torch_private.dtensor import dtensor_of, group_named, local_tensor
from torch_reduce_ops._operators.reduce.rules import Reduce
from torch_reduce_ops._operators.reduce.shapes import reduced_shape
from torch_reduce_ops._operators.reductions import REDUCTIONS, Options, Result
from torch_reduce_ops._runtime.rules import Call

from ..ranks.exchange import Ranks
from ..ranks.reduce import describe, is_ordered, reduce_slices
from .placements import sharded_dim


@torch.library.custom_op("redux::_across_ranks", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _across_ranks(
    shard: Tensor, op: str, dtype: torch.dtype | None, ord: float, group: str, dim: int, count: int = 1
) -> Tensor:
    """Over `count` dims from `dim`. One opaque operator, so that a compiler keeps the exchange whole."""
    with Ranks(group_named(group), shard) as ranks:
        rows, options = shard.flatten(dim, dim + count - 1), Options(dim, False, dtype, ord)
        ranks.describe(describe(REDUCTIONS[op], rows, options))
        result = reduce_slices(REDUCTIONS[op], rows, options, ranks.gather_numbers(rows.shape[dim]), ranks)
        return result.clone(memory_format=torch.contiguous_format)


@_across_ranks.register_fake
def _(
    shard: Tensor, op: str, dtype: torch.dtype | None, ord: float, group: str, dim: int, count: int = 1
) -> Tensor:
    kept = *shard.shape[:dim], *shard.shape[dim + count :]
    return shard.new_empty(kept, dtype=REDUCTIONS[op].result_dtype(shard.dtype, dtype))


def reduce_shards(op: Reduce, call: Call) -> Tensor:
    reduction, input, options = op.reduction, call.input, Options.of(call)
    dims, shape = reduced_shape(reduction, input.shape, options.dim, options.keepdim, options.ord)
    # A cut leaves each rank a consecutive slice of the row only if it is along the row's slowest dim.
    needs_slices = reduction.result is Result.INDEX or is_ordered(reduction, input.dtype, options)
    cuts = [sharded_dim(placement) for placement in input.placements]
    across = next(
        (axis for axis, cut in enumerate(cuts) if cut in (dims[:1] if needs_slices else dims)), None
    )
    cuts = [None if cut in dims and axis != across else cut for axis, cut in enumerate(cuts)]
    local = local_tensor(input, [Replicate() if cut is None else Shard(cut) for cut in cuts])

    if across is None:
        result = reduction(local, options)
    else:
        rows = local.movedim(dims, tuple(range(dims[0], dims[0] + len(dims))))
        group = input.device_mesh.get_group(across).group_name
        result = _across_ranks(rows, reduction.name, options.dtype, options.ord, group, dims[0], len(dims))
        for dim in dims if options.keepdim else ():
            result = result.unsqueeze(dim)
    placements = [
        Replicate()
        if cut is None or cut in dims
        else Shard(cut - sum(dim < cut and not options.keepdim for dim in dims))
        for cut in cuts
    ]
    return dtensor_of(result, input.device_mesh, placements, shape)
