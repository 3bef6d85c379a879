"""Defines the operator `add` by its *rules*: its schema, checks, planning, derivatives and `vmap` behaviour.

Each rule is a member of `Operator`, and is documented in `_runtime/rules.py`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic

from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dtypes import converted
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import DEFAULT_RANKING, Operator, TensorT, kernels_in

from ..broadcasting import sum_to_shape
from .plan import plan_add
from .problem import AddProblem
from .shapes import add_dtype, add_result

_WORTH_A_COMPILE_BYTES = 8 << 20


class AddCall(NamedTuple, Generic[TensorT]):
    input: TensorT
    other: TensorT


class Add(Operator[AddCall[Any]]):
    name = "add"
    parameters = "Tensor self, Tensor other"
    call_type = AddCall
    kernels = kernels_in(__package__, ("cuda", "triton", "cute", "cpu", "reference"))
    takes_out = elementwise = differentiable = True

    def results(self, call: AddCall[Operand]) -> Sequence[Operand]:
        return [add_result(call.input, call.other)]

    def plan(self, call: AddCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        plan_add(planner, call.input, call.other, results[0])

    def ranking(self, problem: AddProblem) -> Sequence[str]:
        """Returns the GPU backends in order of preference."""
        # CuTe and Triton transpose whole vectors, which is a tenth faster than `cuda`. They compile on first
        # use, which only a large add is worth.
        is_large = problem.geometry.count * problem.dtype.itemsize >= _WORTH_A_COMPILE_BYTES
        return ("cute", "triton", "cuda") if is_large and problem.geometry.transposed else DEFAULT_RANKING

    def backward(
        self, call: AddCall[Tensor], results: Sequence[Any], grads: Sequence[Any], needed: Collection[str]
    ) -> Mapping[str, Tensor]:
        return {name: sum_to_shape(grads[0], getattr(call, name).shape) for name in needed}

    def jvp(
        self, call: AddCall[Tensor], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        (result,) = results
        terms = [converted(tangent, result.dtype).to(result.device) for tangent in tangents.values()]
        total = self(AddCall(*terms)) if len(terms) == 2 else terms[0]
        return [total.expand(result.shape).clone()]

    def vmap(self, call: AddCall[Tensor], batched: Collection[str], size: int) -> Any:
        """Makes one call, with the batch dims lined up in front of all others."""
        tensors = self.tensors(call)
        samples = [
            Operand(tensor.shape[1:] if name in batched else tensor.shape, (), tensor.dtype, tensor.device)
            for name, tensor in tensors.items()
        ]
        # The dtype comes from the samples, since a batch of 0-d tensors must promote as each of them would.
        dtype, rank = add_dtype(*samples), max(len(sample.shape) for sample in samples)
        for name in batched:
            while tensors[name].dim() <= rank:
                tensors[name] = tensors[name].unsqueeze(1)
        return self(AddCall(**{name: converted(tensor, dtype) for name, tensor in tensors.items()}))


register(Add())
