"""DTensor's internals."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch

from ..geometry import contiguous_strides
from .lookup import OpOverload, required

_DTENSOR = "DTensor support"


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def group_named(name: str) -> torch.distributed.ProcessGroup:
    return required(_DTENSOR, "torch._C:_distributed_c10d._resolve_process_group")(name)  # type: ignore[no-any-return]


def handle_dtensors(operators: Iterable[OpOverload], handler: Callable[..., Any]) -> None:
    """`register_sharding` would not do: its cache ignores `dim`, and it cannot exchange partial results."""
    handlers = required(_DTENSOR, "torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers")
    handlers.update(dict.fromkeys(operators, handler))


def _dtensor_name(name: str) -> Any:
    return required(_DTENSOR, f"torch.distributed.tensor.{name}")


def local_tensor(tensor: Any, placements: Sequence[Any]) -> torch.Tensor:
    """This rank's part of a DTensor once it has these placements, below autograd."""
    local: torch.Tensor = tensor._local_tensor
    if tuple(placements) != tuple(tensor.placements):
        spec = tensor._spec
        wanted = _dtensor_name("_dtensor_spec:DTensorSpec")(spec.mesh, tuple(placements), spec.tensor_meta)
        local = _dtensor_name("_redistribute:redistribute_local_tensor")(local, spec, wanted)
    return local


def dtensor_of(
    local: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]
) -> torch.Tensor:
    """A contiguous DTensor, made below autograd."""
    from torch.distributed.tensor import DTensor

    meta = _dtensor_name("_dtensor_spec:TensorMeta")(
        torch.Size(shape), contiguous_strides(shape), local.dtype
    )
    spec = _dtensor_name("_dtensor_spec:DTensorSpec")(mesh, tuple(placements), meta)
    return DTensor(local, spec, requires_grad=False)  # type: ignore[call-arg, arg-type]


def whole_along(tensor: Any, dims: Container[int]) -> torch.Tensor:
    """A DTensor that is not sharded along these dims, so that they can be merged. Other tensors are that."""
    if not is_dtensor(tensor):
        return tensor  # type: ignore[no-any-return]
    from torch.distributed.tensor import Replicate

    kept = [Replicate() if getattr(each, "dim", None) in dims else each for each in tensor.placements]
    whole = tensor.redistribute(placements=kept)
    # torch 2.11 gathers uneven shards into a slice of a padded tensor, and still calls it contiguous.
    if not whole._local_tensor.is_contiguous():
        whole = whole.clone(memory_format=torch.contiguous_format)
    return whole  # type: ignore[no-any-return]


def flipped(tensor: Any, dim: int) -> torch.Tensor:
    """`tensor.flip(dim)`, for which the DTensor of torch 2.11 has no rule."""
    if not is_dtensor(tensor):
        return tensor.flip(dim)  # type: ignore[no-any-return]
    from torch.distributed.tensor import DTensor, Replicate

    kept = [
        each if each.is_shard() and each.dim != dim % tensor.dim() else Replicate()
        for each in tensor.placements
    ]
    local = tensor.redistribute(placements=kept).to_local().flip(dim).contiguous()
    return DTensor.from_local(
        local, tensor.device_mesh, kept, shape=tensor.shape, stride=contiguous_strides(tensor.shape)
    )


def on_the_whole(function: Callable[[torch.Tensor], torch.Tensor], tensor: Any) -> torch.Tensor:
    """For a function that DTensor has no rules for. Every rank computes it."""
    return (
        replicated_beside(tensor, function(tensor.full_tensor())) if is_dtensor(tensor) else function(tensor)
    )


def replicated_beside(other: Any, tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that all ranks hold, as a DTensor on the other's mesh."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(tensor, other.device_mesh)
