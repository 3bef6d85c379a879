"""torch's plain sums, from ours: all that `override_torch` replaces."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import FLOATS
from torch_reduce_ops._core.torch_private.autograd import forward_mode_may_be_on, has_tangent
from torch_reduce_ops._core.torch_private.compiler import compiler_records_this_call, is_compiling_here
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor
from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._operators.reductions import REDUCTIONS, Options, Reduction
from torch_reduce_ops._operators.slopes import quotient

from .covers.cover import is_dense, is_ours_to_take
from .dispatcher import BEFORE_DEVICE, AtenKernel, Function
from .opaque import CALLERS_OF_SUMS, LOSSES, opaque_twin

_OVERLOADS = {
    "sum": "sum.default sum.dim_IntList sum.out sum.IntList_out",
    "mean": "mean.default mean.dim mean.dtype_out mean.out",
    "nansum": "nansum.default nansum.out",
    "prod": "prod.default prod.dim_int prod.out prod.int_out",
    "vector_norm": "linalg_vector_norm.default linalg_vector_norm.out",
}
_ORDS = (1, 2, math.inf)


def _is_dense_float(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and is_dense(tensor)


def _is_taken(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and is_ours_to_take(tensor)


def _takes_out(input: Tensor, out: Tensor) -> bool:
    return _is_taken(out) and out.device == input.device and is_dtensor(out) == is_dtensor(input)


def _converts_integers(input: Tensor, kwargs: Mapping[str, Any]) -> bool:
    """Whether a call asks for a float result of integers or bools, which makes its order matter."""
    dtype = kwargs.get("dtype") or getattr(kwargs.get("out"), "dtype", None)
    return not input.is_floating_point() and dtype in FLOATS and is_dense(input)


def _reduce(
    reduction: Reduction,
    torchs: Function,
    input: Tensor,
    *args: Any,
    takes_integers: bool = False,
    **kwargs: Any,
) -> Any:
    out, dtype = kwargs.get("out"), kwargs.get("dtype")
    if dtype is None and out is not None and not reduction.takes_ord:
        dtype = out.dtype
    positional = ("ord", "dim", "keepdim") if reduction.takes_ord else ("dim", "keepdim")
    options = Options(dtype=dtype, **dict(zip(positional, args, strict=False)))
    taken = (
        (_is_taken(input) or (takes_integers and is_ours_to_take(input)))
        and dtype in (None, *FLOATS)
        and options.ord in _ORDS
    )
    if not taken or isinstance(options.ord, complex) or (out is not None and not _takes_out(input, out)):
        return torchs(input, *args, **kwargs)
    if isinstance(options.dim, (int, torch.SymInt)):
        options = options._replace(dim=[options.dim])
    result = reduction(input, options)
    if out is None:
        return result
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        torchs(input, *args, **kwargs)  # Resizes `out`, or refuses it.
    return out.copy_(result)


def _foreach_norm(torchs: Function, inputs: Sequence[Tensor], ord: Any = 2, dtype: Any = None) -> Any:
    if ord not in _ORDS or not any(map(_is_taken, inputs)):
        return torchs(inputs, ord, dtype)
    return [torch.linalg.vector_norm(each, ord, dtype=dtype) for each in inputs]


def _nanmean(torchs: Function, input: Tensor, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    """As torch composes it, but for the division, which a compiler for a GPU would only approximate."""
    if not (is_compiling_here() and _is_taken(input) and input.is_cuda):
        return torchs(input, dim, keepdim, **kwargs)
    return quotient(input.nansum(dim, keepdim, **kwargs), (~input.isnan()).sum(dim, keepdim))


def _at_autograd(run: Function, torchs: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """With `out=` there are no derivatives, and torch's kernel has the error."""
    if "out" in kwargs:
        tensors = input, kwargs["out"]
        backward = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if backward or (forward_mode_may_be_on() and any(map(has_tangent, tensors))):
            return torchs(input, *args, **kwargs)
    return run(torchs, input, *args, **kwargs)


