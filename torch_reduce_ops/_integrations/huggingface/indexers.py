"""Makes an *indexer*, the part of sparse attention that picks each query's best keys, break ties by position.

Its scores pass through a ReLU, so many are exactly zero. Which of those torch's `topk` takes depends on the
length of the row, and so on padding and on the cache. The switch mends that only for a `topk` of many.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_reduce_ops._runtime.checkpoints import note_other_values
from torch_reduce_ops._runtime.covers import Function

from ..switch.covers.selections import FEWEST_PICKS_FROM_A_PADDED_ROW
from . import calls


def _first_best(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


class _FirstTies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_first_best if func in (torch.topk, Tensor.topk) else func)(*args, **(kwargs or {}))


def _picks(indexer: Any) -> int:
    """Returns how many keys the indexer picks for a query, or how many groups of keys."""
    picks: int = getattr(indexer, "index_topk", None) or indexer.token_budget // indexer.compress_ratio
    return picks


def taking_first_ties(original: Function) -> Function:
    """Wraps the method through which a class of indexers is called."""

    def call_indexer(indexer: Any, *args: Any, **kwargs: Any) -> Any:
        if not calls.is_replacing():
            return original(indexer, *args, **kwargs)
        note_other_values()
        with _FirstTies() if _picks(indexer) < FEWEST_PICKS_FROM_A_PADDED_ROW else nullcontext():
            return original(indexer, *args, **kwargs)

    return call_indexer
