"""A reduction over dims, as its derivatives see it."""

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
    """A `slopes.Reduced`."""

    dims: tuple[int, ...]
    keepdim: bool
    in_backward: bool
    ord: float
    input: Tensor
    result: Any

    def __post_init__(self) -> None:
        if isinstance(self.result, Tensor):
            self.result = self.kept(self.result)

    def kept(self, tensor: Tensor) -> Tensor:
        """A tensor shaped like the result, with the reduced dims back as size 1."""
        for dim in () if self.keepdim else self.dims:
            tensor = tensor.unsqueeze(dim)
        return tensor

    def reduce(self, name: str, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        total: Tensor = getattr(torch.ops.redux, name).default(values, list(self.dims), True, dtype=dtype)
        return total

    def spread(self, total: Tensor) -> Tensor:
        return broadcast(total, self.input.shape) if self.in_backward else total.expand(self.input.shape)

    def beside(self, total: Tensor) -> Tensor:
        return total

    def by_length(self, total: Tensor) -> Tensor:
        return divided_by_count(total, math.prod([self.input.shape[dim] for dim in self.dims]))