def _past_autograd(run: Function, torchs: Function, first: Any, *args: Any, **kwargs: Any) -> Any:
    """For the calls that reach neither an autograd key nor a device's.

    Those are a DTensor's in inference mode, and the ones that a subclass makes while it is compiled.
    """
    tensors = first if isinstance(first, (list, tuple)) else [first]
    if any(map(is_dtensor, tensors)) or compiler_records_this_call():
        return run(torchs, first, *args, **kwargs)
    return torchs(first, *args, **kwargs)


def _keep_whole(twin: OpOverload, torchs: Function, *args: Any, **kwargs: Any) -> Any:
    return (twin if _is_dense_float(args[0]) and compiler_records_this_call() else torchs)(*args, **kwargs)


def _keep_loss_whole(twin: OpOverload, torchs: Function, *args: Any) -> Any:
    # A loss's only int is its `reduction`, and 0 stands for none.
    if any(type(each) is int and each == 0 for each in args):
        return torchs(*args)
    return _keep_whole(twin, torchs, *args)


def _operators(overloads: str) -> Iterator[OpOverload]:
    for name, overload in (each.split(".") for each in overloads.split()):
        yield getattr(getattr(torch.ops.aten, name), overload)


SUM_OPERATORS = frozenset(_operators(" ".join(_OVERLOADS.values())))


def vouches_for_sum(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Norms that only count or compare have no order, and nor has a sum in integers."""
    ords = args[1:2] if "norm" in operator.name() else ()
    dtype = kwargs.get("dtype") or kwargs.get("out", args[0]).dtype
    return is_dense(args[0]) and not dtype.is_complex and all(each in (*_ORDS, 0, -math.inf) for each in ords)


def _namesake(name: str, operator: OpOverload) -> str:
    return "" if operator.name().endswith("out") else f"redux::{name}"


def sum_kernels() -> Iterator[AtenKernel]:
    for name, overloads in _OVERLOADS.items():
        run = partial(_reduce, REDUCTIONS[name])
        # The autograd keys put our operators in traced graphs, and the devices' serve inference mode.
        by_key: dict[str, Function] = {"CPU": run, "CUDA": run}
        by_key |= dict.fromkeys(("AutogradCPU", "AutogradCUDA"), partial(_at_autograd, run))
        for operator in _operators(overloads):
            yield AtenKernel(operator, by_key, only_floats=True, namesake=_namesake(name, operator))
            yield AtenKernel(operator, {"Python": partial(_past_autograd, run)})
    yield AtenKernel(torch.ops.aten.nanmean.default, dict.fromkeys(("AutogradCUDA", "Python"), _nanmean))
    # On the CPU, torch's own kernel already takes one norm after another.
    by_key = {"CUDA": _foreach_norm, "Python": partial(_past_autograd, _foreach_norm)}
    yield AtenKernel(torch.ops.aten._foreach_norm.Scalar, by_key)
    for overloads, keep in ((CALLERS_OF_SUMS, _keep_whole), (LOSSES, _keep_loss_whole)):
        for operator in _operators(overloads):
            yield AtenKernel(operator, {"Python": partial(keep, opaque_twin(operator))})


def _of_integers(reduction: Reduction, torchs: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if reduction.takes_ord or not _converts_integers(input, kwargs):
        return torchs(input, *args, **kwargs)
    return _reduce(reduction, torchs, input, *args, takes_integers=True, **kwargs)


def sums_before_the_watchers() -> Iterator[AtenKernel]:
    """What `invariant` adds to `override_torch`: the float sums of integers and bools.

    In inference mode a sum of plain floats comes here too, and goes straight to our operator.
    """
    for name, overloads in _OVERLOADS.items():
        run = partial(_of_integers, REDUCTIONS[name])
        for operator in _operators(overloads):
            yield AtenKernel(
                operator, {BEFORE_DEVICE: run}, only_floats=True, namesake=_namesake(name, operator)
            )
            yield AtenKernel(operator, {"Python": partial(_past_autograd, run)})
