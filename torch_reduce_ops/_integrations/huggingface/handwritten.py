"""Keeps padding from changing attention that a model computes by hand, as a product, a softmax and a product.

Padding gets weights of exactly zero, but it moves the other terms of two sums to other places in a tree, or
in the tensor cores' groups. Inside such a layer both sums are therefore chains in float32, which zeros leave
as they are. That mends nothing else, such as a window or a bias that counts the padding. So it is applied
only to the layers that layers.py lists, which the tests show to hold in every way. All others warn.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_reduce_ops._core.dtypes import widened
from torch_reduce_ops._runtime.covers import Function

from ..notices import WATCH
from . import calls
from .layout import layout_of
from .lazy import values_of
from .padding import notice_positions
from .unpaged import without_gaps

_SOFTMAXES = torch.softmax, Tensor.softmax, nn.functional.softmax
_PRODUCTS = torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.bmm


def _in_chains(left: Tensor, right: Tensor) -> Tensor:
    wide = widened(right.dtype)
    with torch.autocast(left.device.type, enabled=False):
        return torch.ops.redux.matmul.default(left.to(wide), right.to(wide))  # type: ignore[no-any-return]


def _softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Tensor:
    scores = input.to(widened(input.dtype)).movedim(dim, -1)
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    weights = weights / _in_chains(weights, weights.new_ones(weights.shape[-1], 1))
    return weights.movedim(-1, dim).to(dtype or input.dtype)


def _weigh(weights: Tensor, values: Tensor) -> Tensor:
    """Rounds as autocast would, since the dtype of the values may depend on whether there is a cache."""
    device = values.device.type
    is_cast = torch.is_autocast_enabled(device) and values.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if is_cast else values.dtype
    return _in_chains(weights.to(dtype), values.to(dtype)).to(dtype)


class _InChains(TorchFunctionMode):
    """Replaces each softmax, and the first product after it. Fused attention only has its gaps closed."""

    has_weights = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SOFTMAXES:
            self.has_weights = True
            return _softmax(*args, **(kwargs or {}))
        if (
            func is nn.functional.scaled_dot_product_attention
            and (mask := (kwargs or {}).get("attn_mask")) is not None
        ):
            key, value, mask = without_gaps(args[1], args[2], values_of(mask), layout_of(mask))
            return func(args[0], key, value, **kwargs | {"attn_mask": mask})
        if self.has_weights and func in _PRODUCTS:
            self.has_weights = False
            return _weigh(*args)
        return func(*args, **(kwargs or {}))


def summing_in_chains(original: Function) -> Function:
    """Wraps the method through which a listed class of layers is called."""

    def call_layer(*args: Any, **kwargs: Any) -> Any:
        if (call := calls.current_call()) is not None:
            call.has_attended = True
            # ALiBi takes the place of positions, and is counted from the mask.
            lacks_positions = call.takes_tokens and call.positions is None and kwargs.get("alibi") is None
            if lacks_positions and call.layout is not None and call.layout.is_shifted:
                notice_positions()
        with _InChains() if calls.is_replacing() else WATCH.values_unwatched():
            return original(*args, **kwargs)

    return call_layer


def rounding_keys(original: Function) -> Function:
    """Wraps CodeGen's attention, which would round its rotated keys only if it has a cache."""

    def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
        return original(layer, query, key.to(value.dtype) if calls.is_replacing() else key, value, *others)

    return attend
