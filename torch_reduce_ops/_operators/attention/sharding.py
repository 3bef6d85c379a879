"""The sharding rule of attention and its backward operator, on DTensors.

The rule labels each tensor's dims, as an einsum does. Dims with the same label are sharded alike, and a dim
whose label is None is gathered first (`_runtime/sharding.py`).
"""

from collections.abc import Sequence
from typing import Any

from torch_reduce_ops._runtime.sharding import Labels, mesh_of, register_labels, without_unit_dims


def _can_shard_heads(op: Any, call: Any) -> bool:
    """Returns whether each rank would get the key and value heads that its query heads attend to."""
    if not call.enable_gqa:
        return True
    rank_count = mesh_of(op, call).size()
    head_counts = [tensor.shape[-3] for tensor in (call.query, call.key, call.value)]
    return all(count % rank_count == 0 for count in head_counts) or len(set(head_counts)) == 1


def _label_dims(op: Any, call: Any, name: str, shape: Sequence[int]) -> Labels:
    """Lets the batch dims and the heads stay sharded. Every tensor is (..., heads, length, size)."""
    last_sharded_dim = -3 if _can_shard_heads(op, call) else -4
    labels = [dim if dim <= last_sharded_dim else None for dim in range(-len(shape), 0)]
    return without_unit_dims(labels, shape)


register_labels(_label_dims, "scaled_dot_product_attention", "_attention_backward")
