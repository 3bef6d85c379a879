"""Scatters in plain torch operators. They read the index on the host."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from torch_reduce_ops._backends import Kernel
from torch_reduce_ops._backends.reference import in_fixed_order
from torch_reduce_ops._core.dtypes import converted, widened
from torch_reduce_ops._core.recipe import Combine

from .problem import LastWritesProblem, Scatter, ScatterProblem, check_index


def _scatter(s: Scatter, target: Tensor, index: Tensor, values: Tensor) -> None:
    check_index(s, index)
    target, wide = s.view(target, "target_stride"), widened(s.element)
    terms = s.view(values, "values_stride").flatten(0, 2).to(wide) * s.scale
    lines = torch.arange(s.line_count, device=index.device)[:, None]
    places = s.view(index, "index_stride")[..., 0, 0].flatten(0, 1).long() % s.places
    keys, order = (lines * s.places + places).flatten().sort(stable=True)
    keys, lengths = keys.unique_consecutive(return_counts=True)
    starts = lengths.cumsum(0) - lengths
    for length in set(lengths.tolist()):
        chosen = lengths == length
        members = terms[order[starts[chosen, None] + torch.arange(length, device=index.device)]].movedim(
            1, -1
        )
        place = torch.unravel_index(keys[chosen], target.shape[:3])
        if s.combine is Combine.MULTIPLY:
            total = in_fixed_order(members, torch.mul, 1)
            total = target[place].to(wide) * total if s.include_self else total
        else:
            total = in_fixed_order(members)
            total = target[place].to(wide) - (0 - total) if s.include_self else total
        if s.averages:
            total = total / torch.full_like(total, length + s.include_self)
        target[place] = converted(total, s.element)


def _last_writes(problem: LastWritesProblem, index: Tensor, out: Tensor) -> None:
    lines = problem.lines
    places = (index.as_strided(lines[:3], lines[3:]).mT.long() % problem.places).contiguous()
    ascending, order = places.sort(stable=True)
    last = order.gather(-1, torch.searchsorted(ascending, places, right=True) - 1)
    out.view(lines[:3]).copy_(last.mT)


def plan(problem: ScatterProblem | LastWritesProblem) -> Kernel:
    if isinstance(problem, LastWritesProblem):
        return Kernel("sort", partial(_last_writes, problem))
    return Kernel("sort", partial(_scatter, problem.scatter))
