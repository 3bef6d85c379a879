"""The typed Python function of the scan."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_dtype, as_int
from torch_reduce_ops._runtime.functions import call_operator, public

from . import rules  # noqa: F401  (it defines the operator)


@public
def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None) -> Tensor:
    """Element `i` has the bits of `sum` over the first `i + 1`, along `dim`."""
    return call_operator("cumsum", out, input, as_int("cumsum", "dim", dim), dtype=as_dtype("cumsum", dtype))
