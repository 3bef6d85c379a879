"""The sharding rule of the row operators on DTensors. _runtime/sharding.py explains the labels.

Each rank works on its own rows, and a row that is cut across ranks is gathered first. The exception is the
dim of classes of a softmax, logsumexp or cross-entropy, which stays sharded (across_classes.py).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._core.dtypes import HALVES, converted, widened
from torch_reduce_ops._core.torch_private.dtensor import dtensor_of, local_tensor
from torch_reduce_ops._runtime import sharding

from .across_classes import FORMULAS, SOFTMAXES, across_classes


def _formula(op: Any, call: Any) -> str:
    """Returns the name of the formula that a call computes, or whose gradient it computes."""
    name: str = call.formula if op.name == "_row_backward" else op.name.removeprefix("_").upper()
    return name


def _row_dims(op: Any, call: Any) -> tuple[int, ...]:
    """Returns the dims of a checked call's input that a rank needs whole in order to work alone."""
    rank, formula = call.input.dim(), _formula(op, call)
    if formula == "GROUP_NORM":
        dims: Sequence[int] = [-3, -2, -1]  # The groups too, since the parameters span all of them.
    elif op.name == "_row_backward":
        dims = call.dims
    elif formula in SOFTMAXES:
        dims = [call.dim]
    elif formula == "CROSS_ENTROPY":
        dims = [min(rank - 1, 1)]
    elif formula in ("RMS_NORM", "LAYER_NORM"):
        dims = range(-len(call.normalized_shape), 0)
    else:
        dims = call.dim or range(rank)
    return wrap_dims(op.name, rank, dims)


def _label_dims(op: Any, call: Any, name: str, shape: Sequence[int]) -> sharding.Labels:
    """Lets the rows stay sharded, unless the call sums the parameters' gradients over all of them."""
    if name in ("weight", "bias") or (op.name == "_row_backward" and call.for_parameters):
        return [None] * len(shape)
    return sharding.label_kept_dims(shape, call.input.dim(), _row_dims(op, call))


def _reduced_cross_entropy(op: Any, call: Any) -> Tensor:
    """Returns the sum or mean of the rows' losses, which are not rounded to a 16-bit dtype first."""
    dtype = sharding.global_results(op, call)[0].dtype
    input = call.input if call.dtype in (None, widened(dtype)) else converted(call.input, dtype)
    losses = op(call._replace(input=input, reduction="none", dtype=widened(dtype)))
    total = torch.ops.redux.sum.default(losses)
    if call.reduction == "mean":
        total = total / torch.ops.redux.sum.default(call.target.long() != call.ignore_index)
    return converted(total, dtype)


def _run_on_sharded_classes(op: Any, call: Any, class_dim: int) -> Any:
    """Runs a call whose input has its classes, along `class_dim`, cut by exactly one mesh dim."""
    formula, is_backward = _formula(op, call), op.name == "_row_backward"
    results, inputs = sharding.global_results(op, call), op.tensors(call)
    mesh_dim = sharding.sharded_dims(call.input).index(class_dim)
    rows = sharding.choose_sharding(op, call, results, _label_dims)
    rows.sharded_labels[mesh_dim] = None

    def placements(name: str, shape: Sequence[int]) -> list[Any]:
        chosen = rows.placements(name, shape)
        if name in ("input", "grad") or (name == "out" and (is_backward or formula in SOFTMAXES)):
            chosen[mesh_dim] = Shard(class_dim)
        return chosen

    def shard_of(name: str) -> Any:
        """Returns this rank's part of an input, with as many dims as the logits, or None if it is absent."""
        tensor = inputs.get(name)
        if isinstance(tensor, DTensor):
            tensor = local_tensor(tensor, placements(name, tensor.shape))
        if tensor is not None and tensor.dim() < call.input.dim():
            return tensor.unsqueeze(class_dim)
        return tensor

    shard, dtype, shape = shard_of("input"), results[0].dtype, results[0].shape
    if is_backward:
        shard = converted(shard, call.element)
    elif not (shard.dtype in HALVES and dtype == torch.float32):  # The operator widens those itself.
        shard = converted(shard, dtype)
    grad, target = shard_of("grad" if formula in SOFTMAXES else "row_grad"), shard_of("target")
    ignore_index = call.ignore_index if formula == "CROSS_ENTROPY" else 0
    group = rows.mesh.get_group(mesh_dim).group_name
    local = across_classes(formula, shard, grad, target, class_dim, ignore_index, dtype, group)
    if local.dim() > len(shape):
        local = local.squeeze(class_dim)
    result = dtensor_of(local, rows.mesh, placements("out", shape), shape)
    if not is_backward:
        return result
    no_parameter_grads = local.new_empty(0, dtype=results[1].dtype)
    return result, dtensor_of(no_parameter_grads, rows.mesh, placements("weight", [0]), [0])


def _run(op: Any, call: Any) -> Any:
    if op.name == "cross_entropy" and call.reduction != "none" and isinstance(call.input, DTensor):
        return _reduced_cross_entropy(op, call)
    if _formula(op, call) in FORMULAS and call.input.dim():
        dims = _row_dims(op, call)
        is_cut_once = len(dims) == 1 and sharding.sharded_dims(call.input).count(dims[0]) == 1
        if is_cut_once and call.input.shape[dims[0]]:
            return _run_on_sharded_classes(op, call, dims[0])
    return sharding.run_on_shards(op, call, _label_dims)


sharding.register_rule(_run, "softmax", "log_softmax", "logsumexp", "cross_entropy", "_row_backward")
sharding.register_labels(_label_dims, "var", "std", "rms_norm", "layer_norm", "_group_norm")
