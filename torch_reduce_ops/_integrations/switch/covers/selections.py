"""Makes `median`, `kthvalue` and `topk` pick the same one of several equal elements, on every run.

On a GPU, torch's choice may depend on a race or on the size of the batch. On the CPU, that of `topk`
depends on the length of the row, and so on its padding.

Under `invariant`, each function that is marked `wraps_kernel` is called in place of torch's kernel for the
named overloads, and gets that kernel as `original_kernel`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.covers import EAGER_ONLY, Function, wraps_kernel

# Sparse attention picks hundreds of keys from a padded row. A router picks a few experts from a row of a
# fixed length, where torch's own choice is already the same every time, so that is kept.
FEWEST_PICKS_FROM_A_PADDED_ROW = 32


def _point_at_first_ties(input: Tensor, dim: int, values: Tensor, indices: Tensor) -> None:
    """On a GPU, sets `indices` to the positions along `dim` of the first elements equal to `values`."""
    if not input.is_cuda or input.numel() <= 1:
        return
    if values.dim() < input.dim():
        values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
    matches = input == values
    if input.is_floating_point():
        matches |= input.isnan() & values.isnan()
    torch.argmax(matches.view(torch.uint8), dim, keepdim=True, out=indices)


# The functional forms of these three call the `out=` forms.
@wraps_kernel("median.dim_values nanmedian.dim_values", EAGER_ONLY, with_integers=True)
def _median(original_kernel: Function, input: Tensor, dim: int, keepdim: bool = False, **outs: Tensor) -> Any:
    values, indices = original_kernel(input, dim, keepdim, **outs)
    _point_at_first_ties(input, dim, values, indices)
    return values, indices


@wraps_kernel("kthvalue.values", EAGER_ONLY, with_integers=True)
def _kthvalue(
    original_kernel: Function, input: Tensor, k: int, dim: int = -1, keepdim: bool = False, **outs: Tensor
) -> Any:
    values, indices = original_kernel(input, k, dim, keepdim, **outs)
    _point_at_first_ties(input, dim, values, indices)
    return values, indices


def _prefer_first_ties(
    input: Tensor, k: int, dim: int, largest: bool, values: Tensor, indices: Tensor
) -> None:
    """Makes a sorted `topk` take equal elements in their order. Without ties, it has only one result."""
    last = values.narrow(dim, k - 1, 1)
    has_ties = (values.narrow(dim, 0, k - 1) == values.narrow(dim, 1, k - 1)).any() or values.isnan().any()
    if has_ties or ((input == last).sum(dim) > 1).any():
        ordered = input.sort(dim=dim, descending=largest, stable=True)
        values.copy_(ordered.values.narrow(dim, 0, k))
        indices.copy_(ordered.indices.narrow(dim, 0, k))


@wraps_kernel("topk", EAGER_ONLY)
def _topk(
    original_kernel: Function,
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    **outs: Tensor,
) -> Any:
    """On the CPU, breaks ties by position. On a GPU, keeps a call on torch's CUDA kernels, which do so too.

    Its CuTe kernels do not. torch chooses them only in a large batch, and only for float32 along the last
    dim. So this appends a dim of size 1, after which `dim` is no longer the last.
    """
    if input.is_cpu and k >= FEWEST_PICKS_FROM_A_PADDED_ROW and sorted:
        values, indices = original_kernel(input, k, dim, largest, sorted, **outs)
        with torch.no_grad():
            _prefer_first_ties(input, k, dim, largest, values, indices)
        return values, indices
    is_along_last_dim = input.dim() > 0 and dim in (-1, input.dim() - 1)
    if not (input.is_cuda and input.dtype == torch.float32 and is_along_last_dim):
        return original_kernel(input, k, dim, largest, sorted, **outs)
    values, indices = (
        result.squeeze_(-1) for result in torch.topk(input.unsqueeze(-1), k, -2, largest, sorted)
    )
    if outs:
        values = outs["values"].resize_(values.shape).copy_(values)
        indices = outs["indices"].resize_(indices.shape).copy_(indices)
    return values, indices
