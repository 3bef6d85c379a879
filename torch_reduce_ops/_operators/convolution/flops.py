"""Tells torch's `FlopCounterMode` what our convolutions cost. It is imported along with that counter.

Each formula counts two for a multiply-add, as torch does. The counter passes the shapes of the tensors.
"""

import math
from typing import Any

import torch
from torch import Size
from torch.utils.flop_counter import register_flop_formula

from torch_reduce_ops._runtime.rules import OPERATORS

_redux = torch.ops.redux


def _flops(batch: Size, weight: Size) -> int:
    """Every position of the batch meets every element of the weight once."""
    return 2 * batch[0] * math.prod(batch[2:]) * math.prod(weight)


@register_flop_formula([_redux.convolution, _redux._tf32_convolution])
def _convolution_flops(*args: Any, out_shape: Size, **options: Any) -> int:
    call = OPERATORS["convolution"].bind(*args, **options)
    return _flops(call.input if call.transposed else out_shape, call.weight)


@register_flop_formula([_redux._convolution_weight_gradient, _redux._tf32_convolution_weight_gradient])
def _weight_gradient_flops(input: Size, grad: Size, *options: Any, out_shape: Size) -> int:
    return _flops(grad, out_shape)
