"""Runs our operators on DTensors. It is imported only once the program imports `torch.distributed.tensor`.

A sharding rule runs one call of an operator on DTensors. Each folder of `_operators/` registers its rules in
its `sharding.py`. An operator with no rule has all its inputs replicated, which is always right.

Most rules only give labels to the dims of each tensor, as in an einsum. Dims with the same label are sharded
alike, and each rank then runs the operator on its own shards. A dim whose label is None is summed over, or is
needed whole for another reason, so it is gathered first. No result is `Partial`, since torch would finish
that sum in an order of its own.

For example, a sum over dim 1 of a 3-d input labels the input (0, None, 2) and the result (0, 2). If the input
is `Shard(2)`, it stays as it is, and the result is `Shard(1)`. If it is `Shard(1)`, it is gathered.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .._core.dims import wrap_dims
from .._core.operand import Operand, check_out
from .._core.torch_private.compiler import known
from .._core.torch_private.dtensor import dtensor_of, handle_dtensors, local_tensor
from .._core.torch_private.lookup import TorchLacksError
from .registration import for_each_operator
from .rules import Operator, as_returned, as_tuple

Rule = Callable[[Any, Any], Any]
"""Takes an operator and a call on DTensors, and returns the results as DTensors."""

Labels = Sequence[Hashable]
"""One label, or None, for each dim of a tensor."""

LabelDims = Callable[[Any, Any, str, Sequence[int]], Labels]
"""Takes an operator, a checked call, and the name and shape of a tensor. Every result is named "out"."""

_RULES: dict[str, Rule] = {}


def register_rule(rule: Rule, *names: str) -> None:
    """Makes `rule` the sharding rule of the operators with these names."""
    _RULES.update(dict.fromkeys(names, rule))


def register_labels(label_dims: LabelDims, *names: str) -> None:
    """Lets the named operators run on shards, along the dims to which `label_dims` gives a label."""
    register_rule(partial(run_on_shards, label_dims=label_dims), *names)


def sharded_dims(tensor: Any) -> list[int | None]:
    """Returns, for each mesh dim, the dim along which it cuts a DTensor into consecutive slices, or None.

    A strided shard counts as None. A plain tensor has no mesh, and gives an empty list.
    """
    placements = getattr(tensor, "placements", ())
    return [placement.dim if type(placement) is Shard else None for placement in placements]


def mesh_of(op: Operator[Any], call: Any) -> DeviceMesh:
    """Returns the mesh of a call's inputs. Raises unless they share one."""
    inputs = op.tensors(call).values()
    meshes = [input.device_mesh for input in inputs if isinstance(input, DTensor)]
    has_plain_input = any(input.dim() and not isinstance(input, DTensor) for input in inputs)
    if has_plain_input or any(mesh != meshes[0] for mesh in meshes):
        raise RuntimeError(
            f"redux::{op.name}: all inputs must be DTensors on one mesh, except for 0-d tensors"
        )
    return meshes[0]


def global_results(op: Operator[Any], call: Any) -> Sequence[Operand]:
    """Checks a call on DTensors as one process would, and returns the layouts of its unsharded results."""
    return op.results(op.map_tensors(call, Operand.of))


def without_unit_dims(labels: Labels, shape: Sequence[int]) -> Labels:
    """Returns the labels with None for each dim of size 1, since all ranks need a dim that is broadcast."""
    return [None if known(size == 1) else label for label, size in zip(labels, shape, strict=True)]


def label_kept_dims(shape: Sequence[int], input_rank: int, row_dims: Collection[int]) -> Labels:
    """Labels a tensor of an operator that works along `row_dims` of its input, and keeps the other dims.

    The tensor may have all the input's dims, or only the kept ones. Any other tensor is replicated.
    """
    labels = [None if dim in row_dims else dim for dim in range(input_rank)]
    if len(shape) != input_rank:
        labels = [label for label in labels if label is not None]
    return without_unit_dims(labels, shape) if len(labels) == len(shape) else [None] * len(shape)


