"""The sharding rule of the reductions on DTensors.

Kept dims stay sharded. One mesh dim may also go on sharding a reduced dim, and its ranks then exchange their
partial results (../across_ranks.py). Over any other mesh dim, the input is replicated first.

A rule labels each tensor's dims, as in an einsum. Dims with the same label are sharded alike, and a dim
labelled None is gathered first (_runtime/sharding.py).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.exchange import CollectiveCall
from torch_reduce_ops._core.torch_private.dtensor import group_named, local_tensor
from torch_reduce_ops._runtime import sharding

from ..across_ranks import describe, is_ordered, reduce_slices
from ..reductions import REDUCTIONS, Options, Result
from .shapes import reduced_dims


@torch.library.custom_op("redux::_across_ranks", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _across_ranks(
    shard: Tensor, op: str, dtype: torch.dtype | None, ord: float, group: str, dim: int, count: int = 1
) -> Tensor:
    """Reduces `count` neighbouring dims, from `dim` on, across the ranks of the named process group.

    It is one opaque operator so that a compiler keeps the exchange whole.
    """
    # `CollectiveCall` guards the collective calls, so that an error on one rank raises on all of them.
    with CollectiveCall(group_named(group), shard) as ranks:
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


def _label_dims(op: Any, call: Any, name: str, shape: Sequence[int]) -> sharding.Labels:
    """Labels each kept dim by its position in the input."""
    dims = reduced_dims(REDUCTIONS[op.name], call.input.dim(), call.dim)
    labels = [None if dim in dims else dim for dim in range(call.input.dim())]
    return labels if name == "input" or call.keepdim else [label for label in labels if label is not None]


def _run(op: Any, call: Any) -> Any:
    """Runs one reduction of a DTensor, and returns its result as a DTensor."""
    reduction, input, options = REDUCTIONS[op.name], call.input, Options.of(call)
    results, dims = sharding.global_results(op, call), reduced_dims(reduction, input.dim(), call.dim)
    # For argmax, argmin, and float sums and products, the elements' positions matter. Each rank must then
    # hold a consecutive slice of the flattened reduced dims, which only sharding the first of them gives.
    needs_slices = reduction.result is Result.INDEX or is_ordered(reduction, input.dtype, options)
    can_exchange = [dim in (dims[:1] if needs_slices else dims) for dim in sharding.sharded_dims(input)]
    if not any(can_exchange):
        return sharding.run_on_shards(op, call, _label_dims)

    kept, mesh_dim = sharding.choose_sharding(op, call, results, _label_dims), can_exchange.index(True)
    placements = kept.placements("input", input.shape)
    placements[mesh_dim] = input.placements[mesh_dim]
    rows = local_tensor(input, placements).movedim(dims, tuple(range(dims[0], dims[0] + len(dims))))
    group = kept.mesh.get_group(mesh_dim).group_name
    local = _across_ranks(rows, op.name, options.dtype, options.ord, group, dims[0], len(dims))
    if call.keepdim:
        for dim in dims:
            local = local.unsqueeze(dim)
    return kept.wrap_result(local, results[0].shape)


sharding.register_rule(_run, *REDUCTIONS)
