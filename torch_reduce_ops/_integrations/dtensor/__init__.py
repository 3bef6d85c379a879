"""The operators on DTensors. Imported when `torch.distributed.tensor` is.

An operator replicates its inputs along any dim that it sums over, unless its kind has a better way here.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.distributed.tensor import DTensor

from torch_reduce_ops._core.operand import Operand, check_out
from torch_reduce_ops._core.torch_private.dtensor import handle_dtensors
from torch_reduce_ops._core.torch_private.lookup import TorchLacksError
from torch_reduce_ops._operators.add.rules import Add
from torch_reduce_ops._operators.reduce.rules import Reduce
from torch_reduce_ops._operators.rows.rules import RowOperator
from torch_reduce_ops._runtime.registration import for_each_operator
from torch_reduce_ops._runtime.rules import Call, Operator

from .add import add_shards
from .classes import on_rows
from .kept_dims import on_shards
from .reduce import reduce_shards

_SHARDED: dict[type, Callable[[Any, Call], Any]] = {
    Add: add_shards,
    Reduce: reduce_shards,
    RowOperator: on_rows,
}


def _handle(op: Operator, overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    out = kwargs.get("out")
    if out is not None and not (isinstance(out, DTensor) and any(isinstance(each, DTensor) for each in args)):
        raise RuntimeError(f"redux::{op.name}: out must be a DTensor if, and only if, an input is")
    call = op.bind(*args, **{name: value for name, value in kwargs.items() if name != "out"})
    result = next((way for kind, way in _SHARDED.items() if isinstance(op, kind)), on_shards)(op, call)
    if out is None:
        return result
    check_out(op.name, Operand.of(out), Operand.of(result))
    out.copy_(result)
    return None


def _register(op: Operator) -> None:
    handle_dtensors([getattr(op.overloads, each) for each in op.overloads.overloads()], partial(_handle, op))


try:
    for_each_operator(_register)
except TorchLacksError as error:  # Raising would break the import of DTensor itself.
    warnings.warn(str(error), RuntimeWarning, stacklevel=1)
