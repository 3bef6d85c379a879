"""`explain`: which backend and kernel a call would get, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._core.dtypes import check_layout
from .autograd import refuse_derivatives
from .functions import FUNCTIONS
from .memory import check_memory
from .plans import find_plan
from .rules import OPERATORS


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
        if not str(func).startswith("redux."):
            return func(*args, **(kwargs or {}))
        self.args, self.kwargs = args, kwargs or {}
        return None


def explain(
    op: str, input: torch.Tensor | str, *args: Any, out: torch.Tensor | None = None, **kwargs: Any
) -> Explanation:
    """Says what `torch_reduce_ops.<op>(input, ...)` would run on, without running a kernel.

    It raises if that call would.
    """
    known = [name for name in OPERATORS if not name.startswith("_")]
    if op not in known:
        raise ValueError(f"explain: unknown op {op!r}: the operators are {', '.join(known)}")
    rules = OPERATORS[op]
    with _Recorder() as recorded:
        FUNCTIONS.get(op, rules.overloads)(input, *args, **kwargs, **({} if out is None else {"out": out}))
    keywords = {name: value for name, value in recorded.kwargs.items() if name != "out"}
    call = rules.bind(*recorded.args, **keywords)
    inputs = rules.tensors(call)
    tensors = list(inputs.values()) if out is None else [*inputs.values(), out]
    for tensor in tensors:
        check_layout(op, tensor)
    if out is not None and rules.differentiable:
        refuse_derivatives(op, tensors)
    plan = find_plan(rules, rules.arguments(call), out)
    check_memory(rules, plan, inputs, out)
    return Explanation(plan.selector.choices[0].backend, plan.program.name, plan.selector.rejections())
