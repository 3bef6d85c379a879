"""The typed Python functions of the matrix products."""

from __future__ import annotations

from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_optional_tensor, as_tensor
from torch_reduce_ops._runtime.functions import call_operator, public

from . import grouped, rules, torch_forms  # noqa: F401  (these define the operators)


@public
def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`input @ other`, with the shared dim in ascending order. No row depends on the others."""
    return call_operator("matmul", out, input, as_tensor("matmul", "other", other))


@public
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, rounded once."""
    name = "linear"
    return call_operator(
        name, None, input, as_tensor(name, "weight", weight), as_optional_tensor(name, "bias", bias)
    )
