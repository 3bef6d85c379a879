"""The sharding rules of attention and its backward operators, on DTensors.

A rule labels each tensor's dims, as an einsum does. Dims with the same label are sharded alike, and a dim
whose label is None is gathered first (`_runtime/sharding.py`). The heads are labelled 0. In a padded batch,
the dims before them are labelled -1, -2 and so on.
"""

from collections.abc import Sequence
from typing import Any

from torch_reduce_ops._core.torch_private.dtensor import dtensor_of, local_tensor
from torch_reduce_ops._runtime.sharding import (
    Labels,
    Sharding,
    global_results,
    mesh_of,
    register_labels,
    register_rule,
    sharded_dims,
    without_unit_dims,
)

_HEADS = 0


def _can_shard_heads(op: Any, call: Any) -> bool:
    """Returns whether each rank would get the key and value heads that its query heads attend to."""
    if not call.enable_gqa:
        return True
    rank_count, head_dim = mesh_of(op, call).size(), -2 if call.is_packed else -3
    head_counts = [tensor.shape[head_dim] for tensor in (call.query, call.key, call.value)]
    is_grouped = any(count != head_counts[0] for count in head_counts)
    return not is_grouped or all(count % rank_count == 0 for count in head_counts)


def _label_padded(op: Any, call: Any, name: str, shape: Sequence[int]) -> Labels:
    """Lets the batch dims and the heads stay sharded."""
    if name in ("sinks", "seeds"):
        dims_after_heads = 0
    elif name == "out" and call.grad is not None and len(shape) == 3:
        dims_after_heads = 1  # These are the sink terms. The gradients have four dims.
    else:
        dims_after_heads = 2
    last_sharded = _HEADS if _can_shard_heads(op, call) else _HEADS - 1
    labels = [dim + 1 + dims_after_heads for dim in range(-len(shape), 0)]
    return without_unit_dims([label if label <= last_sharded else None for label in labels], shape)


def _label_packed(name: str, shape: Sequence[int]) -> Labels:
    """Labels the heads of a tensor of a packed call. Each result goes by its own name here."""
    labels: list[int | None] = [None] * len(shape)
    if len(shape) > 2 and not name.startswith("statistics"):
        labels[-2] = _HEADS
    elif name in ("sinks", "statistics", "statistics_grad") or (name == "sink_terms" and len(shape) == 2):
        labels[0] = _HEADS
    return labels


def _run_packed(op: Any, call: Any) -> Any:
    """Keeps the heads sharded where the query's are, and gathers every other dim.

    `run_on_shards` would not do. It tells results apart by their shapes, and the result of a packed call may
    have the shape of its statistics.
    """
    results, mesh = global_results(op, call), mesh_of(op, call)
    can_shard = _can_shard_heads(op, call)
    sharded_labels: list[Any] = [
        _HEADS if can_shard and dim == 1 else None for dim in sharded_dims(call.query)
    ]
    placements = Sharding(mesh, _label_packed, sharded_labels).placements
    shards = {
        name: local_tensor(input, placements(name, input.shape)) for name, input in op.tensors(call).items()
    }
    return tuple(
        dtensor_of(local.contiguous(), mesh, placements(name, result.shape), result.shape)
        for name, local, result in zip(op.result_names, op(call._replace(**shards)), results, strict=True)
    )


register_labels(_label_padded, "_scaled_dot_product_attention", "_attention_gradients")
register_rule(_run_packed, "_varlen_attn", "_varlen_attn_gradients")
