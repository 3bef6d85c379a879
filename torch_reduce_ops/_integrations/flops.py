"""Tells `FlopCounterMode` what our products and attention cost.

This module is imported when torch's own FLOP counter is.
The counts are those that torch gives the same calls: two for each multiply-add, and nothing for a softmax.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from torch_reduce_ops._runtime.registration import for_each_operator
from torch_reduce_ops._runtime.rules import Operator

Shape = Sequence[int]


def _product(input: Shape, *_: Any, out_shape: Shape, **options: Any) -> int:
    return 2 * math.prod(out_shape) * input[-1]


def _attention(query: Shape, key: Shape, *_: Any, out_shape: Shape, **options: Any) -> int:
    return 2 * math.prod(out_shape[:-1]) * key[-2] * (query[-1] + out_shape[-1])


def _attention_backward(query: Shape, key: Shape, value: Shape, *_: Any, **options: Any) -> int:
    """The scores again, and two gradients for each of the two products."""
    return 2 * math.prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])


_FORMULAS: dict[str, Callable[..., int]] = {
    "matmul": _product,
    "linear": _product,
    "scaled_dot_product_attention": _attention,
    "_attention_backward": _attention_backward,
}


def _register(op: Operator) -> None:
    if op.name in _FORMULAS:
        register_flop_formula(getattr(torch.ops.redux, op.name))(_FORMULAS[op.name])


for_each_operator(_register)
