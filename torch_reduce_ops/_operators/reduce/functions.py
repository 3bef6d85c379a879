"""The public function of each reduction. Each checks its arguments' types and calls its operator."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_reduce_ops._core.dims import Dims
from torch_reduce_ops._runtime.arguments import as_dim, as_dims, as_dtype, as_flag, as_number
from torch_reduce_ops._runtime.functions import call_operator, public

from . import rules  # noqa: F401  (defines the operators)


def _reduce(name: str, input: Tensor, dim: Dims, keepdim: bool, out: Tensor | None) -> Tensor:
    return call_operator(name, out, input, as_dims(name, dim), as_flag(name, "keepdim", keepdim))


def _reduce_with_dtype(
    name: str, input: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None, out: Tensor | None
) -> Tensor:
    keepdim = as_flag(name, "keepdim", keepdim)
    return call_operator(name, out, input, as_dims(name, dim), keepdim, dtype=as_dtype(name, dtype))


@public
def bitwise_or_reduce(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Combines the elements over `dim` by bitwise OR.

    Args:
        input: A bool or integer tensor of any shape. uint16, uint32 and uint64 are taken too.
        dim: The dim or dims to reduce. None means all of them.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. It has the input's dtype. An empty dim gives
        zero.

    Example:
        >>> redux.bitwise_or_reduce(torch.tensor([[0b011, 0b110], [8, 8]]), dim=1)
        tensor([7, 8])
    """
    return _reduce("bitwise_or_reduce", input, dim, keepdim, out)


