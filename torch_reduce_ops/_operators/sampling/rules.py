"""Defines the operator `sample`: its checks, and the copies that a call needs before its kernel.

Both see each tensor as an Operand, which is a layout with no data.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dtypes import FLOATS, check_dtype
from torch_reduce_ops._core.geometry import collapse
from torch_reduce_ops._core.operand import Operand, check_same_device, same_shape
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Operator, TensorT, kernels_in

from .problem import SampleProblem

_MOST_WIDTH = 1 << 30  # The kernels count a row's logits in 32 bits.
_MOST_TEMPERATURE = 1e30  # The scaled noise stays finite in float32.


class SampleCall(NamedTuple, Generic[TensorT]):
    logits: TensorT
    seeds: TensorT
    positions: TensorT
    temperature: float


def _as_rows(planner: Planner, tensor: Operand, row_dims: int) -> tuple[Operand, int]:
    """Returns the tensor, or a copy, and the one stride that steps through its first `row_dims` dims."""
    dims = collapse(zip(tensor.shape[:row_dims], tensor.strides[:row_dims], strict=True))
    if len(dims) > 1:
        return planner.copy_of(tensor), math.prod(tensor.shape[row_dims:])
    return tensor, dims[0][1] if dims else 0


class Sample(Operator[SampleCall[Any]]):
    name = "sample"
    parameters = "Tensor logits, Tensor seeds, Tensor positions, *, float temperature=1."
    call_type = SampleCall
    kernels = kernels_in(__package__, ("triton", "cpu", "reference"))

    def results(self, call: SampleCall[Operand]) -> Sequence[Operand]:
        logits = call.logits
        check_dtype(self.name, logits.dtype, FLOATS)
        check_same_device(self.name, logits, call.seeds, call.positions)
        if not logits.shape or known(logits.shape[-1] == 0) or known(logits.shape[-1] > _MOST_WIDTH):
            raise RuntimeError(
                f"redux::sample: a row needs 1 to 2^30 logits, but logits has shape {list(logits.shape)}"
            )
        for name, counters in ("seeds", call.seeds), ("positions", call.positions):
            if counters.dtype != torch.int64:
                raise TypeError(f"redux::sample: {name} must be int64, but got {counters.dtype}")
            if not same_shape(counters.shape, logits.shape[:-1]):
                raise RuntimeError(
                    f"redux::sample: {name} needs one entry for each row of logits, which is the shape "
                    f"{list(logits.shape[:-1])}, but has {list(counters.shape)}"
                )
        if not 0 <= call.temperature <= _MOST_TEMPERATURE:
            raise ValueError(f"redux::sample: temperature must be from 0 to 1e30, but got {call.temperature}")
        return [Operand.contiguous(logits.shape[:-1], torch.int64, logits.device)]

    def plan(self, call: SampleCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        logits, (*row_shape, width) = call.logits, call.logits.shape
        if not (rows := math.prod(row_shape)):
            return
        element = torch.float32 if logits.dtype == torch.float64 else logits.dtype
        if element != logits.dtype or (width > 1 and logits.strides[-1] != 1):
            logits = planner.copy_of(logits, element)
        logits, row_stride = _as_rows(planner, logits, len(row_shape))
        seeds, seed_stride = _as_rows(planner, call.seeds, len(row_shape))
        positions, position_stride = _as_rows(planner, call.positions, len(row_shape))
        problem = SampleProblem(
            logits.device, element, rows, width, row_stride, seed_stride, position_stride, call.temperature
        )
        planner.solve(problem, logits=logits, seeds=seeds, positions=positions, out=results[0])

    def vmap(self, call: SampleCall[Tensor], batched: Collection[str], size: int) -> Any:
        shared = {name: tensor for name, tensor in self.tensors(call).items() if name not in batched}
        return self(
            call._replace(**{name: shared[name].expand(size, *shared[name].shape) for name in shared})
        )


register(Sample())
