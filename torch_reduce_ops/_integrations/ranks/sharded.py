"""Sums the microbatches' gradients of a model under FSDP2, in place of FSDP2's own reduce-scatter.

FSDP2's reduce-scatter adds in an order that depends on the number of ranks. Here each parameter has an
`OpenTree`, a running sum that always adds the microbatches as the same binary tree (docs/order.md).
"""

from __future__ import annotations

from collections.abc import Generator
from functools import partial
from itertools import chain, compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_reduce_ops._core.exchange import CollectiveCall
from torch_reduce_ops._core.torch_private import data_parallel

from .open_tree import OpenTree
from .replicated import check_grad_dtype, grad_dtype


def _slices_by_rank(grad: Tensor, placement: Any, rank_count: int) -> list[Tensor]:
    """Cuts a gradient as FSDP2 cuts its parameter, and flattens each slice. The last ones may be empty.

    `replicate_with_fsdp` cuts no parameter, but the ranks still share the work of summing its gradient.
    """
    if placement.is_replicate():
        slices = list(grad.flatten().chunk(rank_count))
    else:
        slices = [chunk.flatten() for chunk in grad.chunk(rank_count, placement.dim)]
    return slices + [grad.new_empty(0)] * (rank_count - len(slices))


class ShardedSum:
    """The running sums of this rank's shards of a model's gradients.

    The loop goes in rounds, in which each rank runs one microbatch, in rank order. In the backward, a rank
    receives its slice of every rank's gradients unsummed, and adds them in the microbatches' order.
    `fsdp_groups` are the sets of parameters that FSDP2 gathers and reduces together.
    """

    def __init__(
        self, model: nn.Module, microbatches: int, ranks: CollectiveCall, fsdp_groups: list[Any]
    ) -> None:
        self._fsdp_groups, self._microbatches = fsdp_groups, microbatches
        self._round_end = 0  # The first microbatch after the current round.
        # A frozen parameter has a tree too, since the loop may unfreeze it.
        self._trees: dict[Any, OpenTree] = {parameter: OpenTree() for parameter in model.parameters()}
        members = dist.get_process_group_ranks(ranks.group or dist.group.WORLD)  # type: ignore[arg-type]
        sharded = data_parallel.fsdp_sharded_parameters(fsdp_groups)
        self._trainable = {
            parameter for parameter in sharded if parameter.device_mesh.mesh.tolist() == members
        }
        for parameter in self._trees:
            if parameter.requires_grad:
                self._check_trainable(parameter)
        if microbatches % ranks.count:
            raise ValueError(
                f"distributed.accumulate: under FSDP2 all ranks run each forward together, so microbatches "
                f"must be a multiple of the {ranks.count} ranks, but got {microbatches}"
            )

    def _check_trainable(self, parameter: nn.Parameter) -> None:
        check_grad_dtype(parameter)
        if parameter not in self._trainable:
            raise ValueError(
                "distributed.accumulate: under FSDP2, every trained parameter must be sharded over "
                "the group's ranks and no others"
            )

    def microbatches(self, ranks: CollectiveCall) -> Generator[int, None, None]:
        """Yields this rank's microbatch of each round, with FSDP2's collectives intercepted."""
        hooks = partial(self._before_all_gather, ranks), partial(self._exchange_gradients, ranks)
        with data_parallel.fsdp_intercepted(self._fsdp_groups, *hooks):
            for round_start in range(0, self._microbatches, ranks.count):
                self._round_end = round_start + ranks.count
                yield round_start + ranks.rank
                self._end_round()

    def _before_all_gather(self, ranks: CollectiveCall, group_index: int) -> None:
        """Raises if any rank has left the loop or is elsewhere in it, since that rank would never join."""
        # The number encodes both the round and the FSDP2 group, so it must be equal on all ranks.
        if len(set(ranks.gather_numbers(self._round_end * len(self._fsdp_groups) + group_index))) > 1:
            raise RuntimeError("distributed.accumulate: under FSDP2, all ranks must run the same layers")

    def _exchange_gradients(
        self, ranks: CollectiveCall, group_index: int, grads: dict[Any, Tensor | None], dtypes: dict[Any, Any]
    ) -> None:
        """Sends each rank its slice of one FSDP2 group's gradients, and adds what arrives to the trees."""
        ranks.describe({"FSDP2 group whose backward has ended": group_index})
        parameters = list(compress(grads, ranks.any_of([grad is not None for grad in grads.values()])))
        if not parameters:
            return
        if any(self._trees[parameter].end == self._round_end for parameter in parameters):
            raise RuntimeError("distributed.accumulate: under FSDP2, a microbatch may run only one backward")
        slices_by_parameter = []
        for parameter in parameters:
            self._check_trainable(parameter)
            grad = grads.pop(parameter)
            if grad is None:  # Only another rank's microbatch reached it.
                dtype = dtypes[parameter] or parameter.dtype
                grad = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device_mesh.device_type)
            slices_by_parameter.append(_slices_by_rank(grad, parameter.placements[0], ranks.count))
        slices_by_rank = list(zip(*slices_by_parameter, strict=True))
        send_counts = [sum(map(len, slices)) for slices in slices_by_rank]
        own_lengths = [len(own_slice) for own_slice in slices_by_rank[ranks.rank]]
        sent = torch.cat(list(chain(*slices_by_rank)))
        received = ranks.all_to_all(sent, send_counts, [sum(own_lengths)] * ranks.count)
        rows_by_parameter = received.view(ranks.count, sum(own_lengths)).split(own_lengths, 1)
        for parameter, rows in zip(parameters, rows_by_parameter, strict=True):
            for row in rows:
                self._trees[parameter].push(row)

    def _end_round(self) -> None:
        """Raises if a gradient bypassed the exchange, and adds zeros for the parameters that got none."""
        for group in self._fsdp_groups:
            if any(grad is not None for grad in data_parallel.take_fsdp_gradients(group).values()):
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
            while tree.end < self._round_end:
                tree.push(None)

    def finish(self, ranks: CollectiveCall) -> dict[nn.Parameter, Tensor]:
        """Returns the sum for each parameter that got a gradient, as a DTensor that is placed like it."""
        sums: dict[nn.Parameter, Any] = {}
        for parameter, tree in self._trees.items():
            if (total := tree.finish(grad_dtype(parameter))) is not None:
                if parameter.placements[0].is_replicate():
                    total = ranks.gather(total, ranks.gather_numbers(len(total)))
                sums[parameter] = torch.empty_like(parameter, dtype=total.dtype)
                local_grad = sums[parameter].to_local()
                local_grad.copy_(total.view(local_grad.shape))
        return sums
