"""torch's matrix products and attention, from ours."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.operand import broadcasts_to
from torch_reduce_ops._operators.attention.problem import LARGEST_HEAD_ON_A_GPU

from .cover import Level, covers, namesakes, redux

namesakes("matmul linear")


def _product(ranks: tuple[int, int], left: Tensor, right: Tensor) -> Any:
    fits = (left.dim(), right.dim()) == ranks and left.shape[:-2] == right.shape[:-2]
    return redux.matmul.default(left, right) if fits else NotImplemented


def _scaled_sum(
    ranks: tuple[int, int], bias: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any
) -> Any:
    dtype = left.dtype
    if not bias.dtype == right.dtype == dtype:
        return NotImplemented
    if dtype == torch.float16 and alpha != 1:  # The product may be in range only once it is scaled.
        bias, left, right = bias.float(), left.float(), right.float()
    product = _product(ranks, left, right)
    if product is NotImplemented or not broadcasts_to(bias.shape, product.shape):
        return NotImplemented
    product = product if alpha == 1 else product * alpha
    return (product if beta == 0 else product + (bias if beta == 1 else bias * beta)).to(dtype)


covers("mm")(lambda left, right: _product((2, 2), left, right))
covers("bmm")(lambda left, right: _product((3, 3), left, right))
covers("mv")(lambda left, right: _product((2, 1), left, right))
covers("dot vdot")(lambda left, right: _product((1, 1), left, right))


@covers("addmm")
def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta == alpha == 1 and left.dim() == right.dim() == 2:
        return redux.linear.default(left, right.mT, bias)
    return _scaled_sum((2, 2), bias, left, right, beta, alpha)


@covers("addmv")
def _addmv(bias: Tensor, matrix: Tensor, vector: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta == alpha == 1 and (matrix.dim(), vector.dim()) == (2, 1):
        return redux.linear.default(vector, matrix, bias)
    return _scaled_sum((2, 1), bias, matrix, vector, beta, alpha)


@covers("baddbmm")
def _baddbmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _scaled_sum((3, 3), bias, left, right, beta, alpha)


@covers("addbmm")
def _addbmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
    if not (left.dim() == right.dim() == 3 and left.shape[::2] == right.shape[:2]):
        return NotImplemented
    return _addmm(bias, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


@covers("_grouped_mm")
def _grouped_mm(
    left: Tensor, right: Tensor, offsets: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if bias is not None or out_dtype not in (None, left.dtype) or not {left.dim(), right.dim()} <= {2, 3}:
        return NotImplemented
    if offsets is None:
        return _product((3, 3), left, right)
    return redux._grouped_matmul.default(left, right, offsets)


@covers("scaled_dot_product_attention", Level.AUTOGRAD)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    too_wide = (
        query.dtype == torch.float64 or max(*query.shape[-1:], *value.shape[-1:], 0) > LARGEST_HEAD_ON_A_GPU
    )
    if dropout == 0 and not (query.is_cuda and too_wide):
        return redux.scaled_dot_product_attention.default(
            query, key, value, mask, is_causal=is_causal, **options
        )
    # torch's unfused attention is made of products and a softmax, which are covered.
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout, is_causal, **options
    )[0]
