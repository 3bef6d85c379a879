"""Defines the private operators `_scatter_`, `_scatter` and `_last_writes`: their checks and plans.

A scatter combines values into a *target* along one dim. An *entry* is one element of the index, and its
*destination* is the position that it names along that dim. Along the other dims, *lines* each have their own
entries, and *slices* share the same ones. `__init__.py` has examples.

Checking and planning see each tensor as an `Operand`, which is its layout without its data.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._core.dtypes import FLOATS, INDEX_DTYPES, check_dtype
from torch_reduce_ops._core.geometry import collapse
from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.operand import Operand, broadcasts_to, check_same_device, same_shape
from torch_reduce_ops._core.overlap import overlaps_itself
from torch_reduce_ops._core.recipe import Combine
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Operator, TensorT, kernels_in

from .problem import Axis, LastWritesProblem, Scatter, ScatterProblem

_KERNELS = kernels_in(__package__, ("triton", "cpu", "reference"))


class ScatterCall(NamedTuple, Generic[TensorT]):
    input: TensorT  # The target.
    index: TensorT  # type: ignore[assignment]  # It hides `tuple.index`.
    values: TensorT
    dim: int
    like: str  # The operator of torch whose shapes the call has: "index_add", "scatter" or "index_put".
    op: str  # "sum", "mean" or "prod".
    include_self: bool  # Whether a destination's old value is one of its terms, or is overwritten.
    scale: float  # Each value is multiplied by this first.


class LastWritesCall(NamedTuple, Generic[TensorT]):
    input: TensorT  # The index.
    dim: int
    size: int  # The number of destinations.


def _wrap_dim(op: str, operand: Operand, dim: int) -> int:
    """Checks the dim, and counts it from the front. A 0-d tensor counts as one of shape (1,)."""
    return wrap_dims(op, max(len(operand.shape), 1), [dim])[0]


def _at_least_1d(operand: Operand) -> Operand:
    return operand if operand.shape else operand._replace(shape=(1,), strides=(0,))


def _entry_shape(call: ScatterCall[Operand], dim: int) -> list[int]:
    """Returns the shape of the values that the call reads. It raises if the three shapes do not suit."""
    target, index, values = map(_at_least_1d, (call.input, call.index, call.values))
    if call.like == "scatter":
        shape = list(index.shape)
        fits = len(target.shape) == len(values.shape) == len(shape) and not any(
            known(size > values.shape[axis]) or (axis != dim and known(size > target.shape[axis]))
            for axis, size in enumerate(shape)
        )
    else:
        shape = list(target.shape)
        shape[dim] = index.shape[0]
        suits = broadcasts_to if call.like == "index_put" else same_shape
        fits = len(index.shape) == 1 and suits(values.shape, shape)
    if not fits:
        shapes = ", ".join(str(list(operand.shape)) for operand in (call.input, call.index, call.values))
        raise RuntimeError(
            f"{call.like}: the shapes of the target, the index and the values do not match: {shapes}"
        )
    return shape


def _collapse(call: ScatterCall[Operand], target: Operand, index: Operand, values: Operand) -> Scatter | None:
    """Merges the dims of these three views into the five axes of a `Scatter`.

    `values` must have the shape that `_entry_shape` returns. The result is None if the lines, or the slices,
    need more than two axes.
    """
    dim, index_strides = _wrap_dim(call.like, call.input, call.dim), index.strides
    if call.like != "scatter":  # The index is 1-d, and repeats along the other dims.
        index_strides = [index.strides[0] if axis == dim else 0 for axis in range(len(values.shape))]
    others = [*map(Axis, values.shape, index_strides, values.strides, target.strides)]
    entries = others.pop(dim)
    others.sort(key=lambda axis: -axis.target_stride)
    lines = [Axis(*axis) for axis in collapse(axis for axis in others if axis.index_stride != 0)]
    slices = [Axis(*axis) for axis in collapse(axis for axis in others if axis.index_stride == 0)]
    if len(lines) > 2 or len(slices) > 2:
        return None
    outer_lines, inner_lines = [Axis()] * (2 - len(lines)) + lines
    outer_slices, inner_slices = [Axis()] * (2 - len(slices)) + slices
    combine = Combine.MULTIPLY if call.op == "prod" else Combine.ADD
    averages, wraps = call.op == "mean", call.like == "index_put"
    arithmetic = target.dtype, index.dtype, combine, averages, call.include_self, wraps, float(call.scale)
    return Scatter(
        *arithmetic, target.shape[dim], outer_lines, inner_lines, entries, outer_slices, inner_slices
    )


def _check_index(index: Tensor, destinations: int, wraps: bool) -> None:
    lowest, highest = map(int, torch.aminmax(index))
    if highest >= destinations or lowest < (-destinations if wraps else 0):
        bad = highest if highest >= destinations else lowest
        raise IndexError(f"index {bad} is out of bounds for a dimension of size {destinations}")


class ScatterInPlace(Operator[ScatterCall[Any]]):
    """Reduces each destination's values, combines their total with the target, and rounds once.

    The values are reduced as `redux.sum` or `redux.prod` would reduce them (docs/order.md). The caller must
    ensure that the target shares no memory with the other tensors.
    """

    name = "_scatter_"
    parameters = (
        "Tensor(a!) self, Tensor index, Tensor values, int dim, "
        "str like, str op, bool include_self, float scale"
    )
    call_type = ScatterCall
    kernels = _KERNELS
    result_names: Sequence[str] = ()

    def results(self, call: ScatterCall[Operand]) -> Sequence[Operand]:
        if call.like not in ("index_add", "scatter", "index_put") or call.op not in ("sum", "mean", "prod"):
            raise ValueError(f"redux::{self.name}: there is no scatter like {call.like} with {call.op}")
        check_same_device(call.like, call.input, call.index, call.values)
        check_dtype(call.like, call.input.dtype, FLOATS)
        check_dtype(call.like, call.values.dtype, (call.input.dtype,), "values")
        check_dtype(call.like, call.index.dtype, INDEX_DTYPES, "an index")
        _entry_shape(call, _wrap_dim(call.like, call.input, call.dim))
        return []

    def plan(self, call: ScatterCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        dim = _wrap_dim(call.like, call.input, call.dim)
        shape = _entry_shape(call, dim)
        target, index, values = map(_at_least_1d, (call.input, call.index, call.values))
        if overlaps_itself(target.shape, target.strides):
            raise RuntimeError(
                f"{call.like}: more than one element of the written-to tensor refers to a single memory "
                "location"
            )
        if not math.prod(shape):
            return
        if not math.prod(target.shape):
            raise IndexError(f"{call.like}: every index is out of bounds for a dimension of size 0")

        # The call uses only these parts of the target and the values.
        written = target.as_strided([*shape[:dim], target.shape[dim], *shape[dim + 1 :]], target.strides)
        values = values.as_strided(shape, values.strides) if call.like == "scatter" else values.expand(shape)

        target, scatter = written, _collapse(call, written, index, values)
        if scatter is None:
            # Contiguous tensors always merge, to the dims before `dim` and those after it.
            target, index, values = map(planner.copy_of, (written, index, values))
            scatter = _collapse(call, target, index, values)
            assert scatter is not None
        problem = ScatterProblem(target.device, scatter, not (target.misalignment or values.misalignment))
        planner.solve(problem, target=target, index=index, values=values)
        if target is not written:
            planner.copy(written, target)

        # A check on the host would wait for a GPU, so Triton's kernel asserts on the device instead.
        if planner.device.type == "cpu" or planner.selector.backend_for(problem) == "reference":
            # Check an expanded index only once, by giving each dim of stride 0 the size 1.
            dims = zip(call.index.shape, call.index.strides, strict=True)
            without_repeats = call.index._replace(shape=tuple(size if stride else 1 for size, stride in dims))
            planner.add_check(_check_index, without_repeats, scatter.destinations, scatter.wraps)


class ScatterToACopy(ScatterInPlace):
    """Scatters into a copy of the target. Compiled graphs need this, since they cannot mutate a tensor."""

    name = "_scatter"
    parameters = ScatterInPlace.parameters.replace("Tensor(a!)", "Tensor")
    result_names = ("out",)

    def results(self, call: ScatterCall[Operand]) -> Sequence[Operand]:
        super().results(call)
        return [Operand.contiguous(call.input.shape, call.input.dtype, call.input.device)]

    def plan(self, call: ScatterCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        planner.copy(results[0], call.input)
        super().plan(call._replace(input=results[0]), [], planner)


class LastWrites(Operator[LastWritesCall[Any]]):
    """Returns, for each entry, the position along `dim` of the last entry with the same destination.

    The index [3, 1, 3] gives [2, 1, 2]. If every entry writes the value at its returned position, the order
    of the writes no longer matters. A negative index counts from `size`. An index that is out of range gets
    an arbitrary valid position, and is left for the write itself to refuse.
    """

    name = "_last_writes"
    parameters = "Tensor self, int dim, SymInt size"
    call_type = LastWritesCall
    kernels = _KERNELS

    def results(self, call: LastWritesCall[Operand]) -> Sequence[Operand]:
        check_dtype(self.name, call.input.dtype, INDEX_DTYPES, "an index")
        _wrap_dim(self.name, call.input, call.dim)
        return [Operand.contiguous(call.input.shape, torch.int64, call.input.device)]

    def plan(self, call: LastWritesCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        index, dim = call.input, _wrap_dim(self.name, call.input, call.dim)
        if not math.prod(index.shape):
            return
        if Lines.of(index, dim) is None:
            index = planner.copy_of(index, torch.int64)
        lines = Lines.of(index, dim)
        assert lines is not None
        problem = LastWritesProblem(index.device, index.dtype, lines, max(call.size, 1))
        planner.solve(problem, index=index, out=results[0])


register(ScatterInPlace())
register(ScatterToACopy())
register(LastWrites())
