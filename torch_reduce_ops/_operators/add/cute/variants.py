"""The parameters of CuTe's two kernels for `add`, which the planner fills in and the kernels read.

Each kernel has a *variant*, which holds its compile-time parameters. Both take AddArguments at run time.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from torch_reduce_ops._backends.cute.launch import Int
from torch_reduce_ops._backends.gpu import Divisor


class AddUnits(NamedTuple):
    """The variant of `add_units`. A unit is what one load moves: a vector of 16 bytes, or one element."""

    dtype: torch.dtype
    width: int  # The elements in a unit.
    units_per_thread: int
    rank: int
    flat: bool  # Whether all three operands are contiguous.
    broadcast: tuple[bool, bool]  # For `left` and `right`: whether one element is repeated to fill a vector.


class AddTiles(NamedTuple):
    """The variant of `add_tiles`, which transposes one input through shared memory."""

    dtype: torch.dtype
    width: int  # The elements in a unit.
    side: int  # The side of the square tile, in elements.


class AddArguments(NamedTuple):
    """How many units or tiles there are, and then the fields of an AddGeometry (../problem.py)."""

    count: Int
    extents: tuple[Divisor, ...]  # The units or tiles along each dim. Their product is `count`.
    sizes: tuple[Int, ...]
    left_strides: tuple[Int, ...]
    right_strides: tuple[Int, ...]
    out_strides: tuple[Int, ...]
