"""The sharding rule of `add` on DTensors.

The rule labels each tensor's dims, as in an einsum. Dims with the same label are sharded alike, and a dim
labelled None is not sharded (_runtime/sharding.py). The result is sharded like the first input that is
sharded along a dim which it does not broadcast.
"""

from collections.abc import Sequence
from typing import Any

from torch_reduce_ops._core.operand import broadcast_shapes
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.sharding import Labels, register_labels


def _label_dims(op: Any, call: Any, name: str, shape: Sequence[int]) -> Labels:
    """Labels each dim by its distance from the end, unless the tensor is broadcast along it."""
    result_shape = broadcast_shapes(op.name, call.input.shape, call.other.shape)
    return [dim if known(shape[dim] == result_shape[dim]) else None for dim in range(-len(shape), 0)]


register_labels(_label_dims, "add")