@public
def bitwise_and_reduce(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Combines the elements over `dim` by bitwise AND.

    Args:
        input: A bool or integer tensor of any shape. uint16, uint32 and uint64 are taken too.
        dim: The dim or dims to reduce. None means all of them.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. It has the input's dtype. An empty dim gives
        all ones.

    Example:
        >>> redux.bitwise_and_reduce(torch.tensor([[0b011, 0b110], [8, 8]]), dim=1)
        tensor([2, 8])
    """
    return _reduce("bitwise_and_reduce", input, dim, keepdim, out)


@public
def bitwise_xor_reduce(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Combines the elements over `dim` by bitwise XOR.

    Args:
        input: A bool or integer tensor of any shape. uint16, uint32 and uint64 are taken too.
        dim: The dim or dims to reduce. None means all of them.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. It has the input's dtype. An empty dim gives
        zero.

    Example:
        >>> redux.bitwise_xor_reduce(torch.tensor([[0b011, 0b110], [8, 8]]), dim=1)
        tensor([5, 0])
    """
    return _reduce("bitwise_xor_reduce", input, dim, keepdim, out)


@public
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Finds the greatest element over `dim`.

    Any NaN gives NaN, and +0.0 counts as greater than -0.0.

    Args:
        input: A bool, integer or float tensor of any shape.
        dim: The dim or dims to reduce. None means all of them.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. It has the input's dtype.

    Raises:
        IndexError: If `dim` names an empty dim.

    Example:
        >>> redux.amax(torch.tensor([[1.0, 5.0], [3.0, 2.0]]), dim=1)
        tensor([5., 3.])
    """
    return _reduce("amax", input, dim, keepdim, out)


@public
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Finds the least element over `dim`.

    Any NaN gives NaN, and -0.0 counts as less than +0.0.

    Args:
        input: A bool, integer or float tensor of any shape.
        dim: The dim or dims to reduce. None means all of them.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. It has the input's dtype.

    Raises:
        IndexError: If `dim` names an empty dim.

    Example:
        >>> redux.amin(torch.tensor([[1.0, 5.0], [3.0, 2.0]]), dim=1)
        tensor([1., 2.])
    """
    return _reduce("amin", input, dim, keepdim, out)


@public
def any(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Tests whether any element over `dim` is nonzero.

    Args:
        input: A bool, integer or float tensor of any shape.
        dim: The dim or dims to reduce. None means all of them, and an empty list means none.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. It is bool, or uint8 for a uint8 input.

    Example:
        >>> redux.any(torch.tensor([[0, 3], [0, 0]]), dim=1)
        tensor([ True, False])
    """
    return _reduce("any", input, dim, keepdim, out)


@public
def all(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """Tests whether every element over `dim` is nonzero.

    Args:
        input: A bool, integer or float tensor of any shape.
        dim: The dim or dims to reduce. None means all of them, and an empty list means none.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. It is bool, or uint8 for a uint8 input.

    Example:
        >>> redux.all(torch.tensor([[1, 3], [1, 0]]), dim=1)
        tensor([ True, False])
    """
    return _reduce("all", input, dim, keepdim, out)


@public
def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sums over `dim` in the fixed order (docs/order.md).

    So a row's sum has the same bits in any batch, in any layout and on any device. 16-bit floats are added in
    float32, and rounded once.

    Args:
        input: A bool, integer or float tensor of any shape.
        dim: The dim or dims to reduce. None means all of them.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        dtype: The dtype of the result. The elements are converted to it first.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. Without `dtype`, a float keeps its dtype, and
        any other input gives int64.

    Example:
        >>> x = torch.randn(4, 10000)
        >>> torch.equal(redux.sum(x, dim=1)[2], redux.sum(x[2]))
        True
    """
    return _reduce_with_dtype("sum", input, dim, keepdim, dtype, out)


@public
def nansum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sums over `dim` as `sum` does, but counts each NaN as +0.0.

    Args:
        input: A bool, integer or float tensor of any shape.
        dim: The dim or dims to reduce. None means all of them.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        dtype: The dtype of the result. The elements are converted to it first, after NaNs are dropped.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. Without `dtype`, a float keeps its dtype, and
        any other input gives int64.

    Example:
        >>> redux.nansum(torch.tensor([1.0, float("nan"), 2.0]))
        tensor(3.)
    """
    return _reduce_with_dtype("nansum", input, dim, keepdim, dtype, out)


@public
def prod(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies over `dim` in the fixed order (docs/order.md).

    Args:
        input: A bool, integer or float tensor of any shape.
        dim: The dim or dims to reduce. None means all of them.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        dtype: The dtype of the result. The elements are converted to it first.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. Without `dtype`, a float keeps its dtype, and
        any other input gives int64.

    Example:
        >>> redux.prod(torch.tensor([[1.0, 5.0], [3.0, 2.0]]), dim=1)
        tensor([5., 6.])
    """
    return _reduce_with_dtype("prod", input, dim, keepdim, dtype, out)


@public
def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Averages over `dim`, in the fixed order (docs/order.md).

    The sum is divided by the count before it is rounded to the result's dtype. An empty dim gives NaN.

    Args:
        input: A float tensor of any shape. It may be bool or integer if `dtype` is given.
        dim: The dim or dims to reduce. None means all of them.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        dtype: The float dtype of the result. The elements are converted to it first.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. It has `dtype`, or else the input's dtype.

    Example:
        >>> redux.mean(torch.tensor([[1.0, 5.0], [3.0, 2.0]]), dim=1)
        tensor([3.0000, 2.5000])
    """
    return _reduce_with_dtype("mean", input, dim, keepdim, dtype, out)


@public
def vector_norm(
    input: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes a vector norm over `dim`, with its sum in the fixed order (docs/order.md).

    Args:
        input: A float tensor of any shape.
        ord: 1 for the sum of magnitudes, 2 for the Euclidean norm, or `math.inf` for the greatest magnitude.
        dim: The dim or dims to reduce. None means all of them.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        dtype: The float dtype of the result. It may not be narrower than the input's.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. It has `dtype`, or else the input's dtype.

    Raises:
        ValueError: If `ord` is not 1, 2 or inf.

    Example:
        >>> redux.vector_norm(torch.tensor([[3.0, 4.0], [0.0, -2.0]]), dim=1)
        tensor([5., 2.])
    """
    name = "vector_norm"
    ord, dim = as_number(name, "ord", ord, "1, 2 or inf"), as_dims(name, dim)
    keepdim = as_flag(name, "keepdim", keepdim)
    return call_operator(name, out, input, ord, dim, keepdim, dtype=as_dtype(name, dtype))


@public
def argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Finds the index of the greatest element over `dim`.

    The first NaN wins, and otherwise the first of equal elements.

    Args:
        input: An integer or float tensor of any shape.
        dim: The one dim to reduce. With None, the index is into the flattened input.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. It is int64.

    Raises:
        IndexError: If `dim` names an empty dim.

    Example:
        >>> redux.argmax(torch.tensor([[1.0, 5.0], [3.0, 2.0]]), dim=1)
        tensor([1, 0])
    """
    return call_operator("argmax", out, input, as_dim("argmax", dim), as_flag("argmax", "keepdim", keepdim))


@public
def argmin(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Finds the index of the least element over `dim`.

    The first NaN wins, and otherwise the first of equal elements.

    Args:
        input: An integer or float tensor of any shape.
        dim: The one dim to reduce. With None, the index is into the flattened input.
        keepdim: Whether the reduced dims stay in the result, with size 1.
        out: Where to write the result. It must have the result's shape, dtype and device.

    Returns:
        A tensor of the input's shape without the reduced dims. It is int64.

    Raises:
        IndexError: If `dim` names an empty dim.

    Example:
        >>> redux.argmin(torch.tensor([[1.0, 5.0], [3.0, 2.0]]), dim=1)
        tensor([0, 1])
    """
    return call_operator("argmin", out, input, as_dim("argmin", dim), as_flag("argmin", "keepdim", keepdim))
