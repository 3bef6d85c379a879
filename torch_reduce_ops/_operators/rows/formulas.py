"""The definition of every row operator and its gradient, in torch operators on matrices of (rows, length).

Each written operation rounds once, so the order of operations here fixes the bits. The Triton kernels and
csrc/common/rows/formulas.h make the same operations in the same order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import roundable, widened
from torch_reduce_ops._core.elementary import exp, log

from .problem import (
    CENTRED_NORMS,
    NORMS,
    SMALL_PIVOT,
    TINY_SQUARES,
    VARIANCE_SCALE,
    VARIANCES,
    Formula,
    Rows,
)


def _one_hot(x: Tensor, target: Tensor) -> Tensor:
    """Returns a tensor like `x` that is 1 at each row's target, and 0 elsewhere."""
    return torch.zeros_like(x).scatter_(1, target, 1)


class Primitives(NamedTuple):
    """The operations that the formulas are built from. `sum` and `amax` reduce the last dim, and keep it.

    torch's own `sum`, `amax`, `sqrt` and `exp` need not give the kernels' bits, so callers supply them. The
    defaults of `exp` and `one_hot` are replaced only where a row is cut across ranks (across_classes.py).
    """

    sum: Callable[[Tensor], Tensor]
    amax: Callable[[Tensor], Tensor]
    sqrt: Callable[[Tensor], Tensor]
    exp: Callable[[Tensor], Tensor] = exp
    one_hot: Callable[[Tensor, Tensor], Tensor] = _one_hot

    def mean(self, values: Tensor) -> Tensor:
        return divided(self.sum(values), values.shape[-1])

    def centred(self, values: Tensor) -> Tensor:
        return values - self.mean(values)


def divided(tensor: Tensor, number: float) -> Tensor:
    """Returns `tensor / number`. Given a plain number, torch on a GPU would multiply by its reciprocal."""
    return tensor / torch.full_like(tensor, number)


def over_classes(
    formula: Formula, ops: Primitives, x: Tensor, grad: Tensor | None, target: Any, ignore_index: int
) -> Tensor:
    """Returns a softmax, a logsumexp or the losses. Given `grad`, it returns the input's gradient.

    `grad` is the result's gradient. `x` is the input, except that a softmax's gradient takes its result.
    """
    if grad is not None and formula is Formula.SOFTMAX:
        return (grad - ops.sum(grad * x)) * x
    if grad is not None and formula is Formula.LOG_SOFTMAX:
        return grad - ops.exp(x) * ops.sum(grad)

    row_max = ops.amax(x)
    shifted = x - row_max
    exps = ops.exp(shifted)
    exp_sum = ops.sum(exps)
    if formula is Formula.SOFTMAX:
        return exps * exp_sum.reciprocal()
    if formula is Formula.LOG_SOFTMAX:
        return shifted - log(exp_sum)
    if formula is Formula.LOGSUMEXP:
        if grad is None:
            return torch.where(row_max.isinf(), row_max, row_max + log(exp_sum))
        return exps * torch.where(row_max.isinf(), 1, exp_sum.reciprocal()) * grad

    ignored = target == ignore_index
    one_hot = ops.one_hot(x, target.masked_fill(ignored, 0))
    if grad is None:
        shifted_at_target = ops.sum(shifted.masked_fill(one_hot == 0, 0))
        return (-(shifted_at_target - log(exp_sum))).masked_fill(ignored, 0)
    return ((exps * exp_sum.reciprocal() - one_hot) * grad).masked_fill(ignored, 0)


