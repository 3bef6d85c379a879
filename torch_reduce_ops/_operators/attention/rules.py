"""Defines attention's operator, and the private operator that computes its gradients.

Each is a subclass of `Operator` (`_runtime/rules.py`), which holds its schema, checks, derivatives and `vmap`
rule. Checking and planning see each tensor as an `Operand`, which is its layout without its data.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends.gpu import device_info
from torch_reduce_ops._core.dtypes import HALVES, autocast_to_narrow
from torch_reduce_ops._core.operand import Operand, check_same_device, same_shape
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Operator, kernels_in

from .derivatives import gradients, tangent
from .plan import plan_attention
from .problem import AttentionProblem
from .shapes import NAME, AttentionCall, checked_result, laid_out_as


class _AttentionOperator(Operator[AttentionCall[Any]]):
    """What the forward and the backward operator share."""

    call_type = AttentionCall
    kernels = kernels_in(__package__, ("triton", "cpu", "reference"))

    def plan(self, call: AttentionCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        plan_attention(planner, call, results)

    def why_not(self, backend: str, problem: AttentionProblem) -> str | None:
        """Returns the reason why a backend cannot compute this call, or None if it can."""
        attention, on_gpu = problem.attention, problem.device.type == "cuda"
        if backend == "reference" and on_gpu and attention.element in HALVES:
            return "cannot repeat the tensor cores' arithmetic, which 16-bit attention on a GPU uses"
        if backend == "triton" and attention.element == torch.float64:
            return "has no float64 attention"
        if backend == "triton" and on_gpu and attention.backward and attention.element == torch.float32:
            has_large_heads = max(attention.head_size, attention.value_size) > 128
            if has_large_heads and device_info(problem.device).shared_bytes < 161 << 10:
                return "needs 161 KiB of shared memory for the backward of float32 heads over 128"
        return None


class Forward(_AttentionOperator):
    name = NAME
    parameters = (
        "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, *, bool is_causal=False, "
        "float? scale=None, bool enable_gqa=False"
    )
    differentiable = True
    saved_inputs = ("query", "key", "value", "attn_mask")
    saves_results = True
    autocast_devices = ("cpu", "cuda")

    def results(self, call: AttentionCall[Operand]) -> Sequence[Operand]:
        return [checked_result(call)]

    def backward(
        self,
        call: AttentionCall[Tensor],
        results: Sequence[Any],
        grads: Sequence[Any],
        needed: Collection[str],
    ) -> Mapping[str, Tensor]:
        with torch.autocast(call.query.device.type, enabled=False):
            return gradients(call, results[0], grads[0], needed)

    def jvp(
        self, call: AttentionCall[Tensor], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        with torch.autocast(call.query.device.type, enabled=False):
            return [tangent(call, results[0], tangents)]

    def vmap(self, call: AttentionCall[Tensor], batched: Collection[str], size: int) -> Any:
        """Computes all samples in one call, in which vmap's dim comes before every other leading dim.

        `batched` names the tensors that have vmap's dim, which is their first.
        """
        tensors = self.tensors(call)
        sample_ranks = {name: tensor.dim() - (name in batched) for name, tensor in tensors.items()}
        mask_rank = sample_ranks.pop("attn_mask", 0)
        rank = max(sample_ranks.values())
        if min(sample_ranks.values()) < (3 if call.enable_gqa else 2) or mask_rank > rank:
            return super().vmap(call, batched, size)  # Looping over the samples raises the usual error.
        if "query" not in batched:  # A batched mask alone would not give the result vmap's dim.
            tensors["query"] = call.query.expand(size, *call.query.shape)
        for name in {"query", *batched}:
            while tensors[name].dim() <= rank:
                tensors[name] = tensors[name].unsqueeze(1)
        return self(call._replace(**tensors))

    def autocast(self, call: AttentionCall[Tensor]) -> AttentionCall[Tensor]:
        return self.map_tensors(call, autocast_to_narrow)


class Backward(_AttentionOperator):
    """Computes the gradients of the query, key and value, from the forward `result` and its gradient `grad`.

    Every tensor must have four dims, and only the mask may be broadcast.
    """

    name = "_attention_backward"
    parameters = (
        "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor result, Tensor grad, "
        "bool is_causal, float? scale, bool enable_gqa=True"
    )
    result_names = ("query_grad", "key_grad", "value_grad")

    def results(self, call: AttentionCall[Operand]) -> Sequence[Operand]:
        expected, inputs = checked_result(call), self.tensors(call)
        check_same_device(self.name, *inputs.values())
        # The kernels do not check these sizes, and would read out of bounds if they were wrong.
        if (
            any(len(tensor.shape) != 4 for tensor in inputs.values())
            or not same_shape(call.query.shape[:3], expected.shape[:3])
            or not same_shape(call.key.shape[:3], (expected.shape[0], *call.value.shape[1:3]))
            or not same_shape(call.value.shape[:1], expected.shape[:1])
            or any(inputs[name].dtype != expected.dtype for name in ("result", "grad"))
            or not all(same_shape(inputs[name].shape, expected.shape) for name in ("result", "grad"))
        ):
            raise RuntimeError(f"redux::{self.name}: the arguments do not suit each other")
        return [laid_out_as(tensor, tensor.shape) for tensor in (call.query, call.key, call.value)]

    def vmap(self, call: AttentionCall[Tensor], batched: Collection[str], size: int) -> Any:
        """Makes one call, in which vmap's dim is merged with the batch."""
        merged = {
            name: (tensor if name in batched else tensor.expand(size, *tensor.shape)).flatten(0, 1)
            for name, tensor in self.tensors(call).items()
        }
        return tuple(
            grad.unflatten(0, (size, call.query.shape[-4])) for grad in self(call._replace(**merged))
        )


register(Forward())
register(Backward())
