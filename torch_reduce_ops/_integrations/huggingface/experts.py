"""Keeps a mixture of experts in one precision, however many tokens it gets.

`transformers` computes the experts by a grouped product for many tokens, and by a batched one for few. Under
`invariant` the two have the same bits, except that autocast lowers the precision of only the batched one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .calls import is_replacing


def grouped_under_autocast(look_up: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the lookup in `transformers`' registry of the functions that compute experts."""

    def look_up_one_way(registry: Any, experts_implementation: str | None, default: Any) -> Any:
        is_autocast = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        if experts_implementation in ("auto", "batched_mm") and is_autocast and is_replacing():
            experts_implementation = "grouped_mm"
        return look_up(registry, experts_implementation, default)

    return look_up_one_way
