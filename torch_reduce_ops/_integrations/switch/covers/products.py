"""torch's matrix products, from ours."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.geometry import collapse
from torch_reduce_ops._core.operand import Operand

from .cover import Level, covers, namesakes, redux, will_be_saved

namesakes("mm bmm mv dot", Level.KERNEL, prefix="_")
covers("vdot")(lambda left, right: redux._dot.default(left, right))


def _merges(tensor: Tensor, shape: Sequence[int], kept: int) -> bool:
    """Whether, broadcast to `shape`, all its dims but the last `kept` are one dim of a view."""
    return len(collapse(zip(shape[:-kept], Operand.of(tensor).strides_as(shape), strict=False))) <= 1


def _as_torch_saves(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """torch flattens a product's batch dims, and saves a copy of an operand whose dims do not merge."""
    if not will_be_saved(left, right) or max(left.dim(), right.dim()) < 3:
        return left, right
    if right.dim() < 3:
        copies = not _merges(left, left.shape, 1), False
    elif left.dim() < 3:
        copies = False, not _merges(right.mT, right.mT.shape, 1)
    else:
        batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        copies = (
            not _merges(left, (*batch, *left.shape[-2:]), 2),
            not _merges(right, (*batch, *right.shape[-2:]), 2),
        )
    return (
        left.clone() if copies[0] and right.requires_grad else left,
        right.clone() if copies[1] and left.requires_grad else right,
    )


@covers("matmul", Level.AUTOGRAD, namesake="redux::matmul")
def _matmul(left: Tensor, right: Tensor) -> Any:
    return redux.matmul.default(*_as_torch_saves(left, right))


@covers("linear", Level.AUTOGRAD, namesake="redux::linear")
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return redux.linear.default(*_as_torch_saves(input, weight), bias)


def _scaled(name: str, bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if isinstance(alpha, complex) or isinstance(beta, complex):
        return NotImplemented
    return getattr(redux, f"_{name}").default(left, right, bias, beta=float(beta), alpha=float(alpha))


for _name in ("addmm", "addmv", "baddbmm"):
    covers(_name, namesake=f"redux::_{_name}")(partial(_scaled, _name))


@covers("addbmm")
def _addbmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
    if not (left.dim() == right.dim() == 3 and left.shape[::2] == right.shape[:2]):
        return NotImplemented
    return _scaled("addmm", bias, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


@covers("_grouped_mm")
def _grouped_mm(
    left: Tensor, right: Tensor, offsets: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if bias is not None or out_dtype not in (None, left.dtype) or not {left.dim(), right.dim()} <= {2, 3}:
        return NotImplemented
    if offsets is None:
        return redux._bmm.default(left, right) if left.dim() == right.dim() == 3 else NotImplemented
    return redux._grouped_matmul.default(left, right, offsets)
