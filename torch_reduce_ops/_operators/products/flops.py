"""Tells torch's `FlopCounterMode` what our products cost. It is imported along with that counter."""

import math
from typing import Any

import torch
from torch import Size
from torch.utils.flop_counter import register_flop_formula

_redux = torch.ops.redux


@register_flop_formula([_redux.matmul, _redux.linear, _redux._tf32_matmul, _redux._tf32_linear])
def _product_flops(input: Size, *others: Any, out_shape: Size, **options: Any) -> int:
    """Counts two for each multiply-add, as torch does. The counter passes the shapes of the tensors."""
    return 2 * math.prod(out_shape) * input[-1]
