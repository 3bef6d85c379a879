"""Plans attention for the `cpu` backend, whose kernel is in csrc/cpu/attention/."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.program import Program

from .problem import GRADIENT_BUFFERS, Attention, AttentionProblem

# The launcher's buffers, in the order of `Buffers` in csrc/cpu/attention/call.h. A launcher takes at most 16,
# so the backward pass leaves out the two that describe a cache, which has no gradient.
_INPUTS = "query", "key", "value", "mask", "sinks", "seeds", "query_offsets", "key_offsets"
_FORWARD = *_INPUTS, "out", "statistics", "key_lengths", "page_table"
_BACKWARD = *_INPUTS, "out", "statistics", "grad", "statistics_grad", *GRADIENT_BUFFERS


@mirrors("cpu/attention/params.h")
class AttentionParams(NamedTuple):
    """The C++ kernel's parameters: the sizes, options and strides of one call."""

    attention: Attention


def plan(problem: AttentionProblem) -> Program:
    launch = cpu_launch("attention", AttentionParams(problem.attention))
    return Program.of_one_step("fused", launch, *(_BACKWARD if problem.attention.backward else _FORWARD))
