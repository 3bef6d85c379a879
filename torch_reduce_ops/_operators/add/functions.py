"""The typed Python function of `add`."""

from __future__ import annotations

from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_tensor
from torch_reduce_ops._runtime.functions import call_operator, public

from . import rules  # noqa: F401  (defines the operator)


@public
def add(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`input + other`, broadcast and promoted as by `torch.add`, with one rounding."""
    return call_operator("add", out, input, as_tensor("add", "other", other))
