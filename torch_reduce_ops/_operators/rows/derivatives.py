"""The derivatives of the row operators. A row is a set of elements that are reduced together.

A gradient's value always comes from the fused `_row_backward`. Forward mode, and the derivatives of a
gradient, come from the same formulas written in differentiable operators. Those use our own sums, whose order
is fixed (docs/order.md), so they too have the same bits on every device.
"""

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


class SavedRows(NamedTuple):
    """What a forward pass saved. Its methods act differentiably on the rows of any tensor shaped as `x`."""

    call: RowCall
    x: Tensor  # The input, or a softmax's result.
    weight: Tensor | None = None
    target: Tensor | None = None

    @property
    def length(self) -> int:
        return math.prod([self.x.shape[dim] for dim in self.call.dims])

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        """The shape in which a norm's weight or bias broadcasts against the input."""
        if self.call.formula is Formula.GROUP_NORM:
            return *self.x.shape[-3:-1], 1
        return tuple(self.x.shape[self.call.dims[0] :])

    def widen(self, tensor: Tensor) -> Tensor:
        """Converts to the dtype of the kernels' arithmetic."""
        return converted(tensor, widened(self.call.element))

    def sum(self, values: Tensor) -> Tensor:
        """Returns each row's sum, with the row's dims kept in size 1."""
        return sum_over(values, self.call.dims)

    def unsqueeze(self, per_row: Tensor) -> Tensor:
        """Gives a tensor with one number for each row the shape of a `sum`."""
        shape = [1 if dim in self.call.dims else size for dim, size in enumerate(self.x.shape)]
        return per_row.reshape(shape)

    def expand(self, per_row: Tensor) -> Tensor:
        """Repeats each row's number along its row."""
        return broadcast(per_row, self.x.shape)

    def mean(self, values: Tensor) -> Tensor:
        """Returns each row's mean, repeated along the row."""
        return self.expand(divided(self.sum(values), self.length))

    def centred(self, values: Tensor) -> Tensor:
        """Subtracts each row's mean, and then whatever mean rounding has left."""
        values = values - self.mean(values)
        return values - self.mean(values)

    def softmax(self, values: Tensor) -> Tensor:
        """Returns the softmax of each row, which may span several dims."""
        dims = self.call.dims or (0,)
        last_dims = tuple(range(-len(dims), 0))
        moved = torch.atleast_1d(values).movedim(dims, last_dims)
        flat: Tensor = torch.ops.redux.softmax.default(moved.flatten(last_dims[0]), -1)
        return flat.view(moved.shape).movedim(last_dims, dims).reshape(values.shape)


def _root(values: Tensor) -> Tensor:
    """Returns a correctly rounded square root that can be differentiated.

    `exact_root` has no derivative. So it is multiplied by a factor that equals 1, and carries the
    derivatives.
    """
    constant = values.detach()
    return exact_root(constant) * (values / constant).sqrt()


def normalized(saved: SavedRows) -> tuple[Tensor, Tensor]:
    """Returns a norm's result before its weight and bias, and the factor `1 / sqrt(variance + eps)` in it."""
    x = saved.widen(saved.x)
    centred = saved.centred(x) if saved.call.formula in CENTRED_NORMS else x
    variance = divided(saved.sum(centred * centred), saved.length)
    inverse_std = saved.expand(_root(variance + saved.call.eps_or_correction).reciprocal())
    return centred * inverse_std, inverse_std


