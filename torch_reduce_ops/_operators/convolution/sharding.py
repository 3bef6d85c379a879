"""The sharding rule of `convolution` on DTensors: the batch may stay sharded, and all else is gathered.

`_runtime/sharding.py` explains the labels. The weight's gradient sums over the batch, so it has no rule, and
its inputs are replicated.
"""

from collections.abc import Sequence
from typing import Any

from torch_reduce_ops._runtime.sharding import Labels, register_labels, without_unit_dims


def _label_dims(op: Any, call: Any, name: str, shape: Sequence[int]) -> Labels:
    first = "batch" if name in ("input", "out") else None
    return without_unit_dims([first, *[None] * (len(shape) - 1)], shape)


register_labels(_label_dims, "convolution", "_tf32_convolution")
