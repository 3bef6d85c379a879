"""The public function `cumsum`."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_dtype, as_int
from torch_reduce_ops._runtime.functions import call_operator, public

from . import rules  # noqa: F401  (it defines the operator)


@public
def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None) -> Tensor:
    """Returns the running sums along `dim`. Element `i` is bitwise equal to `sum` over the first `i + 1`.

    Args:
        input: A tensor of any shape.
        dim: The dim to sum along.
        dtype: The result's dtype, to which the input is converted first. By default floats keep their dtype,
            and integers and bools become int64.
        out: A tensor of the input's shape to write the result to. It is never resized.

    Returns:
        A tensor of the input's shape.

    Example:
        >>> redux.cumsum(torch.tensor([1.0, 2.0, 3.0]), 0)
        tensor([1., 3., 6.])
    """
    return call_operator("cumsum", out, input, as_int("cumsum", "dim", dim), dtype=as_dtype("cumsum", dtype))
