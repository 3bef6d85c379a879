"""The sharding rule of the reductions over groups, on DTensors. _runtime/sharding.py explains the labels."""

from collections.abc import Sequence
from typing import Any

from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._runtime.sharding import Labels, label_kept_dims, register_labels


def _label_dims(op: Any, call: Any, name: str, shape: Sequence[int]) -> Labels:
    """Lets every dim stay sharded, except the one along which the groups lie."""
    if name in ("index", "offsets"):
        return [None]
    return label_kept_dims(shape, len(shape), wrap_dims(op.name, len(shape), [call.dim]))


register_labels(_label_dims, "segment_reduce", "group_reduce")
