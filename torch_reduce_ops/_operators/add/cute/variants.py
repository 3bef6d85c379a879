"""The parameters of CuTe's two kernels for `add`, which the planner fills in and the kernels read.

Each kernel has a variant, which is compiled in. Both take the same arguments, which are not.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._backends.cute.launch import Int
from torch_reduce_ops._backends.gpu import Divisor


class AddUnits(NamedTuple):
    """A unit is what a thread moves with one load: a vector of 16 bytes, or one element."""

    dtype: torch.dtype
    width: int  # The elements in a unit.
    units_per_thread: int
    rank: int
    flat: bool  # Whether all three operands are contiguous.
    broadcast: tuple[bool, bool]  # For each input, whether it has only one element for a whole vector.


class AddTiles(NamedTuple):
    dtype: torch.dtype
    width: int  # The elements in a unit.
    side: int  # Of the square tile, in elements.


class AddArguments(NamedTuple):
    """How many units or tiles there are, and then the fields of an AddGeometry (../problem.py)."""

    count: Int
    extents: tuple[Divisor, ...]  # The units or tiles along each dim. Their product is `count`.
    sizes: tuple[Int, ...]
    left_strides: tuple[Int, ...]
    right_strides: tuple[Int, ...]
    out_strides: tuple[Int, ...]