def row_slope(saved: SavedRows) -> Tensor:
    """Returns the derivative of each row's one result with respect to each of the row's elements."""
    formula, x = saved.call.formula, saved.widen(saved.x)
    if formula is Formula.LOGSUMEXP:
        return saved.softmax(x)
    if saved.target is not None:
        (dim,), target = saved.call.dims, saved.unsqueeze(saved.target.long())
        classes = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - dim - 1))
        slope = saved.softmax(x) - (classes == target).to(x.dtype)
        return slope.masked_fill(target == saved.call.ignore_index, 0)
    centred = saved.centred(x.double())  # The squares of float32 numbers may be out of its range.
    divisor: Any = torch.sym_max(saved.length - saved.call.eps_or_correction, 0.0)
    if formula is Formula.VAR:
        return divided(2 * centred, divisor).to(x.dtype)
    variance = divided(saved.sum(centred * centred), divisor)
    slope = centred / saved.expand(_root(variance.masked_fill(variance == 0, 1)) * divisor)
    return slope.masked_fill(variance == 0, 0).to(x.dtype)


def jacobian_product(saved: SavedRows, vector: Tensor, transposed: bool) -> Tensor:
    """Multiplies each row of `vector` by that row's Jacobian, for a softmax or a norm with no weight.

    Only the Jacobian of `log_softmax` differs from its transpose.
    """
    formula, x, vector = saved.call.formula, saved.widen(saved.x), saved.widen(vector)
    if formula is Formula.SOFTMAX:
        return (vector - saved.expand(saved.sum(vector * x))) * x
    if formula is Formula.LOG_SOFTMAX:
        probabilities = saved.softmax(x)  # The same as exp(x), since x is a log_softmax.
        if transposed:
            return vector - probabilities * saved.expand(saved.sum(vector))
        return vector - saved.expand(saved.sum(probabilities * vector))
    x_hat, inverse_std = normalized(saved)
    centred = vector - saved.mean(vector) if formula in CENTRED_NORMS else vector
    return (centred - x_hat * saved.mean(vector * x_hat)) * inverse_std


def weighted(saved: SavedRows, values: Tensor, weight: Tensor | None) -> Tensor:
    """Returns `values` times a tensor that has the shape of a norm's weight, if there is one."""
    if weight is None:
        return saved.widen(values)
    return saved.widen(values) * broadcast(saved.widen(weight).reshape(saved.parameter_shape), values.shape)


def fused_gradients(
    saved: SavedRows, grad: Tensor, dtype: torch.dtype, for_parameters: bool = False
) -> dict[str, Tensor]:
    """Returns `{"input": the input's gradient in dtype}`, given `grad`, the gradient of the result.

    With `for_parameters` it also returns those of a norm's parameters, flat and in the arithmetic's dtype.
    """
    call = saved.call
    parameters = PARAMETERS[call.formula] if for_parameters else ()
    grad_and_row_grad = (grad, None) if call.formula in SOFTMAXES + NORMS else (None, grad)
    options = call.formula.name, list(call.dims), call.element, call.eps_or_correction, call.ignore_index
    input_grad, parameter_grads = torch.ops.redux._row_backward.default(
        saved.x, *grad_and_row_grad, saved.weight, saved.target, *options, dtype, for_parameters
    )
    return {"input": input_grad, **{name: parameter_grads[index] for index, name in enumerate(parameters)}}


def gradients(
    saved: SavedRows, grad: Tensor, dtype: torch.dtype, for_parameters: bool = False
) -> dict[str, Tensor]:
    """Returns the `fused_gradients`, in a form that can be differentiated again."""
    fused = fused_gradients(saved, grad, dtype, for_parameters)
    if not may_be_differentiated([saved.x, grad, saved.weight]):
        return fused

    if saved.call.formula in SOFTMAXES + NORMS:
        composed = {"input": jacobian_product(saved, weighted(saved, grad, saved.weight), transposed=True)}
    else:
        composed = {"input": row_slope(saved) * saved.expand(saved.unsqueeze(saved.widen(grad)))}
    if for_parameters:
        terms = {"weight": saved.widen(grad) * normalized(saved)[0], "bias": saved.widen(grad)}
        for name in PARAMETERS[saved.call.formula]:
            composed[name] = sum_to_shape(terms[name], saved.parameter_shape).reshape(-1)
    return {name: with_derivatives_of(value, composed[name]) for name, value in fused.items()}
