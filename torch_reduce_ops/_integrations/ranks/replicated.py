"""Accumulates the gradients of a model that every rank holds whole: a plain one, or one under DDP."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from torch_reduce_ops._core.dtypes import FLOATS, check_dtype, widened
from torch_reduce_ops._core.exchange import Ranks
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.torch_private.data_parallel import ddp_silenced
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor

from .open_tree import OpenTree, sizes_of_subtrees
from .sparse import SparseRows

_BUCKET_ELEMENTS = 1 << 23


def grad_dtype(parameter: nn.Parameter) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def check_grad_dtype(parameter: nn.Parameter) -> None:
    check_dtype("distributed.accumulate", grad_dtype(parameter), FLOATS, "a gradient")


def _check_trained(parameter: nn.Parameter) -> None:
    check_grad_dtype(parameter)
    if is_dtensor(parameter):
        raise ValueError("distributed.accumulate trains DTensors only under FSDP2")


def _buckets(parameters: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    for kind in dict.fromkeys((grad_dtype(each), each.device) for each in parameters):
        bucket: list[nn.Parameter] = []
        size = 0
        for parameter in (each for each in parameters if (grad_dtype(each), each.device) == kind):
            if bucket and size + parameter.numel() > _BUCKET_ELEMENTS:
                yield bucket
                bucket, size = [], 0
            bucket.append(parameter)
            size += parameter.numel()
        yield bucket


class Replicated:
    """Each rank takes consecutive microbatches, so that it can join most of their subtrees itself."""

    def __init__(self, model: nn.Module, microbatches: int, ranks: Ranks | None) -> None:
        rank, count = (ranks.rank, ranks.count) if ranks else (0, 1)
        cuts = [ceil_div(microbatches * each, count) for each in range(count + 1)]
        self._shares = [*map(range, cuts, cuts[1:])]
        self._mine = self._shares[rank]
        # A frozen parameter has a tree too, since the loop may unfreeze it.
        self._trees = {each: OpenTree(cuts[rank]) for each in model.parameters()}
        self._sparse = SparseRows()
        self._wrappers = [
            each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel)
        ]
        for each in self._trees:
            if each.requires_grad:
                _check_trained(each)

    def microbatches(self, ranks: Ranks | None) -> Generator[int, None, None]:
        with ExitStack() as stack:
            for each in self._wrappers:
                stack.enter_context(ddp_silenced(each))
            for index in self._mine:
                yield index
                for parameter, tree in self._trees.items():
                    tree.push(self._taken_gradient(parameter))

    def _taken_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        grad, parameter.grad = parameter.grad, None
        if grad is None:
            return None
        _check_trained(parameter)
        return self._sparse.dense(parameter, grad.detach())

    def gradients(self, ranks: Ranks | None) -> dict[nn.Parameter, Any]:
        ranks = ranks if ranks and ranks.count > 1 else None
        sums = {each: total for each, total in self._dense_sums(ranks).items() if total is not None}
        return self._sparse.restored(sums, ranks)

    def _dense_sums(self, ranks: Ranks | None) -> dict[nn.Parameter, Any]:
        if ranks is None:
            return {each: tree.finish(grad_dtype(each)) for each, tree in self._trees.items()}
        flags = [any(total is not None for _, total in tree.subtrees) for tree in self._trees.values()]
        used = [each for each, is_used in zip(self._trees, ranks.any_of(flags), strict=True) if is_used]
        sizes = [*map(sizes_of_subtrees, self._shares)]
        found: dict[nn.Parameter, Any] = {}
        for bucket in _buckets(used):
            totals = self._sum_bucket(bucket, sizes, ranks).split([each.numel() for each in bucket])
            found |= {
                p: torch.empty_like(p, dtype=total.dtype).copy_(total.view(p.shape))
                for p, total in zip(bucket, totals, strict=True)
            }
        return found

    def _sum_bucket(
        self, bucket: Sequence[nn.Parameter], sizes: Sequence[Sequence[int]], ranks: Ranks
    ) -> Tensor:
        """Each rank finishes the trees of one slice of the elements, and hands the results round."""
        lengths, dtype = [each.numel() for each in bucket], grad_dtype(bucket[0])
        width, held = ceil_div(sum(lengths), ranks.count), len(sizes[ranks.rank])
        rows = bucket[0].new_zeros(held, ranks.count * width, dtype=widened(dtype))
        for parameter, columns in zip(bucket, rows[:, : sum(lengths)].split(lengths, 1), strict=True):
            for row, (_, total) in zip(columns, self._trees.pop(parameter).subtrees, strict=True):
                if total is not None:
                    row.view(total.shape).copy_(total)
        sent = rows.view(held, ranks.count, width).transpose(0, 1).flatten()
        received = ranks.all_to_all(sent, [held * width] * ranks.count, [len(each) * width for each in sizes])
        tree, every_size = OpenTree(), [size for each in sizes for size in each]
        for total, size in zip(received.view(len(every_size), width), every_size, strict=True):
            tree.push(total, size)
        mine: Any = tree.finish(dtype)
        return ranks.gather(mine, [width] * ranks.count)[: sum(lengths)]
