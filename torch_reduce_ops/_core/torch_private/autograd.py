"""The internals of autograd and of torch.func, for the derivatives of our operators and for `accumulate`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge

from ..swap import Swap, wrapped_attribute
from .lookup import KeySet, OpOverload, optional, required

_DERIVATIVES = "derivatives"

# Returns whether the caller is inside a transform of torch.func, such as `vmap` or `grad`.
transforms_are_active = optional("torch._C:_are_functorch_transforms_active", lambda: True)


def forward_mode_is_open() -> bool:
    """Returns whether the caller is inside `forward_ad.dual_level`."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def forward_mode_may_be_on() -> bool:
    """Returns whether any tensor could have a tangent. It is much quicker than asking each tensor."""
    return forward_mode_is_open() or transforms_are_active()


# The private function is only quicker than the public one.
_unpack_dual = optional("torch:_unpack_dual", forward_ad.unpack_dual)


def has_tangent(tensor: torch.Tensor) -> bool:
    _, tangent = _unpack_dual(tensor, level=0)
    return tangent is not None


def primal_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the tensor without its tangent."""
    return None if tensor is None else forward_ad.unpack_dual(tensor, level=0).primal


_only_a_device_left: dict[int, bool] = {}  # The answers so far, by the bits of the key set.


def only_a_device_is_left(keyset: KeySet) -> bool:
    """Returns whether the next kernel below autograd is that of the CPU or CUDA.

    It is not if a dispatch mode, a tensor subclass or a lazy negation would get the call first.
    """
    bits = keyset.raw_repr()  # type: ignore[attr-defined]
    if bits not in _only_a_device_left:
        below = keyset.remove(DispatchKey.AutogradFunctionality).remove(DispatchKey.ADInplaceOrView)
        _only_a_device_left[bits] = below.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)
    return _only_a_device_left[bits]


def call_below_autograd(op: OpOverload, keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
    """From an operator's Autograd kernel, passes the call on to the next of its dispatch keys."""
    feature = "derivatives, tracing and tensor subclasses"
    with required(feature, "torch._C:_AutoDispatchBelowAutograd")():
        return op.redispatch(keyset & required(feature, "torch._C:_after_autograd_keyset"), *args, **kwargs)


class SingleLevelFunction(optional("torch.autograd.function:_SingleLevelFunction", object)):  # type: ignore[misc]
    """An autograd.Function for use inside an operator's Autograd kernel.

    Nested transforms of torch.func each call that kernel in turn. So unlike a plain Function, this one must
    record its node for the current transform only.
    """

    @classmethod
    def apply_at_one_level(cls, *args: Any) -> Any:
        required(_DERIVATIVES, "torch.autograd.function:_SingleLevelFunction")
        if not transforms_are_active():
            return cls.apply(*args)
        with required(_DERIVATIVES, "torch._functorch.utils:enable_single_level_autograd_function")():
            return cls.apply(*args)

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        """Returns the node's cache key for compiled autograd, as a plain Function does."""
        return (ctx._autograd_function_id,)


def backward_will_reach(node: Any) -> bool:
    """Returns whether the running backward needs the gradient that flows to this node of the graph."""
    try:
        return bool(required(_DERIVATIVES, "torch._C:_will_engine_execute_node")(node))
    except RuntimeError:  # It refuses a leaf whose gradient `torch.autograd.grad` will return.
        return True


def forward_mode_is_enabled() -> bool:
    """Returns the setting that is to tangents what `torch.is_grad_enabled()` is to gradients."""
    return bool(required(_DERIVATIVES, "torch._C:_is_fwd_grad_enabled")())


def forward_mode(enabled: bool) -> Any:
    """Returns a context manager that turns the propagation of tangents on or off.

    A Function's methods run with it off, but an outer transform of torch.func needs it on.
    """
    return required(_DERIVATIVES, "torch.autograd.forward_ad:_set_fwd_grad_enabled")(enabled)


def function_may_return_a_view(tensor: torch.Tensor) -> bool:
    """Returns whether an autograd.Function may return a view of this input.

    It may not under `functionalize`, or if `vectorize=True` has batched the input's tangent.
    """
    functorch = required(_DERIVATIVES, "torch._C:_functorch")
    if transforms := functorch.get_interpreter_stack():
        return all(transform.key() != functorch.TransformType.Functionalize for transform in transforms)
    tangent = forward_ad.unpack_dual(tensor).tangent
    return tangent is None or not functorch.is_legacy_batchedtensor(tangent)


def before_each_backward(notify: Callable[[Iterator[Tensor]], None]) -> Swap:
    """Returns a patch of torch that tells `notify` which leaves each backward is about to add gradients to.

    The patch is in effect between `set_active(True)` and `set_active(False)`.
    """

    # Its parameters are those of torch's `_engine_run_backward`.
    @torch._disable_dynamo  # type: ignore[attr-defined]
    def report_leaves(
        roots: Any, grads: Any, retain: bool, create: bool, inputs: Any, **options: Any
    ) -> None:
        notify((input for input in inputs if isinstance(input, Tensor)) if inputs else _leaves(roots))

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(*args: Any, **options: Any) -> Any:
            if options.get("accumulate_grad"):  # It is false for `torch.autograd.grad`.
                report_leaves(*args, **options)
            return original(*args, **options)

        return run_backward

    return wrapped_attribute(torch.autograd, "_engine_run_backward", wrap)


def _leaves(roots: Sequence[Any]) -> Iterator[Tensor]:
    """Yields the leaves of the graph behind `roots`, each of which is a tensor or a GradientEdge."""
    edges = [root for root in roots if not isinstance(root, Tensor)]
    edges += [get_gradient_edge(root) for root in roots if isinstance(root, Tensor) and root.requires_grad]
    to_visit = [edge.node for edge in edges]
    seen = set(to_visit)
    while to_visit:
        node = to_visit.pop()
        if isinstance(node, torch._C._functions.AccumulateGrad):
            yield node.variable
        for next_node, _ in node.next_functions:
            if next_node is not None and next_node not in seen:
                seen.add(next_node)
                to_visit.append(next_node)
