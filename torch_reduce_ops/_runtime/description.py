"""A call as text and sizes, which an autograd node of csrc/shortcut/ keeps for the backward.

The sizes stand apart, so that compiled autograd needs no new graph for each.
"""

from __future__ import annotations

import itertools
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
        return {
            "dtype": dtype_name(argument.dtype),
            "rank": len(argument.shape),
            "device": str(argument.device),
        }
    return {"dtype": dtype_name(argument)} if isinstance(argument, torch.dtype) else argument


def describe(op: Operator, call: Call, results: Sequence[Operand]) -> tuple[str, tuple[int, ...]]:
    every = *call, *results
    sizes = tuple(size for each in every if isinstance(each, Operand) for size in each.shape)
    return json.dumps([op.name, *map(_plain, every)]), sizes


def _restored(fields: Mapping[str, Any]) -> Any:
    dtype = getattr(torch, fields["dtype"])
    return (
        Described((0,) * fields["rank"], dtype, torch.device(fields["device"])) if "rank" in fields else dtype
    )


@lru_cache(maxsize=1024)
def _parsed(text: str) -> Any:
    return json.loads(text, object_hook=_restored)


def read(text: str, sizes: Sequence[int]) -> list[Any]:
    """The operator's name, its arguments, and then its results."""
    left = iter(sizes)
    return [
        Described(tuple(itertools.islice(left, len(each.shape))), *each[1:])
        if isinstance(each, Described)
        else each
        for each in _parsed(text)
    ]
