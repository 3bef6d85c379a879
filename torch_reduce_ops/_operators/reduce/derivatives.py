"""Adapts a reduction over dims to the derivative formulas in `_operators/slopes.py`.

A *total* is a tensor with one number per result, in which the reduced dims are kept with size 1.
"""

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
    """One call of a reduction over dims, with the operations that the formulas need (`slopes.Reduced`)."""

    dims: tuple[int, ...]
    keepdim: bool
    ord: float
    input: Tensor
    result: Any  # Only a shape, dtype and device (a TensorInfo), unless the derivative needs its values.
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
        """Expands a total to the input's shape. In the backward pass, its own gradient uses `redux.sum`."""
        return broadcast(total, self.input.shape) if self.in_backward else total.expand(self.input.shape)

    def broadcast(self, total: Tensor) -> Tensor:
        """Returns the total itself, since its kept dims already broadcast against the input."""
        return total

    def by_length(self, total: Tensor) -> Tensor:
        """Divides a total by the number of elements that are reduced to each result."""
        return divided_by_count(total, math.prod([self.input.shape[dim] for dim in self.dims]))
