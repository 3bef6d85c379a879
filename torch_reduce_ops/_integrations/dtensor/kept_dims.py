"""Operators on DTensors that are sharded along dims which they keep. Each rank then works on its own shard.

Each tensor's dims get labels, as in an einsum. A dim with none is summed over, or must be whole.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._core.torch_private.dtensor import dtensor_of, local_tensor
from torch_reduce_ops._operators.rows.rules import RowBackward, RowOperator
from torch_reduce_ops._runtime.rules import Call, Operator, as_returned, as_tuple

from .placements import mesh_of, sharded_dim

Labels = Sequence[Hashable]


def row_dims(op: Any, call: Call) -> tuple[int, ...]:
    if op.name == "_group_norm" or getattr(call, "formula", None) == "GROUP_NORM":
        return wrap_dims(op.name, call.input.dim(), [-3, -2, -1])  # Its parameters span all the groups.
    if isinstance(op, RowOperator) and not isinstance(op, RowBackward):
        return op.row_call(call).dims
    return wrap_dims(op.name, call.input.dim(), call.dims if isinstance(op, RowBackward) else [call.dim])


def _along_dims(op: Any, call: Call, name: str, rank: int) -> Labels:
    """For row operators, groups and scans. A tensor has the input's dims, or only those that are kept."""
    dims, whole = row_dims(op, call), call.input.dim()
    labels = [None if dim in dims else dim for dim in range(whole)]
    if name in ("weight", "bias", "index", "offsets") or rank not in (whole, whole - len(dims)):
        return [None] * rank
    return labels if rank == whole else [each for each in labels if each is not None]


def _of_products(op: Any, call: Call, name: str, rank: int) -> Labels:
    """Batch dims count from the last."""
    has_rows, has_columns = ["rows"] * (call[0].dim() > 1), ["columns"] * (call[1].dim() > 1)
    last = {"input": [*has_rows, None], "other": [None, *has_columns], "weight": [*has_columns, None]}
    own = last.get(name, has_rows + has_columns)
    return [*range(min(len(own) - rank, 0), 0), *own[max(len(own) - rank, 0) :]]


def _of_attention(op: Any, call: Call, name: str, rank: int) -> Labels:
    labels: list[Hashable] = [*range(2 - rank, 0), None, None]
    if call.enable_gqa:  # Uneven shards would part a group of queries from its keys.
        ranks = mesh_of(op.name, op.inputs(call)).size()
        counts = [each.shape[-3] for each in call[:3]]
        if not (all(each % ranks == 0 for each in counts) or len(set(counts)) == 1):
            labels = [None if each == -1 else each for each in labels]
    return labels[len(labels) - rank :]


_LABELS: dict[str, Callable[[Any, Call, str, int], Labels]] = {
    "attention": _of_attention,
    "groups": _along_dims,
    "products": _of_products,
    "rows": _along_dims,
    "scan": _along_dims,
}


class Layout(NamedTuple):
    """For each mesh dim, the label that it shards, or None."""

    op: Operator
    call: Call
    cuts: Sequence[Hashable]

    def labels(self, name: str, shape: Sequence[int]) -> Labels:
        """A dim of one element may be broadcast, so it is never cut. A kind with no labels is replicated."""
        label = _LABELS.get(type(self.op).__module__.rpartition("._operators.")[2].partition(".")[0])
        found = label(self.op, self.call, name, len(shape)) if label else [None] * len(shape)
        return [None if known(size == 1) else each for each, size in zip(found, shape, strict=True)]

    def placements(self, name: str, shape: Sequence[int]) -> list[Placement]:
        labels = self.labels(name, shape)
        return [
            Shard(labels.index(cut)) if cut is not None and cut in labels else Replicate()
            for cut in self.cuts
        ]

    def named_inputs(self) -> list[tuple[str, Any]]:
        return [(self.call._fields[at], self.call[at]) for at in self.op.input_places]


def layout_of(op: Operator, call: Call, results: Sequence[Operand]) -> Layout:
    """It follows the first input that is sharded along a dim which every result keeps."""
    blank = Layout(op, call, ())
    kept = [set(blank.labels("result", each.shape)) for each in results if not known(each.shape == (0,))]
    cuts: list[Hashable] = [None] * mesh_of(op.name, op.inputs(call)).ndim
    for name, input in reversed(blank.named_inputs()):
        for axis, dim in enumerate(map(sharded_dim, getattr(input, "placements", ()))):
            label = None if dim is None else blank.labels(name, input.shape)[dim]
            if label is not None and all(label in each for each in kept):
                cuts[axis] = label
    return blank._replace(cuts=cuts)


def results_of(op: Operator, call: Call) -> Sequence[Operand]:
    return op.results(op.map_inputs(call, Operand.of))


def on_shards(op: Operator, call: Call) -> Any:
    mesh, results = mesh_of(op.name, op.inputs(call)), results_of(op, call)
    layout = layout_of(op, call, results)
    if getattr(call, "for_parameters", False):  # Those gradients are sums over all rows.
        layout = layout._replace(cuts=[None] * mesh.ndim)
    inputs = [
        local_tensor(each, layout.placements(name, each.shape)) if isinstance(each, DTensor) else each
        for name, each in layout.named_inputs()
    ]
    pairs = zip(as_tuple(op(op.with_inputs(call, inputs))), results, strict=True)
    return as_returned(
        [
            dtensor_of(own.contiguous(), mesh, layout.placements("result", whole.shape), whole.shape)
            for own, whole in pairs
        ]
    )
