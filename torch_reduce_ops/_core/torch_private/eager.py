"""Shortcuts of eager code, thread-local state, and the dispatcher."""

from __future__ import annotations

import atexit
import ctypes
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import DispatchKey

from .lookup import KeySet, OpOverload, optional, required

# These four are only quicker than the public functions.
current_cuda_device: Callable[[], int] = optional("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_cuda_stream: Callable[[int], int] = optional(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_on_cpu, empty_on_cuda = (
    optional(
        f"torch._C:_dynamo.guards._empty_strided_{device}",
        lambda shape, strides, dtype, on=device: torch.empty_strided(shape, strides, dtype=dtype, device=on),
    )
    for device in ("cpu", "cuda")
)

JaggedTensor = optional("torch.nested._internal.nested_tensor:NestedTensor")

FunctionalTensorMode = optional("torch._subclasses.functional_tensor:FunctionalTensorMode")

_has_in_thread = optional("torch._C:_is_key_in_tls", lambda key: False)


def get_thread_state(key: str) -> Any:
    """Unlike Python's thread-local state, torch's follows a backward onto the device's thread."""
    return torch._C._get_obj_in_tls(key) if _has_in_thread(key) else None


@cache
def _stash() -> Callable[[str, Any], None]:
    stash, _, _ = (
        required("use_backend", f"torch._C:{name}")
        for name in ("_stash_obj_in_tls", "_get_obj_in_tls", "_is_key_in_tls")
    )

    def with_a_reference(key: str, value: Any) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        stash(key, value)

    # A thread takes the GIL to drop its state just after it is joined, and aborts if Python is exiting.
    atexit.register(time.sleep, 0.05)

    # torch 2.11 takes no reference to the value, and still releases one later.
    probe = object()
    before = sys.getrefcount(probe)
    with_a_reference("torch_reduce_ops.probe", probe)
    return with_a_reference if sys.getrefcount(probe) == before + 1 else stash


def set_thread_state(key: str, value: Any) -> None:
    _stash()(key, value)


def without_key(key: DispatchKey, feature: str) -> Any:
    return required(feature, "torch._C:_ExcludeDispatchKeyGuard")(KeySet(key))


def define_twin(library: torch.library.Library, operator: OpOverload) -> str:
    """Defines an operator with the same schema in another namespace, and returns its name there."""
    library.define(str(schema_of(operator)).partition("::")[2])
    return str(operator.name()).partition("::")[2]


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def past_backend_select(operator: OpOverload) -> Callable[..., Any]:
    """Takes a key set and the arguments, and calls the device's kernel."""
    below = required("invariant and audit", "torch._C:_dispatch_keyset_full_after")(DispatchKey.BackendSelect)

    def call(keyset: KeySet, /, *args: Any, **kwargs: Any) -> Any:
        return operator.redispatch(keyset & below, *args, **kwargs)

    return call


def without_autocast() -> Any:
    return required("invariant", "torch._C:_DisableAutocast")()


def schema_of(operator: OpOverload) -> Any:
    return operator._schema


def autocasts_on_cuda(op: str) -> bool:
    return bool(
        optional("torch._C:_dispatch_has_kernel_for_dispatch_key", lambda *_: True)(op, "AutocastCUDA")
    )
