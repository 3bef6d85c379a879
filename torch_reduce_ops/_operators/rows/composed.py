"""The `cuda` backend's fallback for rows that it has no fused kernel for.

It runs the formulas of formulas.py in Python, as elementwise torch operators and `cuda`'s own reductions. It
is reached only if Triton is missing or ruled out, or on a GPU before sm_80 for the backward pass of very long
float32 rows.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from torch_reduce_ops._core.program import Program
from torch_reduce_ops._runtime.preference import use_backend

from .formulas import Primitives, evaluate
from .problem import BUFFERS, Rows


def exact_root(values: Tensor) -> Tensor:
    """Returns the correctly rounded square root, which torch.sqrt is not on the CPU. It has no derivative."""
    # The root of a sum over a dim of size 1 is the root of each element.
    root: Tensor = torch.ops.redux._root_of_sum.default(values.unsqueeze(-1), [-1])
    return root


# Both reductions run over the last dim, and `True` is their `keepdim`.
_PRIMITIVES = Primitives(
    sum=lambda values: torch.ops.redux.sum.default(values, [-1], True),
    amax=lambda values: torch.ops.redux.amax.default(values, [-1], True),
    sqrt=exact_root,
)


def plan_composed(rows: Rows) -> Program:
    run = use_backend("cuda")(partial(evaluate, rows, _PRIMITIVES))
    return Program.of_one_step("composed from sums and elementwise operators", run, *BUFFERS)
