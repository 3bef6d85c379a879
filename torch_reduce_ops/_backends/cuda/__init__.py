"""CUDA C++ kernels. Launches are planned here, in Python, and passed to csrc/cuda/ as bytes."""

from __future__ import annotations

from functools import cache

import torch

from ..._problem import AddProblem, Kernel, Native, Problem, ReduceProblem
from ..._torch_private import current_cuda_stream
from ..gpu import Card, card, why_no_gpu
from ..native import library, load_library
from .add_plan import plan_add
from .reduce_plan import plan_reduce


def why_unavailable() -> str | None:
    loaded = why_no_gpu() or load_library("cuda")
    return loaded if isinstance(loaded, str) else None


@cache
def _compiled_card(device: torch.device) -> Card | str:
    """The card, with the architecture that its code was compiled for; or why it has no code."""
    try:
        with torch.cuda.device(device):
            architecture, cluster_blocks = library("cuda").query_device()
            return card(device)._replace(architecture=architecture, cluster_blocks=cluster_blocks)
    except RuntimeError as error:
        return (
            f"cannot run on this sm_{card(device).architecture} GPU ({error}); "
            "reinstall with the GPU visible, or with it in TORCH_CUDA_ARCH_LIST"
        )


def why_not(problem: Problem) -> str | None:
    if problem.device.type != "cuda":
        return "takes only CUDA tensors"
    found = why_unavailable() or _compiled_card(problem.device)
    return found if isinstance(found, str) else None


def _card_for(problem: Problem) -> Card:
    found = _compiled_card(problem.device)
    assert isinstance(found, Card)
    return found


def reduce(problem: ReduceProblem) -> Kernel:
    name, launches, scratch_bytes = plan_reduce(problem, _card_for(problem))
    launch, index, first = library("cuda").reduce, problem.device.index, launches[0]

    def run_whole(input: torch.Tensor, out: torch.Tensor) -> None:
        launch(first, input.data_ptr(), out.data_ptr(), 0, current_cuda_stream(index))

    def run_split(input: torch.Tensor, out: torch.Tensor) -> None:
        scratch = input.new_empty(scratch_bytes, dtype=torch.uint8)
        arguments = input.data_ptr(), out.data_ptr(), scratch.data_ptr(), current_cuda_stream(index)
        for plan in launches:
            launch(plan, *arguments)

    native = Native(library("cuda").launchers()[0], tuple(launches), scratch_bytes)
    return Kernel(name, run_split if scratch_bytes else run_whole, native)


def add(problem: AddProblem) -> Kernel:
    name, plan = plan_add(problem, _card_for(problem))
    launch, index = library("cuda").add, problem.device.index

    def run(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        launch(plan, left.data_ptr(), right.data_ptr(), out.data_ptr(), current_cuda_stream(index))

    return Kernel(name, run, Native(library("cuda").launchers()[1], (plan,)))
