"""Writes a call as JSON text, for the two places where torch can carry only a string.

The text is a list of the operator's name and its arguments. A dtype is written as `{"dtype": "float32"}`.

- An AOTInductor package holds the text in a call of `redux::_from_text`, and passes the tensors beside it.
  Each tensor is written as `{}`. Users store those packages, so this form may never change.
- An autograd node of the C++ runtime keeps the text for its backward, with the results after the arguments.
  Each tensor is written as its dtype, rank and device. The sizes are kept apart from the text, so that
  compiled autograd needs no new graph for each shape.

An `Operand` is a tensor's layout without its data, and a `TensorInfo` is its shape, dtype and device.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._core.dtypes import dtype_name
from .._core.operand import Operand
from .rules import Operator, TensorInfo


def _encode(argument: Any) -> Any:
    if isinstance(argument, Operand):
        return {
            "dtype": dtype_name(argument.dtype),
            "rank": len(argument.shape),
            "device": str(argument.device),
        }
    if isinstance(argument, torch.dtype):
        return {"dtype": dtype_name(argument)}
    return {} if isinstance(argument, Tensor) else argument


def write(op: Operator[Any], call: Any, results: Sequence[Operand] = ()) -> str:
    """Returns the text of a call, whose tensors are either all Tensors or all Operands."""
    values = [*op.arguments(call), *results]
    return json.dumps([op.name, *map(_encode, values)], default=int)  # The default is for symbolic sizes.


def describe(op: Operator[Any], call: Any, results: Sequence[Operand]) -> tuple[str, tuple[int, ...]]:
    """Returns the text of a call on Operands, and the sizes of all its tensors, one after another."""
    operands = [*op.tensors(call).values(), *results]
    return write(op, call, results), tuple(size for operand in operands for size in operand.shape)


_parse = lru_cache(maxsize=1024)(json.loads)


def read(text: str, *, tensors: Iterable[Tensor] = (), sizes: Iterable[int] = ()) -> list[Any]:
    """Returns the operator's name, its arguments, and any results.

    Each `{}` takes the next of `tensors`. Each described tensor becomes a TensorInfo with the next `sizes`.
    """
    next_tensors, next_sizes = iter(tensors), iter(sizes)

    def decode(fields: Mapping[str, Any]) -> Any:
        if not fields:
            return next(next_tensors)
        dtype = getattr(torch, fields["dtype"])
        if "rank" not in fields:
            return dtype
        shape = tuple(itertools.islice(next_sizes, fields["rank"]))
        return TensorInfo(shape, dtype, torch.device(fields["device"]))

    return [decode(value) if isinstance(value, dict) else value for value in _parse(text)]
