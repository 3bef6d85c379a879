"""Shortcuts of eager code, and of the dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKey

from .lookup import KeySet, OpOverload, optional, required

# These three are only quicker than the public functions.
current_cuda_device: Callable[[], int] = optional("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_cuda_stream: Callable[[int], int] = optional(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
share_storage: Callable[[torch.Tensor, torch.Tensor], bool] = optional(
    "torch._C:_is_alias_of", lambda first, second: first.untyped_storage() is second.untyped_storage()
)

JaggedTensor = optional("torch.nested._internal.nested_tensor:NestedTensor")

FunctionalTensorMode = optional("torch._subclasses.functional_tensor:FunctionalTensorMode")


def without_key(key: DispatchKey, feature: str) -> Any:
    return required(feature, "torch._C:_ExcludeDispatchKeyGuard")(KeySet(key))


def define_twin(library: torch.library.Library, operator: OpOverload) -> str:
    """Defines an operator with the same schema in another namespace, and returns its name there."""
    library.define(str(schema_of(operator)).partition("::")[2])
    return str(operator.name()).partition("::")[2]


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def with_version_counting(operator: OpOverload, key: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Mends the key set that torch's `kernel` gets from a twin, which has no kernel at ADInplaceOrView.

    Without that key, a write would not bump its tensor's version, and a view would keep its old derivative.
    """
    if not (key.startswith("Autograd") and schema_of(operator).is_mutable):
        return kernel
    return lambda keyset, /, *args, **kwargs: kernel(keyset.add(DispatchKey.ADInplaceOrView), *args, **kwargs)


def past_backend_select(operator: OpOverload) -> Callable[..., Any]:
    """Takes a key set and the arguments, and calls the device's kernel."""
    below = required("invariant and audit", "torch._C:_dispatch_keyset_full_after")(DispatchKey.BackendSelect)

    def call(keyset: KeySet, /, *args: Any, **kwargs: Any) -> Any:
        return operator.redispatch(keyset & below, *args, **kwargs)

    return call


def without_autocast() -> Any:
    return required("invariant", "torch._C:_DisableAutocast")()


def attention_kernel_of_torch(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, is_causal: bool, enable_gqa: bool
) -> Any:
    """The SDPBackend that torch would choose, or None if it would refuse the call."""
    choose, kernels = (
        required("invariant", "torch:_fused_sdp_choice"),
        required("invariant", "torch._C:_SDPBackend"),
    )
    try:
        return kernels(choose(query, key, value, mask, 0.0, is_causal, enable_gqa=enable_gqa))
    except (RuntimeError, IndexError):
        return None


def schema_of(operator: OpOverload) -> Any:
    return operator._schema


def autocasts_on_cuda(op: str) -> bool:
    return bool(
        optional("torch._C:_dispatch_has_kernel_for_dispatch_key", lambda *_: True)(op, "AutocastCUDA")
    )
