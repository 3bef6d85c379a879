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


def _label_padded(op: Any, call: Any, name: str, shape: Sequence[int]) -> Labels:
    """Lets the batch dims and the heads stay sharded. The heads are labelled 0, the dim before them -1."""
    # The heads are the last dim of the sinks and the seeds, and are followed by one dim in the sink terms.
    is_sink_terms = name == "out" and call.grad is not None and len(shape) == 3
    dims_after_heads = 0 if name in ("sinks", "seeds") else 1 if is_sink_terms else 2
    last_sharded = 0 if _can_shard_heads(op, call) else -1
    labels = [dim + 1 + dims_after_heads for dim in range(-len(shape), 0)]
    return without_unit_dims([label if label <= last_sharded else None for label in labels], shape)


register_labels(_label_padded, "_scaled_dot_product_attention", "_attention_gradients")
