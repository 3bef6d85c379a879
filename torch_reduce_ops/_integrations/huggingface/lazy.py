"""A tensor that is computed only if it is used.

`transformers` passes masks and cached keys through a model's own code to the attention function. Ours needs
neither a dense mask nor a copy of the keys, only their description. But some models read or edit them on the
way, and those must find the real values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._core.torch_private.eager import as_plain_subclass, map_leaves

# These tell nothing about the values, so they do not make a lazy tensor compute them. `torch.compile` reads
# most of them, if a compiled layer is handed such a tensor.
_METADATA = """
    shape ndim dtype device layout names size dim numel stride storage_offset untyped_storage requires_grad
    grad grad_fn _base _version _is_view _is_zerotensor
"""
_METADATA_FUNCTIONS = {
    member if callable(member) else member.__get__
    for name in dir(Tensor)
    if name in _METADATA.split() or (name.startswith("is_") and name != "is_nonzero")
    for member in [getattr(Tensor, name)]
}


class LazyTensor(Tensor):
    """Stands in for the result of `compute()`. Any operator on it uses that result, which is kept."""

    compute: Callable[[], Tensor]
    computed: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA_FUNCTIONS:
            return super().__torch_function__(func, types, args, kwargs)
        args, kwargs = map_leaves(values_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def lazy_tensor(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, compute: Callable[[], Tensor]
) -> LazyTensor:
    tensor: LazyTensor = as_plain_subclass(
        torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device), LazyTensor
    )
    tensor.compute, tensor.computed = compute, None
    return tensor


def is_unused(tensor: Any) -> bool:
    """Whether it is a lazy tensor that nothing has read or edited, so that its description still holds."""
    return isinstance(tensor, LazyTensor) and tensor.computed is None


def values_of(tensor: Any) -> Any:
    """Returns the real tensor behind a lazy one. Anything else is returned as it is."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    if tensor.computed is None:
        tensor.computed = tensor.compute()
    return tensor.computed
