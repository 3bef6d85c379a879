"""Softmax, logsumexp and cross-entropy over a dim of classes, such as a vocabulary, that is cut across ranks.

The formulas are those of docs/rows.md, written with elementwise operators so that each rounding is the fused
kernels'. The ranks send each other only row maxima and partial sums. sharding.py decides when to use this.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_reduce_ops._core.dtypes import converted, widened
from torch_reduce_ops._core.elementary import log
from torch_reduce_ops._core.exchange import Ranks
from torch_reduce_ops._core.torch_private.dtensor import group_named

from ..across_ranks import reduce_slices
from ..reductions import REDUCTIONS, Options
from .problem import SOFTMAXES, Formula


class _Classes(NamedTuple):
    """The last dim of the tensors below, of which rank r holds `lengths[r]` consecutive classes."""

    ranks: Ranks
    lengths: list[int]

    def reduce(self, name: str, values: Tensor) -> Tensor:
        """Returns a reduction over every rank's classes, as a last dim of size 1."""
        options = Options(values.dim() - 1)
        return reduce_slices(REDUCTIONS[name], values, options, self.lengths, self.ranks).unsqueeze(-1)

    def one_hot(self, target: Tensor, ignored: Tensor) -> Tensor:
        """Checks the targets, and returns whether each of this rank's classes is its row's target."""
        out_of_bounds = ~ignored & ((target < 0) | (target >= sum(self.lengths)))
        if out_of_bounds.any():
            raise IndexError(
                f"redux::cross_entropy: Target {int(target[out_of_bounds][0])} is out of bounds."
            )
        first_class = sum(self.lengths[: self.ranks.rank])
        return torch.arange(self.lengths[self.ranks.rank], device=target.device) + first_class == target


def _exp(x: Tensor) -> Tensor:
    """Returns the row kernels' own `exp`, which torch's need not match, from one kernel.

    The gradient of a log_softmax is `grad - exp(x) * sum(grad)`. That is `exp(x)` if `grad` is zero
    everywhere but in one extra column, where it is -1.
    """
    grad = pad(x.new_zeros(x.shape[-1]), (0, 1), value=-1)
    x = pad(x, (0, 1))
    options = {"element": x.dtype, "dtype": x.dtype, "option": 0.0, "ignore_index": 0}
    exps: Tensor = torch.ops.redux._row_backward.default(
        x, grad.expand_as(x), None, None, None, "LOG_SOFTMAX", [-1], for_parameters=False, **options
    )[0]
    return exps[..., :-1]


def _evaluate(
    formula: Formula, classes: _Classes, x: Tensor, grad: Tensor | None, target: Any, ignore_index: int
) -> Tensor:
    """Returns the formula's result or, given the result's `grad`, the gradient of its input.

    As in `_row_backward`, `x` is the forward's result for the gradient of a softmax, and else its input.
    """
    if grad is not None and formula is Formula.SOFTMAX:
        return (grad - classes.reduce("sum", grad * x)) * x
    if grad is not None and formula is Formula.LOG_SOFTMAX:
        return grad - _exp(x) * classes.reduce("sum", grad)

    row_max = classes.reduce("amax", x)
    shifted = x - row_max
    exps = _exp(shifted)
    exp_sum = classes.reduce("sum", exps)
    if formula is Formula.SOFTMAX:
        return exps * exp_sum.reciprocal()
    if formula is Formula.LOG_SOFTMAX:
        return shifted - log(exp_sum)
    if formula is Formula.LOGSUMEXP:
        if grad is None:
            return torch.where(row_max.isinf(), row_max, row_max + log(exp_sum))
        return exps * torch.where(row_max.isinf(), 1, exp_sum.reciprocal()) * grad

    ignored = target == ignore_index
    is_target = classes.one_hot(target, ignored)
    if grad is None:
        shifted_at_target = classes.reduce("sum", shifted.masked_fill(~is_target, 0))
        return (-(shifted_at_target - log(exp_sum))).masked_fill(ignored, 0)
    return ((exps * exp_sum.reciprocal() - is_target.to(x.dtype)) * grad).masked_fill(ignored, 0)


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

    `formula` is the name of a Formula. All the tensors have the same number of dims, so one with a single
    number for each row has size 1 along `dim`. This is one opaque operator so that a compiler keeps
    each rounding.
    """
    with Ranks(group_named(group), shard) as ranks, torch.autocast(shard.device.type, enabled=False):
        ranks.describe({"operator": formula, "kept shape": [*shard.shape[:dim], *shard.shape[dim + 1 :]]})
        x = shard.to(widened(shard.dtype)).movedim(dim, -1)
        grad = None if grad is None else grad.to(x.dtype).movedim(dim, -1)
        target = None if target is None else target.long().movedim(dim, -1)
        classes = _Classes(ranks, ranks.gather_numbers(shard.shape[dim]))
        result = _evaluate(Formula[formula], classes, x, grad, target, ignore_index)
        return converted(result.movedim(-1, dim), dtype).contiguous()


@across_classes.register_fake
def _across_classes_fake(
    formula: str, shard: Tensor, grad: Any, target: Any, dim: int, ignore_index: int, dtype: Any, group: str
) -> Tensor:
    shape = list(shard.shape)
    if grad is None and Formula[formula] not in SOFTMAXES:
        shape[dim] = 1
    return shard.new_empty(shape, dtype=dtype)
