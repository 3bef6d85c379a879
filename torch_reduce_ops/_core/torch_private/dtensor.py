"""DTensor's internals, and substitutes for the operations that DTensor lacks.

Importing this module does not import `torch.distributed.tensor`, which takes seconds.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch

from ..geometry import contiguous_strides
from .lookup import OpOverload, required

_DTENSOR = "DTensor support"


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is a DTensor. No tensor is one until the program has imported that class."""
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def group_named(name: str) -> torch.distributed.ProcessGroup:
    """Returns the process group with this `group_name`. An operator's schema can pass only the name."""
    return required(_DTENSOR, "torch._C:_distributed_c10d._resolve_process_group")(name)  # type: ignore[no-any-return]


def handle_dtensors(operators: Iterable[OpOverload], handler: Callable[..., Any]) -> None:
    """Makes DTensor pass each call of these operators to `handler(operator, args, kwargs)`, below autograd.

    `register_sharding` would not do: its cache ignores `dim`, and it cannot exchange partial results.
    """
    handlers = required(_DTENSOR, "torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers")
    handlers.update(dict.fromkeys(operators, handler))


def _private(name: str) -> Any:
    return required(_DTENSOR, f"torch.distributed.tensor.{name}")


def local_tensor(tensor: Any, placements: Sequence[Any]) -> torch.Tensor:
    """Redistributes a DTensor to these placements below autograd, and returns this rank's part."""
    local: torch.Tensor = tensor._local_tensor
    if tuple(placements) != tuple(tensor.placements):
        spec = tensor._spec
        new_spec = _private("_dtensor_spec:DTensorSpec")(spec.mesh, tuple(placements), spec.tensor_meta)
        local = _private("_redistribute:redistribute_local_tensor")(local, spec, new_spec)
    return local


def dtensor_of(
    local: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]
) -> torch.Tensor:
    """Returns a contiguous DTensor of this global shape from this rank's part, below autograd."""
    from torch.distributed.tensor import DTensor

    meta = _private("_dtensor_spec:TensorMeta")(torch.Size(shape), contiguous_strides(shape), local.dtype)
    spec = _private("_dtensor_spec:DTensorSpec")(mesh, tuple(placements), meta)
    return DTensor(local, spec, requires_grad=False)  # type: ignore[call-arg, arg-type]


def gathered_along(tensor: Any, dims: Container[int]) -> torch.Tensor:
    """Gathers a DTensor along these dims, so that they can be merged. A plain tensor is returned as it is."""
    if not is_dtensor(tensor):
        return tensor  # type: ignore[no-any-return]
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if getattr(old, "dim", None) in dims else old for old in tensor.placements]
    gathered = tensor.redistribute(placements=placements)
    # torch 2.11 gathers uneven shards into a slice of a padded tensor, and still calls it contiguous.
    if not gathered._local_tensor.is_contiguous():
        gathered = gathered.clone(memory_format=torch.contiguous_format)
    return gathered  # type: ignore[no-any-return]


def flipped(tensor: Any, dim: int) -> torch.Tensor:
    """Returns `tensor.flip(dim)`, for which the DTensor of torch 2.11 has no rule."""
    if not is_dtensor(tensor):
        return tensor.flip(dim)  # type: ignore[no-any-return]
    from torch.distributed.tensor import DTensor, Replicate

    dim %= max(tensor.dim(), 1)
    placements = [old if old.is_shard() and old.dim != dim else Replicate() for old in tensor.placements]
    local = tensor.redistribute(placements=placements).to_local().flip(dim).contiguous()
    strides = contiguous_strides(tensor.shape)
    return DTensor.from_local(local, tensor.device_mesh, placements, shape=tensor.shape, stride=strides)


def on_full_tensor(function: Callable[[torch.Tensor], torch.Tensor], tensor: Any) -> torch.Tensor:
    """Returns `function(tensor)` even if DTensor has no rules for it. Each rank then computes all of it."""
    if not is_dtensor(tensor):
        return function(tensor)
    return replicated_like(tensor, function(tensor.full_tensor()))


def replicated_like(other: Any, tensor: torch.Tensor) -> torch.Tensor:
    """Returns a plain tensor, which is the same on all ranks, as a replicated DTensor on `other`'s mesh."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(tensor, other.device_mesh)
