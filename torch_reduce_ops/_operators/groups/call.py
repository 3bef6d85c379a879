"""`GroupCall`, the arguments of `segment_reduce` and of `group_reduce`."""

from __future__ import annotations

from typing import Generic

import torch
from typing_extensions import NamedTuple

from torch_reduce_ops._runtime.rules import TensorT


class GroupCall(NamedTuple, Generic[TensorT]):
    """A call of `segment_reduce` has `offsets`, and one of `group_reduce` has `index` and `size`."""

    op: str  # The name of the reduction, such as "sum".
    input: TensorT
    dim: int
    dtype: torch.dtype | None
    ord: float | None
    offsets: TensorT | None = None
    index: TensorT | None = None  # type: ignore[assignment]  # It hides `tuple.index`.
    size: int = 0  # The number of groups.
