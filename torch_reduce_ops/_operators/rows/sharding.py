"""The sharding rule of the row operators on DTensors.

A row is a set of elements that are reduced together. Each rank works on its own rows, and a row that is cut
across ranks is gathered first. The exception is the dim of classes of a softmax, logsumexp or cross-entropy,
which stays sharded (across_classes.py).

A rule gives each dim of each tensor a label, as einsum does. Dims with the same label are sharded alike, and
a dim labelled None must be whole on every rank (_runtime/sharding.py).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from torch_reduce_ops._core.dtypes import converted, widened
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.torch_private.dtensor import dtensor_of, local_tensor
from torch_reduce_ops._runtime import sharding

from .across_classes import across_classes
from .losses import divided_if_mean
from .plan import RowCall
from .problem import SOFTMAXES, Formula

_OVER_CLASSES = *SOFTMAXES, Formula.LOGSUMEXP, Formula.CROSS_ENTROPY


def _label_dims(op: Any, call: Any, name: str, shape: Sequence[int]) -> sharding.Labels:
    """Returns one tensor's labels. Rows may stay sharded, unless parameter gradients are summed over them."""
    row_call, rank = op.row_call(call), call.input.dim()
    if name in ("weight", "bias") or (row_call.backward and call.for_parameters):
        return [None] * len(shape)
    # A group norm needs the dim of groups whole too, since its parameters span all the groups.
    whole_dims = range(rank - 3, rank) if row_call.formula is Formula.GROUP_NORM else row_call.dims
    return sharding.label_kept_dims(shape, rank, whole_dims)


def _reduced_cross_entropy(op: Any, call: Any, dtype: torch.dtype) -> Tensor:
    """Returns the sum or mean of the rows' losses as `dtype`, without rounding the losses to that first."""
    input = call.input if call.dtype in (None, widened(dtype)) else converted(call.input, dtype)
    losses = op(call._replace(input=input, reduction="none", dtype=widened(dtype)))
    return converted(divided_if_mean(call, torch.ops.redux.sum.default(losses)), dtype)


def _run_on_sharded_classes(op: Any, call: Any, row_call: RowCall, results: Sequence[Operand]) -> Any:
    """Runs a call whose rows lie along one dim, that of the classes, which exactly one mesh dim cuts."""
    (class_dim,) = row_call.dims
    mesh_dim = sharding.sharded_dims(call.input).index(class_dim)
    layout = sharding.choose_sharding(op, call, results, _label_dims)
    layout.sharded_labels[mesh_dim] = None
    is_softmax = row_call.formula in SOFTMAXES

    def placements(name: str, shape: Sequence[int]) -> list[Any]:
        chosen = layout.placements(name, shape)
        if name in ("input", "grad") or (name == "out" and (row_call.backward or is_softmax)):
            chosen[mesh_dim] = Shard(class_dim)
        return chosen

    def shard_of(name: str) -> Any:
        """Returns this rank's part of an input, with as many dims as the logits, or None if it is absent."""
        tensor: Any = op.tensors(call).get(name)
        if isinstance(tensor, DTensor):
            tensor = local_tensor(tensor, placements(name, tensor.shape))
        lacks_class_dim = tensor is not None and tensor.dim() < call.input.dim()
        return tensor.unsqueeze(class_dim) if lacks_class_dim else tensor

    shard, shape = converted(shard_of("input"), row_call.element), results[0].shape
    grad, target = shard_of("grad" if is_softmax else "row_grad"), shard_of("target")
    options = class_dim, row_call.ignore_index, results[0].dtype, layout.mesh.get_group(mesh_dim).group_name
    local = across_classes(row_call.formula.name, shard, grad, target, *options)
    if local.dim() > len(shape):
        local = local.squeeze(class_dim)
    result = dtensor_of(local, layout.mesh, placements("out", shape), shape)
    if not row_call.backward:
        return result
    no_parameter_grads = local.new_empty(0, dtype=results[1].dtype)
    return result, dtensor_of(no_parameter_grads, layout.mesh, placements("weight", [0]), [0])


def _run(op: Any, call: Any) -> Any:
    results, row_call = sharding.global_results(op, call), op.row_call(call)
    if op.name == "cross_entropy" and call.reduction != "none" and isinstance(call.input, DTensor):
        return _reduced_cross_entropy(op, call, results[0].dtype)
    if row_call.formula in _OVER_CLASSES and len(row_call.dims) == 1:
        (class_dim,) = row_call.dims
        if sharding.sharded_dims(call.input).count(class_dim) == 1 and call.input.shape[class_dim]:
            return _run_on_sharded_classes(op, call, row_call, results)
    return sharding.run_on_shards(op, call, _label_dims)


sharding.register_rule(_run, "softmax", "log_softmax", "logsumexp", "cross_entropy", "_row_backward")
sharding.register_labels(_label_dims, "var", "std", "rms_norm", "layer_norm", "_group_norm")
