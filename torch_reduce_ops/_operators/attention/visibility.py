"""Which keys each query sees, as a boolean tensor, for `reference` and for the composed derivatives."""

from __future__ import annotations

import torch
from torch import Tensor

from .problem import HIGHEST_HIDING_ENTRY


def within_window(distance: Tensor, left: int, right: int) -> Tensor:
    """Returns whether a key is in the window, given how far it is after the key that the query lines up with."""
    return ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))


def visible_keys(
    queries: int, keys: int, is_causal: bool, left: int, right: int, mask: Tensor | None, device: torch.device
) -> Tensor:
    """Returns a tensor of shape (..., queries, keys) that is True where a query of one sequence sees a key."""
    key_minus_query = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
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
