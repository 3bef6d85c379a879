"""Softmax, logsumexp and cross-entropy over a dim of classes, such as a vocabulary, that is cut across ranks.

It runs the formulas of formulas.py, so its results are bitwise equal to those of the fused kernels on one
device. The ranks send each other only row maxima and partial sums. sharding.py decides when to use this.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_reduce_ops._core.dtypes import converted, widened
from torch_reduce_ops._core.exchange import CollectiveCall
from torch_reduce_ops._core.torch_private.dtensor import group_named

from ..across_ranks import reduce_slices
from ..reductions import REDUCTIONS, Options
from .composed import exact_root
from .formulas import Primitives, over_classes
from .losses import check_targets
from .problem import SOFTMAXES, Formula
from .softmaxes import softmax_gradient


def _exp(x: Tensor) -> Tensor:
    """Returns `exp(x)` with the bits of the row kernels, which `torch.exp` need not match, in one launch.

    The gradient of a log_softmax is `grad - exp(x) * sum(grad)`. That is `exp(x)` if `grad` is zero
    everywhere but in one extra column, where it is -1.
    """
    grad = pad(x.new_zeros(x.shape[-1]), (0, 1), value=-1)
    x = pad(x, (0, 1))
    return softmax_gradient(Formula.LOG_SOFTMAX, grad.expand_as(x), x, -1, x.dtype)[..., :-1]


def _primitives(ranks: CollectiveCall, lengths: list[int]) -> Primitives:
    """Returns the formulas' operations on a last dim of which rank r holds `lengths[r]` classes."""

    def reduce(name: str, values: Tensor) -> Tensor:
        options = Options(values.dim() - 1)
        return reduce_slices(REDUCTIONS[name], values, options, lengths, ranks).unsqueeze(-1)

    def one_hot(x: Tensor, target: Tensor) -> Tensor:
        classes = torch.arange(x.shape[-1], device=x.device) + sum(lengths[: ranks.rank])
        return (classes == target).to(x.dtype)

    return Primitives(partial(reduce, "sum"), partial(reduce, "amax"), exact_root, _exp, one_hot)


@torch.library.custom_op("redux::_across_classes", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def across_classes(
    formula: str,
    shard: Tensor,
    grad: Tensor | None,
    target: Tensor | None,
    dim: int,
    ignore_index: int,
    dtype: torch.dtype,
    group: str,
) -> Tensor:
    """Returns this rank's part of a formula's result, or of its input's gradient if `grad` is given.

    `formula` is the name of a Formula, and `group` is that of a process group. All the tensors must have the
    same number of dims, so a tensor with one number for each row has size 1 along `dim`. This is one opaque
    operator, so that a compiler cannot fuse its steps and change their rounding.
    """
    # `CollectiveCall` guards one collective call, and `describe` states what all the ranks must agree on.
    with CollectiveCall(group_named(group), shard) as ranks, torch.autocast(shard.device.type, enabled=False):
        ranks.describe({"operator": formula, "kept shape": [*shard.shape[:dim], *shard.shape[dim + 1 :]]})
        x = shard.to(widened(shard.dtype)).movedim(dim, -1)
        grad = None if grad is None else grad.to(x.dtype).movedim(dim, -1)
        target = None if target is None else target.long().movedim(dim, -1)
        lengths = ranks.gather_numbers(shard.shape[dim])
        result = over_classes(Formula[formula], _primitives(ranks, lengths), x, grad, target, ignore_index)
        if target is not None:
            check_targets(sum(lengths), ignore_index, target)
        return converted(result.movedim(-1, dim), dtype).contiguous()


@across_classes.register_fake
def _across_classes_fake(
    formula: str, shard: Tensor, grad: Any, target: Any, dim: int, ignore_index: int, dtype: Any, group: str
) -> Tensor:
    shape = list(shard.shape)
    if grad is None and Formula[formula] not in SOFTMAXES:
        shape[dim] = 1
    return shard.new_empty(shape, dtype=dtype)
