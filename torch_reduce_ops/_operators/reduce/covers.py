"""Computes torch's own reductions from ours, while `invariant` or `override_torch` is active.

A *cover* is a function that is put in torch's dispatcher in place of one of torch's kernels
(`_runtime/covers.py`). It returns NotImplemented to leave a call to torch. A `Level` holds the dispatch keys
for the operator, the keys for its `out=` form, and a condition on the calls at the Python key. A `FastPath`
names a C++ function that handles the usual calls without entering Python.

The plain reductions of floats (`sum`, `mean`, `nansum`, `prod` and the vector norms) are covered in both
modes. `invariant` also covers float sums of integers, sums of powers, and maxima and minima.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import FLOATS, converted, widened
from torch_reduce_ops._core.torch_private.autograd import forward_mode_may_be_on, has_tangent
from torch_reduce_ops._core.torch_private.compiler import compiler_records_this_call, is_compiling_here
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor
from torch_reduce_ops._operators.slopes import quotient
from torch_reduce_ops._runtime.cover_utils import is_dense, is_supported, needs_gradient, tensors_in
from torch_reduce_ops._runtime.covers import (
    AUTOGRAD_KEYS,
    BACKEND_SELECT,
    EAGER_ONLY,
    PYTHON_KEY,
    Args,
    FastPath,
    Function,
    Kwargs,
    Level,
    add_covers,
    covers,
    wraps_kernel,
)

redux = torch.ops.redux

_SUPPORTED_ORDS = 1, 2, math.inf
_ORDER_FREE_ORDS = 0, -math.inf  # These norms only count or compare.


def _is_supported_float(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and is_supported(tensor)


def _reaches_no_other_key(args: Args, kwargs: Kwargs) -> bool:
    """Whether a call must be intercepted at the Python key, since it may reach no autograd or device key.

    That holds for a DTensor's calls in inference mode, and for those that a subclass makes while it is
    compiled.
    """
    return any(map(is_dtensor, tensors_in(args, {}))) or compiler_records_this_call()


def _at_keys(*keys: str) -> Level:
    return Level(keys, writing_keys=keys, python_condition=_reaches_no_other_key)


def _is_float_call(args: Args, kwargs: Kwargs) -> bool:
    """Whether the input and any `out` are supported floats on one device, and both DTensors or neither."""
    input, out = args[0], kwargs.get("out")
    if out is None:
        return _is_supported_float(input)
    are_alike = out.device == input.device and is_dtensor(out) == is_dtensor(input)
    return are_alike and _is_supported_float(input) and _is_supported_float(out)


def _is_float_call_at_autograd(args: Args, kwargs: Kwargs) -> bool:
    """Like `_is_float_call`, but leaves a call with `out=` that needs derivatives to torch, which raises."""
    if "out" in kwargs:
        tensors = args[0], kwargs["out"]
        if needs_gradient(*tensors) or (forward_mode_may_be_on() and any(map(has_tangent, tensors))):
            return False
    return _is_float_call(args, kwargs)


def _is_real_call(args: Args, kwargs: Kwargs) -> bool:
    """Whether the input is dense and the result is not complex.

    We compute such a call if its result is a float. An integer result has the same bits in any order.
    """
    dtype = kwargs.get("dtype") or kwargs.get("out", args[0]).dtype
    return is_dense(args[0]) and not dtype.is_complex


def _is_invariant_norm(args: Args, kwargs: Kwargs) -> bool:
    ord = args[1] if len(args) > 1 else 2
    return _is_real_call(args, kwargs) and ord in (*_SUPPORTED_ORDS, *_ORDER_FREE_ORDS)


def _reduce(name: str, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """Computes a sum, mean or product whose result is a float. In integers, the order does not matter."""
    if (dtype or input.dtype) not in FLOATS or not is_supported(input):
        return NotImplemented
    dims = [dim] if isinstance(dim, (int, torch.SymInt)) else dim
    return getattr(redux, name).default(input, dims, keepdim, dtype=dtype)


def _vector_norm(
    input: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    has_floats_only = _is_supported_float(input) and dtype in (None, *FLOATS)
    if not has_floats_only or isinstance(ord, complex) or ord not in _SUPPORTED_ORDS:
        return NotImplemented
    return redux.vector_norm.default(input, ord, dim, keepdim, dtype=dtype)


def _cover_plain_reduction(overloads: str, name: str, has_out_fast_path: bool = False) -> None:
    """Covers these overloads with our operator `name`, at three places in the dispatcher."""
    is_norm = name == "vector_norm"
    add = partial(
        add_covers,
        overloads,
        compute=_vector_norm if is_norm else partial(_reduce, name),
        dtype_from_out=not is_norm,
        fast_path=FastPath("redirect", f"redux::{name}"),
    )
    # The autograd keys put our operators in traced graphs, and the devices' keys serve inference mode.
    # Unlike a kernel at BACKEND_SELECT, these leave the dispatcher again when `override_torch` ends.
    add(_at_keys(*AUTOGRAD_KEYS), condition=_is_float_call_at_autograd, in_override=True)
    add(_at_keys("CPU", "CUDA", PYTHON_KEY), condition=_is_float_call, in_override=True)
    # `invariant` also takes integers and bools, where a float result is asked for.
    add(
        _at_keys(BACKEND_SELECT, PYTHON_KEY),
        condition=_is_invariant_norm if is_norm else _is_real_call,
        writing_fast_path=FastPath("reduce_into", f"redux::{name}") if has_out_fast_path else None,
    )


_cover_plain_reduction("sum", "sum")
_cover_plain_reduction("mean", "mean")
# torch's losses call the `out=` forms of these two.
_cover_plain_reduction("sum.dim_IntList", "sum", has_out_fast_path=True)
_cover_plain_reduction("mean.dim", "mean", has_out_fast_path=True)
_cover_plain_reduction("nansum", "nansum")
_cover_plain_reduction("prod prod.dim_int", "prod")
_cover_plain_reduction("linalg_vector_norm", "vector_norm")


@wraps_kernel(
    "_foreach_norm.Scalar", Level(("CUDA", PYTHON_KEY), (), _reaches_no_other_key), in_override=True
)
def _foreach_norm(
    original_kernel: Function, inputs: Sequence[Tensor], ord: Any = 2, dtype: Any = None
) -> Any:
    """Computes the norms one at a time, as torch does on the CPU, so that each reaches our `vector_norm`."""
    if ord not in _SUPPORTED_ORDS or not any(map(_is_supported_float, inputs)):
        return original_kernel(inputs, ord, dtype)
    return [torch.linalg.vector_norm(input, ord, dtype=dtype) for input in inputs]


@wraps_kernel("nanmean", Level(("AutogradCUDA", PYTHON_KEY), (), lambda *_: True), in_override=True)
def _nanmean(
    original_kernel: Function, input: Tensor, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    """Computes `nansum / count` as torch does, but keeps a GPU compiler from approximating the division."""
    if not (is_compiling_here() and _is_supported_float(input) and input.is_cuda):
        return original_kernel(input, dim, keepdim, **kwargs)
    return quotient(input.nansum(dim, keepdim, **kwargs), (~input.isnan()).sum(dim, keepdim))


@covers("linalg__powsum")
def _powsum(input: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """Returns the sum of `abs(input) ** ord`, which is a norm before its root is taken."""
    if input.dtype not in FLOATS or dtype not in (None, *FLOATS):
        return NotImplemented
    if ord == 2:
        return redux._sum_of_squares.default(input, dim, keepdim, dtype=dtype)
    dtype = dtype or input.dtype
    return converted(redux.sum.default(input.to(widened(dtype)).abs().pow(ord), dim, keepdim), dtype)


@covers("_foreach_powsum.Scalar")
def _foreach_powsum(inputs: Sequence[Tensor], ord: Any = 2, dtype: Any = None) -> Any:
    return [torch.ops.aten.linalg__powsum(input, ord, dtype=dtype) for input in inputs]


# torch's maximum of +0.0 and -0.0 depends on the order in which it meets them. Ours is always +0.0.
@covers("amax max", EAGER_ONLY, fast_path=FastPath("redirect", "redux::amax"))
def _amax(input: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    return redux.amax.default(input, dim, keepdim) if input.dtype in FLOATS else NotImplemented


@covers("amin min", EAGER_ONLY, fast_path=FastPath("redirect", "redux::amin"))
def _amin(input: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    return redux.amin.default(input, dim, keepdim) if input.dtype in FLOATS else NotImplemented


@covers("aminmax", EAGER_ONLY)
def _aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    if input.dtype not in FLOATS:
        return NotImplemented
    dims = [] if dim is None else [dim]
    return _amin(input, dims, keepdim), _amax(input, dims, keepdim)
