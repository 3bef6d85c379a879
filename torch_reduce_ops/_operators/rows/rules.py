"""The rules that the row operators share, and those of their one backward operator."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._core.dtypes import BOOL, FLOATS, HALVES, INTEGERS, check_dtype, widened, widens
from torch_reduce_ops._core.operand import Operand, check_same_device
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import Call, Operator, Planner, kernels_in

from .composed import cuda_has_a_kernel, or_composed
from .plan import RowCall, plan_rows
from .problem import NORMS, PARAMETERS, SOFTMAXES, Formula, RowsProblem


class RowOperator(Operator):
    kernels: Mapping[str, Planner] = {
        backend: or_composed(backend, fused)
        for backend, fused in kernels_in(__package__, ("cuda", "triton", "cpu", "reference")).items()
    }
    differentiable = True
    saved_inputs: tuple[str, ...] = ("input",)

    def __init__(self, formula: Formula) -> None:
        self.formula, self.name = formula, formula.name.lower()

    def row_call(self, call: Call) -> RowCall:
        raise NotImplementedError

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        inputs = {call._fields[at]: call[at] for at in self.input_places}
        return plan_rows(self.row_call(call), inputs, {"out": results[0]}, choose)

    def ranking(self, problem: RowsProblem) -> Sequence[str]:
        return ("cuda", "triton") if cuda_has_a_kernel(problem.rows) else ("triton", "cuda")

    def autocast(self, call: Call) -> Call:
        """Asks for a float32 result, which copies nothing. An operator with no `dtype` overrides this."""
        return (
            call._replace(dtype=torch.float32) if call.dtype is None and call.input.dtype in HALVES else call
        )


def element_dtype(op: str, source: torch.dtype, dtype: torch.dtype | None) -> torch.dtype:
    """What a kernel reads. It widens a 16-bit float to float32 itself; other conversions come first."""
    check_dtype(op, source, FLOATS if dtype is None else BOOL + INTEGERS + FLOATS)
    if dtype is not None:
        check_dtype(op, dtype, FLOATS, "a requested result")
    return source if dtype is None or (dtype == torch.float32 and widens(source, dtype)) else dtype


def shifted_dims(op: str, batch: Tensor, given: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Under vmap: a sample's dims as the batch's. A 0-d sample becomes a row of one."""
    dims = wrap_dims(op, batch.dim() - 1, given)
    return (batch, [dim + 1 for dim in dims]) if dims else (batch.unsqueeze(-1), [batch.dim()])


class RowBackward(RowOperator):
    parameters = (
        "Tensor self, Tensor? grad, Tensor? row_grad, Tensor? weight, Tensor? target, str formula, "
        "int[] dims, ScalarType element, float option, int ignore_index, ScalarType dtype, "
        "bool for_parameters"
    )
    result_count = 2
    differentiable = False

    def __init__(self) -> None:
        self.name = "_row_backward"

    def results(self, call: Call) -> Sequence[Operand]:
        shape, device, formula = call.input.shape, call.input.device, Formula[call.formula]
        dims = wrap_dims(self.name, len(shape), call.dims)
        count = math.prod([size for dim, size in enumerate(shape) if dim not in dims])
        length = math.prod([shape[dim] for dim in dims])
        per_row = formula not in SOFTMAXES + NORMS
        # The kernels trust these sizes.
        wanted = [(call.row_grad, count) if per_row else (call.grad, count * length)]
        wanted += [(call.target, count)] * (formula is Formula.CROSS_ENTROPY)
        is_group_norm = formula is Formula.GROUP_NORM
        parameter_size = math.prod(shape[-3:-1]) if is_group_norm else length
        wanted += [(call.weight, parameter_size)] * bool(call.weight)
        narrows = formula in SOFTMAXES and call.element == torch.float32 and widens(call.dtype, call.element)
        if (
            any(not each or known(math.prod(each.shape) != size) for each, size in wanted)
            or not (narrows or call.dtype == call.element)
            or (call.for_parameters and formula not in NORMS)
            or (is_group_norm and (len(shape) < 3 or dims != (len(shape) - 2, len(shape) - 1)))
        ):
            raise RuntimeError(f"redux::{self.name}: the arguments do not suit {call.formula}")
        check_dtype(self.name, call.element, FLOATS)
        check_same_device(self.name, *self.inputs(call))
        parameters = [PARAMETERS[formula], parameter_size] if call.for_parameters else [0]
        return [
            Operand.contiguous(shape, call.dtype, device),
            Operand.contiguous(parameters, widened(call.element), device),
        ]

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        dims = wrap_dims(self.name, len(call.input.shape), call.dims)
        asked = RowCall(
            Formula[call.formula], dims, call.element, call.option, call.ignore_index, backward=True
        )
        inputs = {call._fields[at]: call[at] for at in self.input_places}
        return plan_rows(
            asked,
            inputs,
            {"out": results[0], "parameter_grads": results[1] if call.for_parameters else None},
            choose,
        )

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        if batched[3] or call.for_parameters:  # Each sample has a weight, or a sum, of its own.
            return super().vmap(call, batched, size)
        inputs = [
            each if has or each is None or each is call.weight else each.expand(size, *each.shape)
            for each, has in zip(self.inputs(call), batched, strict=True)
        ]
        of_input, empty = self(self.with_inputs(call, inputs)._replace(dims=[dim + 1 for dim in call.dims]))
        return of_input, empty.expand(size, 0)


register(RowBackward())
