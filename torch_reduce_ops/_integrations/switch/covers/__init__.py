"""Makes dispatcher kernels of the covers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from torch import Tensor

from torch_reduce_ops._core.torch_private.compiler import compiler_records_this_call, is_compiling_here
from torch_reduce_ops._core.torch_private.dtensor import is_dtensor
from torch_reduce_ops._core.torch_private.eager import without_autocast
from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import (
    aten_operator,
    out_names,
    tensor_parameters,
    vmap_decomposition_keys,
    writing_forms,
)

from ..dispatcher import BEFORE_DEVICE, AtenKernel, Function
from ..opaque import opaque_twin
from . import products, rows, scatter  # noqa: F401  (they list their covers)
from .cover import COVERS, Cover, Level, tensors_in
from .elementwise import APPROXIMATED, as_operand, has_no_place


@cache
def _forms() -> list[tuple[Cover, OpOverload, list[OpOverload]]]:
    """Each cover whose operator this torch has, with that one's in-place and `out=` forms."""
    found = [(cover, aten_operator(cover.overload)) for cover in COVERS]
    return [(cover, operator, writing_forms(operator)) for cover, operator in found if operator]


@cache
def covers_by_operator() -> dict[OpOverload, Cover]:
    return {each: cover for cover, operator, others in _forms() for each in (operator, *others)}


def _compute(cover: Cover, torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not cover.takes(args, kwargs):
        return torchs(*args, **kwargs)
    if cover.level is Level.AUTOGRAD:
        result = cover.run(*args, **kwargs)
    else:
        with without_autocast():
            result = cover.run(*[torchs] * (cover.level is Level.CPU), *args, **kwargs)
    return torchs(*args, **kwargs) if result is NotImplemented else result


def _write(
    cover: Cover, operator: OpOverload, outs: list[str], torchs: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """The in-place or `out=` form of `operator`."""
    if not cover.takes(args, kwargs):
        return torchs(*args, **kwargs)
    inputs = {name: each for name, each in kwargs.items() if name not in outs}
    if cover.overload == "cumsum" and outs and inputs.get("dtype") is None:
        inputs["dtype"] = kwargs["out"].dtype  # As in torch, it then sums in that.
    with without_autocast():
        returned = operator(*args, **inputs) if cover.level is Level.CPU else cover.run(*args, **inputs)
    if returned is NotImplemented:
        return torchs(*args, **kwargs)
    results = returned if isinstance(returned, tuple) else (returned,)
    targets: list[Tensor] = [kwargs[name] for name in outs] or [args[0]]
    if any(
        (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device)
        for a, b in zip(targets, results, strict=True)
    ):
        torchs(*args, **kwargs)  # Resizes the target, or refuses it.
    written = tuple(map(Tensor.copy_, targets, results))
    return written if isinstance(returned, tuple) else written[0]


def _unless_placeless(run: Function, name: str, torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    return torchs(*args, **kwargs) if has_no_place(name, args, kwargs) else run(torchs, *args, **kwargs)


def _on_the_cpu(run: Function, places: list[int], torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A number that stood for a tensor arrives as a number again, which torch's kernel would not take."""
    given = list(args)
    for at in places:
        if not isinstance(args[at], Tensor):
            given[at] = as_operand(args[at], args[1 - at])
    return run(torchs, *given, **kwargs)


def _in_a_mode(cover: Cover, torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    """For calls that reach neither autograd nor a device: a compiler's, and a DTensor's in inference mode."""
    if cover.level is Level.AUTOGRAD:
        taken = is_compiling_here() or any(map(is_dtensor, tensors_in(args, kwargs)))
    else:
        taken = compiler_records_this_call()
    return _compute(cover, torchs, *args, **kwargs) if taken else torchs(*args, **kwargs)


def _keep_eager(twin: OpOverload, torchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Inductor's own CPU code approximates differently in a vector and in a loop's last elements."""
    if compiler_records_this_call():
        tensors = tensors_in(args, kwargs)
        if all(each.is_cpu for each in tensors) and any(each.is_floating_point() for each in tensors):
            return twin(*args, **kwargs)
    return torchs(*args, **kwargs)


def cover_kernels() -> Iterator[AtenKernel]:
    for cover, operator, others in _forms():
        compute: Function = partial(_compute, cover)
        writes: list[Function] = [partial(_write, cover, operator, out_names(each)) for each in others]
        if cover.level is Level.CPU:
            places = tensor_parameters(operator)
            for each, run in zip((operator, *others), (compute, *writes), strict=True):
                yield AtenKernel(
                    each,
                    {"CPU": partial(_on_the_cpu, partial(_unless_placeless, run, cover.overload), places)},
                )
            continue
        above = cover.level is Level.AUTOGRAD
        keys = [BEFORE_DEVICE, *["AutogradCPU", "AutogradCUDA"] * above]
        batching = dict.fromkeys(vmap_decomposition_keys(operator) if above else (), compute)
        yield AtenKernel(operator, dict.fromkeys(keys, compute), cover.is_namesake)
        yield AtenKernel(operator, {**batching, "Python": partial(_in_a_mode, cover)})
        yield from (AtenKernel(each, {BEFORE_DEVICE: run}) for each, run in zip(others, writes, strict=True))
    for name in APPROXIMATED:
        if approximated := aten_operator(name):
            keep = partial(_keep_eager, opaque_twin(approximated))
            yield AtenKernel(approximated, {"Python": partial(_unless_placeless, keep, name)})
