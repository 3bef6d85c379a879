"""CuTe DSL kernels. Launches are planned without the DSL, and compiled when they first run."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch

from ..._problem import AddProblem, Kernel, Problem, ReduceProblem
from ..._torch_private import current_cuda_stream
from ..gpu import card, why_no_gpu, why_too_old
from . import compiler
from .add_plan import plan_add
from .launch import Plan
from .reduce_plan import plan_reduce


def why_unavailable() -> str | None:
    return why_no_gpu() or compiler.why_broken() or compiler.why_driver_too_old()


def why_not(problem: Problem) -> str | None:
    if problem.device.type != "cuda":
        return "takes only CUDA tensors"
    return why_too_old(problem.device) or why_unavailable()


def _lazily_bound(plan: Plan, device: torch.device) -> Callable[[], list[Callable[..., None]]]:
    return cache(lambda: [compiler.bind(launch, card(device).architecture) for launch in plan.launches])


def reduce(problem: ReduceProblem) -> Kernel:
    plan = plan_reduce(problem, card(problem.device))
    launches, index = _lazily_bound(plan, problem.device), problem.device.index

    def run_whole(input: torch.Tensor, out: torch.Tensor) -> None:
        launches()[0](input.data_ptr(), 0, out.data_ptr(), current_cuda_stream(index))

    def run_split(input: torch.Tensor, out: torch.Tensor) -> None:
        scratch = input.new_empty(plan.scratch_bytes, dtype=torch.uint8)
        arguments = input.data_ptr(), scratch.data_ptr(), out.data_ptr(), current_cuda_stream(index)
        for launch in launches():
            launch(*arguments)

    return Kernel(plan.name, run_split if plan.scratch_bytes else run_whole)


def add(problem: AddProblem) -> Kernel:
    plan = plan_add(problem)
    launches, index = _lazily_bound(plan, problem.device), problem.device.index

    def run(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        launches()[0](left.data_ptr(), right.data_ptr(), out.data_ptr(), current_cuda_stream(index))

    return Kernel(plan.name, run)
