"""Elementwise operators whose bits, on the CPU, depend on an element's place.

torch's loops take whole vectors by one formula, and the last few elements of each thread's share, or any
that are not contiguous, by another. The cover hands the same kernel nothing but whole vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.geometry import ceil_div, round_up

from .cover import Level, covers, tensors_in

# A test finds these by trying every elementwise operator.
_BY_PLACE = """
    atan2 atanh cosh div.Tensor_mode elu elu_backward exp2 floor_divide gelu gelu_backward hypot igamma
    igammac ldexp.Tensor logaddexp logaddexp2 logit mish mish_backward pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor rsqrt sigmoid silu silu_backward sinh softplus softplus_backward softshrink
    special_i0e
"""
_WITH_ALPHA = "add.Tensor sub.Tensor"

APPROXIMATED = (
    _BY_PLACE
    + """
    acos acosh asin asinh atan celu cos digamma erf erfc erfinv exp expm1 lgamma log log10 log1p log2
    log_sigmoid_backward log_sigmoid_forward sin tan tanh
    """
).split()
"""These keep their eager kernels when they are compiled for the CPU."""

_STEP = 64  # Of a loop: two vectors of AVX-512, in 16-bit floats.
_GRAIN = 32768  # torch gives a thread no fewer elements.


def has_no_place(overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call is one rounded operation, which both formulas agree on."""
    if overload in ("div.Tensor_mode", "floor_divide"):  # A lone 16-bit divisor takes another formula.
        return not any(each.dtype in HALVES for each in tensors_in(args, {}))
    if overload in _WITH_ALPHA:
        return bool(kwargs.get("alpha", 1) == 1)
    return overload == "pow.Tensor_Scalar" and args[1] == 2


def as_operand(number: Any, other: Any) -> Tensor:
    """A 0-d tensor that gives the same result, and the same dtype, beside `other`."""
    kind = {float: torch.float64, complex: torch.complex128}.get(type(number))
    kind = kind or (torch.uint64 if number >= 2**63 else None)
    exact, dtype = torch.tensor(number, dtype=kind, device="cpu"), torch.result_type(number, other)
    return exact if torch.result_type(exact, other) == dtype else exact.to(dtype)


def _padded(count: int) -> int:
    """Each thread's share is then whole steps, whether a loop takes all threads or one for each grain."""
    threads = torch.get_num_threads()
    while count % (step := _STEP * math.lcm(threads, min(threads, ceil_div(count, _GRAIN)))):
        count = round_up(count, step)
    return count


@covers(_BY_PLACE + _WITH_ALPHA, Level.CPU)
def _in_whole_vectors(torchs: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
    tensors = tensors_in(args, {})
    shape = torch.broadcast_tensors(*tensors)[0].shape
    count = math.prod(shape)
    if not count:
        return NotImplemented
    size = _padded(count)

    def flat(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or (tensor.dim() == 0 and shape):  # It keeps its say in the dtype.
            return tensor
        if size == count:
            return tensor.expand(shape).contiguous().view(size)
        copy = tensor.new_empty(size)
        copy[:count].view(shape).copy_(tensor)
        copy[count:] = 1
        return copy

    result = torchs(*map(flat, args), **kwargs).resize_(shape)
    if all(each.is_contiguous() for each in tensors):
        return result
    # Any elementwise operator lays its result out alike.
    strides = (torch.logical_and(*tensors) if len(tensors) == 2 else torch.logical_not(*tensors)).stride()
    return result.new_empty_strided(shape, strides).copy_(result)


@covers("glu")
def _glu(input: Tensor, dim: int = -1) -> Any:
    if input.dim() == 0 or input.size(dim) % 2 or not input.numel():
        return NotImplemented
    value, gate = input.to(torch.promote_types(input.dtype, torch.float32)).chunk(2, dim)
    return (value * gate.sigmoid()).to(input.dtype)


@covers("glu_backward")
def _glu_backward(grad: Tensor, input: Tensor, dim: int) -> Any:
    if not input.numel():
        return NotImplemented
    value, gate = input.to(torch.promote_types(input.dtype, torch.float32)).chunk(2, dim)
    share = gate.sigmoid()
    return torch.cat([share * grad, (1 - share) * share * value * grad], dim).to(input.dtype)


def _of_a_loss(slope: Tensor, grad: Tensor, reduction: int) -> Tensor:
    return slope * grad / slope.numel() if reduction == 1 else slope * grad


@covers("huber_loss_backward")
def _huber_loss_backward(grad: Tensor, input: Tensor, target: Tensor, reduction: int, delta: float) -> Any:
    return _of_a_loss((input - target).clamp(-delta, delta), grad, reduction)


@covers("smooth_l1_loss_backward")
def _smooth_l1_loss_backward(grad: Tensor, input: Tensor, target: Tensor, reduction: int, beta: float) -> Any:
    return _of_a_loss(
        ((input - target) / beta).clamp(-1, 1) if beta else (input - target).sign(), grad, reduction
    )
