"""Every private name of torch that the package relies on."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
from torch.nested._internal.nested_tensor import NestedTensor as JaggedTensor

from ._geometry import contiguous_strides

__all__ = ["JaggedTensor", "SingleLevelFunction"]

Operator = torch._ops.OpOverload
KeySet = torch._C.DispatchKeySet
scoped_library = torch.library._scoped_library
_Key = torch._C.DispatchKey

# A CPU-only torch lacks these two.
current_cuda_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]
current_cuda_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", None)  # type: ignore[assignment]

# What Inductor's code calls: (shape, strides, dtype), on the current device, without the dispatcher.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
empty_on_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

_has_in_thread = torch._C._is_key_in_tls
_get_from_thread = torch._C._get_obj_in_tls


def _stash_takes_a_reference() -> bool:
    """torch 2.11 does not, and still releases one later."""
    probe = "torch_reduce_ops.probe"
    before = sys.getrefcount(probe)
    torch._C._stash_obj_in_tls(probe, probe)
    takes = sys.getrefcount(probe) > before
    if not takes:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))
    return takes


_STASH_TAKES_A_REFERENCE = _stash_takes_a_reference()


def get_thread_state(key: str) -> Any:
    """Unlike Python's thread-local state, torch's follows a backward onto the device's thread."""
    return _get_from_thread(key) if _has_in_thread(key) else None


def set_thread_state(key: str, value: Any) -> None:
    if not _STASH_TAKES_A_REFERENCE:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    torch._C._stash_obj_in_tls(key, value)


def known(condition: bool | torch.SymBool) -> bool:
    """The condition, or False if it depends on data that a compiler cannot see."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    return guard_or_false(condition)


def forward_mode_may_be_on() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def has_tangent(tensor: torch.Tensor) -> bool:
    return torch._unpack_dual(tensor, 0)[1] is not None


_only_a_device_left: dict[int, bool] = {}


def only_a_device_is_left(keyset: KeySet) -> bool:
    """Whether nothing (a mode, a subclass, a lazy flag) stands between autograd and the real kernel."""
    bits = keyset.raw_repr()  # type: ignore[attr-defined]
    if bits not in _only_a_device_left:
        below = (keyset & torch._C._after_autograd_keyset).remove(_Key.ADInplaceOrView)
        _only_a_device_left[bits] = below.highestPriorityTypeId() in (_Key.CPU, _Key.CUDA)
    return _only_a_device_left[bits]


def call_below_autograd(op: Operator, keyset: KeySet, *args: Any, **kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *args, **kwargs)


def apply_at_one_level(function: Any, *args: Any) -> Any:
    with enable_single_level_autograd_function():
        return function.apply(*args)


def forward_mode_on() -> Any:
    """A Function's methods run with it off, but an outer torch.func transform needs it."""
    return forward_ad._set_fwd_grad_enabled(True)


def primal_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else forward_ad.unpack_dual(tensor, level=0).primal


def without_autocast(device_type: str) -> Any:
    key = _Key.AutocastCUDA if device_type == "cuda" else _Key.AutocastCPU
    return torch._C._ExcludeDispatchKeyGuard(KeySet(key))


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that implements operators itself, other than the compiler's own."""
    own = type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl
    return own and not isinstance(tensor, (FakeTensor, FunctionalTensor))


def forget_compiled_code(operators: Iterable[Operator]) -> None:
    """For when these operators' kernels change. No guard of Dynamo would notice, on any thread."""
    for operator in operators:
        operator._dispatch_cache.clear()
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


@contextmanager
def compiler_cache_tag(tag: str) -> Iterator[None]:
    """Keeps what is compiled meanwhile apart on disk."""
    import torch.compiler.config

    # In newer versions, assigning to a setting reaches only the current thread; its default reaches all.
    config: Any = torch.compiler.config
    entry = config._config["cache_key_tag"]
    default, current = entry.default, config.cache_key_tag
    entry.default += tag
    assigned = config.cache_key_tag == current
    if assigned:
        config.cache_key_tag = current + tag
    try:
        yield
    finally:
        entry.default = default
        if assigned:
            config.cache_key_tag = current


def group_named(name: Any) -> torch.distributed.ProcessGroup:
    return torch._C._distributed_c10d._resolve_process_group(name)


def handle_dtensors(operators: Iterable[Operator], handler: Callable[..., Any]) -> None:
    """`register_sharding` would not do: its cache ignores `dim`, and it cannot exchange partial results."""
    from torch.distributed.tensor import DTensor

    DTensor._op_dispatcher._custom_op_handlers.update(dict.fromkeys(operators, handler))


def local_tensor(tensor: Any, placements: Sequence[Any]) -> torch.Tensor:
    """This rank's part of a DTensor once it has these placements, below autograd."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec
    from torch.distributed.tensor._redistribute import redistribute_local_tensor

    local: torch.Tensor = tensor._local_tensor
    if tuple(placements) == tuple(tensor.placements):
        return local
    wanted = DTensorSpec(tensor.device_mesh, tuple(placements), tensor._spec.tensor_meta)
    return redistribute_local_tensor(local, tensor._spec, wanted)


def dtensor_of(
    local: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]
) -> torch.Tensor:
    """A contiguous DTensor, made below autograd."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(torch.Size(shape), contiguous_strides(shape), local.dtype)
    return DTensor(local, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)  # type: ignore[call-arg, arg-type]
