"""Runs a call on real tensors: plans each kind of call once, and from then on only allocates and launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import Kernel
from .._core.geometry import VECTOR_BYTES
from .._core.operand import Operand, check_out
from .._core.overlap import overlaps_itself
from .._core.torch_private.eager import empty_on_cpu, empty_on_cuda
from . import shortcut
from .memory import check_apart, check_storage, check_writable, is_exactly
from .preference import current_preference
from .rules import Operator, Problem, as_returned
from .selector import Selector

PLANS_KEPT = 2048

# More than any GPU holds, and few enough that no launch has 2^31 blocks.
_MOST_ELEMENTS_ON_A_GPU = 1 << 38


class Plan(NamedTuple):
    kernel: Kernel
    backend: str
    problem: Problem
    input_spans: Sequence[tuple[int, int]]  # Each tensor's place in the call, and its bytes.
    out_span: int
    allocators: Sequence[Callable[[], Tensor]]
    remembered: object  # The shortcut repeats the call for as long as this lives.


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    """The fields of an Operand."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % VECTOR_BYTES


def _allocator(result: Operand) -> Callable[[], Tensor]:
    shape, strides, dtype, device, _ = result
    if device.type == "cpu":
        return partial(empty_on_cpu, tuple(shape), tuple(strides), dtype)
    if device.type == "cuda" and torch.cuda.device_count() == 1:
        return partial(empty_on_cuda, tuple(shape), tuple(strides), dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def _checked_out(op: str, out: Operand, result: Operand) -> Operand:
    check_out(op, out, result)
    if overlaps_itself(out.shape, out.strides):
        raise RuntimeError(
            f"redux::{op}: out overlaps itself: more than one element of the written-to tensor "
            "refers to a single memory location"
        )
    return out


@lru_cache(maxsize=PLANS_KEPT)
def make_plan(op: Operator, preference: str, out: tuple[Any, ...] | None, *arguments: Any) -> Plan:
    call = op.map_inputs(op.bind(*arguments), lambda signature: Operand(*signature))
    results = op.results(call)
    if out is not None:
        results = [_checked_out(op.name, Operand(*out), results[0])]
    operands = [*filter(None, op.inputs(call)), *results]
    elements = max(math.prod(each.shape) for each in operands)
    if operands[-1].device.type == "cuda" and elements > _MOST_ELEMENTS_ON_A_GPU:
        raise RuntimeError(f"a call on a GPU may cover at most 2^38 elements, but this one has {elements}")
    selector = Selector(op, preference, on_change=make_plan.cache_clear)
    kernel, remembered = op.plan(call, results, selector), None
    chosen: Any = (
        selector.chosen[0] if selector.chosen else ("none", None)
    )  # An empty call may need no kernel.
    if out is None and kernel.native is not None:
        any_shape = op.any_shape(call, *chosen)
        remembered = shortcut.remember(op, call, results, preference, kernel.native, any_shape)
    spans = [(at, call[at].span_bytes) for at in op.input_places if call[at]]
    out_span = 0 if out is None else results[0].span_bytes
    return Plan(kernel, chosen[0], chosen[1], spans, out_span, [*map(_allocator, results)], remembered)


def checked_plan(op: Operator, call: Sequence[Any], out: Tensor | None = None) -> tuple[Plan, list[Any]]:
    """With the call's inputs. Every call through Python comes here, so it is written for speed."""
    key, inputs = [*call], []
    for at in op.list_places:
        if type(call[at]) is list:
            key[at] = tuple(call[at])
    for at in op.input_places:
        inputs.append(input := call[at])
        key[at] = None if input is None else _signature(input)
    plan = make_plan(op, current_preference(), None if out is None else _signature(out), *key)
    for at, span in plan.input_spans:
        check_storage(op.name, call[at], span)
    if out is not None:
        check_storage(op.name, out, plan.out_span)
        for input in inputs:
            if input is not None and not (op.elementwise and is_exactly(input, out)):
                check_apart(op.name, input, out)
        check_writable(op.name, out)
    return plan, inputs


def run(op: Operator, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    """The operator's kernel for every device."""
    call = op.bind(*args, **kwargs) if kwargs else args + op.defaults[len(args) :]
    plan, tensors = checked_plan(op, call, out)
    if out is not None:
        if not out.is_inference():
            torch.autograd.graph.increment_version(out)
        return plan.kernel.run(*tensors, out)
    for allocate in plan.allocators:
        tensors.append(allocate())
    plan.kernel.run(*tensors)
    return tensors[-1] if op.result_count == 1 else as_returned(tensors[len(op.input_places) :])
