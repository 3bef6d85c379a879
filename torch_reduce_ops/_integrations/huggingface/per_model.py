"""Makes the changes to a single model's own file, when a model from it is first called, and undoes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from torch_reduce_ops._core.swap import Swap, wrapped_attribute
from torch_reduce_ops._core.torch_private.eager import MODULE_CALL
from torch_reduce_ops._runtime.covers import Function

from . import handwritten, indexed, indexers, layers, mixers

_swaps: dict[tuple[Any, str], Swap] = {}  # By the owner and the name of what they replace.


def _changes(layer: nn.Module) -> Iterator[tuple[Any, str, Function]]:
    if layers.is_known_mixer(layer):
        yield from mixers.changes(type(layer))
    elif layers.has_handwritten_attention(layer):
        yield type(layer), MODULE_CALL, handwritten.summing_in_chains
        # Later versions of CodeGen lack this method, and look their attention up in the registry.
        if type(layer).__name__ == layers.HANDWRITTEN_ATTENTION["codegen"] and hasattr(layer, "_attn"):
            yield type(layer), "_attn", handwritten.rounding_keys
    elif layers.has_indexed_attention(layer):
        yield type(layer), MODULE_CALL, indexed.tracking
        yield layers.file_of(type(layer)), layers.MASK_FROM_INDICES, indexed.describing_masks
    elif layers.is_indexer(layer):
        yield type(layer), MODULE_CALL, indexers.taking_first_ties


def change_files_of(model: nn.Module) -> None:
    for layer in {type(layer): layer for layer in model.modules()}.values():
        for owner, name, wrap in _changes(layer):
            if (owner, name) not in _swaps:
                _swaps[owner, name] = wrapped_attribute(owner, name, wrap)
                _swaps[owner, name].set_active(True)


def restore_files() -> None:
    for swap in _swaps.values():
        swap.set_active(False)
    _swaps.clear()
