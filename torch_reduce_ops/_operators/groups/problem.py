"""`GroupProblem`, which describes a reduction over groups to a backend. It holds layouts, and no data."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.recipe import Recipe


class GroupProblem(NamedTuple):
    """Reduces groups of positions along the middle dim of the buffer `input`. Any size may be 0.

    The buffer `out` is contiguous, with the shape (outer, groups, inner). The groups are given by the buffer
    `index` if the problem has one, and otherwise by `offsets`, which is contiguous int64.
    """

    device: torch.device
    recipe: Recipe  # Which reduction to compute, and in which dtypes.
    lines: Lines  # The sizes and strides of `input`, seen as (outer, length, inner).
    aligned: bool  # Whether `input` and `out` both start at a multiple of 16 bytes.
    groups: int  # The number of groups.
    index: Operand | None  # type: ignore[assignment]  # It hides `tuple.index`.
