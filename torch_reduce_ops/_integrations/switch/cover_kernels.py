"""Makes kernels for torch's dispatcher out of the registered covers.

A *cover* stands in for one of torch's operators under `invariant`, to make its bits reproducible
(`_runtime/covers.py`). Its `compute` replaces torch's kernel, and its `wrapper` is called around that kernel.
A *writing form* is the operator's in-place or `out=` overload. Each kernel here gets `next_kernel`, to which
it may pass the call on.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch_reduce_ops._core.torch_private.eager import without_autocast
from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import find_operator, out_names, vmap_decomposition_keys
from torch_reduce_ops._runtime.cover_utils import write_results
from torch_reduce_ops._runtime.covers import ABOVE_AUTOGRAD, PYTHON_KEY, Condition, Cover, Function

from .covers import COVERS_OUTSIDE_ATEN, implied_writing_forms, registered_covers
from .dispatcher import Kernel
from .watch import skip_watcher


def _pass_on(cover: Cover, next_kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
    return cover.wrapper(next_kernel, *args, **kwargs) if cover.wrapper else next_kernel(*args, **kwargs)


def _run(
    cover: Cover, outs: list[str] | None, next_kernel: partial[Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The kernel of a cover. It computes a call, or passes it on through the cover's wrapper.

    `outs` tells which overload this is. It is None for the operator that the cover names, an empty
    list for the in-place form, and the names of the outputs for the `out=` form.
    """
    if not (cover.compute and cover.accepts(args, kwargs)):
        return _pass_on(cover, next_kernel, *args, **kwargs)
    options = {name: value for name, value in kwargs.items() if name not in outs} if outs else kwargs
    if outs and cover.dtype_from_out and options.get("dtype") is None:
        options["dtype"] = kwargs["out"].dtype
    # Below autograd, autocast has already done all that it should. It never applies to the writing forms.
    with nullcontext() if outs is None and cover.level.is_above_autograd else without_autocast():
        result = cover.compute(*args, **options)
    if outs is None and result is not NotImplemented:
        return result
    call_torch = partial(_pass_on, cover, skip_watcher(next_kernel), *args, **kwargs)
    if result is NotImplemented:
        return call_torch()
    return write_results(result, [kwargs[name] for name in outs] if outs else [args[0]], call_torch)


def _run_if(
    condition: Condition, function: Function, next_kernel: Function, /, *args: Any, **kwargs: Any
) -> Any:
    return function(next_kernel, *args, **kwargs) if condition(args, kwargs) else next_kernel(*args, **kwargs)


def _kernels_of_form(cover: Cover, form: OpOverload, is_writing_form: bool) -> Iterator[Kernel]:
    """Yields the kernels of the operator that a cover names, or of one of its in-place and `out=` forms."""
    cover = cover.prepare(cover, form) if cover.prepare else cover
    function = partial(_run, cover, out_names(form) if is_writing_form else None)
    keys = cover.level.writing_keys if is_writing_form else cover.level.keys
    fast_path = cover.writing_fast_path if is_writing_form else cover.fast_path
    for key in keys:
        if key == PYTHON_KEY:
            yield Kernel(form, key, partial(_run_if, cover.level.python_condition, function))
        else:
            # The fourth field is `only_floats`.
            yield Kernel(form, key, function, not cover.with_integers, fast_path)
    # vmap would otherwise decompose a composite operator before its cover saw the call.
    if cover.level is ABOVE_AUTOGRAD and not is_writing_form:
        yield from (Kernel(form, key, function) for key in vmap_decomposition_keys(form))


def cover_kernels(in_override: bool) -> Iterator[Kernel]:
    """Yields the kernels of the covers that `override_torch` uses, or else those of all others in `aten`."""
    for cover, operator in registered_covers(in_override):
        yield from _kernels_of_form(cover, operator, is_writing_form=False)
        if cover.level.writing_keys:
            for form in implied_writing_forms(cover, operator):
                yield from _kernels_of_form(cover, form, is_writing_form=True)


def cover_kernels_in_namespace(namespace: str) -> Iterator[Kernel]:
    """Yields the kernels of the covers in a namespace other than `aten`, for the operators that torch has."""
    for name, cover in COVERS_OUTSIDE_ATEN.items():
        if name.startswith(f"{namespace}::") and (operator := find_operator(name)) is not None:
            yield from _kernels_of_form(cover, operator, is_writing_form=False)
