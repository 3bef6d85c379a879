"""Plans convolutions for the `triton` backend.

general.py plans the implicit matrix products, which use the tensor cores, and depthwise.py the kernels for
one channel to a group. copies.py brings operands into the layout that they read, and fold.py finishes a
weight's gradient. indexing.py has the address arithmetic that all the kernels share.
"""

from __future__ import annotations

from typing import Any

from torch_reduce_ops._backends.triton import target_of
from torch_reduce_ops._backends.triton.builder import TritonBuilder
from torch_reduce_ops._core.program import Program

from ..problem import Convolution, WeightGradient
from . import depthwise, general
from .copies import channels_last_kernel


def _copied_buffer(step: Any) -> str | None:
    return step.arguments[0].buffer if step.action.variant.kernel is channels_last_kernel else None


def plan(problem: Convolution | WeightGradient) -> Program:
    convolution = problem.of if isinstance(problem, WeightGradient) else problem
    builder = TritonBuilder(convolution.out.device, target_of(convolution.out.device))
    family = depthwise if convolution.is_depthwise else general
    if isinstance(problem, WeightGradient):
        tile = family.add_weight_gradient(builder, problem)
    else:
        tile = family.add_convolution(builder, problem)
    program = builder.build(f"tiles of {tile.height}x{tile.width}x{tile.depth}" if tile else "depthwise")
    copied = [name for step in program.steps if (name := _copied_buffer(step))]
    return (
        program._replace(name=f"{program.name}, from a copy of {' and '.join(copied)}") if copied else program
    )
