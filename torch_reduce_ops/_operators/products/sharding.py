"""The sharding rule of `matmul` and `linear` on DTensors.

The rule labels each tensor's dims, as an einsum does. Dims with the same label are sharded alike, and a dim
whose label is None is gathered first (`_runtime/sharding.py`).

The private products have no rule, so their inputs are replicated. The grouped product could not share this
rule, since its offsets count the rows of the unsharded matrix, and its first dim may index the groups.
"""

from collections.abc import Sequence
from typing import Any

from torch_reduce_ops._runtime.sharding import Labels, register_labels, without_unit_dims


def _label_dims(op: Any, call: Any, name: str, shape: Sequence[int]) -> Labels:
    """Labels the dims of the tensor `name`, so that all but the dim that is summed over may stay sharded."""
    right_factor = getattr(call, op.factor_names[1])
    # A factor that is a vector gives the result no rows, or no columns.
    rows = ["rows"] if call.input.dim() > 1 else []
    columns = ["columns"] if right_factor.dim() > 1 else []
    matrix_labels: dict[str, Labels] = {
        "input": [*rows, None],
        "other": [None, *columns],
        "weight": [*columns, None],
        "bias": [*rows, *columns],
        "out": [*rows, *columns],
    }
    # Broadcasting lines dims up from the end, so the batch dims are labelled ..., -2, -1.
    labels = [*range(-len(shape), 0), *matrix_labels[name]]
    return without_unit_dims(labels[len(labels) - len(shape) :], shape)


register_labels(_label_dims, "matmul", "linear", "_tf32_matmul", "_tf32_linear")
