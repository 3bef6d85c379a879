"""Softmax and its kin over a dim that is sharded, such as a vocabulary. Only maxima and sums are sent."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from torch_reduce_ops._core.dtypes import converted, widened
from torch_reduce_ops._core.elementary import log
from torch_reduce_ops._core.torch_private.dtensor import dtensor_of, group_named, local_tensor
from torch_reduce_ops._operators.reductions import REDUCTIONS, Options
from torch_reduce_ops._operators.rows.problem import SOFTMAXES, Formula
from torch_reduce_ops._operators.rows.rules import RowBackward
from torch_reduce_ops._runtime.rules import Call

from ..ranks.exchange import Ranks
from ..ranks.reduce import reduce_slices
from .kept_dims import layout_of, on_shards, results_of, row_dims
from .placements import mesh_of, sharded_dim

_WITH_EXP = (*SOFTMAXES, Formula.LOGSUMEXP, Formula.CROSS_ENTROPY)


def _exp(x: Tensor) -> Tensor:
    """In one kernel: a log_softmax's gradient is `g - exp(x) * sum(g)`, and `g` is -1 past the row's end."""
    x = torch.nn.functional.pad(x, (0, 1))
    grad = torch.nn.functional.pad(x.new_zeros(x.shape[-1] - 1), (0, 1), value=-1).expand_as(x)
    options = "LOG_SOFTMAX", [-1], x.dtype, 0.0, 0, x.dtype, False
    found: Tensor = torch.ops.redux._row_backward.default(x, grad, None, None, None, *options)[0]
    return found[..., :-1]


def _evaluate(ranks: Ranks, formula: Formula, x: Tensor, grad: Any, target: Any, ignore_index: int) -> Tensor:
    """The formulas of docs/rows.md, over the last dim. `grad` is None forward."""
    lengths = ranks.gather_numbers(x.shape[-1])

    def across(name: str, values: Tensor, lengths: list[int] = lengths) -> Tensor:
        return reduce_slices(REDUCTIONS[name], values, Options(x.dim() - 1), lengths, ranks).unsqueeze(-1)

    if grad is not None and formula is Formula.SOFTMAX:
        return (grad - across("sum", grad * x)) * x  # type: ignore[no-any-return]
    if grad is not None and formula is Formula.LOG_SOFTMAX:
        return grad - _exp(x) * across("sum", grad)  # type: ignore[no-any-return]
    m = across("amax", x)
    exps = _exp(x := x - m)
    s = across("sum", exps)
    if formula in SOFTMAXES:
        return exps * s.reciprocal() if formula is Formula.SOFTMAX else x - log(s)
    if formula is Formula.LOGSUMEXP:
        if grad is None:
            return torch.where(m.isinf(), m, m + log(s))
        return exps * torch.where(m.isinf(), 1, s.reciprocal()) * grad  # type: ignore[no-any-return]
    ignored = target == ignore_index
    if (wrong := ~ignored & ((target < 0) | (target >= sum(lengths)))).any():
        raise IndexError(f"redux::cross_entropy: Target {int(target[wrong][0])} is out of bounds.")
    chosen = torch.arange(x.shape[-1], device=x.device) + sum(lengths[: ranks.rank]) == target
    if grad is not None:
        return ((exps * s.reciprocal() - chosen.to(x.dtype)) * grad).masked_fill(ignored, 0)  # type: ignore[no-any-return]
    return (-(across("sum", x.masked_fill(~chosen, 0)) - log(s))).masked_fill(ignored, 0)


def _result_shape(formula: str, shard: Tensor, grad: Tensor | None, dim: int) -> list[int]:
    per_row = grad is None and Formula[formula] not in SOFTMAXES
    return [1 if per_row and each == dim else size for each, size in enumerate(shard.shape)]


@torch.library.custom_op("redux::_across_classes", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _across_classes(
    formula: str,
    shard: Tensor,
    grad: Tensor | None,
    target: Tensor | None,
    dim: int,
    ignore_index: int,
    dtype: torch.dtype,
    group: str,
) -> Tensor:
    """All its tensors have the same rank. One opaque operator, so that a compiler keeps each rounding."""
    wide = widened(shard.dtype)
    with Ranks(group_named(group), shard) as ranks, torch.autocast(shard.device.type, enabled=False):
        ranks.describe({"operator": formula, "kept shape": [*shard.shape[:dim], *shard.shape[dim + 1 :]]})
        given = (
            shard.to(wide),
            None if grad is None else grad.to(wide),
            None if target is None else target.long(),
        )
        moved: Any = [None if each is None else each.movedim(dim, -1) for each in given]
        result = _evaluate(ranks, Formula[formula], moved[0], moved[1], moved[2], ignore_index)
        return converted(result.movedim(-1, dim), dtype).contiguous()


@_across_classes.register_fake
def _(
    formula: str, shard: Tensor, grad: Any, target: Any, dim: int, ignore_index: int, dtype: Any, group: str
) -> Tensor:
    return shard.new_empty(_result_shape(formula, shard, grad, dim), dtype=dtype)


def _total_loss(op: Any, call: Call) -> Tensor:
    """From the rows' unrounded losses."""
    dtype = results_of(op, call)[0].dtype
    input = call.input if call.dtype in (None, widened(dtype)) else converted(call.input, dtype)
    total = torch.ops.redux.sum.default(
        op(call._replace(input=input, reduction="none", dtype=widened(dtype)))
    )
    if call.reduction == "mean":
        total = total / torch.ops.redux.sum.default(call.target.long() != call.ignore_index)
    return converted(total, dtype)


def on_rows(op: Any, call: Call) -> Any:
    backward, input = isinstance(op, RowBackward), call.input
    if getattr(call, "reduction", "none") != "none" and isinstance(input, DTensor):
        return _total_loss(op, call)
    results, dims = results_of(op, call), row_dims(op, call)
    formula = Formula[call.formula] if backward else op.formula
    cuts = [*map(sharded_dim, getattr(input, "placements", ()))]
    if formula not in _WITH_EXP or len(dims) != 1 or cuts.count(dims[0]) != 1 or not input.shape[dims[0]]:
        return on_shards(op, call)
    mesh, (dim,), layout = mesh_of(op.name, op.inputs(call)), dims, layout_of(op, call, results)
    axis = cuts.index(dim)
    layout = layout._replace(cuts=[None if at == axis else cut for at, cut in enumerate(layout.cuts)])

    def placements(name: str, shape: Any, along_classes: bool) -> list[Any]:
        found = layout.placements(name, shape)
        return [Shard(dim) if along_classes and at == axis else each for at, each in enumerate(found)]

    def local(name: str) -> Any:
        tensor = getattr(call, name, None)
        if isinstance(tensor, DTensor):
            tensor = local_tensor(tensor, placements(name, tensor.shape, name in ("input", "grad")))
        return tensor.unsqueeze(dim) if tensor is not None and tensor.dim() < input.dim() else tensor

    shard = converted(local("input"), call.element if backward else op.row_call(call).element)
    grad = local("grad" if formula in SOFTMAXES else "row_grad")
    rest = dim, getattr(call, "ignore_index", 0), results[0].dtype, mesh.get_group(axis).group_name
    own, shape = _across_classes(formula.name, shard, grad, local("target"), *rest), results[0].shape
    own = own if len(shape) == own.dim() else own.squeeze(dim)
    result = dtensor_of(own, mesh, placements("result", shape, backward or formula in SOFTMAXES), shape)
    if not backward:
        return result
    return result, dtensor_of(
        own.new_empty(0, dtype=results[1].dtype), mesh, layout.placements("weight", [0]), [0]
    )
