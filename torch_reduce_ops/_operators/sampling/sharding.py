"""On DTensors, `sample` gathers the vocabulary, and leaves the rows sharded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch_reduce_ops._runtime.rules import Operator
from torch_reduce_ops._runtime.sharding import Labels, label_kept_dims, register_labels


def _label_rows(op: Operator[Any], call: Any, name: str, shape: Sequence[int]) -> Labels:
    rank = call.logits.dim()
    return label_kept_dims(shape, rank, [rank - 1])


register_labels(_label_rows, "sample")
