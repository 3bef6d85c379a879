"""Operators that select elements. On a GPU, torch's may pick any of several equal ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..dispatcher import Function
from .cover import Level, steers


def point_at_the_first(input: Tensor, dim: int, values: Tensor, indices: Tensor) -> None:
    """Makes `indices` those of the first elements that equal `values`."""
    if values.dim() < input.dim():
        values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
    hits = input == values
    if input.is_floating_point():
        hits |= input.isnan() & values.isnan()
    torch.argmax(hits.view(torch.uint8), dim, keepdim=True, out=indices)


@steers("median.dim_values nanmedian.dim_values", Level.EAGER, takes_integers=True)
def _median(torchs: Function, input: Tensor, dim: int, keepdim: bool = False, **outs: Tensor) -> Any:
    results = torchs(input, dim, keepdim, **outs)
    if input.is_cuda and input.numel() > 1:
        point_at_the_first(input, dim, *results)
    return results


@steers("kthvalue.values", Level.EAGER, takes_integers=True)
def _kthvalue(
    torchs: Function, input: Tensor, k: int, dim: int = -1, keepdim: bool = False, **outs: Tensor
) -> Any:
    return _median(lambda input, *rest, **outs: torchs(input, k, *rest, **outs), input, dim, keepdim, **outs)


@steers("topk", Level.EAGER)
def _topk(
    torchs: Function,
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    **outs: Tensor,
) -> Any:
    """torch's CuTe kernels break ties otherwise than its own, and take a call only in a large batch.

    They take only the last dim, so one more dim behind it keeps them away.
    """
    if not (input.is_cuda and input.dtype == torch.float32 and input.dim() and dim in (-1, input.dim() - 1)):
        return torchs(input, k, dim, largest, sorted, **outs)
    results = tuple(each.squeeze_(-1) for each in torch.topk(input.unsqueeze(-1), k, -2, largest, sorted))
    if not outs:
        return results
    return tuple(
        outs[name].resize_(each.shape).copy_(each)
        for name, each in zip(("values", "indices"), results, strict=True)
    )
