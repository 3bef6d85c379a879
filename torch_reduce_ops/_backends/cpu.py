"""C++ kernels on torch's threads."""

from __future__ import annotations

import torch

from .._problem import AddProblem, Combine, Kernel, Native, Problem, ReduceProblem
from .native import library, load_library, pack


def why_unavailable() -> str | None:
    loaded = load_library("cpu")
    return loaded if isinstance(loaded, str) else None


def why_not(problem: Problem) -> str | None:
    return why_unavailable() if problem.device.type == "cpu" else "takes only CPU tensors"


def reduce(problem: ReduceProblem) -> Kernel:
    launch, plan = library("cpu").reduce, pack(problem.recipe, problem.geometry)

    def run(input: torch.Tensor, out: torch.Tensor) -> None:
        launch(plan, input.data_ptr(), out.data_ptr())

    return Kernel("tree", run, Native(library("cpu").launchers()[0], (plan,)))


def add(problem: AddProblem) -> Kernel:
    launch, plan = library("cpu").add, pack(problem.dtype, problem.geometry)

    def run(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        launch(plan, left.data_ptr(), right.data_ptr(), out.data_ptr())

    return Kernel("strided", run, Native(library("cpu").launchers()[1], (plan,)))


def fold(chunks: torch.Tensor, combine: Combine) -> torch.Tensor:
    """Adds or multiplies along dim 0 from left to right, in float32 or float64."""
    chunks, totals = chunks.contiguous(), chunks.new_empty(chunks.shape[1:])
    plan = pack(chunks.dtype, combine, len(chunks), totals.numel())
    library("cpu").fold(plan, chunks.data_ptr(), totals.data_ptr())
    return totals
