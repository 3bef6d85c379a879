"""The sharding rule of `add` on DTensors. _runtime/sharding.py explains the labels.

The result is sharded like the first input that is sharded along a dim which it does not broadcast.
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
