"""The operators on DTensors. Imported when `torch.distributed.tensor` is."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .._calls import Options, call, parse_options
from .._reductions import OPERATORS, Reduction, Result
from .._shapes import Operand, add_result, check_out, reduced_shape
from .._torch_private import TorchLacksError, dtensor_of, group_named, handle_dtensors, known, local_tensor
from .exchange import Ranks
from .reduce import describe, is_ordered, reduce_slices


@torch.library.custom_op("redux::_across_ranks", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _across_ranks(
    shard: Tensor, op: str, dtype: torch.dtype | None, ord: float, group: str, dim: int, count: int = 1
) -> Tensor:
    """Over `count` dims from `dim`. One opaque operator, so that a compiler keeps the exchange whole."""
    with Ranks(group_named(group), shard) as ranks:
        rows, options = shard.flatten(dim, dim + count - 1), Options(dim, False, dtype, ord)
        ranks.describe(describe(OPERATORS[op], rows, options))
        result = reduce_slices(OPERATORS[op], rows, options, ranks.gather_numbers(rows.shape[dim]), ranks)
        return result.clone(memory_format=torch.contiguous_format)


@_across_ranks.register_fake
def _(
    shard: Tensor, op: str, dtype: torch.dtype | None, ord: float, group: str, dim: int, count: int = 1
) -> Tensor:
    kept = *shard.shape[:dim], *shard.shape[dim + count :]
    return shard.new_empty(kept, dtype=OPERATORS[op].result_dtype(shard.dtype, dtype))


def _cut_dim(placement: Placement) -> int | None:
    return placement.dim if type(placement) is Shard else None


def _reduce(reduction: Reduction, input: DTensor, *args: Any, **kwargs: Any) -> Tensor:
    options = parse_options(reduction, *args, **kwargs)
    dims, shape = reduced_shape(reduction, input.shape, options.dim, options.keepdim, options.ord)
    # A cut leaves each rank a consecutive slice of the row only if it is along the row's slowest dim.
    needs_slices = reduction.result is Result.INDEX or is_ordered(reduction, input.dtype, options)
    cuts = [_cut_dim(placement) for placement in input.placements]
    across = next(
        (axis for axis, cut in enumerate(cuts) if cut in (dims[:1] if needs_slices else dims)), None
    )
    cuts = [None if cut in dims and axis != across else cut for axis, cut in enumerate(cuts)]
    local = local_tensor(input, [Replicate() if cut is None else Shard(cut) for cut in cuts])

    if across is None:
        result = call(reduction, local, options)
    else:
        rows = local.movedim(dims, tuple(range(dims[0], dims[0] + len(dims))))
        group = input.device_mesh.get_group(across).group_name
        result = _across_ranks(rows, reduction.name, options.dtype, options.ord, group, dims[0], len(dims))
        for dim in dims if options.keepdim else ():
            result = result.unsqueeze(dim)
    placements = [
        Replicate()
        if cut is None or cut in dims
        else Shard(cut - sum(dim < cut and not options.keepdim for dim in dims))
        for cut in cuts
    ]
    return dtensor_of(result, input.device_mesh, placements, shape)


def _add(left: Tensor, right: Tensor) -> Tensor:
    distributed = [each for each in (left, right) if isinstance(each, DTensor)]
    mesh = distributed[0].device_mesh
    if distributed[-1].device_mesh != mesh or any(
        each.dim() and not isinstance(each, DTensor) for each in (left, right)
    ):
        raise RuntimeError("redux::add: both inputs must be DTensors on one mesh, unless one is a 0-d tensor")
    shape = add_result(Operand.of(left), Operand.of(right)).shape

    def whole_dim(tensor: Tensor, dim: int | None) -> bool:
        """Whether the tensor has this dim, counted from the end, and is not broadcast along it."""
        return dim is not None and -dim <= tensor.dim() and known(tensor.shape[dim] == shape[dim])

    cuts: list[int | None] = [None] * mesh.ndim
    for tensor in reversed(distributed):
        for axis, cut in enumerate(map(_cut_dim, tensor.placements)):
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


def _handler(name: str, compute: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    def handle(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        out = kwargs.get("out")
        if out is not None and not (
            isinstance(out, DTensor) and any(isinstance(each, DTensor) for each in args)
        ):
            raise RuntimeError(f"redux::{name}: out must be a DTensor if, and only if, an input is")
        result = compute(*args, **{key: value for key, value in kwargs.items() if key != "out"})
        if out is None:
            return result
        check_out(name, Operand.of(out), result.shape, result.dtype, result.device)
        out.copy_(result)
        return None

    return handle


def _register(name: str, compute: Callable[..., Tensor]) -> None:
    packet = getattr(torch.ops.redux, name)
    handle_dtensors([packet.default, packet.out], _handler(name, compute))


try:
    _register("add", _add)
    for _reduction in OPERATORS.values():
        _register(_reduction.name, partial(_reduce, _reduction))
except TorchLacksError as error:  # Raising would break the import of DTensor itself.
    warnings.warn(str(error), RuntimeWarning, stacklevel=1)
