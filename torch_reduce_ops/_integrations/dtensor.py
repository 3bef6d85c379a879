"""Makes DTensor hand each call of our operators to that operator's sharding rule (_runtime/sharding.py).

This module is imported when the program imports `torch.distributed.tensor`.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.distributed.tensor import DTensor

from .._core.operand import Operand, check_out
from .._core.torch_private.dtensor import handle_dtensors
from .._core.torch_private.lookup import TorchLacksError
from .._runtime.registration import for_each_operator
from .._runtime.rules import Operator
from .._runtime.sharding import rule_for


def _handle(op: Operator[Any], overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a call that has a DTensor among its arguments. For `out=`, it copies the result there."""
    out = kwargs.get("out")
    if out is not None and not (isinstance(out, DTensor) and any(isinstance(arg, DTensor) for arg in args)):
        raise RuntimeError(f"redux::{op.name}: out must be a DTensor if, and only if, an input is")
    result = rule_for(op)(op, op.bind(*args, **kwargs))
    if out is None:
        return result
    check_out(op.name, Operand.of(out), Operand.of(result))
    out.copy_(result)
    return None


def _register(op: Operator[Any]) -> None:
    if op.result_names:  # An operator that works in place would change only a gathered copy of its input.
        overloads = [getattr(op.overloads, name) for name in op.overloads.overloads()]
        handle_dtensors(overloads, partial(_handle, op))


try:
    for_each_operator(_register)
except TorchLacksError as error:  # Raising would break the import of DTensor itself.
    warnings.warn(str(error), RuntimeWarning, stacklevel=1)
