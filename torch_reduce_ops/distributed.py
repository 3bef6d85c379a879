"""Reductions across the ranks of `torch.distributed`, with the bits that one process would get."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._calls import Options, call
from ._overlap import overlaps_itself
from ._reductions import REDUCTIONS, Reduction, Result
from ._sharded.exchange import Ranks
from ._sharded.reduce import describe, reduce_slices

__all__ = ["all_reduce", "reduce"]


def _reduction(op: str) -> Reduction:
    if op not in REDUCTIONS:
        raise ValueError(f"unknown reduction {op!r}: the reductions are {', '.join(REDUCTIONS)}")
    return REDUCTIONS[op]


class _Differentiable(torch.autograd.Function):
    """Every rank holds the same result, so each takes the gradient of its own slice from its own copy."""

    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, compute: Callable[[], Tensor], op: str, dim: int, length: int
    ) -> Tensor:
        ctx.call = op, dim, length, shard.shape
        return compute().clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        op, dim, length, shape = ctx.call
        if op not in ("sum", "mean"):
            raise NotImplementedError(f"distributed.reduce has gradients for sum and mean only, not {op}")
        return (grad / length if op == "mean" else grad).unsqueeze(dim).expand(shape), None, None, None, None


def reduce(
    op: str,
    shard: Tensor,
    dim: int,
    *,
    keepdim: bool = False,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Tensor:
    """Reduces a tensor of which the ranks hold consecutive slices along `dim`, in rank order.

    Each rank gets the bits that one process would get from the whole tensor. Slices may be uneven or
    empty. `options` are the operator's own (`dtype`, `ord`). Indices are global.
    """
    ranks = Ranks(group, shard.device)

    def description() -> tuple[dict[str, Any], int]:
        reduction = _reduction(op)
        taken = ["dtype"] * reduction.takes_dtype + ["ord"] * reduction.takes_ord
        if unknown := set(options) - set(taken):
            raise TypeError(f"{op} takes no option {', '.join(sorted(unknown))}")
        if not isinstance(dim, int) or not shard.dim():
            raise TypeError(
                f"dim must be the one dim that is cut, but got {dim!r} of a {shard.dim()}-d shard"
            )
        described = describe(reduction, shard, Options(dim, keepdim, **options))
        return {"function": "reduce", **described}, shard.shape[dim]

    lengths = ranks.agree(description)
    place = dim % shard.dim()

    def compute() -> Tensor:
        return reduce_slices(REDUCTIONS[op], shard, Options(place, **options), lengths, ranks)

    result: Tensor = _Differentiable.apply(shard, compute, op, place, sum(lengths))
    return result.unsqueeze(place) if keepdim else result


def all_reduce(op: str, tensor: Tensor, *, group: dist.ProcessGroup | None = None) -> None:
    """In place and elementwise, equal to reducing the ranks' stacked tensors over dim 0.

    The dtype is kept, and integers wrap. Like torch's own, it is not recorded by autograd.
    """
    ranks = Ranks(group, tensor.device)

    def description() -> tuple[dict[str, Any], int]:
        if _reduction(op).result is Result.INDEX:
            raise ValueError(f"all_reduce does not take {op}")
        described = describe(REDUCTIONS[op], tensor[None], Options([0]))
        if overlaps_itself(tensor.shape, tensor.stride()):
            raise RuntimeError("all_reduce cannot write to a tensor that overlaps itself")
        return {"function": "all_reduce", **described}, 0

    ranks.agree(description)
    if not tensor.numel():
        return
    # Each rank reduces its share of the elements from all ranks, and then hands the results round.
    shares = [(tensor.numel() + ranks.count - 1 - rank) // ranks.count for rank in range(ranks.count)]
    mine, reduction = shares[ranks.rank], REDUCTIONS[op]
    stacked = ranks.all_to_all(tensor.detach().resolve_neg().reshape(-1), shares, [mine] * ranks.count)
    options = Options([0], dtype=tensor.dtype if reduction.takes_dtype else None)
    totals = call(reduction, stacked.view(ranks.count, mine), options).to(tensor.dtype)
    tensor.detach().copy_(ranks.gather(totals, shares).view(tensor.shape))
