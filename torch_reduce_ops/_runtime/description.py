"""A call as text, which an autograd node of csrc/shortcut/ keeps for the backward."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from .._core.dtypes import dtype_name
from .._core.operand import Operand
from .rules import Call, Described, Operator


def _plain(argument: Any) -> Any:
    if isinstance(argument, Operand):
        return {"dtype": dtype_name(argument.dtype), "shape": argument.shape, "device": str(argument.device)}
    return {"dtype": dtype_name(argument)} if isinstance(argument, torch.dtype) else argument


def describe(op: Operator, call: Call, results: Sequence[Operand]) -> str:
    return json.dumps([op.name, [*map(_plain, call)], [*map(_plain, results)]])


def _restored(fields: Mapping[str, Any]) -> Any:
    dtype = getattr(torch, fields["dtype"])
    return (
        Described(tuple(fields["shape"]), dtype, torch.device(fields["device"]))
        if "shape" in fields
        else dtype
    )


@lru_cache(maxsize=1024)
def read(text: str) -> tuple[str, Sequence[Any], Sequence[Described]]:
    """The operator's name, its arguments and its results."""
    name, arguments, results = json.loads(text, object_hook=_restored)
    return name, arguments, results
