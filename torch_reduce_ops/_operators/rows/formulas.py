"""The definition of every row operator and its gradient, over wide tensors of (rows, length)."""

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
    SOFTMAXES,
    TINY_SQUARES,
    VARIANCE_SCALE,
    VARIANCES,
    Formula,
    Rows,
)


class Steps(NamedTuple):
    """The three steps that are not elementwise torch operators. The first two keep their dim."""

    sum: Callable[[Tensor], Tensor]
    amax: Callable[[Tensor], Tensor]
    sqrt: Callable[[Tensor], Tensor]


class _Call(NamedTuple):
    rows: Rows
    steps: Steps
    x: Tensor
    grad: Tensor
    row_grad: Tensor
    weight: Tensor | None
    bias: Tensor | None
    target: Tensor

    def mean(self, values: Tensor) -> Tensor:
        return divided(self.steps.sum(values), self.rows.length)

    def centred(self, values: Tensor) -> Tensor:
        return values - self.mean(values)


def divided(tensor: Tensor, number: float) -> Tensor:
    """On a GPU, torch would multiply by the number's reciprocal."""
    return tensor / torch.full_like(tensor, number)


def _exponentials(c: _Call) -> Tensor:
    formula, m = c.rows.formula, c.steps.amax(c.x)
    exps = exp(c.x - m)
    s = c.steps.sum(exps)
    if formula is Formula.SOFTMAX:
        return exps * s.reciprocal()
    if formula is Formula.LOG_SOFTMAX:
        return (c.x - m) - log(s)
    if formula is Formula.LOGSUMEXP:
        if c.rows.backward:
            return exps * torch.where(m.isinf(), 1, s.reciprocal()) * c.row_grad
        return torch.where(m.isinf(), m, m + log(s))
    ignored = c.target == c.rows.ignore_index
    target = c.target.masked_fill(ignored, 0)
    if c.rows.backward:
        loss = (exps * s.reciprocal() - torch.zeros_like(exps).scatter_(1, target, 1)) * c.row_grad
    else:
        loss = -((c.x.gather(1, target) - m) - log(s))
    return loss.masked_fill(ignored, 0)


def _softmax_backward(c: _Call) -> Tensor:
    if c.rows.formula is Formula.SOFTMAX:
        return (c.grad - c.steps.sum(c.grad * c.x)) * c.x
    return c.grad - exp(c.x) * c.steps.sum(c.grad)


def _pivot(x: Tensor) -> Tensor:
    """Of each row's first, middle and last elements the one nearest to zero, or zero if their signs differ.

    A row is moved by it before its mean is taken, so that a large mean rounds away none of the spread.
    """
    first, middle, last = x[:, :1], x[:, x.shape[1] // 2 :][:, :1], x[:, -1:]
    low, high = first.minimum(middle).minimum(last), first.maximum(middle).maximum(last)
    return torch.where(low > 0, low, torch.where(high < 0, high, 0))


def _variance(c: _Call) -> Tensor:
    pivot, divisor = _pivot(c.x), c.rows.constant
    centred = c.centred(c.x - pivot)
    if c.rows.backward and c.rows.formula is Formula.VAR:
        return centred * divided(2 * c.row_grad, divisor)
    squares = c.steps.sum(centred * centred)
    scale = torch.ones_like(squares)
    if squares.dtype == torch.float32:
        scale.masked_fill_(~squares.isfinite(), 1 / VARIANCE_SCALE)
        scale.masked_fill_((squares < TINY_SQUARES) & (pivot.abs() < SMALL_PIVOT), VARIANCE_SCALE)
        centred = c.centred(c.x * scale - pivot * scale)
        squares = c.steps.sum(centred * centred)
    var = divided(squares, divisor)
    if c.rows.backward:
        return centred * (c.row_grad / (c.steps.sqrt(var) * divisor)).masked_fill(var == 0, 0)
    return (var / scale if c.rows.formula is Formula.VAR else c.steps.sqrt(var)) / scale


def _write(destination: Tensor, rows: Tensor) -> None:
    """Its memory holds row after row, in whatever order its dims are numbered."""
    destination.detach().as_strided(rows.shape, (rows.shape[1], 1)).copy_(rows)


def _norm(c: _Call, parameter_grads: Tensor | None) -> Tensor:
    centres = c.rows.formula in CENTRED_NORMS
    centred = c.centred(c.x - _pivot(c.x)) if centres else c.x
    r = c.steps.sqrt(c.mean(centred * centred) + c.rows.constant).reciprocal()
    normal = centred * r
    if not c.rows.backward:
        scaled = normal if c.weight is None else normal * c.weight
        return scaled if c.bias is None else scaled + c.bias
    if parameter_grads is not None:
        for total, terms in zip(parameter_grads.detach(), [c.grad * normal, c.grad], strict=False):
            if c.rows.formula is Formula.GROUP_NORM:
                by_channel = terms.view(c.rows.count // c.rows.groups, len(total), -1)
                terms = c.steps.sum(by_channel).squeeze(-1)
            total.copy_(c.steps.sum(terms.T).squeeze(-1))
    scaled = c.grad if c.weight is None else c.grad * c.weight
    return ((scaled - c.mean(scaled) if centres else scaled) - normal * c.mean(scaled * normal)) * r


def evaluate(rows: Rows, steps: Steps, *tensors: Tensor | None) -> None:
    """A kernel's `run`."""
    shape, wide = (rows.count, rows.length), widened(rows.element)
    *inputs, out, parameter_grads = rows.places.find(tensors)
    layouts = [(shape, (rows.input_stride, 1)), (shape, (rows.grad_stride, 1))]
    per_row, samples = ((rows.count, 1), (1, 0)), rows.count // rows.groups
    per_column: Any = (rows.length,), (1,)
    if rows.formula is Formula.GROUP_NORM:
        sizes = samples, rows.groups, rows.channels, rows.length // rows.channels
        per_column = sizes, (0, rows.channels, 1, 0)
    views: list[Any] = [
        None
        if each is None
        else each.detach().as_strided(*layout).to(wide if each.is_floating_point() else each.dtype)
        for each, layout in zip(inputs, [*layouts, per_row, per_column, per_column, per_row], strict=True)
    ]
    if rows.formula is Formula.GROUP_NORM:
        views = [each.reshape(shape) if each is not None else None for each in views]
    call = _Call(rows, steps, *views)
    with torch.autocast(out.device.type, enabled=False):
        if rows.formula in NORMS:
            result = _norm(call, parameter_grads)
        elif rows.formula in VARIANCES:
            result = _variance(call)
        else:
            result = (
                _softmax_backward(call)
                if rows.formula in SOFTMAXES and rows.backward
                else _exponentials(call)
            )
    _write(out, roundable(result, out.dtype))
