"""Defines the operators `segment_reduce` and `group_reduce`: checks, plans, derivatives, vmap and autocast.

Both are instances of one subclass of `Operator` (`_runtime/rules.py`). Checking and planning see each tensor
as an `Operand`, which is its layout without its data.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._core.dtypes import HALVES, INDEX_DTYPES, check_dtype
from torch_reduce_ops._core.operand import Operand, check_same_device
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Operator, kernels_in

from ..along_lines import along_lines
from ..reductions import AUTOCAST_DEVICES, REDUCTIONS, Options, Reduction, Result
from ..slopes import USE_THE_INPUT, gradient, tangent_of_result
from .call import GroupCall
from .derivatives import OverGroups
from .problem import GroupProblem

# Every reduction but argmax and argmin.
_REDUCTIONS = {name: row for name, row in REDUCTIONS.items() if row.result is not Result.INDEX}


def _check_index(index: Tensor, length: int, groups: int) -> None:
    lowest, highest = map(int, torch.aminmax(index)) if length else (0, -1)
    if lowest < 0 or highest >= groups:
        bad = lowest if lowest < 0 else highest
        raise IndexError(f"redux::group_reduce: index {bad} is out of bounds for {groups} groups")


def _check_offsets(offsets: Tensor, length: int) -> None:
    if (offsets[1:] < offsets[:-1]).any():
        raise RuntimeError("redux::segment_reduce: offsets must not decrease")
    first, last = int(offsets[0]), int(offsets[-1])
    if first < 0 or last > length:
        span = f"offsets from {first} to {last}"
        raise IndexError(f"redux::segment_reduce: {span} are out of bounds for a length of {length}")


class ReduceGroups(Operator[GroupCall[Any]]):
    """Either operator. They differ only in their *grouping*: the tensor `offsets`, or the tensor `index`."""

    call_type = GroupCall
    kernels = kernels_in(__package__, ("triton", "cpu", "reference"))
    differentiable = True
    autocast_devices = ("cpu", "cuda")

    def __init__(self, name: str, grouping_name: str, grouping_parameters: str) -> None:
        self.name, self.grouping_name = name, grouping_name
        self.saved_inputs = "input", grouping_name
        options = "int dim=0, *, ScalarType? dtype=None, float? ord=None"
        self.parameters = f"str op, Tensor self, {grouping_parameters}, {options}"

    def _reduction(self, call: GroupCall[Any]) -> tuple[Reduction, Options]:
        """Checks the call's options, and returns the reduction that it names, with those options."""
        prefix = f"redux::{self.name}"
        if call.op not in _REDUCTIONS:
            raise ValueError(f"{prefix}: op must be one of {', '.join(_REDUCTIONS)}, but got {call.op!r}")
        reduction = _REDUCTIONS[call.op]
        if call.dtype is not None and not reduction.takes_dtype:
            raise TypeError(f"{prefix}: {call.op} takes no dtype")
        if call.ord is not None and not reduction.takes_ord:
            raise TypeError(f"{prefix}: {call.op} takes no ord")
        if not call.input.shape:
            raise IndexError(f"{prefix}: the input has no dim for the groups to lie along")
        (dim,) = wrap_dims(self.name, len(call.input.shape), [call.dim])
        return reduction, Options(dim, dtype=call.dtype, ord=2 if call.ord is None else call.ord)

    def results(self, call: GroupCall[Operand]) -> Sequence[Operand]:
        """Checks the call, and returns the layout of its result."""
        reduction, options = self._reduction(call)
        prefix, name, grouping = f"redux::{self.name}", self.grouping_name, getattr(call, self.grouping_name)
        dtype = reduction.result_dtype(call.input.dtype, options.dtype)
        reduction.steps(options.ord)  # Called only to raise for an `ord` other than 1, 2 and inf.
        check_dtype(self.name, grouping.dtype, INDEX_DTYPES, name)
        check_same_device(self.name, call.input, grouping)
        if len(grouping.shape) != 1:
            raise RuntimeError(f"{prefix}: {name} must have one dim, but has shape {list(grouping.shape)}")
        shape, count, length = list(call.input.shape), grouping.shape[0], call.input.shape[options.dim]
        if call.index is None:
            if known(count < 1):
                raise RuntimeError(f"{prefix}: offsets must not be empty")
        elif known(count != length):
            raise RuntimeError(f"{prefix}: index has {count} elements, but the input has {length}")
        elif known(call.size < 0):
            raise RuntimeError(f"{prefix}: size must not be negative")
        shape[options.dim] = count - 1 if call.index is None else call.size
        return [Operand.contiguous(shape, dtype, call.input.device)]

    def plan(self, call: GroupCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        """Describes the call to a backend, with the input seen as (outer, length, inner).

        Even an empty call goes to a backend, since its offsets or its index must still be checked.
        """
        reduction, options = self._reduction(call)
        length, groups = call.input.shape[options.dim], results[0].shape[options.dim]
        offsets = call.offsets
        if offsets is not None and (offsets.dtype != torch.int64 or not offsets.dense_in([0])):
            offsets = planner.copy_of(offsets, torch.int64)
        with along_lines(planner, reduction, options, call.input, results[0]) as (along, input, out):
            problem = GroupProblem(along.device, along.recipe, along.lines, along.aligned, groups, call.index)
            planner.solve(problem, input=input, offsets=offsets, index=call.index, out=out)

        # A check on the host would wait for a GPU, so Triton's kernel asserts on the device instead.
        if planner.device.type == "cpu" or planner.selector.backend_for(problem) == "reference":
            if call.index is None:
                planner.add_check(_check_offsets, call.offsets, length)
            else:
                planner.add_check(_check_index, call.index, length, groups)

    def saved_for(self, call: GroupCall[Any], needed: Collection[str]) -> Sequence[str]:
        """Returns the names of the inputs to save for the backward pass."""
        return self.saved_inputs if call.op in USE_THE_INPUT else [self.grouping_name]

    def _over_groups(self, call: GroupCall[Tensor], result: Any) -> OverGroups:
        _, options = self._reduction(call)
        return OverGroups(self, call, options, result)

    def backward(
        self, call: GroupCall[Tensor], results: Sequence[Any], grads: Sequence[Any], needed: Collection[str]
    ) -> Mapping[str, Tensor]:
        reduced = self._over_groups(call, results[0])
        return {"input": reduced.zero_outside_groups(gradient(call.op, reduced, grads[0]))}

    def jvp(
        self, call: GroupCall[Tensor], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor | None]:
        if not results[0].dtype.is_floating_point:
            return [None]
        reduced = self._over_groups(call, results[0])
        return [reduced.zero_empty_groups(tangent_of_result(call.op, reduced, tangents["input"]))]

    def vmap(self, call: GroupCall[Tensor], batched: Collection[str], size: int) -> Any:
        """Makes one call if all samples share their groups, and otherwise one call per sample.

        0-d samples are also passed one at a time, so that they raise the usual error.
        """
        if self.grouping_name in batched or call.input.dim() == 1:
            return super().vmap(call, batched, size)
        (dim,) = wrap_dims(self.name, call.input.dim() - 1, [call.dim])
        return self(call._replace(dim=dim + 1))

    def autocast(self, call: GroupCall[Tensor]) -> GroupCall[Tensor]:
        widens = call.input.device.type in AUTOCAST_DEVICES.get(call.op, ()) and call.input.dtype in HALVES
        return call._replace(dtype=torch.float32) if widens and call.dtype is None else call


register(ReduceGroups("segment_reduce", "offsets", "Tensor offsets"))
register(ReduceGroups("group_reduce", "index", "Tensor index, SymInt size"))
