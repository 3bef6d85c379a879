"""Defines `gated_delta_rule`, and the private operator that runs the other passes for its gradients.

Each is a subclass of `Operator` (`_runtime/rules.py`). Checking and planning see each tensor as an `Operand`,
which is its layout without its data. problem.py describes the passes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import CallT, Operator, TensorT, kernels_in

from . import cuda, derivatives
from .problem import TENSORS, Pass, Recurrence
from .shapes import NAME, DeltaRuleCall, check_offsets, checked_state_shape, state_shape


class PassCall(NamedTuple, Generic[TensorT]):
    """The inputs of a `Recurrence`. `g` has all the states' heads. It and `beta` may lack their last dim."""

    query: TensorT | None
    key: TensorT
    probe: TensorT | None
    value: TensorT
    g: TensorT
    beta: TensorT | None
    grad: TensorT | None
    initial_state: TensorT | None
    cu_seqlens: TensorT | None
    which: int
    decays_rows: bool
    scale: float


def _for_each_column(operand: Operand, columns: int) -> Operand:
    """Returns a view in which a head's single number is repeated for every column."""
    if len(operand.shape) == 4:
        return operand
    return operand.as_strided((*operand.shape, columns), (*operand.strides, 0))


def _plan(
    planner: Planner, call: PassCall[Operand], out: Operand | None, probed: Operand | None, state: Operand
) -> None:
    offsets, columns = call.cu_seqlens, state.shape[3]
    if offsets:
        # A token outside every sequence gets zeros.
        for result in filter(None, (out, probed)):
            planner.fill(result, 0)
        if offsets.device.type == "cpu":
            planner.add_check(partial(check_offsets, call.key.shape[1]), offsets)
        if offsets.dtype != torch.int64 or not offsets.dense_in([0]):
            offsets = planner.copy_of(offsets, torch.int64)
    if math.prod(state.shape) == 0:
        return
    g, beta = _for_each_column(call.g, columns), call.beta and _for_each_column(call.beta, columns)
    tensors = call.query, call.key, call.probe, call.value, g, beta, call.grad, out, probed
    buffers = dict(zip(TENSORS, (*tensors, call.initial_state, state, offsets), strict=True))
    named: Any = {name: view and view._replace(buffer=name, offset_bytes=0) for name, view in buffers.items()}
    problem = Recurrence(**named, which=Pass(call.which), decays_rows=call.decays_rows, scale=call.scale)
    planner.solve(problem, **buffers)


class _RecurrenceOperator(Operator[CallT]):
    kernels = kernels_in(__package__, ("cuda", "triton", "cpu", "reference"))
    differentiable = True

    def why_not(self, backend: str, problem: Recurrence) -> str | None:
        if backend == "cuda" and problem.key.shape[3] > cuda.MOST_ROWS:
            return f"holds at most {cuda.MOST_ROWS} channels of a head in its registers"
        return None

    def jvp(self, call: CallT, results: Sequence[Any], tangents: Mapping[str, Tensor]) -> Sequence[Tensor]:
        raise NotImplementedError(f"redux::{NAME} has no forward-mode derivative")


class GatedDeltaRule(_RecurrenceOperator[DeltaRuleCall[Any]]):
    name = NAME
    parameters = (
        "Tensor query, Tensor key, Tensor value, Tensor g, Tensor? beta=None, float? scale=None, "
        "Tensor? initial_state=None, Tensor? cu_seqlens=None"
    )
    call_type = DeltaRuleCall
    result_names = "out", "final_state"
    saved_inputs = "query", "key", "value", "g", "beta", "initial_state", "cu_seqlens"

    def results(self, call: DeltaRuleCall[Operand]) -> Sequence[Operand]:
        shape, value = checked_state_shape(call), call.value
        return Operand.contiguous(value.shape, value.dtype, value.device), Operand.contiguous(
            shape, torch.float32, value.device
        )

    def plan(self, call: DeltaRuleCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        query, key, value, g, beta, scale, initial_state, offsets = call
        which, decays_rows = Pass.DELTA if beta else Pass.PLAIN, len(g.shape) == 4
        scale = key.shape[3] ** -0.5 if scale is None else scale
        inputs = query, key, None, value, g, beta, None, initial_state, offsets
        _plan(planner, PassCall(*inputs, which, decays_rows, scale), results[0], None, results[1])

    def backward(
        self, call: DeltaRuleCall[Any], results: Sequence[Any], grads: Sequence[Any], needed: Collection[str]
    ) -> Mapping[str, Tensor | None]:
        return derivatives.gradients(call, grads[0], grads[1], needed)

    def vmap(self, call: DeltaRuleCall[Tensor], batched: Collection[str], size: int) -> Any:
        """Joins vmap's dim with the batch. Packed sequences take one call per sample."""
        samples = self.tensors(call)
        if call.cu_seqlens is not None or any(tensor.dim() < 3 for tensor in samples.values()):
            return super().vmap(call, batched, size)
        stacks = {
            name: tensor if name in batched else tensor.expand(size, *tensor.shape)
            for name, tensor in samples.items()
        }
        joined: Any = {name: stack.flatten(0, 1) for name, stack in stacks.items()}
        return tuple(
            result.unflatten(0, stacks["query"].shape[:2]) for result in self(call._replace(**joined))
        )


class OtherPass(_RecurrenceOperator[PassCall[Any]]):
    """Runs any pass, with float32 results. A result that the pass does not write is empty."""

    name = "_recurrence"
    parameters = (
        "Tensor? query, Tensor key, Tensor? probe, Tensor value, Tensor g, Tensor? beta, Tensor? grad, "
        "Tensor? initial_state, Tensor? cu_seqlens, int which, bool decays_rows, float scale"
    )
    call_type = PassCall
    result_names = "out", "probed", "final_state"

    def results(self, call: PassCall[Operand]) -> Sequence[Operand]:
        (batch, tokens, heads), rows, columns = call.g.shape[:3], call.key.shape[3], call.value.shape[3]
        is_written = call.which != Pass.PROBE_BACK, call.which not in (Pass.DELTA, Pass.PLAIN)
        shapes = (
            *((batch, tokens, heads, columns) if written else (0,) for written in is_written),
            state_shape(batch, call.cu_seqlens, heads, rows, columns),
        )
        return [Operand.contiguous(shape, torch.float32, call.key.device) for shape in shapes]

    def plan(self, call: PassCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        out, probed = (result if len(result.shape) == 4 else None for result in results[:2])
        _plan(planner, call, out, probed, results[2])

    def backward(
        self, call: PassCall[Any], results: Sequence[Any], grads: Sequence[Any], needed: Collection[str]
    ) -> Mapping[str, Tensor]:
        raise NotImplementedError(f"redux::{NAME} has no second derivative")


register(GatedDeltaRule())
register(OtherPass())
