"""The row operators in plain torch operators."""

from __future__ import annotations

from functools import partial

import torch

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.reference import in_fixed_order, square_root, tree

from .formulas import Steps, evaluate
from .problem import RowsProblem

_STEPS = Steps(
    sum=lambda values: in_fixed_order(values).unsqueeze(-1),
    amax=lambda values: tree(values, torch.maximum).unsqueeze(-1),
    sqrt=square_root,
)


def plan(problem: RowsProblem) -> Kernel:
    return Kernel("formula", partial(evaluate, problem.rows, _STEPS))
