"""Reductions and gradient accumulation across ranks, with the bits that one process would get.

Each function is a collective: every rank of the group must call it. If the ranks disagree on the arguments,
or the call fails on one of them, all of them raise. docs/distributed.md has the details.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._core.dtypes import check_layout, converted
from ._core.exchange import CollectiveCall
from ._core.geometry import ceil_div
from ._core.overlap import overlaps_itself
from ._core.torch_private.dtensor import is_dtensor
from ._integrations.ranks.accumulate import start as _start_loop
from ._operators.across_ranks import describe, reduce_slices
from ._operators.reductions import REDUCTIONS, Options, Reduction, Result
from ._operators.slopes import divided_by_count
from ._runtime.arguments import as_dim, as_dtype, as_flag, as_number, as_tensor
from ._runtime.memory import check_writable

__all__ = ["accumulate", "all_reduce", "reduce"]


def _reduction_named(op: str) -> Reduction:
    if not isinstance(op, str) or op not in REDUCTIONS:
        raise ValueError(f"unknown reduction {op!r}: op must be one of {', '.join(REDUCTIONS)}")
    return REDUCTIONS[op]


def _check_plain_tensor(function: str, name: str, tensor: Tensor) -> None:
    if is_dtensor(as_tensor(function, name, tensor)):
        raise TypeError(f"redux::{function}: {name} must be this rank's own tensor, but got a DTensor")


class _ReduceAcrossRanks(torch.autograd.Function):
    """The autograd node of `reduce`. Its backward sends nothing, as each rank has the result's gradient."""

    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, compute: Callable[[], Tensor], op: str, dim: int, length: int
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.op, ctx.dim, ctx.length, ctx.shape, ctx.dtype = op, dim, length, shard.shape, shard.dtype
        return compute().clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            if ctx.op == "mean":
                grad = divided_by_count(grad, ctx.length)
            elif ctx.op != "sum":
                raise NotImplementedError(
                    f"distributed.reduce has gradients for sum and mean only, not {ctx.op}"
                )
            grad = converted(grad, ctx.dtype).unsqueeze(ctx.dim).expand(ctx.shape)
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
    """Reduces a tensor along a dim of which the ranks hold consecutive slices, in rank order.

    Every rank gets the bits that one process would get from the whole tensor, wherever it is cut.

    Args:
        op: The name of a reduction, such as "sum", "amax", "vector_norm" or "argmax".
        shard: This rank's slice, of shape (*before, n, *after). `n` may differ between ranks, and may be 0.
            The other sizes and the dtype must be the same on all ranks.
        dim: The one dim that is cut across the ranks, and is reduced.
        keepdim: Whether the result keeps `dim`, with size 1.
        group: The process group. None means the default group.
        **options: `dtype` and `ord`, for the reductions that take them.

    Returns:
        A tensor of shape (*before, *after), or (*before, 1, *after) with `keepdim`. Indices count from the
        start of the whole tensor. Only "sum" and "mean" have gradients. For those, each rank passes the
        result's whole gradient to its backward.

    Raises:
        RuntimeError: If the ranks disagree on the call, or it failed on another rank.
        TypeError: If `shard` is a DTensor. The package's ordinary functions take those.

    Example:
        On each of the ranks that `torchrun` starts::

            torch.distributed.init_process_group("gloo")
            rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
            torch.manual_seed(0)
            whole = torch.randn(4, 10_000)
            shard = whole.tensor_split(world_size, dim=1)[rank]
            assert torch.equal(redux.distributed.reduce("sum", shard, 1), redux.sum(whole, 1))
    """
    with CollectiveCall(group, shard) as ranks:
        reduction, function = _reduction_named(op), "distributed.reduce"
        _check_plain_tensor(function, "shard", shard)
        takes_option = {"dtype": reduction.takes_dtype, "ord": reduction.takes_ord}
        accepted = [option for option in takes_option if takes_option[option]]
        if unknown := sorted(set(options) - set(accepted)):
            raise TypeError(f"{op} takes no option {', '.join(unknown)}; it takes {accepted or 'none'}")
        if dim is None or not shard.dim():
            raise TypeError(
                f"dim must be the one dim that is cut, but got {dim!r} of a {shard.dim()}-d shard"
            )
        checked = Options(
            as_dim(function, dim, "the one dim that is cut"),
            as_flag(function, "keepdim", keepdim),
            as_dtype(function, options.get("dtype")),
            as_number(function, "ord", options.get("ord", 2), "1, 2 or inf"),
        )
        ranks.describe({"function": "reduce", **describe(reduction, shard, checked)})
        dim = checked.dim % shard.dim()
        lengths = ranks.gather_numbers(shard.shape[dim])
        compute = partial(reduce_slices, reduction, shard, checked._replace(dim=dim), lengths, ranks)
        result: Tensor = _ReduceAcrossRanks.apply(shard, compute, op, dim, sum(lengths))
    return result.unsqueeze(dim) if checked.keepdim else result


