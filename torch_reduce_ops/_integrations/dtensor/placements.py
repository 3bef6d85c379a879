"""Reading where DTensors lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Shard


def sharded_dim(placement: Placement) -> int | None:
    """None for a strided shard too, whose slices are not consecutive."""
    return placement.dim if type(placement) is Shard else None


def mesh_of(op: str, inputs: Sequence[Tensor | None]) -> Any:
    meshes = [each.device_mesh for each in inputs if isinstance(each, DTensor)]
    plain = any(each is not None and each.dim() and not isinstance(each, DTensor) for each in inputs)
    if plain or any(each != meshes[0] for each in meshes):
        raise RuntimeError(f"redux::{op}: all inputs must be DTensors on one mesh, except for 0-d tensors")
    return meshes[0]
