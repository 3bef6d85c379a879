"""Keeps torch's transformer layers off their fast path, which calls none of the covered operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_reduce_ops._core.swap import Swap, wrapped_attribute


def _is_nested(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_nested and value.layout == torch.strided


def _joined(results: list[Any]) -> Any:
    """As the fast path returns them: a nested result, and for attention its weights padded with zeros."""
    if isinstance(results[0], Tensor):
        return torch.nested.as_nested_tensor([each[0] for each in results])
    attended, weights = zip(*results, strict=True)
    padded = None if weights[0] is None else _joined(list(weights)).to_padded_tensor(0.0)
    return _joined(list(attended)), padded


def _taking_nested_tensors(call: Callable[..., Any]) -> Callable[..., Any]:
    """Only the fast path takes nested tensors, so their sequences take the ordinary one in turn."""

    def call_each(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        nested = [each for each in (*args, *kwargs.values()) if _is_nested(each)]
        if not nested:
            return call(module, *args, **kwargs)
        # Attention tells self-attention by its arguments being one tensor, so each is unbound once.
        sequences = {id(each): [sequence[None] for sequence in each.unbind()] for each in nested}

        def call_one(at: int) -> Any:
            def pick(value: Any) -> Any:
                return sequences[id(value)][at] if _is_nested(value) else value

            return call(module, *map(pick, args), **{name: pick(each) for name, each in kwargs.items()})

        return _joined([call_one(at) for at in range(nested[0].size(0))])

    return call_each


def transformer_layers_on_their_ordinary_path() -> list[Swap]:
    mha, layers = (
        torch.backends.mha,
        (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder),
    )
    swaps = [wrapped_attribute(each, "__call__", _taking_nested_tensors) for each in layers]
    return [Swap(mha.get_fastpath_enabled, mha.set_fastpath_enabled, lambda _: False), *swaps]
