"""The form in which a call enters a functional graph, for torch.compile and AOTInductor."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.dtypes import dtype_name
from .._core.operand import Operand, check_out
from .._core.torch_private.compiler import compiling_a_package
from .._core.torch_private.lookup import KeySet
from .rules import Operator, as_returned, as_tuple


def write_a_copy(op: Operator, mode: Any, _: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
    """Inductor may give a mutated argument the memory of an input, which `.out` would refuse."""
    out = kwargs["out"]
    with mode:
        result = op.overloads.default(*args, **{name: each for name, each in kwargs.items() if name != "out"})
        check_out(op.name, Operand.of(out), Operand.of(result))
        out.copy_(result)


def _is_storable(argument: Any) -> bool:
    """AOTInductor cannot store an infinity, and reads a dtype or an empty list back as something else."""
    if isinstance(argument, list):
        return bool(argument)
    return math.isfinite(argument) if isinstance(argument, float) else not isinstance(argument, torch.dtype)


def _to_json(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return {}
    return {"dtype": dtype_name(argument)} if isinstance(argument, torch.dtype) else int(argument)


def call_from_text(operators: Mapping[str, Operator], inputs: Sequence[Tensor], text: str) -> list[Tensor]:
    """The kernel of `redux::_from_text`. Stored packages hold this JSON, so its form may not change."""
    tensors = iter(inputs)
    name, *arguments = json.loads(
        text, object_hook=lambda it: getattr(torch, it["dtype"]) if it else next(tensors)
    )
    return list(as_tuple(operators[name](operators[name].bind(*arguments))))


def with_storable_arguments(op: Operator) -> Callable[..., Any]:
    unchanged = torch.library.get_kernel(op.overloads.default, "Functionalize")

    def kernel(keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
        call = op.bind(*args, **kwargs)
        if not compiling_a_package() or all(map(_is_storable, call)):
            return unchanged.call_boxed(keyset, *args, **kwargs)
        inputs = [each for each in op.inputs(call) if each is not None]
        return as_returned(torch.ops.redux._from_text(inputs, json.dumps([op.name, *call], default=_to_json)))

    return kernel
