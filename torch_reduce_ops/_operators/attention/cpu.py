"""Plans attention for the `cpu` backend, whose kernel is in csrc/cpu/attention/."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.program import Program

from .problem import Attention, AttentionProblem


@mirrors("cpu/attention/params.h")
class AttentionParams(NamedTuple):
    """The C++ kernel's parameters: the sizes, options and strides of one call."""

    attention: Attention


def plan(problem: AttentionProblem) -> Program:
    launch = cpu_launch("attention", AttentionParams(problem.attention))
    return Program.of_one_step("fused", launch, *problem.attention.buffers)
