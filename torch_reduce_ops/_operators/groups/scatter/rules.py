"""The rules of `_scatter_`, `_scatter` and `_last_writes`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._core.dtypes import FLOATS, check_dtype
from torch_reduce_ops._core.geometry import collapse
from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.operand import Operand, broadcasts_to, check_same_device, same_shape
from torch_reduce_ops._core.overlap import overlaps_itself
from torch_reduce_ops._core.recipe import Combine
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call, Operator, Planner, kernels_in

from .problem import Axis, LastWritesProblem, Scatter, ScatterProblem, check_index

_INDEX_DTYPES = torch.int32, torch.int64
_KERNELS = kernels_in(__package__, ("triton", "cpu", "reference"))
_EMPTY = Kernel("none (empty)", lambda *tensors: None)


def _with_a_dim(operand: Operand) -> Operand:
    return operand if operand.shape else operand._replace(shape=(1,), strides=(0,))


def _entry_shape(call: Call, dim: int) -> list[int]:
    """That of the values which the call reads. It raises unless the three shapes suit each other."""
    target, index, values = map(_with_a_dim, (call.input, call.index, call.values))
    if call.like == "scatter":
        shape = list(index.shape)
        fits = len(target.shape) == len(values.shape) == len(shape) and not any(
            known(size > values.shape[at]) or (at != dim and known(size > target.shape[at]))
            for at, size in enumerate(shape)
        )
    else:
        shape = [index.shape[0] if at == dim else size for at, size in enumerate(target.shape)]
        suits = broadcasts_to if call.like == "index_put" else same_shape
        fits = len(index.shape) == 1 and suits(values.shape, shape)
    if not fits:
        given = ", ".join(str(list(each.shape)) for each in (call.input, call.index, call.values))
        raise RuntimeError(
            f"{call.like}: the shapes of the target, the index and the values do not match: {given}"
        )
    return shape


def _scatter_of(call: Call, dim: int, shape: Sequence[int]) -> Scatter | None:
    """None if the dims do not merge into two of each sort."""
    target, index, values = map(_with_a_dim, (call.input, call.index, call.values))
    if call.like == "scatter":
        index_strides, values_strides = index.strides, values.strides
    else:
        index_strides = [index.strides[0] * (at == dim) for at in range(len(shape))]
        values_strides = values.strides_as(shape)
    others = [*map(Axis, shape, index_strides, values_strides, target.strides)]
    entries = others.pop(dim)
    others.sort(key=lambda each: -each.target_stride)
    axes: list[Axis] = []
    for shares_index in (False, True):
        merged = collapse(each for each in others if (each.index_stride == 0) == shares_index)
        if len(merged) > 2:
            return None
        axes += [Axis()] * (2 - len(merged)) + [Axis(*each) for each in merged]
    combine = Combine.MULTIPLY if call.op == "prod" else Combine.ADD
    options = call.op == "mean", call.include_self, call.like == "index_put", float(call.scale)
    return Scatter(target.dtype, index.dtype, combine, *options, target.shape[dim], entries, *axes)


class ScatterInPlace(Operator):
    """Reduces the values of each place in the fixed order, combines that with what the place holds, and
    rounds once. `like` names the operator of torch whose shapes it takes: `index_add`, `scatter` or
    `index_put`. The caller sees to it that the target shares no memory with the other tensors.
    """

    name = "_scatter_"
    parameters = (
        "Tensor(a!) self, Tensor index, Tensor values, int dim, "
        "str like, str op, bool include_self, float scale"
    )
    kernels: Mapping[str, Planner] = _KERNELS
    result_count = 0

    def _dim(self, call: Call) -> int:
        return (*wrap_dims(call.like, len(call.input.shape), [call.dim]), 0)[0]

    def results(self, call: Call) -> Sequence[Operand]:
        if call.like not in ("index_add", "scatter", "index_put") or call.op not in ("sum", "mean", "prod"):
            raise ValueError(f"redux::{self.name}: there is no scatter like {call.like} with {call.op}")
        check_same_device(call.like, *self.inputs(call))
        check_dtype(call.like, call.input.dtype, FLOATS)
        check_dtype(call.like, call.values.dtype, (call.input.dtype,), "values")
        check_dtype(call.like, call.index.dtype, _INDEX_DTYPES, "an index")
        _entry_shape(call, self._dim(call))
        return []

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        target, dim = call.input, self._dim(call)
        shape = _entry_shape(call, dim)
        if overlaps_itself(target.shape, target.strides):
            raise RuntimeError(
                f"{call.like}: more than one element of the written-to tensor refers to a single memory "
                "location"
            )
        if not math.prod(shape):
            return _EMPTY
        if not math.prod(target.shape):
            raise IndexError(f"{call.like}: every index is out of bounds for a dimension of size 0")
        scatter = _scatter_of(call, dim, shape)
        if scatter is None:
            return self._plan_with_copies(call, dim, shape, choose)
        kernel = choose(
            ScatterProblem(target.device, scatter, not (target.misalignment or call.values.misalignment))
        )
        if target.device.type != "cpu":
            return kernel

        # A native kernel refuses such an index too. The shortcut then leaves the call to this, for the error.
        def check_and_run(target: Tensor, index: Tensor, values: Tensor) -> None:
            check_index(scatter, index)
            kernel.run(target, index, values)

        return kernel._replace(run=check_and_run)

    def _plan_with_copies(self, call: Call, dim: int, shape: Sequence[int], choose: Planner) -> Kernel:
        """Contiguous tensors of one shape always merge, to the dims before `dim` and those after it."""
        reached = [call.input.shape[dim] if at == dim else size for at, size in enumerate(shape)]
        shapes = reached, shape if call.like == "scatter" else call.index.shape, shape
        copies = [
            Operand.contiguous(size, *each[2:4]) for size, each in zip(shapes, self.inputs(call), strict=True)
        ]
        kernel = ScatterInPlace.plan(self, self.with_inputs(call, copies), [], choose)

        def run(target: Tensor, index: Tensor, values: Tensor) -> None:
            part = target.detach()[tuple(map(slice, reached))]
            values = values[tuple(map(slice, shape))] if call.like == "scatter" else values.expand(shape)
            kernel.run(copy := part.contiguous(), index.contiguous(), values.detach().contiguous())
            part.copy_(copy)

        return Kernel(f"{kernel.name}, with copied operands", run)


class ScatterToACopy(ScatterInPlace):
    """For compiled graphs, which hold no operator that changes a tensor."""

    name = "_scatter"
    parameters = ScatterInPlace.parameters.replace("Tensor(a!)", "Tensor")
    result_count = 1

    def results(self, call: Call) -> Sequence[Operand]:
        super().results(call)
        return [Operand.contiguous(call.input.shape, call.input.dtype, call.input.device)]

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        kernel = super().plan(call._replace(input=results[0]), [], choose)
        return Kernel(
            kernel.name, lambda held, index, values, out: kernel.run(out.copy_(held.detach()), index, values)
        )


class LastWrites(Operator):
    """For each entry, the position along `dim` of the last entry that names the same place.

    If every entry writes that one's value, the order of the writes no longer matters. A negative index
    counts from `size`. One that is out of range gets some position, and is left for the write to refuse.
    """

    name = "_last_writes"
    parameters = "Tensor self, int dim, SymInt size"
    kernels: Mapping[str, Planner] = _KERNELS

    def results(self, call: Call) -> Sequence[Operand]:
        check_dtype(self.name, call.input.dtype, _INDEX_DTYPES, "an index")
        wrap_dims(self.name, len(call.input.shape), [call.dim])
        return [Operand.contiguous(call.input.shape, torch.int64, call.input.device)]

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        index, dim = call.input, (*wrap_dims(self.name, len(call.input.shape), [call.dim]), 0)[0]
        if not math.prod(index.shape):
            return _EMPTY
        if lines := Lines.of(index, dim):
            return choose(LastWritesProblem(index.device, index.dtype, lines, max(call.size, 1)))
        kernel = self.plan(call._replace(input=results[0]), results, choose)
        return Kernel(kernel.name, lambda index, out: kernel.run(out.new_empty(out.shape).copy_(index), out))


register(ScatterInPlace())
register(ScatterToACopy())
register(LastWrites())
