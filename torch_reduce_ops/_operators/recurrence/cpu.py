"""Plans a recurrence for the `cpu` backend, whose kernel is in csrc/cpu/recurrence/."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cpu import cpu_launch
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.program import Program

from .native import Problem, native_problem
from .problem import Recurrence


@mirrors("cpu/recurrence/params.h")
class RecurrenceParams(NamedTuple):
    problem: Problem


def plan(recurrence: Recurrence) -> Program:
    launch = cpu_launch("recurrence", RecurrenceParams(native_problem(recurrence)))
    return Program.of_one_step("recurrence", launch, *recurrence.tensors)
