"""The rules of `add`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_reduce_ops._backends import NAMES, Kernel
from torch_reduce_ops._core.dtypes import converted
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call, Operator, Planner, kernels_in

from ..broadcasting import sum_to_shape
from .plan import plan_add
from .problem import AddProblem
from .shapes import add_dtype, add_result

_WORTH_A_COMPILE_BYTES = 8 << 20


class Add(Operator):
    name = "add"
    parameters = "Tensor self, Tensor other"
    kernels = kernels_in(__package__, NAMES)
    takes_out = elementwise = differentiable = True

    def results(self, call: Call) -> Sequence[Operand]:
        return [add_result(*call)]

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        return plan_add(call.input, call.other, results[0], choose)

    def ranking(self, problem: AddProblem) -> Sequence[str]:
        g = problem.geometry
        # The JIT kernels transpose whole vectors, which is a tenth faster.
        if g.transposed and g.count * problem.dtype.itemsize >= _WORTH_A_COMPILE_BYTES:
            return "cute", "triton", "cuda"
        return super().ranking(problem)

    def backward(
        self, call: Call, results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        return [
            sum_to_shape(grads[0], each.shape) if wanted else None
            for each, wanted in zip(call, needed, strict=True)
        ]

    def jvp(self, call: Call, results: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        shape, dtype, device = results[0]
        given = [converted(each, dtype).to(device) for each in tangents if each is not None]
        return [(self(given) if len(given) == 2 else given[0]).expand(shape).clone()]

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        inputs = list(zip(call, batched, strict=True))
        samples = [Operand(each.shape[has:], (), each.dtype, each.device) for each, has in inputs]
        # A batch of 0-d tensors must promote as each of them would.
        dtype, rank = add_dtype(*samples), max(len(each.shape) for each in samples)
        lined_up = [
            each[(slice(None), *[None] * (rank + 1 - each.dim()))] if has else each for each, has in inputs
        ]
        return self([converted(each, dtype) for each in lined_up])


register(Add())
