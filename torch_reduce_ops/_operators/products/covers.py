"""The covers of torch's matrix products.

A *cover* replaces the kernel of one of torch's operators while `invariant` is on, here by calling one of our
operators. If it returns NotImplemented, torch's own kernel runs. A `fast_path` names a C++ function that
handles the usual calls without entering Python. `_runtime/covers.py` explains how covers are registered.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.geometry import collapse
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.cover_utils import will_be_saved
from torch_reduce_ops._runtime.covers import ABOVE_AUTOGRAD, FastPath, add_covers, covers

from .tf32 import operator_for


def _product(name: str, left: Tensor, right: Tensor) -> Any:
    return operator_for(name, left)(left, right)


for _name in ("mm", "bmm", "mv", "dot"):
    add_covers(
        _name, compute=partial(_product, f"_{_name}"), fast_path=FastPath("redirect", f"redux::_{_name}")
    )


@covers("vdot")
def _vdot(left: Tensor, right: Tensor) -> Any:
    return _product("_dot", left, right)


def _flattening_needs_copy(tensor: Tensor, shape: Sequence[int], kept_dims: int) -> bool:
    """Whether it takes a copy to broadcast a tensor to `shape`, and flatten all but its last `kept_dims`."""
    return len(collapse(zip(shape[:-kept_dims], Operand.of(tensor).strides_as(shape), strict=False))) > 1


def _copy_where_torch_does(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the two operands, and clones an operand if torch would have saved a copy of it.

    torch flattens a product's batch dims, which may copy an operand. It saves that copy for the other
    operand's gradient, so the user's code may change the original in place before the backward pass. Our
    operator saves its operands themselves, so it needs a clone to allow the same.
    """
    if not will_be_saved(left, right) or max(left.dim(), right.dim()) < 3:
        return left, right
    copies_left = copies_right = False
    if right.dim() < 3:
        copies_left = _flattening_needs_copy(left, left.shape, kept_dims=1)
    elif left.dim() < 3:
        copies_right = _flattening_needs_copy(right.mT, right.mT.shape, kept_dims=1)
    else:
        batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        copies_left = _flattening_needs_copy(left, (*batch, *left.shape[-2:]), kept_dims=2)
        copies_right = _flattening_needs_copy(right, (*batch, *right.shape[-2:]), kept_dims=2)
    return (
        left.clone() if copies_left and right.requires_grad else left,
        right.clone() if copies_right and left.requires_grad else right,
    )


@covers("matmul", ABOVE_AUTOGRAD, fast_path=FastPath("redirect_product", "redux::matmul"))
def _matmul(left: Tensor, right: Tensor) -> Any:
    return _product("matmul", *_copy_where_torch_does(left, right))


@covers("linear", ABOVE_AUTOGRAD, fast_path=FastPath("redirect_product", "redux::linear"))
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return operator_for("linear", input)(*_copy_where_torch_does(input, weight), bias)


def _scaled_product(
    name: str, bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    """Returns `beta * bias + alpha * (left @ right)`, rounded once. `name` is torch's, such as "addmm"."""
    if isinstance(alpha, complex) or isinstance(beta, complex):
        return NotImplemented
    return operator_for(f"_{name}", left)(left, right, bias, beta=float(beta), alpha=float(alpha))


for _name in ("addmm", "addmv", "baddbmm"):
    add_covers(
        _name, compute=partial(_scaled_product, _name), fast_path=FastPath("redirect", f"redux::_{_name}")
    )


@covers("addbmm")
def _addbmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
    """Sums a batch of products as one product, whose shared dim runs through the whole batch."""
    if left.dim() != 3 or right.dim() != 3 or (left.shape[0], left.shape[2]) != right.shape[:2]:
        return NotImplemented
    return _scaled_product("addmm", bias, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


@covers("_grouped_mm", fast_path=FastPath("grouped_product"))
def _grouped_mm(
    left: Tensor, right: Tensor, offsets: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if bias is not None or out_dtype not in (None, left.dtype) or not {left.dim(), right.dim()} <= {2, 3}:
        return NotImplemented
    if offsets is None:
        return _product("_bmm", left, right) if left.dim() == right.dim() == 3 else NotImplemented
    return operator_for("_grouped_matmul", left)(left, right, offsets)
