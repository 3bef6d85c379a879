"""Accumulates the gradients of a model under FSDP2."""

from __future__ import annotations

from collections.abc import Generator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_reduce_ops._core.exchange import Ranks
from torch_reduce_ops._core.torch_private.data_parallel import (
    fsdp_groups,
    fsdp_intercepted,
    fsdp_parameters,
    fsdp_taken_gradients,
)

from .open_tree import OpenTree
from .replicated import check_grad_dtype, grad_dtype


def _slices(grad: Tensor, placement: Any, count: int) -> list[Tensor]:
    """As FSDP2 cuts a parameter, flat. The last ranks may get nothing.

    `replicate_with_fsdp` cuts none, but the ranks still share the work of summing its gradient.
    """
    chunks = grad.flatten().chunk(count) if placement.is_replicate() else grad.chunk(count, placement.dim)
    slices = [each.flatten() for each in chunks]
    return slices + [grad.new_empty(0)] * (count - len(slices))


class Sharded:
    """The ranks take microbatches in turn. Each receives its slice of every gradient, unsummed."""

    def __init__(self, model: nn.Module, microbatches: int, ranks: Ranks | None) -> None:
        assert ranks
        self._groups, self._microbatches, self._end = fsdp_groups(model), microbatches, 0
        # A frozen parameter has a tree too, since the loop may unfreeze it.
        self._trees: dict[Any, OpenTree] = {each: OpenTree() for each in model.parameters()}
        members = dist.get_process_group_ranks(ranks.group or dist.group.WORLD)  # type: ignore[arg-type]
        managed: list[Any] = [each for group in self._groups for each in fsdp_parameters(group)]
        self._trainable = {each for each in managed if each.device_mesh.mesh.tolist() == members}
        for each in self._trees:
            if each.requires_grad:
                self._check_trained(each)
        if microbatches % ranks.count:
            raise ValueError(
                f"distributed.accumulate: under FSDP2 all ranks run each forward together, so microbatches "
                f"must be a multiple of the {ranks.count} ranks, but got {microbatches}"
            )

    def _check_trained(self, parameter: nn.Parameter) -> None:
        check_grad_dtype(parameter)
        if parameter not in self._trainable:
            raise ValueError(
                "distributed.accumulate: under FSDP2, every trained parameter must be sharded over "
                "the group's ranks and no others"
            )

    def _before_gathering(self, ranks: Ranks, group: int) -> None:
        """A rank that has left the loop, or is elsewhere in it, would never join the all-gather."""
        if len(set(ranks.gather_numbers(self._end * len(self._groups) + group))) > 1:
            raise RuntimeError("distributed.accumulate: under FSDP2, all ranks must run the same layers")

    def _take(
        self, ranks: Ranks, group: int, found: dict[Any, Tensor | None], dtypes: dict[Any, torch.dtype | None]
    ) -> None:
        """The gradients of one of FSDP2's groups, in place of its reduce-scatter."""
        ranks.describe({"FSDP2 group whose backward has ended": group})
        flags = ranks.any_of([each is not None for each in found.values()])
        used = [each for each, is_used in zip(found, flags, strict=True) if is_used]
        if not used:
            return
        if any(self._trees[each].end == self._end for each in used):
            raise RuntimeError("distributed.accumulate: under FSDP2, a microbatch may run only one backward")
        slices = []
        for parameter in used:
            self._check_trained(parameter)
            grad = found.pop(parameter)
            if grad is None:
                dtype = dtypes[parameter] or parameter.dtype
                grad = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device_mesh.device_type)
            slices.append(_slices(grad, parameter.placements[0], ranks.count))
        by_rank = list(zip(*slices, strict=True))
        counts, lengths = [sum(map(len, each)) for each in by_rank], [*map(len, by_rank[ranks.rank])]
        sent = torch.cat([piece for each in by_rank for piece in each])
        received = ranks.all_to_all(sent, counts, [sum(lengths)] * ranks.count).view(
            ranks.count, sum(lengths)
        )
        for parameter, rows in zip(used, received.split(lengths, 1), strict=True):
            for row in rows:
                self._trees[parameter].push(row)

    def microbatches(self, ranks: Ranks | None) -> Generator[int, None, None]:
        assert ranks
        with fsdp_intercepted(
            self._groups, partial(self._before_gathering, ranks), partial(self._take, ranks)
        ):
            for first in range(0, self._microbatches, ranks.count):
                self._end = first + ranks.count
                yield first + ranks.rank
                if any(
                    grad is not None for each in self._groups for grad in fsdp_taken_gradients(each).values()
                ):
                    raise RuntimeError(
                        "distributed.accumulate: FSDP2 missed a gradient, as it does for a module that runs "
                        "twice under checkpointing. Pass use_reentrant=False"
                    )
                for parameter, tree in self._trees.items():
                    if parameter.grad is not None:
                        raise RuntimeError(
                            "distributed.accumulate: under FSDP2, a loss may use parameters only through "
                            "their modules' forward"
                        )
                    while tree.end < self._end:
                        tree.push(None)

    def gradients(self, ranks: Ranks | None) -> dict[nn.Parameter, Any]:
        assert ranks
        found = {}
        for parameter, tree in self._trees.items():
            if (total := tree.finish(grad_dtype(parameter))) is not None:
                if parameter.placements[0].is_replicate():
                    total = ranks.gather(total, ranks.gather_numbers(len(total)))
                found[parameter] = grad = torch.empty_like(parameter, dtype=total.dtype)
                grad.to_local().copy_(total.view(grad.to_local().shape))  # type: ignore[attr-defined]
        return found
