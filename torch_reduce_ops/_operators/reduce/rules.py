"""Defines an operator, such as `torch.ops.redux.sum`, for each reduction in `_operators/reductions.py`.

An operator is defined by its *rules*: its schema, and methods that check a call, plan its kernels,
differentiate it and batch it. The runtime derives all of torch's registrations from those
(`_runtime/rules.py`).

Checking and planning see Operands, which are tensors' layouts without their data. A *problem* describes one
kernel's work to a backend, and its *recipe* gives the dtypes and the arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import DEFAULT_RANKING, AnyShape, Operator, TensorT, kernels_in

from ..reductions import AUTOCAST_DEVICES, REDUCTIONS, TWO_NORM_HALVES, Options, Reduction, Result, recipe_for
from ..slopes import SLOPES, USE_THE_INPUT, USE_THE_RESULT, gradient, tangent_of_result
from . import cpu
from .cuda import strided
from .derivatives import OverDims
from .plan import plan_reduction
from .problem import ReduceProblem, ViewProblem, view_of
from .shapes import reduced_dims, reduced_shape

_KERNELS_FOR_ANY_SHAPE = {"cpu": cpu, "cuda": strided}


class ReduceCall(NamedTuple, Generic[TensorT]):
    input: TensorT
    dim: Any  # None, or an int for argmax and argmin, or else a list of ints.
    keepdim: bool
    dtype: torch.dtype | None = None
    ord: float = 2


class Reduce(Operator[ReduceCall[Any]]):
    """The rules of one reduction over dims."""

    call_type = ReduceCall
    kernels = kernels_in(__package__, ("cuda", "triton", "cute", "cpu", "reference"))
    takes_out = True

    def __init__(self, reduction: Reduction) -> None:
        self.reduction, self.name = reduction, reduction.name
        ord = "float ord=2, " if reduction.takes_ord else ""
        dim = "int?" if reduction.result is Result.INDEX else "int[1]?"
        dtype = ", *, ScalarType? dtype=None" if reduction.takes_dtype else ""
        self.parameters = f"Tensor self, {ord}{dim} dim=None, bool keepdim=False{dtype}"
        self.differentiable = self.name in SLOPES
        self.saved_inputs = ("input",) if self.name in USE_THE_INPUT else ()
        self.saves_results = self.name in USE_THE_RESULT
        self.autocast_devices = AUTOCAST_DEVICES.get(self.name, ())

    def _dims(self, call: ReduceCall[Any]) -> tuple[int, ...]:
        return reduced_dims(self.reduction, len(call.input.shape), call.dim)

    def results(self, call: ReduceCall[Operand]) -> Sequence[Operand]:
        dtype = self.reduction.result_dtype(call.input.dtype, call.dtype)
        shape = reduced_shape(self.reduction, call.input.shape, call.dim, call.keepdim, call.ord)
        return [Operand.contiguous(shape, dtype, call.input.device)]

    def plan(self, call: ReduceCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        plan_reduction(planner, self.reduction, call.input, Options.of(call), results[0])

    def any_shape(self, call: ReduceCall[Operand], backend: str) -> AnyShape | None:
        """Returns a general kernel with which C++ can run this call in other shapes, if there is one.

        The AnyShape holds the launchers of a kernel that takes any sizes and strides, so that a new shape
        need not wait for Python to plan it.
        """
        input, dims = call.input, self._dims(call)
        view, length = view_of(input.shape, input.strides, dims), math.prod(input.shape[dim] for dim in dims)
        # The 2-norm of a single element is computed as its absolute value, which would be wrong for longer
        # rows. So a call that reduces only one element per result is never the model for other shapes.
        if backend not in _KERNELS_FOR_ANY_SHAPE or view is None or length == 1:
            return None
        dtype = self.reduction.result_dtype(input.dtype, call.dtype)
        recipe = recipe_for(self.reduction.steps(call.ord), input.dtype, dtype, length)
        launchers = _KERNELS_FOR_ANY_SHAPE[backend].launchers(ViewProblem(input.device, recipe, view))
        return AnyShape(launchers, call.keepdim)

    def why_not(self, backend: str, problem: ReduceProblem | ViewProblem) -> str | None:
        if isinstance(problem, ViewProblem) and not (backend == "cuda" and strided.can_run(problem)):
            return "cannot read this view in one pass"
        return None

    def ranking(self, problem: ReduceProblem | ViewProblem) -> Sequence[str]:
        """Returns the GPU backends in order of preference."""
        if isinstance(problem, ReduceProblem) and problem.element_size == 2:
            geometry = problem.geometry
            misaligned = not problem.aligned(geometry.length, geometry.inner_stride, to=4)
            # For long, misaligned rows of two-byte elements, CuTe builds each 16-byte vector from two aligned
            # loads and a shift. That is up to a quarter slower than Triton's loads of single elements.
            if misaligned and geometry.reduce_stride == 1 and geometry.length > 512:
                return "cuda", "triton", "cute"
        return DEFAULT_RANKING

    def backward(
        self, call: ReduceCall[Tensor], results: Sequence[Any], grads: Sequence[Any], needed: Collection[str]
    ) -> Mapping[str, Tensor]:
        reduced = OverDims(self._dims(call), call.keepdim, call.ord, call.input, results[0], in_backward=True)
        return {"input": gradient(self.name, reduced, reduced.with_kept_dims(grads[0]))}

    def broadcast_gradient(
        self, call: ReduceCall[Operand], results: Sequence[Operand]
    ) -> tuple[bool, ...] | None:
        """Describes the backward pass of a plain sum or mean, so that C++ can run it, or returns None.

        The tuple has one flag per input dim, which says whether that dim is reduced, and a last flag, which
        says whether to divide by the reduced length. A mean of a matrix over dim 1 gives (False, True, True).
        """
        if self.name not in ("sum", "mean") or results[0].dtype != call.input.dtype or 0 in call.input.shape:
            return None
        dims = self._dims(call)
        return *(dim in dims for dim in range(len(call.input.shape))), self.name == "mean"

    def jvp(
        self, call: ReduceCall[Tensor], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor | None]:
        if not results[0].dtype.is_floating_point:
            return [None]
        dims = self._dims(call)
        reduced = OverDims(dims, call.keepdim, call.ord, call.input, results[0], in_backward=False)
        tangent = tangent_of_result(self.name, reduced, tangents["input"])
        return [tangent if call.keepdim else tangent.squeeze(dims)]

    def vmap(self, call: ReduceCall[Tensor], batched: Collection[str], size: int) -> Any:
        """Treats the batch as one more kept dim. That takes one call, which is bitwise equal to a loop."""
        batch = call.input
        dims = reduced_dims(self.reduction, batch.dim() - 1, call.dim)
        shape = reduced_shape(self.reduction, batch.shape[1:], call.dim, call.keepdim, call.ord)
        if not dims:  # An empty list of dims would mean all of them, so a new dim of size 1 is reduced.
            batch, dims = batch.unsqueeze(-1), (batch.dim() - 1,)
        batch_dims = [dim + 1 for dim in dims]
        if self.reduction.result is Result.INDEX:
            call = call._replace(input=batch.flatten(batch_dims[0], batch_dims[-1]), dim=batch_dims[0])
        else:
            call = call._replace(input=batch, dim=batch_dims)
        return self(call).view(batch.shape[0], *shape)

    def autocast(self, call: ReduceCall[Tensor]) -> ReduceCall[Tensor]:
        if call.dtype is None and call.input.dtype in HALVES:
            return call._replace(dtype=torch.float32)
        return call


for _reduction in (*REDUCTIONS.values(), *TWO_NORM_HALVES):
    register(Reduce(_reduction))
