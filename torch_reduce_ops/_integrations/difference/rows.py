"""Hashes the rows of a tensor, so that two runs can be compared whatever their batches are.

A *row* is a line of elements along one dim. Zeros, and the entries that a mask has hidden, are left out.
So a row of attention weights has the same hash alone, padded and decoded.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torch_reduce_ops._core.dtypes import INTEGER_OF_SIZE

from ..values import is_hidden

_ELEMENTS_AT_A_TIME = 1 << 22  # Hashing takes several int64 temporaries of this size.
# Any odd constants with well-mixed bits would do.
_PLACE_FACTOR, _FIRST_MIXER, _SECOND_MIXER = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85


class Rows(NamedTuple):
    """The rows of a tensor along one dim, without those that hold only padding."""

    hashes: Tensor  # On the CPU, like `lengths`.
    lengths: Tensor  # How many elements each row has, apart from padding.


def _hash_matrix(matrix: Tensor) -> Tensor:
    """Returns each row's hash and length, in the shape (2, rows)."""
    bits = matrix.view(INTEGER_OF_SIZE[matrix.itemsize]).long()
    values = matrix.float() if matrix.itemsize == 1 else matrix
    is_kept = (values != 0) & ~is_hidden(values)
    mixed = (bits.masked_fill(values.isnan(), -1) + is_kept.cumsum(1) * _PLACE_FACTOR) * _FIRST_MIXER
    mixed = (mixed ^ (mixed >> 31)) * _SECOND_MIXER
    return torch.stack([((mixed ^ (mixed >> 29)) * is_kept).sum(1), is_kept.sum(1)]).cpu()


def _rows_along(tensor: Tensor, dim: int, salt: int) -> Rows:
    matrix = tensor.movedim(dim, -1).reshape(-1, tensor.shape[dim])
    pieces = matrix.split(max(1, _ELEMENTS_AT_A_TIME // matrix.shape[1]))
    hashes, lengths = torch.cat([_hash_matrix(piece.contiguous()) for piece in pieces], 1)
    # One 16-bit number turns up somewhere in any run, so it counts only where the same call made it.
    hashes = hashes + (lengths * tensor.itemsize <= 2) * salt
    return Rows(hashes[lengths > 0], lengths[lengths > 0])


def hash_rows(tensor: Tensor, salt: int) -> list[Rows]:
    """Returns the rows along the last dim, and those along the dim before it.

    The latter are for layers that keep the sequence in the last dim, as a 1-D convolution does.
    `salt` stands for the place in the program that made the tensor.
    """
    tensor = torch.atleast_1d(tensor.detach()).resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor).flatten(-2)
    dims = [-1, -2] if tensor.dim() > 1 and tensor.shape[-2] > 1 else [-1]
    return [_rows_along(tensor, dim, salt) for dim in dims]
