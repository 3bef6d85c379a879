"""Keeps torch's transformer layers off their fused "fast path" while `invariant` is on.

That path calls none of the operators whose bits `invariant` fixes. But it is the only path that takes nested
tensors. So while it is off, a layer that is given nested tensors is called on one sequence after another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_reduce_ops._core.swap import Swap, wrapped_attribute

_LAYERS = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder


def _is_nested(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_nested and value.layout == torch.strided


def _join(results: Sequence[Any]) -> Any:
    """Joins the results for single sequences into what the fast path would return.

    That is a nested tensor. Attention also returns its weights, padded with zeros, or None.
    """
    if isinstance(results[0], Tensor):
        return torch.nested.as_nested_tensor([batch_of_one[0] for batch_of_one in results])
    outputs, weights = zip(*results, strict=True)
    return _join(outputs), None if weights[0] is None else _join(weights).to_padded_tensor(0.0)


def _accept_nested_tensors(original_call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a layer's `__call__`, so that it takes the sequences of nested tensors in turn."""

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        nested = list(filter(_is_nested, (*args, *kwargs.values())))
        if not nested:
            return original_call(module, *args, **kwargs)
        # Attention recognizes self-attention by `query is key`, so each distinct tensor is unbound only once.
        sequences = {id(tensor): [sequence[None] for sequence in tensor.unbind()] for tensor in nested}

        def call_on_sequence(index: int) -> Any:
            def pick(value: Any) -> Any:
                return sequences[id(value)][index] if _is_nested(value) else value

            return original_call(module, *map(pick, args), **{name: pick(kwargs[name]) for name in kwargs})

        return _join([call_on_sequence(index) for index in range(nested[0].size(0))])

    return call


def transformer_fast_path_off() -> list[Swap]:
    """Returns the changes to torch that keep the layers off their fast path while they are active."""
    mha = torch.backends.mha
    turn_off = Swap(mha.get_fastpath_enabled, mha.set_fastpath_enabled, lambda was_enabled: False)
    return [turn_off, *(wrapped_attribute(layer, "__call__", _accept_nested_tensors) for layer in _LAYERS)]
