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
from .problem import VARIANCES, Rows, RowsProblem

_LONG_ROW, _FEW_ROWS = 1 << 18, 64
_WITH_COLUMNS, _WITH_TOTAL_LOSS = ("cuda", "cpu"), ("cuda",)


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


def or_composed(backend: str, fused: Planner) -> Planner:
    def plan(problem: RowsProblem) -> Kernel:
        rows = problem.rows
        # A fused kernel would leave a whole tensor's variance to one block or thread.
        few_long = rows.formula in VARIANCES and rows.length > _LONG_ROW and rows.count < _FEW_ROWS
        is_fused = backend == "reference" or not (rows.element == torch.float64 or few_long)
        if rows.reduction and not (is_fused and backend in _WITH_TOTAL_LOSS):
            return reducing(plan, problem)
        if rows.inner > 1 and not (is_fused and backend in _WITH_COLUMNS):
            return transposing(plan, problem)
        return fused(problem) if is_fused else composed(backend, rows)

    return plan
