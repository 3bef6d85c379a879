"""The rules of `segment_reduce` and `group_reduce`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._core.dtypes import HALVES, check_dtype
from torch_reduce_ops._core.operand import Operand, check_same_device
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call, Operator, Planner, kernels_in

from ..along_lines import AlongLines, plan_along_lines
from ..reductions import AUTOCAST_DEVICES, REDUCTIONS, Options, Reduction, Result
from ..slopes import USE_THE_INPUT, gradient, tangent_of_result
from .derivatives import OverGroups
from .problem import GroupProblem, check_groups

_TAKEN = {name: each for name, each in REDUCTIONS.items() if each.result is not Result.INDEX}


class Groups(Operator):
    kernels: Mapping[str, Planner] = kernels_in(__package__, ("triton", "cpu", "reference"))
    differentiable = True
    autocast_devices = ("cpu", "cuda")

    def __init__(self, by_index: bool) -> None:
        self.by_index, self.name = by_index, "group_reduce" if by_index else "segment_reduce"
        self.saved_inputs = "input", "index" if by_index else "offsets"
        groups = "Tensor index, SymInt size" if by_index else "Tensor offsets"
        self.parameters = (
            f"str op, Tensor self, {groups}, int dim=0, *, ScalarType? dtype=None, float? ord=None"
        )

    def _reduction(self, call: Call) -> tuple[Reduction, Options]:
        if call.op not in _TAKEN:
            raise ValueError(
                f"redux::{self.name}: op must be one of {', '.join(_TAKEN)}, but got {call.op!r}"
            )
        reduction = _TAKEN[call.op]
        for option, is_taken in (("dtype", reduction.takes_dtype), ("ord", reduction.takes_ord)):
            if getattr(call, option) is not None and not is_taken:
                raise TypeError(f"redux::{self.name}: {call.op} takes no {option}")
        if not call.input.shape:
            raise IndexError(f"redux::{self.name}: the input has no dim for the groups to lie along")
        (dim,) = wrap_dims(self.name, len(call.input.shape), [call.dim])
        return reduction, Options(dim, dtype=call.dtype, ord=2 if call.ord is None else call.ord)

    def results(self, call: Call) -> Sequence[Operand]:
        (reduction, options), (input, given) = self._reduction(call), self.inputs(call)
        op, name, shape = f"redux::{self.name}", self.saved_inputs[1], list(input.shape)
        dtype = reduction.result_dtype(input.dtype, options.dtype)
        reduction.steps(options.ord)
        check_dtype(self.name, given.dtype, (torch.int32, torch.int64), name)
        check_same_device(self.name, input, given)
        if len(given.shape) != 1:
            raise RuntimeError(f"{op}: {name} must have one dim, but has shape {list(given.shape)}")
        if self.by_index and known(given.shape[0] != shape[options.dim]):
            raise RuntimeError(
                f"{op}: index has {given.shape[0]} elements, but the input has {shape[options.dim]}"
            )
        shape[options.dim] = call.size if self.by_index else given.shape[0] - 1
        if known(shape[options.dim] < 0):
            raise RuntimeError(
                f"{op}: {'size must not be negative' if self.by_index else 'offsets must not be empty'}"
            )
        return [Operand.contiguous(shape, dtype, input.device)]

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        reduction, options = self._reduction(call)
        rest = results[0].shape[options.dim], self.by_index

        def checked(along: AlongLines) -> Kernel:
            kernel = choose(problem := GroupProblem(*along, *rest))

            def run(input: Tensor, given: Tensor, out: Tensor) -> None:
                check_groups(problem, given)
                kernel.run(input, given, out)

            return Kernel(kernel.name, run) if along.device.type == "cpu" else kernel

        return plan_along_lines(reduction, call.input, options, results[0], checked)

    def saved_for(self, call: Call, needed: Sequence[bool]) -> Sequence[str]:
        return self.saved_inputs[call.op not in USE_THE_INPUT :]

    def _reduced(self, call: Call, result: Any) -> OverGroups:
        return OverGroups(self, call, self._reduction(call)[1], result)

    def backward(
        self, call: Call, results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        reduced = self._reduced(call, results[0])
        return reduced.inside(gradient(call.op, reduced, grads[0])), None

    def jvp(self, call: Call, results: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        if not results[0].dtype.is_floating_point:
            return [None]
        reduced = self._reduced(call, results[0])
        return [reduced.unless_empty(tangent_of_result(call.op, reduced, tangents[0]))]

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        if batched[1] or call.input.dim() == 1:
            return super().vmap(call, batched, size)
        return self(call._replace(dim=wrap_dims(self.name, call.input.dim() - 1, [call.dim])[0] + 1))

    def autocast(self, call: Call) -> Call:
        widens = call.input.device.type in AUTOCAST_DEVICES.get(call.op, ()) and call.input.dtype in HALVES
        return call._replace(dtype=torch.float32) if widens and call.dtype is None else call


register(Groups(by_index=False))
register(Groups(by_index=True))
