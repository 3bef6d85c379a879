"""The sharding rule of the reductions on DTensors.

Kept dims stay sharded. One mesh dim may also go on sharding a reduced dim, and its ranks then exchange their
partial results (../across_ranks.py). Over any other mesh dim, the input is replicated first.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from torch_reduce_ops._core.exchange import Ranks
from torch_reduce_ops._core.torch_private.dtensor import dtensor_of, group_named, local_tensor
from torch_reduce_ops._runtime.sharding import register_rule, sharded_dims

from ..across_ranks import describe, is_ordered, reduce_slices
from ..reductions import REDUCTIONS, Options, Result
from .shapes import reduced_shape


@torch.library.custom_op("redux::_across_ranks", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _across_ranks(
    shard: Tensor, op: str, dtype: torch.dtype | None, ord: float, group: str, dim: int, count: int = 1
) -> Tensor:
    """Reduces `count` neighbouring dims, from `dim` on, across the ranks of the named process group.

    It is one opaque operator so that a compiler keeps the exchange whole.
    """
    with Ranks(group_named(group), shard) as ranks:
        rows, options = shard.flatten(dim, dim + count - 1), Options(dim, dtype=dtype, ord=ord)
        ranks.describe(describe(REDUCTIONS[op], rows, options))
        result = reduce_slices(REDUCTIONS[op], rows, options, ranks.gather_numbers(rows.shape[dim]), ranks)
        return result.clone(memory_format=torch.contiguous_format)


@_across_ranks.register_fake
def _across_ranks_fake(
    shard: Tensor, op: str, dtype: torch.dtype | None, ord: float, group: str, dim: int, count: int = 1
) -> Tensor:
    kept_shape = *shard.shape[:dim], *shard.shape[dim + count :]
    return shard.new_empty(kept_shape, dtype=REDUCTIONS[op].result_dtype(shard.dtype, dtype))


def _reduce_dtensor(op: Any, call: Any) -> Tensor:
    reduction, input, options = REDUCTIONS[op.name], call.input, Options.of(call)
    dims, result_shape = reduced_shape(reduction, input.shape, options.dim, options.keepdim, options.ord)
    # Where positions in the row matter, each rank must hold a consecutive slice of it. Only sharding the
    # first of the reduced dims gives that.
    needs_slices = reduction.result is Result.INDEX or is_ordered(reduction, input.dtype, options)
    exchangeable_dims = dims[:1] if needs_slices else dims

    exchange_group = None
    input_placements: list[Any] = []
    result_placements: list[Any] = []
    for mesh_dim, dim in enumerate(sharded_dims(input)):
        if dim is not None and dim not in dims:
            dropped_before = 0 if options.keepdim else sum(reduced < dim for reduced in dims)
            input_placements.append(Shard(dim))
            result_placements.append(Shard(dim - dropped_before))
            continue
        if dim is not None and dim in exchangeable_dims and exchange_group is None:
            exchange_group = input.device_mesh.get_group(mesh_dim).group_name
            input_placements.append(Shard(dim))
        else:
            input_placements.append(Replicate())
        result_placements.append(Replicate())

    shard = local_tensor(input, input_placements)
    if exchange_group is None:
        result = reduction(shard, options)
    else:
        rows = shard.movedim(dims, tuple(range(dims[0], dims[0] + len(dims))))
        result = _across_ranks(rows, op.name, options.dtype, options.ord, exchange_group, dims[0], len(dims))
        if options.keepdim:
            for dim in dims:
                result = result.unsqueeze(dim)
    return dtensor_of(result, input.device_mesh, result_placements, result_shape)


register_rule(_reduce_dtensor, *REDUCTIONS)
