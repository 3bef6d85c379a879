"""Sums the microbatches' gradients of a model that every rank holds whole: a plain one, or one under DDP.

The *fixed order* (docs/order.md) adds terms as a binary tree of neighbouring pairs. A *subtree* is a run of
microbatches whose length is a power of two, and which starts at a multiple of that length. One rank can sum a
subtree alone, without changing a bit. With 12 microbatches on 2 ranks, rank 0 sums [0, 4) and [4, 6), and
rank 1 sums [6, 8) and [8, 12). An `OpenTree` holds those totals for one parameter.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, compress, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from torch_reduce_ops._core.dtypes import FLOATS, check_dtype, widened
from torch_reduce_ops._core.exchange import CollectiveCall
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.torch_private.data_parallel import ddp_without_sync, ddp_wrappers
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor

from .open_tree import OpenTree, sizes_of_subtrees
from .sparse import SparseRows

_BUCKET_ELEMENTS = 1 << 23  # Parameters are exchanged together, up to this many elements at a time.


def grad_dtype(parameter: nn.Parameter) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def check_grad_dtype(parameter: nn.Parameter) -> None:
    check_dtype("distributed.accumulate", grad_dtype(parameter), FLOATS, "a gradient")


def _check_trainable(parameter: nn.Parameter) -> None:
    check_grad_dtype(parameter)
    if is_dtensor(parameter):
        raise ValueError("distributed.accumulate trains DTensors only under FSDP2")


def _buckets(parameters: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Yields lists of parameters whose gradients have one dtype and device, and can travel together."""
    by_dtype_and_device: dict[Any, list[nn.Parameter]] = {}
    for parameter in parameters:
        by_dtype_and_device.setdefault((grad_dtype(parameter), parameter.device), []).append(parameter)
    for alike in by_dtype_and_device.values():
        bucket: list[nn.Parameter] = []
        element_count = 0
        for parameter in alike:
            if bucket and element_count + parameter.numel() > _BUCKET_ELEMENTS:
                yield bucket
                bucket, element_count = [], 0
            bucket.append(parameter)
            element_count += parameter.numel()
        yield bucket


class ReplicatedSum:
    """The running sums of a model's gradients. `ranks` is None in a program that has no process group.

    Each rank takes a share of consecutive microbatches, so that it can add most of their gradients itself.
    The ranks exchange the totals of their subtrees once, after the last microbatch.
    """

    def __init__(self, model: nn.Module, microbatches: int, ranks: CollectiveCall | None) -> None:
        own_rank, rank_count = (ranks.rank, ranks.count) if ranks else (0, 1)
        bounds = [ceil_div(microbatches * rank, rank_count) for rank in range(rank_count + 1)]
        shares = [range(start, stop) for start, stop in pairwise(bounds)]
        self._own_share = shares[own_rank]
        self._subtree_sizes_by_rank = [sizes_of_subtrees(share) for share in shares]
        # A frozen parameter has a tree too, since the loop may unfreeze it.
        self._trees = {parameter: OpenTree(self._own_share.start) for parameter in model.parameters()}
        self._sparse_rows = SparseRows()
        self._ddp_wrappers = ddp_wrappers(model)
        for parameter in self._trees:
            if parameter.requires_grad:
                _check_trainable(parameter)

    def microbatches(self, ranks: CollectiveCall | None) -> Generator[int, None, None]:
        """Yields this rank's microbatches. After each one, it moves the gradients into the trees."""
        with ExitStack() as stack:
            for wrapper in self._ddp_wrappers:
                stack.enter_context(ddp_without_sync(wrapper))
            for index in self._own_share:
                yield index
                for parameter, tree in self._trees.items():
                    tree.push(self._take_gradient(parameter))

    def _take_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        grad, parameter.grad = parameter.grad, None
        if grad is None:
            return None
        _check_trainable(parameter)
        return self._sparse_rows.to_dense(parameter, grad.detach())

    def finish(self, ranks: CollectiveCall | None) -> dict[nn.Parameter, Tensor]:
        """Returns the sum over all ranks' microbatches, for each parameter that got a gradient anywhere."""
        has_gradient = [any(total is not None for _, total in tree.subtrees) for tree in self._trees.values()]
        sums: dict[nn.Parameter, Any] = {}
        if ranks is None or ranks.count == 1:
            for parameter in compress(self._trees, has_gradient):
                sums[parameter] = self._trees[parameter].finish(grad_dtype(parameter))
            return self._sparse_rows.restore_sparsity(sums, None)
        for bucket in _buckets(list(compress(self._trees, ranks.any_of(has_gradient)))):
            for parameter, total in zip(bucket, self._sum_bucket(bucket, ranks), strict=True):
                # A gradient has its parameter's strides, and memory of its own.
                sums[parameter] = torch.empty_like(parameter, dtype=total.dtype)
                sums[parameter].copy_(total.view(parameter.shape))
        return self._sparse_rows.restore_sparsity(sums, ranks)

    def _sum_bucket(self, bucket: Sequence[nn.Parameter], ranks: CollectiveCall) -> Sequence[Tensor]:
        """Returns the flat sum of each parameter in the bucket, by a reduce-scatter and an all-gather.

        The bucket's elements are cut into one slice for each rank. A rank receives its slice of every rank's
        subtree totals, finishes that tree, and sends the result to all.
        """
        lengths, dtype = [parameter.numel() for parameter in bucket], grad_dtype(bucket[0])
        slice_length = ceil_div(sum(lengths), ranks.count)
        subtree_counts = [len(sizes) for sizes in self._subtree_sizes_by_rank]
        own_count = subtree_counts[ranks.rank]

        # There is a row for each of this rank's subtrees, with the parameters side by side in it.
        rows = bucket[0].new_zeros(own_count, ranks.count * slice_length, dtype=widened(dtype))
        for parameter, columns in zip(bucket, rows[:, : sum(lengths)].split(lengths, 1), strict=True):
            for row, (_, total) in zip(columns, self._trees.pop(parameter).subtrees, strict=True):
                if total is not None:
                    row.view(total.shape).copy_(total)
        # `sent` is laid out as (destination rank, subtree, element of that rank's slice).
        sent = rows.view(own_count, ranks.count, slice_length).transpose(0, 1).flatten()
        receive_counts = [count * slice_length for count in subtree_counts]
        received = ranks.all_to_all(sent, [own_count * slice_length] * ranks.count, receive_counts)

        tree, sizes = OpenTree(), list(chain(*self._subtree_sizes_by_rank))
        for total, size in zip(received.view(len(sizes), slice_length), sizes, strict=True):
            tree.push(total, size)
        own_slice: Any = tree.finish(dtype)
        return torch.split(ranks.gather(own_slice, [slice_length] * ranks.count)[: sum(lengths)], lengths)
