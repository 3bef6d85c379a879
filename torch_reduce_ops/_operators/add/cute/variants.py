"""What the plans and the kernels agree on. A variant is compiled; the arguments are not."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._backends.cute.launch import Int, SignedDivisor


class AddUnits(NamedTuple):
    dtype: torch.dtype
    width: int
    units_per_thread: int
    rank: int
    flat: bool
    broadcast: tuple[bool, bool]


class AddTiles(NamedTuple):
    dtype: torch.dtype
    width: int
    side: int


class AddArguments(NamedTuple):
    """`extents` counts units or tiles along each dim, and `count` is their product."""

    count: Int
    extents: tuple[SignedDivisor, ...]
    sizes: tuple[Int, ...]
    left: tuple[Int, ...]
    right: tuple[Int, ...]
    out: tuple[Int, ...]
