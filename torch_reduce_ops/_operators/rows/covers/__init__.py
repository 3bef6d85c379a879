"""Computes torch's row operators and losses from ours, under `invariant` (see `_runtime/covers.py`)."""

from . import losses, normalizations  # noqa: F401  (importing them registers their covers)
