"""The covers that make torch's writes through an index reproducible.

A *cover* replaces or wraps the kernel of one of torch's operators under `invariant` (`_runtime/covers.py`).
"""

from . import accumulating, overwriting  # noqa: F401  (importing them registers their covers)
