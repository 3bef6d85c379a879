"""The rules of the reductions, which all follow from their rows in the table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._backends import NAMES, Kernel
from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.operand import Operand
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import AnyShape, Call, Chooser, Operator, kernels_in

from ..reductions import AUTOCAST_DEVICES, PARTS_OF_A_NORM, REDUCTIONS, Options, Reduction, Result
from ..slopes import SLOPES, USE_THE_INPUT, USE_THE_RESULT, gradient, tangent_of_result
from . import cpu
from .cuda import strided
from .derivatives import OverDims
from .plan import plan_reduction
from .problem import ReduceProblem, ViewProblem, view_of
from .shapes import reduced_dims, reduced_shape

_TAKE_VIEWS = {"cpu": cpu, "cuda": strided}


class Reduce(Operator):
    kernels = kernels_in(__package__, NAMES)
    takes_out = True

    def __init__(self, reduction: Reduction) -> None:
        self.reduction, self.name = reduction, reduction.name
        ord = "float ord=2, " * reduction.takes_ord
        dim = "int?" if reduction.result is Result.INDEX else "int[1]?"
        dtype = ", *, ScalarType? dtype=None" * reduction.takes_dtype
        self.parameters = f"Tensor self, {ord}{dim} dim=None, bool keepdim=False{dtype}"
        self.differentiable = self.name in SLOPES
        self.saved_inputs = ("input",) if self.name in USE_THE_INPUT else ()
        self.saves_results = self.name in USE_THE_RESULT
        self.autocast_devices = AUTOCAST_DEVICES.get(self.name, ())

    def results(self, call: Call) -> Sequence[Operand]:
        dim, keepdim, dtype, ord = Options.of(call)
        result_dtype = self.reduction.result_dtype(call.input.dtype, dtype)
        shape = reduced_shape(self.reduction, call.input.shape, dim, keepdim, ord).shape
        return [Operand.contiguous(shape, result_dtype, call.input.device)]

    def plan(self, call: Call, results: Sequence[Operand], choose: Chooser) -> Kernel:
        return plan_reduction(self.reduction, call.input, Options.of(call), results[0], choose)

    def any_shape(self, call: Call, backend: str, problem: ReduceProblem | ViewProblem) -> AnyShape | None:
        dims = reduced_dims(self.reduction, len(call.input.shape), call.dim)
        view = view_of(call.input.shape, call.input.strides, dims)
        # The norm of one element has a recipe of its own.
        if backend not in _TAKE_VIEWS or view is None or all(call.input.shape[dim] == 1 for dim in dims):
            return None
        launchers = _TAKE_VIEWS[backend].launchers(ViewProblem(problem.device, problem.recipe, view))
        return AnyShape(launchers, call.keepdim)

    def why_not(self, backend: str, problem: ReduceProblem | ViewProblem) -> str | None:
        if isinstance(problem, ViewProblem) and not (backend == "cuda" and strided.takes(problem)):
            return "cannot read this view in one pass"
        return None

    def ranking(self, problem: ReduceProblem | ViewProblem) -> Sequence[str]:
        if isinstance(problem, ViewProblem):
            return super().ranking(problem)
        g = problem.geometry
        shifted = not problem.aligned(g.length, g.inner_stride, to=4)
        # CuTe's shifts cost up to a quarter more than Triton's single loads there.
        if g.reduce_stride == 1 and g.length > 512 and problem.element_size == 2 and shifted:
            return "cuda", "triton", "cute"
        return super().ranking(problem)

    def _reduced(self, call: Call, result: Any, in_backward: bool) -> OverDims:
        dims = reduced_dims(self.reduction, len(call.input.shape), call.dim)
        return OverDims(dims, call.keepdim, in_backward, Options.of(call).ord, call.input, result)

    def backward(
        self, call: Call, results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor]:
        reduced = self._reduced(call, results[0], True)
        return [gradient(self.name, reduced, reduced.kept(grads[0]))]

    def spreads(self, call: Call, results: Sequence[Operand]) -> tuple[bool, ...] | None:
        if self.name not in ("sum", "mean") or results[0].dtype != call.input.dtype:
            return None
        rank = len(call.input.shape)
        dims = reduced_dims(self.reduction, rank, call.dim)
        return *(dim in dims for dim in range(rank)), self.name == "mean"

    def jvp(self, call: Call, results: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        if not results[0].dtype.is_floating_point:
            return [None]
        reduced = self._reduced(call, results[0], False)
        total = tangent_of_result(self.name, reduced, tangents[0])
        return [total if call.keepdim else total.squeeze(reduced.dims)]

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        """A batch is one more kept dim, so it takes one call and has the bits of the loop."""
        batch = call.input
        dims, shape = reduced_shape(
            self.reduction, batch.shape[1:], call.dim, call.keepdim, Options.of(call).ord
        )
        if not dims:
            batch, dims = batch.unsqueeze(-1), (batch.dim() - 1,)
        dim: Any = [each + 1 for each in dims]
        if self.reduction.result is Result.INDEX:
            batch, dim = batch.flatten(dim[0], dim[-1]), dim[0]
        return self(call._replace(input=batch, dim=dim)).view(batch.shape[0], *shape)

    def autocast(self, call: Call) -> Call:
        narrow = call.dtype is None and call.input.dtype in HALVES
        return call._replace(dtype=torch.float32) if narrow else call


for _reduction in (*REDUCTIONS.values(), *PARTS_OF_A_NORM.values()):
    register(Reduce(_reduction))
