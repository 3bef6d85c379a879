"""The sharding rule of `gated_delta_rule` on DTensors: the batch may stay sharded, and all else is gathered.

`_runtime/sharding.py` explains the labels. Packed sequences have no batch, so they are gathered whole.
"""

from collections.abc import Sequence
from typing import Any

from torch_reduce_ops._runtime.sharding import Labels, register_labels, without_unit_dims


def _label_dims(op: Any, call: Any, name: str, shape: Sequence[int]) -> Labels:
    first = "batch" if call.cu_seqlens is None else None
    return without_unit_dims([first, *[None] * (len(shape) - 1)], shape)


register_labels(_label_dims, "gated_delta_rule")
