"""torch's matrix products and attention, from ours."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.operand import broadcasts_to
from torch_reduce_ops._operators.attention.problem import LARGEST_HEAD_ON_A_GPU

from .cover import Level, covers, ours, redux

covers("matmul", Level.AUTOGRAD)(ours("matmul"))
covers("linear", Level.AUTOGRAD)(ours("linear"))


def _product(ranks: tuple[int, int], left: Tensor, right: Tensor) -> Any:
    fits = (left.dim(), right.dim()) == ranks and left.shape[:-2] == right.shape[:-2]
    return redux.matmul.default(left, right) if fits else NotImplemented


def _scaled_sum(bias: Tensor, product: Any, beta: Any, alpha: Any) -> Any:
    if (
        product is NotImplemented
        or bias.dtype != product.dtype
        or not broadcasts_to(bias.shape, product.shape)
    ):
        return NotImplemented
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


covers("mm")(lambda left, right: _product((2, 2), left, right))
covers("bmm")(lambda left, right: _product((3, 3), left, right))
covers("mv")(lambda left, right: _product((2, 1), left, right))
covers("dot vdot")(lambda left, right: _product((1, 1), left, right))


@covers("addmm")
def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta == alpha == 1 and left.dim() == right.dim() == 2:
        return redux.linear.default(left, right.mT, bias)
    return _scaled_sum(bias, _product((2, 2), left, right), beta, alpha)


@covers("addmv")
def _addmv(bias: Tensor, matrix: Tensor, vector: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta == alpha == 1 and (matrix.dim(), vector.dim()) == (2, 1):
        return redux.linear.default(vector, matrix, bias)
    return _scaled_sum(bias, _product((2, 1), matrix, vector), beta, alpha)


@covers("baddbmm")
def _baddbmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _scaled_sum(bias, _product((3, 3), left, right), beta, alpha)


@covers("addbmm")
def _addbmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
    if not (left.dim() == right.dim() == 3 and left.shape[::2] == right.shape[:2]):
        return NotImplemented
    return _addmm(bias, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


def _grouped_shape(left: Tensor, right: Tensor, offsets: Tensor) -> tuple[int, ...]:
    return *[offsets.shape[0]] * (left.dim() == right.dim()), left.shape[-2], right.shape[-1]


@torch.library.custom_op("redux::_grouped_matmul", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _grouped_matmul(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """One product for each group. The offsets end the groups of a matrix's rows, columns or shared dim."""
    out, ends = left.new_zeros(_grouped_shape(left, right, offsets)), offsets.tolist()
    length = (
        left.shape[1] if left.dim() == right.dim() else left.shape[0] if left.dim() == 2 else right.shape[1]
    )
    if not all(begin <= end for begin, end in itertools.pairwise([0, *ends, length])):
        raise RuntimeError(f"grouped_mm: offsets must not decrease, nor pass {length}, but are {ends}")
    for group, part in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))):
        if part.start == part.stop:
            continue
        if left.dim() == right.dim():
            redux.matmul.out(left[:, part], right[part], out=out[group])
        elif left.dim() == 2:
            redux.matmul.out(left[part], right[group], out=out[part])
        else:
            redux.matmul.out(left[group], right[:, part], out=out[:, part])
    return out


_grouped_matmul.register_fake(
    lambda left, right, offsets: left.new_empty(_grouped_shape(left, right, offsets))
)


@covers("_grouped_mm")
def _grouped_mm(
    left: Tensor, right: Tensor, offsets: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if bias is not None or out_dtype not in (None, left.dtype) or not {left.dim(), right.dim()} <= {2, 3}:
        return NotImplemented
    if offsets is None:
        return _product((3, 3), left, right)
    batches = [each.shape[0] for each in (left, right) if each.dim() == 3]
    if len(batches) == 2 or offsets.dim() != 1 or any(each != offsets.shape[0] for each in batches):
        return NotImplemented
    return _grouped_matmul(left, right, offsets) if left.shape[-1] == right.shape[-2] else NotImplemented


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
