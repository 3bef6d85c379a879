"""Runs a callable, and lists its calls that give floats: where each was made, and what it read and gave."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from torch_reduce_ops._core.torch_private.eager import leaves, schema_of, watching_calls
from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import base_name

from ..notices import callers_line
from .rows import Rows, hash_rows


class Site(NamedTuple):
    """Where a call was made."""

    operator: str
    module: str
    location: str


@dataclass(eq=False)
class Call:
    site: Site
    sources: list[Call]  # The calls that wrote its float inputs.
    rows: list[Rows]  # Those of its first float result, along each dim that is hashed.
    shape: torch.Size
    dtype: torch.dtype


class Recording(NamedTuple):
    calls: list[Call]
    # One for each float tensor that the callable returned, as though a call had copied it.
    returned: list[Call]


def _floats_in(tree: Any) -> list[Tensor]:
    """Returns the dense tensors of real or complex floats."""
    tensors = [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
    tensors = [tensor for tensor in tensors if not (tensor.is_meta or tensor.is_nested) and tensor.numel()]
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]


@contextmanager
def _tracking_modules() -> Iterator[list[str]]:
    """Yields a list that always holds the paths of the running modules, from the outermost inwards."""
    running: list[str] = []
    paths: dict[nn.Module, str] = {}

    def enter(module: nn.Module, inputs: Any) -> None:
        if not running or module not in paths:
            paths.update({part: path or type(part).__name__ for path, part in module.named_modules()})
        running.append(paths[module])

    def leave(module: nn.Module, inputs: Any, output: Any) -> None:
        running.pop()

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
        yield running


def record(name: str, function: Callable[[], object]) -> Recording:
    """Runs the function. `name` is what an error calls it."""
    calls: list[Call] = []
    # Views share a storage, and several calls may each write a part of one.
    writers: weakref.WeakKeyDictionary[Any, list[Call]] = weakref.WeakKeyDictionary()

    def describe(site: Site, inputs: Any, result: Tensor) -> Call:
        sources = [
            call for tensor in _floats_in(inputs) for call in writers.get(tensor.untyped_storage(), ())
        ]
        return Call(site, sources, hash_rows(result, hash(site[1:])), result.shape, result.dtype)

    def record_call(operator: OpOverload, inputs: Any, results: Any) -> None:
        written, name = _floats_in(results), base_name(operator)
        is_in_place = schema_of(operator).is_mutable
        read = {tensor.untyped_storage() for tensor in _floats_in(inputs)}
        if not written or "empty" in name or (written[0].untyped_storage() in read and not is_in_place):
            return  # It computes nothing, as a view does.
        site = Site(name, modules[-1] if modules else "", "{}:{}".format(*callers_line()))
        calls.append(describe(site, inputs, written[0]))
        for tensor in written:
            writers.setdefault(tensor.untyped_storage(), []).append(calls[-1])

    with (
        _tracking_modules() as modules,
        torch.compiler.set_stance("force_eager"),
        watching_calls(record_call),
    ):
        returned = function()
    if not calls:
        raise ValueError(
            f"first_difference: {name} computed no floats on this thread. It must compute them itself, "
            "not on another thread, as generate_batch does, or by replaying a CUDA graph"
        )
    return Recording(calls, [describe(Site("", "", ""), tensor, tensor) for tensor in _floats_in(returned)])
