"""Batching rules. A batch is one more kept dim, so it takes one call and has the bits of the loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._calls import call, parse_options
from ._dtypes import converted
from ._reductions import Reduction, Result
from ._shapes import Operand, add_dtype, reduced_shape


def reduction_rule(reduction: Reduction) -> Callable[..., tuple[Tensor, int]]:
    def rule(
        info: Any, in_dims: tuple[int, ...], input: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, int]:
        options = parse_options(reduction, *args, **kwargs)
        batch = input.movedim(in_dims[0], 0)
        dims, shape = reduced_shape(reduction, batch.shape[1:], options.dim, options.keepdim, options.ord)
        if not dims:
            batch, dims = batch.unsqueeze(-1), (batch.dim() - 1,)
        dim: Any = [each + 1 for each in dims]
        if reduction.result is Result.INDEX:
            batch, dim = batch.flatten(dim[0], dim[-1]), dim[0]
        return call(reduction, batch, options._replace(dim=dim)).view(batch.shape[0], *shape), 0

    return rule


def add_rule(info: Any, in_dims: tuple[int | None, ...], *inputs: Tensor) -> tuple[Tensor, int]:
    batches = [
        each if dim is None else each.movedim(dim, 0) for each, dim in zip(inputs, in_dims, strict=True)
    ]
    samples = [
        Operand(each.shape[dim is not None :], (), each.dtype, each.device)
        for each, dim in zip(batches, in_dims, strict=True)
    ]
    # A batch of 0-d tensors must promote as each of them would.
    dtype, rank = add_dtype(*samples), max(len(each.shape) for each in samples)
    lined_up = (
        each if dim is None else each[(slice(None), *[None] * (rank + 1 - each.dim()))]
        for each, dim in zip(batches, in_dims, strict=True)
    )
    return torch.ops.redux.add.default(*(converted(each, dtype) for each in lined_up)), 0
