"""The `reference` backend of the row operators: formulas.py, in nothing but elementwise torch operators.

Even its sums and maxima are built from elementwise steps, in the fixed order of summation (docs/order.md). So
it defines the bits that every other backend must give.
"""

from __future__ import annotations

from functools import partial

import torch

from torch_reduce_ops._backends.reference import in_fixed_order, square_root, tree
from torch_reduce_ops._core.program import Program

from .formulas import Primitives, evaluate
from .problem import BUFFERS, RowsProblem
from .total_loss import plan_total_loss

_PRIMITIVES = Primitives(
    sum=lambda values: in_fixed_order(values).unsqueeze(-1),
    amax=lambda values: tree(values, torch.maximum).unsqueeze(-1),
    sqrt=square_root,
)


def plan(problem: RowsProblem) -> Program:
    if problem.rows.reduction:
        return plan_total_loss("reference", plan, problem)
    return Program.of_one_step("formula", partial(evaluate, problem.rows, _PRIMITIVES), *BUFFERS)
