"""Computes torch's row operators and losses from ours, under `invariant` (see `_runtime/covers.py`).

A cover is a function that replaces one of torch's operators.
"""

from . import losses, normalizations  # noqa: F401  (importing them registers their covers)
