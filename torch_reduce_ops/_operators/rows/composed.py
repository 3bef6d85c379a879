"""The row operators from a backend's own reductions, for the calls that no fused kernel takes."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._runtime.preference import use_backend
from torch_reduce_ops._runtime.rules import Planner

from .formulas import Steps, evaluate
from .plan import reducing, transposing
from .problem import Formula, Rows, RowsProblem

_NATIVE = "cuda", "cpu"  # Only their kernels read columns in place, and sum the losses.


def exact_root(values: Tensor) -> Tensor:
    """Correctly rounded, which torch.sqrt is not on the CPU. It has no derivative."""
    root: Tensor = torch.ops.redux._root_of_sum.default(values.unsqueeze(-1), [-1])
    return root


_STEPS = Steps(
    sum=lambda values: torch.ops.redux.sum.default(values, [-1], True),
    amax=lambda values: torch.ops.redux.amax.default(values, [-1], True),
    sqrt=exact_root,
)


def composed(backend: str, rows: Rows) -> Kernel:
    run = use_backend(backend)(partial(evaluate, rows, _STEPS))
    return Kernel("composed from sums and elementwise operators", run)


def cuda_has_a_kernel(rows: Rows) -> bool:
    return not (
        rows.element == torch.float64 or rows.formula is Formula.GROUP_NORM or rows.are_few_long_variances
    )


def or_composed(backend: str, fused: Planner) -> Planner:
    def plan(problem: RowsProblem) -> Kernel:
        rows = problem.rows
        is_fused = backend != "cuda" or cuda_has_a_kernel(rows)
        if rows.reduction and not (is_fused and backend in _NATIVE):
            return reducing(plan, problem)
        if rows.inner > 1 and not (is_fused and backend in _NATIVE):
            return transposing(plan, problem)
        return fused(problem) if is_fused else composed(backend, rows)

    return plan
