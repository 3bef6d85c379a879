"""What the passes compute of each element.

`s` holds what is known of the row. It starts with the row's maximum, or with the two numbers that centre it:
a pivot, and the mean of the row once it is moved by that.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from torch_reduce_ops._backends.triton.elementary import exp
from torch_reduce_ops._backends.triton.reducers import multiply


@triton.jit
def the_x(x, grad, weight, bias, column, s):
    return x


@triton.jit
def the_grad(x, grad, weight, bias, column, s):
    return grad


@triton.jit
def the_exp(x, grad, weight, bias, column, s):
    return exp(x - s[0])


@triton.jit
def scaled_exp(x, grad, weight, bias, column, s):
    return multiply(exp(x - s[0]), s[1])


@triton.jit
def log_softmax(x, grad, weight, bias, column, s):
    return (x - s[0]) - s[1]


@triton.jit
def logsumexp_gradient(x, grad, weight, bias, column, s):
    return multiply(multiply(exp(x - s[0]), s[1]), s[2])


@triton.jit
def cross_entropy_gradient(x, grad, weight, bias, column, s):
    return tl.where(
        s[3] < 0, 0.0, multiply(multiply(exp(x - s[0]), s[1]) - (column == s[3]).to(x.dtype), s[2])
    )


@triton.jit
def grad_times_x(x, grad, weight, bias, column, s):
    return multiply(grad, x)


@triton.jit
def softmax_gradient(x, grad, weight, bias, column, s):
    return multiply(grad - s[0], x)


@triton.jit
def log_softmax_gradient(x, grad, weight, bias, column, s):
    return grad - multiply(exp(x), s[0])


@triton.jit
def moved(x, grad, weight, bias, column, s):
    return x - s[0]


@triton.jit
def square(x, grad, weight, bias, column, s):
    centred = (x - s[0]) - s[1]
    return multiply(centred, centred)


@triton.jit
def centred_times(x, grad, weight, bias, column, s):
    return multiply((x - s[0]) - s[1], s[2])


# A variance's row may be multiplied by a power of two, which is the last of `s`. Its pivot has been already.


@triton.jit
def scaled_moved(x, grad, weight, bias, column, s):
    return multiply(x, s[1]) - s[0]


@triton.jit
def scaled_square(x, grad, weight, bias, column, s):
    return square(multiply(x, s[2]), grad, weight, bias, column, s)


@triton.jit
def scaled_centred_times(x, grad, weight, bias, column, s):
    return centred_times(multiply(x, s[3]), grad, weight, bias, column, s)


@triton.jit
def affine(x, grad, weight, bias, column, s):
    return multiply(centred_times(x, grad, weight, bias, column, s), weight) + bias


@triton.jit
def scaled_grad(x, grad, weight, bias, column, s):
    return multiply(grad, weight)


@triton.jit
def along(x, grad, weight, bias, column, s):
    return multiply(multiply(grad, weight), centred_times(x, grad, weight, bias, column, s))


@triton.jit
def weight_term(x, grad, weight, bias, column, s):
    return multiply(grad, centred_times(x, grad, weight, bias, column, s))


@triton.jit
def norm_gradient(x, grad, weight, bias, column, s):
    normal = centred_times(x, grad, weight, bias, column, s)
    return multiply((multiply(grad, weight) - s[3]) - multiply(normal, s[4]), s[2])
