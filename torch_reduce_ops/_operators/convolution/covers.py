"""The covers of torch's convolutions and of their gradients.

A *cover* replaces the kernel of one of torch's operators while `invariant` is on (`_runtime/covers.py`). All
of torch's convolution functions and modules reach the two operators here. The covers lie below autograd, so
torch still saves the same tensors for the backward pass.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_reduce_ops._runtime.covers import FastPath, covers

from .rules import allows_tf32, gradients_of, operator_named
from .shapes import ConvolutionCall

_DIFFERENTIABLE = "input", "weight", "bias"


@covers("convolution", fast_path=FastPath("redirect_convolution", "redux::convolution"))
@covers("_convolution")
def _convolution(input: Tensor, *others: Any) -> Any:
    """Ignores the last arguments of `_convolution`, which traced programs call. They are flags for cuDNN."""
    call = ConvolutionCall(input, *others[: len(ConvolutionCall._fields) - 1])
    return operator_named("convolution", allows_tf32(input))(call)


@covers("convolution_backward")
def _convolution_backward(
    grad: Tensor, input: Tensor, weight: Tensor, _bias_sizes: Any, *options: Any
) -> Any:
    """Returns three gradients. The last of `options` has a flag for each, which says whether it is wanted."""
    wanted: Sequence[bool] = options[-1]
    call = ConvolutionCall(input, weight, None, *options[:-1])
    if grad.numel() == 0:
        return NotImplemented
    gradients = gradients_of(
        call, grad, list(itertools.compress(_DIFFERENTIABLE, wanted)), allows_tf32(input)
    )
    return tuple(map(gradients.get, _DIFFERENTIABLE))
