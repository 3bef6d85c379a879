"""Elementwise operators whose bits, on the CPU, depend on an element's place.

torch's loops take whole vectors by one formula, and the last few elements of each thread's share, or any
that are not contiguous, by another. The cover hands the same kernel nothing but whole vectors.
csrc/switch/whole_vectors.h does so for the common calls, in less time and with fewer copies.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.geometry import ceil_div, round_up
from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import (
    aten_operator,
    has_cpu_kernel,
    out_names,
    tensor_parameters,
    writing_forms,
)

from ..dispatcher import AtenKernel, Function
from .cover import is_ours_to_take, tensors_in, write_results

# A test finds these by trying every elementwise operator. The first differ in ordinary results,
_BY_PLACE = """
    atan2 atanh cosh div.Tensor_mode elu elu_backward exp2 floor_divide gelu gelu_backward hypot igamma
    igammac ldexp.Tensor logaddexp logaddexp2 logit mish mish_backward pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor rsqrt sigmoid silu silu_backward sinh softplus softplus_backward softshrink
    special_i0e
"""
# the next where a zero's sign, a NaN or a huge quotient is involved,
_BY_PLACE_AT_EXTREMES = """
    clamp.Tensor clamp_max.Tensor clamp_min.Tensor fmod.Tensor hardshrink_backward hardswish_backward
    hardtanh_backward lerp.Tensor logit_backward maximum minimum remainder.Tensor softshrink_backward
"""
# and the last unless `alpha` is 1.
_WITH_ALPHA = "add.Tensor sub.Tensor"

APPROXIMATED = (
    _BY_PLACE
    + """
    acos acosh asin asinh atan celu cos digamma erf erfc erfinv exp expm1 lgamma log log10 log1p log2
    log_sigmoid_backward log_sigmoid_forward sin tan tanh
    """
).split()
"""These keep their eager kernels when they are compiled for the CPU."""

LOOP_STEP = 64  # Two vectors of AVX-512, in 16-bit floats.
_GRAIN = 32768  # torch gives a thread no fewer elements.


def has_one_formula(overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call is one rounded operation, which torch computes alike everywhere."""
    if overload in ("div.Tensor_mode", "floor_divide"):  # A lone 16-bit divisor takes another formula.
        return not any(each.dtype in HALVES for each in tensors_in(args, {}))
    if overload in _WITH_ALPHA:
        return bool(kwargs.get("alpha", 1) == 1)
    return overload == "pow.Tensor_Scalar" and args[1] == 2


def _as_operand(number: Any, other: Any) -> Tensor:
    """A 0-d tensor that gives the same result, and the same dtype, beside `other`."""
    kind = {float: torch.float64, complex: torch.complex128}.get(type(number))
    kind = kind or (torch.uint64 if number >= 2**63 else None)
    exact, dtype = torch.tensor(number, dtype=kind, device="cpu"), torch.result_type(number, other)
    return exact if torch.result_type(exact, other) == dtype else exact.to(dtype)


def _with_tensors(call: Function, places: Sequence[int], /, *args: Any, **kwargs: Any) -> Any:
    """A number that stood for a tensor arrives as a number again, which torch's kernel would not take."""
    given = list(args)
    for at in places:
        if not isinstance(args[at], Tensor):
            given[at] = _as_operand(args[at], args[1 - at])
    return call(*given, **kwargs)


def _padded(count: int) -> int:
    """Each thread's share is then whole steps, whether a loop takes all threads or one for each grain."""
    threads = torch.get_num_threads()
    while count % (step := LOOP_STEP * math.lcm(threads, min(threads, ceil_div(count, _GRAIN)))):
        count = round_up(count, step)
    return count


def _in_whole_vectors(torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    tensors = tensors_in(args, {})
    shape = torch.broadcast_tensors(*tensors)[0].shape
    count = math.prod(shape)
    if not count:
        return torchs(*args, **kwargs)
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
    like = functools.reduce(torch.logical_and, tensors) if len(tensors) > 1 else torch.logical_not(*tensors)
    return result.new_empty_strided(shape, like.stride()).copy_(result)


def _run(
    name: str, operator: OpOverload, form: OpOverload, torchs: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """`form` is `operator` itself, or its in-place or `out=` form."""
    call_torch, tensors = (
        partial(_with_tensors, torchs, tensor_parameters(operator)),
        tensors_in(args, kwargs),
    )
    # Beside a 0-d tensor, a number would have to be rounded to keep its say in the dtype.
    rounds_a_number = all(each.dim() == 0 for each in tensors)
    if not all(map(is_ours_to_take, tensors)) or (
        has_one_formula(name, args, kwargs) and not rounds_a_number
    ):
        return call_torch(*args, **kwargs)
    if form is operator:
        return _in_whole_vectors(call_torch, *args, **kwargs)
    outs = out_names(form)
    options = {name: each for name, each in kwargs.items() if name not in outs}
    result = _with_tensors(operator, tensor_parameters(operator), *args, **options)
    return write_results(result, [kwargs[outs[0]] if outs else args[0]], partial(call_torch, *args, **kwargs))


def elementwise_kernels() -> Iterator[AtenKernel]:
    for name in (_BY_PLACE + _BY_PLACE_AT_EXTREMES + _WITH_ALPHA).split():
        operator: Any = aten_operator(name)
        forms = operator, *writing_forms(operator)
        with_out = next((each.name() for each in forms if out_names(each) and has_cpu_kernel(each)), "")
        only_floats = name not in _BY_PLACE.split()  # Those may give floats for integers.
        for form in forms:
            keys: dict[str, Function] = {"CPU": partial(_run, name, operator, form)}
            yield AtenKernel(form, keys, only_floats, out_overload=with_out)
