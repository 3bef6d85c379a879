"""`Layout`, which travels with a mask from where it is built to where it is used."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..values import may_read

MaskOptions = dict[str, Any]
"""The keywords with which `transformers` asks for a mask, such as `q_length` and `kv_offset`."""


class Layout:
    """What is known of a mask beyond its values."""

    def __init__(self) -> None:
        # These describe a lazy mask. It is causal, and its last query lines up with its last key.
        self.window = -1  # How many earlier keys a query sees, or -1 for all of them.
        self.offsets: Tensor | None = None  # Where packed sequences start, with all rows joined into one.
        self.longest = 0  # The length of the longest of those.
        # These describe a padded mask.
        self.key_order: Tensor | None = None  # For each row, an order of the keys that leaves no gap.
        self.is_shifted = False  # Whether some token is known to come after padding.
        self.has_gaps = False  # Whether padding is known to lie between two tokens.
        self.misses_window = False  # Whether the mask has no window, though the cache slides.
        self.tokens: Any = None  # For the mask of recurrent layers, its `Tokens` (tokens.py).
        self.packed_counts: Tensor | None = None  # What indexed.py gives its layers for a packed row.


def layout_of(mask: Any) -> Layout | None:
    """Returns the layout of a mask that we have built, or of a slice of one. Any other mask has none."""
    layout: Layout | None = getattr(mask, "torch_reduce_ops_layout", None)
    if layout is None and isinstance(mask, Tensor) and may_read(mask):
        return getattr(mask.untyped_storage(), "torch_reduce_ops_layout", None)
    return layout


def with_layout(layout: Layout, mask: Any) -> Any:
    """Attaches the layout to a mask, and to its storage, which a slice of its queries shares."""
    if isinstance(mask, Tensor):
        for owner in (mask, mask.untyped_storage()) if may_read(mask) else (mask,):
            owner.torch_reduce_ops_layout = layout  # type: ignore[union-attr]
    return mask
