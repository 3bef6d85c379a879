"""The row operators' derivatives. Values come from the fused backward kernels, and the derivatives of
those from the same formulas in differentiable operators, whose sums are in the fixed order."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import converted, widened
from torch_reduce_ops._runtime.autograd import may_be_differentiated, with_derivatives_of

from ..broadcasting import broadcast, sum_over, sum_to_shape
from .composed import exact_root
from .formulas import divided
from .plan import RowCall
from .problem import CENTRED_NORMS, NORMS, PARAMETERS, SOFTMAXES, Formula


class Saved(NamedTuple):
    call: RowCall
    x: Tensor  # The input; for a softmax, its result.
    weight: Tensor | None = None
    target: Tensor | None = None

    def sum(self, values: Tensor) -> Tensor:
        """Over each row, keeping its dims."""
        return sum_over(values, self.call.dims)

    def spread(self, per_row: Tensor) -> Tensor:
        return broadcast(per_row, self.x.shape)

    def kept(self, per_row: Tensor) -> Tensor:
        return per_row.reshape(
            [1 if dim in self.call.dims else size for dim, size in enumerate(self.x.shape)]
        )

    @property
    def length(self) -> int:
        return math.prod([self.x.shape[dim] for dim in self.call.dims])

    def mean(self, values: Tensor) -> Tensor:
        return self.spread(divided(self.sum(values), self.length))

    def centred(self, values: Tensor) -> Tensor:
        """The second mean is what rounding left of the first."""
        values = values - self.mean(values)
        return values - self.mean(values)

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        """In which a norm's weight or bias broadcasts against the input."""
        if self.call.formula is Formula.GROUP_NORM:
            return *self.x.shape[-3:-1], 1
        return tuple(self.x.shape[self.call.dims[0] :])

    def softmax(self, values: Tensor) -> Tensor:
        dims = self.call.dims or (0,)
        last = tuple(range(-len(dims), 0))
        moved = torch.atleast_1d(values).movedim(dims, last)
        flat: Tensor = torch.ops.redux.softmax.default(moved.flatten(last[0]), -1)
        return flat.view(moved.shape).movedim(last, dims).reshape(values.shape)


def _root(values: Tensor) -> Tensor:
    """The second factor is exactly 1, and carries the derivatives."""
    constant = values.detach()
    return exact_root(constant) * (values / constant).sqrt()


def _wide(saved: Saved, tensor: Tensor) -> Tensor:
    return converted(tensor, widened(saved.call.element))


def normalized(saved: Saved) -> tuple[Tensor, Tensor]:
    """A norm's input before its weight, and the factor `r`."""
    x = _wide(saved, saved.x)
    centred = saved.centred(x) if saved.call.formula in CENTRED_NORMS else x
    r = saved.spread(
        _root(divided(saved.sum(centred * centred), saved.length) + saved.call.option).reciprocal()
    )
    return centred * r, r


def row_slope(saved: Saved) -> Tensor:
    """The derivative of a row's one result by each of its elements."""
    formula, x = saved.call.formula, _wide(saved, saved.x)
    if formula is Formula.LOGSUMEXP:
        return saved.softmax(x)
    if saved.target is not None:
        (dim,), target = saved.call.dims, saved.kept(saved.target.long())
        classes = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - dim - 1))
        return (saved.softmax(x) - (classes == target).to(x.dtype)).masked_fill(
            target == saved.call.ignore_index, 0
        )
    centred = saved.centred(x.double())  # The squares of float32 numbers may be out of its range.
    divisor: Any = torch.sym_max(saved.length - saved.call.option, 0.0)
    if formula is Formula.VAR:
        return divided(2 * centred, divisor).to(x.dtype)
    var = divided(saved.sum(centred * centred), divisor)
    slope = centred / saved.spread(_root(var.masked_fill(var == 0, 1)) * divisor)
    return slope.masked_fill(var == 0, 0).to(x.dtype)


def along_rows(saved: Saved, vector: Tensor, transposed: bool) -> Tensor:
    """The product of each row's Jacobian with a vector, for an operator that keeps its input's shape."""
    formula, x, vector = saved.call.formula, _wide(saved, saved.x), _wide(saved, vector)
    if formula is Formula.SOFTMAX:
        return (vector - saved.spread(saved.sum(vector * x))) * x
    if formula is Formula.LOG_SOFTMAX:
        shares = saved.softmax(x)  # The same as exp(x), since x is a log_softmax.
        return vector - (
            shares * saved.spread(saved.sum(vector))
            if transposed
            else saved.spread(saved.sum(shares * vector))
        )
    normal, r = normalized(saved)
    centred = vector - saved.mean(vector) if formula in CENTRED_NORMS else vector
    return (centred - normal * saved.mean(vector * normal)) * r


def weighted(saved: Saved, values: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return _wide(saved, values)
    return _wide(saved, values) * broadcast(_wide(saved, weight).reshape(saved.parameter_shape), values.shape)


def gradient(saved: Saved, grad: Tensor, dtype: torch.dtype, for_parameters: bool = False) -> list[Tensor]:
    """The input's, and with `for_parameters` the weight's and any bias's, which are flat and wide."""
    call, per_row = saved.call, saved.call.formula not in SOFTMAXES + NORMS
    tensors = [saved.x, None if per_row else grad, grad if per_row else None, saved.weight, saved.target]
    options = call.formula.name, list(call.dims), call.element, call.option, call.ignore_index, dtype
    of_input, of_parameters = torch.ops.redux._row_backward.default(*tensors, *options, for_parameters)
    values = [
        of_input,
        *(of_parameters[at] for at in range(PARAMETERS[call.formula] if for_parameters else 0)),
    ]
    if not may_be_differentiated(tensors):
        return values
    if per_row:
        twins = [row_slope(saved) * saved.spread(saved.kept(_wide(saved, grad)))]
    else:
        twins = [along_rows(saved, weighted(saved, grad, saved.weight), transposed=True)]
    if for_parameters:
        terms = [_wide(saved, grad) * normalized(saved)[0], _wide(saved, grad)][: len(values) - 1]
        twins += [sum_to_shape(each, saved.parameter_shape).reshape(-1) for each in terms]
    return [with_derivatives_of(value, twin) for value, twin in zip(values, twins, strict=True)]
