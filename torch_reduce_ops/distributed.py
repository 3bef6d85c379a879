"""Reductions and gradients across ranks, with the bits that one process would get."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._core.dtypes import check_layout, converted
from ._core.exchange import Ranks
from ._core.overlap import overlaps_itself
from ._core.torch_private.dtensor import is_dtensor
from ._integrations.ranks.accumulate import start as _start
from ._operators.across_ranks import describe, reduce_slices
from ._operators.reductions import REDUCTIONS, Options, Reduction, Result
from ._operators.slopes import divided_by_count
from ._runtime.arguments import as_dim, as_dtype, as_flag, as_number, as_tensor
from ._runtime.memory import check_writable

__all__ = ["accumulate", "all_reduce", "reduce"]


def _reduction(op: str) -> Reduction:
    if not isinstance(op, str) or op not in REDUCTIONS:
        raise ValueError(f"unknown reduction {op!r}: op must be one of {', '.join(REDUCTIONS)}")
    return REDUCTIONS[op]


def _check_local(function: str, name: str, tensor: Tensor) -> None:
    if is_dtensor(as_tensor(function, name, tensor)):
        raise TypeError(f"redux::{function}: {name} must be this rank's own tensor, but got a DTensor")


class _Differentiable(torch.autograd.Function):
    """Every rank holds the same result, so each takes the gradient of its own slice from its own copy."""

    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, compute: Callable[[], Tensor], op: str, dim: int, length: int
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.call = op, dim, length, tuple(shard.shape), shard.dtype
        return compute().clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        op, dim, length, shape, dtype = ctx.call
        if grad is not None:
            if op not in ("sum", "mean"):
                raise NotImplementedError(f"distributed.reduce has gradients for sum and mean only, not {op}")
            grad = (
                converted(divided_by_count(grad, length) if op == "mean" else grad, dtype)
                .unsqueeze(dim)
                .expand(shape)
            )
        return grad, None, None, None, None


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
    with Ranks(group, shard) as ranks:
        reduction, name = _reduction(op), "distributed.reduce"
        _check_local(name, "shard", shard)
        taken = ["dtype"] * reduction.takes_dtype + ["ord"] * reduction.takes_ord
        if unknown := set(options) - set(taken):
            raise TypeError(f"{op} takes no option {', '.join(sorted(unknown))}; it takes {taken or 'none'}")
        if dim is None or not shard.dim():
            raise TypeError(
                f"dim must be the one dim that is cut, but got {dim!r} of a {shard.dim()}-d shard"
            )
        given = Options(
            as_dim(name, dim, "the one dim that is cut"),
            as_flag(name, "keepdim", keepdim),
            as_dtype(name, options.get("dtype")),
            as_number(name, "ord", options.get("ord", 2), "1, 2 or inf"),
        )
        ranks.describe({"function": "reduce", **describe(reduction, shard, given)})
        place = given.dim % shard.dim()
        lengths = ranks.gather_numbers(shard.shape[place])
        compute = partial(reduce_slices, reduction, shard, given._replace(dim=place), lengths, ranks)
        result: Tensor = _Differentiable.apply(shard, compute, op, place, sum(lengths))
    return result.unsqueeze(place) if given.keepdim else result


def all_reduce(op: str, tensor: Tensor, *, group: dist.ProcessGroup | None = None) -> None:
    """In place and elementwise, equal to reducing the ranks' stacked tensors over dim 0.

    The dtype is kept, and integers wrap. Like torch's own, it is not recorded by autograd.
    """
    with Ranks(group, tensor) as ranks:
        reduction, name = _reduction(op), "distributed.all_reduce"
        _check_local(name, "tensor", tensor)
        if reduction.result is Result.INDEX:
            raise ValueError(f"all_reduce does not take {op}: op must be a reduction that gives values")
        check_layout(name, tensor)
        ranks.describe({"function": "all_reduce", **describe(reduction, tensor[None], Options(0))})
        if overlaps_itself(tensor.shape, tensor.stride()):
            raise RuntimeError("all_reduce cannot write to a tensor that overlaps itself")
        check_writable(name, tensor)
        if not tensor.numel():
            return
        # Each rank reduces its share of the elements from all ranks, and then hands the results round.
        shares = [(tensor.numel() + ranks.count - 1 - rank) // ranks.count for rank in range(ranks.count)]
        mine = shares[ranks.rank]
        stacked = ranks.all_to_all(tensor.detach().resolve_neg().reshape(-1), shares, [mine] * ranks.count)
        options = Options([0], dtype=tensor.dtype if reduction.takes_dtype else None)
        totals = reduction(stacked.view(ranks.count, mine), options).to(tensor.dtype)
        ranks.gather_into(tensor.detach(), totals, shares)


def accumulate(
    model: torch.nn.Module, microbatches: int, group: dist.ProcessGroup | None = None
) -> Iterator[int]:
    """Yields this rank's share of `range(microbatches)`. Run a backward for each.

    When the loop ends, each `.grad` has the bits of `sum` over all the microbatches' gradients, for any
    number of ranks. `model` is a plain module, or one under DDP, FSDP2 or `replicate_with_fsdp`. It must
    hold every parameter that gets a gradient.
    """
    return _start(model, microbatches, group)