def label_all_but_dim(op: Operator[Any], call: Any, name: str, shape: Sequence[int]) -> Labels:
    """Labels the tensors of an operator that works along `call.dim` of `call.input`, and keeps every dim."""
    if name not in ("input", "out"):
        return [None] * len(shape)
    return label_kept_dims(shape, len(shape), wrap_dims(op.name, len(shape), [call.dim]))


def _label_nothing(op: Operator[Any], call: Any, name: str, shape: Sequence[int]) -> Labels:
    return [None] * len(shape)


class Sharding(NamedTuple):
    """Says how all the tensors of one call are placed on the mesh while the operator runs."""

    mesh: DeviceMesh
    labels_of: Callable[[str, Sequence[int]], Labels]  # Takes a tensor's name and shape.
    sharded_labels: list[Hashable]  # For each mesh dim, the label that it shards, or None.

    def placements(self, name: str, shape: Sequence[int]) -> list[Placement]:
        labels = self.labels_of(name, shape)
        return [
            Shard(labels.index(label)) if label is not None and label in labels else Replicate()
            for label in self.sharded_labels
        ]

    def wrap_result(self, local: Tensor, shape: Sequence[int]) -> Tensor:
        """Returns a result of this global shape as a DTensor, given this rank's part of it."""
        return dtensor_of(local.contiguous(), self.mesh, self.placements("out", shape), shape)


def choose_sharding(
    op: Operator[Any], call: Any, results: Sequence[Operand], label_dims: LabelDims
) -> Sharding:
    """Chooses which label, if any, each dim of the mesh shards.

    It takes the label of the first input that this mesh dim already shards along a dim which every result
    keeps.
    """
    mesh, labels_of = mesh_of(op, call), partial(label_dims, op, call)
    # A result of shape (0,) stands for one that was not asked for.
    result_labels = [labels_of("out", result.shape) for result in results if not known(result.shape == (0,))]
    sharded_labels: list[Hashable] = [None] * mesh.ndim
    for name, input in op.tensors(call).items():
        for mesh_dim, dim in enumerate(sharded_dims(input)):
            if dim is not None and sharded_labels[mesh_dim] is None:
                label = labels_of(name, input.shape)[dim]
                if all(label in labels for labels in result_labels):
                    sharded_labels[mesh_dim] = label
    return Sharding(mesh, labels_of, sharded_labels)


def run_on_shards(op: Operator[Any], call: Any, label_dims: LabelDims = _label_nothing) -> Any:
    """Redistributes the inputs as the labels demand, runs the operator on each rank, and wraps the result."""
    results = global_results(op, call)
    sharding = choose_sharding(op, call, results, label_dims)
    shards = {
        name: local_tensor(input, sharding.placements(name, input.shape))
        for name, input in op.tensors(call).items()
        if isinstance(input, DTensor)
    }
    pairs = zip(as_tuple(op(call._replace(**shards))), results, strict=True)
    return as_returned([sharding.wrap_result(local, result.shape) for local, result in pairs])


def _handle(op: Operator[Any], overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a call that has a DTensor among its arguments. For `out=`, it copies the result there."""
    out = kwargs.get("out")
    if out is not None and not (isinstance(out, DTensor) and any(isinstance(arg, DTensor) for arg in args)):
        raise RuntimeError(f"redux::{op.name}: out must be a DTensor if, and only if, an input is")
    result = _RULES.get(op.name, run_on_shards)(op, op.bind(*args, **kwargs))
    if out is None:
        return result
    check_out(op.name, Operand.of(out), Operand.of(result))
    out.copy_(result)
    return None


def _install_handler(op: Operator[Any]) -> None:
    if op.result_names:  # An operator that works in place would change only a gathered copy of its input.
        overloads = [getattr(op.overloads, name) for name in op.overloads.overloads()]
        handle_dtensors(overloads, partial(_handle, op))


try:
    for_each_operator(_install_handler)
except TorchLacksError as error:  # Raising would break the import of DTensor itself.
    warnings.warn(str(error), RuntimeWarning, stacklevel=1)
