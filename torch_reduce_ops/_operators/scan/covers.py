"""Computes torch's `cumsum` from ours, under `invariant` (see `_runtime/covers.py`).

A cover is a function that replaces one of torch's operators. It returns NotImplemented for a call that it
does not take.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_reduce_ops._runtime.covers import covers

redux = torch.ops.redux


@covers("cumsum", with_complex=True, dtype_from_out=True)
def _cumsum(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """Our operator takes no complex numbers, so it scans their real and imaginary parts in turn."""
    if not (dtype or input.dtype).is_complex:
        return NotImplemented if input.is_complex() else redux.cumsum.default(input, dim, dtype=dtype)
    input = input.to(dtype or input.dtype)
    return torch.complex(redux.cumsum.default(input.real, dim), redux.cumsum.default(input.imag, dim))
