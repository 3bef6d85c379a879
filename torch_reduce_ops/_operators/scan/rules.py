"""The rules of `cumsum`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._core.dtypes import FLOATS, HALVES, INTEGERS, check_dtype
from torch_reduce_ops._core.lines import Lines
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.torch_private.dtensor import flipped
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call, Operator, Planner, kernels_in

from ..along_lines import AlongLines, plan_along_lines
from ..reductions import REDUCTIONS, Options


class Cumsum(Operator):
    name = "cumsum"
    parameters = "Tensor self, int dim, *, ScalarType? dtype=None"
    kernels: Mapping[str, Planner] = kernels_in(__package__, ("triton", "cpu", "reference"))
    takes_out = differentiable = True
    autocast_devices = ("cuda",)

    def _dim(self, rank: int, dim: int) -> int:
        return (*wrap_dims(self.name, rank, [dim]), 0)[0]

    def results(self, call: Call) -> Sequence[Operand]:
        shape, _, source, device, _ = call.input[:5]
        check_dtype(self.name, source, REDUCTIONS["sum"].takes)
        dtype = REDUCTIONS["sum"].result_dtype(source, None) if call.dtype is None else call.dtype
        check_dtype(self.name, dtype, INTEGERS + FLOATS, "a requested result")
        self._dim(len(shape), call.dim)
        return [Operand.contiguous(shape, dtype, device)]

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        def choose_unless_empty(problem: AlongLines) -> Kernel:
            if math.prod(call.input.shape):
                return choose(problem)
            choose(problem._replace(lines=Lines(1, 1, 1, 0, 1, 0)))  # An override is checked all the same.
            return Kernel("none (empty)", lambda *tensors: None)

        options = Options(self._dim(len(call.input.shape), call.dim), dtype=call.dtype)
        return plan_along_lines(REDUCTIONS["sum"], call.input, options, results[0], choose_unless_empty)

    def backward(
        self, call: Call, results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor]:
        return [flipped(self(call._replace(input=flipped(grads[0], call.dim), dtype=None)), call.dim)]

    def jvp(self, call: Call, results: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        return [self(call._replace(input=tangents[0])) if results[0].dtype.is_floating_point else None]

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        batch, dim = call.input, self._dim(call.input.dim() - 1, call.dim) + 1
        return self(call._replace(input=batch[:, None] if batch.dim() == 1 else batch, dim=dim)).view(
            batch.shape
        )

    def autocast(self, call: Call) -> Call:
        narrow = call.dtype is None and call.input.dtype in HALVES
        return call._replace(dtype=torch.float32) if narrow else call


register(Cumsum())
