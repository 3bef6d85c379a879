"""Fixes the order of torch's writes through an index, under `invariant` (see `_runtime/covers.py`)."""

from . import accumulating, overwriting  # noqa: F401  (importing them registers their covers)
