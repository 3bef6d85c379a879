"""The operators on tensors that hold no data: the same checks, and results of the same layout."""

from __future__ import annotations

import torch

from ._reductions import OPERATORS
from ._shapes import Dims, Operand, add_result, check_out, reduced_shape


def fake_reduction(
    name: str,
    input: torch.Tensor,
    dim: Dims,
    keepdim: bool,
    dtype: torch.dtype | None,
    ord: float,
    out: torch.Tensor | None,
) -> torch.Tensor | None:
    result_dtype = OPERATORS[name].result_dtype(input.dtype, dtype)
    shape = reduced_shape(OPERATORS[name], input.shape, dim, keepdim, ord).shape
    if out is None:
        return input.new_empty(shape, dtype=result_dtype)
    check_out(name, Operand.of(out), shape, result_dtype, input.device)
    return None


def fake_add(
    left: torch.Tensor, right: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor | None:
    shape, strides, dtype, device = add_result(Operand.of(left), Operand.of(right))
    if out is None:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    check_out("add", Operand.of(out), shape, dtype, device)
    return None
