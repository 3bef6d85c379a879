"""Scatters for the `reference` backend, which defines their bits with plain torch operators.

A scatter combines values into a *target* along one dim. An *entry* is one element of the index, and its
*destination* is the position that it names along that dim. Along the other dims, *lines* each have their own
entries, and *slices* share the same ones. `__init__.py` has examples.

The entries of one line with the same destination are a *group*. `in_fixed_order` reduces a group's values as
`redux.sum` would (docs/order.md). The groups' lengths are read on the host, which waits for a GPU.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from torch_reduce_ops._backends.reference import in_fixed_order
from torch_reduce_ops._core.dtypes import converted, widened
from torch_reduce_ops._core.program import Program
from torch_reduce_ops._core.recipe import Combine

from .problem import LastWritesProblem, Scatter, ScatterProblem


def _scatter(scatter: Scatter, target: Tensor, index: Tensor, values: Tensor) -> None:
    """Sorts the entries by line and destination, and reduces all the groups of one length at a time."""
    # The five axes are the outer and inner lines, the entries, and the outer and inner slices.
    shape, index_strides, values_strides, target_strides = zip(*scatter.axes, strict=True)
    destinations, wide = scatter.destinations, widened(scatter.element)
    target = target.detach().as_strided([*shape[:2], destinations, *shape[3:]], target_strides)
    terms = values.detach().as_strided(shape, values_strides).flatten(0, 2).to(wide) * scatter.scale
    index = index.as_strided(shape, index_strides)[..., 0, 0].flatten(0, 1).long() % destinations

    lines = torch.arange(scatter.line_count, device=index.device)[:, None]
    keys, order = (lines * destinations + index).flatten().sort(stable=True)
    keys, lengths = keys.unique_consecutive(return_counts=True)
    starts = lengths.cumsum(0) - lengths
    for length in set(lengths.tolist()):
        has_length = lengths == length
        entries = order[starts[has_length, None] + torch.arange(length, device=index.device)]
        members = terms[entries].movedim(1, -1)
        where = torch.unravel_index(keys[has_length], target.shape[:3])
        if scatter.combine is Combine.MULTIPLY:
            total = in_fixed_order(members, torch.mul, 1)
            total = target[where].to(wide) * total if scatter.include_self else total
        else:
            # Unlike adding the total, subtracting its negative keeps a -0.0 where the total is zero.
            total = in_fixed_order(members)
            total = target[where].to(wide) - (0 - total) if scatter.include_self else total
        if scatter.averages:
            total = total / torch.full_like(total, length + int(scatter.include_self))
        target[where] = converted(total, scatter.element)


def _last_writes(problem: LastWritesProblem, index: Tensor, out: Tensor) -> None:
    """Writes, for each entry, the position of the last entry of its line that has the same destination.

    After a stable sort, a destination's last entry is the one just before the next destination's first.
    """
    lines = problem.lines
    index = index.as_strided(lines.shape, lines.strides).mT
    destinations = (index.long() % problem.destinations).contiguous()
    ascending, order = destinations.sort(stable=True)
    last = order.gather(-1, torch.searchsorted(ascending, destinations, right=True) - 1)
    out.view(lines.shape).copy_(last.mT)


def plan(problem: ScatterProblem | LastWritesProblem) -> Program:
    if isinstance(problem, LastWritesProblem):
        return Program.of_one_step("sort", partial(_last_writes, problem), "index", "out")
    return Program.of_one_step("sort", partial(_scatter, problem.scatter), "target", "index", "values")
