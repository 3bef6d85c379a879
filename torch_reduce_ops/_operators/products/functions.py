"""The public functions `matmul` and `linear`. They check their arguments' types, and call the operators."""

from __future__ import annotations

from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_optional_tensor, as_tensor
from torch_reduce_ops._runtime.functions import call_operator, public

from . import grouped, rules, torch_forms  # noqa: F401  (these define the operators)


@public
def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns `input @ other`. A row of the result has the same bits in any batch and any layout.

    Products are accumulated in float32 (or float64), in ascending order of the shared dim, and the result is
    rounded once. On a GPU, 16-bit floats use the tensor cores, so the bits may differ between architectures.

    Args:
        input: Matrices of shape `(..., m, k)`, or a vector of shape `(k,)`, in any float dtype.
        other: Matrices of shape `(..., k, n)`, or a vector of shape `(k,)`, in the same dtype. The batch dims
            of the two are broadcast.
        out: A tensor to write to, which has the result's shape and dtype, and overlaps neither operand.

    Returns:
        A tensor of shape `(..., m, n)`, without `m` or `n` where that operand is a vector.

    Raises:
        RuntimeError: If the shapes cannot be multiplied, or the dtypes or devices differ.
        TypeError: If the dtype is not a float.

    Example:
        >>> x, weight = torch.randn(300, 64), torch.randn(64, 10)
        >>> torch.equal(redux.matmul(x, weight)[7], redux.matmul(x[7], weight))
        True
    """
    return call_operator("matmul", out, input, as_tensor("matmul", "other", other))


@public
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `input @ weight.T + bias`. The bias is added to `matmul`'s product before that is rounded.

    Args:
        input: A tensor of shape `(..., in_features)`, in any float dtype.
        weight: A tensor of shape `(out_features, in_features)` or `(in_features,)`, in the same dtype.
        bias: A tensor in the same dtype that broadcasts to the result, usually of shape `(out_features,)`.

    Returns:
        A tensor of shape `(..., out_features)`, without the last dim if `weight` is a vector.

    Raises:
        RuntimeError: If the shapes do not suit each other, or the dtypes or devices differ.
        TypeError: If the dtype is not a float.

    Example:
        >>> redux.linear(torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, 4.0]]), torch.tensor([0.5]))
        tensor([[11.5000]])
    """
    weight, bias = as_tensor("linear", "weight", weight), as_optional_tensor("linear", "bias", bias)
    return call_operator("linear", None, input, weight, bias)
