"""Covers the elementwise operators whose bits, on the CPU, depend on an element's position.

torch's CPU kernels take whole SIMD vectors by one formula. A scalar *remainder loop* takes the last few
elements of each thread's share, and any that are not contiguous, by another. These covers flatten and pad the
operands, so that the same kernel never reaches its remainder loop. csrc/switch/padded_elementwise.cpp does so
for the usual calls, in less time and with fewer copies.

A *cover* stands in for one of torch's operators under `invariant`, to make its bits reproducible
(`_runtime/covers.py`). Its *fast path* is the C++ function that takes its usual calls.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import HALVES
from torch_reduce_ops._core.geometry import ceil_div, round_up
from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import aten_operator, cpu_out_form, tensor_parameters
from torch_reduce_ops._runtime.cover_utils import is_supported, tensors_in
from torch_reduce_ops._runtime.covers import (
    CPU_KERNEL,
    Args,
    Condition,
    Cover,
    FastPath,
    Function,
    Kwargs,
    add_covers,
)

from ..wrapped_numbers import call_with_tensors
from .opaque import keep_eager_kernels

# A test finds the operators of the next two lists, by trying every elementwise one.
_DIFFER_IN_ORDINARY_RESULTS = """
    atan2 atanh cosh div.Tensor_mode elu elu_backward exp2 floor_divide gelu gelu_backward hypot igamma
    igammac ldexp.Tensor logaddexp logaddexp2 logit mish mish_backward pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor rsqrt sigmoid silu silu_backward sinh softplus softplus_backward softshrink
    special_i0e
"""
# These differ only where a zero's sign, a NaN or a huge quotient is involved, or an `alpha` other than 1.
# `mul` and `sgn` differ for complex numbers, which rotate some models' queries, and make `polar`'s gradient.
_DIFFER_IN_SPECIAL_CASES = """
    add.Tensor clamp.Tensor clamp_max.Tensor clamp_min.Tensor fmod.Tensor hardshrink_backward
    hardswish_backward hardtanh_backward lerp.Tensor logit_backward maximum minimum mul.Tensor
    remainder.Tensor sgn softshrink_backward sub.Tensor
"""
# Inductor's own CPU code approximates these differently in a vector and in its remainder loop.
_DIFFER_WHEN_COMPILED = f"""
    {_DIFFER_IN_ORDINARY_RESULTS}
    acos acosh asin asinh atan celu cos digamma erf erfc erfinv exp expm1 lgamma log log10 log1p log2
    log_sigmoid_backward log_sigmoid_forward sin tan tanh
"""

LOOP_STEP = 64  # The most elements in one step of a vector loop: two vectors of AVX-512, in 16-bit floats.
_GRAIN_SIZE = 32768  # torch gives a thread no fewer elements.


def _alpha_is_one(args: Args, kwargs: Kwargs) -> bool:
    return bool(kwargs.get("alpha", 1) == 1)


def _has_no_16_bit_floats(args: Args, kwargs: Kwargs) -> bool:
    """Whether a division needs no padding. It takes another formula only for a 16-bit scalar divisor."""
    return not any(tensor.dtype in HALVES for tensor in tensors_in(args, {}))


def _is_real(args: Args, kwargs: Kwargs) -> bool:
    return not any(isinstance(arg, complex) or (isinstance(arg, Tensor) and arg.is_complex()) for arg in args)


def _is_square(args: Args, kwargs: Kwargs) -> bool:
    return bool(args[1] == 2)


# Some calls are a single rounded operation, which every loop computes alike, and so they need no padding.
# Each value is (the test for such a call, the name of the C++ fast path that makes the same test).
_EXEMPTIONS: dict[str, tuple[Condition, str]] = {
    "add.Tensor": (_alpha_is_one, "padded_unless_alpha_is_1"),
    "sub.Tensor": (_alpha_is_one, "padded_unless_alpha_is_1"),
    "div.Tensor_mode": (_has_no_16_bit_floats, "padded_if_16_bit"),
    "floor_divide": (_has_no_16_bit_floats, "padded_if_16_bit"),
    "mul.Tensor": (_is_real, "padded_if_complex"),
    "sgn": (_is_real, "padded_if_complex"),
    "pow.Tensor_Scalar": (_is_square, "padded_unless_squaring"),
}
_NO_EXEMPTION: tuple[Condition, str] = (lambda args, kwargs: False, "padded")


def _padded_count(count: int) -> int:
    """Rounds a positive number of elements up, until each thread's share is whole steps of the vector loop.

    That must hold whether a kernel uses all threads, or one per *grain* of `_GRAIN_SIZE` elements. For
    example, 70000 elements are 3 grains. With 8 threads they are padded to 70656, a multiple of 64 * lcm(8,
    3).
    """
    threads = torch.get_num_threads()
    while True:
        multiple = LOOP_STEP * math.lcm(threads, min(threads, ceil_div(count, _GRAIN_SIZE)))
        if count % multiple == 0:
            return count
        count = round_up(count, multiple)


def _run_padded(kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a kernel on flat, padded copies of its operands, and lays the result out as torch would."""
    tensors = tensors_in(args, {})
    shape = torch.broadcast_tensors(*tensors)[0].shape
    count = math.prod(shape)
    if not count:
        return kernel(*args, **kwargs)
    padded_count = _padded_count(count)

    def flatten_and_pad(operand: Any) -> Any:
        # A 0-d tensor stays so, since torch ranks it lower when it chooses the result's dtype.
        if not isinstance(operand, Tensor) or (operand.dim() == 0 and shape):
            return operand
        if padded_count == count:
            return operand.expand(shape).contiguous().view(count)
        padded = operand.new_empty(padded_count)
        padded[:count].view(shape).copy_(operand)
        padded[count:] = 1
        return padded

    result = kernel(*map(flatten_and_pad, args), **kwargs).resize_(shape)
    if all(tensor.is_contiguous() for tensor in tensors):
        return result
    # Every elementwise operator lays its result out alike, so a cheap one shows torch's strides.
    layout_example = reduce(torch.logical_and, tensors) if len(tensors) > 1 else torch.logical_not(*tensors)
    return result.new_empty_strided(shape, layout_example.stride()).copy_(result)


