"""Adapts a reduction over dims to the derivative formulas in `_operators/slopes.py`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..broadcasting import broadcast
from ..slopes import divided_by_count


@dataclass
class OverDims:
    """One call of a reduction. It implements `slopes.Reduced`, which says what each method is for."""

    dims: tuple[int, ...]
    keepdim: bool
    ord: float
    input: Tensor
    result: Any  # A TensorInfo, unless the derivative needs the result's values.
    in_backward: bool  # False in forward mode.

    def __post_init__(self) -> None:
        if isinstance(self.result, Tensor):
            self.result = self.with_kept_dims(self.result)

    def with_kept_dims(self, tensor: Tensor) -> Tensor:
        """Returns a tensor of the result's shape with the reduced dims put back, with size 1."""
        for dim in () if self.keepdim else self.dims:
            tensor = tensor.unsqueeze(dim)
        return tensor

    def reduce(self, name: str, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        total: Tensor = getattr(torch.ops.redux, name).default(values, list(self.dims), True, dtype=dtype)
        return total

    def expand(self, total: Tensor) -> Tensor:
        return broadcast(total, self.input.shape) if self.in_backward else total.expand(self.input.shape)

    def broadcast(self, total: Tensor) -> Tensor:
        return total

    def by_length(self, total: Tensor) -> Tensor:
        return divided_by_count(total, math.prod([self.input.shape[dim] for dim in self.dims]))
