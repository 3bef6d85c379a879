"""The rules of attention, and of its backward operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.gpu import device_info
from torch_reduce_ops._core.dtypes import HALVES, autocast_to_narrow
from torch_reduce_ops._core.operand import Operand, check_same_device, same_shape
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call, Operator, Planner, kernels_in

from .derivatives import gradients, tangent
from .plan import plan_forward, plan_four_dims
from .problem import AttentionProblem
from .shapes import NAME, checked_result, laid_out_as


class _Attention(Operator):
    kernels: Mapping[str, Planner] = kernels_in(__package__, ("triton", "cpu", "reference"))

    def why_not(self, backend: str, problem: AttentionProblem) -> str | None:
        a, on_gpu = problem.attention, problem.device.type == "cuda"
        if backend == "reference" and on_gpu and a.element in HALVES:
            return "cannot repeat the tensor cores' arithmetic, which 16-bit attention on a GPU uses"
        if backend == "triton" and a.element == torch.float64:
            return "has no float64 attention"
        large = a.backward and a.element == torch.float32 and max(a.head_size, a.value_size) > 128
        if backend == "triton" and on_gpu and large and device_info(problem.device).shared_bytes < 161 << 10:
            return "needs 161 KiB of shared memory for the backward of float32 heads over 128"
        return None


class Forward(_Attention):
    name = NAME
    parameters = (
        "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, *, bool is_causal=False, "
        "float? scale=None, bool enable_gqa=False"
    )
    differentiable = True
    saved_inputs = ("query", "key", "value", "attn_mask")
    saves_results = True
    autocast_devices = ("cpu", "cuda")

    def results(self, call: Call) -> Sequence[Operand]:
        return [checked_result(call)]

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        return plan_forward(call, results[0], choose)

    def backward(
        self, call: Call, results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        with torch.autocast(call.query.device.type, enabled=False):
            return gradients(call, results[0], grads[0], needed)

    def jvp(self, call: Call, results: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        with torch.autocast(call.query.device.type, enabled=False):
            return [tangent(call, tangents)]

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        ranks = [each.dim() - has for each, has in zip(call[:3], batched, strict=False)]
        rank = max(ranks) + 1
        if min(ranks) < 2 + call.enable_gqa or (call[3] is not None and call[3].dim() - batched[3] >= rank):
            return super().vmap(call, batched, size)  # Which raises.
        query, *rest = (
            each[(slice(None), *[None] * (rank - each.dim()))] if has else each
            for each, has in zip(self.inputs(call), batched, strict=True)
        )
        query = query.expand(size, *[1] * (rank - 1 - query.dim()), *query.shape) if not batched[0] else query
        return self(self.with_inputs(call, [query, *rest]))

    def autocast(self, call: Call) -> Call:
        return self.map_inputs(call, autocast_to_narrow)


class Backward(_Attention):
    """Its tensors have four dims, and only the mask is broadcast."""

    name = "_attention_backward"
    parameters = (
        "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor result, Tensor grad, "
        "bool is_causal, float? scale, bool enable_gqa=True"
    )
    result_count = 3

    def results(self, call: Call) -> Sequence[Operand]:
        result, inputs = checked_result(call), self.inputs(call)
        check_same_device(self.name, *inputs)
        # The kernels trust these sizes.
        if (
            any(len(each.shape) != 4 for each in inputs if each)
            or not same_shape(call.query.shape[:3], result.shape[:3])
            or not same_shape(call.key.shape[:3], (result.shape[0], *call.value.shape[1:3]))
            or not same_shape(call.value.shape[:1], result.shape[:1])
            or any(
                each.dtype != result.dtype or not same_shape(each.shape, result.shape) for each in inputs[4:]
            )
        ):
            raise RuntimeError(f"redux::{self.name}: the arguments do not suit each other")
        return [laid_out_as(each, each.shape) for each in call[:3]]

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        return plan_four_dims(call, self.inputs(call), results, choose)

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        inputs = [
            None if each is None else (each if has else each.expand(size, *each.shape)).flatten(0, 1)
            for each, has in zip(self.inputs(call), batched, strict=True)
        ]
        batch = call.query.shape[-4]
        return tuple(each.unflatten(0, (size, batch)) for each in self(self.with_inputs(call, inputs)))


register(Forward())
register(Backward())
