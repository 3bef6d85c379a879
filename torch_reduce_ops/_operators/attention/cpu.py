"""Attention on the CPU, by csrc/cpu/attention/."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.cpu import cpu_kernel
from torch_reduce_ops._backends.native import mirrors

from .problem import Attention, AttentionProblem


@mirrors("cpu/attention/params.h")
class AttentionParams(NamedTuple):
    attention: Attention


def plan(problem: AttentionProblem) -> Kernel:
    return cpu_kernel("fused", "attention", AttentionParams(problem.attention))
