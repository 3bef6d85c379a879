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
from torch_reduce_ops._runtime.rules import Call, Operator, Planner, kernels_in

from ..reductions import AUTOCAST_DEVICES, PARTS_OF_A_NORM, REDUCTIONS, Options, Reduction, Result
from ..slopes import SLOPES, USE_THE_INPUT, USE_THE_RESULT, gradient, tangent_of_result
from .derivatives import OverDims
from .plan import plan_reduction
from .problem import ReduceProblem
from .shapes import reduced_dims, reduced_shape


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

    def plan(self, call: Call, results: Sequence[Operand], choose: Planner) -> Kernel:
        return plan_reduction(self.reduction, call.input, Options.of(call), results[0], choose)

    def ranking(self, problem: ReduceProblem) -> Sequence[str]:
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