def all_reduce(op: str, tensor: Tensor, *, group: dist.ProcessGroup | None = None) -> None:
    """Replaces each element of `tensor`, in place, by its reduction over all ranks.

    The bits are those of stacking the ranks' tensors in rank order, and reducing dim 0. The dtype is kept, so
    integers wrap. As with torch's own `all_reduce`, autograd does not record the call.

    Args:
        op: The name of any reduction except "argmax" and "argmin".
        tensor: This rank's tensor, of any shape. Its shape and dtype must be the same on all ranks.
        group: The process group. None means the default group.

    Returns:
        None. The result is in `tensor`.

    Raises:
        RuntimeError: If the ranks disagree on the call, or it failed on another rank. Nothing is written.

    Example:
        On each of three ranks::

            tensor = torch.tensor([1.0, 10.0]) * torch.distributed.get_rank()
            redux.distributed.all_reduce("sum", tensor)
            assert tensor.tolist() == [3.0, 30.0]
    """
    with CollectiveCall(group, tensor) as ranks:
        reduction, function = _reduction_named(op), "distributed.all_reduce"
        _check_plain_tensor(function, "tensor", tensor)
        if reduction.result is Result.INDEX:
            raise ValueError(f"all_reduce does not take {op}: op must be a reduction that gives values")
        check_layout(function, tensor)
        ranks.describe({"function": "all_reduce", **describe(reduction, tensor[None], Options(0))})
        if overlaps_itself(tensor.shape, tensor.stride()):
            raise RuntimeError("all_reduce cannot write to a tensor that overlaps itself")
        check_writable(function, tensor)
        if not tensor.numel():
            return
        # This is a reduce-scatter and an all-gather: each rank receives one slice of the elements from all
        # ranks, reduces it, and sends its result to all. For 10 elements on 4 ranks, `lengths` is [3, 3, 2,
        # 2].
        lengths = [ceil_div(tensor.numel() - rank, ranks.count) for rank in range(ranks.count)]
        own_length = lengths[ranks.rank]
        stacked = ranks.all_to_all(
            tensor.detach().resolve_neg().reshape(-1), lengths, [own_length] * ranks.count
        )
        options = Options([0], dtype=tensor.dtype if reduction.takes_dtype else None)
        totals = reduction(stacked.view(ranks.count, own_length), options).to(tensor.dtype)
        ranks.gather_into(tensor.detach(), totals, lengths)


def accumulate(
    model: torch.nn.Module, microbatches: int, group: dist.ProcessGroup | None = None
) -> Iterator[int]:
    """Sums a model's gradients over microbatches, with the same bits on any number of ranks.

    Loop over the result, and run one forward and backward for each index. When the loop ends, each `.grad`
    has the bits of `redux.sum` over all the microbatches' gradients, in order. What it held before is
    replaced. For a mean, divide the loss. This also works in a program that has no process group.

    Args:
        model: A plain module, or one under DDP, FSDP2 (`fully_shard`) or `replicate_with_fsdp`. It must hold
            every parameter that gets a gradient.
        microbatches: The number of microbatches on all ranks together. Under FSDP2 and `replicate_with_fsdp`
            it must be a multiple of the number of ranks.
        group: The process group. None means that of the model's wrapper, or else the default group.

    Returns:
        An iterator over this rank's share of `range(microbatches)`.

    Raises:
        ValueError: If the model is under another wrapper that handles gradients, such as FSDP1.
        RuntimeError: If a parameter outside `model` gets a gradient, or another rank fails or leaves the loop
            early. On the rank that left with `break`, the optimizer's next step raises.

    Example:
        >>> model, batches = torch.nn.Linear(2, 1), torch.ones(12, 4, 2)
        >>> for index in redux.distributed.accumulate(model, microbatches=12):
        ...     model(batches[index]).sum().backward()
        >>> model.weight.grad
        tensor([[48., 48.]])
    """
    return _start_loop(model, microbatches, group)