def _pivot(x: Tensor) -> Tensor:
    """Returns the number to subtract from each row before its mean is taken.

    Without it, a large mean would round away the differences between the elements. The pivot is whichever
    of the row's first, middle and last elements is nearest to zero, or zero if their signs differ.
    """
    first, middle, last = x[:, :1], x.narrow(1, x.shape[1] // 2, 1), x[:, -1:]
    low, high = first.minimum(middle).minimum(last), first.maximum(middle).maximum(last)
    return torch.where(low > 0, low, torch.where(high < 0, high, 0))


def _variance(rows: Rows, ops: Primitives, x: Tensor, row_grad: Tensor) -> Tensor:
    """Computes `var` or `std`, forward or backward."""
    pivot, divisor = _pivot(x), rows.eps_or_divisor
    centred = ops.centred(x - pivot)
    if rows.backward and rows.formula is Formula.VAR:
        return centred * divided(2 * row_grad, divisor)
    squares = ops.sum(centred * centred)
    scale = torch.ones_like(squares)
    if squares.dtype == torch.float32:  # A row whose squares are out of range starts again, scaled.
        scale.masked_fill_(~squares.isfinite(), 1 / VARIANCE_SCALE)
        scale.masked_fill_((squares < TINY_SQUARES) & (pivot.abs() < SMALL_PIVOT), VARIANCE_SCALE)
        centred = ops.centred(x * scale - pivot * scale)
        squares = ops.sum(centred * centred)
    variance = divided(squares, divisor)
    if rows.backward:
        return centred * (row_grad / (ops.sqrt(variance) * divisor)).masked_fill(variance == 0, 0)
    return (variance / scale if rows.formula is Formula.VAR else ops.sqrt(variance)) / scale


def _norm(
    rows: Rows,
    ops: Primitives,
    x: Tensor,
    grad: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    parameter_grads: Tensor | None,
) -> Tensor:
    """Returns a norm's result, or in the backward pass its input's gradient.

    If `parameter_grads` is given, the backward pass also writes the weight's and any bias's gradient there.
    """
    centres = rows.formula in CENTRED_NORMS
    centred = ops.centred(x - _pivot(x)) if centres else x
    inverse_std = ops.sqrt(ops.mean(centred * centred) + rows.eps_or_divisor).reciprocal()
    x_hat = centred * inverse_std
    if not rows.backward:
        weighted = x_hat if weight is None else x_hat * weight
        return weighted if bias is None else weighted + bias
    if parameter_grads is not None:
        for total, terms in zip(parameter_grads.detach(), [grad * x_hat, grad], strict=False):
            if rows.formula is Formula.GROUP_NORM:  # First over each channel's positions, by sample.
                terms = ops.sum(terms.view(rows.count // rows.groups, len(total), -1)).squeeze(-1)
            total.copy_(ops.sum(terms.T).squeeze(-1))
    weighted_grad = grad if weight is None else grad * weight
    centred_grad = ops.centred(weighted_grad) if centres else weighted_grad
    return (centred_grad - x_hat * ops.mean(weighted_grad * x_hat)) * inverse_std


def evaluate(
    rows: Rows,
    ops: Primitives,
    input: Tensor,
    grad: Any,
    row_grad: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    target: Any,
    out: Tensor,
    parameter_grads: Tensor | None,
) -> None:
    """Does the work of a row kernel in torch operators, and writes the result to `out`.

    The tensors are those of BUFFERS in problem.py. As a kernel would, it ignores their own shapes, and reads
    their memory with the sizes and strides in `rows`.
    """

    def read(tensor: Tensor | None, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        if tensor is None:
            return None
        view = tensor.detach().as_strided(shape, strides)
        return view.to(widened(rows.element)) if view.is_floating_point() else view

    def read_parameter(tensor: Tensor | None) -> Any:
        if tensor is None or rows.formula is not Formula.GROUP_NORM:
            return read(tensor, (rows.length,), (1,))
        by_channel = rows.count // rows.groups, rows.groups, rows.channels, rows.length // rows.channels
        return read(tensor, by_channel, (0, rows.channels, 1, 0)).reshape(rows.count, rows.length)

    x = read(input, (rows.count, rows.length), (rows.input_stride, 1))
    grad = read(grad, (rows.count, rows.length), (rows.grad_stride, 1))
    row_grad, target = read(row_grad, (rows.count, 1), (1, 0)), read(target, (rows.count, 1), (1, 0))
    with torch.autocast(out.device.type, enabled=False):
        if rows.formula in NORMS:
            result = _norm(rows, ops, x, grad, read_parameter(weight), read_parameter(bias), parameter_grads)
        elif rows.formula in VARIANCES:
            result = _variance(rows, ops, x, row_grad)
        else:
            result_grad = grad if rows.reads_grad else row_grad
            result = over_classes(rows.formula, ops, x, result_grad, target, rows.ignore_index)
    out.detach().as_strided(result.shape, (result.shape[1], 1)).copy_(roundable(result, out.dtype))
