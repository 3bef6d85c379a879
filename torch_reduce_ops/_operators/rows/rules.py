"""The base class of the row operators, and the operator `_row_backward`, which gives all their gradients.

An operator's class holds its rules: its schema, checks, result layouts, derivatives, and what vmap and
autocast do with it. A row is a set of elements that are reduced together, and a formula is the operator that
is applied to each row, such as softmax. An Operand is a tensor's layout with no data.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dims import wrap_dims
from torch_reduce_ops._core.dtypes import BOOL, FLOATS, HALVES, INTEGERS, check_dtype, widened, widens
from torch_reduce_ops._core.operand import Operand, check_same_device
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import CallT, Operator, TensorT, kernels_in

from .derivatives import SavedRows, gradients
from .plan import RowCall, plan_rows
from .problem import NORMS, PARAMETERS, SOFTMAXES, Formula, RowsProblem


class RowOperator(Operator[CallT]):
    """The base of the row operators. A subclass says in `row_call` what a call asks for."""

    kernels = kernels_in(__package__, ("cuda", "triton", "cpu", "reference"))
    differentiable = True
    saved_inputs: Sequence[str] = ("input",)

    def __init__(self, formula: Formula) -> None:
        self.formula, self.name = formula, formula.name.lower()

    def row_call(self, call: CallT) -> RowCall:
        """Checks a call's dims and dtype, and returns its options in the form that planning takes."""
        raise NotImplementedError

    def plan(self, call: CallT, results: Sequence[Operand], planner: Planner) -> None:
        plan_rows(self.row_call(call), {**self.tensors(call), "out": results[0]}, planner)

    def ranking(self, problem: RowsProblem) -> Sequence[str]:
        """Returns the GPU backends in the order in which to try them for this work."""
        return ("cuda", "triton") if problem.rows.have_a_cuda_kernel else ("triton", "cuda")

    def saved_rows(self, call: Any, result: Tensor) -> SavedRows:
        """Returns what the derivatives start from. By default that is the input."""
        return SavedRows(self.row_call(call), call.input)

    def backward(
        self, call: CallT, results: Sequence[Any], grads: Sequence[Any], needed: Collection[str]
    ) -> Mapping[str, Tensor]:
        return gradients(self.saved_rows(call, results[0]), grads[0], self.row_call(call).element)

    def autocast(self, call: Any) -> Any:
        """Makes a 16-bit call run in float32.

        It sets the `dtype` option, which needs no copy. For an operator with no such option it widens the
        tensors.
        """
        if "dtype" not in call._fields:
            return self.map_tensors(call, lambda tensor: tensor.float() if tensor.dtype in HALVES else tensor)
        if call.dtype is None and call.input.dtype in HALVES:
            return call._replace(dtype=torch.float32)
        return call


def element_dtype(op: str, input_dtype: torch.dtype, requested: torch.dtype | None = None) -> torch.dtype:
    """Checks a call's dtypes, and returns the one in which the kernel reads the input.

    A kernel widens a 16-bit float to float32 itself. Any other `requested` dtype needs a converted copy.
    """
    check_dtype(op, input_dtype, FLOATS if requested is None else BOOL + INTEGERS + FLOATS)
    if requested is None:
        return input_dtype
    check_dtype(op, requested, FLOATS, "a requested result")
    return input_dtype if requested == torch.float32 and widens(input_dtype, requested) else requested


