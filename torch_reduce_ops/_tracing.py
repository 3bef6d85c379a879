"""The form in which a call enters a functional graph, for torch.compile and AOTInductor."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._calls import Options, call, parse_options
from ._dtypes import dtype_name
from ._reductions import REDUCTIONS, Reduction
from ._shapes import Operand, check_out
from ._torch_private import KeySet, Operator, compiling_a_package


def writing_a_copy(name: str, functional: Operator) -> Callable[..., None]:
    """Inductor may give a mutated argument the memory of an input, which `.out` would refuse."""

    def kernel(*args: Any, out: Tensor, **kwargs: Any) -> None:
        result = functional(*args, **kwargs)
        check_out(name, Operand.of(out), result.shape, result.dtype, result.device)
        out.copy_(result)

    return kernel


def call_from_text(input: Tensor, text: str) -> Tensor:
    """The kernel of `redux::_from_text`. Stored packages hold this JSON, so its form may not change."""
    name, dim, keepdim, dtype, ord = json.loads(text)
    return call(REDUCTIONS[name], input, Options(dim, keepdim, dtype and getattr(torch, dtype), ord))


def with_storable_arguments(reduction: Reduction) -> Callable[..., Tensor]:
    """AOTInductor cannot store an infinity, and reads a dtype or an empty list back as something else."""
    unchanged = torch.library.get_kernel(f"redux::{reduction.name}", "Functionalize")

    def kernel(keyset: KeySet, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not compiling_a_package():
            return unchanged.call_boxed(keyset, input, *args, **kwargs)  # type: ignore[no-any-return]
        dim, keepdim, dtype, ord = parse_options(reduction, *args, **kwargs)
        text = json.dumps([reduction.name, dim, keepdim, dtype and dtype_name(dtype), ord], default=int)
        return torch.ops.redux._from_text(input, text)  # type: ignore[no-any-return]

    return kernel
