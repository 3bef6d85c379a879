"""The private names of torch that eager calls use: for streams, schemas, autocast, attention and modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKey, Tensor

from ..swap import Swap, wrapped_attribute
from .lookup import KeySet, OpOverload, optional, required

CAUSAL_BIAS_MODULE = "torch.nn.attention.bias"
# The method through which `nn.Module.__call__` runs a module's hooks and its `forward`. It is looked up at
# every call, whereas `torch.compile` keeps the `__call__` that a module had when it was compiled.
MODULE_CALL = "_call_impl"

# These three are only quicker than the public functions, which stand in for them if they are missing.
current_cuda_device: Callable[[], int] = optional("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_cuda_stream: Callable[[int], int] = optional(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
share_storage: Callable[[Tensor, Tensor], bool] = optional(
    "torch._C:_is_alias_of", lambda first, second: first.untyped_storage() is second.untyped_storage()
)

# Each of these classes is None if torch lacks it.
JaggedTensor = optional("torch.nested._internal.nested_tensor:NestedTensor")
FunctionalTensorMode = optional("torch._subclasses.functional_tensor:FunctionalTensorMode")


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a function to everything inside nested tuples, lists and dicts."""
    return required("invariant", "torch.utils._pytree:tree_map")(function, tree)


def leaves(tree: Any) -> list[Any]:
    """Returns everything inside nested tuples, lists and dicts."""
    return list(required("first_difference", "torch.utils._pytree:tree_leaves")(tree))


def watching_calls(after_call: Callable[[OpOverload, Any, Any], None]) -> Any:
    """Returns a context in which this thread's calls each end in `after_call(operator, inputs, results)`."""
    mode = required("first_difference", "torch.utils._python_dispatch:TorchDispatchMode")

    class Watching(mode):  # type: ignore[misc, valid-type]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            results = operator(*args, **(kwargs or {}))
            after_call(operator, (args, kwargs), results)
            return results

    return Watching()


def as_plain_subclass(tensor: Tensor, subclass: type[Tensor]) -> Any:
    """Like `tensor.as_subclass`, but the result is no view, whose base `torch.compile` would look into."""
    return Tensor._make_subclass(subclass, tensor)


def schema_of(operator: OpOverload) -> Any:
    return operator._schema


def without_key(key: DispatchKey, feature: str) -> Any:
    """Returns a context in which this thread's calls skip a dispatch key.

    If this torch cannot do that, the error says that `feature` needs it.
    """
    return required(feature, "torch._C:_ExcludeDispatchKeyGuard")(KeySet(key))


def without_autocast() -> Any:
    """Returns a context in which autocast is off for this thread, on every device."""
    return required("invariant", "torch._C:_DisableAutocast")()


def autocasts_on_cuda(op: str) -> bool:
    """Whether CUDA's autocast has a rule for an operator such as "aten::sum". True if torch cannot say."""
    has_kernel = optional("torch._C:_dispatch_has_kernel_for_dispatch_key")
    return has_kernel is None or bool(has_kernel(op, "AutocastCUDA"))


def choose_sdp_backend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
) -> Any:
    """Returns the SDPBackend that torch's attention would choose, or None if it would refuse the call."""
    choose = required("invariant", "torch:_fused_sdp_choice")
    backend_type = required("invariant", "torch._C:_SDPBackend")
    try:
        return backend_type(choose(query, key, value, mask, dropout_p, is_causal, enable_gqa=enable_gqa))
    except (RuntimeError, IndexError):
        return None


def wrapped_causal_bias_dispatch(wrap: Callable[[Any], Any]) -> Swap:
    """Returns a swap that wraps the function in which a `CausalBias` computes attention."""
    bias_type = required("invariant", f"{CAUSAL_BIAS_MODULE}:CausalBias")
    required("invariant", f"{CAUSAL_BIAS_MODULE}:CausalBias._dispatch")
    return wrapped_attribute(bias_type, "_dispatch", lambda original: staticmethod(wrap(original.__func__)))