def dims_in_batch(op: str, batch: Tensor, sample_dims: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Returns vmap's batched tensor, and where a sample's dims lie in it. A 0-d sample gains a dim."""
    dims = wrap_dims(op, batch.dim() - 1, sample_dims)
    if not dims:
        return batch.unsqueeze(-1), [batch.dim()]
    return batch, [dim + 1 for dim in dims]


class RowBackwardCall(NamedTuple, Generic[TensorT]):
    """The tensors are those of BUFFERS in problem.py, and the options are mostly those of a RowCall."""

    input: TensorT
    grad: TensorT | None
    row_grad: TensorT | None
    weight: TensorT | None
    target: TensorT | None
    formula: str  # The name of a Formula.
    dims: Sequence[int]
    element: torch.dtype
    option: float  # A norm's eps, or a variance's correction.
    ignore_index: int
    dtype: torch.dtype  # The dtype of the input's gradient.
    for_parameters: bool  # Whether to compute `parameter_grads`. Otherwise that result is empty.


class RowBackward(RowOperator[RowBackwardCall[Any]]):
    """The backward pass of any row operator. It returns the gradients of the input and of any parameters."""

    parameters = (
        "Tensor self, Tensor? grad, Tensor? row_grad, Tensor? weight, Tensor? target, str formula, "
        "int[] dims, ScalarType element, float option, int ignore_index, ScalarType dtype, "
        "bool for_parameters"
    )
    call_type = RowBackwardCall
    result_names = ("out", "parameter_grads")
    differentiable = False

    def __init__(self) -> None:
        self.name = "_row_backward"

    def row_call(self, call: RowBackwardCall[Any]) -> RowCall:
        formula, dims = Formula[call.formula], wrap_dims(self.name, len(call.input.shape), call.dims)
        return RowCall(formula, dims, call.element, call.option, call.ignore_index, backward=True)

    def results(self, call: RowBackwardCall[Operand]) -> Sequence[Operand]:
        shape, device, formula = call.input.shape, call.input.device, Formula[call.formula]
        dims = self.row_call(call).dims
        count = math.prod([size for dim, size in enumerate(shape) if dim not in dims])
        length = math.prod([shape[dim] for dim in dims])
        is_group_norm = formula is Formula.GROUP_NORM
        parameter_size = math.prod(shape[-3:-1]) if is_group_norm else length

        # The kernels trust that each of these tensors is present, and has the number of elements beside it.
        sizes = [(call.grad, count * length) if formula in SOFTMAXES + NORMS else (call.row_grad, count)]
        if formula is Formula.CROSS_ENTROPY:
            sizes.append((call.target, count))
        if call.weight is not None:
            sizes.append((call.weight, parameter_size))
        narrows = formula in SOFTMAXES and call.element == torch.float32 and widens(call.dtype, call.element)
        if (
            any(tensor is None or known(math.prod(tensor.shape) != size) for tensor, size in sizes)
            or not (narrows or call.dtype == call.element)
            or (call.for_parameters and formula not in NORMS)
            or (is_group_norm and (len(shape) < 3 or dims != (len(shape) - 2, len(shape) - 1)))
        ):
            raise RuntimeError(f"redux::{self.name}: the arguments do not suit {call.formula}")
        check_dtype(self.name, call.element, FLOATS)
        check_same_device(self.name, *self.tensors(call).values())
        parameter_grads_shape = [len(PARAMETERS[formula]), parameter_size] if call.for_parameters else [0]
        return [
            Operand.contiguous(shape, call.dtype, device),
            Operand.contiguous(parameter_grads_shape, widened(call.element), device),
        ]

    def plan(self, call: RowBackwardCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        tensors = {**self.tensors(call), "out": results[0]}
        if call.for_parameters:
            tensors["parameter_grads"] = results[1]
        plan_rows(self.row_call(call), tensors, planner)

    def vmap(self, call: RowBackwardCall[Tensor], batched: Collection[str], size: int) -> Any:
        if "weight" in batched or call.for_parameters:  # Each sample has a weight, or a sum, of its own.
            return super().vmap(call, batched, size)
        expanded: dict[str, Any] = {
            name: tensor.expand(size, *tensor.shape)
            for name, tensor in self.tensors(call).items()
            if name not in batched and name != "weight"
        }
        input_grad, empty = self(call._replace(**expanded, dims=[dim + 1 for dim in call.dims]))
        return input_grad, empty.expand(size, 0)


register(RowBackward())
