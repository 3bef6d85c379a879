"""Makes kernels for torch's dispatcher out of the registered covers (`_runtime/covers.py`)."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch_reduce_ops._core.torch_private.eager import without_autocast
from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import (
    out_names,
    vmap_decomposition_keys,
)
from torch_reduce_ops._runtime.cover_utils import write_results
from torch_reduce_ops._runtime.covers import ABOVE_AUTOGRAD, PYTHON_KEY, Condition, Cover, Function

from .covers import implied_writing_forms, registered_covers
from .dispatcher import Kernel
from .watch import skip_watcher


def _pass_on(cover: Cover, next_kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
    return cover.wrapper(next_kernel, *args, **kwargs) if cover.wrapper else next_kernel(*args, **kwargs)


def _run_operator(cover: Cover, next_kernel: partial[Any], /, *args: Any, **kwargs: Any) -> Any:
    """The kernel of the operator that a cover names."""
    if not (cover.compute and cover.accepts(args, kwargs)):
        return _pass_on(cover, next_kernel, *args, **kwargs)
    # Below autograd, autocast has already done to the call all that it should.
    with nullcontext() if cover.level.is_above_autograd else without_autocast():
        result = cover.compute(*args, **kwargs)
    return _pass_on(cover, skip_watcher(next_kernel), *args, **kwargs) if result is NotImplemented else result


def _run_writing_form(
    cover: Cover, outs: list[str], next_kernel: partial[Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The kernel of an `out=` form, whose results go to the parameters `outs`, or of an in-place form."""
    if not (cover.compute and cover.accepts(args, kwargs)):
        return _pass_on(cover, next_kernel, *args, **kwargs)
    next_kernel = skip_watcher(next_kernel)
    options = {name: value for name, value in kwargs.items() if name not in outs}
    if cover.dtype_from_out and outs and options.get("dtype") is None:
        options["dtype"] = kwargs["out"].dtype
    with without_autocast():
        result = cover.compute(*args, **options)
    if result is NotImplemented:
        return _pass_on(cover, next_kernel, *args, **kwargs)
    targets = [kwargs[name] for name in outs] or [args[0]]
    return write_results(result, targets, partial(next_kernel, *args, **kwargs))


def _run_if(
    condition: Condition, function: Function, next_kernel: Function, /, *args: Any, **kwargs: Any
) -> Any:
    return function(next_kernel, *args, **kwargs) if condition(args, kwargs) else next_kernel(*args, **kwargs)


def _kernels_of_form(cover: Cover, form: OpOverload, is_writing_form: bool) -> Iterator[Kernel]:
    """Yields the kernels of the operator that a cover names, or of one of its in-place and `out=` forms."""
    cover = cover.prepare(cover, form) if cover.prepare else cover
    if is_writing_form:
        function = partial(_run_writing_form, cover, out_names(form))
        keys, fast_path = cover.level.writing_keys, cover.writing_fast_path
    else:
        function = partial(_run_operator, cover)
        keys, fast_path = cover.level.keys, cover.fast_path
    for key in keys:
        if key == PYTHON_KEY:
            yield Kernel(form, key, partial(_run_if, cover.level.python_condition, function))
        else:
            yield Kernel(form, key, function, not cover.with_integers, fast_path)
    if cover.level is ABOVE_AUTOGRAD and not is_writing_form:
        yield from (Kernel(form, key, function) for key in vmap_decomposition_keys(form))


def cover_kernels(in_override: bool) -> Iterator[Kernel]:
    """Yields the kernels of the covers that `override_torch` uses, or else those of all the others."""
    for cover, operator in registered_covers(in_override):
        yield from _kernels_of_form(cover, operator, is_writing_form=False)
        for form in implied_writing_forms(cover, operator) if cover.level.writing_keys else ():
            yield from _kernels_of_form(cover, form, is_writing_form=True)
