"""The elementwise functions of the Triton row operators, which passes.py sums or writes over each row.

Each function takes an Element, and then the values that earlier passes have computed for the row. A row is
centred in two steps, so that a large mean costs no precision (../formulas.py). First its `pivot` is
subtracted: whichever of its first, middle and last elements is nearest to zero, or zero if their signs
differ. Then `shifted_mean` is subtracted, which is the mean of what is left. An RMS norm does not centre, so
it passes zero for both.

`multiply` is a product that is rounded by itself, and never fused with an addition.
"""

# mypy: disable-error-code="no-untyped-def"
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.elementary import exp
from torch_reduce_ops._backends.triton.reducers import multiply


class Element(NamedTuple):
    """All that a pass may read at one column of a row.

    Triton works on many columns of many rows at once, so each field is a tensor that broadcasts to that tile.
    """

    x: Any
    grad: Any
    weight: Any
    bias: Any
    column: Any


@triton.jit
def x(element):
    return element.x


@triton.jit
def grad(element):
    return element.grad


# Softmaxes, logsumexp and cross-entropy.


@triton.jit
def shifted_exp(element, row_max):
    return exp(element.x - row_max)


@triton.jit
def softmax(element, row_max, inverse_sum):
    return multiply(exp(element.x - row_max), inverse_sum)


@triton.jit
def log_softmax(element, row_max, log_sum):
    return (element.x - row_max) - log_sum


@triton.jit
def logsumexp_gradient(element, row_max, inverse_sum, row_grad):
    return multiply(softmax(element, row_max, inverse_sum), row_grad)


@triton.jit
def cross_entropy_gradient(element, row_max, inverse_sum, row_grad, target):
    """`target` is negative if the row is ignored."""
    is_ignored = target < 0
    slope = softmax(element, row_max, inverse_sum) - (element.column == target).to(element.x.dtype)
    return tl.where(is_ignored, 0.0, multiply(slope, row_grad))


# The backward pass of a softmax, where `x` is the result of the forward pass.


@triton.jit
def grad_times_x(element):
    return multiply(element.grad, element.x)


@triton.jit
def softmax_gradient(element, sum_of_grad_times_x):
    return multiply(element.grad - sum_of_grad_times_x, element.x)


@triton.jit
def log_softmax_gradient(element, sum_of_grad):
    return element.grad - multiply(exp(element.x), sum_of_grad)


# Centring, for variances and norms.


@triton.jit
def shifted(element, pivot):
    return element.x - pivot


@triton.jit
def centred_square(element, pivot, shifted_mean):
    centred = (element.x - pivot) - shifted_mean
    return multiply(centred, centred)


@triton.jit
def centred_times(element, pivot, shifted_mean, factor):
    """`factor` is one number per row: `inverse_std` in a norm, or the slope in a variance's backward pass."""
    return multiply((element.x - pivot) - shifted_mean, factor)


# The same for a variance whose row is multiplied by `scale`. That is a power of two, which keeps a float32
# row's squares from overflowing or underflowing (variances.py). `pivot` is already scaled.


@triton.jit
def scaled_shifted(element, scale, pivot):
    return multiply(element.x, scale) - pivot


@triton.jit
def scaled_centred_square(element, scale, pivot, shifted_mean):
    centred = scaled_shifted(element, scale, pivot) - shifted_mean
    return multiply(centred, centred)


@triton.jit
def scaled_centred_times(element, scale, pivot, shifted_mean, factor):
    return multiply(scaled_shifted(element, scale, pivot) - shifted_mean, factor)


# Normalization layers ("norms"), such as layer norm and RMS norm. `x_hat` is the normalized input, before the
# weight and the bias.


@triton.jit
def norm(element, pivot, shifted_mean, inverse_std):
    """Returns the layer's output, `x_hat * weight + bias`."""
    return multiply(centred_times(element, pivot, shifted_mean, inverse_std), element.weight) + element.bias


@triton.jit
def weighted_grad(element):
    return multiply(element.grad, element.weight)


@triton.jit
def weighted_grad_times_x_hat(element, pivot, shifted_mean, inverse_std):
    return multiply(weighted_grad(element), centred_times(element, pivot, shifted_mean, inverse_std))


@triton.jit
def grad_times_x_hat(element, pivot, shifted_mean, inverse_std):
    return multiply(element.grad, centred_times(element, pivot, shifted_mean, inverse_std))


@triton.jit
def norm_gradient(element, pivot, shifted_mean, inverse_std, grad_mean, projection):
    """`grad_mean` is the row's mean of `weighted_grad`, and `projection` that of its product with x_hat."""
    x_hat = centred_times(element, pivot, shifted_mean, inverse_std)
    return multiply((weighted_grad(element) - grad_mean) - multiply(x_hat, projection), inverse_std)
