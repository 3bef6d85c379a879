"""`explain`: which backend and kernel a call would get, and why."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._core.dtypes import check_layout
from .autograd import refuse_derivatives
from .functions import FUNCTIONS
from .memory import check_memory
from .plans import find_plan
from .rules import OPERATORS, operator_behind


@dataclass(frozen=True, repr=False)
class Explanation:
    """The backend and kernel that a call would get, and why each other backend was rejected."""

    backend: str
    kernel: str
    rejected: dict[str, str]

    def __repr__(self) -> str:
        rows = [
            (self.backend, "chosen", self.kernel),
            *((name, "rejected", why) for name, why in self.rejected.items()),
        ]
        return "\n".join(f"{name:<10} {verdict:<9} {detail}" for name, verdict, detail in rows)


class _Recorded(Exception):
    """Ends a public function once its call has been recorded."""


class _Recorder(TorchFunctionMode):
    """Records the arguments with which a public function calls its operator, and ends it there."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.randint_like:  # Dropout's seeds are not drawn, so torch's generator stays as it is.
            return args[0]
        if not str(func).startswith("redux."):
            return func(*args, **(kwargs or {}))
        self.args, self.kwargs = args, kwargs or {}
        raise _Recorded


def explain(
    op: str, input: torch.Tensor | str, *args: Any, out: torch.Tensor | None = None, **kwargs: Any
) -> Explanation:
    """Says which backend and kernel a call would get, without running it.

    Args:
        op: The operator's name, such as `"sum"`.
        input: The call's first argument.
        *args: Its other arguments, as `torch_reduce_ops.<op>` takes them.
        out: The tensor that the call would write into, if any.
        **kwargs: Its keyword arguments.

    Returns:
        An object that prints as a table. `backend` and `kernel` name the choice, and `rejected` maps every
        other backend to the reason why it was passed over.

    Raises:
        Exception: Whatever the call itself would raise for these shapes, dtypes and options.

    Example:
        >>> redux.explain("sum", torch.ones(4, 8), dim=1).backend
        'cpu'
    """
    known = {*FUNCTIONS, *(name for name in OPERATORS if not name.startswith("_"))}
    if op not in known:
        raise ValueError(f"explain: unknown op {op!r}: the operators are {', '.join(sorted(known))}")
    rules = operator_behind(op)
    if out is not None:
        kwargs["out"] = out
    with suppress(_Recorded), _Recorder() as recorded:
        FUNCTIONS.get(op, rules.overloads)(input, *args, **kwargs)
    call = rules.bind(*recorded.args, **recorded.kwargs)
    inputs = rules.tensors(call)
    tensors = list(inputs.values()) if out is None else [*inputs.values(), out]
    for tensor in tensors:
        check_layout(op, tensor)
    if out is not None and rules.differentiable:
        refuse_derivatives(op, tensors)
    plan = find_plan(rules, rules.arguments(call), out)
    check_memory(rules, plan, inputs, out)
    return Explanation(plan.selector.choices[0].backend, plan.program.name, plan.selector.rejections())
