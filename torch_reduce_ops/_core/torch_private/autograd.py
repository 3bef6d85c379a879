"""The internals of autograd and torch.func."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge

from torch_reduce_ops._core.swap import Swap, wrapped_attribute

from .lookup import KeySet, OpOverload, optional, required

_DERIVATIVES = "derivatives"

transforms_are_active = optional("torch._C:_are_functorch_transforms_active", lambda: True)


def forward_mode_is_open() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def forward_mode_may_be_on() -> bool:
    return forward_mode_is_open() or transforms_are_active()


_unpack_dual = optional("torch:_unpack_dual", forward_ad.unpack_dual)  # It is only quicker.


def has_tangent(tensor: torch.Tensor) -> bool:
    return _unpack_dual(tensor, level=0)[1] is not None


def primal_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else forward_ad.unpack_dual(tensor, level=0).primal


_only_a_device_left: dict[int, bool] = {}


def only_a_device_is_left(keyset: KeySet) -> bool:
    """Whether nothing (a mode, a subclass, a lazy flag) stands between autograd and the real kernel."""
    bits = keyset.raw_repr()  # type: ignore[attr-defined]
    if bits not in _only_a_device_left:
        below = keyset.remove(DispatchKey.AutogradFunctionality).remove(DispatchKey.ADInplaceOrView)
        _only_a_device_left[bits] = below.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)
    return _only_a_device_left[bits]


def call_below_autograd(op: OpOverload, keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
    feature = "derivatives, tracing and tensor subclasses"
    with required(feature, "torch._C:_AutoDispatchBelowAutograd")():
        return op.redispatch(keyset & required(feature, "torch._C:_after_autograd_keyset"), *args, **kwargs)


class SingleLevelFunction(optional("torch.autograd.function:_SingleLevelFunction", object)):  # type: ignore[misc]
    """An autograd.Function for an Autograd kernel, which sees one level of torch.func at a time."""

    @classmethod
    def apply_at_one_level(cls, *args: Any) -> Any:
        required(_DERIVATIVES, "torch.autograd.function:_SingleLevelFunction")
        if not transforms_are_active():
            return cls.apply(*args)
        with required(_DERIVATIVES, "torch._functorch.utils:enable_single_level_autograd_function")():
            return cls.apply(*args)

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        return (ctx._autograd_function_id,)


def backward_will_reach(node: Any) -> bool:
    """Inside a backward: whether it wants the gradient that flows to this node of the graph."""
    try:
        return bool(required(_DERIVATIVES, "torch._C:_will_engine_execute_node")(node))
    except RuntimeError:  # It refuses a leaf whose gradient `torch.autograd.grad` will return.
        return True


def forward_mode_is_enabled() -> bool:
    return bool(required(_DERIVATIVES, "torch._C:_is_fwd_grad_enabled")())


def forward_mode(enabled: bool) -> Any:
    """A Function's methods run with it off, but an outer torch.func transform needs it."""
    return required(_DERIVATIVES, "torch.autograd.forward_ad:_set_fwd_grad_enabled")(enabled)


def function_may_return_a_view(tensor: torch.Tensor) -> bool:
    """An autograd.Function may not under `functionalize`, or if `vectorize=True` has batched its tangent."""
    functorch = required(_DERIVATIVES, "torch._C:_functorch")
    if transforms := functorch.get_interpreter_stack():
        return all(each.key() != functorch.TransformType.Functionalize for each in transforms)
    tangent = forward_ad.unpack_dual(tensor).tangent
    return tangent is None or not functorch.is_legacy_batchedtensor(tangent)


def before_each_backward(notify: Callable[[Iterator[Tensor]], None]) -> Swap:
    """While it is held, `notify` gets the leaves to whose `.grad` a backward is about to add."""

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def look(roots: Any, grads: Any, retain: bool, create: bool, inputs: Any, **options: Any) -> None:
        notify((each for each in inputs if isinstance(each, Tensor)) if inputs else _leaves(roots))

    def wrap(run: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(*args: Any, **options: Any) -> Any:
            if options.get("accumulate_grad"):
                look(*args, **options)
            return run(*args, **options)

        return run_backward

    return wrapped_attribute(torch.autograd, "_engine_run_backward", wrap)


def _leaves(roots: Sequence[Any]) -> Iterator[Tensor]:
    edges = [each for each in roots if not isinstance(each, Tensor)]
    edges += [get_gradient_edge(each) for each in roots if isinstance(each, Tensor) and each.requires_grad]
    waiting = [each.node for each in edges]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if isinstance(node, torch._C._functions.AccumulateGrad):
            yield node.variable
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                waiting.append(following)