def _needs_padding(is_exempt: Condition, args: Args, kwargs: Kwargs) -> bool:
    tensors = tensors_in(args, kwargs)
    # If all tensors are 0-d, `call_with_tensors` may have to round a number to keep the result's dtype.
    # Padding gives the tensors a dim, which avoids that, so such a call is padded even if it is exempt.
    may_round_a_number = all(tensor.dim() == 0 for tensor in tensors)
    if is_exempt is _is_real:  # Only `mul` and `sgn` pad complex tensors.
        tensors = [tensor if tensor.dtype == torch.complex32 else tensor.real for tensor in tensors]
    return all(map(is_supported, tensors)) and (not is_exempt(args, kwargs) or may_round_a_number)


def _prepare(cover: Cover, form: OpOverload) -> Cover:
    """Completes an operator's cover for `form`, which is the operator, or its in-place or `out=` form."""
    operator: Any = aten_operator(cover.overload)
    is_exempt, fast_path_name = _EXEMPTIONS.get(cover.overload, _NO_EXEMPTION)
    needs_padding = partial(_needs_padding, is_exempt)
    with_tensors = partial(call_with_tensors, tensor_parameters(operator))
    # For every form, the fast path runs the CPU kernel of the `out=` form.
    out_form = cpu_out_form(operator)
    fast_path = FastPath(fast_path_name, out_form.name()) if out_form else None
    # An in-place or `out=` form calls the functional operator, which pads, and copies its result.
    if form is not operator:
        compute = partial(with_tensors, operator)
        return cover._replace(
            compute=compute, condition=needs_padding, wrapper=with_tensors, writing_fast_path=fast_path
        )

    def pad_if_needed(original_kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
        kernel = partial(with_tensors, original_kernel)
        if needs_padding(args, kwargs):
            return _run_padded(kernel, *args, **kwargs)
        return kernel(*args, **kwargs)

    return cover._replace(wrapper=pad_if_needed, fast_path=fast_path)


def _is_approximated_on_the_cpu(overload: str, args: Args, kwargs: Kwargs) -> bool:
    is_exempt, _ = _EXEMPTIONS.get(overload, _NO_EXEMPTION)
    tensors = tensors_in(args, kwargs)
    has_floats = any(tensor.is_floating_point() for tensor in tensors)
    return not is_exempt(args, kwargs) and has_floats and all(tensor.is_cpu for tensor in tensors)


# The operators of the first list may return floats for integer inputs, so integer calls are covered too.
add_covers(_DIFFER_IN_ORDINARY_RESULTS, CPU_KERNEL, with_integers=True, prepare=_prepare)
add_covers(_DIFFER_IN_SPECIAL_CASES, CPU_KERNEL, prepare=_prepare)
for _overload in _DIFFER_WHEN_COMPILED.split():
    keep_eager_kernels(_overload, partial(_is_approximated_on_the_cpu, _overload))
