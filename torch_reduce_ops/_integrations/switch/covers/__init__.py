"""Makes dispatcher kernels of the covers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

from torch_reduce_ops._core.torch_private.compiler import compiler_records_this_call, is_compiling_here
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor
from torch_reduce_ops._core.torch_private.eager import without_autocast
from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import (
    aten_operator,
    out_names,
    vmap_decomposition_keys,
    writing_forms,
)

from ..dispatcher import BEFORE_DEVICE, AtenKernel, Function
from ..opaque import opaque_twin
from . import attention, losses, products, reductions, rows, scatter, selections, tails  # noqa: F401  (they list their covers)
from .cover import COVERS, Cover, Level, tensors_in, write_results
from .elementwise import APPROXIMATED, elementwise_kernels, has_one_formula


@cache
def _forms() -> list[tuple[Cover, OpOverload, list[OpOverload]]]:
    """Each cover whose operator this torch has, and its in-place and `out=` forms that have no cover."""
    found = [(cover, operator) for cover in COVERS if (operator := aten_operator(cover.overload))]
    explicit = {(operator, cover.level is Level.AUTOGRAD) for cover, operator in found}
    return [
        (
            cover,
            operator,
            [
                each
                for each in writing_forms(operator)
                if (each, cover.level is Level.AUTOGRAD) not in explicit
            ],
        )
        for cover, operator in found
    ]


@cache
def covers_by_operator() -> dict[OpOverload, Cover]:
    """Where an operator has two, the one with a `run`."""
    in_order = sorted(_forms(), key=lambda form: form[0].run is not None)
    return {each: cover for cover, operator, others in in_order for each in (operator, *others)}


def _pass_on(cover: Cover, torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    return cover.around(torchs, *args, **kwargs) if cover.around else torchs(*args, **kwargs)


def _compute(cover: Cover, torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = NotImplemented
    if cover.run and cover.takes(args, kwargs):
        with nullcontext() if cover.level is Level.AUTOGRAD else without_autocast():
            result = cover.run(*args, **kwargs)
    return _pass_on(cover, torchs, *args, **kwargs) if result is NotImplemented else result


def _write(cover: Cover, outs: list[str], torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The in-place or `out=` form of a cover's operator."""
    if not (cover.run and cover.takes(args, kwargs)):
        return _pass_on(cover, torchs, *args, **kwargs)
    inputs = {name: each for name, each in kwargs.items() if name not in outs}
    if cover.overload == "cumsum" and outs and inputs.get("dtype") is None:
        inputs["dtype"] = kwargs["out"].dtype  # As in torch, it then sums in that.
    with without_autocast():
        returned = cover.run(*args, **inputs)
    if returned is NotImplemented:
        return _pass_on(cover, torchs, *args, **kwargs)
    return write_results(
        returned, [kwargs[name] for name in outs] or [args[0]], partial(torchs, *args, **kwargs)
    )


def _in_a_mode(cover: Cover, torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    """For calls that reach neither autograd nor a device: a compiler's, and a DTensor's in inference mode."""
    if cover.level is Level.AUTOGRAD:
        taken = is_compiling_here() or any(map(is_dtensor, tensors_in(args, kwargs)))
    else:
        taken = compiler_records_this_call()
    return _compute(cover, torchs, *args, **kwargs) if taken else torchs(*args, **kwargs)


def _keep_eager(name: str, twin: OpOverload, torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Inductor's own CPU code approximates differently in a vector and in a loop's last elements."""
    if compiler_records_this_call() and not has_one_formula(name, args, kwargs):
        tensors = tensors_in(args, kwargs)
        if all(each.is_cpu for each in tensors) and any(each.is_floating_point() for each in tensors):
            return twin(*args, **kwargs)
    return torchs(*args, **kwargs)


def _kernels_of(cover: Cover, operator: OpOverload, others: list[OpOverload]) -> Iterator[AtenKernel]:
    compute: Function = partial(_compute, cover)
    kernel = partial(AtenKernel, only_floats=not cover.takes_integers)
    writes: dict[OpOverload, Function] = {each: partial(_write, cover, out_names(each)) for each in others}
    traced: dict[str, Function] = {"Python": partial(_in_a_mode, cover)}
    autograd_keys = ["AutogradCPU", "AutogradCUDA"]
    if cover.level is Level.CPU:
        yield from (kernel(each, {"CPU": run}) for each, run in {operator: compute, **writes}.items())
    elif cover.level is Level.TRACED:
        yield AtenKernel(operator, traced)
    elif cover.level is Level.AUTOGRAD and not cover.run:  # It only steers the derivatives.
        yield from (
            kernel(each, dict.fromkeys(autograd_keys, run))
            for each, run in {operator: compute, **writes}.items()
        )
    else:
        is_above = cover.level is Level.AUTOGRAD
        keys = [BEFORE_DEVICE, *autograd_keys] if is_above else [BEFORE_DEVICE]
        yield kernel(operator, dict.fromkeys(keys, compute), namesake=cover.namesake)
        if cover.level is not Level.EAGER:
            batching = dict.fromkeys(vmap_decomposition_keys(operator) if is_above else (), compute)
            yield AtenKernel(operator, batching | traced)
        yield from (kernel(each, {BEFORE_DEVICE: run}) for each, run in writes.items())


def cover_kernels() -> Iterator[AtenKernel]:
    for form in _forms():
        yield from _kernels_of(*form)
    yield from elementwise_kernels()
    for name in APPROXIMATED:
        if approximated := aten_operator(name):
            yield AtenKernel(approximated, {"Python": partial(_keep_eager, name, opaque_twin(approximated))})
