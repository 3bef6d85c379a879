"""Defines the operator `cumsum`: its checks, its derivatives, and what vmap and autocast do with it.

Its `plan` method lists the copies and the kernel work that a call needs. It sees each tensor as an Operand,
which is a layout with no data.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._core.dtypes import FLOATS, HALVES, INTEGERS, check_dtype
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._core.torch_private.dtensor import flipped
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Operator, TensorT, kernels_in

from ..along_lines import along_lines
from ..reductions import REDUCTIONS, Options

_SUM = REDUCTIONS["sum"]


class CumsumCall(NamedTuple, Generic[TensorT]):
    input: TensorT
    dim: int
    dtype: torch.dtype | None


def _wrap_dim(rank: int, dim: int) -> int:
    """Checks the dim, and counts it from the front. A 0-d tensor is scanned like one of shape (1,)."""
    return wrap_dims("cumsum", max(rank, 1), [dim])[0]


class Cumsum(Operator[CumsumCall[Any]]):
    name = "cumsum"
    parameters = "Tensor self, int dim, *, ScalarType? dtype=None"
    call_type = CumsumCall
    kernels = kernels_in(__package__, ("triton", "cpu", "reference"))
    takes_out = differentiable = True
    autocast_devices = ("cuda",)

    def results(self, call: CumsumCall[Operand]) -> Sequence[Operand]:
        input = call.input
        check_dtype(self.name, input.dtype, _SUM.dtypes)
        dtype = call.dtype or _SUM.result_dtype(input.dtype, None)
        check_dtype(self.name, dtype, INTEGERS + FLOATS, "a requested result")
        _wrap_dim(len(input.shape), call.dim)
        return [Operand.contiguous(input.shape, dtype, input.device)]

    def plan(self, call: CumsumCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        if math.prod(call.input.shape):
            options = Options(_wrap_dim(len(call.input.shape), call.dim), dtype=call.dtype)
            # This views the input as (outer, length, inner), and plans copies if that view needs them.
            with along_lines(planner, _SUM, options, call.input, results[0]) as (problem, input, out):
                planner.solve(problem, input=input, out=out)

    def backward(
        self, call: CumsumCall[Tensor], results: Sequence[Any], grads: Sequence[Any], needed: Collection[str]
    ) -> Mapping[str, Tensor]:
        """An element is part of every prefix from its own on, so its gradient is a scan from the end."""
        suffix_sums = self(CumsumCall(flipped(grads[0], call.dim), call.dim, None))
        return {"input": flipped(suffix_sums, call.dim)}

    def jvp(
        self, call: CumsumCall[Tensor], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor | None]:
        return [self(call._replace(input=tangents["input"])) if results[0].dtype.is_floating_point else None]

    def vmap(self, call: CumsumCall[Tensor], batched: Collection[str], size: int) -> Any:
        batch, dim = call.input, _wrap_dim(call.input.dim() - 1, call.dim) + 1
        lines = batch[:, None] if batch.dim() == 1 else batch  # Samples that are 0-d get a dim to scan.
        return self(call._replace(input=lines, dim=dim)).view(batch.shape)

    def autocast(self, call: CumsumCall[Tensor]) -> CumsumCall[Tensor]:
        widens = call.dtype is None and call.input.dtype in HALVES
        return call._replace(dtype=torch.float32) if widens else call


register(Cumsum())
