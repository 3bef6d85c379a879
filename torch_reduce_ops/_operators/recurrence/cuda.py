"""Plans a recurrence for the `cuda` backend, whose kernel is in csrc/cuda/recurrence/."""

from __future__ import annotations

from typing import NamedTuple

from torch_reduce_ops._backends.cuda import compiled_for, cuda_launch
from torch_reduce_ops._backends.cuda.launch import LaunchConfig, launch_config
from torch_reduce_ops._backends.native import mirrors
from torch_reduce_ops._core.geometry import ceil_div
from torch_reduce_ops._core.program import Program

from .native import Problem, native_problem
from .problem import Recurrence

# These three are compiled into the kernel.
MOST_ROWS, _THREADS, _COLUMNS_OF_A_BLOCK = 256, 128, 32


@mirrors("cuda/recurrence/params.h")
class RecurrenceParams(NamedTuple):
    config: LaunchConfig
    problem: Problem


def plan(recurrence: Recurrence) -> Program:
    problem, device = native_problem(recurrence), recurrence.key.device
    blocks = problem.sequences * problem.heads * ceil_div(problem.columns, _COLUMNS_OF_A_BLOCK)
    params = RecurrenceParams(launch_config(compiled_for(device), blocks, (_THREADS,)), problem)
    launch = cuda_launch("recurrence", params, device)
    return Program.of_one_step("recurrence, with the state in registers", launch, *recurrence.tensors)
