"""Reports to an audit the calls whose bits depend on where their padding lies.

That shows only in a call's values. Reading those makes the host wait for the device, which `audit` may do and
`invariant` may not. So these watchers are a layer of their own (dispatcher.py).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.covers import AUTOGRAD_KEYS, BACKEND_SELECT, Function

from ..notices import Watch
from ..values import is_hidden, may_read
from .dispatcher import Kernel

_FEWEST_ORDERED_TERMS = 3  # A sum of fewer has the same bits in any order.


def _count_stretches(is_seen: Tensor, dim: int) -> Tensor:
    """Returns how many stretches of neighbouring entries each row sees."""
    return (
        is_seen.byte().diff(dim=dim, prepend=torch.zeros_like(is_seen.narrow(dim, 0, 1)).byte()) == 1
    ).sum(dim)


def _has_left_padding(scores: Tensor, dim: int, *_: Any, **__: Any) -> bool:
    """Whether the terms of a softmax would move if the hidden entries before them were removed."""
    if not (scores.is_floating_point() and scores.numel() and -scores.dim() <= dim < scores.dim()):
        return False
    is_seen = ~is_hidden(scores)
    stretches = _count_stretches(is_seen, dim)
    # Scattered entries are hidden in a vocabulary or among experts too, where their places are fixed.
    if scores.dim() < 4 and (stretches > 1).any():
        return False
    is_moved = (stretches > 1) | ~is_seen.select(dim, 0)
    return bool((is_moved & (is_seen.sum(dim) >= _FEWEST_ORDERED_TERMS)).any())


def _has_gaps(mask: Tensor | None) -> bool:
    """Whether a query's mask hides a key between two that it sees."""
    if mask is None or not (mask.dim() and mask.numel() and may_read(mask)):
        return False
    return bool((_count_stretches(mask if mask.dtype == torch.bool else ~is_hidden(mask), -1) > 1).any())


def _mask_at(position: int) -> Callable[..., bool]:
    """Returns the check for an attention operator that takes its mask at this position."""
    return lambda *args, **kwargs: _has_gaps(
        args[position] if position < len(args) else kwargs.get("attn_mask")
    )


def _watch_data(
    watch: Watch,
    name: str,
    is_risky: Callable[..., bool],
    next_kernel: Function,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not watch.are_values_unwatched and may_read(args[0]) and is_risky(*args, **kwargs):
        watch.report(name)
    with watch.values_unwatched():  # Only the outermost call is reported.
        return next_kernel(*args, **kwargs)


def data_watcher_kernels(watch: Watch) -> Iterator[Kernel]:
    aten, redux = torch.ops.aten, torch.ops.redux
    softmax, gaps = "softmax over left padding", "attention mask with gaps"
    # torch's own two are made of other operators, so they are seen only above autograd.
    above_autograd, below_autograd = (*AUTOGRAD_KEYS, BACKEND_SELECT), (BACKEND_SELECT,)
    for operator, keys, name, is_risky in (
        (aten.softmax.int, above_autograd, softmax, _has_left_padding),
        (redux.softmax.default, below_autograd, softmax, _has_left_padding),
        (aten.scaled_dot_product_attention.default, above_autograd, gaps, _mask_at(3)),
        (redux._scaled_dot_product_attention.default, below_autograd, gaps, _mask_at(4)),
    ):
        yield from (Kernel(operator, key, partial(_watch_data, watch, name, is_risky)) for key in keys)
