"""How each library is asked for a row operator. Every function takes the input, then the case's operands."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from .cases import NORMS, Case

Function = Callable[..., Any]
_EPS = 1e-5  # The libraries' defaults differ.


def with_arguments(case: Case, function: Function) -> Function:
    """For a function with torch's signature."""
    if case.op == "cross_entropy":
        return lambda input, target: function(input, target, reduction="none")
    if case.op in NORMS:
        shape = case.shape[case.dims[0] :]
        return lambda input, *parameters: function(input, shape, *parameters, eps=_EPS)
    dim = case.dims[0] if len(case.dims) == 1 else case.dims
    return lambda input: function(input, dim)


def eager(case: Case) -> Function:
    return with_arguments(case, getattr(F if case.op in (*NORMS, "cross_entropy") else torch, case.op))


def _quack(case: Case) -> Function | None:
    from quack import cross_entropy, rmsnorm, softmax
    from quack.rmsnorm import layernorm_fwd

    functions: dict[str, Function] = {
        "softmax": softmax,
        "cross_entropy": lambda input, target: cross_entropy(input, target, reduction="none"),
        "rms_norm": lambda input, weight: rmsnorm(input, weight, eps=_EPS),
    }
    # Its layer norm has no autograd. It takes only float32 parameters, converted here before the timing.
    if not case.backward:
        wide = cache(torch.Tensor.float)
        functions["layer_norm"] = lambda input, *both: layernorm_fwd(input, *map(wide, both), eps=_EPS)
    return functions.get(case.op)


def _liger(case: Case) -> Function | None:
    from liger_kernel.transformers.functional import liger_layer_norm, liger_rms_norm, liger_softmax

    # Its cross-entropy waits for the GPU, which a CUDA graph does not allow.
    functions: dict[str, Function] = {
        "softmax": liger_softmax,
        # In place, the backward would overwrite a gradient that later calls read.
        "rms_norm": lambda input, weight: liger_rms_norm(input, weight, _EPS, in_place=False),
        "layer_norm": lambda input, weight, bias: liger_layer_norm(input, weight, bias, _EPS),
    }
    return functions.get(case.op)


LIBRARIES = {"quack": _quack, "liger": _liger}


def library(case: Case, name: str) -> Function | None:
    """None if it lacks the operator. Both take only the rows of a matrix."""
    return LIBRARIES[name](case) if len(case.shape) == 2 and case.dims == (1,) else None
