"""`explain`: which backend and kernel a call would get, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import _add, _functional, _reduce
from ._autograd import refuse_derivatives
from ._calls import with_schema
from ._derivatives import DERIVATIVES
from ._dtypes import check_layout
from ._preference import current_preference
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


class _Recorder(TorchFunctionMode):
    """Takes down the call that a Python function makes of its operator, in place of making it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) != "redux":
            return func(*args, **(kwargs or {}))
        self.args, self.kwargs = args, kwargs or {}
        return None


def explain(
    op: str, input: torch.Tensor, *args: Any, out: torch.Tensor | None = None, **kwargs: Any
) -> Explanation:
    """Says what `torch_reduce_ops.<op>(input, ...)` would run on, without running a kernel.

    It raises if that call would.
    """
    if not isinstance(op, str) or (op != "add" and op not in REDUCTIONS):
        raise ValueError(f"explain: unknown op {op!r}: the operators are add, {', '.join(REDUCTIONS)}")
    with _Recorder() as call:
        getattr(_functional, op)(input, *args, out=out, **kwargs)
    tensors = [each for each in (*call.args, out) if isinstance(each, torch.Tensor)]
    for each in tensors:
        check_layout(op, each)
    if out is not None and (op == "add" or op in DERIVATIVES):
        refuse_derivatives(op, tensors)
    planner = _add.checked_plan if op == "add" else with_schema(REDUCTIONS[op], _reduce.checked_plan)
    plan = planner(*call.args, **call.kwargs)
    return Explanation(
        plan.backend, plan.kernel, rejections(plan.problem, current_preference(), plan.backend)
    )
