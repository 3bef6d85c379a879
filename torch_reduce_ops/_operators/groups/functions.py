"""The public functions `segment_reduce` and `group_reduce`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.arguments import as_dtype, as_int, as_number, as_tensor
from torch_reduce_ops._runtime.functions import public

from . import rules  # noqa: F401  (it defines the operators)
from .scatter import rules as scatter_rules  # noqa: F401  (it defines the scatters)


def _call(name: str, op: str, input: Tensor, groups: list[Any], dim: int, dtype: Any, ord: Any) -> Tensor:
    """Checks the arguments that the two operators share, and calls the operator `name`.

    `groups` holds the arguments that define the groups: either [offsets] or [index, size].
    """
    if not isinstance(op, str):
        raise TypeError(
            f"redux::{name}: op must be a reduction's name, such as 'sum', but got a {type(op).__name__}"
        )
    options = {"dtype": as_dtype(name, dtype), "ord": None if ord is None else as_number(name, "ord", ord)}
    overload = getattr(torch.ops.redux, name).default
    return overload(op, as_tensor(name, "input", input), *groups, as_int(name, "dim", dim), **options)  # type: ignore[no-any-return]


@public
def segment_reduce(
    op: str,
    input: Tensor,
    offsets: Tensor,
    dim: int = 0,
    *,
    dtype: torch.dtype | None = None,
    ord: float | None = None,
) -> Tensor:
    """Reduces consecutive ranges of `input` along `dim`.

    Result `g` is bitwise equal to the reduction `op` over `input[offsets[g]:offsets[g + 1]]`.

    Args:
        op: The name of a reduction, such as "sum", "mean" or "amax". Any will do but "argmax" and "argmin".
        input: A tensor of shape (..., length, ...).
        offsets: An int32 or int64 tensor of shape (groups + 1,). Its values lie in [0, length], and never
            decrease. Positions before the first offset, and from the last one on, belong to no group.
        dim: The dim that the groups lie along.
        dtype: The result's dtype, if `op` takes one.
        ord: The norm's order, if `op` is "vector_norm". It is 1, 2 (the default) or inf.

    Returns:
        A tensor of shape (..., groups, ...). An empty group gets the reduction's identity, or NaN for a mean.

    Raises:
        IndexError: If an offset is out of range. On a GPU, bad offsets trip a device-side assertion instead.
        RuntimeError: If the offsets decrease.

    Example:
        >>> redux.segment_reduce("sum", torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor([0, 3, 3, 4]))
        tensor([6., 0., 4.])
    """
    name = "segment_reduce"
    return _call(name, op, input, [as_tensor(name, "offsets", offsets)], dim, dtype, ord)


@public
def group_reduce(
    op: str,
    input: Tensor,
    index: Tensor,
    size: int,
    dim: int = 0,
    *,
    dtype: torch.dtype | None = None,
    ord: float | None = None,
) -> Tensor:
    """Reduces the slices of `input` along `dim` that have the same index.

    Result `g` is bitwise equal to the reduction `op` over `input[index == g]`, in the input's order.

    Args:
        op: The name of a reduction, such as "sum", "mean" or "amax". Any will do but "argmax" and "argmin".
        input: A tensor of shape (..., length, ...).
        index: An int32 or int64 tensor of shape (length,), with the group of each position.
        size: The number of groups.
        dim: The dim that the groups lie along.
        dtype: The result's dtype, if `op` takes one.
        ord: The norm's order, if `op` is "vector_norm". It is 1, 2 (the default) or inf.

    Returns:
        A tensor of shape (..., size, ...). An empty group gets the reduction's identity, or NaN for a mean.

    Raises:
        IndexError: If an index is not in [0, size). On a GPU, that trips a device-side assertion instead.

    Example:
        >>> redux.group_reduce("sum", torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor([2, 0, 2, 0]), 3)
        tensor([6., 0., 4.])
    """
    name = "group_reduce"
    return _call(
        name, op, input, [as_tensor(name, "index", index), as_int(name, "size", size)], dim, dtype, ord
    )
