"""Rewrites two sorts of call as they enter the functional graph that torch.compile and AOTInductor trace.

A call with `out=` becomes the plain call and a copy. A call with an argument that AOTInductor cannot store
becomes a call of `redux::_from_text`, which carries its arguments as JSON (call_text.py).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.operand import Operand, check_out
from .._core.torch_private.compiler import is_aot_compiling
from .._core.torch_private.lookup import KeySet
from . import call_text
from .rules import OPERATORS, Operator, as_returned, as_tuple


def write_a_copy(op: Operator[Any], mode: Any, _: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
    """Traces a call with `out=` as the plain call followed by a copy.

    Inductor may give a mutated argument the memory of an input, and the `.out` overload would refuse that.
    """
    out = kwargs["out"]
    with mode:
        result = op(op.bind(*args, **kwargs))
        check_out(op.name, Operand.of(out), Operand.of(result))
        out.copy_(result)


def _is_storable(argument: Any) -> bool:
    """Whether AOTInductor can store an argument. It has no infinity, and misreads dtypes and empty lists."""
    if isinstance(argument, list):
        return bool(argument)
    return math.isfinite(argument) if isinstance(argument, float) else not isinstance(argument, torch.dtype)


def call_from_text(inputs: Sequence[Tensor], text: str) -> list[Tensor]:
    """The kernel of `redux::_from_text`, which makes the call that the text describes."""
    name, *arguments = call_text.read(text, tensors=inputs)
    op = OPERATORS[name]
    return list(as_tuple(op(op.bind(*arguments))))


def with_storable_arguments(op: Operator[Any]) -> Callable[..., Any]:
    """Returns a Functionalize kernel, which writes a call as text if AOTInductor could not store it."""
    original_kernel = torch.library.get_kernel(op.overloads.default, "Functionalize")

    def kernel(keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
        call = op.bind(*args, **kwargs)
        if not is_aot_compiling() or all(map(_is_storable, op.arguments(call))):
            return original_kernel.call_boxed(keyset, *args, **kwargs)
        inputs = list(op.tensors(call).values())
        return as_returned(torch.ops.redux._from_text(inputs, call_text.write(op, call)))

    return kernel
