"""`add` on DTensors. It follows the first input that is sharded along a dim that it does not broadcast."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._core.torch_private.dtensor import dtensor_of, local_tensor
from torch_reduce_ops._operators.add.shapes import add_result
from torch_reduce_ops._runtime.rules import Call, Operator

from .placements import mesh_of, sharded_dim


def add_shards(op: Operator, call: Call) -> Tensor:
    (left, right), mesh = call, mesh_of(op.name, call)
    distributed = [each for each in call if isinstance(each, DTensor)]
    shape = add_result(Operand.of(left), Operand.of(right)).shape

    def whole_dim(tensor: Tensor, dim: int | None) -> bool:
        """Whether the tensor has this dim, counted from the end, and is not broadcast along it."""
        return dim is not None and -dim <= tensor.dim() and known(tensor.shape[dim] == shape[dim])

    cuts: list[int | None] = [None] * mesh.ndim
    for tensor in reversed(distributed):
        for axis, cut in enumerate(map(sharded_dim, tensor.placements)):
            if cut is not None and whole_dim(tensor, cut - tensor.dim()):
                cuts[axis] = cut - tensor.dim()

    def placed(tensor: Tensor) -> Sequence[Placement]:
        return [Shard(tensor.dim() + cut) if cut and whole_dim(tensor, cut) else Replicate() for cut in cuts]

    inputs = [
        local_tensor(each, placed(each)) if isinstance(each, DTensor) else each for each in (left, right)
    ]
    placements = [Replicate() if cut is None else Shard(len(shape) + cut) for cut in cuts]
    total = torch.ops.redux.add.default(*inputs).contiguous()
    return dtensor_of(total, mesh, placements, shape)
