"""`explain`: which backend and kernel a call would get, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ._add import plan_add
from ._calls import parse_options
from ._dtypes import check_layout
from ._plan import Plan, signature
from ._preference import current_preference
from ._reduce import plan_reduction
from ._reductions import REDUCTIONS
from ._select import rejections


@dataclass(frozen=True, repr=False)
class Explanation:
    backend: str
    kernel: str
    rejected: dict[str, str]

    def __repr__(self) -> str:
        rows = [
            (self.backend, "chosen", self.kernel),
            *((name, "rejected", why) for name, why in self.rejected.items()),
        ]
        return "\n".join(f"{name:<10} {verdict:<9} {detail}" for name, verdict, detail in rows)


def _plan_add(preference: str, input: torch.Tensor, out: Any, other: torch.Tensor) -> Plan:
    return plan_add(signature(input), signature(other), out, preference)


def explain(
    op: str, input: torch.Tensor, *args: Any, out: torch.Tensor | None = None, **kwargs: Any
) -> Explanation:
    """Says what `torch_reduce_ops.<op>(input, ...)` would run on, without running a kernel."""
    if op != "add" and op not in REDUCTIONS:
        raise ValueError(f"unknown operator {op!r}: the operators are add, {', '.join(REDUCTIONS)}")
    if not isinstance(input, torch.Tensor):
        raise TypeError(f"explain: input must be a tensor, but got {type(input).__name__}")
    for each in (input, out, *args, *kwargs.values()):
        if isinstance(each, torch.Tensor):
            check_layout(op, each)
    preference, written = current_preference(), None if out is None else signature(out)
    if op == "add":
        plan = _plan_add(preference, input, written, *args, **kwargs)
    else:
        dim, keepdim, dtype, ord = parse_options(REDUCTIONS[op], *args, **kwargs)
        dims = tuple(dim) if isinstance(dim, list) else dim
        plan = plan_reduction(op, signature(input), dims, keepdim, dtype, ord, written, preference)
    return Explanation(plan.backend, plan.kernel, rejections(plan.problem, preference, plan.backend))
