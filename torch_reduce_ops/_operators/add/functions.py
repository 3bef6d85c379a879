"""The public function `add`."""

from __future__ import annotations

from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_tensor
from torch_reduce_ops._runtime.functions import call_operator, public

from . import rules  # noqa: F401  (defines the operator)


@public
def add(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Adds two tensors as `torch.add` does. Its backward sums over broadcast dims in the fixed order.

    Both are converted to the result's dtype, and then added with one rounding.

    Args:
        input: An integer or float tensor of any shape.
        other: An integer or float tensor whose shape broadcasts with that of `input`. If either tensor is
            0-d and on the CPU, the other may be on any device.
        out: Where to write the result. It must have the result's shape, dtype and device. It may be exactly
            one of the inputs, but may not otherwise overlap them.

    Returns:
        A tensor of the broadcast shape and the promoted dtype, or `out` if that is given.

    Raises:
        TypeError: If `other` is a Python number, or a tensor is bool or complex.

    Example:
        >>> redux.add(torch.tensor([[1.0], [2.0]]), torch.tensor([10, 20]))
        tensor([[11., 21.],
                [12., 22.]])
    """
    return call_operator("add", out, input, as_tensor("add", "other", other))
