"""Which keys each query sees, as a boolean tensor, for `reference` and for the composed derivatives."""

from __future__ import annotations

import torch
from torch import Tensor

from .problem import HIGHEST_HIDING_ENTRY


def arange_like(model: Tensor, count: int) -> Tensor:
    """Returns `arange(count)` on the model's device, and as a DTensor if the model is one."""
    return model.new_ones(count, dtype=torch.int64).cumsum(0) - 1


def within_window(distance: Tensor, left: int, right: int) -> Tensor:
    """Returns whether a key is in the window, given how far it lies after the query's own place."""
    return ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))


def visible_keys(
    queries: int, keys: int, is_causal: bool, left: int, right: int, mask: Tensor | None, query: Tensor
) -> Tensor:
    """Returns a tensor of shape (..., queries, keys) that is True where a query sees a key."""
    key_minus_query = arange_like(query, keys) - arange_like(query, queries)[:, None]
    visible = within_window(key_minus_query - (keys - queries), left, right)
    if is_causal:
        visible = visible & (key_minus_query <= 0)
    if mask is None:
        return visible
    if mask.dtype == torch.bool:
        return visible & (mask != 0)
    entries = torch.where(visible & ~mask.isnan(), mask, -torch.inf)
    largest = torch.nn.functional.pad(entries, (0, 1), value=-torch.inf).amax(-1, keepdim=True)
    highest_hiding = (2 * largest).clamp(torch.finfo(mask.dtype).min, HIGHEST_HIDING_ENTRY)
    return visible & ~(mask <= highest_hiding)
